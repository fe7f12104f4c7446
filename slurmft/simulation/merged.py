"""Thousands of hosts, of which all that train act alike, and so are played as one.

One real agent machine, with one worker, stands for them all, and its reports speak for the whole
set. What differs from host to host comes from a table: joining, the snapshots that each holds at
a halt, audits, and where its ranks are stuck. This fleet does not outlive its controller.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from msgspec.structs import replace

from slurmft.agent import events as agent
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import merge
from slurmft.config.ranks import node_count, ranks_on_node
from slurmft.control import events as ev
from slurmft.health.blame import Failure
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.simulation.cluster import Cluster
from slurmft.simulation.controller import Controller
from slurmft.simulation.hosts import Fleet, Host, preflight, repeat
from slurmft.simulation.training import Job, Worker

OWN, MIRRORED = 0, 1  # the merged agent's ranks for all hosts' own shards, and for their copies


@dataclass(slots=True)
class Member:
    """What one host does not share with the others."""

    warm: bool = False
    own: list[int] = field(default_factory=list)
    mirrored: list[int] = field(default_factory=list)
    held: dict[SnapshotId, list[int]] = field(default_factory=dict)  # as of the last halt


class MergedWorker(Worker):
    """Every rank of a job. Audits and failures still belong to single hosts."""

    fleet: "MergedFleet"

    def begin_step(self) -> None:
        if not self.fleet.leap(self):
            super().begin_step()

    def claim(self, host: str, claim: local.Claim) -> None:
        rank = self.job.node_ranks[host] * self.job.config.cluster.ranks_per_host
        checksums, generation = {rank: claim.checksums}, self.job.start.generation
        self.fleet.report(host, msg.Recorded(generation, claim.step, claim.last, "", checksums))

    def fail(self, host: str, failure: Failure) -> None:
        self.fleet.report(host, msg.Failed(self.job.start.generation, failure))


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
        for host in fleet.active.keys() - fleet.beating():
            job.block(host)
        self.post(agent.WorkerForked(OWN, 1))

    def fetch(self, fetch: agent.Fetch) -> None:
        """A copy that was under way when any host was lost is taken to have failed on all."""
        standing = self.machine.standing
        if standing and fetch.id in standing.retain.on_peers and not self._fleet.has_lost_a_host():
            self.put(MIRRORED, fetch.id)
            self.post(agent.Fetched(fetch, ok=True))


class MergedFleet(Fleet):
    """Owns the table of hosts, and the agent that stands for them."""

    def __init__(self, cluster: Cluster, controller: Controller, store_only: bool = False) -> None:
        """With `store_only`, snapshots die with the workers, as if they were in their memory."""
        super().__init__(cluster, controller)
        self._store_only = store_only
        self._clock = cluster.clock
        self._members: dict[str, Member] = {}
        self._inbox: list[ev.Send] = []
        self._blocks: list[list[int]] = []  # each node's ranks
        self._mirrors: list[str] = []
        self._tiers: list[msg.Tier] = []  # that the hosts restore from
        self._lacking_rank = 0  # one that has no copy to restore from, if there is any
        self._halted: tuple[Job, msg.Retain] | None = None  # until the agent has answered
        self._attempt = 0
        self.active: dict[str, int] = {}  # each training host's node rank
        self.stored_at = 0.0  # when the upload in hand will be done
        self.leap: Callable[[Worker], bool] = lambda worker: False  # True if it has taken over
        self._agent = self._new_agent()

    def start(self, names: list[str]) -> None:
        config = self.cluster.fitted
        self._blocks = [ranks_on_node(config, node) for node in range(node_count(config))]
        members = {name: Member() for name in names}
        self._members |= members
        self._clock.after(0, self._join, members)

    def deliver(self, sends: list[ev.Send]) -> None:
        if isinstance(order := sends[-1].order, msg.Persist):
            self._attempt = order.attempt
            self.stored_at = self._clock.now + self.cluster.timings.store_seconds
            self._clock.at(self.stored_at, self._persisted, order, [s.host for s in sends])
            if isinstance(sends[0].order, msg.Persist):
                return
        if not self._inbox:
            self._clock.after(0, self._obey)
        self._inbox += sends

    def report(self, name: str, message: msg.AgentMessage) -> None:
        if name in self._members:
            self.controller.post(ev.Received(name, message))

    def kill(self, name: str, silently: bool) -> None:
        if self._members.pop(name, None):
            if self.job:
                self.job.block(name)
            if not silently:
                self.controller.post(ev.Disconnected(name))

    def close(self) -> None:
        super().close()
        self._members.clear()
        self._agent.die()
        self._agent, self._halted = self._new_agent(), None

    def is_up(self, name: str) -> bool:
        return name in self._members

    def beating(self) -> Collection[str]:
        return self._members

    def mirrors_of(self, name: str) -> list[str]:
        own = self._members[name].own
        return [host for host, other in self._members.items() if own and own[0] in other.mirrored]

    def has_lost_a_host(self) -> bool:
        return bool(self.job and not all(map(self.is_up, self.job.absent)))

    def speak_for_all(self, message: msg.AgentMessage) -> None:
        post = self.controller.post
        match message:
            case msg.Halted():
                self._update_holdings(message.holdings)
                self._answer_halt(message.generation, list(self._members))
            case msg.Mirrored():
                post(ev.Received(self._mirrors[-1], message, self._mirrors))
            case msg.Report():
                if isinstance(message, msg.Restored):
                    message = replace(message, tiers=self._tiers)
                elif isinstance(message, msg.Unrestorable):
                    message = replace(message, rank=self._lacking_rank)
                post(ev.Received(next(iter(self.active)), message, self.active))
                post(ev.Tick())
                self.beat(only_if_due=True)

    def _new_agent(self) -> MergedHost:
        host = MergedHost(self, "", ranks_per_host=1)
        host.post(agent.Connection(True))
        host.post(msg.Checked())
        return host

    def _join(self, members: dict[str, Member]) -> None:
        for name in members:
            self.report(name, msg.Join(name, 1, msg.Address(name, 0)))
        self._clock.after(self.cluster.config.simulate.agent_start_seconds, self._check, members)

    def _check(self, members: dict[str, Member]) -> None:
        for name, member in members.items():
            if self._members.get(name) is member:
                member.warm = True
                for message in preflight(self.cluster, name):
                    self.report(name, message)

    def _obey(self) -> None:
        inbox, self._inbox = self._inbox, []
        starts = {send.host: send.order for send in inbox if isinstance(send.order, msg.Start)}
        for send in inbox:
            name, job = send.host, self.job
            match order := send.order:
                case msg.Start():
                    if starts:
                        self._start_generation(starts)
                        starts = {}
                case msg.Halt() if name:
                    self._answer_halt(order.generation, [name])
                case msg.Halt():
                    if job and (standing := self._agent.machine.standing):
                        self._halted = job, standing.retain
                    self._end_job()
                    self._agent.post(order)
                case msg.Record() if job:
                    job.workers[0].record_from[name] = order.step
                case msg.Repeat():
                    answer = repeat(self.cluster, name, order)
                    self._clock.after(self.cluster.timings.audit_seconds, self.report, name, answer)
                case msg.Examine() if job:
                    for host in job.node_ranks:
                        self.report(host, job.examine(host))
                case msg.Dismiss():
                    self._members.pop(name, None)
                case msg.Retain() | msg.ForWorkers():
                    self._agent.post(order)

    def _start_generation(self, starts: dict[str, msg.Start]) -> None:
        """The merged agent restores from the slowest tier that any host needs."""
        self.active, self._mirrors = {}, []
        tiers: dict[msg.Tier | None, int] = {}
        for name, start in starts.items():
            if start.node_rank is not None:
                self.active[name] = start.node_rank
            if start.mirrors:
                self._mirrors.append(name)
            if member := self._members.get(name):
                member.own = [] if start.node_rank is None else self._blocks[start.node_rank]
                member.mirrored = []
                for _, ranks in start.mirrors:
                    member.mirrored += ranks
                if start.restore and member.own:
                    tiers[self._find(member, start.restore)] = member.own[0]
        self._tiers, self._lacking_rank = sorted(filter(None, tiers)), tiers.get(None, 0)
        self._agent.cache.close()
        if plan := start.restore:
            plan = msg.Restore(plan.id, {OWN: []}, durable=None not in tiers)
            if tiers.keys() <= {"memory", "peer"}:
                self._agent.put(OWN, plan.id)
        mirrors = [(start.master, [MIRRORED])] if self._mirrors else []
        start = replace(start, node_rank=0, restore=plan, mirrors=mirrors)
        self._agent.post(start)

    def _find(self, member: Member, plan: msg.Restore) -> msg.Tier | None:
        rank, held = member.own[0], member.held.get(plan.id, [])
        if rank in held:
            return "memory"
        for address in plan.sources[rank]:
            if (holder := self._members.get(address.ip)) and rank in holder.held.get(plan.id, []):
                member.held[plan.id] = held + member.own
                return "peer"
        return "store" if plan.durable and self.cluster.store.has_sound(plan.id) else None

    def _persisted(self, order: msg.Persist, writers: list[str]) -> None:
        attempt = order.attempt
        if attempt == self._attempt and self.is_up(writers[-1]) and not self.has_lost_a_host():
            self.cluster.store.shards.setdefault(order.id, set())  # Ranks are not kept apart here.
            message = msg.Persisted(attempt, merge([]))
            self.controller.post(ev.Received(writers[-1], message, writers))

    def _update_holdings(self, holdings: list[tuple[SnapshotId, list[int]]]) -> None:
        """Works out each host's snapshots from the merged agent's. Only pinned ones count."""
        if not self._halted:
            return
        (job, retain), self._halted = self._halted, None
        pinned, generation = set(retain.keep), job.start.generation
        taken = [id for id, ranks in holdings if OWN in ranks and id.generation == generation]
        taken = [id for id in taken if id in pinned or id.step > retain.floor]
        mirrored = [id for id, ranks in holdings if MIRRORED in ranks and id in pinned]
        older = [id for id in pinned if id.generation < generation]
        if self._store_only and job.absent:
            taken = mirrored = older = []
        for member in self._members.values():
            held = dict.fromkeys(taken, member.own) if member.own else {}
            for id in older:
                if id in member.held:
                    held[id] = member.held[id]
            for id in mirrored if member.mirrored else ():
                held[id] = held.get(id, []) + member.mirrored
            member.held, member.own, member.mirrored = held, [], []

    def _answer_halt(self, generation: int, names: list[str]) -> None:
        post = self.controller.post
        for name in names:
            if (member := self._members.get(name)) and member.warm:
                post(ev.Received(name, msg.Halted(generation, [*member.held.items()], 0)))
