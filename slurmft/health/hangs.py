"""When one rank hangs, all the others wait for it. This names the one that did not arrive.

The strongest evidence comes first: a host that is silent, a process that is stopped, a rank that is
somewhere other than in communication. If every rank waits, the collectives' numbers are left.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

TOP_FRAMES = 5
LISTED = 8  # ranks or places that a message spells out


class Progress(Struct, frozen=True, array_like=True):
    """A rank's collectives in one group, which every member numbers alike."""

    group: str
    enqueued: int
    completed: int


class RankState(Struct, frozen=True, array_like=True):
    rank: int
    answered: bool
    process: str = ""  # the kernel's letter for it, as `ps` shows; X if it is gone
    step: int = 0
    phase: str = ""
    waiting: bool = False  # for other ranks
    groups: tuple[Progress, ...] = ()
    frames: tuple[str, ...] = ()  # of its main thread, innermost first
    pending_group: str = ""  # of its oldest unfinished operation, if that is a collective
    pending_operation: str = ""


class HangVerdict(Struct, frozen=True):
    ranks: tuple[int, ...]  # empty if there is no clear culprit
    suspects: tuple[int, ...]  # never among `ranks`
    summary: str
    evidence: str


def format_frame(path: str, line: int, function: str) -> str:
    return f"{function} ({'/'.join(path.split('/')[-2:])}:{line})"[:120]


def is_communication(paths: Iterable[str]) -> bool:
    """Whether a stack, given as its files from the innermost, ends in torch's communication."""
    top = next((path for path in paths if not path.endswith("/torch/_ops.py")), "")
    return "/torch/distributed/" in top and "/torch/distributed/checkpoint/" not in top


def blame(
    states: Sequence[RankState],
    unheard_ranks: Collection[int] = (),
    ranks_per_host: int = 1,
    died_since: Collection[int] = (),
) -> HangVerdict:
    """`states` and `unheard_ranks`, whose agents did not answer, make up the world between them.

    The ranks in `died_since` were alive when the step was already overdue, so their deaths explain
    nothing. They count as waiting, like most ranks.
    """
    living = [
        RankState(s.rank, True, waiting=True) if s.rank in died_since and s.process in "XZ" else s
        for s in states
    ]
    ranks, suspects, summary = _Inquiry(living, unheard_ranks, ranks_per_host).conclude()
    others = sorted(set(suspects) - set(ranks))
    evidence = _evidence(states, unheard_ranks, {*ranks} or {*others})
    return HangVerdict(tuple(sorted(ranks)), tuple(others), summary, evidence)


_Finding = tuple[Collection[int], Collection[int], str]  # culprits, suspects, summary


