"""One start of the workers: the orders that begin it, and who has reported what since."""

from collections import defaultdict
from typing import Literal

from slurmft.control.context import Context
from slurmft.control.events import SendEach
from slurmft.control.hosts.membership import Membership
from slurmft.control.snapshots.inventory import Inventory
from slurmft.control.snapshots.tracker import SnapshotTracker
from slurmft.control.snapshots.uploads import Uploads
from slurmft.protocol.barrier import Barrier
from slurmft.protocol.messages import Address, Restore, Restored, Start, StepDone, Traced


class Generation:
    """Owns a barrier for each report that all active hosts must make, and the snapshot tracker."""

    def __init__(self, context: Context, hosts: Membership, uploads: Uploads) -> None:
        self._context, self._hosts, self._pins = context, hosts, uploads.pins
        self.ranks = hosts.ranks_by_host()
        active = frozenset(self.ranks)
        self.snapshots = SnapshotTracker(context, uploads, self.ranks)
        self.reached: dict[str, Barrier[str, None]] = defaultdict(lambda: Barrier(active))
        self.restored: Barrier[str, Restored] = Barrier(active)
        self.steps: Barrier[int, StepDone] = Barrier(hosts.first_ranks)
        self.paused: Barrier[str, int] = Barrier(active)
        self.rewinding: Barrier[str, int] = Barrier(active)
        self.finished: Barrier[str, bool] = Barrier(active)
        self.traced: Barrier[str, Traced] = Barrier(active)
        self.measured_step = context.record.step if context.record.resumed else 0
        self.loop_ended_at = -1
        self.finished_as: Literal["stopped", "completed"] | None = None  # once all have exited
        self.may_use_store = self.is_rewind = False
        self.rewind_to: int | None = None  # every rank waits in Worker.restore for this step

    def start(
        self,
        inventory: Inventory,
        fork: bool,
        in_place: bool,
        trace_step: int | None,
        snapshot_every_steps: int,
    ) -> None:
        """Tells each host its node rank, who holds its shards, and which hosts it mirrors."""
        hosts, record, restore = self._hosts, self._context.record, self._pins.restore_point
        addresses, ranks, self.is_rewind = dict(hosts.addresses), self.ranks, not fork
        self.ring = ring = hosts.ring()
        self.snapshots.mirrors = frozenset(ring.mirrors())
        per_host = hosts.first_ranks.step
        holders = inventory.holders_by_node_rank(restore, per_host) if restore else None
        first = hosts.by_node_rank[0]
        master = Address(addresses[first].ip, inventory.answers[first].rendezvous_port)
        self.may_use_store = any(checkpoint.id == restore for checkpoint in record.checkpoints)
        retain, overrides = self.snapshots.retain(), record.overrides

        def order_for(host: str) -> Start:
            own, plan = ranks[host][0] // per_host if host in ranks else None, None
            if restore and holders:
                others = [addresses[h] for h in ([] if own is None else holders(own)) if h != host]
                sources = dict.fromkeys(ranks.get(host, ()), others)
                plan = Restore(restore, sources, self.may_use_store)
            return Start(
                generation=retain.generation,
                node_rank=own,
                fork=fork,
                master=master,
                restore=plan,
                resume_step=restore.step if restore else 0,
                mirrors=[(addresses[other], ranks[other]) for other in ring.mirrored_by(host)],
                retain=retain,
                overrides=overrides,
                trace_step=trace_step,
                snapshot_every_steps=snapshot_every_steps,
                in_place=in_place,
            )

        self._context.act(SendEach(addresses, order_for))
