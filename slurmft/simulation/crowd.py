"""Thousands of agents, of which all that train act alike and so are played as one.

The one crew's reports reach the machine already merged. What differs from host to host is still
said by each: joining, its holdings at a halt, audits, and where its ranks are stuck.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from slurmft.agent.snapshot_cache import SnapshotCache, slots_per_rank
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import merge
from slurmft.config.ranks import node_count, ranks_on_node
from slurmft.control import events as ev
from slurmft.protocol import messages as msg
from slurmft.simulation import fleet, leaps
from slurmft.simulation.crew import WorkerGroup

if TYPE_CHECKING:
    from slurmft.simulation.world import World

OWN = 0
Holdings = dict[SnapshotId, list[int]]


@dataclass(slots=True)
class Member:
    warm: bool = False
    own: list[int] = field(default_factory=list)
    mirrored: list[int] = field(default_factory=list)
    held: Holdings = field(default_factory=dict)  # as of the last halt


class Crowd:
    def __init__(self, world: "World", store_only: bool = False) -> None:
        """With `store_only`, snapshots die with the workers, as if they were in their memory."""
        self._store_only = store_only
        self._world = world
        self._clock = world.clock
        self._post = world.shell.post
        self._members: dict[str, Member] = {}
        self._inbox: list[ev.Send] = []
        self._shelf = SnapshotCache(slots_per_rank(world.config))
        self._crew: WorkerGroup | None = None
        self._retain: msg.Retain | None = None
        self._mirrored: list[SnapshotId] = []  # in this generation
        self._everyone: set[str] = set()
        self._mirrors: set[str] = set()
        self._mirror = ""  # any host that is one
        self._blocks: list[list[int]] = []
        self._attempt = 0
        self._part = merge([])
        self.stored_at = 0.0  # when the upload in hand will be done

    def start(self, hosts: list[str]) -> None:
        config = self._world.site.fitted
        self._blocks = [ranks_on_node(config, seat) for seat in range(node_count(config))]
        self._everyone.update(hosts)
        members = {host: Member() for host in hosts}
        self._members |= members
        self._clock.after(0, self._join, members)

    def send(self, sends: list[ev.Send]) -> None:
        if isinstance(order := sends[-1].order, msg.Persist):
            self._attempt = order.attempt
            self.stored_at = self._clock.now + self._world.site.timings.store_seconds
            self._clock.at(self.stored_at, self._persisted, order.attempt, sends[-1].host)
            if isinstance(sends[0].order, msg.Persist):
                return
        if not self._inbox:
            self._clock.after(0, self._obey)
        self._inbox += sends

    def broadcast(self, order: msg.Order) -> None:
        self.send([ev.Send("", order)])

    def say(self, host: str, message: msg.AgentMessage) -> None:
        if host in self._members:
            self._post(ev.Received(host, message))

    def crash(self, host: str, failed: msg.Failed) -> None:
        self.say(host, failed)

    def kill(self, host: str, silently: bool) -> None:
        if self._members.pop(host, None):
            if self._crew:
                self._crew.job.block(host)
            if not silently:
                self._post(ev.Disconnected(host))

    def close(self) -> None:
        self._members.clear()
        self._end_generation()
        self._shelf.close()

    def is_up(self, host: str) -> bool:
        return host in self._members

    def beating(self) -> Collection[str]:
        return self._members

    def mirrors_of(self, host: str) -> list[str]:
        own = self._members[host].own[:1]
        return [name for name, other in self._members.items() if own and own[0] in other.mirrored]

    def reachable_at(self, hosts: Collection[str]) -> float:
        return 0.0

    def lose_controller(self) -> None:
        raise NotImplementedError("only the fleet of separate agents outlives a controller")

    find_controller = lose_controller

    def is_controller_cut_off(self) -> bool:
        return False

    def _join(self, members: dict[str, Member]) -> None:
        for host in members:
            self.say(host, msg.Join(host, 1, msg.Address(host, 0)))
        self._clock.after(self._world.config.simulate.agent_start_seconds, self._check, members)

    def _check(self, members: dict[str, Member]) -> None:
        for host, member in members.items():
            if self._members.get(host) is member:
                member.warm = True
                for message in fleet.preflight(self._world.hardware, host):
                    self.say(host, message)

    def _obey(self) -> None:
        inbox, self._inbox = self._inbox, []
        starts = {send.host: send.order for send in inbox if isinstance(send.order, msg.Start)}
        halted: dict[int, list[str]] = {}
        for send in inbox:
            host = send.host
            match order := send.order:
                case msg.Start():
                    if starts:
                        self._begin(starts)
                        starts = {}
                case msg.Retain():
                    self._on_retain(order)
                case msg.Record() if self._crew:
                    self._crew.to_record[host] = order.step
                case msg.Repeat():
                    answer = fleet.repeated(self._world.hardware, host, order)
                    self._clock.after(
                        self._world.site.timings.audit_seconds, self.say, host, answer
                    )
                case msg.ForWorkers() if self._crew:
                    self._crew.tell(order)
                case msg.Halt() if host:
                    halted.setdefault(order.generation, []).append(host)
                case msg.Halt():
                    seconds = self._world.site.timings.stop_seconds * bool(self._crew)
                    self._end_generation()
                    self._clock.after(
                        seconds, self._answer_halt, order.generation, [*self._members]
                    )
                case msg.Examine() if crew := self._crew:
                    for seated in crew.hosts:
                        self.say(seated, fleet.examined(crew.job, seated))
                case msg.Dismiss() if host:
                    self._members.pop(host, None)
        for generation, hosts in halted.items():
            self._answer_halt(generation, hosts)

    def _begin(self, starts: dict[str, msg.Start]) -> None:
        world, members = self._world, self._members
        seats, tiers, missing = {}, set[msg.Tier](), None
        first = next(iter(starts.values()))
        self._retain, self._mirror, plan = first.retain, "", first.restore
        for host, start in starts.items():
            if start.node_rank is not None:
                seats[host] = start.node_rank
            if not (member := members.get(host)):
                continue
            member.own = [] if start.node_rank is None else self._blocks[start.node_rank]
            member.mirrored = []
            for _, ranks in start.mirrors:
                member.mirrored += ranks
                self._mirror = host
            if start.restore and member.own:
                if tier := self._find(member, start.restore):
                    tiers.add(tier)
                else:
                    missing = msg.Unrestorable(first.generation, member.own[0], "no copy is left")
        self._mirrors = {host for host, start in starts.items() if start.mirrors}
        speaker, job = next(iter(seats)), world.job_for(first)

        def restore() -> None:
            if missing:
                self.say(speaker, missing)
            else:
                seconds = job.timings.store_seconds * ("store" in tiers)
                self._clock.after(seconds, job.together, crew.begin, sorted(tiers))

        def say(message: msg.AgentMessage) -> None:
            self._post(ev.Received(speaker, message, seats))
            self._post(ev.Tick())
            world.keep_hearing()

        self._shelf.begin([OWN], [], first.retain)
        if plan and "store" not in tiers and not self._shelf.find(OWN, plan.id):
            bay = self._shelf.claim_always(OWN, 0)
            bay.id = plan.id
            self._shelf.release(bay)
        self._crew = crew = WorkerGroup(world, job, self._shelf, OWN, say, restore)
        crew.hosts, crew.before_step = list(seats), lambda: leaps.leap(world, crew, self.stored_at)
        job.join(crew, seats)
        for host in seats.keys() - members.keys():
            job.block(host)
        say(msg.Spawned(first.generation, {}))

    def _find(self, member: Member, plan: msg.Restore) -> msg.Tier | None:
        rank, held = member.own[0], member.held.get(plan.id, [])
        if rank in held:
            return "memory"
        for address in plan.sources[rank]:
            if (holder := self._members.get(address.ip)) and rank in holder.held.get(plan.id, []):
                member.held[plan.id] = held + member.own
                return "peer"
        return "store" if plan.durable and self._world.store.has_sound(plan.id) else None

    def _on_retain(self, order: msg.Retain) -> None:
        if self._crew:
            self._retain = order
            self._shelf.retain(order)
            if order.replicate:
                seconds = self._crew.job.timings.peer_seconds
                self._clock.after(seconds, self._replicated, self._crew, order.replicate)

    def _replicated(self, crew: WorkerGroup, id: SnapshotId) -> None:
        """A copy that was under way when any host was lost is taken to have failed on all."""
        if crew is self._crew and all(host in self._members for host in crew.job.absent):
            self._mirrored = [*self._mirrored[-2:], id]
            self._post(ev.Received(self._mirror, msg.Replicated(id, True), self._mirrors))

    def _persisted(self, attempt: int, host: str) -> None:
        lost = self._crew and any(host not in self._members for host in self._crew.job.absent)
        if attempt == self._attempt and host in self._members and not lost:
            self._post(ev.Received(host, msg.Persisted(attempt, self._part), self._everyone))

    def _end_generation(self) -> None:
        """Works out each host's holdings from the one shelf. Only what is pinned is counted."""
        crew, retain, self._crew = self._crew, self._retain, None
        if not crew or not retain:
            return
        crew.alive, crew.job.is_over = False, True
        pinned, generation = set(retain.keep), crew.job.start.generation
        taken = [id for id, _ in self._shelf.holdings() if id.generation == generation]
        taken = [id for id in taken if id in pinned or id.step > retain.floor]
        mirrored = [id for id in self._mirrored if id in pinned]
        older = [id for id in pinned if id.generation < generation]
        for member in self._members.values():
            held = {id: member.held[id] for id in older if id in member.held}
            if member.own:
                held.update(dict.fromkeys(taken, member.own))
            for id in mirrored if member.mirrored else ():
                held[id] = held.get(id, []) + member.mirrored
            member.held, member.own, member.mirrored = held, [], []
            if self._store_only and crew.job.absent:
                member.held = {}
        self._mirrored = []

    def _answer_halt(self, generation: int, hosts: list[str]) -> None:
        for host in hosts:
            if (member := self._members.get(host)) and member.warm:
                self._post(ev.Received(host, msg.Halted(generation, [*member.held.items()], 0)))
