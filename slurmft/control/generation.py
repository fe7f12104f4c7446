"""One start of the workers: the orders that begin it, and who has reported what since."""

from collections import defaultdict
from collections.abc import Collection
from typing import Self

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control.events import Context, Send
from slurmft.control.inventory import Inventory
from slurmft.control.roster import Roster
from slurmft.control.snapshots import Snapshots
from slurmft.control.uploads import Uploads
from slurmft.protocol.barrier import Barrier
from slurmft.protocol.messages import Address, Restore, Restored, Retain, Start, StepDone, Traced


def _holders(inventory: Inventory, id: SnapshotId, ranks_per_host: int) -> dict[int, list[str]]:
    """For each seat, the hosts that hold any of its shards."""
    holders = defaultdict(list)
    for host, ranks in inventory.holders(id):
        for seat in {rank // ranks_per_host for rank in ranks}:
            holders[seat].append(host)
    return holders


class Generation:
    def __init__(
        self,
        context: Context,
        roster: Roster,
        uploads: Uploads,
        mirrors: Collection[str],
        newest: SnapshotId | None = None,
        replicated: SnapshotId | None = None,
    ) -> None:
        active = roster.active()
        writers = {host: roster.ranks(host) for host in active}
        self.snapshots = Snapshots(context, uploads, writers, mirrors, newest, replicated)
        self.reached: dict[str, Barrier[str, None]] = defaultdict(lambda: Barrier(active))
        self.restored: Barrier[str, Restored] = Barrier(active)
        self.steps: Barrier[int, StepDone] = Barrier(roster.first_ranks)
        self.paused: Barrier[str, int] = Barrier(active)
        self.rewinding: Barrier[str, int] = Barrier(active)
        self.finished: Barrier[str, bool] = Barrier(active)
        self.traced: Barrier[str, Traced] = Barrier(active)
        self.measured_step = context.record.step if context.record.resumed else 0
        self.loop_ended_at = -1
        self.has_finished = self.may_use_store = False

    @classmethod
    def start(
        cls,
        context: Context,
        roster: Roster,
        uploads: Uploads,
        inventory: Inventory,
        restore: SnapshotId | None,
        replicated: SnapshotId | None,
        *,
        fork: bool,
        trace_step: int | None,
        snapshot_every_steps: int,
    ) -> Self:
        mirrored = defaultdict(list)
        for host, peers in roster.peers().items():
            for peer in peers:
                mirrored[peer].append((roster.addresses[host], roster.ranks(host)))
        generation = cls(context, roster, uploads, mirrored, restore, replicated)
        first = roster.seats[0]
        master = Address(roster.addresses[first].ip, inventory.answers[first].rendezvous_port)
        durable = any(checkpoint.id == restore for checkpoint in context.record.checkpoints)
        generation.may_use_store = durable
        retain = generation.snapshots.retain()
        holders = _holders(inventory, restore, roster.first_ranks.step) if restore else {}
        addresses, detours = roster.addresses, context.record.detours
        for host in addresses:
            seat, plan = roster[host].seat, None
            if restore:
                found = () if seat is None else holders.get(seat, ())
                others = [addresses[holder] for holder in found if holder != host]
                plan = Restore(restore, dict.fromkeys(roster.ranks(host), others), durable)
            start = Start(
                generation=retain.generation,
                node_rank=seat,
                fork=fork,
                master=master,
                restore=plan,
                resume_step=retain.floor,
                mirrors=mirrored.get(host, []),
                retain=retain,
                overrides=detours,
                trace_step=trace_step,
                snapshot_every_steps=snapshot_every_steps,
            )
            context.act(Send(host, start))
        return generation

    @classmethod
    def adopt(
        cls,
        context: Context,
        roster: Roster,
        uploads: Uploads,
        retain: Retain,
        mirrors: Collection[str],
    ) -> Self:
        """The generation that the last controller left running, from its last word on pins."""
        newest = next((id for id in retain.keep if id.step == retain.floor), None)
        return cls(context, roster, uploads, mirrors, newest, next(iter(retain.replicas), None))
