"""`slurmft plan`: its reference figures, and its estimate of memory against the trainer's own."""

import json
import math
import random

import msgspec
import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from slurmft.cli import doctor
from slurmft.config import Config
from slurmft.plan import formulas, memory, sheet, text
from slurmft.train import sizing
from slurmft.train.mesh import connect
from slurmft.train.optimizer import ShardedAdamW
from slurmft.train.parallelize import allocate, build
from slurmft.train.passes import Passes
from tests.e2e.harness import cli
from tests.plan.whole_step import counted_bytes, estimates, forget_meshes

REFERENCE = ("llama3-405b", "assume.parameters=400e9")
SMALL = "demo model.dim=256 model.ffn_dim=1024 model.vocab_size=4096 train.micro_batch=1"


@pytest.fixture(autouse=True)
def no_stale_meshes():
    forget_meshes()
    yield
    forget_meshes()


def plan(*arguments):
    status, out, error = cli("plan", *arguments, "--json")
    assert status == 0, error
    return json.loads(out)


@pytest.mark.parametrize(
    ("stall", "restart", "percent"), [(60, 600, 15.9), (5, 600, 8.5), (5, 120, 4.1)]
)
def test_the_reference_figures(stall, restart, percent):
    found = plan(*REFERENCE, f"assume.stall_seconds={stall}", f"assume.restart_seconds={restart}")
    assert f"{found['flops']:.2e}" == "3.60e+25" and round(found["training_days"]) == 64
    assert found["rule_of_thumb"]["state_bytes"] == 6.4e12
    assert found["rule_of_thumb"]["state_per_chip_bytes"] // 10**6 == 390
    assert round(found["job_mtbf_hours"], 2) == 3.05
    assert int(found["young_daly_seconds"]) == {5: 331, 60: 1148}[stall]
    assert round(100 * found["waste_fraction"], 1) == percent
    assert round(100 * formulas.waste(stall, restart, 50_000 * 3600 / 16_384), 1) == percent
    assert found["chip_memory"] is None and found["assumed"]["stall_seconds"] == stall


def test_the_405b_preset_fits_and_is_sized_from_its_real_shards():
    found = plan("llama3-405b")
    assert found["parameters"] == 405_853_388_800
    assert found["snapshot_bytes"] == 12 * found["parameters"]
    assert found["snapshot_bytes"] / 16_384 < found["shard_bytes"] < 300e6
    assert found["host_memory_bytes"] == 8 * (5 + 2 + 2) * found["shard_bytes"]
    assert found["older_snapshots_bytes"] == 8 * 2 * found["shard_bytes"]
    assert 1.05 < found["flops"] / found["rule_of_thumb"]["flops"] < 1.1
    chip = found["chip_memory"]
    assert chip["fits"] and chip["peak_bytes"] == sum(chip["parts_bytes"].values()) < 80e9
    assert found["spares_needed"] <= Config.load("llama3-405b").cluster.spares


@pytest.mark.parametrize("preset", ["llama3-8b", "llama3-70b"])
def test_the_other_presets_fit_and_smaller_chips_are_told_so(preset):
    config = Config.load(preset)
    sizes = msgspec.convert(sizing.measure(config), memory.Sizing)
    assert "fits in 80 GB" in text.render(config, sheet.fill(config, sizes))
    config = Config.load(preset, "assume.chip_memory_gb=24")
    assert "DOES NOT FIT in 24 GB" in text.render(config, sheet.fill(config, sizes))


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.pp=1 parallel.keep_gathered=false train.global_batch=4 parallel.tp=2",
        "train.global_batch=6 data.seq_len=512",
        "parallel.stages_per_rank=2 train.global_batch=12 data.seq_len=512 "
        "train.activation_checkpointing=true",
    ],
)
def test_the_estimate_agrees_with_counting_a_whole_step(layout, monkeypatch):
    monkeypatch.setattr(sizing, "ROUNDS", 2)  # fewer microbatches than the interleaved case has
    config = Config.load(*f"{SMALL} train.dtype=bf16 {layout}".split())
    for pp_rank, estimate in estimates(config).items():
        assert estimate == pytest.approx(counted_bytes(config, pp_rank), rel=0.05)


def test_the_estimate_agrees_with_the_allocator_in_a_real_step():
    layout = "parallel.pp=1 parallel.dp=1 train.global_batch=2 data.seq_len=256"
    config = Config.load(*f"{SMALL} {layout}".split())
    estimate = estimates(config)[0]
    forget_meshes()
    mesh = connect(config)
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            model, stages = build(config, mesh)
            allocate(model, mesh.device)
            optimizer, tokens = ShardedAdamW(model), torch.zeros(2, 256, dtype=torch.int64)
            Passes(config, mesh, stages).train((tokens, tokens))
            optimizer.step()
    finally:
        dist.destroy_process_group()
    held = most = 0
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        held += event.nbytes()
        most = max(most, held)
    assert estimate == pytest.approx(most, rel=0.05)


