"""The real state machine and the agents' real shelves, on a seeded clock and network.

Each host has one rank. Messages between a host and the controller keep their order, but anything
may be overtaken by anything on another path.
"""

import math
import random
from collections import deque
from functools import partial

import msgspec
from msgspec.structs import replace

from slurmft.agent.snapshot_cache import SnapshotCache, slots_per_rank
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import merge
from slurmft.checkpoint.retention import expired
from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control.course import Phase
from slurmft.control.machine import Machine
from slurmft.control.placement import Allocation
from slurmft.health.blame import Failure
from slurmft.health.findings import Finding
from slurmft.health.hangs import RankState
from slurmft.history.entries import AnyEntry, CheckpointRecord, Resumed
from slurmft.history.record import RunRecord
from slurmft.protocol import messages as msg
from slurmft.protocol.overrides import ScheduleOverrides

STEP_SECONDS = 0.1


class Host:
    def __init__(self, world, name):
        self.world, self.name = world, name
        self.shelf = SnapshotCache(slots_per_rank(world.config))
        self.transfers, self.kept, self.findings = [], [], []
        self.alive, self.running, self.warm, self.start = True, False, False, None
        self.standing, self.hung, self.speed = None, False, 1.0
        self.audit_step, self.wrong_from = None, math.inf
        self.connect()

    def connect(self):
        """Whatever was on its way to or from the last controller is lost."""
        join = msg.Join(self.name, 1, msg.Address(self.name, 0), self.warm, self.standing)
        self.inbox, self.outbox = deque(), deque([join])
        self.joined, self.holding_back = False, self.warm

    def report(self, kind, *fields):
        self.send(kind(self.start.generation, *fields))

    def send(self, report):
        if not isinstance(report, msg.Spawned | msg.Restored | msg.Unrestorable):
            self.kept.append(report)
        if not self.holding_back:
            self.outbox.append(report)

    def speak(self):
        self.joined = True
        self.world.post(ev.Received(self.name, self.outbox.popleft()))

    def find(self, action, summary="a GPU is broken"):
        self.outbox.append(msg.Found(Finding("test", action, summary)))

    def obey(self):
        match order := self.inbox.popleft():
            case msg.Preflight():
                self.warm = True
                self.outbox.extend([*map(msg.Found, self.findings), msg.Checked()])
            case msg.Replay():
                self.replay(order)
            case msg.Examine() if self.standing and self.rank is not None:
                state = RankState(self.rank, True, "S", self.step, waiting=not self.hung)
                self.outbox.append(msg.Examined(order.generation, [state]))
            case msg.Halt() if self.warm:
                self.replay(msg.Replay(order.step, math.inf))
                self.running, self.hung, self.standing = False, False, None
                self.outbox.append(msg.Halted(order.generation, self.shelf.holdings(), 1))
            case msg.Start():
                self.begin(order)
            case msg.Retain():
                self.shelf.retain(order)
                self.standing = self.standing and replace(self.standing, retain=order)
                if order.replicate and self.start and self.start.mirrors:
                    self.transfers.append(partial(self.replicate, order.replicate))
            case msg.Persist():
                held = all(self.shelf.find(rank, order.id) for rank in order.ranks)
                assert held, "told to persist a snapshot that was overwritten"
                self.world.uploads.append(partial(self.persist, order))
            case msg.Pause() if self.running:
                self.paused = True
                self.report(msg.Paused, self.step)
            case msg.StopAt():
                self.paused, self.stop_at = False, order.step
            case msg.Record():
                self.audit_step = order.step
            case msg.Repeat():
                sums = dict.fromkeys(order.ranks, self.compute(self.world.record.step))
                self.outbox.append(msg.Repeated(order.generation, order.host, order.step, "", sums))
            case msg.Cadence():
                self.every = order.snapshot_every_steps
            case msg.Dismiss():
                self.alive, self.running, self.rank = False, False, None

    def replay(self, order):
        if self.holding_back:
            self.outbox.extend(filter(order.wants, self.kept))
        self.holding_back = False

    def begin(self, start):
        self.start, self.rank, self.kept = start, start.node_rank, []
        self.standing = msg.Standing(start.node_rank, bool(start.mirrors), start.retain)
        own = [] if start.node_rank is None else [start.node_rank]
        self.shelf.begin(own, [ranks[0] for _, ranks in start.mirrors], start.retain)
        if not own:
            return
        self.step = self.snapshot_step = start.resume_step
        self.paused, self.stop_at, self.every = False, None, start.snapshot_every_steps
        self.report(msg.Spawned, {self.rank: 1})
        tiers = []
        if plan := start.restore:
            bay = self.shelf.find(self.rank, plan.id)
            if (plan.id, self.rank) in self.world.corrupt:
                self.report(msg.Unrestorable, self.rank, "a flipped byte")
                return
            if bay:
                tiers = [bay.tier]
                bay.tier = "memory"
            elif any(self.fetch(source, plan.id, self.rank) for source in plan.sources[self.rank]):
                tiers = ["peer"]
            elif plan.durable:
                tiers = ["store"]
            else:
                self.report(msg.Unrestorable, self.rank, "its holder is gone")
                return
        self.running = True
        self.report(msg.Restored, tiers)

    def fetch(self, source, id, rank):
        holder = self.world.hosts[source.ip]
        if not holder.alive or not holder.shelf.find(rank, id):
            return False
        self.put(self.shelf.claim_always(rank, 1), id, "peer")
        return True

    def put(self, bay, id, tier):
        bay.id, bay.tier = id, tier
        self.shelf.release(bay)

    def replicate(self, id):
        ok = [
            self.shelf.find(rank, id) or self.fetch(source, id, rank)
            for source, (rank,) in self.start.mirrors
        ]
        self.outbox.append(msg.Replicated(id, all(ok)))

    def persist(self, order):
        if self.alive and self.world.store_up:
            self.outbox.append(msg.Persisted(order.attempt, merge([])))
        elif self.alive:
            self.outbox.append(msg.Persisted(order.attempt, None, "no space left"))

    def may_step(self):
        """Steps are synchronous: no rank gets more than one ahead of another."""
        if not self.running or self.paused or self.hung or self.world.now < self.world.step_due:
            return False
        if self.is_at_end():
            return True
        steps = self.world.steps.setdefault(self.start.generation, {})
        steps[self.rank] = self.step
        return len(steps) == self.world.config.parallel.dp and min(steps.values()) >= self.step

    def is_at_end(self):
        stopping = self.stop_at is not None and self.step >= self.stop_at
        return stopping or self.step >= self.world.config.train.steps

    def train(self):
        if self.is_at_end():
            if self.step == self.snapshot_step or self.snapshot():
                self.running = False
                self.report(msg.Finished, self.step < self.world.config.train.steps)
            return
        if self.raise_alarm(self.step + 1):
            self.running = False
            return
        self.step += 1
        last = self.step == self.world.config.train.steps
        if self.world.config.numerics.audit and (
            last or self.step >= (self.audit_step or math.inf)
        ):
            self.audit_step = None
            self.report(msg.Recorded, self.step, last, "", {self.rank: self.world.claim_of(self)})
        self.world.steps[self.start.generation][self.rank] = self.step
        stall = self.world.stall_seconds if self.snapshot_step == self.step - 1 else 0.0
        seconds = self.world.seconds_of(self.step) + stall
        compute = [(self.rank, 0, self.world.random.gauss(self.speed, 0.01))]
        scalars = {"loss": self.world.loss_of(self.step, self.start.overrides)}
        report = msg.StepDone(
            self.start.generation, self.step, self.rank, scalars, seconds, stall, compute
        )
        self.send(replace(report, **self.world.more_of(self)))
        if self.step % self.every == 0 and not self.snapshot() and not self.is_at_end():
            self.report(msg.Snapshotted, self.step, False)

    def compute(self, step):
        return [hash(self.name) if step >= self.wrong_from else 0]

    def raise_alarm(self, step):
        batch = self.start.overrides.batch_of(step)
        makers = [
            h
            for h in self.world.hosts.values()
            if h.start and h.rank is not None and self.world.makes_nan(h, batch)
        ]
        if step == self.start.trace_step:
            self.report(msg.Traced, not makers, {self.rank: "aten.mm"} if self in makers else {})
        elif makers:
            self.report(msg.NotFinite, step, "the loss")
        return bool(makers) or step == self.start.trace_step

    def snapshot(self):
        if bay := self.shelf.claim(self.rank, 1):
            self.put(bay, SnapshotId(self.start.generation, self.step), "memory")
            self.snapshot_step = self.step
            self.report(msg.Snapshotted, self.step, True)
        return bay is not None

    def crash(self, summary="raised", **details):
        self.running = False
        self.report(msg.Failed, Failure(self.rank, self.world.now, summary, "trace", **details))


