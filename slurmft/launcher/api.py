"""The commands `submit` and `restart`, for Python."""

import os
import signal
from collections.abc import Sequence

from slurmft.config import Config
from slurmft.config.loading import load, resolve
from slurmft.launcher import operate
from slurmft.launcher.signals import SIGNALS
from slurmft.launcher.slurm.submit import submit


def launch(config: Config | str | os.PathLike[str], script: Sequence[str] = ()) -> str:
    """Submits the run as a Slurm job, and returns the job's id.

    `config` may also name a TOML file or a preset. `script` is a script and its arguments, to run
    in place of the built-in trainer.
    """
    config = resolve(config, "run") if isinstance(config, Config) else load(config)
    return submit(config, [script] if isinstance(script, str) else list(map(os.fspath, script)))


def restart(
    run: str | int | os.PathLike[str], from_step: int | None = None, overrides: Sequence[str] = ()
) -> None:
    """Restarts a run's workers, from the checkpoint of `from_step` if one is given.

    `run` is a run directory or a job id. A run that has ended is launched again as it was before.
    `overrides` are `key=value` strings.
    """
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        operate.restart(str(run), from_step, (), overrides)
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:  # a run on this machine has taken it over
                signal.signal(number, handler)
