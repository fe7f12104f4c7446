"""Compiles the trainer's layer in a zygote, so that a worker forked from it finds the graphs ready.

Every layer of every pipeline stage has the same graphs. torch.compile keeps them with the layer's
code, and uses them for a worker's own layers only where its guards find no difference.
"""

import gc
import sys
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch.distributed.device_mesh import DeviceMesh

from slurmft.config import Config
from slurmft.torch_private import compiler
from slurmft.train.parallelize import allocate, build


def rehearse(config: Config) -> None:
    compiler.import_compiler()
    # Running a layer would start OpenMP's threads or, in a CUDA build, autograd's, even with no
    # GPU. Neither survives a fork.
    if torch.version.cuda or torch.get_num_threads() > 1:
        return
    excepthook, deterministic = sys.excepthook, torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(deterministic or config.train.deterministic)
    dist.init_process_group(compiler.fake_backend(), store=dist.HashStore(), rank=0, world_size=1)
    with compiler.without_helpers():
        _run_one_layer(config)
    dist.destroy_process_group()
    sys.excepthook = excepthook
    torch.use_deterministic_algorithms(deterministic)
    if config.parallel.tp > 1:  # Its graphs name their group, so only the compiler stays warm.
        torch.compiler.reset()
    gc.collect()


def _run_one_layer(config: Config) -> None:
    device = torch.device("cpu")
    # The name keeps DTensor's caches from taking this mesh for one of a worker's.
    alone = DeviceMesh("cpu", [0], mesh_dim_names=("rehearsal",))
    mesh: Any = SimpleNamespace(device=device, pp_rank=0, tp=None, dp=alone)
    small = replace(
        config,
        model=replace(config.model, layers=1, vocab_size=1),
        parallel=replace(config.parallel, pp=1, stages_per_rank=1),
    )
    model, stages = build(small, mesh)
    allocate(model, device)
    tokens = torch.zeros(config.train.micro_batch, config.data.seq_len, dtype=torch.int64)
    stages[0](tokens).sum().backward()
    if config.train.validate_every_steps:
        with torch.no_grad():
            stages[0].eval()(tokens)
