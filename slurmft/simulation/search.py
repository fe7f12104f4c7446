"""Looks for a schedule of faults that breaks an invariant, or after which the run gets stuck.

A seed chooses a small cluster, its settings, a few kinds of fault, and when each strikes. With
few kinds at a time, the common ones do not drown the rare. `python -m` this module with a seed to
replay it with its journal.
"""

import random
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

import msgspec

from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.history import requests
from slurmft.history.entries import Progress
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.simulation.agents import Agents
from slurmft.simulation.clock import EPOCH
from slurmft.simulation.faults import Kind
from slurmft.simulation.invariants import Invariants, require
from slurmft.simulation.world import World

FAULT_SECONDS = 60.0
LIMIT_SECONDS = 3000.0
HARMLESS = {"delay", "duplicates", "stuck_store"}  # these must never stop the training


def settings(seed: int) -> Config:
    pick = random.Random(f"settings {seed}").choice
    per_host, hosts = pick([1, 1, 2]), pick([2, 3, 4, 4, 6])
    values = {
        "run.seed": seed,
        "parallel.pp": 1,
        "parallel.dp": hosts * per_host,
        "train.steps": 50,
        "cluster.ranks_per_host": per_host,
        "cluster.spares": pick([0, 1, 2, 3]),
        "cluster.min_dp": pick([0, 0, per_host]),
        "slurm.max_steps": pick([32, 32, 2]),
        "slurm.requeue_seconds": 10,
        "checkpoint.peer_replicas": pick([0, 1, 1, 1, 2]),
        "checkpoint.snapshot_every_steps": pick([0, 1, 3]),
        "checkpoint.durable_every_steps": pick([0, 4, 10]),
        "checkpoint.keep_last": pick([1, 3]),
        "checkpoint.upload_timeout_seconds": 20,
        "parallel.timeout_seconds": 25,
        "health.host_silence_seconds": 6,
        "health.hang_seconds": 12,
        "health.start_seconds": 60,
        "health.stop_seconds": 30,
        "numerics.audit_every_steps": 3,
        "hardware.poll_seconds": 0.5,
        "assume.step_seconds": 1,
        "assume.restart_seconds": pick([1, 4]),
        "simulate.slowdown": 0.5,
        "simulate.agent_start_seconds": 2,
    }
    return Config.load("demo", *(f"{key}={value}" for key, value in values.items()))


