"""Which checkpoint is read, once a run has gone back."""

import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from slurmft import Config
from slurmft.checkpoint.catalog import lineage
from slurmft.checkpoint.ids import SnapshotId
from slurmft.convert import __main__ as child
from slurmft.convert import export
from slurmft.errors import InputError
from slurmft.history.entries import RollbackChosen
from slurmft.history.journal import JournalWriter
from slurmft.history.rundir import RunDir
from slurmft.launcher.prepare import prepare
from slurmft.protocol.overrides import ScheduleOverrides
from tests.e2e.harness import cli
from tests.e2e.test_stored_run import STORED


@given(st.lists(st.integers(1, 12), max_size=20))
def test_the_lineage_is_what_is_left_after_each_going_back(saved_steps):
    ids, surviving, generation = [], [], 1
    for step in saved_steps:
        generation += bool(ids) and step <= ids[-1].step
        ids.append(SnapshotId(generation, step))
        surviving = [ids[-1], *(id for id in surviving if id.step < step)]
    assert lineage(ids) == surviving


def test_a_step_that_was_saved_again_can_fall_back_on_its_earlier_save():
    ids = [SnapshotId(1, 5), SnapshotId(1, 9), SnapshotId(2, 5)]
    assert lineage(ids, repeats=True) == [ids[2], ids[0]]


@pytest.mark.parametrize("named", ["", "checkpoints"])
def test_export_digest_and_warm_start_pass_over_what_the_run_abandoned(
    tmp_path, monkeypatch, caplog, named
):
    run = RunDir(shutil.copytree(STORED, tmp_path / "my run"))  # with steps 4 and 6
    where, journal = run.path / named, JournalWriter(run, 2)
    monkeypatch.setattr(export, "_run", lambda job, folder: write(job, str(folder)))

    def write(job, folder):
        job.folder = folder
        child.write(job)

    def go_back_to(step):
        journal.add([RollbackChosen(0.0, step, False, ScheduleOverrides())])
        journal.flush()

    def exported_total(name, *options):
        arguments = ["--format", "hf", "--module", "", "--out", tmp_path / name, *options]
        status, _, err = cli("ckpt", "export", where, *arguments)
        assert status == 0, err
        return load_file(next((tmp_path / name).glob("*.safetensors")))["total"]

    def warm_start_step():
        keys = (f"run.dir={tmp_path / 'new'}", f"checkpoint.warm_start={where}")
        return prepare(Config.load("demo", *keys), ["-m", "script"]).warm_start[1].step

    assert warm_start_step() == 6
    go_back_to(5)
    assert warm_start_step() == 4
    assert "abandoned step 6" in caplog.text
    assert cli("ckpt", "digest", where)[1].startswith("step 4 ")
    assert torch.equal(exported_total("newest"), torch.full((2,), 7.0))
    assert torch.equal(exported_total("by step", "--step", 6), torch.full((2,), 18.0))

    go_back_to(3)
    status, _, err = cli("ckpt", "digest", where)
    assert status == 2 and "before every checkpoint" in err
    with pytest.raises(InputError, match="before every checkpoint"):
        warm_start_step()
