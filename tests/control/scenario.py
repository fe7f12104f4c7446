"""The words that the controller's tests use to play a story on the simulator's world.

Hosts h0 to h3 train one rank each, and h4 is the spare. A step takes a tenth of a second, and
everything else much less. With a `seed`, every message is also delayed at random.
"""

from dataclasses import replace
from functools import partial

import msgspec

from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control.hosts.placement import Allocation
from slurmft.health.findings import Finding
from slurmft.history.record import RunRecord
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.simulation.controller import decode_entry
from slurmft.simulation.training import Worker
from slurmft.simulation.world import World

STEP_SECONDS = 0.1
DEFAULTS = (
    *("parallel.pp=1", "parallel.dp=4", "checkpoint.keep_last=1000"),
    *(f"assume.step_seconds={STEP_SECONDS}", "assume.stall_seconds=0.001"),
    *("assume.restart_seconds=0.1", "simulate.agent_start_seconds=0.01"),
)
QUICK = {"peer_seconds": 0.01, "store_seconds": 0.01, "audit_seconds": 0.01}


class ScriptedWorker(Worker):
    """Trains as its scenario's script says."""

    def __init__(self, script, *arguments):
        super().__init__(*arguments)
        self.script, self.generation = script, self.job.start.generation

    def begin_step(self):
        if self.script.crashes(self):
            self.script.crash(self.rank)
        else:
            super().begin_step()

    def step_seconds(self):
        return self.script.seconds_of(self.begun)

    def makes_nan(self, batch):
        return self.script.makes_nan(self, batch)

    def send(self, message):
        script, change = self.script, partial(msgspec.structs.replace, message)
        match message:
            case msg.StepDone():
                loss = script.loss_of(message.step, self.job.start.overrides)
                message = change(scalars={"loss": loss}, **script.more_of(self))
            case local.Claim() if script.claim_of:
                message = change(checksums=script.claim_of(self))
            case local.Open() if not script.controller.builtin:
                return  # A script with no Worker reports nothing but its end.
        super().send(message)


