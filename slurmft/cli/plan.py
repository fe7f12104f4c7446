"""Sizes a run before it has a cluster: FLOPs and days, memory, bandwidth, waste and spares.

What it takes the cluster to be is in [assume]. It ends with the checks that `doctor` makes of a
config, and exits with 0 whether or not they pass and the model fits.

example: slurmft plan llama3-405b assume.restart_seconds=120
for your own script: slurmft plan my.toml assume.parameters=7e9
"""

import argparse
import json

from slurmft.cli import config as config_command
from slurmft.config.checks import check_cluster
from slurmft.config.loading import load
from slurmft.errors import InputError
from slurmft.plan import checks, formulas, memory, sheet, text
from slurmft.train import layout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    config_command.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    config = load(args.config, args.overrides)
    check_cluster(config)
    sizing = None
    if not config.assume.parameters:
        try:
            layout.check(config)
        except InputError as error:
            raise InputError(f"{error}\n  (for your own script, set assume.parameters)") from None
        sizing = memory.measure(config)
    try:
        plan = sheet.fill(config, sizing)
        plan["store_bytes"] = formulas.kept_checkpoints(config) * formulas.state_bytes(config)
        plan["checks"] = [
            {"name": name, **check()._asdict()}
            for name, check in checks.checks(config, not config.assume.parameters)
            if name != "data" or config.data.paths  # A run is sized before it has data.
        ]
        encoded = json.dumps(plan, indent=2, allow_nan=False)
    except (ArithmeticError, ValueError):
        raise InputError("a figure overflows: check the exponents of the assume keys") from None
    print(encoded if args.json else text.render(config, plan))
    return 0
