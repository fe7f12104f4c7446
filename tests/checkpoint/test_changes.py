"""A state whose structure changes in training comes back, in a new process or in the same one."""

import functools
import gzip
from pathlib import Path

import pytest
import torch
from torch import nn

from slurmft import Checkpointer
from slurmft.checkpoint import values
from slurmft.checkpoint.changes import Note
from slurmft.checkpoint.checkpointer import StepCheckpointer
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.slot import Slot
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.errors import InputError, MismatchError
from tests.checkpoint import parts
from tests.checkpoint.support import assert_same, restore, save

STEPS = 8
NOTES_V1 = Path(__file__).with_name("notes-v1.gz")
LOOPS = [(name, ["groups come and go"]) for name in parts.OPTIMIZERS]
LOOPS += [("adamw", [name]) for name in parts.CHANGES if name != "groups come and go"]


def build(optimizer="adamw", changes=()):
    torch.manual_seed(0)
    model = parts.model()
    state = {"model": model, "optimizer": parts.OPTIMIZERS[optimizer](model)}
    changes = [(parts.CHANGES | parts.REFUSED)[name](state) for name in changes]

    def train(step):
        log = [change(step) for change in changes]
        model.zero_grad()
        model(torch.randn(4, 4)).square().mean().backward()
        state["optimizer"].step()
        return log, [parameter.tolist() for parameter in model.parameters()]

    return state, train


def unbroken(*loop):
    return list(map(build(*loop)[1], range(1, STEPS + 1)))


def shard_of(snapshotter, step):
    acquire = functools.partial(Slot.create, name="test")
    snapshot = snapshotter.take(SnapshotId(1, step), acquire, lazy=False)
    shard = memoryview(bytearray(snapshot.slot.view[: snapshot.wait()]))
    snapshotter.forget(snapshot.slot)
    snapshot.slot.close()
    return shard


@pytest.mark.parametrize("loop", LOOPS, ids=str)
def test_a_new_process_continues_after_every_step(loop):
    expected, shard = unbroken(*loop), None
    for step in range(1, STEPS + 1):
        state, train = build(*loop)
        snapshotter = Snapshotter(state, 0, 1)
        snapshotter.load(shard or shard_of(snapshotter, 0))
        assert train(step) == expected[step - 1]
        shard = shard_of(snapshotter, step)


@pytest.mark.parametrize("loop", LOOPS, ids=str)
def test_live_objects_go_back_and_forward(loop):
    expected, (state, train) = unbroken(*loop), build(*loop)
    snapshotter = Snapshotter(state, 0, 1)
    shards = [shard_of(snapshotter, 0)]
    for step in range(1, STEPS + 1):
        assert train(step) == expected[step - 1]
        shards.append(shard_of(snapshotter, step))
    for step in (4, 1, 6, 0):
        snapshotter.load(shards[step])
        assert [train(step + 1), train(step + 2)] == expected[step : step + 2]


@pytest.mark.parametrize("world_size", [1, 2], ids=["own shard", "another world size"])
def test_all_changes_at_once_come_back_from_the_store(tmp_path, world_size):
    loop = ("wrapper", list(parts.CHANGES))
    expected, (state, train) = unbroken(*loop), build(*loop)
    with StepCheckpointer(tmp_path, state) as checkpointer:
        for step in range(1, 5):
            train(step)
        checkpointer.save(4)
        repository = checkpointer._repository
    state, train = build(*loop)
    Snapshotter(state, 0, world_size).load_checkpoint(repository, repository.find()[-1])
    assert list(map(train, range(5, STEPS + 1))) == expected[4:]


def test_common_changes_come_back_though_no_checkpointer_saw_them_happen(tmp_path):
    def make():
        model = parts.model()
        optimizer = torch.optim.SGD(parts.trained(model), 0.1)
        return {"model": model, "optimizer": optimizer, "best": float("inf"), "seen": []}

    old = make() | {"best": torch.tensor(0.5), "seen": [torch.ones(n) for n in range(12)]}
    for parameter in old["model"].extra.parameters():
        old["optimizer"].add_param_group({"params": [parameter]})
    save(tmp_path, old)
    restore(tmp_path, new := make())
    assert_same(new["best"], old["best"])
    assert [len(item) for item in new["seen"]] == list(range(12))
    assert new["optimizer"].state_dict() == old["optimizer"].state_dict()


def test_a_parameter_that_has_left_its_group_keeps_its_moments(tmp_path):
    def make():
        model = nn.Linear(2, 2)
        groups = [{"params": [parameter]} for parameter in model.parameters()]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}

    with Checkpointer(tmp_path, old := make()) as checkpointer:
        old["model"](torch.ones(2)).sum().backward()
        old["optimizer"].step()
        old["optimizer"].param_groups.pop()
        checkpointer.save(1)
    restore(tmp_path, new := make())
    assert len(new["optimizer"].param_groups) == 1
    assert_same(*(state["optimizer"].state[state["model"].bias] for state in (new, old)))


