"""The real supervisor and controller against 210 and 2,100 light agents on loopback sockets.

docs/benchmarks.md gives the method.
"""

import argparse
import asyncio
import gc
import logging
import math
import multiprocessing
import os
import resource
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import at_most, print_table
from load_agents import STEP_SECONDS, Fleet, LightAgent

from slurmft.checkpoint import keys
from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.config.checks import identity
from slurmft.control.hosts.placement import Allocation, arrange
from slurmft.health.blame import Failure
from slurmft.history.branches import last_step
from slurmft.history.journal import read_record
from slurmft.history.lease import Lease, holder
from slurmft.history.rundir import RunDir
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.local import LocalAgents, Terminal
from slurmft.launcher.prepare import Plan
from slurmft.launcher.supervisor import Supervisor
from slurmft.protocol import messages as msg

DATA_PARALLEL = {210: 13, 2100: 128}  # for so many agents; the rest are spares
WINDOW_STEPS = 10
RUN_SECONDS, MTBF_SECONDS = 61 * 86_400, 3 * 3600
PATIENCE_SECONDS = 60.0
ABANDONED = SnapshotId(0, 1)
STEP_BYTES = "journal and metrics, bytes a step"
INCIDENT_BYTES = "journal and metrics, bytes an incident"
START_BYTES = "an agent's start order, bytes"
RESHARD_BYTES = "a rank's look-ups to reshard, bytes"
COMMITS_HIT = 5  # the slowest fault, and the one that varies most
EXPECTED = ["worker_exit", "host_lost", "host_lost", *["worker_exit"] * COMMITS_HIT, "controller"]


def configure(folder: Path, agents: int, dp: int) -> Config:
    """The preset. Replicas are compared more often, so that the window sees it."""
    settings = {
        "run.dir": folder,
        "parallel.dp": dp,
        "train.global_batch": 16 * dp,
        "cluster.spares": agents - 16 * dp,
        "numerics.compare_every_steps": WINDOW_STEPS,
    }
    return Config.load("llama3-405b", *[f"{key}={value}" for key, value in settings.items()])


