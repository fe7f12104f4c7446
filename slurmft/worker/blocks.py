"""Finds the models in a state and their repeated blocks, and hooks into a block's passes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from slurmft.torch_private import optional, required
from slurmft.torch_private.optional import Undo


def models_in(value: Any, wrapped: bool = False) -> Iterator[nn.Module]:
    if isinstance(value, nn.DataParallel):
        return  # Its replicas would all call the original's blocks.
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from models_in(item, wrapped)
    elif isinstance(getattr(value, "submod", None), nn.Module):  # a pipeline stage of either kind
        yield value.submod
    elif isinstance(value, torch.optim.Optimizer) and not wrapped:
        # Its state and its groups have thousands of entries, and none is a model.
        held = [item for name, item in vars(value).items() if name not in ("state", "param_groups")]
        yield from models_in(held, wrapped=True)
    elif hasattr(value, "state_dict") and not wrapped:  # a wrapper such as DCP's AppState
        yield from models_in(getattr(value, "__dict__", None), wrapped=True)


def values_in(state: Mapping[str, Any]) -> Iterator[Any]:
    for value in state.values():
        yield from values_in(value) if isinstance(value, Mapping) else [value]


def tensors_in(state: Mapping[str, Any]) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, values_in(state)))


def blocks_in(models: list[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(block for model in models for block in _blocks_of(model)))


def _blocks_of(module: nn.Module) -> list[nn.Module]:
    """The items of the outermost lists of layers, or else the largest parts that never wait."""
    return _listed(module) or _local_parts(module)


def _listed(module: nn.Module) -> list[nn.Module]:
    if required.COMPILED in required.module_children(module):
        return []
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return _local_children(module)
    return [block for child in module.children() for block in _listed(child)]


def _local_parts(module: nn.Module) -> list[nn.Module]:
    """The largest parts of a module that have weights, are called, and gather no weights."""
    if next(module.parameters(), None) is None:
        return []
    if isinstance(module, nn.ModuleList | nn.ModuleDict) or any(
        isinstance(part, DistributedDataParallel | FullyShardedDataParallel)
        or (isinstance(part, FSDPModule) and part is not module)
        for part in module.modules()
    ):
        return _local_children(module)
    return [module]


def _local_children(module: nn.Module) -> list[nn.Module]:
    return [block for child in module.children() for block in _local_parts(child)]


def surround(block: nn.Module, begin: Callable[[], None], end: Callable[[Any], None]) -> Undo:
    """Calls `begin` and `end` around the block's passes, inside of FSDP and of earlier calls."""
    if isinstance(block, FSDPModule):
        # Hooks are safe here: an FSDP module cannot be copied, and the compiler skips these two.
        before = torch.compiler.disable(lambda _block, _args: begin())
        after = torch.compiler.disable(lambda _block, _args, output: end(output))
        first = block.register_forward_pre_hook(before)
        last = block.register_forward_hook(after, prepend=True)

        def unhook() -> None:
            first.remove()
            last.remove()

        return unhook
    call = optional.compiled_call(block)
    if not isinstance(call, _Call):
        optional.set_compiled_call(block, call := _Call(block))
    return call.add(begin, end)


class _Call:
    """Owns the callbacks around one block's calls.

    It is stored where `Module.compile` stores its code. Unlike hooks, that attribute is left out of
    a module's copies and pickles, and the compiler does not trace it.
    """

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._compiled = optional.compiled_call(block)
        self._plain = optional.plain_call(block)
        self._spans: list[tuple[Callable[[], None], Callable[[Any], None]]] = []

    def add(self, begin: Callable[[], None], end: Callable[[Any], None]) -> Undo:
        self._spans.append((begin, end))

        def remove() -> None:
            self._spans.remove((begin, end))
            if not self._spans and optional.compiled_call(self._block) is self:
                optional.set_compiled_call(self._block, self._compiled)

        return remove

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._compiled or self._plain
        # After a graph break, the compiler picks up whichever frame comes next, even this one.
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        for begin, _ in self._spans:
            begin()
        output = call(*args, **kwargs)
        for _, end in reversed(self._spans):
            end(output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for modules with a `__getstate__` of their own