def test_a_model_that_changes_dtype_and_size_keeps_its_optimizer(tmp_path):
    def make(width=2):
        model = nn.Embedding(3, width)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    with Checkpointer(tmp_path, old := make()) as checkpointer:
        old["model"].weight.data = torch.randn(5, 2, dtype=torch.float64)
        old["model"](torch.tensor(4)).sum().backward()
        old["optimizer"].step()
        checkpointer.save(1)
    restore(tmp_path, new := make())
    assert_same(new["model"].weight, old["model"].weight)
    assert_same(*(state["optimizer"].state[state["model"].weight] for state in (new, old)))
    with pytest.raises(MismatchError, match=r"model/weight is float64\[5, 2\] in it"):
        restore(tmp_path, make(width=4))


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, parts.hooked])
def test_groups_go_on_sharing_the_scripts_rate_tensor(tmp_path, wrap):
    def make(rate):
        model = nn.Linear(2, 2)
        groups = [{"params": [parameter]} for parameter in model.parameters()]
        return {"model": model, "optimizer": wrap(torch.optim.Adam(groups, rate))}

    save(tmp_path, make(torch.tensor(0.5)))
    restore(tmp_path, state := make(rate := torch.tensor(0.1)))
    assert rate == 0.5 and all(group["lr"] is rate for group in state["optimizer"].param_groups)


class Growing(nn.ModuleList):
    def load_state_dict(self, state):
        self.extend(nn.Linear(1, 1) for _ in range(len(state) // 2 - len(self)))
        return super().load_state_dict(state)


def test_a_module_that_can_load_more_layers_may_grow(tmp_path):
    with Checkpointer(tmp_path, {"model": (old := Growing())}) as checkpointer:
        old.append(nn.Linear(1, 1))
        checkpointer.save(1)
    restore(tmp_path, {"model": (new := Growing())})
    assert_same(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("name", parts.REFUSED)
def test_a_change_that_no_restore_could_repeat_is_refused_at_once(tmp_path, name):
    state, train = build("adamw", [name])
    with Checkpointer(tmp_path, state) as checkpointer:
        train(2), checkpointer.save(2), train(3)
        with pytest.raises(InputError, match=f"cannot save {name}"):
            checkpointer.save(3)
    assert restore(tmp_path, build()[0]) == 2


def test_an_object_may_join_the_state_until_the_restore(tmp_path):
    for done in (0, 1):
        with Checkpointer(tmp_path, state := build()[0]) as checkpointer:
            state["scheduler"] = torch.optim.lr_scheduler.StepLR(state["optimizer"], 2)
            checkpointer.restore()
            assert state["scheduler"].last_epoch == done
            state["optimizer"].step(), state["scheduler"].step()
            checkpointer.save(done + 1)


class Lax:
    """Like many wrappers of a model, it loads whichever keys it is given."""

    def __init__(self, layers):
        self.model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(layers)))
        self.state_dict = self.model.state_dict
        self.load_state_dict = functools.partial(self.model.load_state_dict, strict=False)


def test_another_scripts_checkpoint_is_still_refused(tmp_path):
    state, train = build("sgd", ["groups come and go"])
    with Checkpointer(tmp_path / "groups", state) as checkpointer:
        train(3), checkpointer.save(3)
    state, _ = build("sgd")
    state["optimizer"].param_groups[0]["params"].pop()
    with pytest.raises(MismatchError, match="optimizer changed its parameter groups"):
        restore(tmp_path / "groups", state)
    save(tmp_path / "lax", {"app": Lax(1)})
    with pytest.raises(MismatchError, match=r"app/1\.weight is missing"):
        restore(tmp_path / "lax", {"app": Lax(2)})


def test_no_state_dict_is_called_before_the_first_save_and_none_steps_adam(tmp_path):
    class Untouchable(parts.Memory):
        def state_dict(self):
            raise AssertionError

    with Checkpointer(tmp_path, {"object": Untouchable()}) as checkpointer:
        assert checkpointer.restore() is None
    state, train = build("dcp")
    with Checkpointer(tmp_path, state) as checkpointer:
        checkpointer.save(0)
        train(1)
    assert state["optimizer"].state[state["model"].a.weight]["step"] == 1


def test_notes_of_version_1_still_restore():
    """The fixture is step 4 of this loop. Only what needs no arithmetic is compared."""
    state, _ = build("adamw", list(parts.CHANGES)[:6])
    Snapshotter(state, 0, 1).load(memoryview(bytearray(gzip.decompress(NOTES_V1.read_bytes()))))
    assert [len(group["params"]) for group in state["optimizer"].param_groups] == [4, 1, 1]
    assert state["model"].extra.weight.requires_grad
    assert (state["bank"].shape, state["model"].b.mask.shape) == ((4, 2), (3,))
    assert (state["total"], state["late"]["pair"][1], "warmup" in state) == (3, "text", False)
    assert [sample.step for sample in state["memory"].fields["recent"]] == [3, 4]
    with pytest.raises(InputError, match="upgrade slurmft"):
        Note.decode(values.encode({"version": 2}, ""), "key")
