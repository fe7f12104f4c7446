"""What a fork and a warm start take from a run, and what they refuse. No process is started."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from slurmft import Config
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.config.loading import values_of
from slurmft.control.hosts.placement import Allocation
from slurmft.errors import InputError
from slurmft.history.changes import STEPWISE_KEYS, train_at
from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from slurmft.launcher import operate
from slurmft.launcher.operate import next_options
from slurmft.launcher.prepare import prepare
from slurmft.launcher.resume import carry_over
from slurmft.train.schedule import learning_rate
from tests.checkpoint.support import listed
from tests.convert.test_export import save
from tests.e2e.harness import cli
from tests.e2e.test_stored_run import STORED

PHASES = "phases=[{start_step=9, data.weights=[1, 1], train.global_batch=8}]"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def launch(*arguments, script=()):
    config, _ = carry_over(Config.load(*arguments), script)
    (plan := prepare(config, script)).write(config, Allocation(domains={}), "")
    return plan


@pytest.fixture
def parent():
    """A run of the built-in trainer with a checkpoint of step 1, from two ranks."""
    for name in "abc":
        Path(f"{name}.txt").write_text(name * 5000)
    keys = ("data.paths=[a.txt,b.txt]", "data.weights=[3,1]", "train.warmup_steps=0", PHASES)
    plan = launch("demo", "run.dir=parent", "export.prometheus_port=9", *keys)
    save("parent/checkpoints", *[{"w": torch.ones(99_999)}] * 2, identity=plan.identity)
    return plan.run


def fork(*overrides, step=1):
    return cli("fork", "parent", "--step", step, "--to", "fork", *overrides)


def test_a_forks_keys_hold_from_its_next_step_and_other_data_is_a_phase(parent):
    status, out, error = fork(
        "data.paths=c.txt", "train.decay=wsd", "train.steps=11", "parallel.dp=1"
    )
    assert status == 0, error
    assert "0.003 at step 1, 0.00273 at step 2, 0.0003 at step 11" in out
    digest = cli("ckpt", "digest", "parent")[1]
    shutil.rmtree("parent")
    assert cli("ckpt", "digest", "fork")[1] == digest

    config, run = launch("fork").config, RunDir("fork")
    assert [(p.start_step, p.paths, p.weights, p.global_batch) for p in config.phases] == [
        (2, (str(Path("c.txt").absolute()),), None, None),
        (9, None, None, 8),
    ]
    assert train_at(config.train, run.changes(), 1).decay == "cosine"
    assert learning_rate(train_at(config.train, run.changes(), 6), 6) == pytest.approx(
        0.00165, 1e-3
    )
    shown = json.loads(cli("status", "fork", "--json")[1])
    assert (shown["step"], shown["parent"]["step"], config.export.prometheus_port) == (1, 1, 0)


def test_a_fork_of_an_abandoned_branch_takes_none_of_the_later_changes(caplog):
    Path("a.txt").write_text("a" * 5000)
    keys = ("data.paths=a.txt", "train.warmup_steps=0", "train.decay=constant")
    plan = launch("demo", "run.dir=parent", *keys)
    settings = plan.run.info().settings.for_checkpoints()
    uri = save("parent/checkpoints", {"w": 1}, identity=plan.identity | {"settings": settings})
    Repository(uri).reconcile({SnapshotId(1, 1): "tip"}, [SnapshotId(1, 1)], None)
    launch("parent", "run.dir=parent", "train.lr=1e-5", "train.steps=7")
    status, out, error = fork()
    assert status == 0, error
    assert "0.003 at step 1, 0.003 at step 2, 0.003 at step 60" in out
    assert "has abandoned step 1" in error + caplog.text


def test_an_ordinary_run_anneals_from_the_rate_that_it_had_reached_on_one_of_its_paths():
    for name in "ab":
        Path(f"{name}.txt").write_text(name * 5000)
    keys = ("data.paths=[a.txt,b.txt]", "train.warmup_steps=0", "train.decay_steps=2")
    plan = launch("demo", "run.dir=parent", *keys)
    save("parent/checkpoints", {"w": torch.ones(9)}, identity=plan.identity)
    status, out, error = fork(
        "train.decay=wsd", "train.steps=3", "data.paths=b.txt", "data.seq_len=128"
    )
    assert status == 0, error
    assert "0.00165 at step 1, 0.000908 at step 2, 0.000165 at step 3" in out
    assert launch("fork").config.data.shuffle == "together"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("model.dim=32", "model.dim was 64 and is now 32"),
        ("run.seed=1", "run.seed was 0"),
        ("run.dir=other", "given with --to"),
        ("train.global_batch=7", "in the phase from step 2, train.global_batch = 7"),
        ("data.paths=absent", "absent"),
        ("checkpoint.uri=parent/checkpoints", "is in use"),
    ],
)
def test_a_bad_fork_is_refused_and_leaves_nothing(parent, override, words):
    status, _, error = fork(override)
    assert (status, Path("fork").exists()) == (2, False) and words in error
    assert listed("parent") == [(1,)]


def test_a_fork_needs_an_empty_folder_and_a_sound_checkpoint(parent):
    assert "has no checkpoint of step 2" in fork(step=2)[2]
    assert "is in use" in cli("fork", "parent", "--step", 1, "--to", "parent")[2]
    with next(Path("parent").rglob("rank-00001.shard")).open("r+b") as shard:
        shard.write(b"damage")
    status, _, error = fork("checkpoint.uri=store")
    assert (status, Path("fork").exists()) == (1, False) and "fails its checksum" in error
    assert not list(Path("store").rglob("*.shard"))


def test_restart_takes_another_layout_or_type_but_no_other_warm_start(parent, monkeypatch):
    launched = []
    monkeypatch.setattr(operate, "_launch_again", lambda *given: launched.append(given[2].values))
    assert fork("train.dtype=bf16", "parallel.dp=1")[0] == 0
    operate.restart("fork", None, (), ["train.dtype=fp32", "parallel.dp=2", "train.compile=true"])
    assert launched == [{"train.dtype": "fp32", "parallel.dp": 2, "train.compile": True}]
    for back in ((), ("--from-step", 0)):
        status, _, error = cli("restart", "fork", *back, "checkpoint.warm_start=parent")
        assert status == 2 and "start a new run" in error


def test_a_launch_with_another_warm_start_does_not_resume_the_first_ones_weights(parent):
    shutil.copytree("parent/checkpoints", "other")

    def tune(*keys):
        return launch("demo", "run.dir=tuned", *keys).config.checkpoint.warm_start

    tune("checkpoint.warm_start=other")  # A false start may be mended.
    origin = tune("checkpoint.warm_start=parent")
    save("tuned/checkpoints", {"w": torch.ones(9)})
    with pytest.raises(InputError, match=r"warm_start cannot change.*another run\.dir"):
        tune("checkpoint.warm_start=other")
    assert tune("checkpoint.warm_start=parent") == tune() == origin


def test_each_key_of_the_training_keeps_its_step_or_is_refused_or_changes_only_rounding(parent):
    sections = ("model.", "parallel.", "train.", "data.")
    keys = {key for key in values_of(Config.load("demo")) if key.startswith(sections)}
    keys -= {*STEPWISE_KEYS, *parent.info().identity}
    assert keys == {
        *("data.weights", "data.dtype", "data.shuffle"),  # The identity has their effect.
        *("parallel.tp", "parallel.pp", "parallel.dp", "parallel.dp_replicas"),
        *("parallel.stages_per_rank", "parallel.keep_gathered"),
        *("train.dtype", "train.device", "train.compile", "train.deterministic"),
        *("parallel.timeout_seconds", "train.steps", "train.activation_checkpointing"),
        *("data.validation_paths", "train.validate_every_steps", "train.validation_batches"),
    }


def test_a_job_inherits_no_option_that_a_changed_key_decides():
    last = ["--time=9", "--nodes=2100", "--qos=high"]
    assert next_options(["--mem=1G"], last, ["train.lr"]) == ("--mem=1G", *last)
    assert next_options(last[:2], last, ["parallel.dp", "slurm.time"]) == ("--qos=high",)
    assert next_options(["--nodes=3"], last, ["slurm.options"]) == (*last, "--nodes=3")


def test_a_warm_start_names_its_checkpoint_by_step_or_by_manifest():
    shutil.copytree(STORED, "old")
    first, *_, last = json.loads(cli("ckpt", "list", "old", "--json")[1])

    def origin(where):
        config = Config.load("demo", f"checkpoint.warm_start={where}")
        return prepare(config, ["-m", "train"]).warm_start[1].step

    assert origin("old") == last["step"] > first["step"]
    for where in (f"old@{first['step']}", f"old/checkpoints@{first['step']}", first["uri"]):
        assert origin(where) == first["step"]
    with pytest.raises(InputError, match=r"warm_start: .* has no checkpoint of step 999"):
        origin("old@999")
    shutil.copytree(STORED, "old@999")
    assert origin("old@999") == last["step"]


def test_a_run_of_format_1_is_forked_with_its_skips_and_keeps_its_end_when_extended():
    shutil.copytree(STORED, "parent")
    Path("count.py").touch()
    launch_file = Path("parent/launch.json")
    launch_file.write_text(launch_file.read_text().replace('"/runs"', json.dumps(str(Path.cwd()))))
    assert fork(step=6)[0] == 0
    run = RunDir("fork")
    assert (read_record(run).overrides.skips, run.launch().script) == (((3, 1),), ["count.py", "6"])
    launch("parent", "run.dir=parent", script=["count.py", "8"])
    assert listed("parent")[-1] == (6, "pinned")
