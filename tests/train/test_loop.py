import json
import math
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

from tests.support import public_data, require

# Five layers split unevenly, and so do these widths between data-parallel ranks.
ODD = (
    "model.layers=5",
    "model.dim=24",
    "model.ffn_dim=38",
    "model.vocab_size=258",
    "data.seq_len=16",
    "data.validation_fraction=0.1",
    "train.steps=8",
    "train.global_batch=8",
    "train.micro_batch=1",
    "train.validate_every_steps=4",
    "train.validation_batches=2",
)
BF16 = "train.dtype=bf16"
RECOMPUTE = "train.activation_checkpointing=true"


@pytest.fixture(scope="module")
def reference(zygote):
    return zygote.train(*ODD, "train.micro_batch=8", weights=True)


def assert_matches(job, reference, within=1e-5):
    for name in ("loss", "grad_norm", "validation_loss"):
        pairs = zip(job.series(name), reference.series(name), strict=True)
        gap = max((abs(ours - theirs) for ours, theirs in pairs), default=0)
        print(f"largest gap in {name}: {gap:.1e}")
        assert job.series(name) == pytest.approx(reference.series(name), abs=within), name


def assert_same_start(job, reference):
    torch.testing.assert_close(job.tensors("initial"), reference.tensors("initial"), rtol=0, atol=0)


def test_three_kinds_of_parallelism_match_one_process(zygote, reference):
    job = zygote.train(*ODD, "parallel.timeout_seconds=111", tp=2, pp=2, dp=2, weights=True)
    assert_matches(job, reference)
    assert_same_start(job, reference)
    assert len(job.reports) == 8 and len(job.series("validation_loss")) == 2
    assert job.series("tokens") == [8 * 16] * 8
    assert all(rank["timeouts"] == [111] * 4 for rank in job.ranks)
    heads = ["lm_head.weight" in rank["names"] for rank in job.ranks]
    assert heads == [False, False, True, True] * 2  # tp fastest, then pp, then dp
    late = {name for rank in job.ranks for name in rank["imported"] if name.startswith("torch")}
    assert not late, "add these to slurmft.torch_private.optional.preload"


def test_importing_the_loop_is_safe_to_fork(zygote):
    assert zygote.after_import == {"threads": 1, "cuda": False}


def test_pipeline_gathers_and_reduces_once_a_step(zygote, reference):
    job = zygote.train(*ODD, "train.validate_every_steps=0", "train.steps=2", pp=2, dp=2)
    assert job.series("loss") == pytest.approx(reference.series("loss")[:2], abs=1e-5)
    blocks = 4  # the embedding and three layers
    calls = Counter(job.ranks[0]["collectives"])
    assert calls == {"gather torch.float32": blocks, "reduce torch.float32": blocks}


def test_interleaved_uneven_stages_with_recomputation_match(zygote):
    deep = (*ODD, "model.layers=7", "train.steps=5")  # 8 stages: the last has only the head
    reference = zygote.train(*deep, weights=True)
    job = zygote.train(*deep, RECOMPUTE, "parallel.stages_per_rank=4", pp=2, dp=2, weights=True)
    assert_matches(job, reference)
    assert_same_start(job, reference)
    assert sorted(job.ranks[0]["names"] + job.ranks[1]["names"]) == sorted(
        reference.ranks[0]["names"]
    )
    calls = Counter(job.ranks[0]["collectives"])
    assert calls == {"gather torch.float32": 5, "reduce torch.float32": 5}


def test_a_pipeline_with_middle_ranks_and_bare_ends_matches(zygote):
    short = (*ODD, "model.layers=4", "train.steps=4", "train.global_batch=3")
    job = zygote.train(*short, "parallel.stages_per_rank=2", tp=2, pp=3)
    assert_matches(job, zygote.train(*short))


@pytest.mark.parametrize("keep_gathered", ["true", "false"])
def test_replicas_of_shards_match(zygote, reference, keep_gathered):
    hybrid = ("parallel.dp_replicas=2", f"parallel.keep_gathered={keep_gathered}")
    job = zygote.train(*ODD, *hybrid, "train.steps=4", dp=4, weights=True)
    assert_matches(job, zygote.train(*ODD, "train.micro_batch=8", "train.steps=4"))
    assert_same_start(job, reference)
    reductions = job.ranks[0]["collectives"].count("reduce torch.float32")
    assert reductions == 7 * (1 if keep_gathered == "true" else 2)


def test_ranks_with_empty_shards_match(zygote):
    narrow = (*ODD, "model.dim=8", "model.kv_heads=1", "train.steps=4", "train.global_batch=3")
    assert_matches(zygote.train(*narrow, dp=3), zygote.train(*narrow))


def test_bf16_stays_close_and_reduces_in_fp32(zygote, reference):
    job = zygote.train(*ODD, BF16, "train.steps=3", tp=2, dp=2)
    assert job.series("loss") == pytest.approx(reference.series("loss")[:3], abs=0.01)
    assert job.series("grad_norm") == pytest.approx(reference.series("grad_norm")[:3], rel=0.02)
    assert job.series("loss") != reference.series("loss")[:3]
    calls = Counter(job.ranks[0]["collectives"])
    assert calls == {"gather torch.bfloat16": 7, "reduce torch.float32": 7}


