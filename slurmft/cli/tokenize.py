"""Turns text or JSON Lines, plain or compressed with gzip or zstd, into PREFIX.bin and PREFIX.idx.

A text file is one document, and so is each line of JSON Lines.

example: slurmft tokenize web-*.jsonl.zst --out data/web --tokenizer openai-community/gpt2
"""

import argparse
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich import progress
from rich.console import Console

from slurmft.data import megatron
from slurmft.data.tokenizing import documents, encoders
from slurmft.data.tokenizing.pipeline import Pipeline
from slurmft.errors import Error, InputError

MAX_WORKERS = 256
LOG_EVERY_SECONDS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help="a file, a folder or a quoted glob")
    add("--out", metavar="PREFIX", required=True, help="where to write")
    add(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        help="a Hugging Face model, folder or tokenizer.json (default: UTF-8 bytes)",
    )
    add("--field", metavar="NAME", default="text", help="the JSON field to read (default: text)")
    add("--format", choices=["text", "jsonl"], help="default: by each file's name")
    add(
        "--eod",
        metavar="TOKEN",
        help="the token or id after each document, or none (default: the tokenizer's; bytes: 0)",
    )
    add("--bos", metavar="TOKEN", default="none", help="the token or id before each document")
    add(
        "--special-in-text",
        action="store_true",
        help="read <|endoftext|> and the like in the text as special tokens, not as text",
    )
    add("--workers", metavar="N", type=int, help="threads (default: one for each core)")
    add("--overwrite", action="store_true", help="replace an existing pair, once all went well")


def run(args: argparse.Namespace) -> int:
    cores = min(len(os.sched_getaffinity(0)), MAX_WORKERS)
    workers = cores if args.workers is None else args.workers
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"--workers must be from 1 to {MAX_WORKERS}")
    files = documents.find(args.files)
    prefix = _prefix(args.out, args.overwrite)
    for file in files:  # a wrong last file should not take hours to show
        with contextlib.closing(documents.Reader(args.format, args.field).chunks(file)) as chunks:
            next(chunks, None)
    encoder: encoders.Encoder = encoders.Bytes()
    if args.tokenizer is not None:
        encoder = encoders.HuggingFace(args.tokenizer, args.special_in_text)
    first, last = _token(encoder, "--bos", args.bos), _token(encoder, "--eod", args.eod)

    reader = documents.Reader(args.format, args.field)
    # Slurm ends a job with SIGTERM, and terabytes of scratch files should not outlive it.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with (
            megatron.create(prefix, encoder.vocab_size, encoder.vocabulary) as writer,
            _progress(sum(map(os.path.getsize, files)), reader, writer) as show,
        ):
            Pipeline(encoder, first, last, workers).run(files, reader, writer, show)
            if not writer.tokens:
                raise InputError(f"there is no text in {', '.join(args.files[:3])}")
    except OSError as error:
        raise Error(f"cannot write {prefix}.bin: {error.strerror}") from None
    finally:
        signal.signal(signal.SIGTERM, previous)

    print(f"wrote {prefix}.bin and .idx: {writer.tokens:,} tokens, {writer.documents:,} documents")
    if reader.empty_documents:
        print(f"empty documents left out: {reader.empty_documents:,}")
    print(f"end of document: {f'token {last[0]}' if last else 'none'}")
    print(f"model.vocab_size must be at least {encoder.vocab_size}")
    return 0


def _prefix(out: str, overwrite: bool) -> Path:
    if "://" in out or not os.path.basename(out).strip("."):
        raise InputError(f"--out {out!r} must be a local path that ends in a name, as data/web")
    prefix = Path(out[:-4] if out.lower().endswith((".bin", ".idx")) else out).expanduser()
    folder = next(parent for parent in prefix.absolute().parents if os.path.exists(parent))
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"--out: {folder} is not a folder that you can write to")
    for file in (f"{prefix}.bin", f"{prefix}.idx"):
        if os.path.isdir(file):
            raise InputError(f"{file} is a folder: choose another --out")
        if os.path.lexists(file) and not overwrite:
            raise InputError(f"{file} exists: choose another --out, or give --overwrite")
    return prefix


def _token(encoder: encoders.Encoder, flag: str, given: str | None) -> list[int]:
    if given is None:
        if (found := encoder.end_of_document()) is None:
            raise InputError(
                f"the tokenizer names no end-of-document token: give {flag} TOKEN, or {flag} none"
            )
        return [found]
    if given.lower() == "none":
        return []
    found = int(given) if given.isdecimal() and len(given) < 20 else encoder.token_id(given)
    if found is None or found >= encoder.vocab_size:
        raise InputError(
            f"{flag} {given!r} is neither a token of this tokenizer "
            f"nor an id below {encoder.vocab_size}"
        )
    return [found]


@contextlib.contextmanager
def _progress(
    total_bytes: int, reader: documents.Reader, writer: megatron.Writer
) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a line now and then in a job's log."""
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        "{task.description}",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task, logged_at = bar.add_task("", total=total_bytes), time.monotonic()

    def show() -> None:
        nonlocal logged_at
        done, tokens = reader.bytes_read(), f"{writer.tokens:,} tokens"
        bar.update(task, completed=done, description=tokens)
        if bar.disable and time.monotonic() - logged_at > LOG_EVERY_SECONDS:
            logged_at = time.monotonic()
            console.print(f"{done / total_bytes:.1%} read, {tokens}")

    with contextlib.nullcontext() if bar.disable else bar:
        yield show
