"""Fills a state from a shard or a checkpoint, in two halves so that ranks can agree in between.

Opening matches the state with what was saved, and changes nothing. Running overwrites it. A rank
whose own shard fits reads that alone; any other looks its boxes up in the index, and takes them
from whichever shards have them.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from slurmft.checkpoint import gradients, rng, tensors, values
from slurmft.checkpoint._copy import Engine, Plan
from slurmft.checkpoint.binding import Binding
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.changes import History
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.indexed_reader import IndexedReader
from slurmft.checkpoint.manifest import Kind
from slurmft.checkpoint.matching import Saved
from slurmft.checkpoint.reader import Reader, StoredShard
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.shard import Entry, Tail
from slurmft.errors import CorruptError, MismatchError

log = logging.getLogger(__name__)

_NAMED_PROBLEMS = 20


class Target(NamedTuple):
    state: Mapping[Any, Any]
    rank: int
    world_size: int
    engine: Engine
    history: History | None = None


def mismatch(where: str, problems: Iterable[str]) -> MismatchError:
    lines = list(dict.fromkeys(problems))
    if len(lines) > _NAMED_PROBLEMS:
        lines[_NAMED_PROBLEMS:] = [f"and {len(lines) - _NAMED_PROBLEMS} more"]
    return MismatchError("\n  ".join([f"{where} does not fit the state:", *lines]))


def extra(keys: Iterable[str]) -> list[str]:
    return [f"{key} is extra: it is saved, but not in the state" for key in sorted(keys)]


def unclaimed(saved: Iterable[str], claimed: Collection[str], warm_start: bool) -> set[str]:
    left = {key for key in saved if key not in claimed and gradients.MARK not in key}
    if not warm_start:
        return left
    # A warm start may take the weights alone, and never takes hyperparameters.
    taken = {key.partition("/")[0] for key in claimed}
    return {k for k in left if k.partition("/")[0] in taken and "/param_groups/" not in k}


class Restore:
    """Owns an opened shard or checkpoint that fits the state. Close it after use."""

    def __init__(
        self,
        binding: Binding,
        read: Callable[[dict[str, Tensor]], None],
        data_state: dict[str, Any],
        own: Tail | None,
        resharded: bool = False,
        inherited_rng: dict[str, Any] | None = None,
    ) -> None:
        self.resharded = resharded
        self.keys = list(binding.match.targets)
        self.unclaimed: set[str] = set()  # Saved tensors that some other rank must have.
        self.resources = contextlib.ExitStack()
        self._binding = binding
        self._read = read
        self._data_state = data_state
        self._rng = _rng_of(own) if own else inherited_rng

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()

    def run(self) -> dict[str, Any]:
        """Overwrites the state, and returns the data state."""
        targets = self._binding.match.targets
        held = {key: tensors.local(tensor, key) for key, tensor in targets.items()}
        dense = {
            key: t if tensors.is_dense(t) else torch.empty(t.shape, dtype=t.dtype, device=t.device)
            for key, t in held.items()
            if t.numel()
        }
        self._read(dense)
        for key, tensor in dense.items():
            if tensor is not held[key]:
                # An expanded dimension has one element in memory.
                once = tuple(slice(None if stride else 1) for stride in held[key].stride())
                with torch.inference_mode(held[key].is_inference()), torch.no_grad():
                    held[key][once].copy_(tensor[once])
        # Autograd, and caches that go by version, cannot see native writes.
        torch.autograd.graph.increment_version([*targets.values(), *held.values()])
        for change in self._binding.match.changes:
            change()
        if self._binding.unsaved:
            log.warning("not saved, so left as they are: %s", ", ".join(self._binding.unsaved))
        if self._binding.unused:
            log.warning("saved, but not in the state: %s", ", ".join(self._binding.unused))
        if self._rng:
            rng.restore(self._rng)
            if "ddp" in self._rng and self._binding.history:
                self._binding.history.buckets.restore(self._rng["ddp"])
        return self._data_state


def from_memory(target: Target, shard: memoryview) -> Restore:
    tail = Tail.of(shard)
    tail.expect(tail.id, target.rank)
    binding, problems = _bind_shard(target, tail)
    if problems:
        raise mismatch(f"the snapshot of step {tail.id.step}", problems)
    return Restore(binding, functools.partial(_load, target, tail, shard), tail.data_state, tail)


def from_store(target: Target, repository: Repository, id: SnapshotId, warm_start: bool) -> Restore:
    with contextlib.ExitStack() as resources:
        restore, own, damage = None, None, None
        try:
            if not warm_start:
                stored = StoredShard(repository, id, target.rank)
                resources.callback(stored.close)
                repository.check_shard(id, target.rank, stored.tail.checksum)
                own = stored
        except CorruptError as error:  # This is no damage if the checkpoint had fewer ranks.
            damage = error
        if own and own.tail.world_size == target.world_size:
            restore = _from_own_shard(target, own)
        if not restore:
            reader = resources.enter_context(IndexedReader(repository, id, target.rank))
            same_size = reader.manifest.world_size == target.world_size
            if damage and same_size:  # No other shard has this rank's RNG.
                raise damage
            tail = own.tail if own and same_size else None
            restore = _from_any_shards(target, reader, tail, warm_start)
        restore.resources = resources.pop_all()
        return restore


def _bind_shard(target: Target, tail: Tail) -> tuple[Binding, list[str]]:
    entries = tail.entries
    kinds = {k: Kind(e.dtype, e.item_bytes, e.shape, e.distributed) for k, e in entries.items()}
    boxes = {key: Box(entry.offset, entry.local_shape) for key, entry in entries.items()}
    saved = Saved(kinds, tail.values, tail.values.__getitem__, (), tail.values, boxes)
    binding = Binding(target.state, saved, False, target.history)
    problems = binding.match.problems + extra(entries.keys() - binding.match.targets.keys())
    if tail.world_size != target.world_size:
        problems.append(f"it is of {tail.world_size} ranks, not {target.world_size}")
    for key, tensor in binding.match.targets.items() if not problems else ():
        if tensors.box(tensor, key) != boxes[key]:
            problems.append(f"{key} is sharded in another way")
        elif tensor.itemsize != entries[key].item_bytes:
            raise CorruptError(f"{tail.where} has an impossible index entry for {key}")
    return binding, problems


def _from_own_shard(target: Target, shard: StoredShard) -> Restore | None:
    tail = shard.tail
    binding, problems = _bind_shard(target, tail)
    if problems:
        return None
    if (view := shard.blob.view()) is None:
        read = functools.partial(_load_windows, tail, shard.windows())
    else:  # A second pass over a mapped file is cheap, and spares the state from a bad one.
        tail.check(view[: tail.data_bytes])
        read = functools.partial(_load, target, tail, view)
    return Restore(binding, read, tail.data_state, tail)


def _from_any_shards(target: Target, reader: Reader, own: Tail | None, warm_start: bool) -> Restore:
    kinds = {
        key: Kind(group.dtype, group.item_bytes, group.shape, group.distributed)
        for key, (group, *_) in reader.groups.items()
    }
    differing = set(reader.manifest.differing)
    saved = Saved(kinds, reader.value_ranks, reader.value, differing, own.values if own else None)
    binding = Binding(target.state, saved, warm_start, target.history)
    left = unclaimed(kinds, binding.match.targets, warm_start)
    surely = _nobody_has(left, binding) if target.world_size > 1 else left
    if problems := binding.match.problems + extra(surely):
        raise mismatch(reader.where, problems)

    def read(dense: dict[str, Tensor]) -> None:
        requests = []
        for key, tensor in dense.items():
            box = tensors.box(binding.match.targets[key], key)
            assert box is not None
            requests.append((key, box, functools.partial(_put, tensors.as_bytes(tensor))))
        reader.read(requests)

    data_state = own.data_state if own else reader.manifest.data_state
    inherited = None if own or warm_start else _inherited_rng(reader, target.rank)
    restore = Restore(binding, read, data_state, own, resharded=True, inherited_rng=inherited)
    restore.unclaimed = left
    return restore


def _rng_of(tail: Tail) -> dict[str, Any]:
    states: dict[str, Any] = values.decode(tail.sections.rng, "the RNG states")
    return states


def _inherited_rng(reader: Reader, rank: int) -> dict[str, Any]:
    """The RNG states for a new world size. Rank 0's win, so ranks that share a seed stay alike."""
    found: dict[str, Any] = {}
    for donor in (rank, 0):
        if donor < reader.manifest.world_size:
            with contextlib.suppress(CorruptError):  # Replicas may have everything else.
                found |= rng.same_seed(_rng_of(reader.shard(donor).tail))
    return found