class Scenario(World):
    def __init__(
        self,
        *overrides,
        seed=None,
        after=None,
        seconds_of=None,
        plain_script=False,
        timings=None,
        **allocation,
    ):
        """With `after`, that scenario's job is killed, and this one begins 100 s later."""
        super().__init__(Config.load("demo", *DEFAULTS, f"run.seed={seed or 0}", *overrides))
        cluster, controller = self.cluster, self.controller

        # The script. A test replaces any of these.
        self.seconds_of = seconds_of or (lambda step: cluster.timings.step_seconds)
        self.loss_of = lambda step, overrides: 1.0
        self.makes_nan = lambda worker, batch: False
        self.crashes = lambda worker: False
        self.more_of = lambda worker: {}  # further fields of a worker's StepDone
        self.claim_of = None

        # What the controller has done.
        self.entries, self.rows, self.sent, self.told, self.dismissed = [], [], [], [], []
        if after:
            self.entries, self.clock.now = list(after.entries), after.now + 100
            cluster.states = dict(after.cluster.states)
            cluster.store.committed_at = dict(after.store.committed_at)
            cluster.store.branches, cluster.store.pruned = after.store.branches, after.store.pruned
            controller.record = self.replay()
        self.began_at, self.store, self.rng = self.now, cluster.store, cluster.rng
        self.hosts, self.hardware = self.fleet.hosts, cluster.hardware
        self.hardware.shows_in = after.hardware.shows_in if after else "audits"
        if seed is not None:
            cluster.jitter = partial(cluster.rng.expovariate, 3 / STEP_SECONDS)
        self.fleet.new_worker = partial(ScriptedWorker, self)
        controller.builtin, controller.may_die = not plain_script, True
        controller.listeners.append(self._note)
        controller.summarise()
        self._post, controller.post = controller.post, self.post
        names = [f"h{n}" for n in range(self.config.parallel.dp + self.config.cluster.spares)]
        self.hardware.slow = dict.fromkeys(names, 0.0)  # so that every rank reports its timings
        self.supervisor.adjust = partial(replace, audit_step_seconds=0, **QUICK | (timings or {}))
        self.supervisor.allocation = Allocation(domains={n: n for n in names}, **allocation)
        self.supervisor.launch()

    def _note(self, actions):
        for action in actions:
            match action:
                case ev.Journal():
                    self.entries.append(msgspec.json.encode(action.entry))
                case ev.Send() | ev.Broadcast():
                    self.sent.append(action.order)
                    if isinstance(action.order, msg.Dismiss) and isinstance(action, ev.Send):
                        self.dismissed.append(action.host)
                case ev.Measure():
                    self.rows.append(action.step)
                case ev.Relayed() | ev.Answer():
                    self.told.append(action)

    def post(self, event):
        if isinstance(event, ev.Received) and isinstance(event.message, msg.Persisted):
            assert not event.message.corrupt, "told to persist a snapshot that was overwritten"
        self._post(event)

    # Passing time.

    def run(self, until=lambda: False, each_move=lambda: None):
        for _ in range(2_000_000):
            if until() or self.is_over:
                return
            assert self.advance(), f"nothing more will happen: {self.record}"
            each_move()
        raise AssertionError(f"no end in sight: {self.record}")

    def run_for(self, seconds):
        done = []
        self.clock.after(seconds, done.append, True)
        self.run(lambda: done)

    def run_to(self, step):
        """Stops early in the next step, when this one's snapshot has been taken and copied."""
        self.run(lambda: self.record.state == "running" and self.record.step >= step)
        self.run_for(STEP_SECONDS / 3)

    def move(self, count=1):
        """Lets this many things happen, wherever that leaves the run."""
        moves = iter(range(count))
        self.run(lambda: next(moves, None) is None)

    # Faults, and people.

    def crash(self, rank, summary="raised", **details):
        self.fleet.job.crash(self.host_of(rank), summary, **details)

    def hang(self, rank):
        self.cause("hang", self.host_of(rank))

    def freeze(self, rank):
        """The rank stops inside a collective, so it looks like all those that wait for it."""
        self.worker(rank).alive = False
        self.fleet.job.block(self.host_of(rank))

    def kill(self, name, silently=False):
        if not silently and not self.hosts[name].joined:
            self.post(ev.HostGone(name, "died"))
        self.fleet.kill(name, silently)

    def find(self, name, action, summary="a GPU is broken"):
        self.fleet.report(name, msg.Found(Finding("test", action, summary)))

    def replace_controller(self, lost_batch_host=""):
        self.supervisor.lose_controller(lost_batch_host)
        self.run(lambda: self.controller.machine)

    def ask(self, request):
        self.post(ev.Asked("", request))
        answer = next(told for told in reversed(self.told) if isinstance(told, ev.Answer))
        return answer.accepted, answer.text

    # Looking.

    @property
    def now(self):
        return self.clock.now

    @property
    def record(self):
        return self.controller.record

    @property
    def is_over(self):
        return bool(self.controller.machine) and not self.controller.is_running

    def worker(self, rank):
        return next(worker for worker in self.fleet.job.workers if worker.rank == rank)

    def host_of(self, rank):
        return self.worker(rank).host

    def running_rank(self, name):
        """The rank of the host's worker, if it has one that is alive in the newest job."""
        job, workers = self.fleet.job, self.hosts[name].workers.values()
        return next((w.rank for w in workers if w.alive and w.job is job), None)

    def replay(self):
        record = RunRecord()
        for line in self.entries:
            record.apply(decode_entry(line))
        return record

    def restorable(self, without=None):
        """The newest step of which live hosts hold every shard."""
        held = {}
        for host in self.hosts.values():
            if host.alive and host is not without:
                for id, ranks in host.cache.holdings():
                    held.setdefault(id, set()).update(ranks)
        whole = [id.step for id, ranks in held.items() if len(ranks) == self.config.parallel.dp]
        return max(whole, default=0)

    def kinds(self):
        return [incident.kind for incident in self.record.incidents]

    def stored_steps(self):
        return sorted(id.step for id in self.store.committed_at)

    def cordoned(self):
        return [host.id for host in self.record.hosts.values() if host.state == "cordoned"]

    def history(self):
        """The steps that were measured and never undone."""
        steps = []
        for row in self.rows:
            steps = [step for step in steps if step < row.step] + [row.step]
        return steps