def supervise(config: Config) -> None:
    """As `slurmft run` does, under the usual limit on open files, and starting no agents."""
    run = RunDir(config.run.dir)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    os.dup2(os.open(run.logs / "console.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    lease, bad_hosts = Lease(run), BadHosts(config, real_hosts=False)
    supervisor = Supervisor(run, lease, LocalAgents(run), Terminal(), bad_hosts, "127.0.0.1")
    asyncio.run(supervisor.run("launch", []))
    lease.release()


async def until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE_SECONDS:g} s for {what}")
        await asyncio.sleep(0.02)


class Trial:
    def __init__(self, config: Config, hosts: list[str]) -> None:
        self.config, self.hosts, self.run = config, hosts, RunDir(config.run.dir)
        self.figures = {"peak memory, MB": 0.0}

    async def play(self) -> None:
        await until("the controller", lambda: (lease := holder(self.run)) and lease.url)
        self.fleet = fleet = Fleet(self.run, self.config, self.hosts)
        gc.freeze()
        gc.disable()  # its pauses would be taken for the controller's
        began_at, cpu_seconds = time.monotonic(), self.cpu_seconds()
        await self.resumed()
        self.figures["all connect at once: start order, s"] = self.last(msg.Start) - began_at
        self.figures["all connect at once: its CPU time, s"] = self.cpu_seconds() - cpu_seconds

        await self.train(2)
        await self.steady()
        before_bytes = self.stored_bytes()
        await self.fail("worker exit", self.crash_worker)
        await self.fail("host closes", lambda: self.lose_host().task.cancel())
        await self.fail("host goes silent", lambda: self.lose_host().fall_silent())
        self.figures[INCIDENT_BYTES] = (self.stored_bytes() - before_bytes) / 3
        for _ in range(COMMITS_HIT):
            await self.train(1, checkpoint=True)
            await self.persisted(SnapshotId(fleet.active()[0].generation, fleet.step))
            await self.fail("worker exit in a commit", self.crash_worker)
        await self.restart_controller()

    async def steady(self) -> None:
        """Ten steps, with one each of checkpoint, deletion, round of audits and comparison."""
        fleet, figures = self.fleet, self.figures
        await asyncio.sleep(self.step_at + STEP_SECONDS - time.monotonic())
        began_at, cpu_seconds, nbytes = time.monotonic(), self.cpu_seconds(), self.stored_bytes()
        await self.train(WINDOW_STEPS - 2, checkpoint=True)
        id = SnapshotId(1, fleet.step)
        (fleet.store / keys.started(ABANDONED, self.config.parallel.world_size)).touch()
        commit = asyncio.create_task(self.time_commit(id))
        await self.train(2)
        await asyncio.sleep(self.step_at + STEP_SECONDS - time.monotonic())
        figures["commit, s"] = await commit
        await until("a deletion", lambda: not (fleet.store / keys.shard(ABANDONED, 0)).exists())
        figures["cores"] = (self.cpu_seconds() - cpu_seconds) / (time.monotonic() - began_at)
        figures[STEP_BYTES] = (self.stored_bytes() - nbytes) / WINDOW_STEPS
        figures["manifest, MB"] = (fleet.store / keys.manifest(id)).stat().st_size / 1e6
        record = read_record(self.run)
        if len(record.clean_steps) < self.config.cluster.spares or not record.compared_step:
            raise RuntimeError("the audits or the comparison did not take place")

    async def time_commit(self, id: SnapshotId) -> float:
        """From the last host's report. The manifest's file appears when it is durable."""
        await self.persisted(id)
        await until("the commit", (self.fleet.store / keys.manifest(id)).exists)
        return time.monotonic() - self.fleet.persisted_at[id]

    async def train(self, steps: int, checkpoint: bool = False) -> None:
        for left in reversed(range(steps)):
            await asyncio.sleep(self.step_at + STEP_SECONDS - time.monotonic())
            self.step_at = time.monotonic()
            self.fleet.finish_step(checkpoint and not left)

    async def persisted(self, id: SnapshotId) -> None:
        world_size = self.config.parallel.world_size
        await until("the shards", lambda: self.fleet.persisted_count[id] == world_size)

    async def resumed(self) -> None:
        await until("the start orders", lambda: self.fleet.all_heard(msg.Start))
        self.step_at = time.monotonic() - STEP_SECONDS + 2  # a short step saves waiting

    async def fail(self, name: str, cause: Callable[[], object]) -> None:
        fleet, figures = self.fleet, self.figures
        fleet.heard_at.clear()
        failed_at, wall_time = time.monotonic(), time.time()
        cause()
        await self.resumed()
        detection = read_record(self.run).incidents[-1].detected_at - wall_time
        measured = {
            f"{name}: detected, s": detection,
            f"{name}: halt order, s": self.last(msg.Halt) - failed_at,
            f"{name}: start order, s": self.last(msg.Start) - failed_at,
        }
        figures.update({key: max(figures.get(key, 0), value) for key, value in measured.items()})
        await self.train(1)
        await asyncio.sleep(1.5)  # for the copies to the peers

    def crash_worker(self) -> None:
        """Another host's each time, as a repeat would have the host benched."""
        agent = self.fleet.active()[self.fleet.step]
        summary, evidence = "was ended by signal 11", ("a line of its log " * 6 + "\n") * 20
        failure = Failure(agent.ranks[0], time.time(), summary, evidence, False, signalled=True)
        agent.post(msg.Failed(agent.generation, failure))

    def lose_host(self) -> LightAgent:
        return self.fleet.agents.pop(self.fleet.active()[3 * self.fleet.step].host)

    async def restart_controller(self) -> None:
        """A step ends while there is no controller, and must still be recorded."""
        fleet, generation = self.fleet, self.fleet.active()[0].generation
        self.note_memory()
        fleet.heard_at.clear()
        killed_at = time.monotonic()
        os.kill(self.pid(), signal.SIGKILL)
        fleet.finish_step()
        await until(
            "adoption", lambda: all(a.host in fleet.heard_at[msg.Replay] for a in fleet.active())
        )
        self.figures["controller restart: adopted, s"] = self.last(msg.Replay) - killed_at
        self.figures["controller restart: its CPU time, s"] = self.cpu_seconds()
        await until("the snapshot", lambda: fleet.all_heard(msg.Retain))
        await until("the step", lambda: last_step(self.run, generation) == fleet.step)
        self.note_memory()
        record = read_record(self.run)
        kinds = [incident.kind for incident in record.incidents]
        if missed := [kind for kind in EXPECTED if kinds.count(kind) < EXPECTED.count(kind)]:
            raise RuntimeError(f"no incident was recorded for {missed}")
        self.figures["false alarms"] = (
            len(kinds) - len(EXPECTED) + len(record.notes) + record.generation - generation
        )
        self.figures[START_BYTES] = fleet.largest_start_bytes

    def last(self, kind: type) -> float:
        heard_at = self.fleet.heard_at[kind]
        return max(heard_at[host] for host in self.fleet.agents if host in heard_at)

    def pid(self) -> int:
        return holder(self.run).controller_pid

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid()}/stat").read_text().rpartition(") ")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def note_memory(self) -> None:
        status = Path(f"/proc/{self.pid()}/status").read_text()
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
        self.figures["peak memory, MB"] = max(self.figures["peak memory, MB"], peak)

    def stored_bytes(self) -> int:
        return sum(
            f.stat().st_size for d in (self.run.journal, self.run.metrics) for f in d.iterdir()
        )