def _nobody_has(unclaimed: Collection[str], binding: Binding) -> set[str]:
    """Saved keys that no rank can have: no other stage holds the bias of this rank's weight."""
    modules = tuple(key + "/" for key in binding.modules)
    return {
        key
        for key in unclaimed
        if key.startswith(modules) and key.rpartition(".")[0] + ".weight" in binding.match.targets
    }


def _put(destination: Tensor, where: tuple[slice, ...], data: np.ndarray) -> None:
    if destination.is_cpu:
        destination.numpy()[where] = data
    else:
        with torch.inference_mode(destination.is_inference()):
            destination[where].copy_(torch.from_numpy(np.require(data, requirements=("C", "W"))))


def _load(target: Target, tail: Tail, shard: memoryview, dense: dict[str, Tensor]) -> None:
    """Verifies and copies in one pass, a run of tensors on the same device at a time."""
    runs: list[tuple[int, list[Entry]]] = []
    for key, entry in tail.entries.items():
        if key in dense:
            if not runs or runs[-1][0] != dense[key].get_device():
                runs.append((dense[key].get_device(), []))
            runs[-1][1].append(entry)
    edges = [*(entries[0].position for _, entries in runs), tail.data_bytes]
    if any(start % tail.chunk_bytes for start in edges[:-1]):
        # Tensors have changed device since the save, and two devices now share a chunk.
        tail.check(shard[: tail.data_bytes])
        _load_windows(tail, [(0, shard[: tail.data_bytes])], dense)
        return
    for (device, entries), start, end in zip(runs, edges, edges[1:], strict=False):
        segments = [(dense[e.key].data_ptr(), e.position - start, e.nbytes) for e in entries]
        plan = Plan(segments, end - start, tail.chunk_bytes, device)
        crcs = tail.crcs_of(start, end - start)
        if bad := target.engine.load(plan, shard[start:end], crcs, tensors.stream(device)):
            raise tail.bad([start // tail.chunk_bytes + chunk for chunk in bad])


def _load_windows(
    tail: Tail, windows: Iterable[tuple[int, memoryview]], dense: dict[str, Tensor]
) -> None:
    """Copies windows, which are verified already, into the tensors."""
    pending = [entry for key, entry in reversed(tail.entries.items()) if key in dense]
    for start, window in windows:
        data, end = np.frombuffer(window, np.uint8), start + len(window)
        while pending and (entry := pending[-1]).position < end:
            first, last = max(start, entry.position), min(end, entry.position + entry.nbytes)
            where = (slice(first - entry.position, last - entry.position),)
            _put(
                tensors.as_bytes(dense[entry.key]).view(-1),
                where,
                data[first - start : last - start],
            )
            if last < entry.position + entry.nbytes:
                break
            pending.pop()
