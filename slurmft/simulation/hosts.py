"""Hosts that each run the agent's real state machine, over a network that may be faulty."""

from collections import deque
from collections.abc import Collection
from typing import cast

from slurmft.agent import events as agent
from slurmft.agent.machine import AgentMachine
from slurmft.agent.snapshot_cache import CacheEntry, SnapshotCache
from slurmft.agent.uploader import GIVE_WAY_SECONDS
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import merge
from slurmft.checkpoint.slot import Slot
from slurmft.control import events as ev
from slurmft.plan import formulas
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.protocol.pins import older_budget_bytes, older_slots, slots_per_rank
from slurmft.simulation.clock import Pipe
from slurmft.simulation.cluster import Cluster
from slurmft.simulation.controller import Controller
from slurmft.simulation.training import Job, Worker


class NoMemory(Slot):
    """A slot that holds no bytes."""

    def __init__(self, capacity: int, name: str) -> None:
        self.fd, self.capacity = -1, capacity


class Host:
    """What `agent/agent.py` is on a real host. Owns an agent's machine, connection and workers."""

    def __init__(self, fleet: "Fleet", name: str, ranks_per_host: int) -> None:
        self._fleet = fleet
        self._cluster = cluster = fleet.cluster
        self._clock = cluster.clock
        self.name = name
        config, budget = cluster.fitted, older_budget_bytes(cluster.fitted)
        has_room = older_slots(budget, formulas.state_bytes(config) / formulas.hosts(config))
        self.cache = SnapshotCache(slots_per_rank(config), NoMemory, budget if has_room else 0)
        join = msg.Join(name, 1, msg.Address(name, 0))
        self.machine = AgentMachine(join, ranks_per_host, self.cache)
        self.workers: dict[int, Worker] = {}  # the latest, whether or not they are alive
        self.rotten: set[tuple[int, SnapshotId]] = set()  # shards here that fail verification
        self._survivors: set[int] = set()
        self.alive = True
        self.connected = self.joined = False
        self._sent: deque[msg.AgentMessage] = deque(maxlen=6)  # any of which may be duplicated
        self._attempt = self._writes = 0
        self.inbox = Pipe[agent.Event](cluster.clock, self.open_at, self.post)
        self._outbox = Pipe(cluster.clock, self.open_at, self._deliver)

    def post(self, event: agent.Event) -> None:
        for action in self.machine.handle(event, self._clock.now) if self.alive else ():
            self._carry_out(action)

    def _carry_out(self, action: agent.Action) -> None:
        cluster, after = self._cluster, self._clock.after
        match action:
            case agent.Send():
                self.send(action.message)
            case agent.ToWorker(rank, local.Source(id=id)) if id and (rank, id) in self.rotten:
                self.rotten.remove((rank, id))
                self.workers[rank].send(local.Open(corrupt="memory: a flipped byte"))
            case agent.ToWorker():
                self.workers[action.rank].receive(action.message)
            case agent.Fetch():
                # A restart's assumed time includes the copy from a peer.
                seconds = cluster.timings.peer_seconds
                if not action.is_mirror:
                    seconds = min(seconds, cluster.timings.start_seconds)
                after(seconds + self.delay(), self.fetch, action)
            case msg.Persist():
                self._persist(action)
            case agent.StartWorkers():
                self.start_workers(action)
            case agent.Stop():
                self.stop(action.spare)
            case msg.Preflight():
                after(cluster.config.simulate.agent_start_seconds, self._check)
            case msg.Repeat():
                after(cluster.timings.audit_seconds, self.post, repeat(cluster, self.name, action))
            case msg.Examine():
                self.post(next(iter(self.workers.values())).job.examine(self.name))
            case msg.ProbeHost():
                self._fleet.probe(self.name, action)
            case msg.Dismiss():
                self._fleet.kill(self.name, silently=False)

    # The connection.

    def open_at(self) -> float:
        network = self._cluster.network
        return max(network.cut_until.get(self.name, 0.0), network.controller_cut_until)

    def connect(self) -> None:
        if self.alive and not self.connected and self._fleet.controller.machine:
            self.connected = True
            self.post(agent.Connection(True))

    def disconnect(self) -> None:
        self.connected = self.joined = False
        for queue in (self._sent, self.inbox, self._outbox):
            queue.clear()
        self.post(agent.Connection(False))

    def send(self, message: msg.AgentMessage) -> None:
        rng, chance = self._cluster.rng, self._cluster.network.duplicate_chance
        self._outbox.put(message, self.delay())
        if not isinstance(message, msg.Join):
            self._sent.append(message)
        if chance and self._sent and rng.random() < chance:
            self._outbox.put(rng.choice(self._sent), self.delay())

    def delay(self) -> float:
        cluster = self._cluster
        lag_seconds = cluster.network.lag_seconds.get(self.name)
        return cluster.jitter() + (cluster.rng.random() * lag_seconds if lag_seconds else 0.0)

    def _deliver(self, message: msg.AgentMessage) -> None:
        self.joined = True
        self._fleet.controller.post(ev.Received(self.name, message))

    # Processes.

    def start_workers(self, action: agent.StartWorkers) -> None:
        fleet, node_rank = self._fleet, action.start.node_rank
        if lost := set(action.kept) - self._survivors:
            raise AssertionError(f"{self.name} was to keep ranks {lost}, which have no process")
        if action.kept and not action.start.restore:
            raise AssertionError(f"{self.name} kept processes that cannot go back to step 0")
        self._cluster.kept_ranks += len(action.kept)
        self._survivors = set()
        if node_rank is None:
            return
        job = fleet.job_for(action.start)
        self.workers = {r: fleet.new_worker(job, self.name, r, self.post) for r in action.ranks}
        job.join(list(self.workers.values()), {self.name: node_rank})
        for rank in action.ranks:
            self.post(agent.WorkerForked(rank, 1))

    def stop(self, spare: Collection[int] = ()) -> None:
        """A survivor says all that a new process would, so a new simulated worker stands for it."""
        seconds = self._cluster.timings.stop_seconds * bool(self.machine.group)
        self._kill_workers()
        late = {rank for rank in spare if self._cluster.misses_deadline()}
        self._survivors = set(spare) - late
        seconds += self._cluster.config.health.leave_seconds * bool(late)
        self._clock.after(seconds, self.post, agent.Stopped(0, sorted(self._survivors)))

    def die(self) -> None:
        self.alive = False
        self.disconnect()
        self._kill_workers()

    def _kill_workers(self) -> None:
        for worker in self.workers.values() if self.machine.group else ():
            worker.alive = False
            worker.job.block(self.name)

    def _check(self) -> None:
        for message in preflight(self._cluster, self.name):
            self.post(message)

    # Transfers.

    def fetch(self, fetch: agent.Fetch) -> None:
        copied = [
            rank for source, rank in fetch.shards if self._can_copy(source.ip, rank, fetch.id)
        ]
        for rank in copied:
            self.put(rank, fetch.id)
        self.post(agent.Fetched(fetch, ok=len(copied) == len(fetch.shards)))

    def _can_copy(self, source: str, rank: int, id: SnapshotId) -> bool:
        holder = None if self.cache.is_listed else self._fleet.hosts.get(source)
        if not (self.alive and holder and holder.alive and holder.cache.find(rank, id)):
            return False
        reachable = self._cluster.network.healed_at((source, self.name)) <= self._clock.now
        return reachable and (rank, id) not in holder.rotten

    def _verified(self, rank: int, id: SnapshotId) -> CacheEntry | None:
        """A copy that fails verification is forgotten."""
        if (entry := self.cache.find(rank, id)) and (rank, id) in self.rotten:
            self.rotten.remove((rank, id))
            entry.id = None
        return self.cache.find(rank, id)

    def put(self, rank: int, id: SnapshotId) -> None:
        entry = self.cache.claim_always(rank, 0)
        entry.id, entry.tier = id, "peer"
        self.cache.release(entry)

    def _persist(self, order: msg.Persist) -> None:
        self._attempt = order.attempt
        self._take_turn(order, self._clock.now + GIVE_WAY_SECONDS)

    def _take_turn(self, order: msg.Persist, deadline: float) -> None:
        cluster, stuck_until = self._cluster, self._cluster.store.stuck_until
        if self._writes and stuck_until > self._clock.now:
            if stuck_until < deadline:
                self._clock.at(stuck_until, self._take_turn, order, deadline)
            else:
                refusal = msg.Persisted(order.attempt, None, "an earlier write is still stuck")
                self._clock.at(deadline, self.post, refusal)
            return
        if order.attempt != self._attempt:  # Its snapshot need no longer be held.
            return
        entries = [entry for rank in order.ranks if (entry := self._verified(rank, order.id))]
        if len(entries) < len(order.ranks):
            self.post(msg.Persisted(order.attempt, None, "a shard is not in memory", corrupt=True))
            return
        for entry in entries:
            entry.users += 1
        self._writes += 1
        self._clock.after(cluster.timings.store_seconds, self._write, order, entries)

    def _write(self, order: msg.Persist, entries: list[CacheEntry]) -> None:
        store = self._cluster.store
        if not self.alive:
            return
        if store.stuck_until > self._clock.now:
            self._clock.at(store.stuck_until, self._write, order, entries)
            return
        self._writes -= 1
        for entry in entries:
            self.cache.release(entry)
        self.post(agent.SlotReleased())
        if not store.error and order.attempt == self._attempt:
            store.shards.setdefault(order.id, set()).update(order.ranks)
            self.post(msg.Persisted(order.attempt, merge([])))
        else:
            self.post(msg.Persisted(order.attempt, None, store.error or "it was overtaken"))


