"""Records what a walk has read from modules, optimizers and tensors, for a `Witness` to check.

While the facts hold, the walk would find the same again, and need not be made. Whatever cannot
be recorded raises KeyError, and is then walked every time.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from operator import itemgetter
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from slurmft.checkpoint import objects, tensors
from slurmft.checkpoint._copy import Witness, descendants, unwrap
from slurmft.torch_private import required

MOST_WALKS_UNRECORDED = 64
_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, list, tuple, set})

Pick = Callable[[list[Any]], Any]
T = TypeVar("T")


class Recording(Generic[T]):
    """Owns what was recorded of the last walk. Recording costs more than a walk, so it is done
    ever more rarely while the state keeps changing."""

    def __init__(self) -> None:
        self.last: T | None = None
        self._misses = 0

    def on_hit(self) -> None:
        self._misses = 0

    def on_miss(self, record: Callable[[], T]) -> None:
        self.last = None
        self._misses += 1
        if self._misses.bit_count() == 1 or self._misses % MOST_WALKS_UNRECORDED == 0:
            with suppress(KeyError):
                self.last = record()


def pick(witness: Witness, wanted: list[Any]) -> Pick:
    """What gets a sequence of these objects from all that the witness has found."""
    numbers = witness.numbers(wanted)
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))


def of_containers(witness: Witness, containers: list[Any], loose: Collection[Any] = ()) -> None:
    if not _CONTAINERS.issuperset(map(type, containers)):
        raise KeyError("a container of another class may compute its items")
    witness.items(containers, loose)


def of_modules(
    witness: Witness, root: nn.Module, tables: tuple[str, ...], fields: tuple[str, ...] = ()
) -> list[nn.Module]:
    """Records each module's children, the items of its `tables`, and its `fields`."""
    tables = (required.MODULE_CHILDREN, *tables)
    names = (*tables, *fields)
    modules = descendants(root, required.MODULE_CHILDREN, True)[0]
    # A name may also be a property, or be passed on to a wrapped module.
    computed = {
        kind: [name for name in names if name != "state_dict" and hasattr(kind, name)]
        for kind in set(map(type, modules))
    }
    for module in modules:
        witness.attributes([module], "__dict__")
        witness.lookups([own := vars(module)], names)
        for name in {*computed[type(module)], *(name for name in tables if name not in own)}:
            witness.attributes([module], name)
        of_containers(witness, [getattr(module, name) for name in tables])
    return modules


def of_optimizer(witness: Witness, optimizer: Optimizer) -> list[Tensor]:
    """Records its groups and its state, where only the class counts of what is no tensor.

    The tensors that it returns must be recorded too, or the witness would keep them alive.
    """
    witness.attributes([optimizer], "param_groups")
    witness.attributes([optimizer], "state")
    of_containers(witness, [optimizer.param_groups, optimizer.state])
    for group in optimizer.param_groups:
        of_containers(witness, [group], _others(group) - {"params"})
        of_containers(witness, [group["params"]])
    for state in optimizer.state.values():
        if not isinstance(state, dict):
            raise KeyError("an optimizer's state is not a dict")
        of_containers(witness, [state], _others(state))
    tables = (*optimizer.param_groups, *optimizer.state.values())
    held = [*optimizer.state, *(item for table in tables for item in table.values())]
    return objects.parameters_of(optimizer) + [item for item in held if isinstance(item, Tensor)]


def of_tensors(witness: Witness, found: list[Tensor]) -> list[Tensor]:
    """Records where their elements are on this rank, and returns their local tensors."""
    dtensor = tensors.dtensor_type()
    held: list[Tensor] = unwrap(found, dtensor, required.LOCAL_TENSOR)
    if not tensors.ORDINARY.issuperset(map(type, held)):
        raise KeyError("a tensor of another class may keep its elements anywhere")
    for tensor, local in {id(pair[0]): pair for pair in zip(found, held, strict=True)}.values():
        if tensor is not local:
            witness.attributes([tensor], required.LOCAL_TENSOR)
            witness.attributes([tensor], required.DTENSOR_SPEC)
            _prefetch(witness, tensor)  # Its version is read next.
        witness.tensors([local], Tensor)
        _prefetch(witness, local)
    return held


def of_freezing(witness: Witness, parameters: list[Tensor]) -> None:
    for parameter in parameters:
        witness.attributes([parameter], "requires_grad")
        _prefetch(witness, parameter)


def _prefetch(witness: Witness, tensor: Tensor) -> None:
    witness.prefetch_native(tensor, getattr(tensor, required.NATIVE, 0))


def _others(mapping: dict[Any, Any]) -> set[Any]:
    return {name for name, item in mapping.items() if not isinstance(item, Tensor)}
