"""The private names of torch that a run can do without: those of guards, drills and tools.

Nothing is looked up until it is used. A name that is gone then raises one of `ERRORS`, which says
which it was. A guard switches off at that, and `slurmft plan` or an export fails.
"""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

ERRORS = (AttributeError, ImportError, TypeError)  # The last is for a signature that has changed.

Undo = Callable[[], None]

PATHS = {
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "DispatchKey": "torch._C:DispatchKey",
    "dispatch_keys_after": "torch._C:_dispatch_keyset_full_after",
    "destroy_library": "torch.library:Library._destroy",
    "get_sm_carveout": "torch._C:_get_sm_carveout_experimental",
    "set_sm_carveout": "torch._C:_set_sm_carveout_experimental",
    "foreach_norm": "torch:_foreach_norm",
    "spin_gpu": "torch.cuda:_sleep",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "active_fake_mode": "torch._guards:active_fake_mode",
    "FakeStore": "torch.testing._internal.distributed.fake_pg:FakeStore",
    "flatten_state_dict": "torch.distributed.checkpoint._nested_dict:flatten_state_dict",
    "StorageInfo": "torch.distributed.checkpoint.filesystem:_StorageInfo",
    "group_ranks": "torch.distributed.distributed_c10d:_world.pg_group_ranks",
    "world": "torch.distributed.distributed_c10d:_world",
    "abort_groups": "torch.distributed.distributed_c10d:_abort_process_group",
    "TrainingState": "torch.distributed.fsdp._fully_shard._fsdp_common:TrainingState",
    "dump_flight_record": "torch._C._distributed_c10d:_dump_fr_trace_json",
    "dump_nccl_flight_record": "torch._C._distributed_c10d:_dump_nccl_trace_json",
    "module_states": "torch.distributed._composable_state:_module_state_mapping",
    "FSDPState": "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState",
    "FSDPMeshInfo": "torch.distributed.fsdp._fully_shard._fsdp_common:FSDPMeshInfo",
    "DDPMeshInfo": "torch.distributed.fsdp._fully_shard._fsdp_common:DDPMeshInfo",
}
"""Each of these is an attribute of this module."""


def _find(name: str) -> Any:
    if name not in PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(PATHS[name])


__getattr__ = _find


def ddp_parameters(ddp: Any) -> list[nn.Parameter]:
    return ddp._module_parameters


def ddp_hooks(ddp: Any) -> list[Any]:
    return [hook for hook, _ in ddp._comm_hooks]


def ddp_reduces_in_python(ddp: Any) -> bool:
    return ddp._use_python_reducer


def ddp_will_reduce(ddp: Any) -> bool:
    return ddp.require_forward_param_sync  # False after a forward pass under no_sync.


def plain_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def compiled_call(module: nn.Module) -> Any:
    """What the module calls in place of `plain_call`, or None."""
    return module._compiled_call_impl


def set_compiled_call(module: nn.Module, call: Any) -> None:
    vars(module)["_compiled_call_impl"] = call


