"""The command line. Each command is a module with `add_arguments` and `run`. Internal."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from slurmft import __version__
from slurmft.errors import Error, InputError
from slurmft.report.text import printable
from slurmft.system.output import relayed_output

# With its help here, a command's module is imported only when it is the one being run.
COMMANDS = {
    "run": "Train, or resume the run in run.dir.",
    "submit": "The same, as a Slurm job.",
    "list": "List your runs.",
    "status": "Show a run's open problems, hosts, checkpoints, incidents and goodput.",
    "logs": "Print a rank's or an agent's output.",
    "dashboard": "Serve a live page of a run, or write it to a file.",
    "metrics": "Print each step's loss, gradient norm and times.",
    "stop": "Save and stop a running run.",
    "save": "Have a running run write a checkpoint now.",
    "restart": "Restart a run's workers, change its keys, or take it back to a checkpoint.",
    "fork": "Make a new run that continues from a checkpoint.",
    "cordon": "Take a host out of a run.",
    "uncordon": "Let a run use a host again.",
    "spares": "Add spare hosts to a running run, from another Slurm job.",
    "inject": "Cause a fault, as a fire drill.",
    "ckpt": "List, pin, remove, verify, digest or export checkpoints.",
    "tokenize": "Turn text or JSON Lines into Megatron .bin/.idx files.",
    "plan": "Size a run: days, memory, bandwidth, waste and spares.",
    "simulate": "Run the real controller through a whole run on a virtual clock.",
    "doctor": "Check the install, Slurm, hardware, storage and data.",
    "config": "Print a resolved config as TOML.",
}


def parse(argv: list[str]) -> argparse.Namespace:
    """Exits, as argparse does, after help, the version or a usage error."""
    parser = argparse.ArgumentParser(
        "slurmft",
        description="Fault-tolerant LLM training on Slurm.",
        epilog="example: slurmft run demo\n\n`slurmft COMMAND --help` tells more.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"slurmft {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if argv[:1] == [name]:
            command = importlib.import_module(f"slurmft.cli.{name}")
            subparser.description = command.__doc__
            command.add_arguments(subparser)
    script: list[str] = []
    if argv[:1] in (["run"], ["submit"]) and "--" in argv:
        argv, script = argv[: argv.index("--")], argv[argv.index("--") + 1 :]
        if not script:
            parser.error("name a script after --")
    args, rest = parser.parse_known_args(argv, argparse.Namespace(script=script))
    if "overrides" in args and not any(word.startswith("-") for word in rest):
        args.overrides = [*args.overrides, *rest]  # argparse stops collecting them at an option
    elif rest:
        hint = " (an override has no dashes: train.steps=50)" if "overrides" in args else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    if not args.command:
        parser.print_help()
        parser.exit(2)
    return args


def main(argv: Sequence[str] | None = None) -> int:
    # Once that command has been imported, `list` in this file is its module.
    args = parse([*(sys.argv[1:] if argv is None else argv)])
    logging.basicConfig(format="slurmft: %(message)s")
    try:
        status: int = importlib.import_module(f"slurmft.cli.{args.command}").run(args)
        sys.stdout.flush()
        return status
    except Error as error:
        # A run may have filled a pipe that nobody reads, and its status must still come.
        with relayed_output() if args.command in ("run", "restart") else nullcontext():
            print(printable(f"slurmft: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
