"""Where the lost time went, and which change would win most of it back. Pure functions."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

Incident = dict[str, Any]
ROLLBACK_KINDS = ("nan", "loss_spike", "sdc")
LEAST_GAIN = 0.0005
# A crash or a hang is as likely to be the script's, so only these are held against a host.
_HOST_FAULTS = ("host_lost", "hardware", "straggler", "sdc")
_ONE_FAULT_SECONDS = 3600.0  # A host that is lost and then reboots has two incidents.
_HALVE_PHASE = {
    "stop": "stopping the workers",
    "fork": "starting the workers",
    "rendezvous": "the rendezvous",
    "build": "building the model",
    "restore": "restoring the state",
    "first_step": "the first step after a restart",
}


def lost_time(incidents: list[Incident]) -> dict[str, list[dict[str, Any]]]:
    """Costliest first. The culprits of one incident share its seconds equally."""
    kinds, hosts = defaultdict(list), defaultdict(list)
    for incident in incidents:
        kinds[incident["kind"]].append(incident["lost_seconds"])
        for host in incident["hosts"]:
            hosts[host].append(incident["lost_seconds"] / len(incident["hosts"]))
    return {"by_kind": _ranked("kind", kinds), "by_host": _ranked("host", hosts)}


def _ranked(key: str, losses: dict[str, list[float]]) -> list[dict[str, Any]]:
    rows = [(name, len(each), sum(each)) for name, each in losses.items()]
    rows.sort(key=lambda row: (-row[2], -row[1]))
    return [{key: name, "incidents": count, "seconds": lost} for name, count, lost in rows]


def advise(
    seconds: dict[str, float], incidents: list[Incident], step: int, is_script: bool = False
) -> list[dict[str, Any]]:
    """What each change would have saved so far, and the goodput that is worth. Best first.

    Each is an estimate for that change alone, so they overlap and do not add up.
    """
    wall, useful = sum(seconds.values()), seconds.get("useful", 0.0)
    if useful <= 0:
        return []
    spent = defaultdict(float, seconds)
    how = "in the script" if is_script else "(train.validate_every_steps)"
    changes = [
        *_intervals(spent, incidents, useful / max(1, step)),
        *_recoveries(spent, incidents),
        (spent["straggler_drag"], "Replace slow hosts sooner (health.straggler_slowdown)"),
        (spent["data_wait"], "Move the data to faster storage, so that no step waits for it"),
        (spent["validation"] / 2, f"Validate half as often {how}"),
        (spent["audits"] / 2, "Audit half as often (numerics.audit_every_steps)"),
        (spent["downtime"], "Start the run again as soon as it has failed or been killed"),
    ]
    advice = []
    for saved, change in sorted(changes, reverse=True):
        saved = min(saved, wall - useful)
        if (gain := useful / (wall - saved) - useful / wall) >= LEAST_GAIN:
            advice.append({"change": change, "saved_seconds": saved, "goodput_gain": gain})
    return advice


def _intervals(
    spent: dict[str, float], incidents: list[Incident], step_seconds: float
) -> Iterator[tuple[float, str]]:
    undone: dict[str, list[int]] = defaultdict(list)
    # Failures that came together were one recovery, and undid the same steps.
    for incident in {i["recovered_at"]: i for i in incidents}.values():
        if incident["resumed_step"] is not None and incident["kind"] != "operator":
            source = "store" if "store" in incident["restored_from"] else "snapshot"
            source = "rollback" if incident["kind"] in ROLLBACK_KINDS else source
            undone[source].append(max(0, incident["step"] - incident["resumed_step"]))
    rollback, store, snapshot = (
        min(spent["lost_work"], step_seconds * sum(undone[source]))
        for source in ("rollback", "store", "snapshot")
    )
    yield rollback, "Remove the cause of the rollbacks (NaNs, loss spikes or corruption)"
    yield store / 2, "Write checkpoints twice as often (checkpoint.durable_every_steps)"
    # An interval k times as long costs stall / k + lost * k, at best 2 * sqrt(stall * lost).
    stall = spent["checkpoint_stall"]
    lost = snapshot + step_seconds * len(undone["snapshot"]) / 2
    saved = (math.sqrt(max(0.0, stall)) - math.sqrt(lost)) ** 2
    if stall > lost:
        yield saved, "Take snapshots less often (checkpoint.snapshot_every_steps)"
    # Otherwise snapshots are taken at every step already.
    elif sum(undone["snapshot"]) > len(undone["snapshot"]):
        yield min(saved, snapshot), "Take snapshots more often (checkpoint.snapshot_every_steps)"


def _recoveries(spent: dict[str, float], incidents: list[Incident]) -> Iterator[tuple[float, str]]:
    phases: dict[str, float] = defaultdict(float)
    detection: dict[str, float] = defaultdict(float)
    failed_at: dict[str, float] = {}
    repeats: Counter[str] = Counter()
    preempted = repeated = 0.0
    for incident in incidents:
        for phase, seconds in incident["phases"].items():
            phases[phase] += seconds
        detection[incident["kind"]] += incident["phases"].get("detect", 0.0)
        if incident["kind"] == "preemption":
            preempted += incident["lost_seconds"]
        if incident["kind"] in _HOST_FAULTS and (hosts := incident["hosts"]):
            at = incident["detected_at"]
            if all(at - failed_at.get(host, at) > _ONE_FAULT_SECONDS for host in hosts):
                repeated += incident["lost_seconds"]
                repeats.update(hosts)
            failed_at |= dict.fromkeys(hosts, at)
    yield preempted, "Get a reservation or a longer time limit, so that Slurm stops the job less"
    yield spent["queue_wait"] - preempted, "Add spares, so that the job need not requeue"
    yield detection["hang"] / 2, "Halve the deadline for hangs (health.hang_seconds)"
    yield (
        detection["host_lost"] / 2,
        "Halve the wait for silent hosts (health.host_silence_seconds)",
    )
    for phase, what in _HALVE_PHASE.items():
        yield min(phases[phase], spent["restart"]) / 2, f"Halve the time for {what} in a restart"
    repeaters = [host for host, _ in repeats.most_common()]
    more = f" and {len(repeaters) - 3:,} more" if len(repeaters) > 3 else ""
    yield repeated, f"Keep out the hosts that fail repeatedly: {', '.join(repeaters[:3])}{more}"
