"""Makes a new run that continues from a checkpoint, with its step, optimizer and data position.

It copies the checkpoint, so the parent may be pruned or deleted. It starts nothing: `slurmft run`,
`submit` or `restart` does. Changed keys hold from the next step, and other data is a new phase.

examples: slurmft fork runs/big --step 50000 --to runs/ablation train.lr=1e-4
          slurmft fork runs/big --step 50000 --to runs/anneal train.decay=wsd train.steps=55000
"""

import argparse
import shlex

from slurmft.cli.config import OVERRIDES_HELP
from slurmft.cli.status import add_run_argument
from slurmft.history.changes import train_at
from slurmft.history.rundir import RunDir
from slurmft.launcher.fork import fork
from slurmft.report.text import printable
from slurmft.train.schedule import learning_rate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_argument(parser)
    parser.add_argument("--step", type=int, metavar="N", required=True, help="the checkpoint's")
    parser.add_argument("--to", metavar="DIR", required=True, help="a new or empty folder")
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help=OVERRIDES_HELP
    )


def run(args: argparse.Namespace) -> int:
    config = fork(args.run, args.step, args.to, args.overrides)
    new, train = RunDir(config.run.dir), config.train
    lines = [
        f"{new.path} continues {args.run} after step {args.step:,}",
        f"checkpoints: {new.checkpoint_uri(config.checkpoint.uri)}",
    ]
    if not new.launch().script:
        rates = (
            f"{learning_rate(train_at(train, new.changes(), step), step):.3g} at step {step:,}"
            for step in sorted({args.step, min(args.step + 1, train.steps), train.steps})
        )
        lines.append(f"learning rate: {', '.join(rates)}")
    lines.append(f"start it with: slurmft restart {shlex.quote(str(new.path))}")
    print(*map(printable, lines), sep="\n")
    return 0
