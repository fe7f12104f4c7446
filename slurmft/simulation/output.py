"""Writes a simulation as an ordinary run directory. Its metrics have only the steps played."""

import shutil

import msgspec

from slurmft.config import Config
from slurmft.config.render import to_toml
from slurmft.control import events as ev
from slurmft.errors import InputError
from slurmft.history.entries import Resumed
from slurmft.history.journal import Summary, encode_line
from slurmft.history.metrics import MetricsWriter, row
from slurmft.history.rundir import RunDir, RunInfo
from slurmft.simulation.world import World
from slurmft.system.files import replace_file


class Output:
    """Owns the open journal and metrics files, and listens to the controller's actions."""

    def __init__(self, config: Config, world: World) -> None:
        """Replaces an earlier simulation, and nothing else."""
        self._run = run = RunDir(config.run.dir)
        self._world = world
        ours = (run.journal, run.metrics, run.summary_file, run.config_file)
        if not run.info().simulated if run.exists() else any(path.exists() for path in ours):
            raise InputError(
                f"{run.path} holds a real run, or files of yours that a simulation would replace: "
                "give it another run.dir"
            )
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            replace_file(run.info_file, msgspec.json.encode(RunInfo(simulated=True)))
            replace_file(run.config_file, to_toml(config).encode())
            run.summary_file.unlink(missing_ok=True)
            for folder in (run.journal, run.metrics):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
        except OSError as error:
            raise InputError(f"cannot write to run.dir {run.path}: {error.strerror}") from None
        self._journal = run.journal_file(1).open("wb")
        self._metrics = MetricsWriter(run)

    def __call__(self, actions: list[ev.Action]) -> None:
        for action in actions if isinstance(actions[0], ev.Journal | ev.Measure) else ():
            if isinstance(action, ev.Measure):
                self._metrics.append(row(action.step, self._world.clock.now))
            elif isinstance(action, ev.Journal):
                self._journal.write(encode_line(action.entry, self._journal.tell()))
                if isinstance(action.entry, Resumed):
                    self._metrics.begin(self._world.controller.record.generation, action.entry.step)

    def close(self) -> None:
        summary = Summary(1, self._journal.tell(), self._world.controller.record)
        self._journal.close()
        self._metrics.close()
        replace_file(self._run.summary_file, summary.encode())
