"""Finds the parameters that data parallelism keeps equal between ranks.

Only DDP's and FSDP2's own process groups count as proof. A plain tensor may differ between ranks by
design, and so may one that tensor parallelism replicates, since each rank computes its gradient.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from slurmft.torch_private import optional, required

Ranks = tuple[int, ...]

_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook")  # Others may let replicas drift.


class Sharded(NamedTuple):
    """Parameters that FSDP2 gathers and reduces together."""

    group: optional.FsdpGroup
    gatherers: Ranks  # the ranks that get the same gathered copy
    replicas: Ranks  # the ranks that hold the same shard
    peers: Ranks  # the ranks whose gradients are averaged


class Replicated(NamedTuple):
    ddp: Any
    parameters: list[nn.Parameter]
    replicas: Ranks


def find_sharded(modules: list[nn.Module]) -> list[Sharded]:
    ranks_of = functools.cache(_ranks)
    peers_of = functools.cache(lambda mesh: tuple(sorted(mesh.mesh.flatten().tolist())))
    return [
        Sharded(
            group,
            ranks_of(group.shard_group),
            ranks_of(group.replicate_group),
            peers_of(group.mesh),
        )
        for group in (optional.fsdp_groups(modules) if modules else ())
    ]


def find_replicated(modules: list[nn.Module]) -> list[Replicated]:
    return [
        Replicated(
            ddp,
            [p for p in optional.ddp_parameters(ddp) if p.requires_grad],
            _ranks(ddp.process_group),
        )
        for ddp in modules
        if isinstance(ddp, DistributedDataParallel)
        and all(
            str(getattr(hook, "__module__", "")).endswith(_AVERAGING_HOOKS)
            for hook in optional.ddp_hooks(ddp)
        )
    ]


def local(tensor: Tensor) -> Tensor:
    return required.local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether its bits can be read directly. A subclass may have none, or wait for a collective."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_meta


def _ranks(group: Any) -> Ranks:
    return () if group is None else tuple(dist.get_process_group_ranks(group))