def test_bf16_gradients_accumulate_in_fp32_in_every_layout(zygote):
    """Each layout adds up the same four bf16 gradients. A sum in bf16 would be 0.4% off."""
    step = (*ODD, BF16, "train.steps=1", "train.global_batch=4", "train.clip_norm=0")
    unaccumulated = zygote.train(*step, dp=4, gradients=True).tensors("gradients")
    for job in (
        zygote.train(*step, gradients=True),
        zygote.train(*step, "parallel.keep_gathered=false", gradients=True),
        zygote.train(*step, pp=2, gradients=True),
        zygote.train(*step, "parallel.stages_per_rank=2", pp=2, gradients=True),
    ):
        torch.testing.assert_close(job.tensors("gradients"), unaccumulated, rtol=1e-5, atol=1e-8)


# Compiling takes half a minute alone, and ten times that beside the end-to-end tests on two cores.
@pytest.mark.timeout(1000)
def test_compiled_layers_match(zygote):
    brief = ("train.steps=3", "train.validate_every_steps=0", "train.global_batch=2")
    reference = zygote.train(*ODD, *brief)
    job = zygote.train(*ODD, *brief, "train.compile=true", RECOMPUTE, tp=2, limit_seconds=900)
    assert_matches(job, reference)
    assert job.ranks[0]["names"] == reference.ranks[0]["names"]


@pytest.mark.parametrize("stages", [1, 2])
def test_dropout_repeats_exactly_after_a_restore_and_whatever_validation_did(zygote, stages):
    noisy = (*ODD, "model.dropout=0.1", "train.steps=4", f"parallel.stages_per_rank={stages}")
    noisy += ("model.layers=3", "train.global_batch=4")
    unbroken = zygote.train(*noisy, "train.validate_every_steps=2", pp=2, dp=2, save=2)
    resumed = zygote.train(
        *noisy, "train.validate_every_steps=2", pp=2, dp=2, restore=str(unbroken.folder)
    )
    assert resumed.reports == unbroken.reports[2:]
    rerun = zygote.train(*noisy, RECOMPUTE, "train.validate_every_steps=0", pp=2, dp=2)
    for name in ("loss", "grad_norm"):
        assert rerun.series(name) == unbroken.series(name)


def test_dropout_is_on_in_training_and_off_in_validation(zygote):
    frozen = (*ODD, "train.lr=1e-30", "train.steps=2", "train.validate_every_steps=1")
    plain, noisy = zygote.train(*frozen), zygote.train(*frozen, "model.dropout=0.5")
    assert all(a != b for a, b in zip(plain.series("loss"), noisy.series("loss"), strict=True))
    assert noisy.series("validation_loss") == plain.series("validation_loss")


def test_the_batch_follows_the_workers_index(zygote):
    frozen = (*ODD, "train.lr=1e-30", "train.steps=4")
    assert (
        zygote.train(*frozen, skip=3).series("loss")[0] == zygote.train(*frozen).series("loss")[3]
    )


@pytest.mark.parametrize("text", ["stdlib", "shakespeare"])
def test_the_demo_learns(zygote, text):
    paths = [] if text == "stdlib" else [f"data.paths={public_data('text/tinyshakespeare.txt')}"]
    losses = zygote.train("train.micro_batch=16", *paths).series("loss")
    assert losses[0] == pytest.approx(math.log(256), abs=0.1)
    assert len(losses) == 60 and max(losses[-5:]) < 3.2


# `python -m slurmft.train`, printing what it reports.
WATCHED_MODULE = """
import json, runpy, slurmft
report = slurmft.Worker.report
def show(worker, **scalars):
    report(worker, **scalars)
    if "loss" in scalars:
        print(json.dumps([worker.step, float(scalars["loss"])]))
slurmft.Worker.report = show
runpy.run_module("slurmft.train", run_name="__main__")
"""


def test_the_module_trains_by_itself_with_the_real_worker(tmp_path):
    config = tmp_path / "one.toml"
    settings = (
        'steps = 6\nlr = 0.003\nwarmup_steps = 0\n[data]\npaths = ["builtin://python-stdlib"]'
    )
    config.write_text(f"[train]\n{settings}")
    env = {**os.environ, "SLURMFT_CONFIG": str(config)}
    output = subprocess.check_output([sys.executable, "-c", WATCHED_MODULE], cwd=tmp_path, env=env)
    steps, losses = zip(*map(json.loads, output.splitlines()), strict=True)
    assert steps == tuple(range(6))
    assert losses[0] == pytest.approx(math.log(256), abs=0.1) and losses[-1] < losses[0] - 0.5


@pytest.mark.gpu
def test_one_gpu_matches_the_cpu_and_repeats_exactly(zygote):
    require(torch.cuda.is_available(), "an NVIDIA GPU")
    on_gpu = zygote.train("train.steps=8", "train.device=cuda")
    assert on_gpu.ranks[0]["device"] == "cuda"
    assert_matches(on_gpu, zygote.train("train.steps=8"), within=1e-3)

    exact = ("train.device=cuda", BF16, RECOMPUTE, "model.dropout=0.1", "train.deterministic=true")
    unbroken = zygote.train(*exact, save=30)
    assert max(unbroken.series("loss")[-5:]) < 3.3
    assert zygote.train(*exact, restore=str(unbroken.folder)).reports == unbroken.reports[30:]
