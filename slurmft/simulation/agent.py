"""One host's agent, played by itself: `slurmft.agent` without its processes and sockets."""

from collections import deque
from typing import TYPE_CHECKING

from msgspec.structs import replace

from slurmft.agent.backlog import Backlog
from slurmft.agent.snapshot_cache import Bay, SnapshotCache, slots_per_rank
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import merge
from slurmft.control import events as ev
from slurmft.protocol import messages as msg
from slurmft.simulation import fleet
from slurmft.simulation.crew import WorkerGroup
from slurmft.simulation.network import Pipe

if TYPE_CHECKING:
    from slurmft.simulation.agents import Agents
    from slurmft.simulation.world import World


class Agent:
    def __init__(self, world: "World", agents: "Agents", name: str) -> None:
        self._world = world
        self._agents = agents
        self._clock = world.clock
        self.name = name
        self.shelf = SnapshotCache(slots_per_rank(world.config))
        self.rotten: set[tuple[int, SnapshotId]] = set()
        self.crew: WorkerGroup | None = None
        self.start: msg.Start | None = None
        self.alive = True
        self.connected = self.joined = self._warm = False
        self.cut_until = self.lag_seconds = self._busy_until = 0.0
        self._standing: msg.Standing | None = None
        self._backlog = Backlog()
        self._sent: deque[msg.AgentMessage] = deque(maxlen=6)  # any of which may be said again
        self._attempt = 0
        self._inbox = Pipe(world.clock, lambda: max(self.open_at(), self._busy_until), self._obey)
        self._outbox = Pipe(world.clock, self.open_at, self._deliver)

    def open_at(self) -> float:
        return max(self.cut_until, self._agents.controller_cut_until)

    def connect(self) -> None:
        if self.alive and not self.connected and self._world.shell.machine:
            self.connected = True
            join = msg.Join(self.name, 1, msg.Address(self.name, 0), self._warm, self._standing)
            self._post(self._backlog.on_connected(join))

    def disconnect(self) -> None:
        self.connected = self.joined = False
        self._sent.clear()
        self._inbox.clear()
        self._outbox.clear()

    def die(self) -> None:
        self.alive = False
        self.disconnect()
        self.end_workers()

    def end_workers(self) -> None:
        if self.crew:
            self.crew.alive = False
            self.crew.job.block(self.name)

    def hear(self, order: msg.Order) -> None:
        if self.joined:
            self._inbox.put(order, self._delay())

    def say(self, message: msg.AgentMessage) -> None:
        self._post(self._backlog.on_message(message, self.connected))

    def _post(self, messages: list[msg.AgentMessage]) -> None:
        chance = self._world.chance
        for message in messages:
            self._outbox.put(message, self._delay())
            if not isinstance(message, msg.Join):
                self._sent.append(message)
            if self._sent and chance.random() < self._agents.duplicate_chance:
                self._outbox.put(chance.choice(self._sent), self._delay())

    def _delay(self) -> float:
        return self._world.jitter() + self._world.chance.random() * self.lag_seconds

    def _deliver(self, message: msg.AgentMessage) -> None:
        self.joined = True
        self._world.shell.post(ev.Received(self.name, message))

    def _obey(self, order: msg.Order) -> None:
        world, timings = self._world, self._world.site.timings
        self._post(self._backlog.on_order(order))
        match order:
            case msg.Preflight() if not self.crew:
                self._clock.after(world.config.simulate.agent_start_seconds, self._check)
            case msg.Halt() if self._warm:
                self._busy_until = self._clock.now + timings.stop_seconds * bool(self.crew)
                self.end_workers()
                self.crew = self._standing = None
                self._clock.at(self._busy_until, self._list_holdings, order.generation)
            case msg.Start():
                self._begin(order)
            case msg.Retain():
                self.shelf.retain(order)
                self._standing = self._standing and replace(self._standing, retain=order)
                if order.replicate and self.start and self.start.mirrors:
                    seconds = timings.peer_seconds + self._delay()
                    self._clock.after(seconds, self._replicate, order.replicate, self.start.mirrors)
            case msg.Persist():
                self._attempt = order.attempt
                self._persist(order)
            case msg.Repeat() if self._warm:
                answer = fleet.repeated(world.hardware, self.name, order)
                self._clock.after(timings.audit_seconds, self.say, answer)
            case msg.Examine() if self.crew:
                self.say(fleet.examined(self.crew.job, self.name))
            case msg.Record() if self.crew:
                self.crew.to_record[self.name] = order.step
            case msg.ForWorkers() if self.crew:
                self.crew.tell(order)
            case msg.Dismiss():
                self._agents.kill(self.name, silently=False)

    def _check(self) -> None:
        self._warm = True
        for message in fleet.preflight(self._world.hardware, self.name):
            self.say(message)

    def _list_holdings(self, generation: int) -> None:
        per_host = range(self._world.config.cluster.ranks_per_host)
        held = [
            (id, [f + n for f in first for n in per_host]) for id, first in self.shelf.holdings()
        ]
        self.say(msg.Halted(generation, held, 0))

    def _begin(self, start: msg.Start) -> None:
        self.start = start
        self._standing = msg.Standing(start.node_rank, bool(start.mirrors), start.retain)
        own = (
            []
            if start.node_rank is None
            else [start.node_rank * self._world.config.cluster.ranks_per_host]
        )
        self.shelf.begin(own, [ranks[0] for _, ranks in start.mirrors], start.retain)
        if start.node_rank is not None:
            job = self._world.job_for(start)
            self.crew = crew = WorkerGroup(
                self._world, job, self.shelf, own[0], self.say, lambda: self._restore(crew, own[0])
            )
            crew.hosts = [self.name]
            job.join(crew, {self.name: start.node_rank})
            self.say(msg.Spawned(start.generation, {}))

    def _restore(self, crew: WorkerGroup, rank: int) -> None:
        assert self.start
        if not (plan := self.start.restore):
            crew.begin([])
            return
        store, bay = self._world.store, self._sound(rank, plan.id)
        for source in plan.sources[rank]:
            bay = bay or self._fetch(source, plan.id, rank)
        if bay:
            tier, bay.tier = bay.tier, "memory"
            crew.begin([tier])
        elif plan.durable and not store.is_up:
            self._world.cause("crash", self.name)
        elif plan.durable and store.has_sound(plan.id):
            self._clock.after(crew.job.timings.store_seconds, crew.begin, ["store"])
        else:
            self.end_workers()
            self.say(msg.Unrestorable(self.start.generation, rank, "no sound copy"))

    def _sound(self, rank: int, id: SnapshotId) -> Bay | None:
        """A copy that fails verification is forgotten."""
        if (bay := self.shelf.find(rank, id)) and (rank, id) in self.rotten:
            self.rotten.remove((rank, id))
            bay.id = None
        return self.shelf.find(rank, id)

    def _fetch(self, source: msg.Address, id: SnapshotId, rank: int) -> Bay | None:
        holder = self._agents.by_name[source.ip]
        reachable = holder.alive and max(holder.cut_until, self.cut_until) <= self._clock.now
        if not reachable or not holder.shelf.find(rank, id) or (rank, id) in holder.rotten:
            return None
        bay = self.shelf.claim_always(rank, 0)
        bay.id, bay.tier = id, "peer"
        self.shelf.release(bay)
        return bay

    def _replicate(self, id: SnapshotId, mirrors: list[tuple[msg.Address, list[int]]]) -> None:
        if self.alive:
            copies = [self.shelf.find(r[0], id) or self._fetch(at, id, r[0]) for at, r in mirrors]
            self.say(msg.Replicated(id, all(copies)))

    def _persist(self, order: msg.Persist) -> None:
        ranks = sorted(order.ranks)[:: self._world.config.cluster.ranks_per_host]
        bays = [bay for rank in ranks if (bay := self._sound(rank, order.id))]
        if len(bays) < len(ranks):
            self.say(msg.Persisted(order.attempt, None, "a shard is not in memory", corrupt=True))
            return
        for bay in bays:
            bay.users += 1
        store = self._world.store
        done_at = max(self._clock.now + self._world.site.timings.store_seconds, store.stuck_until)
        self._clock.at(done_at, self._write, order, ranks, bays)

    def _write(self, order: msg.Persist, ranks: list[int], bays: list[Bay]) -> None:
        store = self._world.store
        if not self.alive:
            return
        for bay in bays:
            self.shelf.release(bay)
        if store.is_up and order.attempt == self._attempt:
            store.shards.setdefault(order.id, set()).update(ranks)
            self.say(msg.Persisted(order.attempt, merge([])))
        else:
            self.say(msg.Persisted(order.attempt, None, "the store does not answer"))
