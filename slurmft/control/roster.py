"""The run's hosts: who sits in which seat, who is spare, and who is cordoned.

A seat is one host's block of ranks. A spare that replaces a host takes its seat, so no other
rank moves.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from slurmft.config import Config
from slurmft.config.ranks import node_count, ranks_on_node
from slurmft.control.events import Context, Cordoned, Readmitted, Send
from slurmft.control.placement import Allocation, choose_peers
from slurmft.health.liveness import Liveness
from slurmft.history.entries import HostChanged, HostForgotten, HostRecord
from slurmft.history.record import RunRecord
from slurmft.protocol.messages import Address, Dismiss, Join


def seat_hosts(config: Config, record: RunRecord, allocation: Allocation) -> list[HostRecord]:
    """A new launch's hosts, seated in order, and the excluded ones."""
    seats, table = node_count(config), []
    usable = [host for host in allocation.domains if host not in allocation.excluded]
    for index, host in enumerate([*usable, *allocation.excluded]):
        old = record.hosts.get(host) or HostRecord(id=host, state="spare")
        new = HostRecord(id=host, state="spare", error_counts=old.error_counts)
        if host in allocation.excluded:
            new.state, new.reason = "cordoned", allocation.excluded[host]
            new.cordoned_at, new.exclusion = old.cordoned_at, old.exclusion
        elif index < seats:
            new.state, new.seat = "active", index
        table.append(new)
    return table


