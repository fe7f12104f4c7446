"""A new run directory that continues from a copy of another run's checkpoint."""

import contextlib
import logging
import os
import secrets
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from slurmft.checkpoint import claims, keys
from slurmft.checkpoint.manifest import Manifest, Part
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.shard import Tail
from slurmft.config import Config, phases, pretrained
from slurmft.config.checks import check_same_run
from slurmft.config.loading import from_values, load, parse_overrides, values_of
from slurmft.config.render import to_toml
from slurmft.control.launch_journal import phase_records
from slurmft.data.corpus import Survey, survey
from slurmft.errors import CorruptError, Error, InputError
from slurmft.history import entries
from slurmft.history.changes import standing, train_at
from slurmft.history.journal import JournalWriter, read_record
from slurmft.history.known_runs import remember
from slurmft.history.lease import Lease
from slurmft.history.rundir import Launch, RunDir, RunInfo, Settings
from slurmft.launcher import ownership, resume
from slurmft.launcher.checkpoints import open_catalog
from slurmft.launcher.prepare import check, identity_of
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.report.locate import find_run
from slurmft.system import files
from slurmft.train.schedule import learning_rate

COPY_THREADS = 16
COPY_MEMORY_BYTES = 4 << 30  # for the shards in flight, unless a single one is larger
# The fork would write to its parent's store, take its port, or hide its death from a monitor.
_NOT_INHERITED: dict[str, Any] = {
    "faults": [],
    "checkpoint.uri": "",
    "export.prometheus_port": 0,
    "alerts.ping_from": "",
}
log = logging.getLogger(__name__)


def fork(name: str, step: int, to: str, overrides: Sequence[str]) -> Config:
    """Returns the fork's config. If it fails, it leaves neither a run nor a checkpoint."""
    parent, run = find_run(name), RunDir(os.path.abspath(os.path.expanduser(to)))
    if "://" in to:
        raise InputError("--to must be a directory; only checkpoint.uri can be in a bucket")
    if os.path.lexists(run.path) and (not run.path.is_dir() or any(run.path.iterdir())):
        raise InputError(f"{run.path} is in use: give --to a new or empty folder")
    catalog, earlier = open_catalog(str(parent.path)), resume.recorded(parent)
    id, source, record = catalog.candidates(step)[0], catalog.repository, read_record(parent)
    if earlier is None:
        raise InputError(f"{parent.path} has no {parent.config_file.name}, so it cannot be forked")
    with source.reading(id):
        manifest = source.manifest(id)
        saved = manifest.identity or parent.info().identity
        launch = _launch_like(parent, run, is_builtin=saved.get("trainer") == "built-in")
        # The parent's later skips are kept too, so that a fork with no changes repeats it.
        skips, branch = record.overrides, dict[str, Any]()
        if id not in catalog.surviving():
            log.warning("%s has abandoned step %d: the fork goes on with that branch", name, step)
            skips = msgspec.convert(saved.get("detours", {}), ScheduleOverrides)
            earlier, branch = _on_branch(earlier, saved.get("settings"))
        config, settings = _settings(parent, earlier, branch, run, step, overrides, launch.script)
        with contextlib.chdir(launch.cwd):
            check(config, launch.script)
        data = None if launch.script else _survey(config, parent)
        info = RunInfo(
            id=secrets.token_hex(8),
            identity=identity_of(config, data),
            checkpoint_uri=config.checkpoint.uri,
            settings=settings,
        )
        check_same_run(saved, info.identity, str(parent.path), step)
        if data:
            data.warn()
        stored = {"settings": settings.for_checkpoints(), "detours": msgspec.to_builtins(skips)}
        job_id = record.job_id or (record.parent.job_id if record.parent else "")
        origin = entries.Parent(
            run_dir=str(parent.path), run_id=parent.id(), step=step, job_id=job_id
        )
        was_there = run.path.exists()
        target = _claim(run, config, info.id)
        try:
            copied = _copy(source, manifest, target, saved | info.identity | stored)
            total = None if launch.script else config.train.steps
            forked = entries.Forked(time.time(), origin, copied, skips, total)
            _write(run, parent, config, data, launch, forked, info)
        except BaseException as error:
            _clean_up(run, target, manifest, was_there)
            if isinstance(error, OSError) and not isinstance(error, Error):
                raise Error(f"cannot write the fork in {run.path}: {error}") from None
            raise
    remember(run)
    return config