class Trial:
    def __init__(self, seed: int) -> None:
        self._chance = chance = random.Random(f"faults {seed}")
        self.world = world = World(settings(seed), Agents)
        assert isinstance(world.fleet, Agents)
        self._agents = world.fleet
        self._invariants = Invariants(world, self._agents)
        world.shell.witnesses.append(self._invariants)
        world.kills_controllers, world.on_ended = True, self._on_ended
        world.jitter = lambda: world.chance.expovariate(50)
        peer_seconds, store_seconds = chance.choice([0.05, 0.7, 3]), chance.choice([0.2, 2, 6])
        world.site.adjust = partial(
            replace,
            peer_seconds=peer_seconds,
            store_seconds=store_seconds,
            audit_seconds=0.5,
            reboot_seconds=chance.uniform(1, 20),
        )
        self._faults: dict[str, Callable[[str], None]] = {
            **{kind: partial(self._harm, kind) for kind in get_args(Kind)},
            **{n[3:]: getattr(self, n) for n in dir(self) if n.startswith("do_")},
        }
        self.kinds = chance.sample(sorted(self._faults), chance.randint(1, 6))
        self.say: Callable[[str], None] = lambda line: None
        self.pages = self._late_pages = 0
        seconds = self._calm_at = 0.0
        for _ in range(chance.randint(2, 16)):  # half of them land in the wake of another
            near = seconds and chance.random() < 0.5
            seconds = (
                seconds + chance.expovariate(0.5) if near else chance.uniform(0, FAULT_SECONDS)
            )
            world.clock.at(EPOCH + seconds, self._strike, chance.choice(self.kinds))
            self._calm_at = max(self._calm_at, EPOCH + seconds + 30)
        world.clock.at(self._calm_at, self._calm_down)

    def run(self) -> RunRecord:
        """Raises ViolationError."""
        ended, record = self.world.run(LIMIT_SECONDS), self.world.shell.record
        require(ended, f"no end after the faults had stopped: {record.state}, {record.reason}")
        if HARMLESS.issuperset(self.kinds):
            require(not any(i.outage for i in record.incidents), "the training was stopped")
        return record

    def _strike(self, kind: str) -> None:
        hosts = [host for host in self._agents.by_name if self._agents.is_up(host)]
        if hosts and self.world.site.in_job:
            self.say(f"FAULT {kind} on {(host := self._chance.choice(hosts))}")
            self._faults[kind](host)

    def _calm_down(self) -> None:
        self._agents.duplicate_chance, self.world.shell.dies_after_actions = 0.0, None

    def _on_ended(self) -> None:
        """A person runs the same command again, after a stop or a page."""
        world, record = self.world, self.world.shell.record
        self.say(f"ENDED {record.state}: {record.reason}")
        if record.state == "completed":
            self._invariants.on_completed()
            world.end()
            return
        if record.state == "failed":
            self.pages += 1
            self._late_pages += world.clock.now > self._calm_at
            sound = [c.id.step for c in record.usable_checkpoints() if world.store.has_sound(c.id)]
            destroyed = world.store.rotten and not any(map(record.allows, sound))
            if destroyed and "usable" in record.reason:
                world.end()  # rightly, with nothing left to go on from
                return
            require(self._late_pages < 2, f"it fails with no new fault: {record.reason}")
            world.hardware.making_nans.clear()
            world.hardware.broken.clear()
        self._start_again(stopped=record.state == "stopped")

    def _start_again(self, stopped: bool) -> None:
        world = self.world
        if stopped:
            since = world.shell.record.accounted_until or 0
            self._invariants.stopped_seconds += world.clock.now + 5 - since
        world.clock.after(5, world.site.begin_job)

    def _harm(self, kind: Kind, host: str) -> None:
        if kind == "wrong" and self._invariants.was_ever["sdc"]:
            return  # a second one could outvote a sound host only by being wrong alike
        if kind in ("wrong", "slow"):
            self._invariants.was_ever["sdc" if kind == "wrong" else "straggler"].add(host)
        self.world.cause(kind, host)

    def _for_a_while(self, most_seconds: float) -> float:
        return self.world.clock.now + self._chance.uniform(0, most_seconds)

    def _ask(self, request: requests.Request) -> None:
        self.world.shell.post(ev.Asked("", request))

    def do_delay(self, host: str) -> None:
        agent = self._agents.by_name[host]
        agent.lag_seconds = self._chance.uniform(0, 2.5)
        self.world.clock.at(self._for_a_while(20), setattr, agent, "lag_seconds", 0.0)

    def do_duplicates(self, host: str) -> None:
        self._agents.duplicate_chance = self._chance.uniform(0, 0.5)

    def do_partition(self, host: str) -> None:
        self._agents.by_name[host].cut_until = self._for_a_while(15)

    def do_controller_partition(self, host: str) -> None:
        self._agents.controller_cut_until = self._for_a_while(20)

    def do_controller_crash(self, host: str) -> None:
        if self.world.shell.machine:
            self.world.site.lose_controller()

    def do_controller_crash_in_batch(self, host: str) -> None:
        self.world.shell.dies_after_actions = self._chance.choice([0, 1, 2, 4, 7])

    def do_batch_host(self, host: str) -> None:
        if self.world.shell.machine:
            self.world.site.lose_controller(with_host=host)
            self._agents.kill(host, silently=True)

    def do_agent_crash(self, host: str) -> None:
        self._agents.kill(host, silently=False)

    def do_job_killed(self, host: str) -> None:
        record = self.world.shell.record
        stopping = record.ending and record.ending[0] == "stopped"
        if record.generation and record.state in LIVE_STATES:
            if stopping:  # so the time until it is started again is not the run's
                self.world.site.kill_job(requeue=False)
                self._start_again(stopped=True)
            else:
                self.world.site.kill_job(requeue=True)

    def do_preemption(self, host: str) -> None:
        self.world.site.stop(ev.StopRequested("the job was preempted", "requeued"))

    def do_store_outage(self, host: str) -> None:
        self.world.store.is_up = False
        self.world.clock.at(self._for_a_while(25), setattr, self.world.store, "is_up", True)

    def do_stuck_store(self, host: str) -> None:
        self.world.store.stuck_until = self._for_a_while(25)

    def do_rotten_snapshot(self, host: str) -> None:
        agent = self._agents.by_name[host]
        self._invariants.rotten.update(id for id, _ in agent.shelf.holdings())
        agent.rotten.update((rank, id) for id, ranks in agent.shelf.holdings() for rank in ranks)
        self.world.cause("crash", self._chance.choice(list(self._agents.by_name)))

    def do_rotten_checkpoint(self, host: str) -> None:
        for rotten in (self.world.store.rotten, self._invariants.rotten):
            rotten.update(sorted(self.world.store.committed_at)[-1:])

    def do_nan_batch(self, host: str) -> None:
        if job := self.world.job:
            self.world.bad_batches[job.state.batch + 2] = "nan"

    def do_nan_host(self, host: str) -> None:
        if not self.world.hardware.making_nans:
            self.world.hardware.making_nans.add(host)
            self._invariants.has_nan_host = True

    def do_stop(self, host: str) -> None:
        self._ask(requests.Stop())

    def do_restart(self, host: str) -> None:
        usable = [c.id.step for c in self.world.shell.record.usable_checkpoints()]
        self._ask(requests.Restart(self._chance.choice([None, *usable])))

    def do_cordon(self, host: str) -> None:
        self._ask(requests.Cordon(host))
        self.world.clock.at(self._for_a_while(20), self._ask, requests.Uncordon(host))


def replay(seed: int) -> None:
    trial = Trial(seed)

    def say(line: str) -> None:
        print(f"{trial.world.clock.now - EPOCH:8.3f} {line}")

    def show(actions: list[ev.Action]) -> None:
        for action in actions:
            shown = action.entry if isinstance(action, ev.Journal) else action
            if not isinstance(shown, Progress):
                say(repr(shown)[:300])

    trial.say = say
    trial.world.shell.witnesses.insert(0, show)
    print(msgspec.json.encode(trial.world.config).decode(), trial.kinds, sep="\n")
    trial.run()


if __name__ == "__main__":
    replay(int(sys.argv[1]))
