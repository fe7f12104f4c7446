"""What must hold at every moment of a run, whatever goes wrong, checked against the truth."""

import math

import msgspec

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control import events as ev
from slurmft.history import entries
from slurmft.history.record import RunRecord
from slurmft.protocol import messages as msg
from slurmft.simulation.clock import EPOCH
from slurmft.simulation.controller import decode_entry
from slurmft.simulation.world import World


class ViolationError(Exception):
    pass


def require(holds: object, what: str) -> None:
    if not holds:
        raise ViolationError(what)


class Invariants:
    """Listens to the controller's actions. Owns a second fold of the journal, to check them by."""

    def __init__(self, world: World) -> None:
        self._cluster, self._controller = world.cluster, world.controller
        self._hosts = world.fleet.hosts
        self._fold = RunRecord()
        self._started: tuple[object, ...] = (0,)
        self._measured = 0
        self._newest: SnapshotId | None = None
        self._ranks: dict[int, set[int]] = {}  # of each generation
        self._had_checkpoint = self._had_saves = False
        self._afresh_in = 0  # the generation that last began at step 0
        self._launched_with: list[SnapshotId] = []
        self.stopped_seconds = 0.0  # for which a person had stopped the run
        self.rotten: set[SnapshotId] = set()  # in any tier
        self._lost: set[SnapshotId] = set()  # while the journal had them, and not yet reported
        self._tips: set[SnapshotId] = set()  # of the branches that a person has left
        self._ever_stored: set[int] = set()  # steps
        self._not_ours_since: float | None = None
        self.has_nan_host = self.has_forgotten = False
        self.was_ever: dict[str, set[str]] = {"sdc": set(), "straggler": set()}

    def __call__(self, actions: list[ev.Action]) -> None:
        for action in actions:
            match action:
                case ev.Journal():
                    if isinstance(action.entry, entries.GenerationStarted):
                        self._had_saves = bool(self._fold.saves)  # It may go back for one.
                    self._fold.apply(decode_entry(msgspec.json.encode(action.entry)))
                    self._on_entry(action.entry)
                case ev.Send(order=msg.Start() as start):
                    self._on_start(start)
                case ev.Broadcast(order=msg.Retain() as retain):
                    self._check_newest_is_held()
                    self._newest = SnapshotId(retain.generation, retain.floor)
                case ev.Broadcast(order=msg.Halt()):
                    self._check_newest_is_held()
                case ev.Measure(step=step):
                    require(step.generation == self._fold.generation, "a stale step was measured")
                    require(step.step == self._measured + 1, "steps were measured out of order")
                    self._measured = step.step
        self._check_store()

    def on_forgetting(self) -> None:
        """The journal has lost entries. The truth has not, and the run is still held to it."""
        record = msgspec.json.encode(self._controller.record)
        self._fold = msgspec.json.decode(record, type=RunRecord)
        self._newest, self.has_forgotten = None, True
        # A journal that has missed a checkpoint has missed its pruning too, which a loss resembles.
        known = {checkpoint.id for checkpoint in self._fold.checkpoints}
        self._lost &= known if known.issuperset(self._cluster.store.committed_at) else set()
        trained = {id.generation for id in self._cluster.states}
        for generation in [g for g in self._ranks if g > self._fold.generation]:
            if generation not in trained:  # Its number may be used again.
                del self._ranks[generation]
                self._started = (0,)

    def on_lost(self, id: SnapshotId) -> None:
        self.on_removed(id)
        self.rotten.add(id)
        if all(checkpoint.id != id for checkpoint in self._fold.checkpoints):
            return  # The controller may never hear that it was there.
        self._lost.add(id)

    def on_removed(self, id: SnapshotId) -> None:
        self._tips.discard(id)
        self._had_checkpoint = False

    def _check_store_at_the_end(self) -> None:
        store, record = self._cluster.store, self._controller.record
        require(store.committed_at, "the last step has no checkpoint")
        losses = [i.summary for i in record.incidents if "the store has lost" in i.summary]
        require(losses or not self._lost, "a checkpoint was lost with no incident")
        require(store.lost or not losses, f"a loss was made up: {losses}")
        marked = {c.id: c.branch for c in record.checkpoints if c.id in store.committed_at}
        agree = all(store.branches.get(id) == branch for id, branch in marked.items())
        require(agree, "the store's marks are not the journal's")
        excused = any("is lost" in incident.summary for incident in record.incidents)
        due = {step for step in self._cluster.save_steps if step <= record.step}
        require(excused or due <= self._ever_stored, "a save was never written")

    def on_completed(self) -> None:
        self._check_store_at_the_end()
        cluster, record = self._cluster, self._controller.record
        last = max(cluster.store.committed_at)
        state = cluster.states[last]
        require(last.step == cluster.config.train.steps, "the last step has no checkpoint")
        require(state.follows(record.overrides), "the run did not train on the batches it says")
        # A NaN's host cannot be named if it is the only one, or if crashes have ended the tracing.
        untraced = sum(i.kind in ("worker_exit", "hang", "host_lost") for i in record.incidents) > 1
        per_host = cluster.config.cluster.ranks_per_host
        alone = any(len(ranks) == per_host for ranks in self._ranks.values())
        skips_explained = cluster.bad_batches or ((untraced or alone) and self.has_nan_host)
        require(skips_explained or not record.overrides.skips, "sound batches were skipped")
        self._check_is_sound(last)
        last_hosts = {host.id for host in record.hosts.values() if host.node_rank is not None}
        if len(last_hosts) >= 3 and cluster.config.numerics.audit:
            require(not state.corrupted_by & last_hosts, "a wrong host trained to the end")
        for name in ("checkpoints", "incidents", "overrides", "seconds", "step", "generation"):
            same = getattr(self._fold, name) == getattr(record, name)
            require(same, f"the journal does not fold to the controller's {name}")
        require(min(record.seconds.values()) > -1e-3, "a cause has negative seconds")
        wall = (record.accounted_until or 0) - EPOCH
        added = sum(record.seconds.values()) + self.stopped_seconds
        require(
            math.isclose(added, wall, abs_tol=0.01), "the causes do not add up to the wall time"
        )

    def _on_entry(self, entry: entries.AnyEntry) -> None:
        match entry:
            case entries.GenerationStarted():
                self._measured = entry.resume_step
            case entries.Resumed(step=0):
                self._afresh_in = self._fold.generation
            case entries.Began():
                self._launched_with = list(self._cluster.store.committed_at)
                # A generation that neither the journal nor the store knows of has left no trace.
                self._ranks = {
                    g: ranks for g, ranks in self._ranks.items() if g <= entry.generation
                }
                self._started = (0,)
            case entries.HostChanged(host=host) if host.on_probation and host.state != "cordoned":
                require(host.node_rank is None, f"{host.id} got ranks while on probation")
                named = (i for i in self._fold.incidents if host.id in i.hosts and host.probations)
                require(all(i.kind != "sdc" for i in named), f"{host.id} was wrong, and came back")
            case entries.IncidentChanged(incident=incident) if incident.kind in self.was_ever:
                innocent = set(incident.hosts) - self.was_ever[incident.kind]
                require(not innocent, f"a sound host was blamed: {incident.summary}")

    def _on_start(self, start: msg.Start) -> None:
        cluster, record = self._cluster, self._fold
        id = start.restore.id if start.restore else None
        same = (start.generation, id, start.resume_step, start.overrides)
        if start.generation == self._started[0]:
            require(same == self._started, "hosts were told to restore different steps")
            return
        require(start.generation not in self._ranks, "a generation was started twice")
        self._started, self._newest = same, None
        ranks = set(range(cluster.fitted.parallel.world_size))
        self._ranks[start.generation] = ranks
        members = [
            h for h in record.hosts.values() if h.state != "cordoned" and h.id in self._hosts
        ]
        going_back = record.rollback_step is not None
        if not going_back and not self._had_saves:
            active = self._whole([h.id for h in members if h.node_rank is not None], ranks)
            best = max(
                (i.step for i in {*active, *self._usable_checkpoints()} - self.rotten), default=0
            )
            require(start.resume_step >= best, f"step {best} was passed over")
        if id is None:
            known = [*self._launched_with, *(checkpoint.id for checkpoint in record.checkpoints)]
            abandoned = {checkpoint.id for checkpoint in record.checkpoints if checkpoint.abandoned}
            history = [i for i in known if i.generation >= self._afresh_in and i not in abandoned]
            require(going_back or not history, "it started from scratch")
            return
        exists = id in cluster.store.committed_at or id in self._whole(
            [h.id for h in members], ranks
        )
        require(
            exists or id in cluster.store.pruned | cluster.store.lost,
            f"{id} was chosen, but a shard is nowhere",
        )
        state = cluster.states[id]
        require(state.follows(start.overrides), f"{id} is of an abandoned branch")
        convicted = self._convicted()
        require(not state.corrupted_by & convicted, f"{id} holds the work of a convicted host")
        self._check_is_sound(id)

    def _check_is_sound(self, id: SnapshotId) -> None:
        """A fault that has lasted until a self-test is never kept, whatever becomes of its host."""
        cluster = self._cluster
        if cluster.config.numerics.self_test:
            require(not cluster.states[id].is_wrong_in_a_test, f"{id} holds a wrong host's work")

    def _convicted(self) -> set[str]:
        """A person may uncordon a convicted host, whose work is then new and awaits its audit."""
        named = {host for i in self._fold.incidents if i.kind == "sdc" for host in i.hosts}
        return named - {host.id for host in self._fold.hosts.values() if host.state != "cordoned"}

    def _usable_checkpoints(self) -> list[SnapshotId]:
        return [checkpoint.id for checkpoint in self._fold.usable_checkpoints()]

    def _whole(self, hosts: list[str], ranks: set[int]) -> list[SnapshotId]:
        held: dict[SnapshotId, set[int]] = {}
        for host in hosts:
            for id, some in self._hosts[host].cache.holdings():
                held.setdefault(id, set()).update(some)
        return [id for id, some in held.items() if some == ranks]

    def _check_newest_is_held(self) -> None:
        id = self._newest
        if id is None or id not in self._cluster.states or id in self.rotten:
            return
        for host in self._hosts.values():
            for rank, worker in host.workers.items():
                if worker.job.start.generation == id.generation and not host.cache.find(rank, id):
                    raise ViolationError(
                        f"{id}, the newest whole snapshot, was overwritten on {host.name}"
                    )

    def _check_store(self) -> None:
        store = self._cluster.store
        require(store.committed_at or not self._had_checkpoint, "the last checkpoint was deleted")
        self._had_checkpoint = bool(store.committed_at)
        self._ever_stored.update(id.step for id in store.committed_at)
        require(self._tips <= store.committed_at.keys(), "the tip of a person's branch was deleted")
        kept = (c.id for c in self._fold.checkpoints if c.branch == "tip")
        self._tips = {id for id in kept if id in store.committed_at and self._fold.resumed}
        now, is_training = self._cluster.clock.now, self._fold.state == "running"
        is_foreign = not store.is_ours and store.is_up and store.is_mounted and is_training
        self._not_ours_since = (self._not_ours_since or now) if is_foreign else None
        require(now < (self._not_ours_since or now) + 90, "it trains on in another job's store")
        for id in store.committed_at:
            if store.shards.get(id) != self._ranks[id.generation]:
                raise ViolationError(f"the checkpoint of {id} lacks a shard")
