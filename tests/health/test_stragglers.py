import numpy as np
import pytest

from slurmft.health.stragglers import Stragglers


def run(detector, work, factors, steps, jitter=0.02, seed=0):
    """Yields (step, straggler). Stages are unequal, and one time in a hundred has a pause in it."""
    random = np.random.default_rng(seed)
    for step in range(1, steps + 1):
        seconds = (1 + 0.1 * np.array(work)) * factors * random.lognormal(0, jitter, len(work))
        seconds *= np.where(random.random(len(work)) < 0.01, 5, 1)
        for rank, took in enumerate(seconds):
            detector.add(rank, work[rank], took)
        yield from ((step, straggler) for straggler in detector.end_step())


def slowed(world_size, ranks, factor):
    return np.array([factor if rank in ranks else 1.0 for rank in range(world_size)])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("work", "per_host", "slow"),
    [
        ([rank // 8 % 4 for rank in range(256)], 8, (77,)),
        ([0] * 16, 8, tuple(range(8, 16))),
        ([0, 1, 0, 1], 1, (3,)),
        ([0] * 4, 4, (1,)),
    ],
    ids=["one rank of many", "one host of two", "one peer", "one host"],
)
def test_five_percent_is_found_within_100_steps(work, per_host, slow, seed):
    detector = Stragglers(len(work), per_host)
    assert not list(run(detector, work, 1.0, 150, seed=seed))
    [(_, found)] = run(detector, work, slowed(len(work), slow, 1.05), 100, seed=seed + 10)
    assert found.ranks and set(found.ranks) <= set(slow)
    assert 0.04 < found.slowdown < 0.06
    assert found.evidence.startswith(f"rank {found.ranks[0]} computed for ")


def test_nobody_is_named_for_what_all_share_or_what_is_slight_or_brief():
    work = [rank // 8 % 4 for rank in range(128)]
    detector = Stragglers(128, 8)
    periods = [
        (slowed(128, [5], 1.02), 600),
        (2.0, 100),
        (slowed(128, [rank for rank in range(128) if work[rank] == 1], 1.5), 100),
        (slowed(128, range(8), 3.0), 15),
        (slowed(128, [9], 0.5), 100),
    ]
    for seed, (factors, steps) in enumerate(periods):
        assert not list(run(detector, work, factors, steps, seed=seed))


def test_a_crowded_cpu_hides_no_gross_straggler_and_makes_none():
    work, jitter = [0, 1, 0, 1], 0.11  # as the demo's ranks have beside other processes
    detector = Stragglers(4, 1)
    assert not list(run(detector, work, 1.0, 3000, jitter))
    step, found = next(run(detector, work, slowed(4, [2], 1.5), 30, jitter))
    assert found.ranks == (2,) and step >= 15


def test_a_swap_starts_afresh_and_a_kept_host_is_named_again():
    work, factors = [0] * 4, slowed(4, [1], 2.0)
    detector = Stragglers(4, 1)
    assert not list(run(detector, work, factors, 20, jitter=0))
    detector.forget([1])
    assert [step for step, _ in run(detector, work, factors, 50, jitter=0, seed=3)] == [21, 42]


def test_ranks_without_peers_or_usable_times_are_left_out():
    detector, found = Stragglers(7, 1), []
    for _ in range(30):
        assert detector.end_step() == []
        times = [(0, 1.0), (0, 2.0), (1, 9.0), (0, 0.0), (0, np.nan), (0, np.inf)]
        for rank, (work, seconds) in enumerate(times):
            detector.add(rank, work, seconds)
        found += detector.end_step()
    assert [straggler.ranks for straggler in found] == [(1,)]
    with pytest.raises(ValueError, match="window_steps"):
        Stragglers(4, 1, window_steps=4)
