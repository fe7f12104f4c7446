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
from slurmft.history.entries import CheckpointAdded, Progress
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.launcher.supervisor import MOVED_SECONDS
from slurmft.simulation.clock import EPOCH
from slurmft.simulation.controller import Directory
from slurmft.simulation.faults import Kind
from slurmft.simulation.invariants import Invariants, require
from slurmft.simulation.world import World

FAULT_SECONDS = 60.0
LIMIT_SECONDS = 3000.0
WAYS_TO_LEAVE = ("dead", "agent_crash", "cordon", "preemption", "job_killed")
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
        "numerics.self_test": "false" if seed % 8 == 5 else "true",  # so that audits convict too
        "hardware.poll_seconds": 0.5,
        "assume.step_seconds": 1,
        "assume.restart_seconds": pick([1, 4]),
        "simulate.slowdown": 0.5,
        "simulate.agent_start_seconds": 2,
        "cluster.refill": pick(["false", "true"]),
        "health.probation_seconds": pick([300, 1, 5]),
        "assume.repair_hours": pick([24, 10 / 3600]),
    }
    return Config.load("demo", *(f"{key}={value}" for key, value in values.items()))


def _one_in_ten(rng: random.Random) -> bool:
    return rng.random() < 0.1


class Trial:
    """One seed's run. Owns its schedule of faults, and plays the person who restarts the run."""

    def __init__(self, seed: int) -> None:
        self._rng = rng = random.Random(f"faults {seed}")
        self.world = world = World(settings(seed))
        self._cluster, self._clock, self._fleet = world.cluster, world.clock, world.fleet
        self._controller, self._supervisor = world.controller, world.supervisor
        self._invariants = Invariants(world)
        world.controller.listeners += [self._invariants, self._on_actions]
        self._loses_last = False
        world.controller.on_forgetting = self._invariants.on_forgetting
        world.controller.may_die, world.supervisor.on_ended = True, self._on_ended
        world.cluster.jitter = partial(world.cluster.rng.expovariate, 50)
        peer_seconds, store_seconds = rng.choice([0.05, 0.7, 3]), rng.choice([0.2, 2, 6])
        self._supervisor.adjust = partial(
            replace,
            peer_seconds=peer_seconds,
            store_seconds=store_seconds,
            audit_seconds=0.5,
            test_period_steps=8 if seed % 8 == 1 else 1,
            reboot_seconds=rng.uniform(1, 20),
        )
        self._faults: dict[str, Callable[[str], None]] = {
            **{kind: partial(self._harm, kind) for kind in get_args(Kind)},
            **{n[3:]: getattr(self, n) for n in dir(self) if n.startswith("do_")},
        }
        self.kinds = rng.sample(sorted(self._faults), rng.randint(1, 6))
        world.cluster.hardware.shows_in = "training's products" if seed % 2 else "any product"
        if seed % 4 == 3 and not world.config.cluster.min_dp:  # Only a second host can see this.
            world.cluster.hardware.shows_in = "some values"
        world.cluster.is_reentrant = seed % 3 != 0
        world.cluster.misses_deadline = partial(_one_in_ten, random.Random(f"survivors {seed}"))
        if seed % 5 == 2:
            world.cluster.save_steps.add(0)
        self.say: Callable[[str], None] = lambda line: None
        self.pages = self._late_pages = 0
        seconds = self._calm_at = 0.0
        for _ in range(rng.randint(2, 16)):  # half of them land in the wake of another
            near = seconds and rng.random() < 0.5
            seconds = seconds + rng.expovariate(0.5) if near else rng.uniform(0, FAULT_SECONDS)
            self._clock.at(EPOCH + seconds, self._strike, rng.choice(self.kinds))
            self._calm_at = max(self._calm_at, EPOCH + seconds + 30)
        self._clock.at(self._calm_at, self._calm_down)
        # The pool matters only after other faults, so its events come on top of any kinds.
        pool = random.Random(f"pool {seed}")
        for _ in range(pool.choice([0, 0, 2, 6])):
            self._clock.at(pool.uniform(EPOCH, self._calm_at - 30), self._stir_pool, pool)

    def run(self) -> RunRecord:
        """Raises ViolationError."""
        ended, record = self.world.run(LIMIT_SECONDS), self._controller.record
        require(ended, f"no end after the faults had stopped: {record.state}, {record.reason}")
        if HARMLESS.issuperset(self.kinds):
            require(not any(i.outage for i in record.incidents), "the training was stopped")
        return record

    def _strike(self, kind: str) -> None:
        hosts = [host for host in self._fleet.hosts if self._fleet.is_up(host)]
        if hosts and self._supervisor.in_job:
            self.say(f"FAULT {kind} on {(host := self._rng.choice(hosts))}")
            self._faults[kind](host)

    def _stir_pool(self, rng: random.Random) -> None:
        """A person adds spares, an extra job ends with or without notice, or sbatch fails."""
        supervisor, chance = self._supervisor, rng.random()
        if not supervisor.in_job:
            return
        if chance < 0.1:
            supervisor.refuses_until = self._clock.now + rng.uniform(0, 30)
        elif chance < 0.6 and supervisor.extra_jobs:
            self.say(f"FAULT job {(job_id := rng.choice(list(supervisor.extra_jobs)))} ends")
            supervisor.end_extra_job(job_id, rng.choice([0, 1, 20]))
        else:
            supervisor.add_spares(rng.randint(1, 2))

    def _calm_down(self) -> None:
        self._cluster.network.duplicate_chance, self._controller.dies_after_actions = 0.0, None

    def _on_ended(self) -> None:
        """A person runs the same command again, after a stop or a page."""
        world, record = self.world, self._controller.record
        self.say(f"ENDED {record.state}: {record.reason}")
        if record.state == "completed":
            self._invariants.on_completed()
            world.end()
            return
        if record.state == "failed" and "taken over" in record.reason:
            require(not self._cluster.store.is_ours, "it gave up a store that was its own")
            self._cluster.store.is_ours = True
        elif record.state == "failed":
            self.pages += 1
            self._late_pages += self._clock.now > self._calm_at
            sound = [
                c.id.step
                for c in record.usable_checkpoints()
                if self._cluster.store.has_sound(c.id)
            ]
            store = self._cluster.store
            harmed = store.rotten or store.lost or self._invariants.has_forgotten
            destroyed = harmed and not any(map(record.allows, sound))
            is_beyond_reach = store.lost and "no checkpoint from before that" in record.reason
            if (destroyed and "usable" in record.reason) or is_beyond_reach:
                world.end()  # It was right to fail: nothing is left to go on from.
                return
            require(self._late_pages < 2, f"it fails with no new fault: {record.reason}")
            if "did not help" in record.reason:  # The person mends the batches that lie so close.
                bad, overrides = self._cluster.bad_batches, record.overrides
                for batch in [b for b in bad if overrides.skipping([(b, 1)]) != overrides]:
                    del bad[batch]
            if "no third host" in record.reason:  # The person tests the two, and mends one.
                self._cluster.hardware.wrong.clear()
            self._cluster.hardware.making_nans.clear()
            self._cluster.hardware.broken.clear()
        self._start_again(stopped=record.state == "stopped")

    def _start_again(self, stopped: bool) -> None:
        if stopped:
            since = self._controller.record.accounted_until or 0
            self._invariants.stopped_seconds += self._clock.now + 5 - since
        self._clock.after(5, self._supervisor.begin_job)

    def _harm(self, kind: Kind, host: str) -> None:
        if kind == "wrong" and self._invariants.was_ever["sdc"]:
            return  # One wrong host is enough: two would outvote a sound one only if wrong alike.
        if kind in ("wrong", "slow"):
            self._invariants.was_ever["sdc" if kind == "wrong" else "straggler"].add(host)
        self.world.cause(kind, host)
        if kind == "wrong" and (way := self._rng.choice([None, *WAYS_TO_LEAVE])):
            self._clock.at(self._for_a_while(4), self._leave, way, host)

    def _leave(self, way: str, host: str) -> None:
        """A wrong host often leaves before its turn to be audited has come."""
        if self._supervisor.in_job and self._fleet.is_up(host):
            self.say(f"FAULT {way} on {host}")
            self._faults[way](host)

    def _for_a_while(self, most_seconds: float) -> float:
        return self._clock.now + self._rng.uniform(0, most_seconds)

    def _ask(self, request: requests.Request) -> None:
        self._controller.post(ev.Asked("", request))

    def do_delay(self, host: str) -> None:
        lag_seconds = self._cluster.network.lag_seconds
        lag_seconds[host] = self._rng.uniform(0, 2.5)
        self._clock.at(self._for_a_while(20), lag_seconds.pop, host, None)

    def do_duplicates(self, host: str) -> None:
        self._cluster.network.duplicate_chance = self._rng.uniform(0, 0.5)

    def do_partition(self, host: str) -> None:
        self._cluster.network.cut_until[host] = self._for_a_while(15)

    def do_controller_partition(self, host: str) -> None:
        self._cluster.network.controller_cut_until = self._for_a_while(20)

    def do_controller_crash(self, host: str) -> None:
        if self._controller.machine:
            self._supervisor.lose_controller()

    def do_controller_crash_in_batch(self, host: str) -> None:
        self._controller.dies_after_actions = self._rng.choice([0, 1, 2, 4, 7])

    def do_batch_host(self, host: str) -> None:
        if self._controller.machine:
            self._supervisor.lose_controller(with_host=host)
            self._fleet.kill(host, silently=True)

    def do_agent_crash(self, host: str) -> None:
        self._fleet.kill(host, silently=False)

    def do_job_killed(self, host: str) -> None:
        record = self._controller.record
        if record.state in LIVE_STATES:
            self._controller.die()
            stopping = _is_stopping(self._controller.record)
            self._supervisor.kill_job(requeue=not stopping)
            if stopping:
                self._start_again(stopped=True)

    def do_full_directory(self, host: str) -> None:
        """Half of the time the controller dies in the spell, and its newest entries with it."""
        self._refuse_writes("full", until := self._for_a_while(30))
        if self._rng.random() < 0.5:
            self._clock.at(until - 0.01, self._strike, "controller_crash")

    def do_moved_directory(self, host: str) -> None:
        """It is put back in time, or else the launch ends and a person resumes it where it is."""
        self._refuse_writes("missing", until := self._for_a_while(2 * MOVED_SECONDS))
        if until > self._clock.now + MOVED_SECONDS:
            self._clock.after(MOVED_SECONDS, self._resume_by_hand, None)

    def do_older_journal(self, host: str) -> None:
        """A person copies the journal now. Later they kill the job, and put that copy back."""
        record, stopped_seconds = self._controller.record, self._invariants.stopped_seconds
        if record.generation and record.state in LIVE_STATES and not record.exit_plan:
            older = (msgspec.json.encode(record), stopped_seconds)
            self._clock.at(self._for_a_while(30), self._resume_by_hand, older)
            self._give_something_to_forget()

    def _refuse_writes(self, directory: Directory, until: float) -> None:
        if self._controller.is_running:
            self._controller.set_directory(directory)
            self._clock.at(until, self._controller.set_directory, "sound")
            self._give_something_to_forget()

    def _give_something_to_forget(self) -> None:
        if self._rng.random() < 0.5 and not self._cluster.bad_batches:
            self.do_nan_batch("")

    def _resume_by_hand(self, older: tuple[bytes, float] | None) -> None:
        controller = self._controller
        if controller.is_running and (older or controller.directory == "missing"):
            self.say("FAULT the journal is put back" if older else "FAULT the directory is gone")
            self._supervisor.kill_job(requeue=False)
            if older:
                journal, self._invariants.stopped_seconds = older
                controller.put_back(journal)
            self._start_again(stopped=_is_idle(controller.record))

    def do_preemption(self, host: str) -> None:
        self._supervisor.stop(ev.StopRequested("the job was preempted", "requeued"))

    def do_store_outage(self, host: str) -> None:
        self._cluster.store.is_up = False
        self._clock.at(self._for_a_while(25), setattr, self._cluster.store, "is_up", True)

    def do_unmount(self, host: str) -> None:
        self._cluster.store.is_mounted = False
        self._clock.at(self._for_a_while(25), setattr, self._cluster.store, "is_mounted", True)

    def do_lost_checkpoint(self, host: str) -> None:
        """The newest goes now, and the last step's as soon as it is written."""
        if self._controller.record.state == "completed":
            return  # The run is over, though its job has not ended yet.
        self._lose_newest()
        self._loses_last = self._rng.random() < 0.5

    def _lose_newest(self) -> None:
        if store := self._cluster.store.committed_at:
            self._invariants.on_lost(id := max(store))
            self._cluster.store.lose(id)

    def _on_actions(self, actions: list[ev.Action]) -> None:
        for action in actions if self._loses_last else ():
            if isinstance(action, ev.Journal) and isinstance(action.entry, CheckpointAdded):
                last_step = self.world.config.train.steps
                if action.entry.checkpoint.id.step == last_step and self._loses_last:
                    self._loses_last = False
                    self._lose_newest()

    def do_removed_checkpoint(self, host: str) -> None:
        store = self._cluster.store
        if len(store.committed_at) > 1 and (
            ids := sorted(store.branches.keys() & store.committed_at)
        ):
            self._invariants.on_removed(id := self._rng.choice(ids))
            store.remove(id)

    def do_second_writer(self, host: str) -> None:
        """Another job has the store, until the person gives it back to start the run again."""
        self._cluster.store.is_ours = False

    def do_save(self, host: str) -> None:
        """From now on, the script saves some of the steps that the run has not begun yet."""
        if not (job := self._fleet.job):
            return
        first = max(job.state.step, *(id.step for id in self._cluster.states), 0) + 2
        self._cluster.save_steps.update(range(first, first + 8, self._rng.randint(1, 8)))

    def do_stuck_store(self, host: str) -> None:
        self._cluster.store.stuck_until = self._for_a_while(25)

    def do_rotten_snapshot(self, host: str) -> None:
        agent = self._fleet.hosts[host]
        self._invariants.rotten.update(id for id, _ in agent.cache.holdings())
        agent.rotten.update((rank, id) for id, ranks in agent.cache.holdings() for rank in ranks)
        self.world.cause("crash", self._rng.choice(list(self._fleet.hosts)))

    def do_rotten_checkpoint(self, host: str) -> None:
        for rotten in (self._cluster.store.rotten, self._invariants.rotten):
            rotten.update(sorted(self._cluster.store.committed_at)[-1:])

    def do_nan_batch(self, host: str) -> None:
        if job := self._fleet.job:
            self._cluster.bad_batches[job.state.batch + 2] = "nan"

    def do_nan_host(self, host: str) -> None:
        if not self._cluster.hardware.making_nans:
            self._cluster.hardware.making_nans.add(host)
            self._invariants.has_nan_host = True

    def do_stop(self, host: str) -> None:
        self._ask(requests.Stop())

    def do_restart(self, host: str) -> None:
        usable = [c.id.step for c in self._controller.record.usable_checkpoints()]
        self._ask(requests.Restart(self._rng.choice([None, *usable])))

    def do_cordon(self, host: str) -> None:
        self._ask(requests.Cordon(host))
        self._clock.at(self._for_a_while(20), self._ask, requests.Uncordon(host))


def _is_stopping(record: RunRecord) -> bool:
    return bool(record.exit_plan and record.exit_plan[0] == "stopped")


def _is_idle(record: RunRecord) -> bool:
    """Whether the time until a launch by hand is not the run's: it is stopping, or never began."""
    never_began = not record.generation and not record.exit_plan and record.state in LIVE_STATES
    return never_began or _is_stopping(record)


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
    trial.world.controller.listeners.insert(0, show)
    print(msgspec.json.encode(trial.world.config).decode(), trial.kinds, sep="\n")
    trial.run()


if __name__ == "__main__":
    replay(int(sys.argv[1]))