class Fleet:
    """Owns the hosts whose agents have been started, and the newest job."""

    def __init__(self, cluster: Cluster, controller: Controller) -> None:
        self.cluster = cluster
        self.controller = controller
        self.hosts: dict[str, Host] = {}
        self.job: Job | None = None
        self.new_worker = Worker  # Tests put in a subclass that behaves as their scenario says.
        self.unheard_seconds = 0.0  # of the time that the controller counts, since the heartbeats
        controller.listeners.append(self._on_actions)

    def start(self, names: list[str]) -> None:
        for name in names:
            if old := self.hosts.pop(name, None):
                old.die()
            self.hosts[name] = host = Host(self, name, self.cluster.config.cluster.ranks_per_host)
            self.cluster.clock.after(self.cluster.jitter(), host.connect)

    def job_for(self, start: msg.Start) -> Job:
        if self.job and self.job.start.generation == start.generation:
            return self.job
        job = Job(self.cluster, start)
        if self.job and self.job.start.generation > start.generation:
            job.is_over = True  # A host that was cut off has only now heard of an old generation.
        else:
            self._end_job()
            self.job = job
        return job

    def deliver(self, sends: list[ev.Send]) -> None:
        """An order with no host is for all."""
        for send in sends:
            for name in [send.host] if send.host else self.hosts:
                if (host := self.hosts.get(name)) and host.joined:
                    host.inbox.put(send.order, host.delay())

    def report(self, name: str, message: msg.AgentMessage) -> None:
        if host := self.hosts.get(name):
            host.post(message)

    def probe(self, witness: str, order: msg.ProbeHost) -> None:
        clock = self.cluster.clock
        healed_at = self.cluster.network.healed_at((witness, order.host))
        reached = self.is_up(order.host) and healed_at < clock.now + order.seconds
        answer = msg.HostProbed(order.host, order.asked_at, reached)
        clock.at(healed_at if reached else clock.now + order.seconds, self.report, witness, answer)

    def kill(self, name: str, silently: bool) -> None:
        if self.is_up(name):
            host = self.hosts[name]
            noticed = host.joined and not silently and host.open_at() <= self.cluster.clock.now
            host.die()
            if noticed:
                self.controller.post(ev.Disconnected(name))

    def close(self) -> None:
        self._end_job()
        while self.hosts:
            self.hosts.popitem()[1].die()

    def is_up(self, name: str) -> bool:
        return name in self.hosts and self.hosts[name].alive

    def beating(self) -> Collection[str]:
        now = self.cluster.clock.now
        return [name for name, host in self.hosts.items() if host.joined and host.open_at() <= now]

    def beat(self, only_if_due: bool = False) -> None:
        """Sends every host's heartbeat in one message."""
        due = self.unheard_seconds > self.cluster.config.health.host_silence_seconds / 3
        if due or not only_if_due:
            self.unheard_seconds = 0.0
            if names := self.beating():
                self.controller.post(ev.Received(next(iter(names)), msg.Heartbeat(), names))

    def mirrors_of(self, name: str) -> list[str]:
        return [
            host.name
            for host in self.hosts.values()
            if any(address.ip == name for address, _ in host.machine.mirrors)
        ]

    def _end_job(self) -> None:
        if self.job:
            self.job.is_over, self.job = True, None

    def _on_actions(self, actions: list[ev.Action]) -> None:
        if isinstance(actions[0], ev.Send):
            self.deliver(cast(list[ev.Send], actions))
        elif isinstance(actions[0], ev.Broadcast):
            for action in cast(list[ev.Broadcast], actions):
                self.deliver([ev.Send("", action.order)])
                if isinstance(action.order, msg.Halt):
                    self.cluster.start_ticking()


def preflight(cluster: Cluster, host: str) -> list[msg.AgentMessage]:
    finding = cluster.hardware.broken.get(host)
    return [msg.Found(finding), msg.Checked()] if finding else [msg.Checked()]


def repeat(cluster: Cluster, host: str, order: msg.Repeat) -> msg.Repeated:
    checksums = {rank: [cluster.hardware.checksum(host)] for rank in order.ranks}
    return msg.Repeated(order.generation, order.host, order.step, "", checksums)
