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

_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook")  # others may let replicas drift on purpose


class Sharded(NamedTuple):
    """Parameters that FSDP2 gathers and reduces together."""

    group: optional.FsdpGroup
    gatherers: Ranks  # who all get the same gathered copy
    replicas: Ranks  # who all hold the same shard
    peers: Ranks  # whose gradients are averaged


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
    """Other subclasses and layouts have no bits of their own to read, or would start to wait."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_meta


def _ranks(group: Any) -> Ranks:
    return () if group is None else tuple(dist.get_process_group_ranks(group))
