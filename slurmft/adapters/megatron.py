"""Megatron-Core's sharded state dicts, saved so that they restore into any other layout.

A tensor goes by its `ShardedTensor`'s key and offset, and not by its place in the dict, which
depends on the pipeline stage. A rank can hold only one box of each of the engine's keys. So a layer
or an expert, which Megatron puts on a leading axis, gets a key of its own, and so does each half of
a gated MLP's weight.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
)

from slurmft.adapters.support import check_version
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.foreign import SHARDED_FORMAT, is_sharded
from slurmft.checkpoint.tensors import Piece

FORMAT = 1
Path = tuple[Any, ...]


def pieces(tree: Any) -> dict[str, Any]:
    """The flat form that is saved. Its tensors share their memory with the tree's."""
    check_version("megatron-core")
    return dict(_entries(_built(tree)).values()) | {SHARDED_FORMAT: FORMAT}


def loaded(tree: Any, saved: dict[str, Any]) -> Any:
    """What `dist_checkpointing.load` would return for the tree."""
    if saved[SHARDED_FORMAT] != FORMAT:
        raise ValueError(f"it has format {saved[SHARDED_FORMAT]}: upgrade slurmft")
    built = _built(tree)
    entries = _entries(built)

    def value(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, LocalNonpersistentObject):
            return leaf.unwrap()
        item = saved[entries[path][0]]
        if isinstance(leaf, ShardedObject) and isinstance(leaf.data, io.BytesIO):
            return io.BytesIO(item)
        return item.local if isinstance(item, Piece) else item

    def merged(path: Path, leaf: Any) -> Any:
        part = _at(values, path)
        return leaf.merge_fn(part) if isinstance(leaf, ShardedTensorFactory) else part

    values = _mapped(built, value)
    return _mapped(tree, merged)


@torch.no_grad()
def fill(tree: Any, saved: dict[str, Any]) -> None:
    """Restores a tree that is in the state by itself, with no object to load it."""
    values = loaded(tree, saved)
    for path, leaf in list(_leaves(tree)):
        value = _at(values, path)
        if isinstance(leaf, ShardedTensor | ShardedTensorFactory):
            if value is not leaf.data:
                leaf.data.copy_(value)
        elif isinstance(leaf, ShardedObject):
            leaf.data = value
        elif not isinstance(leaf, LocalNonpersistentObject):
            _at(tree, path[:-1])[path[-1]] = value


def _entries(built: Any) -> dict[Path, tuple[str, Any]]:
    """The name and the saved form of each leaf."""
    entries: dict[Path, tuple[str, Any]] = {}
    tensors: dict[str, dict[Path, Any]] = defaultdict(dict)
    for path, leaf in _leaves(built):
        if isinstance(leaf, ShardedTensor):
            leading = leaf.global_offset[: leaf.prepend_axis_num]
            tensors[leaf.key + "".join(f"@{index}" for index in leading)][path] = leaf
        elif isinstance(leaf, ShardedObject):
            data = leaf.data.getvalue() if isinstance(leaf.data, io.BytesIO) else leaf.data
            entries[path] = (leaf.unique_key.replace("/", "@"), data)
        elif not isinstance(leaf, LocalNonpersistentObject):
            entries[path] = ("common:" + ":".join(map(str, path)), leaf)
    for name, parts in tensors.items():
        offsets = sorted({_box(leaf).offset for leaf in parts.values()})
        for path, leaf in parts.items():
            suffix, item = _piece(leaf, offsets)
            entries[path] = (name + suffix, item)
    return entries


def _piece(leaf: Any, offsets: list[tuple[int, ...]]) -> tuple[str, Any]:
    """A suffix for its key, and its tensor. `offsets` are those of all of this rank's boxes."""
    shape, box = list(leaf.global_shape[leaf.prepend_axis_num :]), _box(leaf)
    if len(offsets) == 1:
        return "", Piece.of(leaf.data, shape, box)
    for axis, size in enumerate(shape):
        part, rest = divmod(size, len(offsets))
        first = Box(offsets[0], box.shape)
        regular = [first.narrow(axis, n * part, 0).offset for n in range(len(offsets))]
        if not rest and offsets == regular and first.offset[axis] + box.shape[axis] <= part:
            shape[axis] = part
            return f"#{offsets.index(box.offset)}", Piece.of(leaf.data, shape, first)
    # Such boxes, as in the distributed optimizer's buckets, restore only in the same layout.
    return "+" + ",".join(map(str, box.offset)), Piece.of(
        leaf.data, box.shape, Box.whole(box.shape)
    )


def _box(leaf: Any) -> Box:
    return Box(tuple(leaf.global_offset[leaf.prepend_axis_num :]), tuple(leaf.local_shape))


def _built(tree: Any) -> Any:
    return _mapped(tree, lambda _, leaf: leaf.build() if _is_factory(leaf) else leaf)


def _is_factory(leaf: Any) -> bool:
    return isinstance(leaf, ShardedTensorFactory)


def _is_branch(tree: Any) -> bool:
    """A container with nothing of Megatron's in it is saved whole, as one leaf."""
    return isinstance(tree, dict | list) and (is_sharded(tree) or _has_unsaved(tree))


def _has_unsaved(tree: Any) -> bool:
    if isinstance(tree, dict | list):
        return any(map(_has_unsaved, tree.values() if isinstance(tree, dict) else tree))
    return isinstance(tree, LocalNonpersistentObject)


def _leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if _is_branch(tree):
        for name, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaves(child, (*path, name))
    else:
        yield path, tree


def _mapped(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if not _is_branch(tree):
        return change(path, tree)
    if isinstance(tree, dict):
        return {name: _mapped(child, change, (*path, name)) for name, child in tree.items()}
    return [_mapped(child, change, (*path, name)) for name, child in enumerate(tree)]


def _at(tree: Any, path: Path) -> Any:
    for name in path:
        tree = tree[name]
    return tree
