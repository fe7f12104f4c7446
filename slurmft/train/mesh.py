"""A rank's place: its device, and its process groups.

Ranks count through tp fastest, then pp, then dp, so a tensor-parallel group stays within a host.
"""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from slurmft.config import Config
from slurmft.config.schema import Parallel
from slurmft.errors import InputError


class Mesh:
    """Owns this rank's process groups. An axis of size 1 has none, except for FSDP's "shard"."""

    def __init__(self, parallel: Parallel, device: torch.device) -> None:
        self.device = device
        self.dp_rank, within = divmod(dist.get_rank(), parallel.pp * parallel.tp)
        self.pp_rank, self.tp_rank = divmod(within, parallel.tp)
        shards = parallel.dp // parallel.dp_replicas
        self.replica, shard = divmod(self.dp_rank, shards)
        axes = {
            "replica": (parallel.dp_replicas, self.replica),
            "shard": (shards, shard),
            "pp": (parallel.pp, self.pp_rank),
            "tp": (parallel.tp, self.tp_rank),
        }
        axes = {name: axis for name, axis in axes.items() if axis[0] > 1 or name == "shard"}
        sizes, place = zip(*axes.values(), strict=True)
        ranks = torch.arange(parallel.world_size).view(sizes)

        # init_device_mesh would ignore the timeout, and walk through every other rank's groups.
        self.groups: dict[str, Any] = {
            name: dist.new_group(
                ranks[(*place[:axis], slice(None), *place[axis + 1 :])].tolist(),
                timeout=timedelta(seconds=parallel.timeout_seconds),
                use_local_synchronization=True,
                group_desc=name,
            )
            for axis, name in enumerate(axes)
        }
        whole = DeviceMesh.from_group(
            list(self.groups.values()), device.type, ranks, mesh_dim_names=tuple(axes)
        )
        self.dp = whole["replica", "shard"] if "replica" in axes else whole["shard"]
        self.tp = whole["tp"] if "tp" in axes else None

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Sums over all ranks, axis by axis: a communicator of the whole world is slow to start."""
        total = values.to(torch.float64, copy=True)
        for group in self.groups.values():
            if group.size() > 1:
                dist.all_reduce(total, group=group)
        return total


def connect(config: Config) -> Mesh:
    """Joins the other ranks, as torchrun's variables say. One process needs no variables."""
    parallel = config.parallel
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size != parallel.world_size:
        raise InputError(
            f"parallel.tp x pp x dp is {parallel.world_size} ranks, but {world_size} were started: "
            "start the trainer with `slurmft run`"
        )
    if config.train.deterministic:  # NCCL and cuBLAS read these once, when they start
        os.environ.update(NCCL_ALGO="Ring", NCCL_NVLS_ENABLE="0", CUBLAS_WORKSPACE_CONFIG=":4096:8")
        torch.use_deterministic_algorithms(True)
    device = _choose_device(config.train.device)
    alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        timeout=timedelta(seconds=parallel.timeout_seconds),
        **({} if "RANK" in os.environ else alone),
    )
    return Mesh(parallel, device)


def _choose_device(choice: str) -> torch.device:
    if choice == "cpu" or (choice == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    gpus, local_ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if gpus < local_ranks:
        raise InputError(
            f"this host runs {local_ranks} ranks but shows {gpus} GPUs, and each rank needs its "
            "own: check the allocation and CUDA_VISIBLE_DEVICES, lower cluster.ranks_per_host, "
            "or set train.device=cpu"
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device
