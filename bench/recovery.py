"""From a fault to the next completed step: slurmft and its peers.

All run the demo preset through the built-in trainer's loop: as it is, compiled, and in a script
that also imports transformers. This process causes the faults, and reads its own clock when each
rank's messages arrive.
"""

import argparse
import importlib.util
import json
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from common import at_least, at_most, positive, print_table, workspace
from recovery_jobs import Job, kill
from recovery_rank import HANG_SIGNAL

KINDS = {"worker kill": "worker_exit", "hang": "hang", "host loss": "host_lost"}
STAGES = ("launch", "imports", "connect", "build", "restore", "step")
PHASES = ("detect", "stop", "fork", "rendezvous", "build", "restore", "first_step")
SURVIVORS = 3  # of the demo's four ranks
WORKLOADS = ("toy", "compiled", "transformers")
PEERS = {  # and the package that each needs
    "torchrun": "torch",
    "ft_launcher": "nvidia_resiliency_ext",
    "inprocess": "nvidia_resiliency_ext",
    "lm_resiliency": "lm_resiliency",
}
PATIENCE_SECONDS = 180


class Stuck(Exception):
    pass


@dataclass(eq=False)
class Process:
    """A rank from one start to the next. One that recovers in place has several, with one pid."""

    rank: int
    agent: int
    reached: dict[str, float] = field(default_factory=dict)
    resumed_step: int = 0
    step: int = 0


@dataclass
class Recovery:
    kind: str
    fault_at: float  # Unix time, as in slurmft's incidents
    stages: list[float]
    redone: int
    kept: int  # ranks that still have the process that they had
    phases: dict[str, float] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return sum(self.stages)


class Observer:
    def __init__(self, job: Job, losses: dict[int, float]) -> None:
        self._job, self._losses = job, losses
        self._processes: dict[int, Process] = {}
        self._workers: dict[int, Process] = {}  # those that completed the newest step, by pid
        self._reports: dict[int, dict[int, int]] = defaultdict(dict)  # step: rank: pid
        self._step = 0
        job.events.settimeout(1)

    def recover(self, kind: str, rank: int, after_steps: int, delay: float = 0.02) -> Recovery:
        self._await_step()
        while self._step < next(iter(self._workers.values())).resumed_step + after_steps:
            self._await_step()
        old = self._workers
        pid = next(pid for pid, process in old.items() if process.rank == rank)
        victims = self._job.host(old[pid].agent) if kind == "host loss" else [pid]
        time.sleep(delay)  # into the next step
        fault_at, began_at = time.time(), time.monotonic()
        kill(victims, HANG_SIGNAL if kind == "hang" else signal.SIGKILL)
        while set(old.values()) & set(self._workers.values()):
            self._await_step()
        new = self._workers.values()
        ends = [max(process.reached[stage] for process in new) for stage in STAGES]
        redone = min(p.step for p in old.values()) - min(p.resumed_step for p in new)
        stages = [b - a for a, b in pairwise([began_at, *ends])]
        return Recovery(kind, fault_at, stages, redone, len(old.keys() & self._workers.keys()))

    def train_until(self, moment: float) -> tuple[int, float]:
        """The first step that is completed after `moment`, and when."""
        while True:
            self._await_step()
            if (now := time.monotonic()) >= moment:
                return self._step, now

    def settle(self) -> None:
        for _ in range(3):
            self._await_step()

    def _await_step(self) -> None:
        """Until every rank has completed one more step."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline and self._job.is_alive():
            try:
                message = json.loads(self._job.events.recv(4096))
            except TimeoutError:
                continue
            if self._note(message, time.monotonic()):
                return
        raise Stuck(f"no step was completed; the log ends:\n{self._job.log.read_text()[-3000:]}")

    def _note(self, message: dict, now: float) -> bool:
        event, pid, step = message["event"], message["pid"], message.get("step", 0)
        if event == "launch":
            self._processes[pid] = Process(message["rank"], message["agent"])
            self._reports.clear()
        process = self._processes[pid]
        process.reached.setdefault(event, now)
        if event == "restore":
            process.resumed_step = step
        if event != "step":
            return False
        if self._losses.setdefault(step, message["loss"]) != message["loss"]:
            raise SystemExit(f"{self._job.launcher} got another loss at step {step} than before")
        process.step, self._reports[step][process.rank] = step, pid
        if len(self._reports[step]) < self._job.world_size:
            return False
        self._workers = {pid: self._processes[pid] for pid in self._reports.pop(step).values()}
        self._step = step
        return True


def measure(job: Job, counts: dict[str, int], losses: dict[int, float]) -> list[Recovery]:
    observer, found, kind = Observer(job, losses), [], "start"
    try:
        while job.launcher == "slurmft":  # As in a long run, no fault comes in the first moments.
            observer.settle()
            if job.is_warm():
                break
        for kind, count in counts.items():
            for index in range(count):
                # Spread evenly over the ten steps between two of the peers' checkpoints.
                after_steps = 10 + int(10 * (index + 0.5) / count)
                if kind == "host loss" and index and job.launcher not in ("slurmft", "inprocess"):
                    job.start_agent()
                    after_steps += 30  # for the new spare to join
                found.append(
                    one := observer.recover(kind, (index + 1) % job.world_size, after_steps)
                )
                print(f"{job.launcher}, {kind}: {one.seconds:.2f} s, {one.redone} steps redone")
        observer.settle()
    except Stuck as error:
        print(f"{job.launcher} has no figure for this {kind}: {error}")
    if job.launcher == "slurmft":
        add_phases(found, job.incidents())
    return found


def add_phases(recoveries: list[Recovery], incidents: list[dict]) -> None:
    """The controller cannot know when a fault happened, so detection is timed from here."""
    outages = [incident for incident in incidents if incident["phases"]]
    if [outage["kind"] for outage in outages] != [KINDS[found.kind] for found in recoveries]:
        raise SystemExit(f"not one incident for each fault: {[i['summary'] for i in incidents]}")
    for found, outage in zip(recoveries, outages, strict=True):
        found.phases = outage["phases"] | {"detect": outage["detected_at"] - found.fault_at}


def medians(rows: list[list[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def report(workload: str, results: dict[tuple[str, str], list[Recovery]]) -> dict[str, float]:
    """Returns slurmft's median seconds for each kind of fault."""
    print(f"\n== {workload}")
    totals, stages, phases = {}, {}, {}
    for kind, launcher in sorted(results, key=lambda key: list(KINDS).index(key[0])):
        found, name = results[kind, launcher], f"{kind}, {launcher}"
        seconds = [one.seconds for one in found]
        redone = statistics.median(one.redone for one in found)
        totals[name] = [statistics.median(seconds), min(seconds), max(seconds), redone, len(found)]
        totals[name].append(min(one.kept for one in found))
        stages[name] = medians([one.stages for one in found])
        if launcher == "slurmft":
            phases[kind] = medians([[one.phases.get(p, 0.0) for p in PHASES] for one in found])
    if not phases:
        raise SystemExit("slurmft recovered from no fault")
    columns = ("median", "least", "most", "steps redone", "faults", "processes kept")
    print_table("Fault to first completed step, in seconds", columns, totals)
    print_table("By stage, until the last rank has passed it", STAGES, stages)
    print_table("slurmft by phase, from its incidents", PHASES, phases)

    ours = {kind: totals[f"{kind}, slurmft"][0] for kind in phases}
    for kind in [kind for kind in ours if kind != "hang"]:  # A hang is mostly its timeout.
        peers = {peer: row[0] for peer in PEERS if (row := totals.get(f"{kind}, {peer}"))}
        if missing := [peer for peer in PEERS if peer not in peers]:
            print(f"NO DATA {kind} under {', '.join(missing)}")
        if peers:
            best = min(peers, key=peers.__getitem__)
            at_least(f"{kind}, times faster than {best}, the best", peers[best] / ours[kind], 3)
        at_least(f"{kind}, processes kept", totals[f"{kind}, slurmft"][-1], SURVIVORS)
    if ("host loss", "slurmft") in results:
        lost, killed = (
            statistics.median(one.seconds - one.phases["detect"] for one in results[k, "slurmft"])
            for k in ("host loss", "worker kill")
        )
        at_most("host loss over worker kill, detection aside", lost / killed, 2)
    else:
        print("NO DATA host loss under slurmft")
    return ours


