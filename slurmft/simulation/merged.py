"""Thousands of hosts, of which all that train act alike, and so are played as one.

One real agent machine, with one worker, stands for them all, and its reports speak for the whole
set. Only the hosts that differ cost any time: those that join, fail, take a node rank, or have a
part in an audit. This fleet does not outlive its controller.
"""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import cast

from msgspec.structs import replace

from slurmft.agent import events as agent
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import merge
from slurmft.control import events as ev
from slurmft.health.blame import Failure
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.simulation.cluster import Cluster
from slurmft.simulation.controller import Controller
from slurmft.simulation.holdings import Copy, Holdings, Layout
from slurmft.simulation.hosts import Fleet, Host, preflight, repeat
from slurmft.simulation.machine import MergedMachine
from slurmft.simulation.training import Job, Outcome, Worker

OWN, MIRRORED = 0, 1  # the merged agent's ranks for all hosts' own shards, and for their copies
TIMED_HOSTS = 8


class MergedWorker(Worker):
    """Every rank of a job. Audits and failures still belong to single hosts."""

    fleet: "MergedFleet"

    def begin_step(self) -> None:
        if not self.fleet.leap(self):
            super().begin_step()

    def step_seconds(self) -> float:
        return super().step_seconds() + self.job.timings.test_seconds

    def claim(self, host: str, claim: local.Claim) -> None:
        checksums, generation = {self.rank_on(host): claim.checksums}, self.job.start.generation
        self.fleet.report(host, msg.Recorded(generation, claim.step, claim.last, "", checksums))

    def send_from(self, host: str, report: msg.Miscomputed | msg.Answered) -> None:
        self.fleet.report(host, report)

    def rank_on(self, host: str) -> int:
        return self.job.node_ranks[host] * self.job.config.cluster.ranks_per_host

    def fail(self, host: str, failure: Failure) -> None:
        self.fleet.report(host, msg.Failed(self.job.start.generation, failure))

    def _report(self, outcome: Outcome) -> None:
        """At a stop every host records the step, and the controller wants only the leavers'."""
        if self._audited is self.hosts and (machine := self.fleet.machine):
            self._audited = machine.leavers(outcome.state.step) or [next(iter(self.hosts))]
        super()._report(outcome)

    def _timed_ranks(self, stage: int, slow: Collection[int]) -> Iterable[int]:
        """A few sound hosts of the stage stand for all."""
        per_host, ranks = self.job.config.cluster.ranks_per_host, super()._timed_ranks(stage, slow)
        parallel = self.job.config.parallel
        own = (rank for node in slow for rank in range(node * per_host, (node + 1) * per_host))
        own = (rank for rank in own if rank // parallel.tp % parallel.pp == stage)
        return sorted({*itertools.islice(ranks, TIMED_HOSTS * per_host), *own})


class MergedHost(Host):
    """The one agent. It reaches the controller through its fleet, and copies from nobody."""

    _fleet: "MergedFleet"

    def send(self, message: msg.AgentMessage) -> None:
        self._fleet.speak_for_all(message)

    def start_workers(self, action: agent.StartWorkers) -> None:
        fleet, job = self._fleet, self._fleet.job_for(action.start)
        self.workers[OWN] = worker = MergedWorker(job, self.name, OWN, self.post)
        worker.fleet, worker.hosts = fleet, fleet.active
        worker.ranks = range(job.config.parallel.world_size)
        job.join([worker], fleet.active)
        if fleet.machine:
            fleet.machine.test_seconds = job.timings.test_seconds
        for host in sorted(fleet.layout.gone & fleet.active.keys()):
            job.block(host)
        self.post(agent.WorkerForked(OWN, 1))

    def fetch(self, fetch: agent.Fetch) -> None:
        """A copy that was under way when any host was lost is taken to have failed on all."""
        standing = self.machine.standing
        if standing and fetch.id in standing.retain.on_peers and not self._fleet.has_lost_a_host():
            self.put(MIRRORED, fetch.id)
            self.post(agent.Fetched(fetch, ok=True))


class MergedFleet(Fleet):
    """Owns which hosts are up, the copies that they hold, and the agent that stands for them."""

    layout: Layout  # of the newest generation

    def __init__(self, cluster: Cluster, controller: Controller, store_only: bool = False) -> None:
        """With `store_only`, snapshots die with the workers, as if they were in their memory."""
        super().__init__(cluster, controller)
        controller.new_machine = MergedMachine
        self._store_only = store_only
        self._clock = cluster.clock
        self._members: dict[str, object] = {}  # each with a token that stands for its agent
        self._warm: set[str] = set()
        self._layouts: list[Layout] = []  # the newest, and those under which copies were made
        self._copies: dict[SnapshotId, list[Copy]] = {}  # as of the last halt
        self._mirrors: Collection[str] = ()
        self._tiers: list[msg.Tier] = []  # that the hosts restore from
        self._lacking_rank = 0  # one that has no copy to restore from, if there is any
        self._halted: tuple[Job, msg.Retain] | None = None  # until the agent has answered
        self._attempt = 0
        self.active: dict[str, int] = {}  # each training host's node rank
        self.stored_at = 0.0  # when the upload in hand will be done
        self.leap: Callable[[Worker], bool] = lambda worker: False  # True if it has taken over
        self._agent = self._new_agent()

    @property
    def machine(self) -> MergedMachine | None:
        return cast(MergedMachine | None, self.controller.machine)

    def start(self, names: list[str]) -> None:
        for name in names:
            self._end(name)
        members = dict.fromkeys(names, object())
        self._members |= members
        self._clock.after(0, self._join, members)

    def deliver(self, sends: list[ev.Send]) -> None:
        self._clock.after(0, self._obey, sends)

    def report(self, name: str, message: msg.AgentMessage) -> None:
        if name in self._members:
            self.controller.post(ev.Received(name, message))

    def kill(self, name: str, silently: bool) -> None:
        if not self.is_up(name):
            return
        self.report(name, msg.Heartbeat())
        self._end(name)
        if self.job:
            self.job.block(name)
        if not silently:
            self.controller.post(ev.Disconnected(name))
        elif self.machine:
            self.machine.fall_silent(name)

    def close(self) -> None:
        super().close()
        self._members, self._warm, self._layouts, self._copies = {}, set(), [], {}
        self._agent.die()
        self._agent, self._halted = self._new_agent(), None

    def is_up(self, name: str) -> bool:
        return name in self._members

    def beating(self) -> Collection[str]:
        return self._members

    def beat(self, only_if_due: bool = False) -> None:
        """The machine takes every host to be heard until it falls silent."""

    def mirrors_of(self, name: str) -> list[str]:
        return list(filter(self.is_up, self.layout.ring.peers_of(name))) if self.job else []

    def has_lost_a_host(self) -> bool:
        return bool(self.job and not all(map(self.is_up, self.job.absent)))

    def speak_for_all(self, message: msg.AgentMessage) -> None:
        post = self.controller.post
        match message:
            case msg.Halted() if machine := self.machine:
                self._update_copies(message.holdings)
                machine.on_all_halted(message.generation, self._warm, self._holdings())
                post(ev.Tick())
            case msg.Mirrored() if name := next(filter(self.is_up, self._mirrors), None):
                post(ev.Received(name, message, self._mirrors))
            case msg.Report():
                if isinstance(message, msg.Restored):
                    message = replace(message, tiers=self._tiers)
                elif isinstance(message, msg.Unrestorable):
                    message = replace(message, rank=self._lacking_rank)
                post(ev.Received(next(iter(self.active)), message, self.active))
                if not isinstance(message, msg.Snapshotted):
                    post(ev.Tick())

    def _on_actions(self, actions: list[ev.Action]) -> None:
        if not isinstance(actions[0], ev.SendEach):
            return super()._on_actions(actions)
        for each in cast(list[ev.SendEach], actions):
            order = each.order_for(next(iter(each.hosts)))
            if isinstance(order, msg.Persist):
                self._attempt = order.attempt
                self.stored_at = self._clock.now + self.cluster.timings.store_seconds
                self._clock.at(self.stored_at, self._persisted, order, each.hosts)
            elif self.machine:
                layout = self.machine.layout()
                layout.gone.update(layout.node_ranks.keys() - self._warm)
                self._layouts.append(layout)
                self._clock.after(0, self._start_generation, layout, each.order_for)

    def _end(self, name: str) -> None:
        """The host's agent has ended, and its copies with it."""
        if self._members.pop(name, None):
            self._warm.discard(name)
            for layout in self._layouts:
                layout.gone.add(name)

    def _new_agent(self) -> MergedHost:
        host = MergedHost(self, "", ranks_per_host=1)
        host.post(agent.Connection(True))
        host.post(msg.Checked())
        return host

    def _join(self, members: dict[str, object]) -> None:
        for name in members:
            self.report(name, msg.Join(name, 1, msg.Address(name, 0)))
        self._clock.after(self.cluster.config.simulate.agent_start_seconds, self._check, members)

    def _check(self, members: dict[str, object]) -> None:
        for name, token in members.items():
            if self._members.get(name) is token:
                self._warm.add(name)
                for message in preflight(self.cluster, name):
                    self.report(name, message)

    def _obey(self, sends: list[ev.Send]) -> None:
        for send in sends:
            name, job = send.host, self.job
            match order := send.order:
                case msg.Record() if job:
                    job.workers[0].record_from[name] = order.step
                case msg.Retain() | msg.ForWorkers():
                    self._agent.post(order)
                case msg.Repeat():
                    answer = repeat(self.cluster, name, order)
                    self._clock.after(self.cluster.timings.audit_seconds, self.report, name, answer)
                case msg.Halt() if name:  # Only a host that has just joined is asked by itself.
                    if name in self._warm:
                        self.report(name, msg.Halted(order.generation, [], 0))
                case msg.Halt():
                    if job and (standing := self._agent.machine.standing):
                        self._halted = job, standing.retain
                    self._end_job()
                    self._agent.post(order)
                case msg.Examine() if job:
                    for host in job.node_ranks:
                        self.report(host, job.examine(host))
                case msg.ProbeHost():
                    self.probe(name, order)
                case msg.Dismiss():
                    self._end(name)

    def _start_generation(self, layout: Layout, order_for: Callable[[str], msg.Start]) -> None:
        """The merged agent restores from the slowest tier that any host needs."""
        self.layout, self.active, self._mirrors = layout, layout.node_ranks, layout.ring.mirrors()
        self._agent.cache.close()
        start = order_for(layout.hosts[0])
        if plan := start.restore:
            tiers = self._tiers_of(plan.id, order_for)
            self._tiers, self._lacking_rank = sorted(filter(None, tiers)), tiers.get(None, 0)
            if tiers.keys() <= {"memory", "peer"}:
                self._copies[plan.id].append(Copy(layout, is_mirror=False))
                self._agent.put(OWN, plan.id)
            plan = msg.Restore(plan.id, {OWN: []}, durable=None not in tiers)
        else:
            self._tiers = []
        mirrors = [(start.master, [MIRRORED])] if self._mirrors else []
        self._agent.post(replace(start, restore=plan, mirrors=mirrors))

    def _tiers_of(
        self, id: SnapshotId, order_for: Callable[[str], msg.Start]
    ) -> dict[msg.Tier | None, int]:
        """Each tier that is restored from, with one of its ranks. Hosts that stay have a copy."""
        layout, holdings = self.layout, self._holdings()
        holders = holdings.holders_by_node_rank(id, self.cluster.config.cluster.ranks_per_host)
        movers = holdings.without_own_copy(id, layout)
        tiers: dict[msg.Tier | None, int] = {"memory": 0} if len(movers) < len(layout.hosts) else {}
        for node_rank in movers if id in self._copies else movers[:1]:
            host, held_by = layout.hosts[node_rank], holders(node_rank)
            plan = cast(msg.Restore, order_for(host).restore)
            rank, sources = next(iter(plan.sources.items()))
            if host in layout.gone:
                continue
            if host in held_by:
                tiers["memory"] = rank
            elif any(address.ip in held_by for address in sources):
                tiers["peer"] = rank
            else:
                tiers["store" if plan.durable and self.cluster.store.has_sound(id) else None] = rank
        return tiers

    def _persisted(self, order: msg.Persist, writers: Collection[str]) -> None:
        attempt, writer = order.attempt, next(iter(writers))
        if attempt == self._attempt and self.is_up(writer) and not self.has_lost_a_host():
            self.cluster.store.shards.setdefault(order.id, set())  # Ranks are not kept apart here.
            self.controller.post(ev.Received(writer, msg.Persisted(attempt, merge([])), writers))

    def _holdings(self) -> Holdings:
        return Holdings(self.cluster.fitted, self._copies)

    def _update_copies(self, holdings: list[tuple[SnapshotId, list[int]]]) -> None:
        """Works out all hosts' snapshots from the merged agent's. Only pinned ones count."""
        if not self._halted:
            return
        (job, retain), self._halted = self._halted, None
        pinned, generation = set(retain.keep), job.start.generation
        pinned.update(retain.older if self._agent.cache.older_budget_bytes else ())
        copies = {id: some for id, some in self._copies.items() if id in pinned}
        for id, ranks in holdings:
            is_kept = id in pinned or id.step > retain.floor
            if OWN in ranks and id.generation == generation and is_kept:
                copies.setdefault(id, []).append(Copy(self.layout, is_mirror=False))
            if MIRRORED in ranks and id in pinned:
                copies.setdefault(id, []).append(Copy(self.layout, is_mirror=True))
        self._copies = {} if self._store_only and job.absent else copies
        self._layouts = list({copy.layout: None for some in self._copies.values() for copy in some})
