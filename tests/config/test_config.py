import io
import tomllib

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmft import Config
from slurmft.cli import main
from slurmft.config.loading import keys, presets
from slurmft.config.render import to_toml
from tests.e2e.harness import cli

CLEAN = '[run]\nseed = 7\n\n[train]\ndtype = "fp32"\nlr = 1\n'


@pytest.mark.parametrize("preset", presets())
def test_a_printed_preset_loads_as_the_same_config_with_every_key_explained(preset, tmp_path):
    status, text, _ = cli("config", preset)
    (tmp_path / "mine.toml").write_text(text)
    assert (status, Config.load(str(tmp_path / "mine.toml"))) == (0, Config.load(preset))
    assert sum(line.startswith("# ") for line in text.splitlines()) == len(keys())


@given(st.text(st.characters(exclude_categories=["Cs"])), st.floats(1e-300, 1e300))
def test_any_text_and_float_survive_being_saved(text, number):
    config = msgspec.convert({"cluster": {"domain_pattern": text}, "train": {"lr": number}}, Config)
    assert msgspec.convert(tomllib.loads(to_toml(config)), Config) == config


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        "\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.upper(),
        'run.seed = 7\ntrain = {dtype = "fp32", lr = 1.0}',
    ],
)
def test_a_file_as_people_save_it_means_the_same(saved, tmp_path):
    for folder, text in (("clean", CLEAN), ("my files", saved)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.toml").write_bytes(text.encode())
    clean = Config.load(str(tmp_path / "clean" / "a.toml"))
    assert Config.load(str(tmp_path / "my files" / "a.toml")) == clean
    assert (clean.run.seed, clean.train.lr) == (7, 1.0)


def test_an_override_is_toml_or_else_a_plain_string(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = Config.load(
        "DEMO",
        "run.dir=2024",
        "train.steps=1e3",
        "train.compile=True",
        "train.lr=.001",
        "data.weights=[.5, 2]",
        "data.validation_paths=2024",
        "hardware.xid_drain=79",
        "checkpoint.uri=s3://bucket/a=b",
        "data.paths=[a b.txt, /c]",
        "faults=[kill-host:rank=1,step=2,hang:step=4,rank=3]",
    )
    assert config.run.dir == str(tmp_path / "2024")
    assert (config.train.steps, config.train.compile) == (1000, True)
    assert (config.train.lr, config.data.weights) == (0.001, (0.5, 2))
    assert config.data.validation_paths == (config.run.dir,)
    assert config.hardware.xid_drain == (79,)
    assert config.checkpoint.uri == "s3://bucket/a=b"
    assert config.data.paths == (str(tmp_path / "a b.txt"), "/c")
    assert config.faults == ("kill-host:rank=1,step=2", "hang:step=4,rank=3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "train.step=5"], "did you mean train.steps?"),
        (["demo", "dropout=0.1"], "did you mean model.dropout?"),
        (["demo", "train.steps"], "key=value"),
        (["demo", "train.steps=0"], "train.steps = 0"),
        (["demo", "train.steps=many"], "train.steps = 'many'"),
        (["demo", "train.lr=nan"], "finite"),
        (["demo", "data.weights=[1,Infinity]"], "finite"),
        (["demo", "train.steps=1e300"], "less than 2^63"),
        (["demo", 'train.steps="5"'], "numbers, true and false are not"),
        (["demo", 'checkpoint.uri="a\\u0000"'], "NUL"),
        (["demo", "checkpoint.uri=caf\udce9"], "checkpoint.uri"),
        (["demo", "train=5"], "is a table"),
        (["demo", "train.dtype=fp8"], "one of bf16, fp32"),
        (["demo", "parallel.tp=3"], "heads"),
        (["demo", "parallel.pp=64"], "layers"),
        (["demo", "parallel.dp=3"], "train.global_batch"),
        (["demo", "cluster.ranks_per_host=3"], "these would: 1, 2, 4"),
        (["demo", "cluster.spares=9999999"], "limit is"),
        (["demo", "cluster.domain_pattern=("], "regular expression"),
        (["demo", "faults=kill-worker:rank=4,step=1"], "ranks are 0 to 3"),
        (["demo", "faults=kill-worker:rank=1"], "rank=R,step=S"),
        (["demo", "faults=melt:rank=1,step=1"], "must be one of"),
        (["demo", "data.paths=/no/such/file"], "/no/such/file"),
        (["demo", "checkpoint.uri=ftp://bucket"], "ftp://bucket"),
        (["demo", "checkpoint.uri=gs:/bucket"], "gs://bucket/prefix"),
        (["demo", "checkpoint.warm_start=/no/such/run"], "/no/such/run"),
        (["demo", "--", "/no/such/script.py"], "no script"),
        (["llama3-8b"], "data.paths"),
        (["llama3-405b", "data.paths=builtin://python-stdlib"], "too many for one machine"),
        (["dmeo"], "neither a file nor a preset"),
    ],
)
def test_bad_input_gets_one_message_and_starts_nothing(arguments, message, tmp_path):
    status, _, error = cli("run", arguments[0], f"run.dir={tmp_path / 'run'}", *arguments[1:])
    assert (status, message in error) == (2, True), error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        (b"[run\n", "line 1"),
        (b"[run]\nseed=1\nSEED=2", "twice"),
        ("[run]\ndir = \u201cx\u201d".encode(), r"'dir = \u201cx\u201d'"),
        (b"run:\n  seed: 1\n", "'run:'. A config is TOML"),
        (b"faults = " + b"[" * 10_000, "nested too deeply"),
        (b"run.seed = " + b"1" * 5000, "digits"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_an_unreadable_file_is_named_with_its_cause(content, message, tmp_path):
    (tmp_path / "a.toml").write_bytes(content)
    status, _, error = cli("config", tmp_path / "a.toml")
    assert (status, message in error, "a.toml" in error) == (2, True, True)


def test_a_users_own_file_in_the_run_directory_is_not_overwritten(tmp_path):
    (tmp_path / "config.toml").write_text("# mine")
    status, _, error = cli("run", "demo", f"run.dir={tmp_path}")
    assert (status, "would overwrite" in error) == (2, True)
    assert (tmp_path / "config.toml").read_text() == "# mine"


def test_a_variable_that_no_shell_has_expanded_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("SCRATCH", "/scratch")
    assert Config.load("demo", "run.dir=$SCRATCH/run").run.dir.endswith("/$SCRATCH/run")
    assert "not expanded" in caplog.text


def test_a_file_with_no_end_is_refused():
    status, _, error = cli("config", "/dev/zero")
    assert (status, "larger than 64 MiB" in error) == (2, True)


def test_a_config_is_printed_as_utf_8_in_any_locale(monkeypatch):
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["config", "demo", "run.dir=/café"]) == 0
    assert tomllib.loads(out.buffer.getvalue().decode())["run"]["dir"] == "/café"
