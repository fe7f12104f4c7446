"""Submits a Slurm job whose nodes join a running run as spares, and prints its id.

The job is like the run's own, and ends with it. Each node must pass a preflight and an audit first.

example: slurmft spares 81234 --add 8
"""

import argparse

from slurmft.cli.status import add_run_argument
from slurmft.launcher import operate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--add", type=int, required=True, metavar="N", help="this many nodes")


def run(args: argparse.Namespace) -> int:
    print(f"submitted as job\n{operate.add_spares(args.run, args.add)}")
    return 0
