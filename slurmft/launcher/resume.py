"""What a launch takes over from the run that it resumes, and what it changes.

A key changes only by name: in an override, or by an edit of its line in the config file. Any other
key keeps the run's value, so a resume with a shorter command trains and prunes as before.
"""

import logging
import re
import shlex
import time
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from slurmft.checkpoint.catalog import CheckpointCatalog
from slurmft.checkpoint.repository import Repository
from slurmft.config import Config, phases
from slurmft.config.loading import from_values, is_preset, values_of
from slurmft.errors import CorruptError, Error, InputError
from slurmft.history.changes import STEPWISE_KEYS, standing, values_at
from slurmft.history.entries import Change
from slurmft.history.journal import read_record
from slurmft.history.record import RunRecord
from slurmft.history.rundir import RunDir, Settings, read_json
from slurmft.report.text import shown
from slurmft.system import files

SCRIPT = "script"  # Among a run's settings, this is the key of the script and its arguments.
# The first launch replaces an empty value of these for good.
_FIXED = ("train.decay_steps", "data.block_len", "data.shuffle")
_FOR_ONE_LAUNCH = ("run.dir", "faults", "run.allow_inject")
_SECRET_OPTION = re.compile(r"(?i)[\w.+-]*(token|secret|password|passwd|(api|access)[-_.]?key)")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=[?&])(\w*(?:token|key|sig\w*)=)[^&\s]+")
log = logging.getLogger(__name__)
Lines = dict[str, str]  # what a config file says of each key that it names


@files.retrying
def carry_over(
    config: Config, script: Sequence[str], from_step: int | None = None, requeued_job: str = ""
) -> tuple[Config, Lines | None]:
    """The config that this launch is to run with, and the lines of the user's file behind it.

    The lines are None if no such file is behind it, as in `slurmft restart`.
    """
    run, origin, values = RunDir(config.run.dir), config.origin, values_of(config)
    source = Path(origin.source).absolute()
    is_resolved = not origin.source or source == run.config_file or source.parent == run.jobs
    lines = _submitted_lines(source) if is_resolved else origin.lines
    if earlier := _resumed(run, config):
        if origin.has_default_dir:
            _check_script(run, earlier, script)
        named = _named(values, origin.lines, earlier) if not is_resolved else set(values)
        if is_resolved:
            named -= _unfixed(values)
        elif earlier.lines is None and is_preset(origin.source):
            # Nobody edits a preset: it differs by an upgrade, unless it is another model's.
            named = {key for key in named if key.startswith("model.")}
        if requeued_job and requeued_job == earlier.job_id:  # `restart` may have changed keys.
            named = set() if source.parent == run.jobs else named - origin.overridden
        else:
            named |= origin.overridden
        named.update(_FOR_ONE_LAUNCH)
        if config.train.device == "auto":  # `settle_device` holds it to the earlier choice.
            named.add("train.device")
        kept = {
            key: old
            for key, old in earlier.values.items()
            if key in values and key not in named and old != values[key]
        }
        if kept:
            listed = ", ".join(f"{key} = {shown(_redacted(old))}" for key, old in kept.items())
            log.warning("the run keeps %s. To change a key, pass key=value", listed)
        values |= kept
        if "phases" in named & origin.overridden:
            step = resume_step(from_values(values), from_step)
            values["phases"] = with_begun_phases(earlier.values, values["phases"], step)
    return from_values(with_fixed_values(values)), lines


def with_begun_phases(
    earlier: dict[str, Any], listed: list[dict[str, Any]], step: int
) -> list[dict[str, Any]]:
    """An override of `phases` need not repeat those that have begun by `step`."""
    first = min([step + 1, *(phase["start_step"] for phase in listed)])
    return [phase for phase in earlier.get("phases", []) if phase["start_step"] < first] + listed


def resume_step(config: Config, from_step: int | None = None) -> int:
    """The step that a launch means to go on from. A damaged checkpoint would make it earlier."""
    if from_step is not None:
        return from_step
    run = RunDir(config.run.dir)
    record = read_record(run) if run.exists() else RunRecord()
    repository = Repository(run.checkpoint_uri(config.checkpoint.uri))
    if record.before_rollback and record.before_rollback.lapses:  # It may be withdrawn, or not.
        return max((id.step for id in repository.find()), default=0)
    if record.rollback_is_exact and record.rollback_step is not None:
        return record.rollback_step
    abandoned = {checkpoint.id for checkpoint in record.checkpoints if checkpoint.abandoned}
    surviving = CheckpointCatalog(repository, lambda: abandoned).surviving()
    return max((id.step for id in surviving if record.allows(id.step)), default=0)


def lines_file(config_file: Path) -> Path:
    """Beside a job's resolved config, `submit` keeps the lines of the file that it was given."""
    return config_file.with_suffix(".json")


def next_settings(
    config: Config,
    script: Sequence[str],
    lines: Lines | None,
    step: int = 0,
    asked: Collection[str] = (),
) -> Settings:
    """What run.json is to hold. Only the holder of the lease may store it."""
    run, values = RunDir(config.run.dir), values_of(config) | {SCRIPT: _redacted(list(script))}
    earlier = recorded(run) if run.exists() else _in_store(run, config)
    if earlier is None:
        return Settings(values=values, lines=lines)
    journaled = {change.at for change in read_record(run).changes}
    # The last launch may have ended before its controller could journal its changes.
    changes = [c for c in earlier.changes if c.keeps_step or c.at not in journaled]
    changes = standing(changes + changes_after(step, earlier, values, asked))
    return Settings(values=values, lines=earlier.lines if lines is None else lines, changes=changes)