def _launch_like(parent: RunDir, run: RunDir, is_builtin: bool) -> Launch:
    """What `restart` needs. Only a script's is read, since that file is for its owner alone."""
    old = None if is_builtin else parent.launch()
    if old and not os.path.isdir(old.cwd):
        raise InputError(f"the run's script was launched from {old.cwd}, which is gone")
    return Launch(
        secret=secrets.token_hex(32),
        script=old.script if old else [],
        cwd=old.cwd if old else os.getcwd(),
        config_file=str(run.config_file),
        controller_ip="",
        one_machine=True,
    )


def _on_branch(earlier: Settings, saved: dict[str, Any] | None) -> tuple[Settings, dict[str, Any]]:
    """What the parent has changed since it left a branch is no part of that branch."""
    if not saved:  # Checkpoints of the first release have no settings.
        return earlier, {}
    own = {k: v for k, v in saved.items() if k.startswith("train.") or k == "phases"}
    changes = msgspec.convert(saved.get("changes", []), list[entries.Change])
    return msgspec.structs.replace(earlier, values=earlier.values | own, changes=changes), own


def _settings(
    parent: RunDir,
    earlier: Settings,
    branch: dict[str, Any],
    run: RunDir,
    step: int,
    overrides: Sequence[str],
    script: list[str],
) -> tuple[Config, Settings]:
    named = parse_overrides(overrides)
    if "run.dir" in named:
        raise InputError("a fork's directory is given with --to, not as run.dir")
    given = values_of(load(parent.config_file, overrides))
    old = resume.with_fixed_values(values_of(load(parent.config_file)) | branch)
    new = {key: given[key] for key in named}
    values: dict[str, Any] = old | _NOT_INHERITED | {"run.dir": str(run.path)}
    if "phases" in new:
        new["phases"] = resume.with_begun_phases(old, new["phases"], step)
    anneal = _anneal(from_values(old), earlier, step) if new.get("train.decay") == "wsd" else {}
    in_phase = {key: new.pop(key) for key in phases.KEYS if key in new and not script}
    values |= anneal | new
    if in_phase:
        values["phases"] = _with_phase(values["phases"], step + 1, in_phase)
    config = from_values(resume.with_fixed_values(values))
    if not script and config.train.steps < step:
        raise InputError(
            f"train.steps = {config.train.steps:,} counts from 0, and is before --step"
        )
    values = values_of(config) | {resume.SCRIPT: earlier.values.get(resume.SCRIPT, [])}
    inherited = [change for change in earlier.changes if change.keeps_step]
    own = {key: value for key, value in earlier.values.items() if key not in _NOT_INHERITED}
    asked = {*named, *anneal}
    changes = resume.changes_after(step, Settings(values=own, changes=inherited), values, asked)
    changes = standing(inherited + changes)
    return config, Settings(values=values, lines=earlier.lines, changes=changes)


def _anneal(parent: Config, earlier: Settings, step: int) -> dict[str, Any]:
    """It decays from the fork's step to its end, and from the rate that the parent had reached."""
    train = train_at(parent.train, earlier.changes, step)
    reached = learning_rate(train, max(step, train.warmup_steps, 1))
    schedule = {"train.decay_start_step": step, "train.decay_steps": 0}
    return schedule | ({"train.lr": reached} if reached else {})


