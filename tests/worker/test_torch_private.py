import ast
import pkgutil
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.errors import InputError
from slurmft.torch_private import optional, required
from slurmft.worker.guards import Guards, introspection, switch
from slurmft.worker.guards.timing import ComputeTimer
from tests.support import REPO

PRIVATE = re.compile(r"_[A-Za-z]\w*")
# The standard library's, and the suffix that torch documents for `get_extra_state`.
NOT_TORCHS = {"_exit", "_current_frames", "_run_module_as_main", "_extra_state"}
NOT_TORCHS |= {"_asdict", "_fields", "_make", "_replace"}
NOT_TORCHS |= {"_frozen_importlib", "_find_and_load", "_getframe"}
NOT_TORCHS |= {"_cells"}  # Our own, which one instance of a class reads from another.
# These have no underscore, but belong to private classes.
OF_PRIVATE_CLASSES = {"fsdp_params", "mesh_info", "sharded_param", "all_gather_outputs"}
OF_PRIVATE_CLASSES |= {"pipeline_order_with_comms"}


def private_names(source):
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    fragments = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in set(nodes) - fragments:
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                names = []
            case ast.Attribute():
                names = [node.attr]
            case ast.Import():
                names = [part for alias in node.names for part in alias.name.split(".")]
            case ast.ImportFrom(module=module) if not module.startswith("slurmft"):
                names = [*module.split("."), *(alias.name for alias in node.names)]
            case ast.Constant(value=str(text)):
                names = re.split("[.:]", text) if text.startswith("torch") else [text]
            case _:
                names = []
        for name in set(names) - NOT_TORCHS - own:
            if PRIVATE.fullmatch(name) or name in OF_PRIVATE_CLASSES:
                yield name


def test_only_one_package_uses_private_names():
    samples = ("import torch._a", "from torch.b import _a", "x.y._a()", "getattr(x, '_a')")
    assert [list(private_names(sample)) for sample in samples] == [["_a"]] * 4
    packages = {"checkpoint", "convert", "train", "worker"}
    found = [
        (str(path.relative_to(REPO)), name)
        for path in (REPO / "slurmft").rglob("*.py")
        # The adapters use their own frameworks' private names, and so refuse unknown versions.
        if path.parent.name not in ("torch_private", "adapters")
        if path.parent.name in packages or re.search(r"(import|from) torch\b", path.read_text())
        for name in private_names(path.read_text())
    ]
    assert not found, "move these to slurmft/torch_private"


def test_this_torch_has_every_name():
    required.check()
    lacking = set() if dist.is_nccl_available() else {"dump_nccl_flight_record"}
    for name in optional.PATHS.keys() - lacking:
        assert getattr(optional, name) is not None


def test_the_engine_names_all_that_is_missing_before_any_work(monkeypatch):
    monkeypatch.delattr(DTensor, "_local_tensor")
    monkeypatch.delitem(DTensor.__annotations__, "_local_tensor")
    monkeypatch.delitem(nn.Module.__annotations__, "_state_dict_hooks")
    monkeypatch.delattr("torch.distributed.tensor.placement_types._StridedShard")
    names = r"DTensor\._local_tensor, .*_StridedShard\.split_factor, .*Module\._state_dict_hooks:"
    with pytest.raises(InputError, match=names):
        Snapshotter({}, 0, 1)


@pytest.fixture
def notes(monkeypatch):
    monkeypatch.setattr(switch, "report", (found := []).append)
    return found


@pytest.fixture
def two_ranks():
    dist.init_process_group("fake", store=optional.FakeStore(), rank=0, world_size=2)
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def keep_gradients(state, bucket):
    """The fake group's all-reduce gives DDP no result."""
    (future := torch.futures.Future()).set_result(bucket.buffer())
    return future


keep_gradients.__module__ = "default_hooks"


def remove(monkeypatch, owner, name):
    """What torch itself still needs is taken from slurmft alone, as if it had been renamed."""
    if isinstance(owner, str):
        monkeypatch.delattr(pkgutil.resolve_name(owner), name)
        return
    usual = owner.__getattribute__

    def hide(self, wanted):
        if wanted == name and sys._getframe(1).f_globals["__name__"].startswith("slurmft."):
            raise AttributeError(name)
        return usual(self, wanted)

    monkeypatch.setattr(owner, "__getattribute__", hide)


@pytest.mark.parametrize(
    ("wrapper", "owner", "name", "silent"),
    [
        ("fsdp", None, "", set()),
        ("fsdp", "torch._C", "_dispatch_keyset_full_after", {"audit"}),
        ("fsdp", "torch.library:Library", "_destroy", {"audit"}),
        ("fsdp", "torch", "_foreach_norm", {"norm"}),
        (
            "fsdp",
            "torch.distributed.fsdp._fully_shard._fsdp_common",
            "DDPMeshInfo",
            {"norm", "sums"},
        ),
        ("fsdp", FSDPParam, "_module_info", {"norm", "sums"}),
        ("fsdp", FSDPParam, "unsharded_accumulated_grad", {"norm"}),  # in the backward pass
        ("fsdp", FSDPParamGroup, "post_backward", {"norm"}),
        ("fsdp", FSDPParamGroup, "is_unsharded", {"sums"}),  # in the forward pass
        ("fsdp", FSDPParam, "sharded_param", {"sums"}),  # at the end of the step
        ("ddp", None, "", set()),
        ("ddp", DistributedDataParallel, "_comm_hooks", {"norm", "sums"}),
        ("ddp", DistributedDataParallel, "require_forward_param_sync", {"norm"}),
        ("ddp", nn.Linear, "_call_impl", {"time"}),
    ],
)
def test_a_guard_that_lacks_a_name_is_off_and_the_others_work(
    two_ranks, notes, monkeypatch, wrapper, owner, name, silent
):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
        model.register_comm_hook(None, keep_gradients)
    else:
        fully_shard(model, mesh=two_ranks)
    if owner:
        remove(monkeypatch, owner, name)
    guards, timer = Guards({"model": model}), ComputeTimer({"model": model})
    for step in (1, 2):
        model.zero_grad()
        guards.begin_step(step, compare=True, audit=True)
        model(torch.ones(2, 4)).sum().backward()
        readings = zip(
            ("sums", "norm", "audit", "time"), (*guards.end_step(), timer.take()), strict=True
        )
        assert {guard for guard, reading in readings if not reading} == silent
        assert all(weight.grad is not None for weight in model.parameters())
    guards.close()
    assert [(note.action, name in note.evidence) for note in notes] == [("note", True)] * bool(
        owner
    )


@pytest.mark.parametrize("on_gpu", [False, True])
def test_without_flight_records_a_rank_on_a_gpu_may_be_waiting(notes, monkeypatch, on_gpu):
    monkeypatch.setattr(introspection._switch, "on", True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: on_gpu)
    monkeypatch.delattr(torch._C._distributed_c10d, "_dump_fr_trace_json")
    state = introspection.describe(3, 7, "step")
    assert (state.rank, state.step, state.waiting, bool(state.frames)) == (3, 7, on_gpu, True)
    assert ["_dump_fr_trace_json" in note.evidence for note in notes] == [True]
