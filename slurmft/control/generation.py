"""One start of the workers: the orders that begin it, and who has reported what since."""

from collections import defaultdict
from typing import Literal

from slurmft.control.context import Context
from slurmft.control.events import Send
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
        active = hosts.active()
        self.snapshots = SnapshotTracker(context, uploads, {h: hosts.ranks(h) for h in active})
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
        addresses, self.is_rewind = hosts.addresses, not fork
        mirrored = defaultdict(list)
        for host, peers in hosts.peers().items():
            for peer in peers:
                mirrored[peer].append((addresses[host], hosts.ranks(host)))
        self.snapshots.mirrors = set(mirrored)
        holders: dict[int | None, list[str]] = defaultdict(list)  # by node rank
        for host, ranks in inventory.holders(restore) if restore else ():
            for node_rank in {rank // hosts.first_ranks.step for rank in ranks}:
                holders[node_rank].append(host)
        first = hosts.by_node_rank[0]
        master = Address(addresses[first].ip, inventory.answers[first].rendezvous_port)
        self.may_use_store = any(checkpoint.id == restore for checkpoint in record.checkpoints)
        retain = self.snapshots.retain()
        for host in addresses:
            own, plan = hosts[host].node_rank, None
            if restore:
                others = [addresses[holder] for holder in holders[own] if holder != host]
                plan = Restore(
                    restore, dict.fromkeys(hosts.ranks(host), others), self.may_use_store
                )
            start = Start(
                generation=retain.generation,
                node_rank=own,
                fork=fork,
                master=master,
                restore=plan,
                resume_step=retain.floor,
                mirrors=mirrored.get(host, []),
                retain=retain,
                overrides=record.overrides,
                trace_step=trace_step,
                snapshot_every_steps=snapshot_every_steps,
                in_place=in_place,
            )
            self._context.act(Send(host, start))
