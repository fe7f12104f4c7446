"""A snapshot that skips the walk must hold just what a walk would have found."""

import copy
import gc
import random
import weakref
from collections import OrderedDict, deque

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.nn.utils import parametrizations, prune

from slurmft.checkpoint import contents, facts
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.shard import Tail
from slurmft.checkpoint.slot import Slot
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.errors import CorruptError, InputError
from slurmft.worker.guards import nans, state_check


class Box:
    """An object whose `state_dict` gives whatever it has been told to."""

    def __init__(self):
        self.held, self.asked, self.effect = {"count": 0}, 0, None

    def state_dict(self):
        self.asked += 1
        if effect := self.effect:
            self.effect = None
            effect()
        return self.held

    def load_state_dict(self, held):
        self.held = held


class Inner(Box):
    """It hides a module and an optimizer, as a framework's state does."""

    def __init__(self):
        super().__init__()
        self.module = nn.Linear(2, 2)
        self.optimizer = torch.optim.SGD(self.module.parameters())


class Doubled(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "weight"], destination[prefix + "bias"] = self.weight * 2, self.bias


def build():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sequential(nn.Linear(4, 4)))
    model.register_buffer("cache", torch.rand(2), persistent=False)
    model.register_buffer("turns", torch.rand(2, dtype=torch.complex64))
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in model])
    model(torch.rand(3, 4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
        "box": Box(),
        "inner": Inner(),
        "step": 0,
        "seen": [1, 2],
        "generator": random.Random(0),
        "dict": {"a": torch.rand(4, 4), "b": torch.rand(4, 4)},
        "ordered": OrderedDict(a=torch.rand(4), n=1, b=torch.ones(4, dtype=torch.uint8)),
        "list": [torch.rand(4), 1.5, (torch.rand(2), "text")],
    }


def changes(state, rng):
    """Every way that we know to change a state. Each returns its undo, if it needs one."""
    model, optimizer, box, inner = (state[key] for key in ("model", "optimizer", "box", "inner"))
    module, layer = rng.choice(list(model.modules())), rng.choice([model[0], model[2][0]])
    group = rng.choice(optimizer.param_groups)
    moments = rng.choice(list(optimizer.state.values()))
    table = rng.choice([state["dict"], state["ordered"], moments])
    name = rng.choice([name for name, item in table.items() if torch.is_tensor(item)])
    tensor = rng.choice([table[name], layer.weight, model[1].running_mean])
    number = rng.random()

    def put(container, key, item):
        """It holds the old item, so the new one has another address."""
        if isinstance(container, dict) and key not in container:
            container[key] = item
            return lambda: container.pop(key)
        was, container[key] = container[key], item
        return lambda: container.__setitem__(key, was)

    def take(container, key):
        item = container.pop(key)
        return lambda: container.__setitem__(key, item)

    def assign(owner, attribute, value):
        was = getattr(owner, attribute)
        setattr(owner, attribute, value)
        return lambda: setattr(owner, attribute, was)

    def rebind(data):
        was, tensor.data = tensor.data, data
        return lambda: setattr(tensor, "data", was)

    def replace_at_the_same_address():
        kind, table[name] = (table[name].shape, table[name].dtype), None
        table[name] = torch.full(kind[0], 100 * number).to(kind[1])

    def rename_at_the_same_address():
        item = state["dict"].pop(list(state["dict"])[-1])
        state["dict"][f"{number:.6f}"] = item

    def move_storage():
        storage = tensor.untyped_storage()
        storage.resize_(storage.nbytes() + 4096)

    def free_storage():
        was = tensor.detach().clone()
        tensor.data = was.clone()
        tensor.untyped_storage().resize_(0)
        return lambda: setattr(tensor, "data", was)

    def swap_names():
        first, second = list(state["dict"])[:2]
        state["dict"][first], state["dict"][second] = state["dict"][second], state["dict"][first]

    def swap_moments():
        one, other = model[0].weight, model[2][0].weight
        optimizer.state[one], optimizer.state[other] = optimizer.state[other], optimizer.state[one]

    def toggle_saving():
        model._non_persistent_buffers_set ^= {"cache"}

    def add_extra(_module, saved, prefix, _metadata):
        saved[prefix + "hooked"] = torch.full((1,), number)

    def leave_a_gradient():
        layer.weight.grad = torch.ones_like(layer.weight)
        return optimizer.zero_grad

    def move_a_parameter():
        first, last = optimizer.param_groups[0]["params"], optimizer.param_groups[-1]["params"]
        first.append(last.pop())
        return lambda: last.append(first.pop())

    def append(items, item):
        items.append(item)
        return items.pop

    def change_during_the_save():
        box.effect = lambda: moments.update(exp_avg=torch.full_like(moments["exp_avg"], number))

    return [
        lambda: None,
        lambda: tensor.data.fill_(7 * number) is None,
        lambda: put(table, name, table[name] + 1),
        lambda: put(table, "new", torch.rand(3)),
        lambda: put(table, "new", number),
        lambda: put(table, "new", [torch.rand(3)]),
        lambda: put(table, name, number),
        lambda: put(state["dict"], "b", state["list"][0]),
        lambda: put(state["list"], 0, torch.rand(4)),
        lambda: put(state, "step", rng.choice([rng.randrange(9), number, torch.rand(1), Box()])),
        lambda: put(state, "dict", dict(state["dict"])),
        lambda: put(state, "list", deque(state["list"])),
        lambda: put(state, "box", Box()),
        lambda: put(state, "generator", random.Random(number)),
        lambda: put(state, "new", number),
        lambda: take(table, name),
        lambda: take(state, "seen"),
        lambda: append(state["list"], torch.rand(1)),
        lambda: append(state["seen"], rng.choice([number, torch.rand(1), random.Random(1)])),
        lambda: state["generator"].random() is None,
        lambda: state["ordered"].move_to_end(next(iter(state["ordered"]))),
        replace_at_the_same_address,
        rename_at_the_same_address,
        swap_names,
        lambda: rebind(tensor.data + 1),
        lambda: rebind(tensor.data.double()),
        lambda: rebind(tensor.data.reshape(-1)[:1]),
        lambda: rebind(tensor.data.reshape(-1, 1)),
        lambda: rebind(tensor.data.t()),
        lambda: assign(state["ordered"]["b"], "data", state["ordered"]["b"].view(torch.int8)),
        lambda: assign(model.turns, "data", model.turns.conj()),
        lambda: state["list"][0].resize_(rng.randrange(1, 5)).fill_(number) is None,
        lambda: torch.utils.swap_tensors(state["list"][0], torch.rand(4)),
        move_storage,
        free_storage,
        lambda: assign(layer, "bias", nn.Parameter(torch.rand(4))),
        lambda: assign(layer, "bias", None),
        lambda: assign(layer, "_parameters", {"weight": layer.weight}),
        lambda: assign(layer, "__dict__", vars(layer) | {"training": not layer.training}),
        lambda: assign(layer, "__class__", Doubled),
        lambda: assign(layer.weight, "requires_grad", not layer.weight.requires_grad),
        lambda: assign(model[2][0], "weight", model[0].weight),
        lambda: assign(model[1], "running_var", torch.rand(4)),
        lambda: assign(model, "cache", torch.rand(2)),
        lambda: assign(module, "training", not module.training),
        lambda: put(module._buffers, "new", torch.rand(1)),
        lambda: put(module._modules, "new", nn.Linear(1, 1)),
        lambda: put(model[2]._modules, "0", nn.Linear(4, 4)),
        lambda: put(vars(layer), "state_dict", lambda **_: None),
        toggle_saving,
        lambda: module.register_state_dict_post_hook(add_extra).remove,
        lambda: layer.register_state_dict_pre_hook(lambda m, *_: m.bias.data.fill_(number)).remove,
        lambda: put(group, "lr", rng.choice([number, torch.tensor(number), 1])),
        lambda: put(group, "betas", rng.choice([(number, 0.9), (torch.tensor(number),) * 2])),
        lambda: put(group, "new", number),
        lambda: group["params"].reverse(),
        move_a_parameter,
        lambda: append(group["params"], state["list"][0]),
        lambda: append(optimizer.param_groups, group | {"params": []}),
        lambda: assign(
            optimizer, "param_groups", [g | {"eps": number} for g in optimizer.param_groups]
        ),
        lambda: assign(optimizer, "state", {}),
        lambda: put(vars(optimizer), "state_dict", lambda: {"own": number}),
        lambda: put(vars(optimizer), "defaults", torch.optim.SGD([state["list"][0]])),
        lambda: optimizer.register_state_dict_post_hook(lambda _, s: s | {"own": number}).remove,
        lambda: take(optimizer.state, next(iter(optimizer.state))),
        swap_moments,
        leave_a_gradient,
        lambda: assign(state["scheduler"], "last_epoch", rng.randrange(99)),
        lambda: assign(state["scheduler"], "lr_lambdas", [lambda step: 1.0] * 3),
        lambda: assign(
            box, "held", rng.choice([number, {"t": tensor}, {"u": tensor}, [tensor + 1]])
        ),
        lambda: put(vars(box), "state_dict", lambda: {"other": number}),
        lambda: put(vars(box), "state_dict", lambda: {"made": torch.full((4,), number)}),
        lambda: assign(inner.module.bias, "requires_grad", not inner.module.bias.requires_grad),
        lambda: put(inner.optimizer.param_groups[0], "new", number),
        change_during_the_save,
    ]


def saved(snapshotter, lazy=False):
    """All that a snapshot holds, or why there is none."""
    slot = Slot.create(1 << 21, "test")
    try:
        snapshot = snapshotter.take(SnapshotId(1, 1), lambda _: slot, lazy=lazy)
        tail = Tail.of(memoryview(shard := bytes(slot.view[: snapshot.wait()])))
        return shard[: tail.data_bytes], tail.entries, tail.values, tail.sections.rng
    except InputError as error:
        return str(error)
    finally:
        snapshotter.forget(slot)
        slot.close()


def by_key(found):
    """The bytes of each tensor. A restore may change their order."""
    return {key: found[0][entry.position :][: entry.nbytes] for key, entry in found[1].items()}


class Pair:
    """Two snapshotters of one state, of which one walks it every time."""

    def __init__(self, state, monkeypatch):
        self.recorded, self.walking = Snapshotter(state, 0, 1), Snapshotter(state, 0, 1)
        self.recorded.begin(), self.walking.begin()
        self.skipped = 0
        repeat = contents._Record.repeat

        def counted(*arguments):
            self.skipped += (found := repeat(*arguments)) is not None
            return found

        monkeypatch.setattr(contents._Record, "repeat", counted)
        monkeypatch.setattr(facts, "MOST_WALKS_UNRECORDED", 1)

    def compare(self, lazy=False):
        found = saved(self.recorded, lazy)
        self.walking._finder.forget_walk()
        assert found == saved(self.walking, lazy)
        return found


def test_each_change_is_seen_by_a_snapshot_that_would_have_skipped_the_walk(monkeypatch):
    state, rng = build(), random.Random(0)
    pair = Pair(state, monkeypatch)
    for number in range(len(changes(state, rng))):
        pair.compare()
        skipped = pair.skipped
        before = pair.compare()
        assert pair.skipped == skipped + 1 and not isinstance(before, str), number
        undo = changes(state, rng)[number]()
        pair.compare(), pair.compare()
        if callable(undo):
            undo()


@pytest.mark.parametrize("seed", range(6))
def test_changes_on_top_of_each_other_are_seen_too(seed, monkeypatch):
    torch.manual_seed(seed)
    state, rng = build(), random.Random(seed)
    pair = Pair(state, monkeypatch)
    for _ in range(20):
        undos = []
        for change in rng.sample(changes(state, rng), 2):
            try:
                undos.append(change())
            except (LookupError, AttributeError, RuntimeError, TypeError):
                break  # The first has taken away what this one needs.
            pair.compare(lazy=rng.random() < 0.5)
        pair.compare()
        for undo in filter(callable, reversed(undos)):
            undo()
    assert pair.skipped >= 5


def test_an_object_is_asked_once_and_what_it_adds_to_the_state_is_not_lost(monkeypatch):
    state = build()
    snapshotter, box = Snapshotter(state, 0, 1), state["box"]
    box.effect = lambda: state["dict"].update(late=torch.ones(1))
    for count in range(1, 6):
        box.held = {"t": torch.rand(count // 4 + 1)} if count > 3 else count
        assert ("dict/late" in saved(snapshotter)[1]) == (count > 1)
        assert box.asked == count


def test_a_record_keeps_no_tensor_alive_and_a_lazy_save_still_watches():
    state = build()
    state["dict"]["large"] = torch.rand(1 << 16)
    snapshotter, trained = Snapshotter(state, 0, 1), nans.Trained()
    for _ in range(2):
        saved(snapshotter), trained.unproven([state["model"]])
    check, watch = state_check.StateCheck({}, {id(state["model"][0].weight)}), state_check._Watch()
    check._find(state["optimizer"], watch), check.close()
    assert snapshotter._finder._recording.last and trained._recording.last and watch.recording.last

    slot = Slot.create(1 << 21, "test")
    snapshot = snapshotter.take(SnapshotId(1, 1), lambda _: slot, lazy=True)
    state["dict"]["large"] += 1
    with pytest.raises(CorruptError, match="dict/large was changed"):
        snapshot.wait()
    snapshotter.forget(slot), slot.close()

    moments = state["optimizer"].state
    held = [*state["dict"].values(), *state["model"].buffers(), *state["model"].parameters()]
    held = [*map(weakref.ref, held), *(weakref.ref(m["exp_avg"]) for m in moments.values())]
    del moments
    state.clear()
    snapshotter._history = None
    gc.collect()
    assert not any(tensor() is not None for tensor in held)


def test_sharded_parameters_are_followed_when_gathered_and_when_their_parts_change(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(nn.Sequential(fully_shard(nn.Linear(4, 4)), nn.Linear(4, 4)))
        optimizer = torch.optim.AdamW(model.parameters())
        pair = Pair({"model": model, "optimizer": optimizer}, monkeypatch)
        for _ in range(3):
            model(torch.rand(2, 4)).sum().backward()
            optimizer.step()
            before = pair.compare()
        assert pair.skipped == 2
        model.unshard()
        assert pair.compare() == before
        moment = optimizer.state[model[0].weight]["exp_avg"]
        moment._local_tensor = torch.ones(4, 4)
        assert (changed := pair.compare()) != before
        whole = distribute_tensor(torch.ones(4, 4), moment.device_mesh, [Replicate()])
        skipped, moment._spec = pair.skipped, whole._spec
        assert pair.compare() == changed and pair.skipped == skipped
    finally:
        dist.destroy_process_group()


def step(model, optimizer):
    model(torch.rand(3, 4, dtype=next(model.parameters()).dtype)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def reallocate(tensor):
    """As FSDP does. The allocator may well give the same address again."""
    storage = tensor.untyped_storage()
    nbytes = storage.nbytes()
    storage.resize_(0), storage.resize_(nbytes), tensor.data.fill_(3)


class Extra(nn.Linear):
    def get_extra_state(self):
        return self.bias.tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda s: s["model"].double(),
        lambda s: s["model"].to_empty(device="cpu")[0].reset_parameters(),
        lambda s: s["model"].load_state_dict(build()["model"].state_dict(), assign=True),
        lambda s: s["optimizer"].load_state_dict(copy.deepcopy(build()["optimizer"].state_dict())),
        lambda s: (s["optimizer"].state.clear(), step(s["model"], s["optimizer"])),
        lambda s: s["optimizer"].add_param_group({"params": [s["dict"]["a"].requires_grad_()]}),
        lambda s: s["dict"]["a"].set_(torch.rand(4, 4)),
        lambda s: s["dict"]["a"].set_(s["dict"]["b"]),
        lambda s: s["dict"]["a"].t_(),
        lambda s: s["dict"]["a"].share_memory_().fill_(2),
        lambda s: reallocate(s["model"][0].weight),
        lambda s: parametrizations.weight_norm(s["model"][0]),
        lambda s: prune.l1_unstructured(s["model"][0], "weight", 2),
        lambda s: setattr(s["model"][0], "__class__", Extra),
        lambda s: s["array"].fill(5),
        lambda s: s["list"].reverse(),
    ],
)
def test_what_torchs_own_functions_change_is_seen(change, monkeypatch):
    pair = Pair(state := build() | {"array": np.zeros(3)}, monkeypatch)
    before = pair.compare()[:3]
    assert pair.compare()[:3] == before and pair.skipped == 1
    change(state)
    assert pair.compare()[:3] == pair.compare(lazy=True)[:3] != before


@pytest.mark.parametrize("reshards", [True, False])
def test_sharded_training_with_evaluations_and_restores_is_followed(reshards, monkeypatch):
    slot = Slot.create(1 << 21, "test")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        for part in (model[0], model):
            fully_shard(part, reshard_after_forward=reshards)
        optimizer = torch.optim.AdamW(model.parameters())
        pair, trained = Pair({"model": model, "optimizer": optimizer}, monkeypatch), nans.Trained()
        step(model, optimizer)
        length = pair.walking.take(SnapshotId(1, 1), lambda _: slot, lazy=False).wait()
        first = pair.compare()
        for number in range(8):
            step(model, optimizer)
            if number % 3 == 2:
                with torch.no_grad():
                    model(torch.rand(3, 4))
            assert not trained.unproven([model])
            assert pair.compare(lazy=number % 2 == 0)[0] != first[0]
        pair.walking.load(memoryview(bytes(slot.view[:length])))  # unknown to the other one
        assert by_key(pair.compare()) == by_key(first)
        pair.walking.forget(slot)
    finally:
        slot.close()
        dist.destroy_process_group()


@pytest.mark.parametrize("seed", range(3))
def test_the_guards_find_the_tensors_that_a_walk_would(seed, monkeypatch):
    monkeypatch.setattr(facts, "MOST_WALKS_UNRECORDED", 1)
    monkeypatch.setattr(nans, "maybe_not_finite", lambda found, *_: found)
    state, rng = build(), random.Random(seed)
    models, optimizer = [state["model"]], state["optimizer"]
    trained, watch = nans.Trained(), state_check._Watch()
    check = state_check.StateCheck({}, set())
    check.close()

    def compare():
        assert [*map(id, trained.unproven(models))] == [*map(id, nans.Trained().unproven(models))]
        one, other = (check._find(optimizer, each) for each in (watch, state_check._Watch()))
        assert one[0] == other[0]
        assert [*map(id, (*one[1], *one[2]))] == [*map(id, (*other[1], *other[2]))]

    for number in range(len(changes(state, rng))):
        compare()
        assert trained._recording.last and watch.recording.last
        undo = changes(state, rng)[number]()
        compare()
        if callable(undo):
            undo()