class World:
    def __init__(self, *overrides, seed=0, after=None, seconds_of=None, **allocation):
        """Steps take no time on the clock, unless `seconds_of` says how long each one is."""
        self.seconds_of, self.timed = seconds_of or (lambda step: STEP_SECONDS), bool(seconds_of)
        self.step_due, self.network_up, self.told = 0.0, True, []
        self.loss_of = lambda step, detours: 1.0
        self.makes_nan = lambda host, batch: False
        self.prunes = False
        self.claim_of = lambda host: host.compute(host.step)
        self.more_of = lambda host: {}
        self.config = Config.load("demo", "parallel.pp=1", "parallel.dp=4", *overrides)
        self.random = random.Random(seed)
        self.now = self.ticked_at = after.now + 100 if after else 1000.0
        self.entries = list(after.entries) if after else []
        self.store = set(after.store) if after else set()
        self.store_up, self.store_stuck, self.stall_seconds = True, False, 0.0
        self.uploads, self.commits, self.rows, self.sent, self.checks = [], [], [], [], []
        self.corrupt, self.steps = set(), {}
        count = self.config.parallel.dp + self.config.cluster.spares
        self.hosts = {f"h{index}": Host(self, f"h{index}") for index in range(count)}
        self.record = self.replay()
        self.allocation = Allocation(domains={name: name for name in self.hosts}, **allocation)
        self.machine = Machine(self.config, self.record, self.allocation, True, self.now)
        stored = [CheckpointRecord(id=id, uri="", created_at=0) for id in sorted(self.store)]
        self.summarise()
        self.carry_out(self.machine.launch(stored, 0, ScheduleOverrides()))

    def replace_controller(self, lost_batch_host=None):
        """The new one has the journal, and a summary that is up to a tick old."""
        self.record = msgspec.json.decode(self.summary, type=RunRecord)
        for line in self.entries[self.summarised :]:
            self.record.apply(msgspec.json.decode(line, type=AnyEntry))
        self.commits.clear()
        self.now += 1
        for host in self.hosts.values():
            host.connect()
        self.machine = machine = Machine(self.config, self.record, self.allocation, True, self.now)
        steps = [row.step for row in self.rows if row.generation == self.record.generation]
        step = max(steps, default=self.record.resume_step)
        self.carry_out(
            machine.rescue(step, lost_batch_host) if lost_batch_host else machine.adopt(step)
        )

    def summarise(self):
        self.summary, self.summarised = msgspec.json.encode(self.record), len(self.entries)

    def ask(self, request):
        self.post(ev.Asked("", request))
        answer = next(told for told in reversed(self.told) if isinstance(told, ev.Answer))
        return answer.accepted, answer.text

    def replay(self):
        record = RunRecord()
        for line in self.entries:
            record.apply(msgspec.json.decode(line, type=AnyEntry))
        return record

    def post(self, event):
        self.carry_out(self.machine.handle(event, self.now))

    def carry_out(self, actions):
        for action in actions:
            match action:
                case ev.Journal():
                    self.entries.append(msgspec.json.encode(action.entry))
                    if isinstance(action.entry, Resumed):
                        self.begin_step(action.entry.step + 1)
                case ev.Send() | ev.Broadcast():
                    self.sent.append(action.order)
                    names = [action.host] if isinstance(action, ev.Send) else self.joined
                    for name in names:
                        if self.hosts[name].joined:
                            self.hosts[name].inbox.append(action.order)
                case ev.Measure():
                    self.rows.append(action.step)
                    self.begin_step(action.step.step + 1)
                case ev.Prune():
                    if self.prunes:
                        keep = self.config.checkpoint.keep_last
                        times = dict.fromkeys(self.store, 0.0)
                        gone = expired(times, keep, False, action.protect, action.unusable)
                        self.store.difference_update(gone)
                        self.uploads.append(partial(self.post, ev.Pruned(gone)))
                case ev.Discard():
                    self.uploads.append(partial(self.post, ev.Discarded(action.id)))
                case ev.StartAgents():
                    self.hosts |= {name: Host(self, name) for name in action.hosts}
                case ev.CheckNetwork():
                    self.checks.append(not self.network_up)
                case ev.Relayed() | ev.Answer():
                    self.told.append(action)
                case ev.Commit():
                    self.commits.append(action)

    @property
    def joined(self):
        return [name for name, host in self.hosts.items() if host.joined]

    def begin_step(self, step):
        self.step_due = self.now + self.seconds_of(step) * self.timed

    def commit(self):
        action = self.commits.pop(0)
        self.store.add(action.id)
        self.post(ev.Committed(action.attempt, action.id, ""))

    def move(self, eager):
        """Does one thing. If `eager`, messages and transfers come before the next step."""
        quick, steps = [], []
        for host in self.hosts.values():
            if not host.alive or not self.network_up:
                continue
            if host.inbox:
                quick.append(host.obey)
            if host.outbox:
                quick.append(host.speak)
            if host.transfers:
                quick.append(lambda h=host: h.transfers.pop(0)())
            if host.may_step():
                steps.append(host.train)
        if self.uploads and not self.store_stuck:
            quick.append(lambda: self.uploads.pop(0)())
        if self.checks and self.network_up:
            quick.append(lambda: self.post(ev.NetworkChecked(self.checks.pop())))
        if self.commits:
            quick.append(self.commit)
        choices = (quick or steps) if eager else quick * 3 + steps
        if choices:
            self.random.choice(choices)()
        self.now += 0.002 if choices else 0.5
        if self.now - self.ticked_at >= 0.5:
            self.ticked_at = self.now
            for name in self.joined:
                if self.hosts[name].alive and self.network_up:
                    self.post(ev.Received(name, msg.Heartbeat()))
            self.post(ev.Tick())
            self.summarise()

    def run(self, until=lambda: False, eager=True, each_move=lambda: None):
        for _ in range(200_000):
            if until() or self.machine.phase is Phase.DONE:
                return
            self.move(eager)
            each_move()
        raise AssertionError(f"no end in sight: {self.machine.phase}, {self.record}")

    def run_to(self, step):
        self.run(lambda: self.record.state == "running" and self.record.step >= step)

    def holder(self, rank):
        return self.hosts[next(h.id for h in self.record.hosts.values() if h.seat == rank)]

    def kill(self, host, silently=False):
        host.alive = host.running = False
        if not silently:
            self.post(ev.Disconnected(host.name) if host.joined else ev.HostGone(host.name, "died"))

    def restorable(self, without=None):
        """The newest step of which live hosts hold every shard."""
        held = {}
        for host in self.hosts.values():
            if host.alive and host is not without:
                for id, ranks in host.shelf.holdings():
                    held.setdefault(id, set()).update(ranks)
        whole = [id.step for id, ranks in held.items() if len(ranks) == self.config.parallel.dp]
        return max(whole, default=0)

    def kinds(self):
        return [incident.kind for incident in self.record.incidents]

    def stored_steps(self):
        return sorted(id.step for id in self.store)

    def cordoned(self):
        return [host.id for host in self.record.hosts.values() if host.state == "cordoned"]

    def history(self):
        """The steps that were measured and never undone."""
        steps = []
        for row in self.rows:
            steps = [step for step in steps if step < row.step] + [row.step]
        return steps
