"""What real gloo jobs cannot show: NCCL's numbers, whole hosts and scale. See also tests/worker."""

import msgspec
import pytest

from slurmft.health.hangs import Progress, RankState, blame


def waits(rank, step=5, **fields):
    return RankState(rank, True, "S", step, "step", True, frames=("item (train.py:9)",), **fields)


def stuck(rank, step=5, phase="step", frame="read (data.py:3)", answered=True, process="S"):
    return RankState(rank, answered, process, step, phase, frames=(frame,))


def world(size, *special):
    by_rank = {state.rank: state for state in special}
    return [by_rank.get(rank) or waits(rank) for rank in range(size)]


def in_collective(rank, pending, step=5, operation="all_reduce", **groups):
    progress = tuple(Progress(name, *numbers) for name, numbers in groups.items())
    return waits(rank, step, groups=progress, pending_group=pending, pending_operation=operation)


def test_the_strongest_evidence_wins_and_the_rest_are_suspects():
    stopped = msgspec.structs.replace(waits(3), process="T")
    verdict = blame(world(16, stopped, stuck(5)))
    assert (verdict.ranks, verdict.suspects) == ((3,), (5,))
    assert verdict.summary == "rank 3 is stopped (SIGSTOP)"

    verdict = blame(world(16, stuck(2, answered=False, process="D"), stuck(5)))
    assert (verdict.ranks, verdict.suspects) == ((2,), (5,))
    assert verdict.summary == "rank 2 is stuck in the kernel in read (data.py:3)"

    verdict = blame(world(8), unheard_ranks=range(8, 16), ranks_per_host=8)
    assert verdict.ranks == tuple(range(8, 16)) and "cannot be reached" in verdict.summary

    assert blame(world(4, RankState(1, False, "X"))).summary.startswith("rank 1 has exited")
    assert blame(world(4, RankState(1, False, "R", waiting=True))).ranks == (1,)


@pytest.mark.parametrize(
    ("states", "unheard"),
    [
        ([], ()),
        (world(8), ()),
        ([stuck(0)], ()),
        ([stuck(rank) for rank in range(8)], ()),
        ([stuck(rank, answered=False, process="T") for rank in range(8)], ()),
        ([stuck(rank, answered=False, process="R") for rank in range(8)], ()),
        (world(64, *(stuck(rank, step=4 if rank == 0 else 5) for rank in range(0, 64, 8))), ()),
        (world(8, stuck(0), *(stuck(r, 0, answered=False, process="D") for r in (2, 4, 6))), ()),
        (world(48), range(48, 64)),
    ],
    ids=["none", "waiting", "alone", "alike", "suspended", "gil", "storage", "mounts", "switch"],
)
def test_a_common_cause_blames_nobody(states, unheard):
    verdict = blame(states, unheard)
    assert verdict.ranks == () and verdict.summary


def test_ranks_that_wait_outside_communication_are_victims_of_the_one_behind():
    others = [stuck(rank, 6, "snapshot", "take (slots.py:7)") for rank in range(3)]
    assert blame([*others, stuck(3, 5)]).ranks == (3,)
    assert blame([*others, stuck(3, 6)]).ranks == (3,)
    launching = [stuck(rank, 0, "", "run (triton.py:1)", False, "R") for rank in range(7)]
    assert blame([*launching, stuck(7)]).ranks == (7,)


def test_a_skipped_collective_is_found_from_the_numbers():
    def job(odd):
        return [odd, *(in_collective(r, "a", a=(8, 7), b=(4, 3)) for r in (1, 2, 3))]

    for odd, summary in [
        (in_collective(0, "b", a=(7, 7), b=(4, 3)), "rank 0 skipped a collective of group a"),
        (in_collective(0, "", 6, "recv", a=(7, 7)), "rank 0 skipped all_reduce in group a"),
        (
            in_collective(0, "a", 5, "broadcast", a=(8, 7)),
            "rank 0 skipped all_reduce in group a and began broadcast",
        ),
    ]:
        verdict = blame(job(odd))
        assert (verdict.ranks, verdict.summary) == ((0,), summary)

    rest = [in_collective(rank, "", 6, "recv", a=(7, 7)) for rank in (1, 2, 3)]
    verdict = blame([in_collective(0, "a", a=(8, 7)), *rest])
    assert (verdict.ranks, verdict.summary) == ((0,), "only rank 0 began all_reduce in group a")

    pair = [in_collective(0, "a", a=(8, 7)), in_collective(1, "a", 6, "all_gather", a=(8, 7))]
    assert blame(pair).ranks == (1,)
    pair[1] = msgspec.structs.replace(pair[1], step=5)
    assert (blame(pair).ranks, blame(pair).suspects) == ((), (0, 1))


def test_a_dead_link_or_gpu_leaves_only_suspects():
    """All 16,384 have enqueued the same. The GPUs of one tensor-parallel group are behind."""
    states = []
    for rank in range(16_384):
        tp, dp, behind = f"tp{rank // 8}", f"dp{rank % 8}", rank // 8 == 100
        numbers = {tp: (90, 80 if behind else 90), dp: (30, 29)}
        states.append(in_collective(rank, tp if behind else dp, **numbers))
    wire = msgspec.msgpack.encode(states)
    verdict = blame(msgspec.msgpack.decode(wire, type=list[RankState]), ranks_per_host=8)
    assert (verdict.ranks, verdict.suspects) == ((), tuple(range(800, 808)))
    assert len(verdict.evidence) < 2000

    # Two ranks are missing from their collectives only because each waits for the other's send.
    ends = [in_collective(rank, "", 5, "recv", **{f"dp{rank}": (7, 7)}) for rank in (0, 1)]
    rest = [in_collective(r, f"dp{r % 2}", **{f"dp{r % 2}": (8, 7)}) for r in range(2, 8)]
    verdict = blame(ends + rest)
    assert (verdict.ranks, verdict.suspects) == ((), (0, 1))


def test_a_rank_that_died_after_the_step_was_overdue_is_not_the_culprit():
    states = [RankState(rank, True, "S", waiting=True) for rank in range(6)]
    states += [RankState(6, False, "S", waiting=True), RankState(7, False, "X")]
    assert (blame(states).ranks, blame(states, died_since={7}).ranks) == ((7,), (6,))
