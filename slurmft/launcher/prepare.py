"""Everything that can be refused is refused here, before any process starts."""

import logging
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from slurmft.checkpoint.claims import UNCLAIMED, Standing
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.config import Config, pretrained
from slurmft.config.checks import check_cluster, check_same_run, identity
from slurmft.config.faults import parse_fault
from slurmft.config.render import to_toml
from slurmft.control.hosts.placement import Allocation
from slurmft.data.catalog import USED_SUFFIX
from slurmft.data.corpus import Survey, survey
from slurmft.data.mixups import check_pretrained
from slurmft.errors import CorruptError, InputError, StoreError
from slurmft.history.journal import read_record
from slurmft.history.record import RunRecord
from slurmft.history.rundir import Launch, RunDir, RunInfo
from slurmft.launcher import ownership
from slurmft.launcher import warm_start as origins
from slurmft.launcher.resume import Lines, next_settings, recorded, resume_step
from slurmft.report import export
from slurmft.system import files
from slurmft.train import layout

log = logging.getLogger(__name__)


class UnwritableError(InputError, StoreError):
    """The run directory refuses writes. A job that was requeued waits for that to be mended."""


@dataclass(frozen=True)
class Plan:
    config: Config
    script: list[str]
    identity: dict[str, Any]
    warm_start: tuple[str, SnapshotId] | None
    pretrained_files: dict[str, bytes] = field(default_factory=dict)
    data: Survey | None = None
    lines: Lines | None = None  # of the user's config file
    standing: Standing = UNCLAIMED  # of the store, when it was found to be this run's
    step: int = 0  # that it resumes from, and that changed keys hold after
    asked: tuple[str, ...] = ()  # the keys that `slurmft restart` named
    requests: tuple[str, ...] = ()  # the names of its requests
    is_relaunch: bool = False  # The same `slurmft run` has made the last launch.

    @property
    def run(self) -> RunDir:
        return RunDir(self.config.run.dir)

    @files.retrying
    def write(self, fitted: Config, allocation: Allocation, controller_ip: str) -> None:
        """Only the holder of the lease may call this. `fitted` is the config after any shrink."""
        run, encode = self.run, msgspec.json.encode
        run.logs.mkdir(exist_ok=True)
        settings = next_settings(self.config, self.script, self.lines, self.step, self.asked)
        settings.job_id, settings.requests = allocation.job_id, list(self.requests)
        _pin_earlier_end(run, self.config)
        if self.script:
            _clear_unused_catalogs(run)
        if self.data:
            self.data.save(self.config)
        if self.pretrained_files:
            (kept := run.path / pretrained.KEPT_FOLDER).mkdir(exist_ok=True)
            for name in set(pretrained.COMPANIONS) - self.pretrained_files.keys():
                # An earlier launch that never trained may have left another model's files.
                (kept / name).unlink(missing_ok=True)
            for name, contents in self.pretrained_files.items():
                files.replace_file(kept / name, contents)
        config_file = run.config_file if fitted == self.config else run.shrunk_config_file
        for path, config in {run.config_file: self.config, config_file: fitted}.items():
            files.replace_file(path, to_toml(config).encode())
        files.replace_file(run.allocation_file, encode(allocation))
        id, checkpoint = run.id() or secrets.token_hex(8), self.config.checkpoint
        launch = Launch(
            secret=secrets.token_hex(32),
            script=self.script,
            cwd=os.getcwd(),
            config_file=str(config_file),
            controller_ip=controller_ip,
            one_machine=not allocation.hosts_per_srun,
            warm_start=origins.hold(run, id, self.warm_start, checkpoint.warm_start),
            code_of=self._code_of(allocation),
        )
        files.replace_file(run.launch_file, encode(launch), private=True)
        info = RunInfo(
            id=id,
            identity=self.identity,
            checkpoint_uri=self.config.checkpoint.uri,
            settings=settings,
        )
        files.replace_file(run.info_file, encode(info))
        # The claim names the run, so it comes after the run's id is durable.
        launch.claim = ownership.claim(run, run.checkpoint_uri(checkpoint.uri), self.standing)
        files.replace_file(run.launch_file, encode(launch), private=True)

    def _code_of(self, allocation: Allocation) -> float | None:
        """Only a person's launch takes up an edit, which may be meant for another run."""
        run = self.run
        if not self.script or not run.exists() or not files.exists(run.launch_file):
            return None
        settings = run.info().settings
        is_requeue = allocation.requeued and settings and settings.job_id == allocation.job_id
        if self.is_relaunch or (is_requeue and read_record(run).state not in ("failed", "stopped")):
            last = run.launch()
            return last.code_of or last.launched_at
        return None


def _pin_earlier_end(run: RunDir, config: Config) -> None:
    """A run of format 1 did not pin its last checkpoint when it completed."""
    if run.exists() and not run.id() and (record := read_record(run)).state == "completed":
        for checkpoint in record.usable_checkpoints()[:1]:
            Repository(run.checkpoint_uri(config.checkpoint.uri)).keep(checkpoint.id, "pinned")


def _clear_unused_catalogs(run: RunDir) -> None:
    """Lets the data be mended after a false start. A script with no Worker reports no steps."""
    record = read_record(run) if run.exists() else RunRecord()
    is_from_before_catalogs = record.seconds["useful"] and not files.exists(run.catalogs)
    if not record.has_trained and not is_from_before_catalogs:
        run.catalogs.mkdir(exist_ok=True)
        for catalog in files.list_folder(run.catalogs, ".json"):
            if not files.exists(catalog.with_suffix(USED_SUFFIX)):
                files.remove_file(catalog)


