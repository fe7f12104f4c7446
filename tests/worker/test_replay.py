"""Loaders of every kind give a plain loop's batches, resume exactly, and check that they did."""

import copy
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from slurmft import Batches, Checkpointer
from slurmft.checkpoint import loaders
from slurmft.checkpoint.replay import tape
from slurmft.checkpoint.replay.fingerprint import fingerprint, ledger
from slurmft.errors import InputError, MismatchError
from tests.worker import loader_parts as parts
from tests.worker import stored_loaders
from tests.worker.lives import live
from tests.worker.loader_parts import make_loader, noise, reading, seed

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|fork|worker)")
STEPS = 13


def plain_loop(make, steps=STEPS):
    seed()
    stream = parts.by_hand(make(), {"epoch": 0})
    return [[next(stream).tolist(), noise()] for _ in range(steps)]


def resumed(make, stops, folder, bare=False):
    """Each life builds its objects anew, in this process."""
    results = []
    for stop in stops:
        seed()
        state, at = reading(make(), bare)
        with Checkpointer(folder, state) as checkpointer:
            first = checkpointer.restore() or 0
            results += [[at(index).tolist(), noise()] for index in range(first, stop)]
            checkpointer.save(stop)
    return results


def killed(make, stops, folder, bare=False, ranks=1):
    def build():
        state, at = reading(make(), bare)
        return state, lambda number: [at(number - 1).tolist(), noise()]

    return live(build, folder, stops, ranks)


@pytest.mark.parametrize(
    "choice",
    [
        *({"sampler": name, "dataset": "augmented"} for name in parts.SAMPLERS),
        *({"dataset": name, "sampler": "random"} for name in parts.MAPS | parts.STREAMS),
    ],
    ids=lambda choice: next(iter(choice.values())),
)
def test_each_part_gives_a_plain_loops_batches_through_resumes(choice, tmp_path):
    for kind, bare in (("torch", False), ("torchdata", True)):

        def make(kind=kind):
            return make_loader(kind, **choice)

        assert resumed(make, [5, 8, STEPS], tmp_path / kind, bare) == plain_loop(make)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, dataset, workers, bare",
    [
        ("torch", "augmented", "two", False),
        ("torch", "by epoch", "persistent", False),
        ("torch", "caches its draws", "persistent", False),
        ("torch", "shuffle buffer", "persistent", True),
        ("torchdata", "stream", "one", False),  # torchdata alone loses batches at a second resume.
        ("torchdata", "stream", "one", True),
        ("torchdata", "stateful stream", "two", True),
    ],
)
def test_workers_go_on_where_they_were(kind, dataset, workers, bare, tmp_path):
    def make():
        return make_loader(kind, dataset, "random", workers)

    assert killed(make, [2, 4, 7, STEPS], tmp_path, bare) == plain_loop(make)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [name for name in parts.KINDS if name.startswith("accelerate")])
def test_accelerates_loaders_resume_within_an_epoch_and_at_its_end(kind, tmp_path):
    import accelerate  # noqa: F401

    def make():
        return make_loader(kind, "augmented", "random")

    def unwatched():
        stream = parts.by_hand(make(), {"epoch": 0})
        return {}, lambda _: [next(stream).tolist(), noise()]

    expected = live(unwatched, tmp_path / "plain", [STEPS])
    assert len(expected) == STEPS
    for bare in (False, True):
        assert killed(make, [2, 5, STEPS], tmp_path / str(bare), bare) == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["accelerate stateful", "accelerate dispatching"])
def test_accelerates_loaders_resume_on_two_ranks(kind, tmp_path):
    import accelerate  # noqa: F401
    import datasets  # noqa: F401  (Accelerate imports it, which each fork would pay for.)

    def make():
        return make_loader(kind, "augmented", "random")

    expected = killed(make, [8], tmp_path / "unbroken", ranks=2)
    assert len(expected) == 8
    assert killed(make, [3, 5, 8], tmp_path / "killed", ranks=2) == expected


