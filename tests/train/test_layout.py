import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.testing._internal.distributed.fake_pg import FakeStore

from slurmft import Config
from slurmft.errors import InputError
from slurmft.plan import formulas
from slurmft.train import layout
from slurmft.train.mesh import Mesh, connect
from slurmft.train.model import Llama
from slurmft.train.parallelize import build
from tests.support import REPO


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("pp", [1, 2])
@pytest.mark.parametrize("dp", [1, 2, 4])
def test_the_demo_fits_its_layouts(tp, pp, dp):
    config = Config.load("demo", f"parallel.tp={tp}", f"parallel.pp={pp}", f"parallel.dp={dp}")
    assert layout.check(config) is None


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ("model.dim=60", "model.dim = 56 or 64"),
        ("model.kv_heads=3", "model.kv_heads = 2 or 4"),
        ("parallel.tp=4", "model.kv_heads = 4, or parallel.tp = 2"),
        ("parallel.tp=2 model.ffn_dim=191", "model.ffn_dim = 190 or 192"),
        ("parallel.tp=2 model.vocab_size=50257", "model.vocab_size = 50256 or 50258"),
        ("parallel.tp=2 data.seq_len=63", "data.seq_len = 62 or 64"),
        ("parallel.pp=3", "parallel.pp = 2 or less"),
        ("parallel.stages_per_rank=3", "parallel.stages_per_rank = 2 or less"),
        ("parallel.pp=1 parallel.stages_per_rank=2", "parallel.stages_per_rank = 1"),
        ("parallel.dp=3", "train.global_batch = 12 or 18"),
        ("train.micro_batch=8", "train.global_batch = 32, or train.micro_batch = 4"),
        ("parallel.stages_per_rank=2 train.global_batch=12", "train.global_batch = 8 or 16"),
        ("parallel.dp=4 parallel.dp_replicas=3", "parallel.dp_replicas = 2 or 4"),
    ],
)
def test_an_impossible_layout_gets_advice_that_works(overrides, advice):
    with pytest.raises(InputError, match="try " + re.escape(advice)):
        layout.check(Config.load("demo", *overrides.split()))
    for key, first, second in re.findall(r"([\w.]+) = (\d+)(?: or (\d+))?", advice):
        for value in filter(None, (first, second)):
            layout.check(Config.load("demo", *overrides.split(), f"{key}={value}"))


def test_every_problem_is_listed_at_once():
    with pytest.raises(InputError, match=r"(?s)model\.heads.*keep_gathered.*global_batch"):
        layout.check(
            Config.load("demo", "parallel.tp=3", "parallel.dp=5", "parallel.keep_gathered=false")
        )


def test_the_ends_of_the_pipeline_get_fewer_layers():
    assert [len(stage) for stage in layout.stage_layers(126, 16)] == [7, *[8] * 14, 7]
    assert [len(stage) for stage in layout.stage_layers(126, 128)] == [0, *[1] * 126, 0]


@given(st.integers(1, 200), st.data())
def test_stages_hold_each_layer_once_in_order(layers, data):
    stages = layout.stage_layers(layers, data.draw(st.integers(1, layers + 2)))
    assert [layer for stage in stages for layer in stage] == list(range(layers))
    assert max(map(len, stages)) - min(map(len, stages)) <= 1
    assert all(stages[1:-1])


def test_checks_before_launch_do_not_import_torch():
    code = "import sys, slurmft.train.layout, slurmft.data.corpus; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=REPO, check=True)


@pytest.mark.parametrize(
    ("preset", "parameters", "ranks"),
    [("8b", 8_030_261_248, 8), ("70b", 70_553_706_496, 1024), ("405b", 405_853_388_800, 16_384)],
)
def test_presets_have_llama_3s_sizes(preset, parameters, ranks):
    config = Config.load(f"llama3-{preset}")
    layout.check(config)
    with torch.device("meta"):
        model = Llama(config.model, range(config.model.layers), first=True, last=True)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert config.parallel.world_size == ranks and not config.data.paths


@pytest.mark.parametrize(("rank", "layers"), [(0, 7), (8 * 5 + 3, 8), (16_383, 7)])
def test_one_rank_of_405b_builds_without_memory(rank, layers):
    config = Config.load("llama3-405b")
    assert formulas.tokens(config) // 10**9 == 15_000
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=16_384)
    try:
        mesh = Mesh(config.parallel, torch.device("cpu"))
        model, stages = build(config, mesh)
        assert dist.get_process_group_ranks(mesh.groups["tp"])[0] == rank // 8 * 8
    finally:
        dist.destroy_process_group()
    assert len(stages) == 8 and len(model.model.layers) == layers
    assert all(parameter.is_meta for parameter in model.parameters())
    state_bytes = 12 * sum(parameter.to_local().numel() for parameter in model.parameters())
    assert 260e6 < state_bytes < 300e6


def test_too_few_gpus_or_ranks_are_explained(monkeypatch):
    with pytest.raises(InputError, match="4 ranks, but 1 were started"):
        connect(Config.load("demo"))
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(InputError, match="4 ranks but shows 2 GPUs"):
        connect(Config.load("demo", "train.device=auto"))
