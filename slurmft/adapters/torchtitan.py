"""A checkpoint manager for torchtitan, which protects the Trainer that builds it.

It is torchtitan's own manager too, so that still writes and loads its checkpoints. Each call of
`should_continue_training` ends one step and begins the next.
"""

# ruff: noqa: E402

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from slurmft.adapters.support import check_rate, check_version, refuse

check_version("torchtitan")  # Another version lacks what is imported and subclassed below.

from torchdata.stateful_dataloader import StatefulDataLoader
from torchtitan.components import checkpointer
from torchtitan.distributed import utils as distributed

from slurmft.adapters import protection
from slurmft.adapters.attributes import numbered
from slurmft.adapters.steps import Part, Steps, WentBack, number

Stock = Callable[..., Any]


class CheckpointManager(checkpointer.CheckpointManager):
    """Outside `slurmft run` it is just torchtitan's."""

    @dataclass(kw_only=True, slots=True)
    class Config(checkpointer.CheckpointManager.Config):
        lazy: bool = False
        """As for a slurmft.Worker."""

    def __init__(self, config: Config, *, states: dict[str, Any], **parts: Any) -> None:
        super().__init__(config, states=states, **parts)
        if protection.is_under_run():
            trainer, loader = states["train_state"], parts["dataloader"]
            kind = f"a loader that is a {type(loader).__name__} and no StatefulDataLoader"
            refuse("torchtitan", {kind: not isinstance(loader, StatefulDataLoader)})
            stock = trainer.train
            trainer.train = lambda: _Training(trainer, config.lazy).run(stock)


class _Training:
    """Owns the current step's gradient norm, which is the same on all ranks."""

    def __init__(self, trainer: Any, lazy: bool) -> None:
        self._trainer, self._steps = trainer, Steps(lazy)
        self._norm: Any = 0.0

    def run(self, stock: Stock) -> None:
        with self._steps as steps:
            steps.wrap(self._trainer.checkpointer, "load", self._start)
            while True:
                try:
                    stock()
                    return
                except WentBack:
                    pass

    def _start(self, stock: Stock, step: int = -1) -> None:
        trainer, steps, manager = self._trainer, self._steps, self._trainer.checkpointer
        if steps.is_entered:
            return
        if manager.enable and step == -1:
            steps.wrap(manager, "_find_load_step", self._choose_checkpoint)
        stock(step)
        # torchtitan's subclass pickles its state. This loader is the same one, less those methods.
        loader = object.__new__(StatefulDataLoader)
        object.__setattr__(loader, "__dict__", vars(trainer.dataloader))
        steps.replace(trainer, "dataloader", loader)
        steps.follow(loader)
        steps.state.update(
            **numbered("model", trainer.model_parts),
            **numbered("optimizer", trainer.optimizers.optimizers),
            **numbered("scheduler", trainer.lr_schedulers.schedulers),
            trainer=Part(trainer.state_dict, trainer.load_state_dict),
        )
        steps.wrap(trainer, "should_continue_training", self._turn)
        steps.wrap(trainer, "train_step", self._train_step)
        steps.wrap(trainer, "forward_backward_step", self._note_loss)
        steps.wrap(distributed, "clip_grad_norm_", self._note_norm)
        steps.wrap(trainer.metrics_processor.logger, "log", self._log_later)
        steps.wrap(manager, "save", self._save)
        if trainer.config.validator.enable:
            steps.wrap(trainer.validator, "validate", self._validate)
        steps.enter(trainer.device, trainer.config.training.mixed_precision_param != "float32")
        if steps.worker.step and trainer.config.lr_scheduler.total_steps is None:
            advice = "set lr_scheduler.total_steps to the old number of steps, or to the new one"
            check_rate(trainer.lr_schedulers.schedulers[0], advice)

    def _choose_checkpoint(self, stock: Stock) -> int:
        newest = stock()
        path = self._trainer.checkpointer._create_checkpoint_id(newest) if newest >= 0 else None
        chosen = self._steps.note.checkpoint(path)
        return int(chosen.rpartition("-")[2]) if chosen else -1

    def _turn(self, stock: Stock) -> bool:
        self._steps.end()
        if not stock():
            self._steps.close()
            return False
        self._steps.begin(self._trainer.config.training.steps - self._trainer.step)
        return True

    def _train_step(self, stock: Stock, batches: Iterator[Any]) -> None:
        trainer, steps = self._trainer, self._steps
        count, training = trainer.gradient_accumulation_steps, trainer.config.training
        while steps.must_skip:
            for _ in range(count * trainer.num_pipeline_parallel_microbatches):
                next(batches)
            steps.skipped += 1
        replicas = trainer.parallel_dims.dp_replicate * trainer.parallel_dims.dp_shard
        tokens = count * training.local_batch_size * replicas * training.seq_len
        steps.add(tokens=tokens, flops=tokens * trainer.metrics_processor.num_flops_per_token)
        self._norm = 0.0
        try:
            stock(self._timed(batches))
        except RuntimeError as error:  # torchtitan gives up at a NaN in a step that it logs.
            if "not finite" not in str(error) or not steps.checks_loss:
                raise
            steps.end_as_not_finite()

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._steps.waiting_for_data():
                batch = next(batches)
            yield batch

    def _note_loss(self, stock: Stock, **given: Any) -> Any:
        loss, dims = stock(**given), self._trainer.parallel_dims
        if not dims.pp_enabled or self._trainer.pp_has_last_stage:
            # Each rank's loss is divided by the tokens of all.
            self._steps.add(loss=loss.detach() * (dims.dp_replicate * dims.dp_shard * dims.cp))
        return loss

    def _note_norm(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        self._norm = stock(*args, **kwargs)
        self._steps.set(grad_norm=self._norm)
        return self._norm

    def _log_later(self, stock: Stock, metrics: dict[str, Any], step: int) -> None:
        line = dict(metrics)
        self._steps.log_later(lambda: stock(line, step))

    def _save(self, stock: Stock, step: int, last_step: bool = False) -> Any:
        if not self._trainer.checkpointer._should_save(step, last_step):
            return False
        self._end_if_not_finite()
        with self._steps.section("saving"):
            return stock(step, last_step)

    def _validate(self, stock: Stock, *args: Any) -> Any:
        self._end_if_not_finite()
        with self._steps.section("validation"):
            return stock(*args)

    def _end_if_not_finite(self) -> None:
        if self._steps.checks_loss and not math.isfinite(number(self._norm)):
            self._steps.end_as_not_finite()
