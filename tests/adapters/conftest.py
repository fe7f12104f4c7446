"""Plays a whole run in this process: a real Worker and store, with the controller's part played.

That allows a fault in every step for one import of each framework.
"""

import gc
import itertools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import slurmft
from slurmft.adapters import protection, steps
from slurmft.config import Config
from slurmft.worker import standalone


class Killed(BaseException):
    pass


class Lives:
    """Owns the plan of one run's faults, and starts its script again after each."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder / "protected", monkeypatch
        self.stock = folder / "stock"
        self.dies_after = None  # so many steps of each life
        self.returns = {}  # at the end of a step, back to this one in the same process
        self.skips = ()  # batches
        self.starts, self.reports, self.sections = [], {}, set()
        for made in (folder / "run" / "logs", self.folder, self.stock):
            made.mkdir(parents=True)
        (folder / "run.toml").write_text("")
        config = Config.load(str(folder / "run.toml"), f"run.dir={folder / 'run'}")
        monkeypatch.setattr(standalone.StandaloneSession, "is_snapshot_due", lambda *_: True)
        monkeypatch.setattr(standalone.StandaloneSession, "batch_of", self._batch_of)
        monkeypatch.setenv("SLURMFT_CHECKPOINT_URI", str(folder / "store"))
        monkeypatch.setattr(protection, "is_under_run", lambda: True)
        monkeypatch.setattr(steps, "run_config", lambda: config)
        monkeypatch.setattr(steps, "Worker", self._worker_class())

    def run(self, script):
        for life in itertools.count(len(self.starts)):
            assert life < 99, "the run makes no progress"
            self.begin_process(life)
            try:
                return script(self.folder)
            except Killed:
                pass

    def begin_from(self, stored):
        shutil.copytree(Path(__file__).with_name(stored), self.folder.with_name("store"))

    def begin_process(self, life=0):
        self._monkeypatch.setattr(steps, "_has_trained", False)
        self._monkeypatch.setattr(standalone, "_trained", {})
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(1000 + life)

    def _worker_class(lives):
        class Worker(slurmft.Worker):
            def __enter__(self):
                lives.starts.append(super().__enter__().step)
                return self

            def report(self, **scalars):
                lives.reports[self.step + 1] = {name: float(v) for name, v in scalars.items()}

            def section(self, name, seconds=None):
                lives.sections.add(name)
                return super().section(name, seconds)

            def end_step(self):
                step = self.step + 1
                if lives.dies_after and step > lives.starts[-1] + lives.dies_after:
                    raise Killed
                if step in lives.returns:
                    self.restore(lives.returns.pop(step))
                    return
                super().end_step()
                self._session._checkpointer.wait()

        return Worker

    def _batch_of(self, step):
        batches = (batch for batch in itertools.count() if batch not in self.skips)
        return next(itertools.islice(batches, step - 1, None))


@pytest.fixture
def lives(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    gc.freeze()  # Each start collects garbage, which is slow among all that is imported.
    yield Lives(tmp_path, monkeypatch)
    gc.unfreeze()
