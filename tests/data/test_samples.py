"""Blends and validation splits."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmft import Config, DataLoader
from slurmft.config.checks import check_same_run, identity
from slurmft.data.corpus import fingerprint
from slurmft.data.order import Blend, part_seed
from slurmft.data.skipped_samples import describe_batches
from slurmft.errors import InputError
from tests.data import megatron

SIZES = (1001, 201, 201)
GROUPINGS = (("0", "12"), ("01", "2"))


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """A token is 10,000 times its part, plus its position there."""
    folder = tmp_path_factory.mktemp("parts")
    return [
        megatron.write(folder / str(part), np.arange(size) + 10_000 * part)
        for part, size in enumerate(SIZES)
    ]


def rows(paths, batches, **options):
    loader = DataLoader(paths, **{"seq_len": 10, "global_batch": 10, **options})
    return torch.cat([torch.cat([x, y[:, -1:]], 1) for x, y in itertools.islice(loader, batches)])


def config(paths, *overrides):
    keys = "data.seq_len=10", "model.vocab_size=30000", "train.global_batch=8"
    return Config.load("demo", f"data.paths={json.dumps(paths)}", *keys, *overrides)


def test_the_released_blend_never_changes():
    assert "".join(str(Blend([0.5, 0.3, 0.2]).at(i)[0]) for i in range(12)) == "010201020101"
    assert Blend([67, 15, 4.5, 4.5, 2.5, 2]).at(10**13) == (0, 7015706806283)
    assert [part_seed(7, part) for part in range(3)] == [
        7,
        11400714819323198492,
        4354685564936845361,
    ]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=20), st.integers(0, 10**15))
def test_each_part_is_drawn_in_turn_and_keeps_to_its_share(weights, start):
    blend, last = Blend(weights), {}
    for position in range(start, start + 200):
        part, draw = blend.at(position)
        assert draw == last.get(part, draw - 1) + 1
        last[part] = draw
        error = draw * blend.total - position * blend.weights[part]
        assert abs(error) <= (len(weights) - 1).bit_length() * blend.total / 2


def test_a_blend_has_its_shares_and_each_part_its_own_epochs(parts):
    seen = rows(parts, 40, weights=[0.5, 0.3, 0.2], seed=5)
    assert torch.equal(seen, seen[:, :1] + torch.arange(11))  # no sample runs into another part
    assert torch.equal(seen, rows(parts, 40, weights=[5, 3, 2], seed=5))
    starts = seen[:, 0]
    for batch in starts.split(10):
        assert Counter((batch // 10_000).tolist()) == {0: 5, 1: 3, 2: 2}
    orders = []
    for part, size in enumerate(SIZES):
        for epoch in (starts[starts // 10_000 == part] % 10_000).split(size // 10):
            assert sorted(epoch.tolist()) == list(range(0, size - 10, 10))
            orders.append(tuple(epoch.tolist()))
    assert len(set(orders)) == len(orders) == 2 + 6 + 4

    for dp in (2, 5):
        options = {"seq_len": 10, "global_batch": 10, "weights": [5, 3, 2], "seed": 5}
        ranks = [DataLoader(parts, dp_rank=rank, dp_size=dp, **options) for rank in range(dp)]
        for loader in ranks:
            loader.seek(33)
        assert torch.equal(torch.cat([next(r)[0] for r in ranks]), seen[330:340, :10])


def test_a_fraction_is_held_out_of_every_part_and_blended_alike(parts):
    options = {"weights": [2, 1, 1], "validation_fraction": 0.2, "global_batch": 8}
    trained, held_out = rows(parts, 20, **options), rows(parts, 20, split="validation", **options)
    kept = {10_000 * p + at for p, size in enumerate((801, 161, 161)) for at in range(size)}
    assert set(trained.flatten().tolist()) == kept
    assert not kept & set(held_out.flatten().tolist())
    assert Counter((held_out[:, 0] // 10_000).tolist()) == {0: 80, 1: 40, 2: 40}


def test_validation_paths_are_read_whole_and_leave_training_alone(parts):
    options = {"weights": [3, 1], "validation_paths": parts[2]}
    assert torch.equal(rows(parts[:2], 5, **options), rows(parts[:2], 5, weights=[3, 1]))
    held_out = rows(parts[:2], 2, split="validation", **options)
    assert set(held_out.flatten().tolist()) == set(range(20_000, 20_201))


def test_described_batches_follow_a_blend(parts):
    blended = config(parts, "data.weights=[1,2,4]", "data.validation_fraction=0.1", "run.seed=3")
    seen = rows(parts, 9, weights=[1, 2, 4], validation_fraction=0.1, seed=3, global_batch=8)
    assert (
        list(describe_batches(blended, 2, 7))
        == [
            (row // 8, f"{parts[start // 10_000]}.bin", start % 10_000, 11)
            for row, start in enumerate(seen[:, 0].tolist())
        ][16:]
    )


def test_a_run_cannot_resume_with_another_blend(parts):
    def of(paths, *overrides):
        loaded = config(paths, *overrides)
        return identity(loaded, fingerprint(loaded))

    plain, blended = of(parts), of(parts, "data.weights=[5,3,2]")
    assert blended["data.paths"] == (
        "1403 tokens, hash adc1004e8e4d4c0e, data.weights 5:3:2, blend f20b85237b4d263f"
    )
    assert of(parts, "data.weights=[0.5,0.3,0.2]") == blended
    assert of(parts[:1], "data.weights=[3]", f"data.validation_paths={parts[1]}") == of(parts[:1])
    glob = parts[0][:-1] + "[{}].bin"
    regrouped = [of([glob.format(g) for g in by], "data.weights=[1,1]") for by in GROUPINGS]
    for saved, current, change in [
        (plain, blended, "data.weights was empty and is now 5:3:2"),
        (blended, of(parts, "data.weights=[5,3,3]"), "data.weights was 5:3:2 and is now 5:3:3"),
        (*regrouped, "data.weights gives other shares"),
        (plain, of(parts[::-1]), "data.paths has as many tokens as before, but other ones"),
        (plain, of(parts[:1]), "data.paths had 1,403 tokens and now has"),
    ]:
        with pytest.raises(InputError, match=f"cannot resume the run in here: {change}") as error:
            check_same_run(saved, current, "here")
        assert "hash" not in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.weights=[1]", "1 entries and data.paths has 2"),
        ("data.weights=[1,0]", "weight of .*1 is 0"),
        ("data.weights=[1,nan]", "nan"),
        ("data.weights=[1,1] data.seq_len=100", "train split of .*1 has 201 tokens"),
        ("data.validation_paths={1}.idx", "1.bin is in both"),
        ("data.validation_paths={2} data.validation_fraction=0.1", "not both"),
        ("data.validation_paths={2}x", "no data at"),
        (
            "data.validation_paths={2} model.vocab_size=20000 "
            "train.validate_every_steps=1 train.validation_batches=1",
            "2.bin has token 20000",
        ),
    ],
)
def test_a_bad_blend_or_split_is_refused_before_launch(parts, overrides, message):
    with pytest.raises(InputError, match=message):
        fingerprint(config(parts[:2], *overrides.format(*parts).split()))