class _Inquiry:
    def __init__(
        self, states: Sequence[RankState], unheard: Collection[int], ranks_per_host: int
    ) -> None:
        self._states = {state.rank: state for state in states}
        self._unheard = set(unheard) - self._states.keys()
        self._world_size = len(self._states) + len(self._unheard)
        self._ranks_per_host = ranks_per_host

    def conclude(self) -> _Finding:
        states = list(self._states.values())
        stopped = [s.rank for s in states if s.process in ("T", "t")]
        outside = [s for s in states if not s.waiting and s.process not in ("X", "Z")]
        loose = [s.rank for s in outside]
        loose = loose if self._few(loose) else []
        if unheard := self._unheard:
            clause = f"{_names(unheard)} cannot be reached"
            return (unheard, loose, clause) if self._few(unheard) else _too_many(clause)
        if stopped:
            clause = _say(stopped, "is", "are", "stopped (SIGSTOP)")
            clear = len(stopped) <= max(1, self._world_size // 2)
            return (stopped, loose, clause) if clear else _too_many(clause)
        if outside:
            return self._among_outside(outside, loose)
        if self._few(gone := [s.rank for s in states if s.process in ("X", "Z")]):
            return gone, (), _say(gone, "has", "have", "exited while the others wait")
        if self._few(silent := [s.rank for s in states if not s.answered]):
            return silent, (), _say(silent, "does", "do", "not answer from within communication")
        return self._among_waiting()

    def _few(self, ranks: Collection[int]) -> bool:
        """Whether these could be at fault themselves, rather than the code, storage or network."""
        hosts = len({rank // self._ranks_per_host for rank in ranks})
        total = self._world_size // self._ranks_per_host
        if hosts == 1:
            return len(ranks) < self._world_size
        return 0 < hosts <= max(2, total // 50) and 2 * hosts < total

    def _among_outside(self, outside: list[RankState], loose: list[int]) -> _Finding:
        silent = [s for s in outside if not s.answered]
        if self._few(ranks := [s.rank for s in silent]):
            if silent[0].process == "D":
                return ranks, loose, _say(ranks, "is", "are", f"stuck in the kernel{_at(silent)}")
            return ranks, loose, _say(ranks, "holds", "hold", f"the GIL{_at(silent)}")
        # Many that are silent may be victims, whose launches block on a GPU with a full queue.
        # In the kernel, though, they are waiting for a file system.
        pool = [s for s in outside if s.answered or s.process == "D"] or outside
        first = min(s.step for s in pool)
        late = [s for s in pool if s.step == first]
        if not self._few([s.rank for s in pool]):
            # Most may be waiting in another way, as for a snapshot: then one is behind, elsewhere.
            if not self._few([s.rank for s in late]):
                usual = Counter(s.phase for s in late).most_common(1)[0][0]
                late = [s for s in late if s.phase != usual]
            ranks = [s.rank for s in late]
            places = {_place(s) for s in late}
            if not self._few(ranks) or sum(_place(s) in places for s in pool) > len(late):
                ranks = [s.rank for s in pool]
                clause = _say(ranks, "is", "are", f"stuck outside communication{_at(pool)}")
                return (), ranks if 2 * len(ranks) <= self._world_size else (), clause
        ranks = [s.rank for s in late]
        return ranks, loose, _say(ranks, "is", "are", f"stuck outside communication{_at(late)}")

    def _among_waiting(self) -> _Finding:
        members: dict[str, list[tuple[RankState, Progress]]] = defaultdict(list)
        for state in self._states.values():
            for progress in state.groups:
                members[progress.group].append((state, progress))
        arrived: dict[str, list[int]] = {}
        absent: dict[str, list[int]] = {}
        for group, entries in members.items():
            fronts = [p.completed for s, p in entries if s.pending_group == group]
            if not fronts:
                continue
            done = min(fronts)
            due = [(s, p) for s, p in entries if p.completed <= done]
            inside = [s for s, _ in due if s.pending_group == group]
            if finding := self._disagreement(
                group, inside, [s for s, p in due if p.enqueued <= done]
            ):
                return finding
            arrived[group] = [s.rank for s in inside]
            absent[group] = [s.rank for s, _ in due if s.pending_group != group]

        core = _without_victims(arrived, absent)
        awaited = {rank for group in core for rank in absent[group]}
        # Where waiting ends without a circle, a link or a GPU is at fault, but nothing says whose.
        ends = {rank for rank in awaited if not absent.get(self._states[rank].pending_group)}
        ends.update(rank for group in arrived if not absent[group] for rank in arrived[group])
        odd = [group for group in core if len(absent[group]) < len(arrived[group])]
        if not ends and self._few(ranks := {rank for group in odd for rank in absent[group]}):
            return ranks, (), f"{_names(ranks)} skipped a collective of group {odd[0]}"
        suspects = ends or awaited
        if not suspects or 2 * len(suspects) > self._world_size:
            return (), (), "every rank waits in communication, and none stands out"
        return (), suspects, f"every rank waits in communication, starting with {_names(suspects)}"

    def _disagreement(
        self, group: str, inside: list[RankState], missing: list[RankState]
    ) -> _Finding | None:
        """Members that are at different operations under one number, or in a later step without
        having made it, have parted ways. The fewer are wrong, or else those that are ahead."""
        sides: dict[str | None, list[RankState]] = defaultdict(list)
        for state in inside:
            sides[state.pending_operation].append(state)
        step = max(state.step for state in inside)
        if ahead := [state for state in missing if state.step > step]:
            sides[None] = ahead
        if len(sides) < 2:
            return None
        weights = {key: (len(side), -min(s.step for s in side)) for key, side in sides.items()}
        most, second = sorted(sides, key=weights.__getitem__, reverse=True)[:2]
        ranks = [s.rank for key, side in sides.items() if key != most for s in side]
        if weights[most] == weights[second] or not self._few(ranks):
            everyone = [s.rank for side in sides.values() for s in side]
            return (), everyone, f"the ranks of group {group} disagree about their collectives"
        if most is None:
            return ranks, (), f"only {_names(ranks)} began {second} in group {group}"
        instead = f" and began {second}" if second else ""
        return ranks, (), f"{_names(ranks)} skipped {most} in group {group}{instead}"


def _without_victims(arrived: dict[str, list[int]], absent: dict[str, list[int]]) -> list[str]:
    """The groups that still lack a member, less those which only wait behind the others."""
    where = {rank: group for group, ranks in arrived.items() for rank in ranks}
    blocking = Counter(where.get(rank) for ranks in absent.values() for rank in ranks)
    victims = [group for group in arrived if not blocking[group]]
    for group in victims:  # The loop appends to this list as it goes.
        for rank in absent[group]:
            blocking[cause := where.get(rank)] -= 1
            if cause is not None and not blocking[cause]:
                victims.append(cause)
    # A group that waits for a rank in no collective is the last that can be followed.
    return [g for g in arrived if blocking[g] or any(rank not in where for rank in absent[g])]


def _too_many(clause: str) -> _Finding:
    return (), (), f"{clause}: too many for the fault to be theirs"


def _names(ranks: Collection[int]) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:LISTED]))
    more = f" and {len(ranks) - LISTED} more" if len(ranks) > LISTED else ""
    return f"rank{'s' * (len(ranks) > 1)} {listed}{more}"


def _say(ranks: Collection[int], singular: str, plural: str, rest: str) -> str:
    return f"{_names(ranks)} {singular if len(ranks) == 1 else plural} {rest}"


def _place(state: RankState) -> tuple[str, tuple[str, ...]]:
    return state.phase, state.frames


def _at(states: Sequence[RankState]) -> str:
    frames = Counter(state.frames for state in states).most_common(1)[0][0]
    return f" in {frames[0]}" if frames else ""


def _evidence(states: Sequence[RankState], unheard: Collection[int], named: set[int]) -> str:
    """The ranks by where they are: the named ones first, then from the rarest place."""
    alike: dict[tuple[object, ...], list[RankState]] = defaultdict(list)
    for s in states:
        key = (s.rank not in named, s.answered, s.waiting, s.step, s.pending_operation, _place(s))
        alike[key].append(s)
    lines = [f"{_names(unheard)}: no word from the agent"] if unheard else []
    for _, same in sorted(alike.items(), key=lambda item: (item[0][0], len(item[1])))[:LISTED]:
        s = same[0]
        facts = [
            f"step {s.step}" if s.answered else "no answer",
            s.phase,
            s.process and f"process state {s.process}",
            "waiting in communication" if s.waiting else "not in communication",
            s.pending_operation and f"{s.pending_operation} unfinished",
        ]
        lines.append(f"{_names([s.rank for s in same])}: {', '.join(filter(None, facts))}")
        lines += [f"    at {frame}" for frame in s.frames]
        lines += [
            f"    rank {s.rank} in group {p.group}: {p.enqueued} enqueued, {p.completed} completed"
            for p in s.groups[:LISTED]
        ]
    if len(alike) > LISTED:
        lines.append(f"and ranks in {len(alike) - LISTED} more places")
    return "\n".join(lines)
