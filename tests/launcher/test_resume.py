"""What a resume keeps and changes. These launch as far as the journal, and start no process."""

import shutil
from pathlib import Path

import pytest

from slurmft import Config
from slurmft.control.context import Context
from slurmft.control.hosts.placement import Allocation
from slurmft.control.launch_journal import journal_changes
from slurmft.errors import InputError
from slurmft.history.changes import train_at
from slurmft.history.entries import Progress, Resumed
from slurmft.history.journal import JournalWriter, read_record
from slurmft.history.rundir import RunDir
from slurmft.launcher.prepare import Plan, check
from slurmft.launcher.resume import carry_over
from slurmft.launcher.slurm import submit
from slurmft.train.schedule import learning_rate
from tests.convert.test_export import save
from tests.e2e.harness import cli
from tests.e2e.test_stored_run import STORED

SCRIPT = ["-m", "train", "--lr", "1e-2"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    Path("my.toml").write_text("")


def launch(
    *overrides, source="my.toml", script=SCRIPT, resumes_at=0, trains_to=50, asked=(), job=""
):
    config, lines = carry_over(Config.load(source, *overrides), script, resumes_at, job)
    (run := RunDir(config.run.dir)).journal.mkdir(parents=True, exist_ok=True)
    plan = Plan(config, script, {}, None, lines=lines, step=resumes_at, asked=asked)
    plan.write(config, Allocation(domains={}, job_id=job), "")
    if trains_to is not None:
        context = Context(config, read_record(run), 0.0)
        journal_changes(context, run.info().settings.changes)
        entries = [action.entry for action in context.take_actions()]
        journal = JournalWriter(run, len(run.epochs()) + 1)
        journal.append([*entries, Resumed(0.0, resumes_at, []), Progress(0.0, trains_to, {})])
        journal.close()
    return config


def changes():
    return [(c.step, c.key, c.old, c.new) for c in read_record(RunDir("runs/my")).changes]


@pytest.mark.parametrize("is_complete", [False, True], ids=["a short file", "all keys in the file"])
def test_a_key_changes_only_by_name(is_complete, caplog):
    if is_complete:
        Path("my.toml").write_text(cli("config", "my.toml", "run.dir=runs/my")[1])
    first = launch("checkpoint.keep_last=100", "checkpoint.uri=store", "train.lr=0.5")
    assert launch(resumes_at=50) == launch(resumes_at=50) == first
    assert "checkpoint.keep_last = 100" in caplog.text and changes() == []

    assert launch("checkpoint.keep_last=3", resumes_at=50).checkpoint.keep_last == 3
    Path("my.toml").write_text("[train]\nlr = 0.25")
    assert launch(resumes_at=50).train.lr == 0.25
    Path("my.toml").write_text("")
    assert launch(resumes_at=50).train.lr == 0.25
    assert changes() == [(50, "checkpoint.keep_last", 100, 3), (50, "train.lr", 0.5, 0.25)]
    assert "after step 50: train.lr was 0.5 and is now 0.25" in cli("status", "runs/my")[1]


@pytest.mark.parametrize("text", ["", "[train]\ndecay_steps = 0"])
def test_a_longer_run_keeps_its_schedule(text):
    Path("my.toml").write_text(text)
    first, longer = launch("train.steps=120").train, launch("train.steps=240").train
    assert longer.steps == 240
    assert all(learning_rate(longer, n) == learning_rate(first, n) for n in range(1, 241))
    assert launch("train.decay_steps=0").train.decay_steps == 240
    assert launch("train.decay_steps=200").train.decay_steps == launch().train.decay_steps == 200


def test_drills_are_for_one_launch_and_a_false_start_keeps_nothing():
    launch("model.dim=128", trains_to=0)
    assert launch("faults=hang:rank=0,step=3", "run.allow_inject=true").model.dim == 64
    assert (launch().faults, launch().run.allow_inject) == ((), False)


def test_a_project_that_has_moved_uses_its_relative_paths_there(tmp_path, monkeypatch):
    Path("my.toml").write_text("[data]\npaths = ['tokens']")
    launch()
    shutil.copytree(tmp_path, tmp_path / "moved")
    monkeypatch.chdir("moved")
    assert launch().data.paths == (str(tmp_path / "moved/tokens"),)


def test_other_arguments_take_up_a_run_only_if_it_is_named():
    launch()
    other = [*SCRIPT[:-1], "1e-4"]
    with pytest.raises(InputError, match=r"--lr 1e-2`, and this is .*--lr 1e-4`: pass run\.dir="):
        launch(script=other)
    launch("run.dir=runs/my", script=other, resumes_at=50)
    assert changes() == [(50, "script", SCRIPT, other)]
    launch(script=other)


def test_secrets_among_the_arguments_are_not_recorded():
    def script(secret):
        words = f"--hf-token {secret} api_key={secret} https://me:{secret}@h/?token={secret}"
        return [*SCRIPT, *words.split(), "--max-tokens", "7"]

    launch(script=script("hunter2"))
    launch("run.dir=runs/my", script=script("hunter3"))
    shown = cli("status", "runs/my")[1]
    assert "--max-tokens 7" in shown
    for text in (shown, *(f.read_text() for f in Path("runs/my").glob("[jr]*/*.jsonl"))):
        assert "hunter" not in text
    assert "hunter" not in Path("runs/my/run.json").read_text()


def test_a_change_is_journaled_once_and_holds_from_where_the_run_goes_back_to():
    launch()
    launch("train.lr=0.5", trains_to=None)  # This launch is killed before it has a controller.
    launch(resumes_at=40)
    launch(resumes_at=50)
    assert changes() == [(40, "train.lr", 3e-4, 0.5)]
    launch(resumes_at=20)
    assert changes() == [(20, "train.lr", 3e-4, 0.5)]


def test_each_step_of_the_trainer_keeps_its_values_wherever_the_run_goes():
    def rates(*overrides, **options):
        train = launch(*overrides, script=[], **options).train
        kept = RunDir("runs/my").changes()
        return [train_at(train, kept, step).lr for step in (10, 11, 30, 31, 50, 51)]

    assert rates("train.lr=1") == [1, 1, 1, 1, 1, 1]
    assert rates("train.lr=2", resumes_at=50) == rates(resumes_at=10) == [1, 1, 1, 1, 1, 2]
    assert rates("train.lr=2", resumes_at=10) == [1, 1, 1, 1, 1, 2]  # the same command again
    assert rates("train.lr=2", resumes_at=30, asked=["train.lr"]) == [1, 1, 1, 2, 2, 2]
    assert rates("train.lr=3", resumes_at=10) == rates(resumes_at=0) == [1, 3, 3, 3, 3, 3]
    assert changes() == [(10, "train.lr", 1, 3)]


def test_a_requeue_does_not_undo_what_was_changed_while_the_job_ran():
    launch("train.lr=1", job="7")
    launch("train.lr=2", source="runs/my", job="", resumes_at=50)
    run = RunDir("runs/my")
    run.info_file.write_text(run.info_file.read_text().replace('"job_id":""', '"job_id":"7"'))
    assert launch("train.lr=1", job="7", resumes_at=50).train.lr == 2
    assert launch("train.lr=1", job="8", resumes_at=50).train.lr == 1


def test_only_a_persons_launch_takes_up_an_edit_of_the_script():
    def code_of(job, requeued=False, is_relaunch=False):
        allocation = Allocation(domains={}, job_id=job, requeued=requeued)
        Plan(config, SCRIPT, {}, None, is_relaunch=is_relaunch).write(config, allocation, "")
        return run.launch().code_of

    config, run = launch(job="7"), RunDir("runs/my")
    first = run.launch().launched_at
    assert [code_of("7", is_relaunch=True), code_of("7", True), code_of("7", True)] == [first] * 3
    assert [code_of("8", requeued=True), code_of("9"), code_of(""), code_of("")] == [None] * 4


def test_an_override_of_the_phases_keeps_those_that_have_begun_and_the_blocks():
    def starts(*steps, **options):
        listed = ",".join(f"{{start_step={step}, data.seq_len={step}}}" for step in steps)
        config = launch(f"phases=[{listed}]", script=[], **options)
        return [phase.start_step for phase in config.phases], config.data.block_len

    assert starts(20, 128) == ([20, 128], 640)
    assert starts(256, resumes_at=50) == starts(256, resumes_at=300) == ([20, 256], 640)
    assert starts(resumes_at=50) == ([20], 640)


def test_an_edit_of_the_runs_own_config_is_a_change():
    launch("train.lr=0.5")
    own = Path("runs/my/config.toml")
    own.write_text(own.read_text().replace("lr = 0.5", "lr = 0.125"))
    launch(source=own, resumes_at=50)
    assert launch(resumes_at=50).train.lr == 0.125
    assert changes() == [(50, "train.lr", 0.5, 0.125)]


def test_a_submitted_job_keeps_what_an_earlier_one_was_given(monkeypatch):
    Path("my.toml").write_text("[checkpoint]\nkeep_last = 5")
    monkeypatch.setattr(submit._Executor, "submit_script", lambda self: "7")

    def job(*overrides):
        submit.submit(Config.load("my.toml", *overrides), SCRIPT)
        (file,) = Path("runs/my/jobs").glob("*.toml")
        launch(source=file)
        config = launch(source=file)  # a requeue
        shutil.rmtree(file.parent)
        return config.checkpoint.keep_last

    assert [job("checkpoint.keep_last=100"), job(), job("checkpoint.keep_last=5")] == [100, 100, 5]


def test_a_run_of_format_1_keeps_its_schedule_and_its_checkpoints():
    shutil.copytree(STORED, "old")
    own = Path("old/config.toml")
    own.write_text(own.read_text().replace("decay_steps = 100", "decay_steps = 0"))
    earlier = Config.load(str(own))
    Path("my.toml").write_text("train = {steps = 999, decay_steps = 0}\ncheckpoint.keep_last = 1")
    config, _ = carry_over(Config.load("my.toml", "run.dir=old"), SCRIPT)
    assert (config.train.steps, config.train.decay_steps) == (999, earlier.train.steps)
    assert config.checkpoint.keep_last == earlier.checkpoint.keep_last > 1


def test_a_run_of_format_1_is_not_changed_by_a_preset_that_has_changed():
    shutil.copytree(STORED, "old")
    earlier = Config.load("old")
    config, _ = carry_over(Config.load("llama3-405b", "run.dir=old"), SCRIPT)
    assert (config.phases, config.train.decay, config.model.layers) == ((), "cosine", 126)
    assert (config.data.seq_len, config.data.validation_fraction) == (earlier.data.seq_len, 0)


def test_a_run_whose_directory_is_lost_keeps_what_its_checkpoints_say():
    launch("train.steps=120", "checkpoint.keep_last=100")
    settings = RunDir("runs/my").info().settings.for_checkpoints()
    Path("store").mkdir()
    save("store", {}, identity={"settings": settings})
    shutil.rmtree("runs")
    config = launch("checkpoint.uri=store", "train.steps=240")
    assert (config.train.decay_steps, config.checkpoint.keep_last) == (120, 100)


def test_a_drill_after_the_last_step_is_refused():
    with pytest.raises(InputError, match=r"step=61 can never fire, since train\.steps is 60"):
        check(Config.load("demo", "faults=kill-worker:rank=0,step=61"), ())
