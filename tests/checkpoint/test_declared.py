import shutil
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

from slurmft import Checkpointer
from slurmft.checkpoint.declared import Declared
from tests.checkpoint.support import steps_in


def build(lr=0.5, decay=0.1, period=10, smoothing=0.1):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, weight_decay=decay)
    scheduler = CosineAnnealingLR(optimizer, period)
    return {"model": model, "optimizer": optimizer, "lr": scheduler, "args": {"eps": smoothing}}


def train(uri, **settings):
    state = build(**settings)
    with Checkpointer(uri, state) as checkpointer:
        step = checkpointer.restore() or 0
        state["optimizer"].step()
        state["lr"].step()
        checkpointer.save(step + 1)


@pytest.mark.parametrize(
    ("setting", "told"),
    [
        ({"lr": 0.25}, "optimizer.param_groups.0.lr = 0.25 (the run's: 0.5)"),
        ({"decay": 0.0}, "weight_decay = 0.0 (the run's: 0.1)"),
        ({"period": 20}, "lr.T_max = 20 (the run's: 10)"),
        ({"smoothing": 0.2}, "args.eps = 0.2 (the run's: 0.1)"),
    ],
)
def test_a_restore_says_what_it_overrides_for_as_long_as_it_does(tmp_path, caplog, setting, told):
    train(tmp_path)
    train(tmp_path)
    assert not caplog.text  # The schedule has moved the rate, and the script has not changed.
    for _ in range(2):
        caplog.clear()
        train(tmp_path, **setting)
        assert told in caplog.text
    caplog.clear()
    train(tmp_path)
    assert not caplog.text


def test_stored_declarations_and_settings_are_read(tmp_path, caplog):
    """Never regenerate settings-v1. It has four steps, and was saved with keep_last=5."""
    store = shutil.copytree(Path(__file__).parent / "settings-v1", tmp_path / "store")
    train(store, lr=0.25)
    assert "optimizer.param_groups.0.lr = 0.25 (the run's: 0.5)" in caplog.text
    assert steps_in(store) == [1, 2, 3, 4, 5]


def test_an_older_checkpoint_is_compared_by_its_schedulers_first_rate():
    declared = Declared(build(lr=0.25))
    declared.on_restored(build(lr=0.5), None)
    assert "initial_lr = 0.25 (the run's: 0.5)" in declared.notice