def preload() -> None:
    """Imports what torch would import during the first step. It starts no thread and no CUDA."""
    for name in ("torch._dynamo", "torch.profiler._cupti_monitor"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def dispatch_mode(handle: Callable[..., Any]) -> Any:
    """A context in which `handle(func, types, args, kwargs)` is called for each operation."""

    class Mode(_find("TorchDispatchMode")):  # type: ignore[misc]
        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handle(func, types, args, kwargs or {})

    return Mode()


def pipeline_orders(schedule: Any) -> Any:
    """Each rank's actions."""
    return getattr(schedule, "pipeline_order_with_comms", None) or schedule._get_pipeline_order()


def flight_recorders() -> dict[str, Callable[[], bytes]]:
    """For each backend, a function that gives its record of recent operations, as JSON."""
    dumps = {"gloo": _find("dump_flight_record")}
    # From torch 2.15 there is a recorder for each backend, and "nccl" is served by "nccl2".
    if "backend:" in (dumps["gloo"].__doc__ or ""):
        for backend in ("nccl2", "nccl-lazy"):
            dumps[backend] = functools.partial(dumps["gloo"], backend=backend)
    if torch.distributed.is_nccl_available():
        # The older backend has a recorder of its own, and newer builds may leave both out.
        with contextlib.suppress(*ERRORS if "nccl2" in dumps else ()):
            dumps["nccl"] = _find("dump_nccl_flight_record")
    return dumps


class FsdpGroup:
    """The parameters that FSDP2 gathers and reduces together. It wraps an FSDPParamGroup."""

    def __init__(self, group: Any) -> None:
        self._group, info = group, group.mesh_info
        self.parameters: list[Any] = group.fsdp_params
        self.device: torch.device = group.device
        self.mesh = info.mesh
        sharded, replicated = (isinstance(info, _find(n)) for n in ("FSDPMeshInfo", "DDPMeshInfo"))
        self.shard_group = info.shard_process_group if sharded else None
        self.replicate_group = info.replicate_process_group if replicated else None

    def shards(self) -> list[Tensor]:
        return [parameter.sharded_param for parameter in self.parameters]

    def gathered(self) -> list[Tensor] | None:
        """None while the group is sharded."""
        if not self._group.is_unsharded:
            return None
        return [tensor for each in self.parameters for tensor in each.all_gather_outputs]

    def defers_reduction(self) -> bool:
        return not self._group.reduce_grads

    def unreduced_gradients(self) -> list[Tensor | None]:
        """The gradients that are about to be reduced. Call it only from `before_reduction`."""
        return list(map(_unreduced, self.parameters)) if self._group.reduce_grads else []

    def before_reduction(self, call: Callable[[], None]) -> Undo:
        def post_backward(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            call()
            return method(*args, **kwargs)

        return _intercept(self._group, "post_backward", post_backward)

    def after_gather(self, call: Callable[[], None]) -> Undo:
        return _intercept(self._group, "wait_for_unshard", functools.partial(_then, call))


def fsdp_groups(modules: Iterable[nn.Module]) -> list[FsdpGroup]:
    """In the order of `modules`. A group's FSDP module need not be among them: a pipeline stage
    may hold parameters that belong to a model."""
    owned: dict[nn.Module, list[Any]] = {}
    for state in _fsdp_states():
        for group in _groups_of(state):
            for parameter in group.fsdp_params:
                owned.setdefault(parameter._module_info.module, []).append(group)
    return list(map(FsdpGroup, dict.fromkeys(g for m in modules for g in owned.get(m, ()))))


def _fsdp_states() -> list[Any]:
    kind, found = _find("FSDPState"), [each() for each in list(_find("module_states").values())]
    return list(dict.fromkeys(state for state in found if isinstance(state, kind)))


def _groups_of(state: Any) -> list[Any]:
    several = hasattr(state, "_fsdp_param_groups")  # torch 2.11 has one at most.
    return list(filter(None, state._fsdp_param_groups if several else [state._fsdp_param_group]))


def fsdp_settings() -> list[tuple[Any, tuple[str, ...]]]:
    """The attributes that FSDP's setters change between microbatches, each with their owner."""
    states, names = _fsdp_states(), ("reduce_grads", "all_reduce_grads", "reshard_after_backward")
    contexts = [(state._state_ctx, ("is_last_backward",)) for state in states]
    return [*contexts, *((group, names) for state in states for group in _groups_of(state))]


def reset_fsdp() -> None:
    """Drops every pass in flight, with its gathered weights and unreduced gradients.

    torch's own reset, from 2.13, would wait for aborted gathers, and keeps some gradients.
    """
    states, idle = _fsdp_states(), _find("TrainingState").IDLE
    for state in states:
        _blank(state, "_modules_to_run_forward")
        _blank(state._state_ctx, "iter_forward_root", "post_backward_final_callback_queued")
        shared = ("all_gather_state", "reduce_scatter_state", "reduce_scatter_states")
        _blank(state._comm_ctx, *vars(state._comm_ctx).keys() & {*shared, "post_forward_order"})
        state._training_state = idle
        for group in _groups_of(state):
            _blank(group, "_all_gather_result", "_all_reduce_state", "_partial_reduce_output")
            _blank(group, "_post_forward_indices")
            group._training_state = idle
            group._to_sharded()
            for parameter in group.fsdp_params:
                parameter.sharded_param.grad = None
                if "_unsharded_param" in vars(parameter):
                    parameter._unsharded_param.grad = None
                _blank(parameter, *vars(parameter).keys() & {"unsharded_accumulated_grad"})
    for state in states:
        if state._is_root and hasattr(state, "_reset_iter_state"):
            state._reset_iter_state()


def _blank(owner: Any, *names: str) -> None:
    for name in names:
        if type(value := getattr(owner, name)) in (list, set):
            value.clear()
        else:
            setattr(owner, name, False if isinstance(value, bool) else None)


def rebind_groups(meshes: list[Any]) -> None:
    """Replaces each destroyed group that FSDP or a mesh holds with the new one of its name."""
    groups = [group for state in _fsdp_states() for group in _groups_of(state)]
    infos = [info for g in groups for info in (g.mesh_info, g.post_forward_mesh_info) if info]
    roots = [mesh._get_root_mesh() for mesh in (*meshes, *(info.mesh for info in infos))]
    named = {name: group for group, name in _find("world").pg_names.items()}
    holders: list[Any] = [*map(vars, infos), *(root._pg_registry for root in roots)]
    for holder in holders:
        for key, old in list(holder.items()):
            if isinstance(old, torch.distributed.ProcessGroup):
                new = named.get(old.group_name, old)
                if (new.rank(), new.size()) == (old.rank(), old.size()):
                    holder[key] = new


def forget_group_names() -> None:
    """A failed `init_process_group` has used up a name, and leaves no group to destroy."""
    _find("world").group_count = 0


def detach_ddp(ddp: Any) -> None:
    """Takes a wrapper's hooks off the parameters, which the next wrapper is to reduce."""
    ddp._remove_autograd_hooks()


def _unreduced(parameter: Any) -> Tensor | None:
    try:
        whole = type(parameter).unsharded_param.__get__(parameter)
    except AttributeError as error:
        if error.obj is parameter:  # It has never been gathered.
            return None
        raise
    # Before torch 2.16 the sum of earlier microbatches is kept apart. FSDP is about to add to it,
    # and does so only once.
    if (summed := parameter.unsharded_accumulated_grad) is not None and summed is not whole.grad:
        parameter.accumulate_unsharded_grad_if_needed()
    return whole.grad if summed is None else summed


def gather_once(schedule: Any, rank: int) -> None:
    """Keeps each stage's first gather and last release: torch holds only three stages at a time."""
    actions = schedule.pipeline_order_with_comms[rank]
    kept: dict[tuple[int, str], int] = {}
    for index, action in enumerate(actions):
        kind = action.computation_type.name
        key = (action.stage_index if kind in ("UNSHARD", "RESHARD") else index, kind)
        if kind == "RESHARD" or key not in kept:
            kept[key] = index
    schedule.pipeline_order_with_comms[rank] = [actions[i] for i in sorted(kept.values())]


def _then(call: Callable[[], None], method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    call()
    return result


def _intercept(owner: Any, name: str, replacement: Callable[..., Any]) -> Undo:
    """Has one object call `replacement(method, ...)` in place of its method."""
    earlier = vars(owner).get(name)
    call = functools.partial(replacement, getattr(owner, name))
    setattr(owner, name, torch.compiler.disable(call))
    return lambda: setattr(owner, name, earlier) if earlier else delattr(owner, name)