class Roster:
    def __init__(self, context: Context, config: Config, allocation: Allocation) -> None:
        self._context = context
        self._config = config
        self._allocation = allocation
        self._hosts = context.record.hosts
        self._cordoned_at = {h.id: h.cordoned_at for h in self._hosts.values() if h.cordoned_at}
        self._spares = {host for host in allocation.domains if self[host].state == "spare"}
        self._benched: set[str] = set()  # spares that have just given up a seat
        self.any_joined = False
        self._early: list[str] = []  # lost before any host had joined
        self.blameless = False  # the job is being ended, so Slurm may be killing its agents
        self.first_ranks = range(0, config.parallel.world_size, config.cluster.ranks_per_host)
        self._ranks = [ranks_on_node(config, seat) for seat in range(node_count(config))]
        self.size = len(allocation.domains.keys() - allocation.excluded.keys())
        self.cordon_limit = min(config.health.max_cordons_per_hour, max(3, self.size // 4))
        self.liveness = Liveness(config.health.host_silence_seconds)
        self.addresses: dict[str, Address] = {}  # of the hosts that have joined
        self.warm: set[str] = set()  # those that have passed their preflight
        self.leaving: dict[str, tuple[str, bool]] = {}  # with why, and whether it is for good
        self.seats = {h.seat: h.id for h in self._hosts.values() if h.seat is not None}

    def __getitem__(self, host: str) -> HostRecord:
        return self._hosts[host]

    def is_member(self, host: str) -> bool:
        return host in self._allocation.domains and self[host].state != "cordoned"

    def ranks(self, host: str) -> list[int]:
        seat = self._hosts[host].seat
        return [] if seat is None else self._ranks[seat]

    def host_of(self, rank: int) -> str | None:
        return self.seats.get(rank // self._config.cluster.ranks_per_host)

    def active(self) -> list[str]:
        return [self.seats[seat] for seat in sorted(self.seats)]

    def spares(self) -> list[str]:
        """The readiest first."""
        return sorted(
            self._spares - self.leaving.keys(),
            key=lambda host: (host in self._benched, host not in self.warm, self._position(host)),
        )

    def warm_spares(self) -> list[str]:
        return [host for host in self.spares() if host in self.warm]

    def has_spare(self) -> bool:
        """Whether one more host could be replaced, after those that are already due to be."""
        due = sum(self[host].seat is not None for host in self.leaving)
        free = self._spares - self.leaving.keys() - self._benched
        return len(free) > due + node_count(self._config) - len(self.seats)

    def is_full(self) -> bool:
        return len(self.seats) == node_count(self._config)

    def usable_count(self) -> int:
        return len(self.seats) + len(self._spares) - len(self.leaving)

    def peers(self) -> dict[str, list[str]]:
        replicas = self._config.checkpoint.peer_replicas
        return choose_peers(self.active(), self.spares(), self._allocation, replicas)

    def needed(self) -> set[str]:
        """The hosts that run ranks, or may hold shards that no other has."""
        needed = {*self.seats.values(), *((self._benched | self.leaving.keys()) & self.warm)}
        if len(self.seats) <= self._config.checkpoint.peer_replicas and self.seats:
            needed.update(peer for peers in self.peers().values() for peer in peers)
        return needed

    def may_cordon(self) -> bool:
        """Many bad hosts at once are more likely one bad switch, file system or probe."""
        since = self._context.now - 3600
        self._cordoned_at = {host: at for host, at in self._cordoned_at.items() if at > since}
        return len(self._cordoned_at.keys() | self.leaving.keys()) < self.cordon_limit

    def others(self, host: str) -> list[Address]:
        """Two hosts that were heard from just now."""
        return [
            self.addresses[h] for h in self.liveness.latest(3) if h != host and h in self.addresses
        ][:2]

    def join(self, message: Join) -> None:
        self.addresses[message.host] = message.peer_address
        self[message.host].pid = message.pid
        self.any_joined = True
        while self._early:
            if not self.is_member(host := self._early.pop()):
                self.cordon(host, self[host].reason, self[host].exclusion == "lasting")
        (self.warm.add if message.warm else self.warm.discard)(message.host)

    def expect_back(self) -> None:
        """Agents that knew the last controller are lost unless they find this one."""
        for host in self._allocation.domains:
            if self.is_member(host) and self[host].pid:
                self.any_joined = True
                self.warm.add(host)
                self.liveness.hear(host, self._context.now)

    def hear(self, host: str) -> None:
        self._hosts[host].last_heartbeat = now = self._context.now
        self.liveness.hear(host, now)

    def hear_all(self, hosts: Iterable[str]) -> None:
        joined, now = [host for host in hosts if host in self.addresses], self._context.now
        for host in joined:
            self._hosts[host].last_heartbeat = now
        self.liveness.hear_all(joined, now)

    def count_error(self, host: str, kind: str) -> None:
        counts = self[host].error_counts
        self._change(host, error_counts=counts | {kind: counts.get(kind, 0) + 1})

    def bench(self, host: str, reason: str) -> None:
        """Frees a host's seat. It stays, as the last spare to be chosen, and serves its shards."""
        self._unseat(host)
        self._spares.add(host)
        self._benched.add(host)
        self._change(host, state="spare", seat=None, reason=reason, workers={})

    def unbench(self, host: str) -> None:
        self._benched.discard(host)

    def move_elsewhere(self, host: str) -> bool:
        """Has a host's ranks run on a spare, or else trades its seat for another's."""
        other = next((other for other in self.active() if other != host), None)
        if self.has_spare():
            self.bench(host, "sits out a replay")
        elif other:
            for mover, seat in ((host, self[other].seat), (other, self[host].seat)):
                assert seat is not None
                self.seats[seat] = mover
                self._change(mover, seat=seat)
        return bool(other) or self[host].seat is None

    def reseat(self) -> None:
        """Gives the seats of lost and leaving hosts to spares, if there are enough for all."""
        for host, (reason, _) in self.leaving.items():
            if self[host].seat is not None:
                self.bench(host, reason)
        if self.is_full() or len(self.seats) + len(spares := self.spares()) < len(self._ranks):
            return
        empty = sorted(range(len(self._ranks)) - self.seats.keys())
        for seat, host in zip(empty, spares, strict=False):
            self.seats[seat] = host
            self._spares.remove(host)
            self._benched.discard(host)
            self._change(host, state="active", seat=seat, reason="takes over a seat")

    def dismiss_leavers(self, all_of_them: bool = False) -> None:
        for host, (reason, lasting) in list(self.leaving.items()):
            if all_of_them or self[host].seat is None:
                self.cordon(host, reason, lasting)

    def cordon(self, host: str, reason: str, lasting: bool = False) -> None:
        """Past the cap a host is still out of this launch, but later ones may try it again."""
        now = self._context.now
        judged = self.leaving.pop(host, None)
        lasting |= bool(judged and judged[1])
        to_blame = self.may_cordon() and bool(judged or not self.blameless)
        if not self.any_joined:  # so it may be the command that fails, and not the host
            to_blame = False
            self._early.append(host)
        exclusion = "lasting" if lasting else "expiring" if to_blame else "none"
        if exclusion == "expiring":
            self._cordoned_at[host] = now
        self._unseat(host)
        self.addresses.pop(host, None)
        self.liveness.forget(host)
        for group in (self.warm, self._spares, self._benched):
            group.discard(host)
        self._change(
            host,
            state="cordoned",
            seat=None,
            reason=reason,
            workers={},
            cordoned_at=self._cordoned_at.get(host),
            exclusion=exclusion,
        )
        self._context.act(Send(host, Dismiss(reason)))
        self._context.act(Cordoned(self[host]))

    def readmit(self, host: str, reason: str) -> None:
        self._cordoned_at.pop(host, None)
        self._spares.add(host)
        self._change(
            host, state="spare", reason=reason, pid=None, cordoned_at=None, exclusion="none"
        )
        self._context.act(Readmitted(host))

    def forget(self, host: str) -> None:
        self._cordoned_at.pop(host, None)
        self._context.journal(HostForgotten(self._context.now, host))
        self._context.act(Readmitted(host))

    def _position(self, host: str) -> int:
        return self._allocation.positions[host]

    def _unseat(self, host: str) -> None:
        if (seat := self[host].seat) is not None:
            del self.seats[seat]

    def _change(self, host: str, **changes: object) -> None:
        self._context.journal(HostChanged(self._context.now, replace(self[host], **changes)))
