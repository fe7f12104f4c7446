"""Builds a rank's part of the model, applying parallelism to the plain modules from outside.

Everything happens on the meta device, and nothing wraps a module, so names stay as they are.
"""

import warnings
from functools import partial
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

from slurmft.config import Config
from slurmft.torch_private import required
from slurmft.train.layout import stage_layers
from slurmft.train.mesh import Mesh
from slurmft.train.model import Llama, Stage, rotary_table

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def build(config: Config, mesh: Mesh) -> tuple[Llama, dict[int, Stage]]:
    """This rank's parameters, still without memory, and its stages by their pipeline index."""
    pp = config.parallel.pp
    layers = stage_layers(config.model.layers, pp * config.parallel.stages_per_rank)
    mine, final = range(mesh.pp_rank, len(layers), pp), len(layers) - 1
    with torch.device("meta"):
        model = Llama(config.model, [i for s in mine for i in layers[s]], 0 in mine, final in mine)
    rotary = rotary_table(config.model, config.data.seq_len, mesh.device)
    stages = {s: Stage(model, layers[s], s == 0, s == final, rotary) for s in mine}
    for stage in stages.values():
        if mesh.tp is not None:
            _split_tensors(stage, mesh.tp)
        for layer in stage.layers:
            if config.train.compile:
                layer.forward = torch.compile(layer.forward, fullgraph=True, dynamic=False)
            # The order matters: torch 2.13 cannot compile a checkpoint of tensor-parallel code.
            if config.train.activation_checkpointing:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        _shard(stage, config, mesh.dp)
    return model, stages


def allocate(model: Llama, device: torch.device) -> None:
    """`to_empty`, without the plan that DTensor would make for each shape at every restart."""
    required.module_apply(model)(partial(zeros_like, device=device))


@torch.no_grad()
def zeros_like(like: Any, device: torch.device) -> DTensor:
    local = like.to_local()
    shard = torch.zeros(local.shape, dtype=local.dtype, device=device)
    return DTensor.from_local(
        shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def _split_tensors(stage: Stage, tp: DeviceMesh) -> None:
    """Megatron's plan. Between blocks, each rank holds its slice of the sequence."""
    sequence, whole = Shard(1), Replicate()
    plan: dict[str, ParallelStyle] = {}
    if stage.embed_tokens is not None:
        plan["embed_tokens"] = RowwiseParallel(input_layouts=whole, output_layouts=sequence)
    if stage.layers:
        plan |= {
            "layers.*.*_layernorm": SequenceParallel(),
            "layers.*.self_attn": PrepareModuleInput(
                input_layouts=(sequence, None), desired_input_layouts=(whole, None)
            ),
            "layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
            "layers.*.self_attn.o_proj": RowwiseParallel(output_layouts=sequence),
            "layers.*.mlp": PrepareModuleInput(input_layouts=sequence, desired_input_layouts=whole),
            "layers.*.mlp.gate_proj": ColwiseParallel(),
            "layers.*.mlp.up_proj": ColwiseParallel(),
            "layers.*.mlp.down_proj": RowwiseParallel(output_layouts=sequence),
        }
    if stage.lm_head is not None:
        plan |= {"norm": SequenceParallel(), "lm_head": ColwiseParallel(input_layouts=sequence)}
    parallelize_module(stage, tp, plan, src_data_rank=None)
    if stage.embed_tokens is not None:
        # Its output is a collective still in flight. A compiled layer that is given one silently
        # passes no gradient back, so the embedding would never learn. A copy is a plain tensor.
        stage.embed_tokens.register_forward_hook(lambda _module, _inputs, output: output.clone())


def _shard(stage: Stage, config: Config, dp: DeviceMesh) -> None:
    """FSDP runs even on one rank: it is what keeps fp32 weights and gradients behind bf16."""
    precision = MixedPrecisionPolicy(
        param_dtype=DTYPES[config.train.dtype],
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,  # the rotary table stays fp32
    )
    # Tensor parallelism's outputs are views, which is a hazard only to code that changes them.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    shard = partial(fully_shard, mesh=dp, mp_policy=precision)
    for layer in stage.layers:
        shard(layer, reshard_after_forward=not config.parallel.keep_gathered)
    if stage.norm is not None and stage.lm_head is not None:
        shard([stage.norm, stage.lm_head], reshard_after_forward=False)  # backward starts here
    shard(stage)  # The root keeps the embedding, which is used first and gets its gradient last.