def plan_of(options: argparse.Namespace, workload: str) -> list[tuple[str, Counter, int]]:
    """Each job's launcher, its faults, and its spares."""
    kills, losses = Counter({"worker kill": options.kills}), Counter({"host loss": options.losses})
    hangs = Counter({"hang": options.hangs})
    plan = [("slurmft", kills + hangs + losses, options.losses)]
    if options.brief:
        losses = Counter({"host loss": 1})
    for peer in options.peers:
        # The wrapper uses up a spare for each fault. It has no hangs, since it would end one by a
        # timeout that also applies to a rank that waits for a compiler.
        if peer == "inprocess":
            plan += [(peer, kills, options.kills)]
        # A launcher restarts soonest with one agent for all ranks. It has more only to lose some.
        elif options.brief:
            few = Counter({"worker kill": min(options.kills, 2), "hang": int(workload == "toy")})
            plan += [(peer, few, 0)]
        else:
            plan += [(peer, kills + hangs, 0)]
        plan += [(peer, losses, losses.total())]
    return plan


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="to run")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="jobs")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more settings")
    parser.add_argument("--kills", type=positive, default=3, help="worker kills")
    parser.add_argument("--hangs", type=positive, default=2, help="hangs")
    parser.add_argument("--losses", type=positive, default=2, help="host losses")
    parser.add_argument(
        "--brief",
        action="store_true",
        help="peers lose one host; those that restart have two kills, and one hang on the toy",
    )
    parser.add_argument("--hang-seconds", type=positive, default=3, help="everyone's timeout")
    parser.add_argument("--dir", default=tempfile.gettempdir(), help="where checkpoints go")
    options = parser.parse_args()
    if not all(importlib.util.find_spec(PEERS[peer]) for peer in options.peers):
        packages = "nvidia-resiliency-ext==0.4.1 lm-resiliency==0.2.0"
        parser.error(f"pip install {packages}, or pass --peers torchrun")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the jobs are ended

    ours = {}
    with workspace(options) as folder:
        for workload in options.workloads:
            results, losses = defaultdict(list), {}
            for index, (launcher, counts, spares) in enumerate(plan_of(options, workload)):
                where = Path(folder, f"{workload}-{index}").resolve()
                settings = (spares, options.hang_seconds, *options.set)
                with Job(launcher, where, *settings, workload=workload) as job:
                    for found in measure(job, counts, losses):
                        results[found.kind, launcher].append(found)
            ours[workload] = report(workload, results)
    print()
    for workload, kind in (("compiled", "host loss"), ("transformers", "worker kill")):
        if kind in ours.get("toy", {}) and kind in ours.get(workload, {}):
            at_most(f"{kind}, {workload} over toy", ours[workload][kind] / ours["toy"][kind], 1.5)


if __name__ == "__main__":
    main()
