"""A rank that has raised an alarm obeys the next order, in the same process.

The test plays the agent, since today's controller always answers an alarm by ending the process.
"""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from slurmft import Config
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.slot import Slot
from slurmft.config.render import to_toml
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.system import packets

START = (
    "import socket, sys; from slurmft.worker.main import run; "
    "run(socket.socket(fileno=int(sys.argv[1])), 1, sys.argv[2:])"
)
SCRIPT = """
import math, torch, slurmft
state = {"total": torch.zeros(1)}
with slurmft.Worker(state) as worker:
    for step in worker.steps(9):
        state["total"] += math.nan if worker.batch_index in (2, 5) else worker.batch_index
        worker.report(loss=state["total"][0])
        if worker.batch_index == 5:
            break
"""
LOSSES = {1: 0, 2: 1, 3: 4, 4: 8}  # of the steps that are kept, and only they may be sealed
# This stands in for a GPU that finishes a step only when the host has gone on to the next one.
LATE = """
import threading, torch
from slurmft.worker.guards import readback
from slurmft.worker.session import Session
unfinished, begin_step = [], Session.begin_step

def start_copy(values):
    unfinished.append(finished := threading.Event())
    def wait():
        if threading.current_thread() is threading.main_thread():
            print("waited in step", worker.step, flush=True)
        else:
            finished.wait()
        return values.tolist()
    return wait

def begin_and_finish(*arguments, **options):
    begin_step(*arguments, **options)
    while unfinished:
        unfinished.pop().set()

readback.is_on_gpu, readback.start_copy = torch.is_tensor, start_copy
Session.begin_step = begin_and_finish
"""
ON_A_GPU = """
import torch
from slurmft.worker.session import Session
torch.set_default_device("cuda")
end_step = Session.end_step

def end_without_waiting(self, step, scalars, final):
    try:  # The first step makes the self-test's operands, and a restore may wait as well.
        torch.cuda.set_sync_debug_mode("error" if step == 2 else "default")
        return end_step(self, step, scalars, final)
    finally:
        torch.cuda.set_sync_debug_mode("default")

Session.end_step = end_without_waiting
"""
DEVICES = [
    pytest.param("", id="cpu"),
    pytest.param(LATE, id="late"),
    pytest.param(ON_A_GPU, id="cuda", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("device", DEVICES)
def test_a_held_rank_restores_on_order_unless_its_loop_is_over(tmp_path, capfd, device):
    config = Config.load("demo", f"run.dir={tmp_path}", "parallel.pp=1", "parallel.dp=1")
    (tmp_path / "config.toml").write_text(to_toml(config))
    (tmp_path / "script.py").write_text(device + SCRIPT)
    env = {
        "RANK": "0",
        "SLURMFT_CONFIG": str(tmp_path / "config.toml"),
    }
    ours, theirs = packets.pair()
    ours.settimeout(300)
    agent = packets.Packets(ours, local.FROM_WORKER)
    slots, sealed, seen = [], {}, []
    with ExitStack() as stack, ours:
        with theirs:
            command = [sys.executable, "-c", START, str(theirs.fileno()), tmp_path / "script.py"]
            rank = subprocess.Popen(command, env=os.environ | env, pass_fds=[theirs.fileno()])
        stack.enter_context(rank)
        while not isinstance(message := agent.receive()[0], msg.Failed):
            match message:
                case local.Open():
                    agent.send(local.Source(1, 1, ScheduleOverrides(), None, "nothing", None))
                case local.Reserve():
                    slots.append(Slot.create(message.nbytes + 4096, "slot"))
                    stack.callback(slots[-1].close)
                    agent.send(local.Grant(len(slots) - 1, [*range(len(slots))]), slots[-1].fd)
                case local.Sealed():
                    assert (message.step, LOSSES[message.step]) in [each[1:] for each in seen]
                    sealed[message.step] = (len(slots) - 1, message.nbytes)
                case msg.StepDone():
                    seen.append((message.generation, message.step, message.scalars["loss"]))
                case msg.NotFinite(generation=generation, step=step):
                    seen.append((generation, step, "alarm"))
                    skip, id = ScheduleOverrides(((2, 1),)), SnapshotId(generation, step - 1)
                    number, nbytes = sealed[id.step]
                    order = local.Source(
                        generation + 1, 1, skip, None, "memory", id, number, nbytes
                    )
                    agent.send(order, slots[number].fd)
    assert seen == [(1, 1, 0), (1, 2, 1), (1, 3, "alarm"), (2, 3, 4), (2, 4, 8), (2, 5, "alarm")]
    assert "went back to step 4" in message.failure.summary and not message.failure.fatal
    assert sealed.keys() == LOSSES.keys()
    assert capfd.readouterr().out == ("waited in step 5\n" if device == LATE else "")
