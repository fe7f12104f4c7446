"""Rebuilds a checkpoint's state as nested dicts, with optimizers as `get_state_dict` gives them."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from slurmft.checkpoint import values
from slurmft.checkpoint.reader import Reader
from slurmft.checkpoint.shard import Values
from slurmft.checkpoint.walk import name_of

_GROUPS = "/param_groups/"
_UNNAMED = re.compile(r"\[\d+]/?")  # a parameter that is not in the state, or an empty group


@dataclass(frozen=True)
class Stored:
    """A placeholder for the tensor that is saved under this key."""

    key: str


def nested_state(reader: Reader) -> dict[str, Any]:
    state: dict[str, Any] = {}
    # Notes on the state's structure, and on its tensor subclasses, are for a restore alone.
    keys = [k for k in (*reader.groups, *reader.value_ranks) if k[0] != "/" and k[-2:] != "//"]
    parents = {key[: at + 1] for key in keys for at, c in enumerate(key[:-1]) if c == "/"}
    # A parent's own value is only an outline.
    keys = [key for key in keys if key.removesuffix("/") + "/" not in parents]
    for name, groups in sorted(
        _optimizers(reader).items()
    ):  # A wrapper comes before its inner one.
        mine = (f"{name}/state/", name + _GROUPS)
        own = [key for key in keys if key.startswith(mine)]
        keys = [key for key in keys if not key.startswith(mine)]
        _put(state, name, _optimizer(reader, name, groups, own))
    for key in keys:
        _put(state, key.removesuffix("/"), _item(reader, key))
    return state


def _item(reader: Reader, key: str) -> Any:
    return Stored(key) if key in reader.groups else values.decode(reader.value(key), key)


def _name(segment: str) -> str:
    try:
        return str(name_of(segment))
    except (ValueError, SyntaxError):
        return segment[1:-1]


def _put(tree: dict[str, Any], key: str, item: Any) -> None:
    *path, last = map(_name, key.split("/"))
    for name in path:
        tree = tree.setdefault(name, {})
    tree[last] = item


def _optimizers(reader: Reader) -> dict[str, list[dict[str, bytes]]]:
    """Each optimizer's groups, as the encoded hyperparameters of each parameter in them.

    Only a shard still tells the groups apart. Pipeline stages' groups are joined by their number.
    """
    found: dict[str, list[dict[str, bytes]]] = {}
    holders = {g.ranks[0] for g in reader.manifest.values if any(_GROUPS in k for k in g.keys)}
    for rank in sorted(holders):
        counts: dict[str, int] = {}
        section = reader.shard(rank).tail.sections.values
        for keys, encoded in msgspec.msgpack.decode(section, type=Values):
            key, marker, first = keys[0].partition(_GROUPS)
            if marker and (first in reader.groups or _UNNAMED.fullmatch(first)):
                groups, number = found.setdefault(key, []), counts.get(key, 0)
                if number == len(groups):
                    groups.append({})
                groups[number] |= {k.removeprefix(key + _GROUPS): encoded for k in keys}
                counts[key] = number + 1
    # An object's own "param_groups" are exported as they are.
    return {key: groups for key, groups in found.items() if f"{key}/" not in reader.value_ranks}


def _optimizer(
    reader: Reader, key: str, groups: list[dict[str, bytes]], own: list[str]
) -> dict[str, Any]:
    parameters = [p for group in groups for p in group if not p.endswith("/")]
    one_module = len({parameter.rpartition("/")[0] for parameter in parameters}) == 1
    names = {
        parameter: ".".join(map(_name, parameter.split("/")[-1 if one_module else 0 :]))
        for parameter in parameters
    }
    result: dict[str, Any] = {"state": {}, "param_groups": []}
    for group in groups:
        members = [names[parameter] for parameter in group if parameter in names]
        settings = values.decode(next(iter(group.values())), key)
        result["param_groups"].append(settings | {"params": members})
    for saved in own:
        part, *path = saved.removeprefix(f"{key}/").split("/")
        if part == "param_groups" and saved in reader.groups:  # a rate that is a tensor
            result[part][int(_name(path[0]))][_name(path[1])] = Stored(saved)
        elif part == "state":
            depth = next((n for n in range(len(path)) if "/".join(path[:n]) in names), None)
            if depth is None:  # The parameter has left its group.
                continue
            fields = result[part].setdefault(names["/".join(path[:depth])], {})
            _put(fields, "/".join(path[depth:]).removesuffix("/"), _item(reader, saved))
    # Add the keys of flatten_optimizer_state_dict too, which load into any grouping.
    for group in result["param_groups"]:
        plain = {k: v for k, v in group.items() if k != "params"}
        result |= {f"param_groups.{n}.{k}": v for n in group["params"] for k, v in plain.items()}
    return result
