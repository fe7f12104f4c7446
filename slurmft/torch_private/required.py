"""The private names of torch that the checkpoint engine and the trainer cannot do without.

Importing this module never fails. `check` runs before any work, and names all that are missing.
"""

import pkgutil
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from slurmft.errors import InputError

NAMES: list[tuple[str, str]] = []
"""Each owner, as `module:class`, with an attribute of it or of its instances."""


def _name(owner: str, name: str) -> str:
    NAMES.append((owner, name))
    return name


def _getter(owner: str, *names: str) -> Callable[[Any], Any]:
    return attrgetter(*(_name(owner, name) for name in names))


version = _getter("torch:Tensor", "_version")
foreach_multiply = _getter("torch:", "_foreach_mul_")

LOCAL_TENSOR = _name("torch.distributed.tensor:DTensor", "_local_tensor")
local_tensor: Callable[[Any], Any] = attrgetter(LOCAL_TENSOR)
DTENSOR_SPEC = _name("torch.distributed.tensor:DTensor", "_spec")
SPLIT_FACTOR = _name("torch.distributed.tensor:placement_types._StridedShard", "split_factor")

module_apply = _getter("torch.nn:Module", "_apply")
MODULE_CHILDREN = _name("torch.nn:Module", "_modules")
MODULE_PARAMETERS = _name("torch.nn:Module", "_parameters")
MODULE_BUFFERS = _name("torch.nn:Module", "_buffers")
MODULE_HOOKS_BEFORE_SAVE = _name("torch.nn:Module", "_state_dict_pre_hooks")
MODULE_HOOKS_AFTER_SAVE = _name("torch.nn:Module", "_state_dict_hooks")
module_children: Callable[[Any], Any] = attrgetter(MODULE_CHILDREN)
module_tensors: Callable[[Any], Any] = attrgetter(MODULE_PARAMETERS, MODULE_BUFFERS)
MODULE_UNSAVED = _name("torch.nn:Module", "_non_persistent_buffers_set")
module_unsaved_buffers: Callable[[Any], Any] = attrgetter(MODULE_UNSAVED)
module_load_hooks = _getter(
    "torch.nn:Module", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
)
MODULE_SAVE_METHOD = _name("torch.nn:Module", "_save_to_state_dict")
MODULE_LOAD_METHOD = _name("torch.nn:Module", "_load_from_state_dict")

optimizer_hooks = _getter(
    "torch.optim:Optimizer",
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)

# torchdata's StatefulDataLoader inherits both from torch's.
LOADER_ITERATOR = _name("torch.utils.data:DataLoader", "_iterator")
LOADER_NEW_ITERATOR = _name("torch.utils.data:DataLoader", "_get_iterator")
INDEX_SAMPLER = _name("torch.utils.data:DataLoader", "_index_sampler")
LOADER_ITERATOR_CLASS = _name("torch.utils.data.dataloader:", "_BaseDataLoaderIter")
DATASET_KIND = _name("torch.utils.data:", "_DatasetKind")
# These are set on instances only, and torchdata need not be installed, so they are not checked.
LOADER_FINISHED = "_iterator_finished"  # a key of torchdata's state
LOADER_LENGTH_ASKED = "_IterableDataset_len_called"
LOADER_ITERATOR_UNUSED = "_initial_iter_for_state_dict"

# What torch's wrappers add to a module's keys. These are not checked: under another name a wrapper
# would stay in the keys, and a checkpoint without it would be refused as a mismatch.
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"
CHECKPOINTED_HOOK = "ActivationWrapper._post_state_dict_hook"
# Nor is this: under another name, FSDP2's modules would be asked for their state dicts.
RESHARDING_HOOK = "FSDPParamGroup._register_state_dict_hooks.<locals>.to_sharded_hook"
# Nor this: it is the address of a tensor's native object, and only makes a check faster.
NATIVE = "_cdata"

