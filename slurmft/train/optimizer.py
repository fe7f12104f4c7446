"""AdamW, and clipping by the norm of the whole model's gradient."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim.adamw import adamw

from slurmft.config.llama import HEAD
from slurmft.config.schema import Train
from slurmft.torch_private import required
from slurmft.train.mesh import Mesh
from slurmft.train.parallelize import zeros_like


class ShardedAdamW(torch.optim.AdamW):
    """torch's fused AdamW and its state, with the kernel given each rank's plain shards.

    Given DTensors, its first call would spend longer planning than the rest of a restart's first
    step takes. The moments exist from the start, so a restore has only to fill them.
    """

    def __init__(self, model: nn.Module, tied: bool = False) -> None:
        self._copy = dict(model.named_parameters()).get(HEAD) if tied else None
        matrices, gains = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        super().__init__([{"params": matrices}, {"params": gains}], fused=True)
        for parameter in matrices + gains:
            self.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": zeros_like(parameter, parameter.device),
                "exp_avg_sq": zeros_like(parameter, parameter.device),
            }

    def configure(self, train: Train, lr: float) -> None:
        """Called at every step, so that the config wins over what a checkpoint restored."""
        betas = (train.beta1, train.beta2)
        for group, decay in zip(self.param_groups, (train.weight_decay, 0.0), strict=True):
            group.update(lr=lr, betas=betas, eps=train.eps, weight_decay=decay)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            states = [self.state[parameter] for parameter in group["params"]]
            adamw(
                _shards(group["params"]),
                _gradients(group),
                _shards(state["exp_avg"] for state in states),
                _shards(state["exp_avg_sq"] for state in states),
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
            )

    @torch.no_grad()
    def squared_norm_share(self, mesh: Mesh) -> Tensor:
        """This rank's part of the squared gradient norm. A value that has copies counts once."""
        counted = ([p.grad for p in g["params"] if p is not self._copy] for g in self.param_groups)
        matrices, gains = (get_total_norm(_shards(each)).double() ** 2 for each in counted)
        # Multiply by zero and do not branch, so that a NaN in any copy still shows.
        return (matrices + gains * (mesh.tp_rank == 0)) * (mesh.replica == 0)

    @torch.no_grad()
    def clip(self, norm: Tensor, limit: float) -> None:
        gradients = [gradient for group in self.param_groups for gradient in _gradients(group)]
        required.foreach_multiply(torch)(gradients, (limit / (norm + 1e-6)).clamp(max=1.0))


def _shards(tensors: Iterable[Any]) -> list[Tensor]:
    return [tensor.to_local() for tensor in tensors]


def _gradients(group: dict[str, Any]) -> list[Tensor]:
    return _shards(parameter.grad for parameter in group["params"])
