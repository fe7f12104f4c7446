"""Which of a run's fire drills have fired. Only reports and the launcher's last word ask."""

from pathlib import Path

from slurmft.config.faults import Fault, parse_fault
from slurmft.history.rundir import RunDir
from slurmft.system import files


def marker(run: RunDir, fault: Fault) -> Path:
    """The file that a worker creates as it causes the fault."""
    return run.faults / f"{fault.kind}-rank-{fault.rank}-step-{fault.step}"


def unfired(run: RunDir) -> list[str]:
    """The last launch's `faults` that have not been caused."""
    settings = run.info().settings
    faults = settings.values.get("faults", []) if settings else []
    return [text for text in faults if not files.exists(marker(run, parse_fault(text)))]
