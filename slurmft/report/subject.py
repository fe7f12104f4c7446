"""What advice must know about a run, beyond its tables."""

import shlex
from typing import NamedTuple, Self

from slurmft.history.rundir import RunDir

DEFAULT_CHECKPOINT_AGE_HOURS = 3.0  # for a run that has not stored its settings


def typed(run: RunDir) -> str:
    return shlex.quote(str(run.path).encode(errors="replace").decode())


class Subject(NamedTuple):
    name: str = "RUN"  # as it is typed in a command
    is_script: bool = False  # otherwise it is the built-in trainer
    simulated: bool = False
    max_checkpoint_age_seconds: float = DEFAULT_CHECKPOINT_AGE_HOURS * 3600
    refills: bool = False  # cluster.refill

    @classmethod
    def of(cls, run: RunDir, names_path: bool = True) -> Self:
        info = run.info()
        settings = info.settings.values if info.settings else {}
        hours = settings.get("alerts.max_checkpoint_age_hours")
        return cls(
            typed(run) if names_path and not info.simulated else "RUN",
            info.identity.get("trainer") == "a script",
            info.simulated,
            3600 * (hours if isinstance(hours, int | float) else DEFAULT_CHECKPOINT_AGE_HOURS),
            bool(settings.get("cluster.refill")),
        )

    def command(self, name: str, *arguments: object) -> str:
        """A command on this run, which can be pasted into a shell whatever a host is called."""
        words = ["slurmft", name, self.name, *(shlex.quote(str(each)) for each in arguments)]
        return f"`{' '.join(words)}`"
