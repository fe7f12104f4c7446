"""Lists your runs, the unfinished ones first, with any problem that is open.

example: slurmft list --json
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from slurmft.errors import Error
from slurmft.history.known_runs import known_runs
from slurmft.history.rundir import RunDir
from slurmft.report.figures import read_figures
from slurmft.report.locate import find
from slurmft.report.status import UNFINISHED_STATES
from slurmft.report.text import quote
from slurmft.system import files

READERS = 8  # Each may wait for Slurm, or watch another host's lease.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def run(args: argparse.Namespace) -> int:
    with ThreadPoolExecutor(READERS) as readers:
        rows = list(readers.map(_row, known_runs()))
    rows.sort(key=lambda row: row["state"] not in UNFINISHED_STATES)
    print(json.dumps(rows) if args.json else _table(rows) if rows else "You have no runs yet.")
    return 0


def _row(run: RunDir) -> dict[str, Any]:
    """One run that cannot be read must not hide the others, or hold them up."""
    try:
        with files.no_retry():
            status, _ = read_figures(find(str(run.path)))
    except (Error, OSError) as error:
        found: dict[str, Any] = {"state": "unreadable", "reason": str(error), "attention": []}
        found |= dict.fromkeys(("step", "total_steps", "goodput", "job_id"))
    else:
        names = ("state", "reason", "attention", "step", "total_steps", "job_id")
        found = {name: status[name] for name in names} | {"goodput": status["goodput"]["fraction"]}
        if not status["progress_known"]:
            found |= {"step": None, "goodput": None}
    return found | {"directory": str(run.path)}


def _table(rows: list[dict[str, Any]]) -> str:
    table = [("STATE", "STEP", "GOODPUT", "JOB", "DIRECTORY", "PROBLEM")]
    for row in rows:
        step = "-" if row["step"] is None else f"{row['step']:,}"
        step += f" of {row['total_steps']:,}" if row["total_steps"] else ""
        goodput = f"{row['goodput']:.1%}" if row["goodput"] else "-"
        problems = [problem["title"] for problem in row["attention"]]
        problem = row["reason"] if row["state"] == "unreadable" else "; ".join(problems)
        job, directory = row["job_id"] or "-", quote(row["directory"])
        table.append((row["state"], step, goodput, job, directory, quote(problem)))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)
