"""A protected Trainer ends as the stock one does, whichever steps are broken."""

import math
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import slurmft
from slurmft.adapters import support
from slurmft.errors import InputError
from tests.adapters import hf_training, trainings
from tests.adapters.conftest import Killed


def script(protected=True, resume=None, **options):
    def run(folder):
        trainer = hf_training.make(folder, **options)
        if protected:
            assert slurmft.protect(trainer) is trainer
        origin = resume(trainer.args.output_dir) if resume else None
        return hf_training.outcome(trainer, trainer.train(origin))

    return run


class StopsEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2
        control.should_training_stop |= state.global_step == 7


BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 4}
CASES = {
    "by epochs": {"load_best_model_at_end": True},
    "LoRA in TRL": {"kind": "lora", "num_train_epochs": 2},
    "a plateau": {"lr_scheduler_type": "reduce_lr_on_plateau", "max_steps": 6, **BY_STEPS},
    "a stream": {"stream": True, "max_steps": 9},
    "a stream of whole windows": {"stream": True, "count": 12, "max_steps": 5},
    "stopped by a callback": {"callbacks": [StopsEpochs()]},
    "persistent workers": {
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        "count": 10,
        "eval_on_start": False,
    },
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_a_kill_in_every_step_changes_nothing(lives, options):
    expected = script(False, **options)(lives.stock)
    lives.dies_after = 1
    assert lives.run(script(**options)) == expected
    assert lives.starts == list(range(expected["counters"]["global_step"]))
    assert {"validation", "saving"} <= lives.sections
    assert {"loss", "grad_norm", "tokens", "flops", "data_wait_ms"} <= lives.reports[2].keys()
    assert lives.reports[2]["tokens"] == (6 if options.get("count") != 10 else 4) * trainings.LENGTH


def test_going_back_in_the_process_and_a_start_after_the_end_change_nothing(lives):
    expected = script(False)(lives.stock)
    lives.returns = {3: 1, 5: 3, 9: 8, 12: 10}
    assert lives.run(script()) == expected
    assert not lives.returns
    assert lives.run(script()) == expected
    assert lives.starts == [0, 12]


def test_a_finished_run_goes_on_for_more_epochs(lives):
    options = {"lr_scheduler_type": "constant", "eval_on_start": False}
    expected = script(False, **options)(lives.stock)
    lives.run(script(**options, num_train_epochs=1))
    longer = lives.run(script(**options))
    assert lives.starts == [0, 4]
    assert (longer["weights"], longer["moments"]) == (expected["weights"], expected["moments"])


def test_more_steps_do_not_lift_the_learning_rate_unless_a_schedule_is_named(lives):
    lives.run(script(lr_scheduler_type="linear", max_steps=4))
    with pytest.raises(InputError, match="lift the learning rate from 0 to"):
        lives.run(script(lr_scheduler_type="linear", max_steps=8))
    longer = lives.run(script(lr_scheduler_type="cosine", max_steps=8))
    assert (lives.starts, longer["counters"]["global_step"]) == ([0, 4, 4], 8)


class Masks:
    """A collator with a generator, which the Trainer wraps and also evaluates with."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, rows):
        ids = torch.stack([row["input_ids"] for row in rows])
        kept = torch.rand(ids.shape, generator=self.generator) < 0.7
        return {"input_ids": ids * kept, "labels": ids}


def test_a_collators_generator_is_restored(lives):
    def run(folder, protect=slurmft.protect):
        trainer = hf_training.make(folder, count=14, max_steps=5, **BY_STEPS)
        trainer.data_collator = Masks()
        return hf_training.outcome(trainer, protect(trainer).train())

    expected = run(lives.stock, lambda trainer: trainer)
    lives.dies_after = 1
    assert lives.run(run) == expected


class Records(TrainerCallback):
    def __init__(self):
        self.first_tokens = []

    def on_train_begin(self, args, state, control, model, **_):
        def note(module, args, inputs):
            if module.training:
                self.first_tokens.append(inputs["input_ids"][:, :3].tolist())

        model.register_forward_pre_hook(note, with_kwargs=True)


def test_skipped_batches_are_left_out_and_the_schedule_still_ends(lives):
    plain = Records()
    script(False, callbacks=[plain], num_train_epochs=4)(lives.stock)
    lives.skips, lives.dies_after, records = (1, 3, 4), 1, []

    def run(folder):
        records.append(Records())
        return script(callbacks=records[-1:])(folder)

    found = lives.run(run)
    seen = plain.first_tokens  # The windows of an epoch have 3, 3, 3 and 2 batches.
    assert records[-1].first_tokens == seen[:3] + seen[6:9] + seen[14:42]
    assert (found["counters"]["global_step"], found["schedule"][1][0]) == (12, 0.0)
    assert [step for kind, step, _ in found["callbacks"][0] if kind == "end"] == [2, 5, 9, 12]


class DiesInASave(TrainerCallback):
    """Leaves the Trainer's checkpoint of step 8 without its weights, once."""

    def __init__(self, marker):
        self._marker = marker

    def on_save(self, args, state, control, **_):
        if state.global_step == 8 and not self._marker.exists():
            self._marker.touch()
            Path(args.output_dir, "checkpoint-8", "model.safetensors").write_bytes(b"half")
            raise Killed


def test_a_script_that_resumes_from_the_trainers_newest_checkpoint(lives, tmp_path):
    options = BY_STEPS | {"save_steps": 2, "save_total_limit": 1, "greater_is_better": True}
    for folder in (lives.stock, lives.folder):
        script(False, **options, max_steps=2)(folder)
    expected = script(False, get_last_checkpoint, **options)(lives.stock)
    lives.dies_after = 2
    saboteur = DiesInASave(tmp_path / "died")
    found = lives.run(script(resume=get_last_checkpoint, callbacks=[saboteur], **options))
    assert (tmp_path / "died").exists() and "checkpoint-2" not in found["files"]
    assert found == expected


def test_bad_weights_are_neither_evaluated_nor_saved_nor_logged(lives):
    class Poisons(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 3:
                model.lm_head.weight.data.fill_(math.nan)

    lives.dies_after = 3  # Here the Worker would raise the alarm.
    lives.begin_process()
    with pytest.raises(Killed):
        script(callbacks=[Poisons()], logging_steps=1)(lives.folder)
    assert math.isnan(lives.reports[4]["loss"])
    assert trainings.files_in(lives.folder / "output") == []
    assert len((lives.folder / "lines.jsonl").read_text().splitlines()) == 1 + 3


def test_what_cannot_be_protected_is_refused_by_name(lives, monkeypatch):
    class OwnLoop(Trainer):
        def _run_epoch(self): ...

    trainer = hf_training.make(lives.folder, auto_find_batch_size=True)
    trainer.__class__ = OwnLoop
    with pytest.raises(InputError, match="_run_epoch of its own; nor with auto_find_batch_size"):
        slurmft.protect(trainer)
    with pytest.raises(InputError, match="not a Linear"):
        slurmft.protect(torch.nn.Linear(1, 1))

    trainer = slurmft.protect(hf_training.make(lives.folder, max_steps=1))
    lives.begin_process()
    trainer.train()
    assert "training_step" not in vars(trainer)
    with pytest.raises(InputError, match="begins a second"):
        trainer.train()

    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="1 process in a run of 2 ranks"):
        slurmft.protect(trainer)
    monkeypatch.setattr(support.metadata, "version", lambda _: "6.0.0")
    support.check_version.cache_clear()
    with pytest.raises(InputError, match=r"not know transformers 6\.0\.0: install 'transformers>="):
        slurmft.protect(trainer)


def test_outside_a_run_protect_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = hf_training.make(tmp_path, max_steps=1, auto_find_batch_size=True)
    before = dict(vars(trainer)), Trainer.train
    slurmft.protect(trainer)
    assert (vars(trainer), Trainer.train) == before
    trainer.train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lines.jsonl", "output"]


def test_a_run_that_the_first_version_stored_resumes(lives):
    lives.begin_from("transformers-v1")
    found = lives.run(script(max_steps=6))
    assert lives.starts == [5] and found["counters"]["global_step"] == 6
    assert [entry["step"] for entry in found["history"]] == [0, 3, 4, 6, 6, 6]
