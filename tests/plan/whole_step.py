"""What the planner's estimate stands in for: one rank's whole step, with every tensor counted.

It is too slow for the command. To compare the two on any config:

    python -m tests.plan.whole_step llama3-70b [key=value...]
"""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch
from torch.distributed.pipelining import PipelineStage, schedules
from torch.distributed.tensor import _redistribute
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from slurmft.config import Config
from slurmft.plan import memory
from slurmft.torch_private import optional
from slurmft.train import sizing
from slurmft.train.model import rotary_table
from slurmft.train.optimizer import ShardedAdamW
from slurmft.train.parallelize import allocate
from slurmft.train.passes import Passes


def forget_meshes():
    """DTensor's caches would hand an equal mesh's destroyed groups to the next rank built."""
    _clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()


def estimates(config):
    forget_meshes()
    sizes = msgspec.convert(sizing.measure(config), memory.Sizing)
    return {rank.pp_rank: sum(memory.peak(config, sizes, rank).values()) for rank in sizes.ranks}


def counted_bytes(config, pp_rank):
    forget_meshes()
    meter, resize, agreed = sizing._Meter(), torch.UntypedStorage.resize_, torch.ones(1)

    def on_resize(storage, nbytes):  # how FSDP frees gathered weights, unseen by the dispatcher
        if id(storage) in meter._live:
            meter._bytes += nbytes - meter._live[id(storage)]
            meter._live[id(storage)] = nbytes
        return resize(storage, nbytes)

    def exchange(operations, desc=None):  # like a real backend's, the work holds its tensors
        return [SimpleNamespace(wait=list(operations).clear)]

    vote = {  # the fake group receives nothing, so the stages could not agree on static shapes
        "_warmup_forward_vote": lambda *_, **__: agreed,
        "_warmup_backward_result": lambda *_, **__: SimpleNamespace(item=lambda: 1),
    }
    with (
        sizing._alone(config.parallel, pp_rank * config.parallel.tp) as mesh,
        mock.patch.object(torch.UntypedStorage, "resize_", on_resize),
        mock.patch.object(schedules, "_batch_p2p", exchange),
        mock.patch("torch.random.fork_rng", lambda **_: nullcontext()),
        mock.patch.multiple(PipelineStage, **vote),
    ):
        model, stages = sizing._build(config, mesh)
        passes = Passes(config, mesh, stages)
        rows, seq_len = config.train.global_batch // config.parallel.dp, config.data.seq_len
        with optional.dispatch_mode(meter.dispatch):
            allocate(model, mesh.device)
            rotary = rotary_table(config.model, seq_len, mesh.device)
            for stage in stages.values():
                stage.rotary = rotary
            optimizer = ShardedAdamW(model, config.model.tie_embeddings)
            tokens = torch.zeros(rows, seq_len, dtype=torch.int64)
            passes.train((tokens, tokens))
            optimizer.zero_grad()
            meter.mark()
    return meter.spans[0]["peak_bytes"]


if __name__ == "__main__":
    config = memory.fullest_phase(Config.load(*sys.argv[1:]))
    for pp_rank, estimate in estimates(config).items():
        counted = counted_bytes(config, pp_rank)
        print(f"pipeline rank {pp_rank}: {counted:,} bytes, estimate {estimate / counted - 1:+.1%}")
