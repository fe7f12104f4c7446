"""A Config as TOML, and the schema as Markdown, with each key's doc line."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any, get_args

import msgspec
import tomli_w
from msgspec import inspect

from slurmft.config.loading import flatten, keys
from slurmft.config.schema import Config

_NAMES = {
    inspect.BoolType: "boolean",
    inspect.IntType: "integer",
    inspect.FloatType: "number",
    inspect.StrType: "string",
    inspect.LiteralType: "string",
    inspect.TupleType: "pair",
    inspect.StructType: "table",
}


def to_toml(config: Config) -> str:
    values = dict(flatten(msgspec.to_builtins(config)))
    sections = []
    for section, entries in _sections():
        text = f"[{section}]\n" if section else ""
        for key, annotated in entries:
            if key != "phases":
                text += f"# {get_args(annotated)[1].description}\n"
                text += tomli_w.dumps({key.rpartition(".")[2]: values[key]})
        sections.append(text)
    # They come last, and are left out if there are none, so that a person can append another.
    sections.append(f"# {get_args(keys()['phases'])[1].description}\n")
    sections += [f"[[phases]]\n{tomli_w.dumps(phase)}" for phase in values["phases"]]
    return "\n".join(sections)


def reference() -> str:
    """The tables of docs/config.md."""
    defaults = dict(flatten(msgspec.to_builtins(Config())))
    sections = []
    for section, entries in _sections():
        text = f"## [{section}]\n" if section else "## Before any table\n"
        text += "\n| Key | Type | Default | Range | Meaning |\n|---|---|---|---|---|\n"
        for key, annotated in entries:
            kind = inspect.type_info(annotated)
            assert isinstance(kind, inspect.Metadata)
            default = json.dumps(defaults[key])  # For these types, JSON is also TOML.
            meaning = get_args(annotated)[1].description.replace("<", "&lt;").replace("|", "\\|")
            cells = [f"`{key}`", _name(kind.type), f"`{default}`", _range(kind.type), meaning]
            text += f"| {' | '.join(cells)} |\n"
        sections.append(text)
    return "\n".join(sections)


def _sections() -> Iterator[tuple[str, Iterator[tuple[str, Any]]]]:
    return groupby(keys().items(), lambda entry: entry[0].rpartition(".")[0])


def _name(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.VarTupleType):
        return f"list of {_name(kind.item_type)}s"
    return _NAMES[type(kind)]


def _range(kind: inspect.Type) -> str:
    match kind:
        case inspect.LiteralType():
            return ", ".join(f"`{json.dumps(value)}`" for value in kind.values)
        case inspect.VarTupleType():
            return _range(kind.item_type)
        case inspect.TupleType():
            return _range(kind.item_types[0])
        case inspect.IntType() | inspect.FloatType():
            bounds = {"≥": kind.ge, ">": kind.gt, "≤": kind.le, "<": kind.lt}
            return ", ".join(f"{sign} {at}" for sign, at in bounds.items() if at is not None)
    return ""
