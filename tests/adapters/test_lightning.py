"""A protected Lightning Trainer ends as the stock one does, whichever steps are broken."""

import functools
import math
import random
import shutil

import lightning
import pytest
import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch.utils.data import DataLoader, RandomSampler

import slurmft
from slurmft.errors import InputError
from tests.adapters import lightning_training, trainings
from tests.adapters.conftest import Killed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def script(protected=True, ckpt_path=None, more=list, **options):
    def run(folder):
        trainer, arguments = lightning_training.make(folder, callbacks=more(), **options)
        if protected:
            assert slurmft.protect(trainer) is trainer
        trainer.fit(*arguments, ckpt_path=ckpt_path)
        return lightning_training.outcome(trainer)

    return run


CASES = {
    "by epochs": {},
    "by steps": {"max_epochs": -1, "max_steps": 6, "val_check_interval": 1.0},
    "a stream": {"stream": True, "max_epochs": 2, "val_check_interval": 1.0},
    "averaged weights": {"more": lambda: [WeightAveraging()], "max_epochs": 2},
    "persistent workers": {"workers": 1, "num_sanity_val_steps": 0, "max_epochs": 1},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_a_kill_in_every_step_changes_nothing(lives, options):
    expected = script(False, **options)(lives.stock)
    lives.dies_after = 1
    assert lives.run(script(**options)) == expected
    updates = expected["counters"]["epoch_loop.state_dict"]["_batches_that_stepped"]
    assert lives.starts == list(range(updates))
    assert {"validation", "saving"} <= lives.sections
    assert {"loss", "tokens", "flops", "data_wait_ms"} <= lives.reports[2].keys()
    assert lives.reports[2]["tokens"] == 6 * trainings.LENGTH


def test_manual_optimization_resumes_from_its_last_update(lives):
    options = {"manual": True, "max_epochs": 2, "count": 14}
    expected = script(False, **options)(lives.stock)
    lives.dies_after = 3
    assert lives.run(script(**options)) == expected
    assert lives.starts == [0, 2, 5, 7, 9, 12]  # A validation drops the gradients of step 5.


def test_going_back_in_the_process_and_a_start_after_the_end_change_nothing(lives):
    expected = script(False)(lives.stock)
    lives.returns = {3: 1, 5: 3, 9: 8, 12: 10}
    assert lives.run(script()) == expected
    assert not lives.returns
    assert lives.run(script()) == expected
    assert lives.starts == [0, 12]


def test_a_finished_run_goes_on_for_more_epochs(lives):
    expected = script(False)(lives.stock)
    lives.run(script(max_epochs=1))
    longer = lives.run(script())
    assert lives.starts == [0, 4]
    assert (longer["weights"], longer["moments"]) == (expected["weights"], expected["moments"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_that_max_steps_ended_goes_on_within_its_epoch(lives, stream):
    def run(folder, steps, protect=slurmft.protect):
        options = {"max_epochs": 1, "max_steps": steps, "stream": stream}
        trainer, arguments = lightning_training.make(folder, **options)
        protect(trainer).fit(*arguments)
        return trainings.digest(trainer.model.parameters()), trainer.fit_loop.state_dict()

    expected = run(lives.stock, 4, lambda trainer: trainer)
    for steps in (2, 2, 4):
        found = lives.run(functools.partial(run, steps=steps))
    assert lives.starts == [0, 2, 2] and found == expected


class Noise(lightning.Callback):
    def __init__(self):
        self.generator = random.Random(0)

    def on_train_batch_start(self, trainer, module, batch, index):
        module.layers[1].p = self.generator.random() / 2


def test_a_validation_before_the_fit_and_a_callbacks_generator(lives):
    def run(folder, protect=slurmft.protect):
        trainer, arguments = lightning_training.make(folder, callbacks=[Noise()], max_epochs=1)
        protect(trainer).validate(arguments[0], arguments[2], verbose=False)
        trainer.fit(*arguments)
        found = lightning_training.outcome(trainer)
        return found | {"files": [name for name in found["files"] if "version_0" in name]}

    expected = run(lives.stock, lambda trainer: trainer)
    lives.dies_after = 1
    assert lives.run(run) == expected


def test_a_scripts_own_sampler_inside_the_wrapper_that_ddp_gives_it(lives):
    def run(folder, protect=slurmft.protect):
        trainer, (model, _, held_out) = lightning_training.make(folder, max_epochs=2)
        data = trainings.samples(24)
        own = RandomSampler(data, generator=torch.Generator().manual_seed(0))
        sampler = DistributedSamplerWrapper(own, num_replicas=2, rank=0)
        trainer.callbacks = [c for c in trainer.callbacks if type(c).__name__ != "Peeker"]
        protect(trainer).fit(model, DataLoader(data, 2, sampler=sampler), held_out)
        return trainings.digest(model.parameters())

    expected = run(lives.stock, lambda trainer: trainer)
    lives.dies_after = 1
    assert lives.run(run) == expected


def test_the_best_model_is_remembered_if_each_start_names_another_folder(lives):
    def run(folder):
        trainer, arguments = lightning_training.make(folder, max_epochs=2)
        trainer.checkpoint_callback.dirpath = str(folder / f"start-{len(lives.starts)}")
        slurmft.protect(trainer).fit(*arguments)
        return lightning_training.outcome(trainer)["best"]

    expected = script(False, max_epochs=2)(lives.stock)["best"]
    lives.dies_after = 7
    assert lives.run(run) == expected and lives.starts == [0, 7]


def test_a_fit_from_lightnings_own_checkpoint(lives, tmp_path):
    script(False, max_epochs=1)(tmp_path / "first")
    origin = shutil.copy(next(tmp_path.glob("first/**/last.ckpt")), tmp_path)
    expected = script(False, origin)(lives.stock)
    lives.dies_after = 1
    assert lives.run(script(ckpt_path=origin)) == expected


class Records(lightning.Callback):
    def __init__(self):
        self.places = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.places.append((trainer.current_epoch, index))


def test_skipped_batches_are_left_out_and_their_epoch_still_ends(lives):
    lives.skips, lives.dies_after, records = (1, 3, 4), 1, []

    def more():
        records.append(Records())
        return records[-1:]

    found = lives.run(script(more=more, max_epochs=2))
    kept = [(0, index) for index in (0, 1, 2, 6, 7, 8)] + [(1, index) for index in range(3, 11)]
    assert records[-1].places == kept
    assert found["counters"]["epoch_loop.state_dict"]["_batches_that_stepped"] == 5
    plateaus = (0.02 * 0.95**5 * 0.9**2 * 0.7**count for count in (0, 1))
    assert any(math.isclose(found["rate"], rate) for rate in plateaus)


def test_bad_weights_are_neither_validated_nor_saved(lives):
    class Poisons(lightning.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 3:
                module.layers[2].weight.data.fill_(math.nan)

    lives.dies_after = 1  # Here the Worker would raise the alarm.
    lives.begin_process()
    with pytest.raises(Killed):
        script(more=lambda: [Poisons()])(lives.folder)
    assert math.isnan(lives.reports[2]["loss"])
    assert not lives.sections and not list(lives.folder.rglob("*.ckpt"))


def test_what_cannot_be_protected_is_refused_by_name(lives):
    with pytest.raises(InputError, match="StochasticWeightAveraging; nor with reload_dataloaders"):
        averaging = [StochasticWeightAveraging(0.1)]
        script(more=averaging.copy, reload_dataloaders_every_n_epochs=1)(lives.folder)
    with pytest.raises(
        InputError, match="by spawn; nor with devices x num_nodes = 2 in a run of 1"
    ):
        script(strategy="ddp_spawn", accelerator="cpu", devices=2)(lives.folder)
    trainer, (model, loader, _) = lightning_training.make(lives.folder, limit_val_batches=0)
    lives.begin_process()
    with pytest.raises(InputError, match="several train loaders"):
        slurmft.protect(trainer).fit(model, [loader, loader])
    assert (trainer.global_step, lives.starts) == (0, [])


def test_a_run_that_the_first_version_stored_resumes(lives):
    lives.begin_from("lightning-v1")
    found = lives.run(script(max_steps=6))
    assert lives.starts == [5]
    assert found["counters"]["epoch_loop.batch_progress"]["total"]["completed"] == 17
    assert [event[:2] for event in found["hooks"][0] if type(event) is tuple] == [(0, 0), (1, 4)]