@pytest.mark.slow
def test_a_shuffled_stream_of_the_datasets_library_loses_nothing_from_its_buffer(tmp_path):
    import datasets

    def make():
        rows = datasets.Dataset.from_dict({"x": list(range(20))}).to_iterable_dataset(num_shards=2)
        shuffled = rows.shuffle(seed=1, buffer_size=6)
        return StatefulDataLoader(shuffled, 2, collate_fn=lambda b: torch.tensor([b[0]["x"]]))

    assert resumed(make, [4, 12, 16], tmp_path) == plain_loop(make, 16)


def test_a_stream_with_its_own_state_reads_only_its_last_batch_again():
    first, second = (make_loader("torchdata", "stateful stream") for _ in range(2))
    (old := Batches(first)).at(3)
    (new := Batches(second)).load_state_dict(old.state_dict())
    assert (new.at(4).floor() >= 8).all() and second.dataset.reads == 2 * parts.BATCH


class Counted:
    """A loader that is no DataLoader, and keeps its own place."""

    def __init__(self):
        self.hidden = memoryview(bytearray(1))

    def __iter__(self):
        while self.hidden[0] < 200:
            self.hidden[0] += 1
            yield torch.tensor(self.hidden[0])

    def state_dict(self):
        return {"place": torch.tensor(self.hidden[0])}

    def load_state_dict(self, state):
        self.hidden[0] = int(state["place"])


def test_any_loader_with_a_state_of_its_own_resumes_by_it(tmp_path):
    assert [batch for batch, _ in resumed(Counted, [1, 4, 6], tmp_path)] == [1, 2, 3, 4, 5, 6]


class SeedsEachProcess(parts.Sized):
    """As transformers' collator for masked language models does."""

    pid = None

    def __getitem__(self, index):
        if self.pid != os.getpid():
            self.pid, self.generator = os.getpid(), random.Random(1)
        return index + self.generator.random()


class HiddenState(parts.Sized):
    """As a native library's generator is, in a worker that starts afresh for each epoch."""

    def __init__(self):
        self.hidden = iter(range(0, 9999, 100))

    def __getitem__(self, index):
        return index + next(self.hidden)


@pytest.mark.slow
@pytest.mark.parametrize("dataset, workers", [(SeedsEachProcess, 0), (HiddenState, 1)])
def test_state_that_is_tied_to_a_process_comes_back(dataset, workers, tmp_path):
    def make():
        return DataLoader(dataset(), 2, shuffle=True, num_workers=workers)

    assert killed(make, [3, 9, STEPS], tmp_path) == plain_loop(make)


def test_a_full_tape_stays_bounded_and_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(tape, "MAX_BYTES", 12_000)

    def make():
        return make_loader("torch", "augmented", "draws as it goes")

    unbroken = resumed(make, [STEPS], tmp_path / "unbroken")
    assert resumed(make, [3, 4, 9, STEPS], tmp_path / "killed") == unbroken
    batches = Batches(make())
    batches.at(4)
    recording = batches.cursor.record.recording
    assert recording.private.keys() == {"torch", "random"} and 4 not in recording.draws


class Scaled(parts.Plain):
    scale = 1

    def __getitem__(self, index):
        return index * self.scale


def test_what_the_script_changes_in_a_dataset_is_kept_and_raises_no_alarm(tmp_path):
    def run(folder, stops):
        results = []
        for stop in stops:
            batches = Batches(DataLoader(data := Scaled(), 2))
            with Checkpointer(folder, {"batches": batches}) as checkpointer:
                for index in range(checkpointer.restore() or 0, stop):
                    results.append(batches.at(index).tolist())
                    if index in (1, 3):
                        data.scale *= 10
                checkpointer.save(stop)
        return results

    assert run(tmp_path, [2, 3, 6]) == [[0, 1], [2, 3], [40, 50], [60, 70], [800, 900], [0, 100]]