def changes_after(
    step: int, earlier: Settings, values: dict[str, Any], asked: Collection[str]
) -> list[Change]:
    """How `values` differ from what the steps after `step` would have had.

    A key that a person `asked` for holds from there, even if it was to get that value later on.
    """
    now, in_force = time.time(), values_at(earlier.changes, step + 1)
    last_steps = {change.key: change.step for change in earlier.changes if change.keeps_step}
    return [
        Change(
            key=key,
            old=_redacted(in_force.get(key, old)),
            new=_redacted(values[key]),
            at=now,
            step=step,
            keeps_step=key in STEPWISE_KEYS and not values[SCRIPT],
        )
        for key, old in earlier.values.items()
        if key != "run.dir"
        and (values.get(key, old) != old or (key in asked and last_steps.get(key, 0) > step))
    ]


def _named(values: dict[str, Any], lines: Lines, earlier: Settings) -> set[str]:
    """The keys whose lines in the config file are new."""
    if earlier.lines is not None:
        return {key for key, line in lines.items() if earlier.lines.get(key) != line}
    # The earlier file is unknown, so a line may be an edit, or what an override once replaced.
    unsafe = {
        key
        for key, old in earlier.values.items()
        if key in ("checkpoint.keep_last", "checkpoint.keep_daily") and values[key] < old
    }
    return lines.keys() - unsafe - _unfixed(values)


def _unfixed(values: dict[str, Any]) -> set[str]:
    return {key for key in _FIXED if not values[key]}


def with_fixed_values(values: dict[str, Any]) -> dict[str, Any]:
    """Later launches may add steps or phases, which must not move the rate or the samples."""
    config = from_values(values)
    return values | {
        "train.decay_steps": values["train.decay_steps"] or values["train.steps"],
        "data.block_len": phases.block_len(config),
        "data.shuffle": phases.shuffle(config),
    }


def _check_script(run: RunDir, earlier: Settings, script: Sequence[str]) -> None:
    old, new = earlier.values.get(SCRIPT), _redacted(list(script))
    if old and new and old != new:
        raise InputError(
            f"{run.path} holds a run of `{shlex.join(old)}`, and this is `{shlex.join(new)}`: "
            "pass run.dir=NEW_FOLDER to start another run, or "
            f"{shlex.quote(f'run.dir={run.path}')} to continue that one with these arguments"
        )


def _resumed(run: RunDir, config: Config) -> Settings | None:
    """None for a new run, and for a false start, which is free to be mended."""
    if not run.exists():
        return _in_store(run, config)
    if run.info().simulated:  # `prepare` refuses it.
        return None
    has_trained = read_record(run).has_trained
    with suppress(Error):  # A false start may have named a store that cannot be read.
        uri = run.checkpoint_uri(run.info().checkpoint_uri)
        has_trained = has_trained or bool(Repository(uri).find())
    return recorded(run) if has_trained else None


def recorded(run: RunDir) -> Settings | None:
    if settings := run.info().settings:
        return settings
    if not files.exists(run.config_file):  # A run of format 1 has its settings only here.
        return None
    values = with_fixed_values(values_of(Config.load(str(run.config_file))))
    with suppress(InputError):  # Only the run's owner can read this file.
        values[SCRIPT] = _redacted(run.launch().script)
    return Settings(values=values)


def _in_store(run: RunDir, config: Config) -> Settings | None:
    """A run whose directory is lost still has, in each checkpoint, the keys that matter most."""
    uri = run.checkpoint_uri(config.checkpoint.uri)
    if Path(uri).is_file() or run.path.is_file():  # `prepare` explains this.
        return None
    repository = Repository(uri)
    for checkpoint in reversed(repository.checkpoints()):
        with suppress(CorruptError, msgspec.ValidationError):
            values = (repository.manifest(checkpoint.id).identity or {}).get("settings")
            if not isinstance(values, dict):
                return None
            changes = msgspec.convert(values.pop("changes", []), list[Change])
            return Settings(values=values, changes=changes)
    return None


def _submitted_lines(config_file: Path) -> Lines | None:
    is_submitted = config_file.parent.name == "jobs" and files.exists(lines_file(config_file))
    return read_json(lines_file(config_file), Lines) if is_submitted else None


def _redacted(value: Any) -> Any:
    """Changes are shown to whoever looks at the run, so a command's secrets are left out."""
    if not isinstance(value, list):
        return value
    words = []
    for before, word in zip(["", *value], value, strict=False):
        if isinstance(word, str):
            word = word.encode(errors="backslashreplace").decode()
            option, equals, rest = word.partition("=")
            if equals and _SECRET_OPTION.fullmatch(option):
                word = f"{option}={_masked(rest)}"
            elif str(before).startswith("-") and _SECRET_OPTION.fullmatch(before):
                word = word if word.startswith("-") else _masked(word)
            word = _SECRET_IN_URL.sub(r"\1***", word)
        words.append(word)
    return words


def _masked(secret: str) -> str:
    """Sixteen bits show that it has changed, which matters if it is only an --eos-token."""
    return secret if secret.startswith("***") else f"***{zlib.crc32(secret.encode()) >> 16:04x}"