def _with_phase(
    listed: list[dict[str, Any]], start_step: int, values: dict[str, Any]
) -> list[dict[str, Any]]:
    """These keys hold for the rest of the fork, so the parent's later phases must not set them."""
    replaced = {*values, *(["data.weights"] if "data.paths" in values else [])}
    by_step = {}
    for phase in listed:
        # Weights alone are for the paths of the fork's first step, and would not fit later ones.
        is_stale = "data.weights" in values and phase["start_step"] > start_step
        dropped = {*replaced, *(["data.paths"] if is_stale else [])}
        kept = {key: value for key, value in phase.items() if key not in dropped}
        by_step[phase["start_step"]] = phase if phase["start_step"] < start_step else kept
    by_step[start_step] = by_step.get(start_step, {}) | values | {"start_step": start_step}
    return [phase for phase in by_step.values() if len(phase) > 1]


def _survey(config: Config, parent: RunDir) -> Survey:
    """Goes by the parent's list of files, since a folder may have gained some."""
    there = msgspec.structs.replace(config.run, dir=str(parent.path))
    return survey(msgspec.structs.replace(config, run=there), resuming=True)


def _claim(run: RunDir, config: Config, run_id: str) -> Repository:
    uri, keep = run.checkpoint_uri(config.checkpoint.uri), config.checkpoint
    target = Repository(uri, keep.compression, keep.upload_timeout_seconds)
    if os.path.isfile(uri) or target.find():
        raise InputError(f"checkpoint.uri: {uri} is in use: give the fork a place of its own")
    standing = ownership.check(run, target, ())
    claim = claims.new("run", run_id, str(run.path))
    target.token = claims.take(target.store, claim, standing.number)
    return target


def _copy(
    source: Repository, manifest: Manifest, target: Repository, identity: dict[str, Any]
) -> entries.CheckpointRecord:
    """Every byte is verified on the way."""
    id = manifest.id

    def copy_shard(rank: int) -> Part:
        with source.store.open_blob(keys.shard(id, rank)) as blob:
            shard = memoryview(blob.read(0, blob.size))
            tail = Tail.of(shard, blob.uri)
            if tail.checksum != manifest.shards[rank].checksum:
                raise CorruptError(f"{blob.uri} is not the shard that its manifest names")
            tail.check(shard[: tail.data_bytes])
        return target.write_shard(id, rank, shard)

    fitting = COPY_MEMORY_BYTES // max(shard.nbytes for shard in manifest.shards)
    with ThreadPoolExecutor(max(1, min(COPY_THREADS, fitting))) as pool:
        parts = list(pool.map(copy_shard, range(manifest.world_size)))
    done = target.commit(id, parts, identity)
    return entries.CheckpointRecord(id=id, uri=done.uri, created_at=done.created_at)


def _write(
    run: RunDir,
    parent: RunDir,
    config: Config,
    data: Survey | None,
    launch: Launch,
    forked: entries.Forked,
    info: RunInfo,
) -> None:
    """run.json comes last, since it makes the directory a run."""
    run.journal.mkdir(parents=True)
    for folder in (parent.catalogs, parent.path / pretrained.KEPT_FOLDER):
        if files.exists(folder):
            shutil.copytree(folder, run.path / folder.name)
    if data:
        data.save(config)
    files.replace_file(run.config_file, to_toml(config).encode())
    files.replace_file(run.launch_file, msgspec.json.encode(launch), private=True)
    changes = info.settings.changes if info.settings else []
    listed = phase_records(config) if data else []
    lease, at = Lease(run), forked.at
    journal = JournalWriter(run, lease.epoch)
    journal.append([forked, entries.Reconfigured(at, changes), entries.PhasesSet(at, listed)])
    journal.close()
    lease.release()
    files.replace_file(run.info_file, msgspec.json.encode(info))


def _clean_up(run: RunDir, target: Repository, manifest: Manifest, was_there: bool) -> None:
    with contextlib.suppress(Error):
        target.store.delete([keys.manifest(manifest.id)])
        target.discard(manifest.id, manifest.world_size)
    shutil.rmtree(run.path, ignore_errors=True)
    if was_there:
        run.path.mkdir(exist_ok=True)
