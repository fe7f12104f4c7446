"""Which verdicts make one incident, and which host it names. Pure functions."""

from collections.abc import Iterable

from msgspec.structs import replace

from slurmft.control.decisions import ReadmitHosts, Verdict
from slurmft.health.blame import Failure
from slurmft.history.entries import Incident

# These are what another fault looks like before it is found, or are no fault at all.
SYMPTOMS = ("worker_exit", "hang", "host_lost", "preemption", "operator")
TOGETHER_SECONDS = 2.0  # Spares that are lost within this time share an incident.
REBOOT_SECONDS = 3600.0  # A host that failed this recently is taken to have rebooted since.
NAMED = 3


def merge(lost: list[Verdict]) -> Verdict:
    """One verdict for the hosts that left in the same halt."""
    summaries = list(dict.fromkeys(verdict.summary for verdict in lost))
    if len(summaries) > NAMED:
        summaries[1:] = [f"{len(summaries) - 1:,} more hosts went with it"]
    return replace(
        lost[0],
        summary="; ".join(summaries),
        ranks=sorted(rank for verdict in lost for rank in verdict.ranks),
        hosts=list(dict.fromkeys(host for verdict in lost for host in verdict.hosts)),
    )


def stands_alone(verdict: Verdict) -> bool:
    """Whether the verdict rests on evidence of its own, which no later one can explain away."""
    is_an_order = verdict.kind == "operator" and (verdict.hosts or verdict.skipped)
    return verdict.kind not in SYMPTOMS or bool(is_an_order)


def supersedes(new: Verdict, old: Verdict, failures: Iterable[Failure]) -> bool:
    """Whether `new` is a better account of the fault behind `old`, and not another fault."""
    if stands_alone(old):
        return new.kind == old.kind and {*old.hosts} <= {*new.hosts}
    if old.kind == "worker_exit" and new.kind not in ("worker_exit", "preemption") and new.ranks:
        return all(failure.communication or failure.rank in new.ranks for failure in failures)
    return True


def spare_lost_with(verdict: Verdict, incidents: list[Incident], now: float) -> Incident | None:
    """The incident of other spares that were lost just now, with this spare added to it."""
    for old in reversed(incidents) if verdict.kind == "host_lost" and not verdict.ranks else ():
        if now - old.detected_at > TOGETHER_SECONDS:
            break
        if old.kind == "host_lost" and old.hosts and not old.ranks and not old.outage:
            hosts = [*old.hosts, *verdict.hosts]
            return replace(old, hosts=hosts, summary=f"the spares {_some(hosts)} were lost")
    return None


def slurm_step_ended(decision: ReadmitHosts, incidents: list[Incident], now: float) -> Verdict:
    """Slurm ends a step when one of its nodes reboots, as a host that was lost earlier may do."""
    agents = f"the Slurm step with the agents of {_some(decision.hosts)}"
    for incident in reversed(incidents):
        if now - incident.detected_at > REBOOT_SECONDS:
            break
        culprits = [host for host in incident.hosts if host in decision.left_out]
        if culprits and incident.kind not in ("preemption", "operator"):
            summary = f"{culprits[0]} had failed, and has probably rebooted, which ended {agents}"
            return Verdict("host_lost", summary, culprits[:1], evidence=decision.evidence)
    suspects = (*decision.left_out, *decision.hosts)
    return Verdict("host_lost", f"{agents} ended", evidence=decision.evidence, suspects=suspects)


def _some(hosts: list[str]) -> str:
    more = f" and {len(hosts) - NAMED:,} more" if len(hosts) > NAMED else ""
    return ", ".join(hosts[:NAMED]) + more
