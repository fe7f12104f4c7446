"""A Worker outside `slurmft run`."""

from pathlib import Path

import pytest
import torch

from slurmft import Worker
from slurmft.checkpoint.repository import Repository
from slurmft.errors import InputError
from slurmft.worker import standalone


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(standalone, "_trained", {})


def train(total, state=None, saves=(), fails_at=None):
    """Returns the step that it started from, and the sum of all steps' numbers."""
    state = state or {"sum": torch.zeros(())}
    with Worker(state) as worker:
        start = worker.step
        for step in worker.steps(total):
            if step == fails_at:
                raise RuntimeError("a bug")
            state["sum"] += step
            if step in saves:
                worker.save(step)
    return start, int(state["sum"])


def stored():
    return {
        str(f.absolute()): sorted(id.step for id in Repository(str(f)).find(None))
        for f in Path("runs").iterdir()
    }


def test_it_saves_to_a_new_folder_and_resumes_only_from_one_that_it_is_given(caplog, monkeypatch):
    with pytest.raises(RuntimeError, match="a bug"):
        train(9, saves=(2, 3, 4), fails_at=6)
    ((folder, steps),) = stored().items()
    assert steps == [2, 3, 4] and folder in caplog.text and standalone.URI_VARIABLE in caplog.text

    assert train(9) == (0, 45)
    assert sorted(stored().values()) == [[2, 3, 4], [9]]

    monkeypatch.setattr(standalone, "_trained", {})  # a new process
    monkeypatch.setenv(standalone.URI_VARIABLE, folder)
    assert train(9) == (4, 45)
    with pytest.raises(InputError, match="trained other models"):
        train(9)


def test_a_later_block_with_the_same_model_continues_and_can_go_back():
    state = {"sum": torch.zeros(())}
    assert [train(2, state), train(4, state)] == [(0, 3), (2, 10)]
    with Worker(state) as worker:
        with pytest.raises(InputError, match="step 3"):
            worker.restore(3)
        worker.restore(2)
        assert (worker.step, int(state["sum"])) == (2, 3)
    assert len(stored()) == 1


def test_it_saves_now_and_then_unasked(monkeypatch):
    state = {"sum": torch.zeros(())}
    clock = type("Clock", (), {"strftime": standalone.time.strftime})
    clock.monotonic = lambda: float((2 * state["sum"]).sqrt().floor())  # a second for each step
    monkeypatch.setattr(standalone, "time", clock)
    with pytest.raises(RuntimeError):
        train(1000, state, fails_at=700)
    assert list(stored().values()) == [[300, 600]]
