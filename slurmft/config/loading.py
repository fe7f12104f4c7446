"""From a TOML file or preset, plus dotted overrides, to a Config with absolute paths."""

import datetime
import difflib
import functools
import logging
import math
import os
import re
import reprlib
import tomllib
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import msgspec
from msgspec.structs import replace

from slurmft.config import llama, phases, pretrained
from slurmft.config.schema import MAX_PHASES, Config, Origin, Phase, Section
from slurmft.errors import InputError
from slurmft.system import lookup
from slurmft.system.files import afresh, raise_if_transient, retrying

MAX_FILE_BYTES = 64 << 20
_PRESETS = resources.files("slurmft.config") / "presets"
_SYNTAX = 'A config is TOML: [table], key = "text in straight quotes", 0.5, true, # comment'
_PATH_KEYS = (
    "data.paths",
    "data.validation_paths",
    "slurm.bad_hosts_dir",
    "checkpoint.uri",
    "checkpoint.warm_start",
)
log = logging.getLogger(__name__)


def presets() -> list[str]:
    return sorted(entry.name.removesuffix(".toml") for entry in _PRESETS.iterdir())


@functools.cache
def keys(section: type[Section] = Config, prefix: str = "") -> dict[str, Any]:
    """Each dotted key's annotated type, in the schema's order."""
    found: dict[str, Any] = {}
    for field in msgspec.structs.fields(section):
        if isinstance(field.default, Section):
            found |= keys(field.type, f"{field.name}.")
        else:
            found[prefix + field.name] = field.type
    return found


def flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and prefix.count(".") < 4:  # deeper than any key
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def load(source: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    source = os.fspath(source)
    if lookup.is_file(own := os.path.join(source, "config.toml")) and source not in presets():
        source = own  # A run's directory stands for its config.
    types = keys()
    table: dict[str, Any] = {}
    for key, value in flatten(_read(source)):
        key = _known(key, types)
        if key in table:
            raise InputError(f"{source} sets {key} twice")
        table[key] = value
    changes = parse_overrides(overrides)
    lines = {key: _line(key, value) for key, value in table.items()}
    if is_preset(source):
        _give_way(table, changes)
    origin = Origin(source=source, lines=lines, overridden=set(changes))
    if changes.get("model.pretrained"):  # it overrides the file's whole model
        for key in llama.SHAPE_KEYS:
            table.pop(f"model.{key}", None)

    nested = _nested(table | changes)
    config = resolve(_from(origin, msgspec.convert(nested, Config)), Path(source).stem)
    if not config.model.pretrained:
        return config
    return _from(config.origin, _with_pretrained_shape(config, nested["model"]))


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    changes, types = {}, keys()
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not an override: write key=value, as train.steps=50")
        key = _known(key.strip(), types)
        changes[key] = _parse(text.strip(), get_args(types[key])[0])
    return changes


def _give_way(preset: dict[str, Any], changes: dict[str, Any]) -> None:
    """An override of a preset holds for the whole run, so the preset's phases must not undo it."""
    kept = [
        {key: value for key, value in flatten(phase) if key not in changes}
        for phase in preset.get("phases", [])
    ]
    preset["phases"] = [phase for phase in kept if len(phase) > 1]
    if changes.get("data.validation_paths"):
        preset.pop("data.validation_fraction", None)


def with_values(config: Config, changes: dict[str, Any]) -> Config:
    """As if the config had been loaded with these overrides, which `values_of` has given."""
    return _from(Origin(overridden=set(changes)), from_values(values_of(config) | changes))


def values_of(config: Config) -> dict[str, Any]:
    """Each dotted key's value, as JSON holds it."""
    return dict(flatten(msgspec.json.decode(msgspec.json.encode(config))))


def from_values(values: dict[str, Any]) -> Config:
    return msgspec.convert(_nested(values), Config)


def _nested(values: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        target = nested.setdefault(section, {}) if section else nested
        target[name] = _phases(value) if key == "phases" else _convert(key, value, keys()[key])
    return nested


def _phases(tables: Any) -> tuple[Phase, ...]:
    example = "phases=[{start_step=1000, data.seq_len=4096}]"
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"write each phase as a [[phases]] table, or in quotes as '{example}'")
    if len(tables) > MAX_PHASES:
        raise InputError(f"there are {len(tables):,} phases, and the limit is {MAX_PHASES}")
    found: dict[int, Phase] = {}
    for table in tables:
        given = {key.lower(): value for key, value in flatten(table)}
        step = _convert("phases.start_step", given.pop("start_step", 0), Annotated[int, None])
        if step < 2:
            raise InputError(
                f"each phase needs a start_step of 2 or more, as in {example}: the first steps "
                "take their values from [data] and [train]"
            )
        if step in found:
            raise InputError(f"two phases have start_step = {step}: make one of them")
        if not given or (others := [key[:100] for key in given if key not in phases.KEYS]):
            raise InputError(
                f"the phase from step {step} sets {others[0] if given else 'nothing'}, and a phase "
                f"sets some of {', '.join(phases.KEYS)}"
            )
        values = {key: _convert(key, value, keys()[key]) for key, value in given.items()}
        found[step] = msgspec.convert({"start_step": step, **values}, Phase)
    return tuple(found[step] for step in sorted(found))


def _from(origin: Origin, config: Config) -> Config:
    vars(config)["origin"] = origin
    return config


def _line(key: str, value: Any) -> str:
    """A relative path says something else in another directory, as when a project has moved."""
    if key == "phases":
        return repr([_resolve_phase(phase) for phase in _phases(value)])
    if key not in _PATH_KEYS:
        return repr(value)
    paths = map(str, value if isinstance(value, list) else [value])
    return repr([path if _is_uri(path) else path and os.path.abspath(path) for path in paths])


def _with_pretrained_shape(config: Config, given: dict[str, Any]) -> Config:
    """Fills in the model's shape. Its files are read only if the run has no resolved config."""
    if given.keys() >= set(llama.SHAPE_KEYS):
        return config
    name, resolved = config.model.pretrained, os.path.join(config.run.dir, "config.toml")
    earlier = _read(resolved).get("model", {}) if lookup.is_file(resolved) else {}
    # A relative path whose folder has gone since looks like a hub name.
    same = earlier.get("pretrained") in (name, _absolute(name))
    if same and earlier.keys() >= set(llama.SHAPE_KEYS):
        name = earlier["pretrained"]
        shape = {k: _convert(k, earlier[k], keys()[f"model.{k}"]) for k in llama.SHAPE_KEYS}
    else:
        shape = pretrained.read_shape(pretrained.fetch(name, [pretrained.CONFIG]))
    llama.check_agreement(given, shape, name)
    return replace(config, model=replace(config.model, pretrained=name, **shape))


def is_preset(source: str) -> bool:
    return source.lower() in presets() and not lookup.is_file(source)


@retrying
def _read(source: str) -> dict[str, Any]:
    try:
        if is_preset(source):
            return tomllib.loads((_PRESETS / f"{source.lower()}.toml").read_text())
        with afresh(lambda path: open(path, encoding="utf-8-sig"), Path(source)) as file:
            # The file may be a pipe, which has no size.
            text = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise InputError(
            f"{source} is neither a file nor a preset ({', '.join(presets())})"
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{source} is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise_if_transient(error)
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    if len(text) > MAX_FILE_BYTES:
        raise InputError(f"{source} is larger than {MAX_FILE_BYTES >> 20} MiB: not a config")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause = (
            "it is nested too deeply" if isinstance(error, RecursionError) else f"{error!s:.200}"
        )
        if at := re.search(r"\(at line (\d+), column \d+\)$", cause):
            line = text.split("\n", int(at[1]))[int(at[1]) - 1]
            cause += f": {line[:100]!a}"  # Escapes reveal curly quotes and no-break spaces.
        raise InputError(f"cannot read {source}: {cause}. {_SYNTAX}") from None


def _known(key: str, types: dict[str, Any]) -> str:
    if key.lower() in types:
        return key.lower()
    key = key[:100]
    if tables := [known for known in types if known.startswith(f"{key.lower()}.")]:
        raise InputError(f"{key} is a table, written [{key}], with keys such as {tables[0]}")
    name = key.lower().rpartition(".")[2]
    misplaced = [known for known in types if known.rpartition(".")[2] == name]
    nearest = difflib.get_close_matches(key.lower(), misplaced or types, n=1, cutoff=0)[0]
    raise InputError(f"unknown config key {key}; did you mean {nearest}?")


def _parse(text: str, kind: Any) -> Any:
    """An override's value is TOML, or else a plain string."""
    item = get_args(kind)[0] if get_origin(kind) is tuple else kind
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        if kind is bool:
            return {"true": True, "false": False}.get(text.lower(), text)
        if get_origin(kind) is tuple and text.startswith("[") and text.endswith("]"):
            # The shell removed the quotes. A comma before `name=` is inside a fault, not after it.
            return [_plain(word.strip(), item) for word in re.split(r",(?!\s*\w+=)", text[1:-1])]
        return _plain(text, item)
    wanted = (str, list) if get_origin(kind) is tuple else str
    return text if item is str and not isinstance(value, wanted) else value  # run.dir=2024


def _plain(text: str, kind: Any) -> Any:
    """Also reads numbers that Python accepts and TOML does not, such as .5 and 007."""
    try:
        return kind(text) if kind in (int, float) else text
    except ValueError:
        return text


def _convert(key: str, value: Any, annotated: Any) -> Any:
    kind = get_args(annotated)[0]
    choices = [choice for choice in get_args(kind) if isinstance(choice, str)]
    if not isinstance(value, list) and get_origin(kind) is tuple:
        value = [value]
    elif key == "slurm.time" and isinstance(value, int | datetime.time):
        value = str(value)  # TOML reads 90 and 12:00:00 as other things
    elif isinstance(value, str) and choices:
        value = value.lower()
    elif isinstance(value, float) and kind is int and value.is_integer():
        value = int(value)  # train.steps=1e6
    try:
        for item in value if isinstance(value, list) else [value]:
            _check_item(item)
        return msgspec.convert(value, annotated)
    except ValueError as error:
        expected = f"expected one of {', '.join(choices)}" if choices else str(error)
        if "`str`" in expected and "got" in expected:
            expected += "; text is in quotes, and numbers, true and false are not"
        raise InputError(f"{key} = {reprlib.repr(value)} is not valid: {expected}") from None


def _check_item(item: Any) -> None:
    """Refuses values that would otherwise fail only in a worker, or on the way to one."""
    if isinstance(item, float) and not math.isfinite(item):
        raise ValueError("expected a finite number")
    if isinstance(item, int) and abs(item) >> 63:
        raise ValueError("expected less than 2^63")
    if isinstance(item, str) and re.search("[\0\ud800-\udfff]", item):
        raise ValueError("expected UTF-8 text with no NUL")


def resolve(config: Config, name: str) -> Config:
    """Makes paths absolute, since workers and later commands start in other directories."""
    if _is_uri(config.run.dir):
        raise InputError("run.dir must be a directory; only checkpoint.uri can be in a bucket")
    base = config.model.pretrained
    resolved = replace(
        config,
        model=replace(
            config.model, pretrained=base if pretrained.is_hub_name(base) else _absolute(base)
        ),
        run=replace(config.run, dir=_absolute(config.run.dir or f"runs/{name}")),
        data=replace(
            config.data,
            paths=tuple(map(_absolute, config.data.paths)),
            validation_paths=tuple(map(_absolute, config.data.validation_paths)),
        ),
        phases=tuple(map(_resolve_phase, config.phases)),
        slurm=replace(config.slurm, bad_hosts_dir=_absolute(config.slurm.bad_hosts_dir)),
        checkpoint=replace(
            config.checkpoint,
            uri=_absolute(config.checkpoint.uri),
            warm_start=_absolute(config.checkpoint.warm_start),
        ),
    )
    is_default = config.origin.has_default_dir or not config.run.dir
    return _from(replace(config.origin, has_default_dir=is_default), resolved)


def _resolve_phase(phase: Phase) -> Phase:
    return replace(phase, paths=phase.paths and tuple(map(_absolute, phase.paths)))


def _is_uri(path: str) -> bool:
    """A URI with a slash missing counts, so that it is refused and not made into a folder."""
    return "://" in path or path.lower().startswith(("s3:", "gs:", "az:"))


def _absolute(path: str) -> str:
    if not path or _is_uri(path):
        return path
    absolute = os.path.abspath(os.path.expanduser(path))
    if os.path.expandvars(path) != path and not lookup.is_present(absolute):
        log.warning("variables in a config are not expanded, so %s means %s", path, absolute)
    return absolute
