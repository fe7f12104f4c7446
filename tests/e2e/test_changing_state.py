"""Under a Worker, a changing state on three DDP ranks repeats the script's run without slurmft."""

import contextlib

from tests.checkpoint.support import run_ranks
from tests.e2e.harness import SCRIPTS
from tests.e2e.scripts import changing
from tests.e2e.test_examples import Example


def test_a_changing_state_survives_two_kills(tmp_path):
    run_ranks(3, changing.unprotected, tmp_path / "expected")
    faults = 'faults=["kill-worker:rank=1,step=4", "kill-worker:rank=2,step=7"]'
    layout = ("parallel.dp=3", "cluster.ranks_per_host=3", "cluster.spares=0")
    run = Example(tmp_path / "run", *layout, faults, script=[SCRIPTS / "changing.py"])
    with contextlib.closing(run):
        incidents = run.start().finish().status()["incidents"]
    assert len(incidents) == 2 and incidents[1]["resumed_step"] > 3
    hashes = [int(hash) for (hash,) in run.metrics("hash")]
    assert repr(hashes) == (tmp_path / "expected").read_text()
