import os

import pytest

from tests.e2e.harness import Run
from tests.support import wait_for

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, time
from pathlib import Path

import torch
import library, mine, slurmft

folder = Path(sys.argv[1])
torch.distributed.init_process_group("gloo")
with (folder / "starts").open("a") as log:
    print("script-1", mine.VERSION, library.IMPORTER == os.getpid(), file=log)
with slurmft.Worker({"weight": torch.zeros(1)}) as worker:
    for step in worker.steps(5):
        while step == 4 and not (folder / "go").exists():
            time.sleep(0.01)
"""


def test_a_restart_has_the_imports_ready_and_the_code_that_the_launch_began_with(tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "library.py").write_text("import os; IMPORTER = os.getpid()")
    (script := tmp_path / "my script.py").write_text(SCRIPT)
    (mine := tmp_path / "mine.py").write_text("VERSION = 'module-1'")
    paths = os.pathsep.join(filter(None, [str(installed), os.environ.get("PYTHONPATH")]))
    keys = ("parallel.pp=1", "parallel.dp=1", "cluster.spares=0", "health.max_host_crashes=9")
    run = Run(tmp_path / "run", *keys, script=[script, tmp_path], env={"PYTHONPATH": paths})

    def starts(count):
        wait_for(lambda: (tmp_path / "starts").read_text().count("\n") == count, "a start", 120)
        return (tmp_path / "starts").read_text().splitlines()

    try:
        run.start().until_step(3)
        (log,) = (run.path / "logs").glob("agent-*.log")
        wait_for(lambda: "from the warm zygote" in log.read_text(), "the warm zygote", 120)
        script.write_text(SCRIPT.replace("script-1", "script-2"))
        mine.write_text("VERSION = 'module-22'")
        run.kill_worker(0)
        assert starts(2) == ["script-1 module-1 True", "script-1 module-1 False"]
        assert "mine.py has changed" in (run.path / "logs" / "rank-00000.log").read_text()
        (tmp_path / "go").touch()
        run.finish()
    finally:
        run.close()
