"""The run's hosts: which has which node rank, which are spares, and which are cordoned.

A node rank is one host's block of ranks. A spare that replaces a host takes its node rank, so no
other rank moves.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from slurmft.config.ranks import node_count, ranks_on_node
from slurmft.control.context import Context
from slurmft.control.decisions import Verdict
from slurmft.control.events import Cordoned, Draining, GiveBack, HostsExpected, Readmitted, Send
from slurmft.control.hosts.placement import Allocation, Ring, fill_segments
from slurmft.health.blame import without_numbers
from slurmft.health.liveness import Liveness
from slurmft.history.entries import (
    AgentJoined,
    HostChanged,
    HostForgotten,
    HostRecord,
    HostReleased,
    HostsAdded,
)
from slurmft.protocol.messages import Address, Dismiss, Join

MAX_PROBATIONS = 3  # Each waits twice as long as the one before.
GIVE_BACK_SECONDS = 300.0  # how long a cordoned host is kept if there is no probation
CAUSES_PER_HOUR = 4  # that may each reach the cap on cordons


def _cause(host: str, reason: str) -> str:
    """The part of a reason that reads alike for all hosts with that fault."""
    return without_numbers(reason.replace(host, "")).partition(",")[0]


class Membership:
    """Owns the record's table of hosts, and what is known of their agents in this launch."""

    def __init__(self, context: Context, allocation: Allocation) -> None:
        self._context, self._hosts = context, context.record.hosts
        self._config = config = context.config
        self._ranks = [ranks_on_node(config, node_rank) for node_rank in range(node_count(config))]
        self.first_ranks = range(0, config.parallel.world_size, config.cluster.ranks_per_host)
        hosts = self._hosts.values()
        self.by_node_rank = {h.node_rank: h.id for h in hosts if h.node_rank is not None}
        self._cordoned_at = {h.id: h.cordoned_at for h in hosts if h.cordoned_at}
        self._benched: set[str] = set()  # spares that have just given up a node rank
        self._displaced: set[str] = set()  # sound hosts whose segment has just moved
        self._written_off: set[str] = set()  # draining hosts that the supervisor has been told of
        self._lost_early: list[str] = []  # lost before any host had joined
        self._tolerated: set[str] = set()  # faulty hosts that had to stay
        self.any_joined = False
        self.job_is_ending = False  # Slurm may be killing agents, so their hosts are not blamed
        self.liveness = Liveness(config.health.host_silence_seconds)
        self.addresses: dict[str, Address] = {}  # of the hosts that have joined
        self.warm: set[str] = set()  # the hosts that have passed their preflight
        self.draining: dict[str, tuple[str, bool]] = {}  # with why, and whether it is for good
        self.leaving: set[str] = set()  # the hosts whose extra job ends, which is not their fault
        self.dissenters: set[str] = set()  # auditors that differed, and have not been borne out
        self.expected = HostsExpected(0, False)
        self.allocation = allocation  # its hosts are replaced by the journal's
        if not context.record.domains:
            context.journal(HostsAdded(context.now, dict(allocation.domains)))
        self._read_domains()
        here = [self[host] for host in self.allocation.domains]
        spares = [host for host in here if host.state == "spare"]
        self._spares = {host.id for host in spares if not host.on_probation}
        self.on_probation = {host.id: context.now for host in spares if host.on_probation}  # since
        self.reviews = {host.id: host.review_at for host in here if host.review_at}  # when due

    def _read_domains(self) -> None:
        record = self._context.record
        self.allocation = replace(self.allocation, domains=dict(record.domains))
        self.size = len(record.domains.keys() - self.allocation.excluded.keys())
        self.cordon_limit = min(self._config.health.max_cordons_per_hour, max(3, self.size // 4))

    def __getitem__(self, host: str) -> HostRecord:
        return self._hosts[host]

    def is_member(self, host: str) -> bool:
        return host in self.allocation.domains and self[host].state != "cordoned"

    def ranks(self, host: str) -> list[int]:
        node_rank = self._hosts[host].node_rank
        return [] if node_rank is None else self._ranks[node_rank]

    def host_of(self, rank: int) -> str | None:
        return self.by_node_rank.get(rank // self._config.cluster.ranks_per_host)

    def hosts_of(self, ranks: Iterable[int]) -> list[str]:
        return sorted({host for rank in ranks if (host := self.host_of(rank))})

    def active(self) -> list[str]:
        return list(map(self.by_node_rank.__getitem__, sorted(self.by_node_rank)))

    def ranks_by_host(self) -> dict[str, list[int]]:
        ranks = map(self._ranks.__getitem__, self.by_node_rank)
        return dict(zip(self.by_node_rank.values(), ranks, strict=True))

    def spares(self) -> list[str]:
        """Returns the spares in the order of use: warm first, once cordoned later, benched last."""
        positions, hosts = self.allocation.positions, self._hosts
        return sorted(
            self._spares - self.draining.keys(),
            key=lambda h: (
                h in self._benched,
                h not in self.warm,
                hosts[h].probations,
                positions[h],
            ),
        )

    def newcomers(self) -> list[str]:
        """The hosts on probation that have come with an extra job, and were never cordoned."""
        return [host for host in self.on_probation if not self[host].probations]

    def is_returning(self, host: str) -> bool:
        return host in self.on_probation and bool(self[host].probations)

    def warm_spares(self) -> list[str]:
        return [host for host in self.spares() if host in self.warm]

    def has_spare(self) -> bool:
        """Whether one more host could be replaced, after those that are already due to be."""
        due = sum(self[host].node_rank is not None for host in self.draining)
        free = self._spares - self.draining.keys() - self._benched
        return len(free) > due + len(self._ranks) - len(self.by_node_rank)

    def is_full(self) -> bool:
        return len(self.by_node_rank) == len(self._ranks)

    def shortfall(self) -> int:
        """How many more hosts it would take to fill every node rank."""
        return len(self._ranks) - self.usable_count()

    def usable_count(self) -> int:
        return len(self.by_node_rank) + len(self._spares) - len(self.draining)

    def ring(self) -> Ring:
        copies = self._config.checkpoint.peer_replicas
        return Ring(self.active(), self.spares(), self.allocation, copies)

    def needed(self) -> set[str]:
        """The hosts that run ranks, or may hold shards that no other has."""
        needed = {
            *self.by_node_rank.values(),
            *((self._benched | self._displaced | self.draining.keys()) & self.warm),
        }
        if len(self.by_node_rank) <= self._config.checkpoint.peer_replicas and self.by_node_rank:
            needed |= self.ring().mirrors()
        return needed

    def may_cordon(self, host: str = "", reason: str = "") -> bool:
        """Cordons are capped: many hosts with one fault point to a switch, file system or probe.

        Unrelated faults have a wider cap, which alone applies if no reason is given.
        """
        if host in self.on_probation:  # The run loses nothing by turning it away.
            return True
        since = self._context.now - 3600
        self._cordoned_at = {host: at for host, at in self._cordoned_at.items() if at > since}
        recent = {other: self[other].reason for other in self._cordoned_at if other in self._hosts}
        recent |= {
            other: why for other, (why, _) in self.draining.items() if other not in self.leaving
        }
        alike = sum(_cause(*each) == _cause(host, reason) for each in recent.items())
        wider = CAUSES_PER_HOUR * self._config.health.max_cordons_per_hour
        return alike < self.cordon_limit and len(recent) < min(wider, max(3, self.size // 4))

    def others(self, host: str) -> list[Address]:
        """Two hosts that were heard from just now, for this one's preflight to try to reach."""
        return [
            self.addresses[h] for h in self.liveness.latest(3) if h != host and h in self.addresses
        ][:2]

    def join(self, message: Join) -> None:
        self.addresses[message.host] = message.peer_address
        if self[message.host].pid != message.pid:
            self._context.journal(AgentJoined(self._context.now, message.host, message.pid))
        self.any_joined = True
        while self._lost_early:
            if not self.is_member(host := self._lost_early.pop()):
                self.cordon(host, self[host].reason, self[host].exclusion == "lasting")
        (self.warm.add if message.warm else self.warm.discard)(message.host)

    def expect_back(self) -> None:
        """Starts the silence timer of each agent that the journal shows to have joined."""
        for host in self.allocation.domains:
            if self.is_member(host) and self[host].pid:
                self.any_joined = True
                if host not in self.on_probation:  # Its preflight may not be over.
                    self.warm.add(host)
                self.liveness.hear(host, self._context.now)

    def hear(self, host: str) -> None:
        self._hosts[host].last_heartbeat = now = self._context.now
        self.liveness.hear(host, now)

    def tolerate(self, verdict: Verdict, why: str) -> None:
        """Journals, once, that the verdict's host has a fault and stays all the same."""
        (host,) = verdict.hosts
        if host not in self._tolerated and not self._context.record.exit_plan:
            self._tolerated.add(host)
            summary = f"{verdict.summary}; it stays, since {why}"
            self._context.note_incident(replace(verdict, summary=summary))

    def bench(self, host: str, reason: str) -> None:
        """Frees a host's node rank. It becomes the last spare in line, and serves its shards."""
        self._vacate(host)
        self._spares.add(host)
        self._benched.add(host)
        self._change(host, state="spare", node_rank=None, reason=reason, workers={})

    def unbench(self, host: str) -> None:
        self._benched.discard(host)

    def move_elsewhere(self, host: str) -> bool:
        """Has a host's ranks run on a spare, or else swaps them with another host's."""
        other = next((other for other in self.active() if other != host), None)
        if self.has_spare():
            self.bench(host, "sits out a replay")
        elif other:
            trade = {host: self[other].node_rank, other: self[host].node_rank}
            for mover, node_rank in trade.items():
                assert node_rank is not None
                self.by_node_rank[node_rank] = mover
                self._change(mover, node_rank=node_rank)
        return bool(other) or self[host].node_rank is None

    def assign_spares(self) -> None:
        """Gives lost and draining hosts' node ranks to spares, if there are enough for all."""
        for host, (reason, _) in self.draining.items():
            if self[host].node_rank is not None:
                self.bench(host, reason)
            if host not in self._written_off:
                self._written_off.add(host)
                self._context.act(Draining(host))
        missing = len(self._ranks) - len(self.by_node_rank)
        if not missing or len(spares := self.spares()) < missing:
            return
        spares.sort(key=lambda h: (h in self._benched, h not in self.warm, h in self.dissenters))
        for node_rank, host in self._choose(spares).items():
            if sound := self.by_node_rank.get(node_rank):
                self.bench(sound, "its segment has moved to another block")
                self._benched.remove(sound)
                self._displaced.add(sound)
            self.by_node_rank[node_rank] = host
            self._spares.remove(host)
            self._benched.discard(host)
            self._change(host, state="active", node_rank=node_rank, reason="takes over a node rank")

    def _choose(self, spares: list[str]) -> dict[int, str]:
        count, allocation = len(self._ranks), self.allocation
        if not allocation.hosts_per_segment:
            return dict(zip(sorted(range(count) - self.by_node_rank.keys()), spares, strict=False))
        trusted = [host for host in spares if host not in self._benched]
        chosen = fill_segments(self.by_node_rank, count, trusted, allocation)
        return chosen or fill_segments(self.by_node_rank, count, spares, allocation)

    def cordon_drained(self, all_of_them: bool = False) -> None:
        self._displaced.clear()
        for host, (reason, lasting) in list(self.draining.items()):
            if all_of_them or self[host].node_rank is None:
                self.cordon(host, reason, lasting)

    def cordon(self, host: str, reason: str, lasting: bool = False) -> None:
        """Takes a host out of this launch and, if it is to blame, out of later ones too."""
        now = self._context.now
        drained = self.draining.pop(host, None)
        lasting |= bool(drained and drained[1])
        to_blame = self.may_cordon(host, reason) and bool(drained or not self.job_is_ending)
        known, was_tested = self[host], self.on_probation.pop(host, None) is not None
        if was_tested:  # A newcomer that never joined may have failed for its job's sake.
            to_blame = known.exclusion != "none" or (to_blame and known.pid is not None)
        to_blame &= host not in self.leaving
        if was_tested and known.probations and not lasting:
            reason = known.reason  # The first fault says more than the failed probation.
        if not self.any_joined:  # The agents' command may be what fails, and not the host.
            to_blame = False
            self._lost_early.append(host)
        exclusion = "lasting" if lasting else "expiring" if to_blame else "none"
        if exclusion == "expiring" and not was_tested:
            self._cordoned_at[host] = now
        seconds = self._config.health.probation_seconds or GIVE_BACK_SECONDS
        if host in self.leaving or (was_tested and not known.probations):
            seconds = 0.0
        if host in self.allocation.domains:
            is_over = known.probations >= MAX_PROBATIONS
            self.reviews[host] = now + seconds * (1 if is_over else 2**known.probations)
        self._vacate(host)
        self.addresses.pop(host, None)
        self.liveness.forget(host)
        for group in (self.warm, self._spares, self._benched, self._written_off):
            group.discard(host)
        self._change(
            host,
            state="cordoned",
            node_rank=None,
            reason=reason,
            workers={},
            cordoned_at=self._cordoned_at.get(host),
            exclusion=exclusion,
            review_at=self.reviews.get(host),
        )
        self._context.act(Send(host, Dismiss(reason)))
        self._context.act(Cordoned(self[host]))

    def readmit(self, host: str, reason: str) -> None:
        """Makes a cordoned host a spare, or forgets it if it is not in this allocation."""
        self._cordoned_at.pop(host, None)
        if host in self.allocation.domains:
            self._make_spare(host, reason=reason, pid=None)
        else:
            self._context.journal(HostForgotten(self._context.now, host))
            self._context.act(Readmitted(host, is_member=False))

    # The pool. `policies/pool.py` draws the ways in and out.

    def welcome(self, job_id: str, domains: dict[str, str]) -> list[str]:
        """Puts an extra job's hosts on probation, and returns those that are new."""
        now, new = self._context.now, {}
        for host, domain in domains.items():
            known = self._hosts.get(host)
            if known and known.job_id == job_id and host in self.allocation.domains:
                continue
            if known and (
                known.job_id == job_id or known.exclusion == "lasting" or self.is_member(host)
            ):
                self._context.act(GiveBack(host, job_id))
            else:
                new[host] = domain
        if new:
            self._context.journal(HostsAdded(now, new))
            self._read_domains()
        for host in new:
            self.reviews.pop(host, None)
            self.leaving.discard(host)
            self.on_probation[host] = now
            reason = f"came with job {job_id}, and is being tested"
            row = HostRecord(id=host, state="spare", reason=reason, job_id=job_id)
            self._context.journal(HostChanged(now, replace(row, on_probation=True)))
        return list(new)

    def on_checked(self, host: str) -> None:
        self.warm.add(host)
        if host in self.newcomers():
            self._change(host, reason="has passed its preflight, and awaits an audit")

    def begin_probation(self, host: str) -> None:
        """The host stays excluded from later launches until it has passed."""
        del self.reviews[host]
        self.on_probation[host] = self._context.now
        self._change(
            host,
            state="spare",
            pid=None,
            on_probation=True,
            probations=self[host].probations + 1,
            review_at=None,
        )

    def admit(self, host: str) -> None:
        """A host comes back only once, so that one that flaps cannot keep stopping the run."""
        del self.on_probation[host]
        self._cordoned_at.pop(host, None)
        probations = MAX_PROBATIONS if self[host].probations else 0
        self._make_spare(host, reason="passed its probation", probations=probations)

    def keep(self, host: str) -> None:
        del self.reviews[host]
        self._change(host, review_at=None)

    def give_back(self, host: str, blameless: bool) -> None:
        if blameless:
            self._cordoned_at.pop(host, None)
            self._change(host, reason="left with its job", cordoned_at=None, exclusion="none")
            self._context.act(Readmitted(host, is_member=False))
        self.reviews.pop(host, None)
        self._change(host, review_at=None)
        self._context.journal(HostReleased(self._context.now, host))
        self._read_domains()
        self._context.act(GiveBack(host, self[host].job_id))

    def _make_spare(self, host: str, **changes: object) -> None:
        self.reviews.pop(host, None)
        self._spares.add(host)
        cleared = {"cordoned_at": None, "exclusion": "none", "review_at": None}
        self._change(host, state="spare", on_probation=False, **cleared, **changes)
        self._context.act(Readmitted(host))

    def _vacate(self, host: str) -> None:
        if (node_rank := self[host].node_rank) is not None:
            del self.by_node_rank[node_rank]

    def _change(self, host: str, **changes: object) -> None:
        self._context.journal(HostChanged(self._context.now, replace(self[host], **changes)))
