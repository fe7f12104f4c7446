"""A Trainer with accumulation, dropout, evaluation, a best model and callbacks that have state."""

import json
import os
import sys
from pathlib import Path

import torch
from transformers import (
    EarlyStoppingCallback,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from tests.adapters import trainings


class Mean:
    def __init__(self):
        self.total, self.count = 0.0, 0


class Meddler(TrainerCallback):
    """Changes the training from its hooks, so a hook that is repeated or left out would show."""

    def __init__(self):
        self.events, self.norms = [], Mean()

    def on_train_begin(self, args, state, control, model, **_):
        self.average = torch.zeros_like(model.get_output_embeddings().weight)

    def on_epoch_begin(self, args, state, control, model, **_):
        self.events.append(("epoch", state.global_step, torch.rand(()).item()))
        for module in model.modules():
            if hasattr(module, "attention_dropout"):
                module.attention_dropout *= 1.5

    def on_step_end(self, args, state, control, model, **_):
        self.average.lerp_(model.get_output_embeddings().weight.detach(), 0.5)
        self.norms.total += self.average.norm().item()
        self.norms.count += 1

    def on_evaluate(self, args, state, control, **_):
        self.events.append(("evaluation", state.global_step, torch.rand(()).item()))

    def on_epoch_end(self, args, state, control, **_):
        self.events.append(("end", state.global_step, state.epoch))


class Lines(PrinterCallback):
    """Stands where TensorBoard would."""

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "train_loss" not in logs:
            with Path(args.output_dir).with_name("lines.jsonl").open("a") as file:
                print(json.dumps([state.global_step, _untimed(logs)]), file=file)


def make(folder, *, kind="full", count=22, stream=False, callbacks=(), **changes):
    """With `count` at 22 on one rank, an epoch is 11 batches: three updates of 3, and one of 2."""
    settings = {
        "output_dir": str(Path(folder, "output")),
        "use_cpu": not torch.cuda.is_available(),
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "num_train_epochs": 3,
        "learning_rate": 0.02,
        "warmup_steps": 2,
        "logging_steps": 3,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "save_total_limit": 2,
        "eval_on_start": True,
        "metric_for_best_model": "loss",
        "include_num_input_tokens_seen": "all",
        "disable_tqdm": True,
        "report_to": "none",
    } | changes
    model, data, held_out = (
        trainings.tiny_llama(),
        trainings.samples(count),
        trainings.samples(5, 1),
    )
    options = {"callbacks": [Meddler(), EarlyStoppingCallback(99), Lines(), *callbacks]}
    if kind == "full":
        data = trainings.Stream(data) if stream else data
        arguments = TrainingArguments(**settings)
        return Trainer(model, arguments, train_dataset=data, eval_dataset=held_out, **options)

    from datasets import Dataset
    from peft import LoraConfig
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = models.WordLevel({str(token): token for token in range(trainings.VOCABULARY)}, "0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="2")
    rows = ([{"input_ids": row["input_ids"].tolist()} for row in part] for part in (data, held_out))
    options["train_dataset"], options["eval_dataset"] = map(Dataset.from_list, rows)
    options["peft_config"] = LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear")
    arguments = SFTConfig(**settings, bf16=False)
    return SFTTrainer(model, arguments, processing_class=tokenizer, **options)


def outcome(trainer, output):
    state, folder = trainer.state, Path(trainer.args.output_dir)
    meddler, stopper = (
        next(found for found in trainer.callback_handler.callbacks if isinstance(found, kind))
        for kind in (Meddler, EarlyStoppingCallback)
    )
    names = ("epoch", "global_step", "num_input_tokens_seen", "total_flos", "best_metric")
    trainer.accelerator.wait_for_everyone()
    return {
        "weights": trainings.digest(trainer.model.parameters()),
        "moments": trainings.optimizer_state(trainer.optimizer),
        "schedule": (trainer.lr_scheduler.last_epoch, trainer.lr_scheduler.get_last_lr()),
        "counters": {name: getattr(state, name) for name in names},
        "best": state.best_model_checkpoint and Path(state.best_model_checkpoint).name,
        "history": list(map(_untimed, state.log_history)),
        "train_loss": output.training_loss,
        "callbacks": (meddler.events, vars(meddler.norms), stopper.state()),
        "generator": trainings.digest([torch.get_rng_state()]),
        "files": trainings.files_in(folder),
        "lines": folder.with_name("lines.jsonl").read_text().splitlines(),
    }


def _untimed(logs):
    return {name: v for name, v in logs.items() if not name.endswith(("runtime", "per_second"))}


if __name__ == "__main__":
    _, folder, kind, *options = sys.argv
    count = 22 * int(os.environ["WORLD_SIZE"])
    trainer = make(folder, kind=kind, count=count, load_best_model_at_end=kind == "full")
    if "protect" in options:
        import slurmft

        slurmft.protect(trainer)
    trainings.write_result(folder, outcome(trainer, trainer.train()))
