"""Prints a resolved config as TOML, with each key's doc line: the way to start your own file.

example: slurmft config llama3-8b train.steps=5000 > my.toml
"""

import argparse
import io
import sys

from slurmft.config.checks import check_cluster
from slurmft.config.loading import load, presets
from slurmft.config.render import to_toml
from slurmft.train import layout

OVERRIDES_HELP = "sets a key, as train.steps=50; `slurmft config demo` lists them all"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help=f"a TOML file, or a preset: {', '.join(presets())}"
    )
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help=OVERRIDES_HELP
    )


def run(args: argparse.Namespace) -> int:
    config = load(args.config, args.overrides)
    check_cluster(config)
    layout.check(config)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # TOML is UTF-8, whatever the locale.
    print(to_toml(config), end="")
    return 0
