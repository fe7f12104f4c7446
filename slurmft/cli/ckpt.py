"""Lists, checks, hashes, exports, pins or removes checkpoints, also while their run is live.

  list      shows them all, with those that the run abandoned by going back
  verify    checks every byte of all of them, or of --step
  digest    hashes the tensors of the newest that is not abandoned, or of --step
  export    writes that one for other tools; like the digest, it does not depend on the sharding
  pin       keeps the checkpoint of --step from retention, until unpin
  remove    deletes the checkpoint of --step, unless it is pinned or the only one
  release   lets the next run or Checkpointer take the store over, and ends any that writes to it
  recreate  gives a live run an empty store, where its own has been lost for good

examples:
  slurmft ckpt list runs/demo --json
  slurmft ckpt pin runs/demo --step 1000
  slurmft ckpt digest s3://bucket/run --step 1000
  slurmft ckpt export runs/demo --format hf --dtype bf16 --out demo-hf
  slurmft ckpt export runs/demo --format dcp --out demo-dcp
  slurmft ckpt export runs/my-script --format hf --like owner/base-model --out tuned
"""

import argparse
import json
from datetime import UTC, datetime
from pathlib import Path

from slurmft.checkpoint import by_hand
from slurmft.checkpoint.catalog import CheckpointCatalog
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.reader import Reader
from slurmft.checkpoint.repository import Repository
from slurmft.convert.export import DTYPES, export_dcp, export_hf
from slurmft.errors import CorruptError, Error, InputError
from slurmft.launcher import ownership
from slurmft.launcher.checkpoints import open_catalog, parse_place, run_of
from slurmft.report.text import printable

_BY_STEP = {"pin": by_hand.pin, "unpin": by_hand.unpin, "remove": by_hand.remove}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = ["list", "verify", "digest", "export", *_BY_STEP, "release", "recreate"]
    parser.add_argument("action", choices=actions)
    parser.add_argument(
        "where", metavar="RUN_OR_URI", help="a run, a store, either with @STEP, or a manifest"
    )
    parser.add_argument("--step", type=int, metavar="N", help="only the checkpoint of this step")
    parser.add_argument("--json", action="store_true", help="list them as JSON")
    export = parser.add_argument_group("export")
    export.add_argument(
        "--format",
        type=str.lower,
        choices=["hf", "dcp"],
        help="the model as Hugging Face safetensors, or all state for torch.distributed.checkpoint",
    )
    export.add_argument("--out", metavar="DIR", help="a new or empty folder")
    hf = parser.add_argument_group("export --format hf")
    hf.add_argument("--dtype", type=str.lower, choices=DTYPES, help="by default, as it was saved")
    hf.add_argument(
        "--like",
        metavar="MODEL",
        help="a folder or hub name to take the tokenizer from, and for a script, config.json",
    )
    hf.add_argument(
        "--module", metavar="NAME", help="where the model is in a script's state, as ema or app.net"
    )


def run(args: argparse.Namespace) -> int:
    args.where, named = parse_place(args.where)
    if named and args.step not in (None, named.step):
        raise InputError(
            f"--step is {args.step}, and the checkpoint that is named has {named.step}"
        )
    args.step = named.step if named else args.step
    _check_options(args)
    catalog = open_catalog(args.where)
    repository = catalog.repository
    if args.action in ("release", "recreate"):
        change = ownership.release if args.action == "release" else ownership.recreate
        print(printable(change(args.where)))
        return 0
    ids = [named] if named else repository.find(args.step)
    if args.action == "list":
        _list(catalog, ids, args.json)
        return 0
    if args.action in _BY_STEP:
        print(printable(_BY_STEP[args.action](catalog, args.step, named)))
        return 0
    if args.action == "verify" and ids:
        return 0 if all([_verify(repository, id) for id in ids]) else 1  # noqa: C419
    if not (chosen := named or catalog.choose(args.step)):
        raise Error(f"{repository.uri} has no complete checkpoint")
    with repository.reading(chosen):
        if args.action == "export":
            _export(args, repository, chosen)
            return 0
        with Reader(repository, chosen) as reader:
            print(f"{chosen}: {len(reader.groups)} tensors", flush=True)
            print(reader.digest())
    return 0


def _check_options(args: argparse.Namespace) -> None:
    if args.action in _BY_STEP and args.step is None:
        raise InputError(f"{args.action} needs --step N; `slurmft ckpt list` shows the steps")
    if args.action in ("release", "recreate") and args.step is not None:
        raise InputError(f"{args.action} is for the whole store, and takes no --step")
    if args.json and args.action != "list":
        raise InputError("--json is only for list")
    exporting = args.action == "export"
    if exporting and not (args.format and args.out):
        raise InputError("export needs --format hf or dcp, and --out DIR")
    if exporting and "://" in args.out:
        raise InputError(f"--out must be a folder on a file system, not {args.out}")
    for name in ("format", "out", "dtype", "like", "module"):
        for_hf = name not in ("format", "out")
        if getattr(args, name) is not None and (not exporting or (for_hf and args.format != "hf")):
            raise InputError(f"--{name} is only for export{' --format hf' * for_hf}")


def _export(args: argparse.Namespace, repository: Repository, id: SnapshotId) -> None:
    out = Path(args.out).expanduser().absolute()
    if args.format == "dcp":
        export_dcp(repository, id, out)
    else:
        run = run_of(args.where)
        options = {"dtype": args.dtype, "module": args.module, "like": args.like}
        export_hf(repository, id, out, run_dir=run.path if run else None, **options)
    print(printable(f"{id}: exported to {out}"))


def _list(catalog: CheckpointCatalog, ids: list[SnapshotId], as_json: bool) -> None:
    rows = by_hand.describe(catalog, ids)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    print(f"{'step':>10} {'generation':>10} {'ranks':>6} {'MB':>12}  created (UTC)")
    for row in rows:
        summary = row["error"]
        if not summary:
            created = datetime.fromtimestamp(row["created_at"], UTC)
            summary = f"{row['ranks']:>6} {row['bytes'] / 1e6:>12,.1f}  {created:%Y-%m-%d %H:%M:%S}"
        notes = [name for name in ("pinned", "abandoned") if row[name]]
        notes += ["kept until it is removed"] * row["tip"]
        notes += [f"held by {run}" for run in row["held_by"]]
        line = f"{row['step']:>10} {row['generation']:>10} {summary}  {', '.join(notes)}"
        print(printable(line.rstrip()))


def _verify(repository: Repository, id: SnapshotId) -> bool:
    try:
        with repository.reading(id), Reader(repository, id) as reader:
            problems = list(reader.damage())
    except CorruptError as error:
        problems = [error]
    if problems and id not in repository.find():
        print(f"{id}: deleted meanwhile", flush=True)
        return True
    print(f"{id}: {'DAMAGED' if problems else 'ok'}", flush=True)
    for problem in problems:
        print(printable(f"  {problem}"))
    return not problems