def fill_store(store: Path, world_size: int) -> None:
    """Empty files in place of a checkpoint's shards, for retention to find and delete."""
    for rank in range(world_size):
        path = store / keys.shard(ABANDONED, rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT))


def measure(folder: Path, agents: int) -> dict[str, float]:
    config = configure(folder, agents, DATA_PARALLEL[agents])
    hosts = [f"gpu-h100-{number:04}" for number in range(agents)]
    allocation = Allocation(
        domains=arrange(hosts, config.cluster, {}),
        hosts_per_srun=math.ceil(agents / config.slurm.max_steps),
    )
    fill_store(folder / "checkpoints", config.parallel.world_size)
    Plan(config, [], identity(config, None), None).write(config, allocation, "127.0.0.1")
    supervisor = multiprocessing.get_context("fork").Process(target=supervise, args=[config])
    supervisor.start()
    trial = Trial(config, hosts)
    try:
        asyncio.run(trial.play())
    except Exception:
        print((trial.run.logs / "console.log").read_text()[-4000:], trial.figures)
        raise
    finally:
        supervisor.kill()  # and the controller dies with it
        supervisor.join()
    trial.figures[RESHARD_BYTES] = trial.fleet.shards.index_bytes(folder / "checkpoints")
    return trial.figures


def judge(figures: dict[str, float]) -> None:
    at_most("cores", figures["cores"], 0.5)
    at_most("peak memory, MB", figures["peak memory, MB"], 1000)
    at_most("false alarms", figures["false alarms"], 0)
    for failure in ("worker exit", "worker exit in a commit", "host closes"):
        at_most(f"{failure}, to the last start order, s", figures[f"{failure}: start order, s"], 2)
    silent = figures["host goes silent: start order, s"] - figures["host goes silent: detected, s"]
    at_most("host goes silent, from detection to the last start order, s", silent, 2)
    at_most("commit, s", figures["commit, s"], 5)
    nbytes = figures[STEP_BYTES] / STEP_SECONDS + figures[INCIDENT_BYTES] / MTBF_SECONDS
    at_most("journal and metrics of two months, GB", nbytes * RUN_SECONDS / 1e9, 2)


def judge_growth(small: dict[str, float], large: dict[str, float]) -> None:
    for name in ("cores", "peak memory, MB", STEP_BYTES, INCIDENT_BYTES):
        at_most(f"growth with ten times the agents of {name}", large[name] / small[name], 10)
    for name in (START_BYTES, RESHARD_BYTES):  # larger numbers have more digits
        at_most(f"growth with ten times the agents of {name}", large[name] / small[name], 1.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, choices=DATA_PARALLEL, help="only this size")
    parser.add_argument("--dir", default=tempfile.gettempdir(), help="where run directories go")
    options = parser.parse_args()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    logging.getLogger("slurmft.agent").setLevel(logging.ERROR)
    sizes = [options.agents] if options.agents else list(DATA_PARALLEL)
    with tempfile.TemporaryDirectory(prefix="slurmft-bench-", dir=options.dir) as folder:
        results = [measure(Path(folder, str(agents)), agents) for agents in sizes]
    rows = {name: [figures[name] for figures in results] for name in results[0]}
    print_table("The controller", [f"{agents:,} agents" for agents in sizes], rows)
    if sizes[-1] == max(DATA_PARALLEL):
        judge(results[-1])
    if len(results) > 1:
        judge_growth(*results)


if __name__ == "__main__":
    main()
