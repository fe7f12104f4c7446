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


def test_a_save_amid_an_accumulation_waits_for_the_update():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Worker({"model": model, "optimizer": optimizer}) as worker:
        for step in worker.steps(9):
            model(torch.ones(2)).sum().backward()
            if step % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
            if step in (1, 5):
                worker.save(step)
    assert list(stored().values()) == [[3, 6, 9]]


def test_a_stop_takes_no_snapshot_of_a_loader_that_is_a_batch_ahead(monkeypatch):
    resumable = []
    monkeypatch.setattr(
        standalone.StandaloneSession, "begin_step", lambda *given: resumable.append(given[-1])
    )
    with Worker({"loader": (loader := torch.utils.data.DataLoader(range(9)))}) as worker:
        batches = iter(loader)
        for is_early in (True, True, False, False):
            if is_early:
                next(batches)
            worker.begin_step()
            if not is_early:
                next(batches)
            worker.end_step()
    assert resumable == [False, False, True, True]


def test_it_saves_now_and_then_unasked(monkeypatch):
    state = {"sum": torch.zeros(())}
    clock = type("Clock", (), {"strftime": standalone.time.strftime})
    clock.monotonic = lambda: float((2 * state["sum"]).sqrt().floor())  # a second for each step
    monkeypatch.setattr(standalone, "time", clock)
    with pytest.raises(RuntimeError):
        train(1000, state, fails_at=700)
    assert list(stored().values()) == [[300, 600]]


def test_what_precedes_a_save_of_step_0_counts_once(monkeypatch):
    monkeypatch.setenv(standalone.URI_VARIABLE, "store")
    for _ in range(2):
        monkeypatch.setattr(standalone, "_trained", {})
        state = {"sum": torch.zeros(())}
        with Worker(state) as worker:
            state["sum"] += 100
            worker.save(0)
            assert state["sum"] == 100
