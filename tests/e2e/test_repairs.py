"""Hosts that are lost, and come back, just as the controller dies."""

import os
import signal
import time
from contextlib import closing, suppress
from pathlib import Path

from slurmft.history.entries import HostChanged, HostRecord
from slurmft.history.journal import JournalWriter
from slurmft.history.rundir import RunDir
from tests.e2e.harness import SCRIPTS
from tests.runs import TWO_RANKS
from tests.support import wait_for


def in_session_of(run, agent):
    found = []
    for pid in run.processes():
        with suppress(ProcessLookupError):
            found += [pid] * (os.getsid(pid) == agent)
    return found


def freeze_controller(run):
    pid = run.status()["controller"]["pid"]
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: ") T " in Path(f"/proc/{pid}/stat").read_text(), "the controller to stop")
    return pid


def test_nothing_is_forgotten_or_left_behind_between_two_controllers(new_run, tmp_path):
    for step in (5, 10):
        (tmp_path / f"hold-{step}").touch()
    options = ("parallel.dp=1", "cluster.spares=1", "health.host_silence_seconds=300")
    run = new_run(*TWO_RANKS, *options, script=[SCRIPTS / "loop.py", tmp_path]).start()
    agent = run.until_step(4)["hosts"][0]["pid"]

    # A frozen host's agent is killed, and only a controller that will never read it is told.
    controller, frozen = freeze_controller(run), in_session_of(run, agent)
    assert len(frozen) >= 4, "the agent, its zygote, the worker and the script's own child"
    for pid in frozen:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
    os.kill(agent, signal.SIGKILL)
    wait_for(lambda: not in_session_of(run, agent), "the frozen processes to end", 60)
    os.kill(controller, signal.SIGKILL)
    (tmp_path / "hold-5").unlink()
    lost, spare = run.until_step(9, generation=2)["hosts"]
    assert (lost["state"], spare["state"]) == ("cordoned", "active")
    assert "lost its agent" in lost["reason"]

    # The next has journalled an `uncordon`, and dies before it can ask for an agent.
    controller, folder = freeze_controller(run), RunDir(run.path)
    with closing(JournalWriter(folder, folder.epochs()[-1])) as journal:
        journal.append([HostChanged(time.time(), HostRecord(id="host0", state="spare"))])
    os.kill(controller, signal.SIGKILL)
    status = run.until(lambda status: status["hosts"][0]["pid"], "host0 to join again")
    assert status["hosts"][0]["state"] == "spare"
    (tmp_path / "hold-10").unlink()
    assert run.finish().metrics("step") == [(step,) for step in range(1, 31)]
