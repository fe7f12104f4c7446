"""A whole run whose directory, logs and checkpoints are on a file system that keeps failing."""

import os
import signal
import time

from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from tests.e2e.harness import SCRIPTS, Run, RunView, cli
from tests.runs import TWO_RANKS
from tests.support import wait_for

OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", 4))
TALKATIVE = f"""
import runpy, slurmft

def report(self, report=slurmft.Worker.report, **scalars):
    print("a step is done", flush=True)
    report(self, **scalars)

slurmft.Worker.report = report
runpy.run_path({str(SCRIPTS / "loop.py")!r})
"""


def test_outages_and_wrong_file_times_cost_nothing(mount, server, tmp_path, unbroken_loop):
    host, login = mount(), mount(cache_attributes=True)
    (server / "script.py").write_text(TALKATIVE)
    for step in (5, 12, 16, 20, 26):
        (tmp_path / f"hold-{step}").touch()

    def go_on(step, to):
        (tmp_path / f"hold-{step}").unlink()
        wait_for((tmp_path / f"at-{to}").exists, f"step {to}")

    options = (*TWO_RANKS, "checkpoint.durable_every_steps=8", "cluster.spares=1")
    run = Run(host.path / "run", *options, script=[host.path / "script.py", tmp_path])
    view = RunView(login.path / "run")
    try:
        run.start().until_step(4)
        controller = view.status()["controller"]["pid"]

        # Training goes on through an outage, and the checkpoint that came due is written after it.
        with host.evicted():
            go_on(5, to=12)
            time.sleep(OUTAGE_SECONDS)
        status = run.until(lambda s: s["checkpoints"] and s["step"] == 11, "the checkpoint")
        assert (status["controller"]["pid"], status["incidents"]) == (controller, [])

        # Requests are answered, and the run is not called quiet, with file times off either way.
        for command, seconds in (("cordon", -600), ("uncordon", 600)):
            host.skew_file_times(seconds)
            login.skew_file_times(seconds)
            assert cli(command, view.path, "host2")[0] == 0
            assert view.status()["state"] == "running"

        # Calls that hang get neither the controller killed nor a host blamed.
        with host.hung():
            time.sleep(OUTAGE_SECONDS)

        # A read-only spell loses no row of metrics and no line of a log.
        with host.read_only():
            go_on(12, to=16)
        lines = server / "run" / "logs" / "rank-00000.log"
        wait_for(lambda: lines.read_text().count("a step is done") == 15, "the lines")

        # A worker dies in an outage, and then the controller does in another.
        go_on(16, to=20)
        worker = run.until_step(19)["hosts"][1]["workers"][0]["pid"]
        with host.evicted():
            os.kill(worker, signal.SIGKILL)
            time.sleep(OUTAGE_SECONDS)
        run.until_step(19, generation=2)
        go_on(20, to=26)
        with host.evicted():
            os.kill(controller, signal.SIGKILL)
            time.sleep(OUTAGE_SECONDS)
        run.until(lambda s: len(s["incidents"]) == 3, "another controller")

        # The last steps and the last save meet an outage.
        with host.evicted():
            (tmp_path / "hold-26").unlink()
            wait_for(lambda: "\n1 30 " in (tmp_path / "steps").read_text(), "the last step")
            time.sleep(OUTAGE_SECONDS)
        run.finish()
    finally:
        run.close()

    status = view.status()
    assert status["state"] == "completed" and "Traceback" not in run.output()
    kinds = [incident["kind"] for incident in status["incidents"]]
    assert kinds == ["operator", "worker_exit", "controller"]
    assert all(found["state"] != "cordoned" for found in status["hosts"])
    assert (view.history(), view.digest()) == (unbroken_loop.history(), unbroken_loop.digest())
    (server / "run" / "summary.json").unlink()
    assert len(read_record(RunDir(server / "run")).incidents) == 3
    assert view.status()["checkpoints"] == status["checkpoints"]
