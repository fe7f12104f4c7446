"""Real hung gloo jobs, examined as an agent does; and NCCL's records, which no CPU can make."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from traceback import StackSummary

import msgspec
import pytest

from slurmft.agent import stacks
from slurmft.health.hangs import Progress, RankState, blame
from slurmft.worker import session
from slurmft.worker.guards import introspection
from tests.support import REPO, wait_for


@pytest.fixture(scope="module")
def zygote():
    command = [sys.executable, Path(__file__).with_name("hung_job.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = {**os.environ, "PYTHONPATH": str(REPO)}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        yield process


@pytest.fixture
def hang(zygote, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pids = []

    def start(fault, culprit):
        print(json.dumps([str(tmp_path), fault, culprit]), file=zygote.stdin, flush=True)
        pids.extend(json.loads(zygote.stdout.readline()))
        wait_for((tmp_path / "struck").exists, "the fault")
        return pids

    yield start
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def ask(rank):
    with socket.socket(socket.AF_UNIX) as worker:
        worker.connect(f"{rank}.sock")
        return msgspec.json.decode(worker.makefile("rb").read(), type=RankState)


def examine(rank, pid, answers):
    if answers:
        state, text = ask(rank), Path(f"{rank}.stacks").read_text()
    else:
        state, text = stacks.observe(rank, pid, timeout_seconds=60)
    assert "in <module>" in text
    return state


@pytest.mark.parametrize("culprit", [2, 3], ids=["first stage", "last stage"])
@pytest.mark.parametrize(
    ("fault", "frame", "summary"),
    [
        ("stop", "train", "is stopped (SIGSTOP)"),
        ("gil", "hold_the_gil", "holds the GIL in match (re/__init__.py"),
        ("spin", "spin", "is stuck outside communication in spin (worker/hung_job.py"),
        ("read", "read_data", "is stuck outside communication in read_data (worker/hung_job.py"),
        ("prefetch", "read_with_a_gather_in_flight", "is stuck outside communication in wait ("),
        ("skip", "train", "skipped all_reduce in group default_pg"),
    ],
    ids=["stop", "gil", "spin", "read", "prefetch", "skip"],
)
def test_the_rank_that_did_not_arrive_is_named(hang, fault, frame, summary, culprit):
    pids = hang(fault, culprit)
    silent = culprit if fault in ("stop", "gil") else None
    steps = [4 if fault == "skip" and rank == culprit else 3 for rank in range(4)]

    def settled():
        if fault == "stop" and stacks.process_state(pids[culprit]) != "T":
            return None
        states = [examine(rank, pid, rank != silent) for rank, pid in enumerate(pids)]
        there = summary.partition(" in ")[2].split(" (")[0]
        top = states[culprit].frames[0]
        arrived = all(s.waiting for s in states if s.rank != culprit or fault == "skip")
        if fault == "skip":
            arrived &= sum(s.pending_group.startswith("default") for s in states) == 3
        else:
            arrived &= top.startswith(there)
        return arrived and all(s.step == steps[s.rank] for s in states if s.answered) and states

    states = wait_for(settled, "every rank to block")
    verdict = blame(states)
    assert verdict.ranks == (culprit,) and not verdict.suspects
    assert verdict.summary.startswith(f"rank {culprit} {summary}")
    assert verdict.evidence.startswith(f"rank {culprit}: ")
    assert any(line.startswith(f"{frame} (") for line in states[culprit].frames)
    if fault == "stop":
        assert stacks.process_state(pids[culprit]) == "T"
    record = json.loads(Path("0.json").read_text())
    assert record["version"] == 1
    assert "gloo:all_reduce" in [entry["profiling_name"] for entry in record["gloo"]["entries"]]


def test_a_process_whose_stacks_cannot_be_read_is_unharmed_and_still_has_a_state():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        state, text = stacks.observe(5, process.pid)
    assert process.returncode == 0
    assert state.process in "RSD" and text.startswith("py-spy read no stack")
    assert stacks.observe(5, process.pid)[0] == RankState(5, answered=False, process="X")


def test_nccl_waits_are_read_from_the_flight_record():
    def entry(group, name, collective, p2p, state, retired=False):
        return {
            "pg_id": int(group),
            "process_group": [group, ""],
            "profiling_name": f"nccl:{name}",
            "collective_seq_id": collective,
            "p2p_seq_id": p2p,
            "is_p2p": bool(p2p),
            "state": state,
            "retired": retired,
            "time_created_ns": 0,
        }

    done = [
        entry("1", "send 0->1", 1, 7, "scheduled"),
        entry("1", "recv 0<-1", 1, 7, "scheduled"),
        entry("1", "coalesced", 1, 7, "completed", retired=True),
        entry("2", "_all_gather_base", 40, 0, "completed"),  # the watchdog has yet to retire it
    ]
    stuck = [entry("2", "all_reduce", number, 0, "scheduled") for number in (41, 42)]
    assert introspection._unfinished(done) == []
    assert introspection._unfinished(done + stuck) == stuck

    names = {"0": "world", "1": "pp", "2": "dp"}
    progress = introspection._progress(names, done + stuck, stuck, whole=False)
    assert progress == (Progress("pp", 1, 1), Progress("dp", 42, 40))

    in_item = StackSummary.from_list([("/train.py", 1, "main", "loss.item()")])
    in_queue = StackSummary.from_list([(asyncio.locks.__file__, 1, "wait", "waiter.acquire()")])
    assert introspection._is_waiting(in_item, stuck)
    assert not introspection._is_waiting(in_item, [])
    assert not introspection._is_waiting(in_queue, stuck)
    for_a_verdict = StackSummary.from_list([*in_queue, (session.__file__, 1, "end_step", "")])
    assert introspection._is_waiting(for_a_verdict, stuck)
    assert not introspection._is_waiting(for_a_verdict, [])