_DDP = "torch.nn.parallel:DistributedDataParallel"
DDP_BEFORE_FORWARD = _name(_DDP, "_pre_forward")
_ddp_logging_data = _getter(_DDP, "_get_ddp_logging_data")
_ddp_new_reducer = _getter(_DDP, "_ddp_init_helper")
_ddp_parameters = _getter(_DDP, "_build_params_for_reducer")
_ddp_parameter_names = _getter(_DDP, "_build_debug_param_to_name_mapping")
_ddp_remove_hooks = _getter(_DDP, "_remove_autograd_hooks")
_ddp_builtin_hook = _getter(_DDP, "_register_builtin_comm_hook")
_push_all_parameters = _getter("torch.distributed:Reducer", "_push_all_rebuilt_params")
_zero_partition = _getter(
    "torch.distributed.optim:ZeroRedundancyOptimizer", "_partition_parameters"
)
_register_comm_hook = _getter("torch.distributed:", "_register_comm_hook")


def zero_share(zero: Any, groups: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
    """The parameters of each group that ZeRO would deal to this rank. It is left unchanged."""
    twin = object.__new__(type(zero))
    vars(twin).update(vars(zero), _partition_parameters_cache=[])
    twin.param_groups = [{"params": group} for group in groups]
    return [group["params"] for group in _zero_partition(twin)()[zero.rank]]


def ddp_reorders(ddp: Any) -> bool:
    """Whether it lays its buckets out anew after a first pass, and that could change a sum."""
    if not hasattr(ddp, "reducer") or ddp._use_python_reducer or ddp.process_group.size() <= 2:
        return False
    return bool(ddp.static_graph or not ddp.find_unused_parameters)


def ddp_parameters(ddp: Any) -> list[torch.Tensor]:
    parameters: list[torch.Tensor] = _ddp_parameters(ddp)()[0]
    return parameters


def ddp_gradient_order(ddp: Any) -> list[int] | None:
    """The numbers of its parameters as they go in its buckets. None before its first pass."""
    ddp.logger.set_runtime_stats_and_log()
    data = _ddp_logging_data(ddp)()
    for name in ("rebuilt_per_bucket_param_indices", "prev_iteration_grad_ready_order_indices"):
        order = list(map(int, data.get(name, "").replace(",", " ").split()))
        if order and ddp.static_graph:  # Its unused parameters go last.
            order += sorted(set(range(data["num_parameter_tensors"])) - set(order))
        if order and sorted(order) == list(range(data["num_parameter_tensors"])):
            return order
    return [] if getattr(ddp, "_static_graph_delay_allreduce_enqueued", False) else None


def ddp_reset(ddp: Any, order: list[int] | None) -> None:
    """Gives it a new reducer, whose next pass has buckets in `order`, or else the default ones."""
    parameters, sparse = _ddp_parameters(ddp)()
    if order is not None:
        if sorted(order) != list(range(len(parameters))):
            return  # The script has frozen some since it made the wrapper.
        parameters, sparse = ([items[number] for number in order] for items in (parameters, sparse))
    family, _, builtin = _ddp_logging_data(ddp)().get("comm_hook", "").partition(".")
    _ddp_remove_hooks(ddp)()
    names = _ddp_parameter_names(ddp)(parameters)
    _ddp_new_reducer(ddp)(parameters, sparse, names, ddp.static_graph)
    for hook, state in ddp._comm_hooks:
        _register_comm_hook(torch.distributed)(ddp.reducer, state, hook)
    if family == "BuiltinCommHookType":
        _ddp_builtin_hook(ddp)(getattr(torch.distributed.BuiltinCommHookType, builtin))
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp._static_graph_delay_allreduce_enqueued = False
    if order is not None:
        _push_all_parameters(ddp.reducer)()


def check() -> None:
    """A module that nobody has imported is passed over, since the state has none of its objects."""
    missing = [
        f"{owner.rstrip(':').replace(':', '.')}.{name}"
        for owner, name in NAMES
        if owner.partition(":")[0] in sys.modules and not _exists(owner, name)
    ]
    if missing:
        raise InputError(
            f"slurmft cannot work with torch {torch.__version__}, which lacks "
            f"{', '.join(missing)}: install a version that docs/running.md lists"
        )


def _exists(owner: str, name: str) -> bool:
    """torch declares the attributes of instances by annotations on their class."""
    try:
        found = pkgutil.resolve_name(owner)
    except AttributeError:
        return False
    return hasattr(found, name) or name in getattr(found, "__annotations__", ())
