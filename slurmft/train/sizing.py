"""Measures the real trainer for `slurmft plan`, with no memory and no other rank.

It reads a config as JSON on stdin, and prints what `slurmft.plan.memory.Sizing` describes. Shards
and the order of passes come from single ranks of the full layout, on torch's fake process group.
Activations come from one microbatch through a model of one layer, on fake tensors.
"""

import itertools
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from msgspec.structs import replace
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.module_tracker import ModuleTracker

from slurmft.config import Config
from slurmft.config.schema import Parallel
from slurmft.torch_private import optional
from slurmft.train.layout import microbatches
from slurmft.train.mesh import Mesh
from slurmft.train.model import Llama, Stage, rotary_table
from slurmft.train.parallelize import allocate, build
from slurmft.train.passes import Passes

ROUNDS = 4  # After this many rounds of pp microbatches a pipeline is full, and the rest repeat.


def measure(config: Config) -> dict[str, Any]:
    pp = config.parallel.pp
    # Of the middle ranks, the second has the most layers and the most microbatches in flight.
    places = sorted({0, min(1, pp - 1), pp - 1})
    return {**_trace(config), "ranks": [_rank(config, place) for place in places]}


@contextmanager
def _alone(parallel: Parallel, rank: int) -> Iterator[Mesh]:
    dist.init_process_group(
        "fake", store=optional.FakeStore(), rank=rank, world_size=parallel.world_size
    )
    try:
        yield Mesh(parallel, torch.device("cpu"))
    finally:
        dist.destroy_process_group()


def _build(config: Config, mesh: Mesh) -> tuple[Llama, dict[int, Stage]]:
    """Builds the model without the two costly parts: compiling, and a long rotary table."""
    train, data = replace(config.train, compile=False), replace(config.data, seq_len=1)
    return build(replace(config, train=train, data=data), mesh)


def _rank(config: Config, pp_rank: int) -> dict[str, Any]:
    """Measures this stage's first tensor and data parallel rank, whose shards are the largest."""
    parallel, train = config.parallel, config.train
    count = min(microbatches(config), ROUNDS * parallel.pp)
    rows = count * train.micro_batch * parallel.dp
    config = replace(config, train=replace(train, global_batch=rows))
    with _alone(parallel, pp_rank * parallel.tp) as mesh:
        _, stages = _build(config, mesh)
        order = _order(Passes(config, mesh, stages).schedule, pp_rank, count)

    def block(kind: str, *modules: Any) -> dict[str, Any]:
        own: list[Any] = [p for module in modules for p in module.parameters()]
        return {
            "kind": kind,
            "sharded": sum(parameter.to_local().numel() for parameter in own),
            "gathered": sum(p.numel() // (parallel.tp if p.ndim > 1 else 1) for p in own),
        }

    blocks = {
        index: [
            *([block("embedding", stage.embed_tokens)] if stage.embed_tokens else []),
            *(block("layer", layer) for layer in stage.layers),
            *([block("head", stage.norm, stage.lm_head)] if stage.lm_head else []),
        ]
        for index, stage in stages.items()
    }
    return {"pp_rank": pp_rank, "stages": blocks, "microbatches": count, "order": order}


def _order(schedule: Any, pp_rank: int, count: int) -> list[tuple[str, int]]:
    if schedule is None:
        return [("forward", 0), ("backward", 0)] * count
    names = {"FORWARD": "forward", "FULL_BACKWARD": "backward"}
    orders = optional.pipeline_orders(schedule)
    return [
        (names[action.computation_type.name], action.stage_index)
        for action in orders[pp_rank]
        if action and action.computation_type.name in names
    ]


class _Meter:
    """Makes every new tensor fake, and counts their bytes in spans from one `mark` to the next.

    DTensor plans with fake tensors of the whole shape. Those can be told from the rank's own only
    because this fake mode is entered for one operation at a time.
    """

    def __init__(self) -> None:
        self.spans: list[dict[str, int]] = []
        self._fake = optional.FakeTensorMode(allow_non_fake_inputs=True)
        self._live: dict[int, int] = {}
        self._bytes = self._start = self._peak = 0

    def mark(self, *_: Any) -> None:
        kept, peak = self._bytes - self._start, self._peak - self._start
        self.spans.append({"kept_bytes": kept, "peak_bytes": peak})
        self._start = self._peak = self._bytes

    def dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor then dispatches its local operations here.
        if func.__name__ in ("wait_tensor.default", "_wrap_tensor_autograd.default"):
            return args[0].detach()  # The real operators alias their input, but the fake ones copy.
        if optional.active_fake_mode():
            return func(*args, **kwargs)
        with self._fake:
            result = func(*args, **kwargs)
        given = {id(storage) for storage in _storages((args, kwargs))}
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self._peak = max(self._peak, self._bytes)
        return result

    def _free(self, key: int) -> None:
        self._bytes -= self._live.pop(key)


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    return [
        leaf.untyped_storage() for leaf in optional.tree_leaves(tree) if isinstance(leaf, Tensor)
    ]


class _Traced(Exception):
    pass


def _trace(config: Config) -> dict[str, Any]:
    """Meters the second microbatch, when the weights are gathered and gradients have memory."""
    rows = 3 * config.train.micro_batch
    config = replace(
        config,
        model=replace(config.model, layers=1),
        parallel=Parallel(tp=config.parallel.tp),
        train=replace(config.train, global_batch=rows),
    )
    meter, begun = _Meter(), itertools.count(1)

    def on_microbatch(*_: Any) -> None:
        meter.mark()
        if next(begun) == 3:
            raise _Traced

    def on_boundary(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not ModuleTracker().is_bw:  # not a recomputation
            meter.mark()
            inputs[0].register_hook(meter.mark)

    with _alone(config.parallel, 0) as mesh:
        model, stages = _build(config, mesh)
        stage: Any = stages[0]
        stage.register_forward_pre_hook(on_microbatch, prepend=True)
        for module in (stage.layers[0], stage.norm):
            module.register_forward_pre_hook(on_boundary, prepend=True)
        with optional.dispatch_mode(meter.dispatch), suppress(_Traced):
            allocate(model, mesh.device)
            stage.rotary = rotary_table(config.model, config.data.seq_len, mesh.device)
            tokens = torch.zeros(rows, config.data.seq_len, dtype=torch.int64)
            Passes(config, mesh, stages).train((tokens, tokens))
    first, second = meter.spans[1:6], meter.spans[6:]
    embedding, layer, head, layer_back, embedding_back = second
    return {
        "forward": {"embedding": embedding, "layer": layer},
        "backward": {"embedding": embedding_back, "layer": layer_back, "head": head},
        # Under tensor parallelism this gradient covers the whole vocabulary until it is reduced.
        "embedding_gradient_bytes": first[-1]["kept_bytes"] - embedding_back["kept_bytes"],
    }


if __name__ == "__main__":
    sizing = measure(msgspec.json.decode(sys.stdin.buffer.read(), type=Config))
    print(msgspec.json.encode(sizing).decode())
