import itertools
import os
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slurmft import DataLoader
from slurmft.data.order import sample_at
from slurmft.errors import InputError
from slurmft.system.memfd import memfd_create
from tests.data import megatron


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """1,001 tokens, each equal to its position."""
    return megatron.write(tmp_path_factory.mktemp("data") / "counting", range(1001))


def test_batches_follow_the_order_across_epochs_and_targets_are_the_next_tokens(counting):
    loader = DataLoader(counting, seq_len=10, global_batch=8, seed=3)
    inputs, targets = map(torch.cat, zip(*itertools.islice(loader, 25), strict=True))
    starts = torch.tensor([10 * sample_at(position, 100, 3) for position in range(200)])
    assert torch.equal(inputs, starts[:, None] + torch.arange(10))
    assert torch.equal(targets, inputs + 1) and inputs.dtype == torch.int64


@given(st.sampled_from([1, 2, 3, 4, 6, 12]), st.integers(0, 30), st.integers(0, 2**63))
def test_any_number_of_ranks_seeks_to_the_same_global_batch(counting, dp, step, seed):
    options = {"seq_len": 7, "global_batch": 12, "seed": seed}
    expected, _ = next(itertools.islice(DataLoader(counting, **options), step, None))
    ranks = [DataLoader(counting, dp_rank=rank, dp_size=dp, **options) for rank in range(dp)]
    for loader in ranks:
        loader.seek(step)
    assert torch.equal(torch.cat([next(loader)[0] for loader in ranks]), expected)


def test_training_never_sees_a_held_out_token(counting):
    def seen(split):
        loader = DataLoader(
            counting, seq_len=10, global_batch=5, validation_fraction=0.2, split=split
        )
        batches = itertools.islice(loader, 20)
        return set(torch.cat([torch.cat(batch) for batch in batches]).flatten().tolist())

    assert seen("train") == set(range(801))
    assert seen("validation") == set(range(801, 992))


def test_fifteen_trillion_tokens_take_no_memory_to_open_and_seek(tmp_path):
    tokens, seq_len, batch, step = 15 * 10**12, 8192, 2048, 890_000
    megatron.write_index(tmp_path / "huge", [2 * 10**9] * 7500, "uint8")
    start = seq_len * sample_at(step * batch + 127 * 16, (tokens - 1) // seq_len, 0)
    # A memfd can be this large and sparse whatever the file system allows.
    with os.fdopen(memfd_create("huge"), "wb") as file:
        file.truncate(tokens)
        os.pwrite(file.fileno(), b"here", start)
        (tmp_path / "huge.bin").symlink_to(f"/proc/self/fd/{file.fileno()}")
        tracemalloc.start()
        loader = DataLoader(
            tmp_path / "huge", seq_len=seq_len, global_batch=batch, dp_rank=127, dp_size=128
        )
        loader.seek(step)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        inputs, _ = next(loader)
    assert peak_bytes < 50_000  # the index alone is 150 kB
    assert inputs.shape == (16, seq_len) and bytes(inputs[0, :5].tolist()) == b"here\0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dp_rank": 0, "dp_size": 3}, "multiple of dp_size=3"),
        ({"dp_rank": 2, "dp_size": 2}, "dp_rank < dp_size"),
        ({"dp_size": 2}, "give both"),
        ({"seq_len": 0}, "seq_len=0"),
        ({"seed": -1}, "seed=-1"),
        ({"split": "test"}, "split='test'"),
        ({"validation_fraction": 1}, "validation_fraction=1"),
        ({"split": "validation"}, "validation split has 0 tokens"),
        ({"seq_len": 500}, "too little data.*1,001 tokens.*need 2,001"),
    ],
)
def test_bad_arguments_are_named(counting, options, message):
    with pytest.raises(InputError, match=message):
        DataLoader(counting, **{"seq_len": 10, "global_batch": 4, **options})