class Alternating(IterableDataset):
    def __init__(self):
        self.shards = [np.arange(4), np.arange(4) + 10]
        self.shard, self.passes = self.shards[0], 0

    def __iter__(self):
        self.shard, self.passes = self.shards[self.passes % 2], self.passes + 1
        return iter(self.shard)


def test_a_restore_fills_only_the_containers_that_were_changed_in_place(tmp_path):
    def make():
        return DataLoader(Alternating(), 2)

    assert resumed(make, [5, 9], tmp_path) == plain_loop(make, 9)

    def weighted():
        sampler = WeightedRandomSampler(torch.tensor([1.0, 0, 0]), 2)
        return Batches(DataLoader(range(3), sampler=sampler)), sampler.weights

    (old, old_weights), (new, weights) = weighted(), weighted()
    old.at(0)
    old_weights[:] = torch.tensor([0, 1, 0])
    new.load_state_dict(old.state_dict())
    assert [new.at(index).item() for index in (1, 2)] == [0, 1]
    weights[:] = torch.tensor([0, 0, 1])  # The script's reference must still be the sampler's.
    assert new.at(4).item() == 2


def test_a_bare_loader_begins_the_epoch_that_the_script_has_gone_on_to(tmp_path):
    def run(folder, stops):
        results = []
        for stop in stops:
            loader = make_loader("torchdata", sampler="sharded")
            with Checkpointer(folder, {"loader": loader}) as checkpointer:
                step = checkpointer.restore() or 0
                for epoch in range(step // len(loader), stop // len(loader)):
                    loader.sampler.set_epoch(epoch)
                    for batch in loader:
                        results.append(batch.tolist())
                        checkpointer.save(step := step + 1)
        return results

    assert run(tmp_path / "killed", [3, 9]) == run(tmp_path / "unbroken", [9])


def test_a_bare_loader_can_still_be_copied_and_is_refused_if_it_is_being_read():
    loaders.adopt({"loader": (loader := DataLoader(range(4), 2))})
    twin = copy.deepcopy(loader)
    assert type(twin) is DataLoader
    iterator = iter(twin)
    with pytest.raises(InputError, match="the loader 'train' is being read already"):
        loaders.adopt({"train": twin})
    assert next(iterator).tolist() == [0, 1]


class Secure(parts.Plain):
    def __init__(self):
        self.dice = random.SystemRandom()


def test_what_cannot_repeat_is_refused_by_name_unless_exactness_is_waived():
    for dataset, kind in parts.UNREPEATABLE.items():
        with pytest.raises(InputError, match=f"{kind.__name__}.*exact=False"):
            Batches(make_loader(dataset=dataset)).at(0)
    with pytest.raises(InputError, match="Memoized cannot be resumed exactly"):
        Batches(make_loader(dataset="memoized", workers="persistent")).at(0)
    with pytest.raises(InputError, match=r"loader\.dataset\.dice is a random\.SystemRandom"):
        Batches(DataLoader(Secure()))
    with pytest.raises(InputError, match="in_order=False"):
        Batches(DataLoader(range(9), num_workers=2, in_order=False))
    old, new = (Batches(make_loader(dataset="unseeded"), exact=False) for _ in range(2))
    old.at(1)
    new.load_state_dict(old.state_dict())
    assert new.at(2).floor().tolist() == [4, 5]


class Pictures(parts.CachesItsDraws):
    def __init__(self, random):
        self.cache, self.make = {}, torch.rand if random else torch.ones

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = self.make(100_000)
        return self.cache[index]


def test_a_large_cache_is_left_alone_unless_it_holds_random_draws():
    plain = Batches(DataLoader(Pictures(random=False), 2))
    assert plain.at(7).sum() == 200_000 and len(plain.cursor.state_dict()["own"].value) < 100_000
    with pytest.raises(InputError, match=r"dataset\.cache cannot be resumed exactly"):
        Batches(DataLoader(Pictures(random=True), 2)).at(7)


def test_a_dataset_may_hold_a_list_that_contains_itself():
    dataset = parts.Plain()
    dataset.loop = []
    dataset.loop.append(dataset.loop)
    assert Batches(DataLoader(dataset, 2)).at(1).tolist() == [2, 3]


class Lines(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        return map(int, self.path.read_text().split())


def test_other_data_stops_the_resume_unless_the_change_is_meant(tmp_path, monkeypatch):
    def after(loader, **options):
        (batches := Batches(loader, **options)).load_state_dict(copy.deepcopy(saved))
        return batches.at(2).tolist()

    (file := tmp_path / "data").write_text("0 1 2 3 4 5 6 7")
    (batches := Batches(loader := DataLoader(Lines(file), 2))).at(1)
    saved = batches.state_dict()
    assert after(loader) == [4, 5]
    file.write_text("0 1 2 9 8 7 6 5")
    with pytest.raises(
        MismatchError, match=r"batch 2 of its epoch, from Lines.*files have changed"
    ):
        after(loader)
    assert after(loader, version="cleaned") == [8, 7]
    assert after(DataLoader(Lines(file), 1)) == [2]
    monkeypatch.setattr(ledger, "setup", "other arguments")
    assert after(loader) == [8, 7]

    def sharded(seed):
        return DataLoader(range(40), 4, sampler=DistributedSampler(range(40), 1, 0, seed=seed))

    (batches := Batches(sharded(1))).at(1)
    saved = batches.state_dict()
    with pytest.raises(MismatchError, match=r"loader\.sampler\.seed was 1, and is 2"):
        after(sharded(2))


class CountsAndShards(DistributedSampler):
    def __iter__(self):
        self.epoch = self.passes = getattr(self, "passes", 0) + 1
        return super().__iter__()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_resize_with_the_same_global_batch_is_exact_or_refused(kind, tmp_path):
    def build():
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        sampler = CountsAndShards(range(12), ranks, dist.get_rank() if ranks > 1 else 0)
        state, at = reading(kind(range(12), 4 // ranks, sampler=sampler), kind is not DataLoader)

        def step(number):
            seen = torch.zeros(12).index_fill_(0, at(number - 1), 1)
            if ranks > 1:
                dist.all_reduce(seen)
            return seen.tolist()

        return state, step

    unbroken = live(build, tmp_path / "unbroken", [9])
    results = live(build, tmp_path / "resized", [4]) + live(build, tmp_path / "resized", [7], 2)
    if kind is DataLoader:
        assert results + live(build, tmp_path / "resized", [9]) == unbroken
    else:
        assert "loader's state is for 1 ranks, not 2" in results[-1]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_loaders_go_on_in_their_old_order(version, tmp_path):
    stored = Path(__file__).parent / f"loaders-{version}"
    shutil.copytree(stored / "store", tmp_path / "store")
    expected, results = json.loads((stored / "expected.json").read_text()), []
    for stop in (8, 9, stored_loaders.STEPS):  # It is saved again before its epoch is over.
        state, step = stored_loaders.build()
        with Checkpointer(tmp_path / "store", state) as checkpointer:
            results += [step(index) for index in range(checkpointer.restore(), stop)]
            checkpointer.save(stop)
    assert results == expected


def test_a_fingerprint_goes_by_content_alone():
    tokens = torch.arange(12).view(3, 4)
    batch = {"ids": tokens, "texts": ["a", "b"], "more": (np.arange(3), None, {1, 2})}
    same = dict(reversed(batch.items())) | {"ids": tokens.t().contiguous().t()}
    assert fingerprint(batch) == fingerprint(same)
    others = [
        batch | {"ids": tokens.flip(0)},
        batch | {"ids": tokens.view(4, 3)},
        batch | {"texts": ["ab", ""]},
        batch | {"more": (np.arange(1, 4), None, {1, 2})},
    ]
    assert len({fingerprint(each) for each in [batch, *others]}) == 5
    # A meta tensor has no values, so this fails if any tensor off the CPU is read.
    assert fingerprint(tokens.to("meta")) != fingerprint(tokens.t().to("meta"))
