"""Checks an export's input, runs the child that writes it, and publishes it whole or not at all."""

import contextlib
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.manifest import Manifest
from slurmft.checkpoint.repository import Repository
from slurmft.config import llama, pretrained
from slurmft.config.schema import Model
from slurmft.convert import names
from slurmft.errors import Error, InputError

UNFINISHED = "unfinished"
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_EMBEDDING = re.compile(r"\b(embed_tokens|embed_in|wte|(word|tok)_embeddings|shared)\.weight$")

log = logging.getLogger(__name__)


class Job(msgspec.Struct, kw_only=True):
    """What the child is to write."""

    uri: str
    id: SnapshotId
    format: str
    folder: str = ""
    names: dict[str, str] = {}  # for hf: each tensor's key, by its name in the export
    dtype: str | None = None
    config: dict[str, Any] | None = None
    two_tied_copies: bool = False


def export_dcp(repository: Repository, id: SnapshotId, out: Path) -> None:
    with _publishing(out, last=".metadata") as folder:
        _run(Job(uri=repository.uri, id=id, format="dcp"), folder)


def export_hf(
    repository: Repository,
    id: SnapshotId,
    out: Path,
    *,
    run_dir: Path | None,
    dtype: str | None,
    module: str | None,
    like: str | None,
) -> None:
    manifest = repository.manifest(id)
    job = Job(uri=repository.uri, id=id, format="hf", dtype=DTYPES.get(dtype or ""))
    job.names = names.of_model((key for group in manifest.tensors for key in group.keys), module)
    files = {}
    if like:
        if not (files := pretrained.companions(origin := pretrained.fetch(like))):
            raise InputError(f"--like {like} has neither a {pretrained.CONFIG} nor a tokenizer")
    elif run_dir:
        files = pretrained.companions(origin := run_dir / pretrained.KEPT_FOLDER)
    if files.pop(pretrained.CONFIG, None) is not None:
        job.config = pretrained.read_json(origin / pretrained.CONFIG)
    if trained := _trained_model(manifest):
        model, seq_len = trained
        original = job.config or {}
        if original.get("model_type") != "llama":  # Only the tokenizer is taken from it.
            original.pop("max_position_embeddings", None)
        job.config = llama.describe(model, seq_len, original)
        job.two_tied_copies = model.tie_embeddings
    if like:
        _check_tokenizer(like, origin, job, manifest)
    if job.config:
        _fit_vocabulary(job.config, manifest, job.names.get(llama.EMBEDDING))
    with _publishing(out, last=pretrained.INDEX) as folder:
        for name, data in files.items():
            (folder / name).write_bytes(data)
        _run(job, folder)
    if job.config is None:
        log.warning(
            "a script's checkpoint has no config.json: export with --like MODEL, or call "
            "model.config.save_pretrained(%r)",
            str(out),
        )
    elif trained and model.pretrained and not files:
        log.warning("the export has no tokenizer: --like %s would add it", model.pretrained)


def _check_tokenizer(like: str, folder: Path, job: Job, manifest: Manifest) -> None:
    """The exported model would fail on the first text with a token that it has no row for."""
    keys = {key for name, key in job.names.items() if _EMBEDDING.search(name)}
    shapes = [group.shape for group in manifest.tensors if not keys.isdisjoint(group.keys)]
    rows = max((shape[0] for shape in shapes if shape), default=0)
    rows = rows or (job.config or {}).get("vocab_size", 0)
    if isinstance(rows, int) and 0 < rows < (tokens := pretrained.tokenizer_size(folder)):
        raise InputError(
            f"--like {like} has a tokenizer of {tokens:,} tokens, and the model's vocabulary has "
            f"{rows:,}: pass the tokenizer that the model's data was made with"
        )


def _fit_vocabulary(config: dict[str, Any], manifest: Manifest, embedding: str | None) -> None:
    """A script may have resized its embedding, and `--like` may name a larger model."""
    for rows in {group.shape[0] for group in manifest.tensors if embedding in group.keys}:
        config["vocab_size"] = rows
        if isinstance(padding := config.get("pad_token_id"), int) and padding >= rows:
            raise InputError(f"--like has pad_token_id {padding}, and the model {rows} tokens")


def _trained_model(manifest: Manifest) -> tuple[Model, int] | None:
    """The built-in trainer's model, and the longest samples that it was trained on."""
    saved = manifest.identity or {}
    if saved.get("trainer") != "built-in":
        return None
    keys = {k.removeprefix("model."): v for k, v in saved.items() if k.startswith("model.")}
    begun = [phase for phase in saved.get("phases", []) if phase["start_step"] <= manifest.id.step]
    try:
        lengths = msgspec.convert([each.get("data.seq_len") for each in (saved, *begun)], list[int])
        return msgspec.convert(keys, Model), max(lengths)
    except msgspec.ValidationError as error:
        raise InputError(f"{manifest.id} has an unknown model ({error}): upgrade slurmft") from None


def _run(job: Job, folder: Path) -> None:
    job.folder = str(folder)
    command = [sys.executable, "-P", "-m", "slurmft.convert", str(os.getpid())]
    child = subprocess.run(command, input=msgspec.json.encode(job), stdout=subprocess.PIPE)
    if child.returncode:
        reason = child.stdout.decode(errors="replace").strip()
        kind = InputError if child.returncode == 2 else Error
        raise kind(f"nothing was exported: {reason or f'exit status {child.returncode}'}")


@contextlib.contextmanager
def _publishing(out: Path, last: str) -> Iterator[Path]:
    """Yields a folder to fill, then moves its files to `out`.

    The file `last` is moved last, since no loader accepts `out` without it. The folder is inside
    `out`, which may be a mount point, and only one export can create it.
    """
    folder, existed = out / UNFINISHED, out.exists()
    try:
        if existed and (held := next(out.iterdir(), None)):
            raise InputError(f"{out} is not empty, as it holds {held.name}: choose another --out")
        folder.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}") from None
    try:
        yield folder
        for path in sorted(folder.iterdir(), key=lambda path: path.name == last):
            with path.open("rb") as file:
                os.fsync(file.fileno())
            path.rename(out / path.name)
    except OSError as error:
        raise Error(f"cannot write to {out}: {error.strerror}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if not existed:
            with contextlib.suppress(OSError):
                out.rmdir()  # This succeeds only if the folder is empty.
