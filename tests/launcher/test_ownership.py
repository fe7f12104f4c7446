"""Which launches may use a store, and what a launch holds in the one that it starts from."""

import shutil

import pytest

from slurmft import Config
from slurmft.checkpoint.repository import Repository
from slurmft.control.hosts.placement import Allocation
from slurmft.errors import OwnershipError
from slurmft.launcher.prepare import prepare
from tests.checkpoint.support import listed, save_steps
from tests.e2e.harness import cli
from tests.e2e.test_stored_run import STORED


def plan(folder, *keys):
    return prepare(Config.load("demo", f"run.dir={folder}", *keys), ["-m", "script"])


def write(plan):
    """Does what a launch does before it starts a process. Returns its agents' store."""
    plan.write(plan.config, Allocation(domains={}), "127.0.0.1")
    uri = plan.run.checkpoint_uri(plan.config.checkpoint.uri)
    return Repository(uri, token=plan.run.launch().claim)


def launch(folder, *keys):
    return write(plan(folder, *keys))


@pytest.fixture
def old(tmp_path):
    """A run of the first release, whose checkpoints have been moved out of its directory."""
    folder = shutil.copytree(STORED, tmp_path / "old run")
    store = (folder / "checkpoints").rename(tmp_path / "the store")
    return folder, f"checkpoint.uri={store}"


def test_a_store_of_the_first_release_is_adopted_only_by_its_own_run(old, tmp_path):
    folder, uri = old
    with pytest.raises(OwnershipError, match="did not write its checkpoints"):
        plan(tmp_path / "new", uri)
    first = launch(folder, uri)
    with pytest.raises(OwnershipError, match=r"in .*old run.*warm_start.*ckpt release '.*store'"):
        plan(tmp_path / "new", uri)
    assert not (tmp_path / "new").exists()
    first.check_claim()
    launch(folder, uri).check_claim()
    with pytest.raises(OwnershipError, match="taken over"):  # The first launch's processes.
        first.check_claim()


def test_a_run_may_move_but_its_copy_may_not_share_its_store(old, tmp_path):
    folder, uri = old
    launch(folder, uri)
    with pytest.raises(OwnershipError, match="is a copy"):
        plan(shutil.copytree(folder, tmp_path / "copy"), uri)
    launch(folder.rename(tmp_path / "moved"), uri).check_claim()
    (tmp_path / "link").symlink_to(tmp_path / "moved")
    launch(tmp_path / "link", uri).check_claim()


def test_a_copy_with_its_own_checkpoints_is_independent(tmp_path):
    original = launch(folder := shutil.copytree(STORED, tmp_path / "run"))
    launch(shutil.copytree(folder, tmp_path / "copy")).check_claim()
    original.check_claim()


def test_a_deleted_runs_checkpoints_are_taken_over_only_after_a_release(old, tmp_path):
    folder, uri = old
    store = launch(folder, uri)
    shutil.rmtree(folder)
    with pytest.raises(OwnershipError):
        plan(folder, uri)
    assert cli("ckpt", "release", store.uri)[0] == 0
    assert [id.step for id in launch(folder, uri).find()] == [4, 6]


def test_a_store_with_no_checkpoint_yet_is_free_only_once_its_run_is_gone(tmp_path):
    uri = f"checkpoint.uri={tmp_path / 'store'}"
    one, other = plan(tmp_path / "a", uri), plan(tmp_path / "b", uri)
    write(one)
    with pytest.raises(OwnershipError, match="has just taken"):
        write(other)
    with pytest.raises(OwnershipError, match="belongs to run"):
        plan(tmp_path / "b", uri)
    shutil.rmtree(tmp_path / "a")
    launch(tmp_path / "b", uri).check_claim()


def test_a_checkpointers_store_is_not_a_runs(tmp_path):
    save_steps(tmp_path / "store", [1])
    with pytest.raises(OwnershipError, match="belongs to a Checkpointer"):
        plan(tmp_path / "run", f"checkpoint.uri={tmp_path / 'store'}")


def test_a_warm_start_outlives_the_retention_of_its_source(tmp_path):
    save_steps(source := tmp_path / "source", [1])
    chosen = plan(tmp_path / "run", f"checkpoint.warm_start={source}")
    save_steps(source, [2], keep_last=1)  # It deletes the one that was chosen.
    write(chosen)
    save_steps(source, [3, 4], keep_last=1)
    assert chosen.run.launch().warm_start[1].step == 2
    assert listed(source) == [(2, "held_by"), (4,)]
    status, _, error = cli("ckpt", "remove", source, "--step", 2)
    assert status == 2 and str(tmp_path / "run") in error
    launch(tmp_path / "run", f"checkpoint.warm_start={source}")  # It had been a false start.
    assert listed(source) == [(2,), (4, "held_by")]
