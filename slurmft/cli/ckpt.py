"""Lists checkpoints, checks every byte of them, hashes their tensors, or exports one.

Unless --step names one, verify checks all checkpoints, and digest and export take the newest that
the run has not abandoned.
Neither the digest nor an export depends on how the tensors were sharded.

examples:
  slurmft ckpt list runs/demo
  slurmft ckpt digest s3://bucket/run --step 1000
  slurmft ckpt export runs/demo --format hf --dtype bf16 --out demo-hf
  slurmft ckpt export runs/demo --format dcp --out demo-dcp
  slurmft ckpt export runs/my-script --format hf --like owner/base-model --out tuned
"""

import argparse
from datetime import UTC, datetime
from pathlib import Path

from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.reader import Reader
from slurmft.checkpoint.repository import Repository
from slurmft.convert.export import DTYPES, export_dcp, export_hf
from slurmft.errors import CorruptError, Error, InputError
from slurmft.launcher.checkpoints import open_catalog, run_of
from slurmft.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "verify", "digest", "export"])
    parser.add_argument(
        "where", metavar="RUN_OR_URI", help="a run directory, a checkpoint directory or a URI"
    )
    parser.add_argument("--step", type=int, metavar="N", help="only the checkpoint of this step")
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
    _check_options(args)
    catalog = open_catalog(args.where)
    repository = catalog.repository
    ids = repository.find(args.step)
    if args.action == "list":
        print(f"{'step':>10} {'generation':>10} {'ranks':>6} {'MB':>12}  created (UTC)")
        for id in ids:
            print(f"{id.step:>10} {id.generation:>10} {_summary(repository, id)}")
        return 0
    if args.action == "verify" and ids:
        return 0 if all([_verify(repository, id) for id in ids]) else 1  # noqa: C419
    if not (chosen := catalog.choose(args.step)):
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


def _summary(repository: Repository, id: SnapshotId) -> str:
    try:
        manifest = repository.manifest(id)
    except CorruptError as error:
        return printable(str(error))
    megabytes = sum(shard.nbytes for shard in manifest.shards) / 1e6
    created = datetime.fromtimestamp(manifest.created_at, UTC)
    return f"{manifest.world_size:>6} {megabytes:>12,.1f}  {created:%Y-%m-%d %H:%M:%S}"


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
