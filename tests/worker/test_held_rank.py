"""A rank that has raised an alarm obeys the next order, in the same process.

The test plays the agent, since today's controller always answers an alarm by ending the process.
"""

import os
import subprocess
import sys
from contextlib import ExitStack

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


def test_a_held_rank_restores_on_order_unless_its_loop_is_over(tmp_path):
    config = Config.load("demo", f"run.dir={tmp_path}", "parallel.pp=1", "parallel.dp=1")
    (tmp_path / "config.toml").write_text(to_toml(config))
    (tmp_path / "script.py").write_text(SCRIPT)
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
