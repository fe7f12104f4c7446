"""The agent's protocol: `handle(event, now) -> actions`, with no I/O, clock or randomness.

    cold --Preflight--> warm --Halt--> stopping --Stopped--> halted --Start--> in a generation
                                          ^                                         |
                                          +------------------Halt-------------------+

`agent.py` runs this machine on a real host. The simulator and the load benchmark run it too.
"""

import math
from collections import deque

from msgspec.structs import replace

from slurmft.agent import events as ev
from slurmft.agent.snapshot_cache import SnapshotCache
from slurmft.agent.worker_group import WorkerGroup
from slurmft.checkpoint.ids import SnapshotId
from slurmft.health.findings import Finding
from slurmft.protocol import messages as msg

MISSES_TO_NOTE = 3
MAX_KEPT_REPORTS = 20_000
# A new controller adopts only a generation that has restored, so it needs none of these.
_NOT_KEPT = (msg.Halted, msg.Spawned, msg.Restored, msg.Unrestorable, msg.Examined, msg.Repeated)


class AgentMachine:
    """Owns a host's part in the run: its worker group, its pins, and the reports that it has made.

    Whatever was sent to a controller that died may be lost. So the generation's reports are kept,
    and after a reconnection they are held back until the new controller says which ones it wants.
    """

    def __init__(self, join: msg.Join, ranks_per_host: int, cache: SnapshotCache) -> None:
        self._join = join
        self._ranks_per_host = ranks_per_host
        self._actions: list[ev.Action] = []
        self._act = self._actions.append
        self.cache = cache
        self.group: WorkerGroup | None = None
        self.standing: msg.Standing | None = None
        self.mirrors: list[tuple[msg.Address, list[int]]] = []
        self._warm = self._checking = self._auditing = False
        self._survivors: set[int] = set()  # the ranks whose process waits for the next generation
        self._missed_copies = 0
        self._halt: msg.Halt | None = None  # while the shell carries it out
        self._queued: deque[msg.Order] = deque()  # orders that wait for the halt
        self._connected = self._holding_back = False
        self._kept: deque[msg.AgentMessage] = deque(maxlen=MAX_KEPT_REPORTS)
        self._unsent: list[msg.AgentMessage] = []

    def handle(self, event: ev.Event, now: float) -> list[ev.Action]:
        match event:
            case ev.FromWorker() if self.group:
                self.group.on_message(event.rank, event.message, now)
            case msg.ProbeHost():  # This does not wait for a halt to end.
                self._act(event)
            case msg.Order():
                self._queued.append(event)
            case ev.Fetched() if event.fetch.is_mirror:
                self._on_mirrored(event.fetch.id, event.ok)
            case msg.AgentMessage():
                self._on_news(event)
            case ev.Stopped():
                self._on_stopped(event)
            case ev.Connection():
                self._on_connection(event.is_open)
            case _ if self.group:
                self.group.on_event(event)
            case ev.WorkerExited():
                self._survivors.discard(event.rank)
        while self._queued and not self._halt:
            self._obey(self._queued.popleft())
        actions, self._actions[:] = self._actions[:], []
        return actions

    def _obey(self, order: msg.Order) -> None:
        match order:
            case msg.Retain():
                self._retain(order)
            case msg.Persist() | msg.Dismiss():
                self._act(order)
            case msg.Halt():
                self._replay(msg.Replay(order.step, math.inf))
                if self._warm:
                    self._halt, self.standing = order, None
                    grace_seconds = self.group.on_halt(order) if self.group else 0.0
                    able = self.group.reentrant() if self.group else self._survivors
                    spare = sorted(able.difference(order.blamed)) if order.in_place else []
                    self._act(ev.Stop(order.kill, grace_seconds, spare))
            case msg.Start():
                self._start(order)
            case msg.Replay():
                self._replay(order)
            case msg.Preflight() if not (self.group or self._survivors):
                if not (self._checking or self._auditing):
                    self._checking = True
                    self._act(order)
            case msg.Repeat() if self._warm:
                self._auditing = True
                self._act(order)
            case msg.Examine() if self.group:
                self._act(msg.Examine(self.group.generation))
            case msg.ForWorkers() if self.group:
                self.group.tell(order)

    def _on_stopped(self, stopped: ev.Stopped) -> None:
        halt, self._halt = self._halt, None
        assert halt
        if halt.kill:
            if self.group:
                self.group.close()
            self.group, self._checking, self._auditing = None, False, False
            self._survivors = set(stopped.survivors)
        self.cache.is_listed = True
        self._report(msg.Halted(halt.generation, self.cache.holdings(), stopped.rendezvous_port))

    def _start(self, order: msg.Start) -> None:
        node_rank, count = order.node_rank, self._ranks_per_host
        ranks = [] if node_rank is None else [*range(node_rank * count, (node_rank + 1) * count)]
        self._kept.clear()
        self._join = replace(self._join, generation=order.generation)
        self.mirrors = order.mirrors
        self.standing = msg.Standing(node_rank, bool(order.mirrors), order.retain)
        self.cache.begin(ranks, [rank for _, some in order.mirrors for rank in some], order.retain)
        if self.group and not order.fork:
            self.group.begin(order, waiting=True)
        elif ranks or self._survivors:
            # Only a new process has the initial weights, so a start from step 0 forks every rank.
            may_stay = order.in_place and order.restore and order.restore.id.step
            kept = sorted(self._survivors.intersection(ranks)) if may_stay else []
            self._survivors = set()
            if ranks:
                self.group = WorkerGroup(order, ranks, self.cache, self._act, self._report, kept)
            self._act(ev.StartWorkers(order, ranks, kept))

    def _retain(self, order: msg.Retain) -> None:
        self.cache.retain(order)
        self.standing = self.standing and replace(self.standing, retain=order)
        if self.group:
            self.group.grant_slots()
        if (id := order.to_mirror) and self.mirrors:
            shards = [(source, rank) for source, ranks in self.mirrors for rank in ranks]
            missing = [shard for shard in shards if not self.cache.find(shard[1], id)]
            self._act(ev.Fetch(id, missing, is_mirror=True))

    def _on_mirrored(self, id: SnapshotId, ok: bool) -> None:
        self._report(msg.Mirrored(id, ok))
        self._missed_copies = 0 if ok else self._missed_copies + 1
        if self._missed_copies == MISSES_TO_NOTE:
            summary = "snapshots cannot be copied from a peer"
            self._report(msg.Found(Finding("peer", "note", summary, "see the agent's log")))

    def _on_news(self, message: msg.AgentMessage) -> None:
        self._report(message)
        match message:
            case msg.Checked():
                self._warm, self._checking = True, False
            case msg.Repeated():
                self._auditing = False
            case msg.Signalled("SIGTERM") if self.group:  # Slurm sends it to the workers too.
                self.group.on_sigterm()

    def _on_connection(self, is_open: bool) -> None:
        self._connected, self._holding_back = is_open, self._warm
        # The next controller gives its own orders, but nobody would repeat a dismissal.
        self._queued = deque(order for order in self._queued if isinstance(order, msg.Dismiss))
        if is_open:
            join = replace(self._join, warm=self._warm, standing=self.standing)
            self._actions += map(ev.Send, [join, *self._unsent])
            self._unsent = []

    def _report(self, message: msg.AgentMessage) -> None:
        is_report = isinstance(message, msg.Report)
        if is_report and not isinstance(message, _NOT_KEPT):
            self._kept.append(message)
        if self._connected and not (is_report and self._holding_back):
            self._act(ev.Send(message))
        elif isinstance(message, msg.Signalled | msg.Found):
            self._unsent.append(message)

    def _replay(self, order: msg.Replay) -> None:
        if self._holding_back:
            self._holding_back = False
            self._actions += map(ev.Send, filter(order.wants, self._kept))
