"""Trains here, or across the Slurm allocation that it is in. Resumes the run in run.dir.

Ctrl-C saves and stops.

examples: slurmft run demo run.dir=runs/first train.steps=200
          slurmft run my.toml -- train.py --my-flag
"""

import argparse

from slurmft.cli import config as config_command
from slurmft.config.loading import load
from slurmft.errors import Error
from slurmft.launcher.here import raise_if_failed, run_here
from slurmft.launcher.slurm.job import Job
from slurmft.system import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config_command.add_arguments(parser)
    parser.usage = "%(prog)s CONFIG [key=value ...] [-- SCRIPT.py ARG ...]"


def run(args: argparse.Namespace) -> int:
    files.forgive_output()
    job = Job.current()
    try:
        config = load(args.config, args.overrides)
        record = run_here(config, args.script, job)
    except Error as error:
        if job:
            job.register_error(str(error))
        raise
    raise_if_failed(record, config)
    return 0