def test_that_many_spares_cover_that_share_of_simulated_failures():
    chance, now, back, in_repair = random.Random(0), 0.0, [], []
    for _ in range(50_000):
        now += chance.expovariate(1 / 3.05)
        back = [time for time in back if time > now]
        in_repair.append(len(back))
        back.append(now + chance.uniform(0, 48))
    spares = formulas.spares_needed(24 / 3.05, 0.9)

    def covered(spares):
        return sum(count < spares for count in in_repair) / len(in_repair)

    assert covered(spares - 1) < 0.9 <= covered(spares)
    exact, approximate = (formulas.spares_needed(mean, 0.999) for mean in (500, 500.001))
    assert abs(exact - approximate) <= 1
    assert math.isclose(formulas.spares_needed(1e18, 0.999), 1e18, rel_tol=1e-6)


def test_tiers_follow_the_config():
    largest = (*REFERENCE, "data.seq_len=8192", "train.global_batch=2048")
    usual = plan(*largest)
    assert usual["snapshot_every_steps"] == 1 and usual["store_write_seconds"] == 48
    keys = ["peer_replicas=0", "snapshot_every_steps=100", "durable_every_steps=2"]
    keys.append("older_snapshots_gb=9")  # Two would take 9.6.
    arguments = (*largest, "parallel.dp_replicas=2", *(f"checkpoint.{key}" for key in keys))
    changed = plan(*arguments)
    assert changed["snapshot_bytes"] == 2 * usual["snapshot_bytes"]
    assert changed["host_memory_bytes"] == 8 * 3 * changed["shard_bytes"]
    assert changed["waste_fraction"] > 5 * usual["waste_fraction"]
    words = " ".join(cli("plan", *arguments)[1].split())
    assert "peer none" in words and "781 GB/s, which it LACKS" in words


@pytest.mark.parametrize(
    ("overrides", "status", "words"),
    [
        ("parallel.tp=3", 2, "for your own script, set assume.parameters"),
        ("parallel.tp=3 assume.parameters=7e9", 0, "not known for your own script"),
        ("assume.parameters=7e9 assume.stall_seconds=0", 0, "0.0 s by Young/Daly"),
        ("assume.parameters=7e9 assume.chip_mtbf_hours=0.01", 0, "would hardly advance"),
        ("assume.parameters=1e308", 2, "overflows"),
        ("assume.spare_confidence=99", 2, "assume.spare_confidence"),
    ],
)
def test_odd_inputs_get_an_answer_or_a_reason(overrides, status, words):
    found, out, error = cli("plan", "demo", *overrides.split())
    assert found == status and words in out + error


def test_a_plan_adds_up_the_phases_and_a_step_time_is_the_largest_steps():
    found = plan(*REFERENCE, "assume.step_seconds=6")
    assert found["tokens"] == 894_070 * 2048 * 8192
    assert found["training_days"] == pytest.approx(894_070 * 6 / 86400)
    assert found["store_bytes"] == (3 + 63) * 4.8e12


@pytest.mark.parametrize(
    ("override", "name", "verdict", "words"),
    [
        ("train.steps=100", "data", "ok", "epochs: a.txt 7.69, b.txt 2.56"),
        ("train.steps=1e6", "data", "warn", "a.txt would be read 76,923 times"),
        ("data.paths=[a.txt,c.txt]", "data", "FAIL", "c.txt"),
        ("assume.store_gb_per_second=1e-7", "upload", "warn", "every checkpoint would time out"),
        ("checkpoint.keep_every_steps=10", "store size", "ok", "10 checkpoints of"),
        ("phases=[{start_step=61,data.seq_len=8}]", "schedule", "warn", "before the phase from"),
        ("checkpoint.on_written=no such", "on_written", "warn", "no program no such"),
    ],
)
def test_plan_doctor_and_a_dry_run_say_the_same(
    override, name, verdict, words, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(memory, "measure", lambda config: None)  # It takes seconds.
    for file in ("a.txt", "b.txt"):
        (tmp_path / file).write_text("0123456789" * 1000)
    arguments = ("demo", "data.paths=[a.txt,b.txt]", "data.weights=[3,1]", override)
    (found,) = (check for check in plan(*arguments)["checks"] if check["name"] == name)
    assert found["verdict"] == verdict and words in found["text"]
    in_doctor = dict(doctor._checks(Config.load(*arguments), whole_run=True))[name]()
    assert in_doctor == (verdict, found["text"])
    status, script, told = cli("submit", "--dry-run", *arguments)
    assert (status, bool(script)) == ((2, False) if verdict == "FAIL" else (0, True))
    assert found["text"] in told and not (tmp_path / "runs").exists()
