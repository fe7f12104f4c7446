"""Takes a rank's batch through its stages in microbatches: by a pipeline schedule, or in turn."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import loss_parallel

from slurmft.config import Config
from slurmft.torch_private import optional
from slurmft.train.layout import microbatches
from slurmft.train.mesh import Mesh
from slurmft.train.model import Stage
from slurmft.train.parallelize import DTYPES

Batch = tuple[Tensor, Tensor] | None  # ranks in the middle of a pipeline read no data


class Passes:
    """Owns the pipeline schedule, if there is one.

    Both methods return this rank's share of the global batch's mean loss: the shares add up.
    """

    def __init__(self, config: Config, mesh: Mesh, stages: dict[int, Stage]) -> None:
        self._config, self._mesh, self._stages = config, mesh, stages
        self._microbatches = microbatches(config)
        self._sharded = [
            module
            for stage in stages.values()
            for module in stage.modules()
            if isinstance(module, FSDPModule)
        ]
        self.schedule = self._pipeline() if config.parallel.pp > 1 else None

    def train(self, batch: Batch) -> Tensor:
        """Leaves the global batch's mean gradient on the parameters."""
        return self._run(batch, training=True)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        loss = self._run(batch, training=False)
        for module in self._sharded:  # No backward pass has resharded them.
            module.reshard()
        self._set_mode(training=True)  # A snapshot keeps the layers' modes, but not the stages'.
        return loss

    def _set_mode(self, training: bool) -> None:
        for stage in self._stages.values():
            if stage.training != training:
                stage.train(training)

    def _run(self, batch: Batch, training: bool) -> Tensor:
        parallel, device = self._config.parallel, self._mesh.device
        self._set_mode(training)
        tensors = [tensor.to(device, non_blocking=True) for tensor in batch or ()]
        if isinstance(self.schedule, Schedule1F1B):
            for module in self._sharded:  # Gather the weights while the pipeline fills.
                module.unshard(async_op=True)
        losses: list[Tensor] = []
        context: AbstractContextManager = loss_parallel() if parallel.tp > 1 else nullcontext()
        with context:
            if self.schedule is None:
                losses = self._accumulate(tensors[0], tensors[1], training)
            else:
                (self.schedule.step if training else self.schedule.eval)(
                    *(tensors[:1] if self._mesh.pp_rank == 0 else ()),
                    target=tensors[1] if self._mesh.pp_rank == parallel.pp - 1 else None,
                    losses=losses,
                    return_outputs=False,
                )
        if not losses:
            return torch.zeros((), dtype=torch.float64, device=device)
        return torch.stack(losses).detach().double().sum() / (parallel.dp * parallel.tp)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.flatten(0, 1).float()
        if self._mesh.tp is not None:  # each rank keeps its slice of the vocabulary
            logits = DTensor.from_local(logits, self._mesh.tp, [Shard(1)])
        loss = F.cross_entropy(logits, targets.flatten())
        return (loss.to_local() if isinstance(loss, DTensor) else loss) / self._microbatches

    def _accumulate(self, inputs: Tensor, targets: Tensor, training: bool) -> list[Tensor]:
        stage: Any = self._stages[0]
        reshards = not self._config.parallel.keep_gathered
        size = self._config.train.micro_batch
        losses = []
        for index, (x, y) in enumerate(zip(inputs.split(size), targets.split(size), strict=True)):
            last = index == self._microbatches - 1
            stage.set_is_last_backward(last or reshards)
            stage.set_reshard_after_backward(last or reshards)
            stage.set_requires_gradient_sync(last or reshards)
            stage.set_requires_all_reduce(last)  # Replicas need only one reduction a step.
            loss = self._loss(stage(x), y)
            if training:
                loss.backward()
            losses.append(loss.detach())
        return losses

    def _pipeline(self) -> Schedule1F1B | ScheduleInterleaved1F1B:
        """The schedules themselves hold back FSDP's reduction until a stage's last backward."""
        model, parallel, train = self._config.model, self._config.parallel, self._config.train
        count = parallel.pp * parallel.stages_per_rank
        rows, seq_len = train.micro_batch, self._config.data.seq_len

        # Without these shapes, torch would find them by an extra pass in each process's first step.
        like: dict[str, Any] = {"device": "meta", "dtype": DTYPES[train.dtype]}
        tokens = torch.empty(rows, seq_len, device="meta", dtype=torch.int64)
        hidden = torch.empty(rows, seq_len // parallel.tp, model.dim, **like).requires_grad_()
        logits = torch.empty(rows, seq_len, model.vocab_size // parallel.tp, **like)
        group = self._mesh.groups["pp"]
        stages: list[Any] = [
            PipelineStage(
                stage,
                index,
                count,
                self._mesh.device,
                input_args=(tokens if index == 0 else hidden,),
                output_args=(logits.requires_grad_() if index == count - 1 else hidden,),
                group=group,
            )
            for index, stage in self._stages.items()
        ]
        # NCCL needs all of a group in its first call, and a schedule's calls are between pairs.
        torch.distributed.all_reduce(torch.zeros(1, device=self._mesh.device), group=group)
        if len(stages) == 1:
            return Schedule1F1B(stages[0], self._microbatches, self._loss, scale_grads=False)
        schedule = ScheduleInterleaved1F1B(
            stages, self._microbatches, self._loss, scale_grads=False
        )
        try:
            optional.gather_once(schedule, self._mesh.pp_rank)
        except optional.ERRORS as error:
            print(f"slurmft: with this torch, weights are gathered more often: {error}")
        return schedule
