"""Submits the run as a Slurm job, and prints the job's id. The [slurm] keys set its options.

example: slurmft submit llama3-8b data.paths=/data/tokens run.dir=/runs/8b slurm.partition=gpu
"""

import argparse
import sys

from slurmft.cli import config as config_command
from slurmft.config.loading import load
from slurmft.errors import InputError
from slurmft.launcher.slurm.submit import dry_run, submit
from slurmft.plan.checks import checks
from slurmft.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config_command.add_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="only check, and print the script")
    parser.usage = "%(prog)s [--dry-run] CONFIG [key=value ...] [-- SCRIPT.py ARG ...]"


def run(args: argparse.Namespace) -> int:
    config = load(args.config, args.overrides)
    if args.dry_run:
        script = dry_run(config, args.script)
        results = {name: check() for name, check in checks(config, not args.script)}
        if failed := [result.text for result in results.values() if result.verdict == "FAIL"]:
            raise InputError("\n  and ".join(failed))
        for name, (verdict, text) in results.items():
            print(printable(f"{verdict:<6}{name:<13}{text}"), file=sys.stderr)
        print(script, end="")
        return 0
    job_id = submit(config, args.script)
    print(f"run directory: {config.run.dir}\nfollow it with: slurmft status {job_id} --watch")
    print(job_id)
    return 0