def check(config: Config, script: Sequence[str]) -> None:
    check_cluster(config)
    export.check(config)
    if not script:
        layout.check(config)
        if late := [text for text in config.faults if parse_fault(text).step > config.train.steps]:
            raise InputError(
                f"the fire drill {late[0]} can never fire, since train.steps is "
                f"{config.train.steps:,}: give it an earlier step"
            )
    elif not (len(script) > 1 if script[0] == "-m" else os.path.isfile(script[0])):
        raise InputError(f"there is no script {script[0]}: write `-- SCRIPT.py` or `-- -m MODULE`")
    elif config.model.pretrained:
        raise InputError("model.pretrained is for the built-in trainer: a script loads its own")


@files.retrying
def prepare(config: Config, script: Sequence[str], from_step: int | None = None) -> Plan:
    check(config, script)
    run = RunDir(config.run.dir)
    uri = run.checkpoint_uri(config.checkpoint.uri)
    repository = Repository(uri)
    for key, path in (("run.dir", run.path), ("checkpoint.uri", uri)):
        if os.path.isfile(path):
            raise InputError(f"{key}: {path} is a file, not a directory")
    stored = repository.checkpoints()
    standing = ownership.check(run, repository, {checkpoint.id for checkpoint in stored})
    record = read_record(run) if run.exists() else RunRecord()
    data = None if script else survey(config, resuming=record.has_trained or bool(stored))
    current, step = identity_of(config, data), resume_step(config, from_step)
    if run.exists():
        saved = run.info()
        if saved.simulated:
            raise InputError(f"{run.path} holds a simulation: delete it, or choose another run.dir")
        if record.has_trained:  # A run with no step or checkpoint yet may change its config freely.
            check_same_run(saved.identity, current, str(run.path), step)
        if record.has_trained or stored:
            _check_same_origin(run, config.checkpoint.warm_start)
        if record.ever_checkpointed and not stored:
            raise InputError(
                f"the run in {run.path} had checkpoints in "
                f"{run.checkpoint_uri(saved.checkpoint_uri)}, but {uri} holds none, and it will "
                "not start from scratch: check checkpoint.uri, or choose a new run.dir"
            )
    for checkpoint in sorted(stored, key=lambda c: (c.id.step == step, c.id), reverse=True):
        try:
            saved_identity = repository.manifest(checkpoint.id).identity or {}
            check_same_run(saved_identity, current, uri, min(step, checkpoint.id.step))
            break
        except CorruptError:
            continue
    if data:
        data.warn()
    warm_start = None
    if config.checkpoint.warm_start and not stored:
        warm_start = origins.choose(config.checkpoint.warm_start)
        if config.model.tie_embeddings and not script:
            _check_tied(*warm_start)
    companions = {}
    if config.model.pretrained and not stored:
        _check_kept_folder(run)
        companions = pretrained.gather(config.model, with_weights=not warm_start)
        sources = [s for each in data.catalog.entries.values() for s in each] if data else []
        check_pretrained(sources, config.model.pretrained, companions.get("tokenizer.json", b""))
    _check_directory(run)
    if not stored or repository.store.remote:
        _check_store(repository, resuming=bool(stored))
    return Plan(config, list(script), current, warm_start, companions, data, None, standing, step)


def identity_of(config: Config, data: Survey | None) -> dict[str, Any]:
    if data is None:
        return identity(config, None)
    return identity(config, data.fingerprint, data.phase_fingerprints, data.samples.is_split)


def _check_same_origin(run: RunDir, where: str) -> None:
    earlier = recorded(run)
    if where and earlier and where != earlier.values.get("checkpoint.warm_start", where):
        raise InputError(
            f"checkpoint.warm_start cannot change, since the run in {run.path} keeps the weights "
            "that it began with, even from step 0: leave the key out to resume it, or start a "
            "new run in another run.dir"
        )


def _check_tied(uri: str, id: SnapshotId) -> None:
    saved = Repository(uri).manifest(id).identity or {}
    if saved.get("model.tie_embeddings") is False:
        raise InputError(
            f"checkpoint.warm_start: the model in {uri} has a head of its own, which cannot be "
            "tied to its embedding: set model.tie_embeddings = false"
        )


def _check_kept_folder(run: RunDir) -> None:
    kept = run.path / pretrained.KEPT_FOLDER
    if kept.exists() and not (kept / pretrained.SOURCE).exists():
        raise InputError(
            f"the run would keep its copy of the tokenizer in {kept}, which is in use: move that "
            "folder, or choose another run.dir"
        )


def _check_directory(run: RunDir) -> None:
    try:
        run.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        files.raise_if_transient(error)
        raise InputError(f"cannot make run.dir {run.path}: {error.strerror}") from None
    if not run.exists() and not run.epochs():
        for file in run.replaced_files():
            if os.path.lexists(file):
                raise InputError(
                    f"{run.path} is not a run, and starting one there would overwrite its "
                    f"{file.name}: choose another run.dir"
                )
    try:  # On a full disk a live holder cannot renew its lease, and must not be taken for dead.
        files.replace_file(probe := run.path / f".probe-{secrets.token_hex(4)}", b"\n")
        files.remove_file(probe)
    except OSError as error:
        files.raise_if_transient(error)
        raise UnwritableError(f"cannot write to run.dir {run.path}: {error.strerror}") from None


def _check_store(repository: Repository, resuming: bool) -> None:
    try:
        repository.store.probe()
    except StoreError as error:
        if not resuming:
            raise InputError(f"checkpoint.uri cannot be written: {error}") from None
        # A run that has trained for weeks goes on, and reports each checkpoint that fails.
        log.warning("checkpoint.uri cannot be written just now: %s", error)
