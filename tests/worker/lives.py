"""Runs a loop in one forked process after another. Each saves, and is then killed."""

import contextlib
import json
import os
import signal
import socket
import traceback

import torch._dynamo  # noqa: F401  (An optimizer imports it, which each fork would pay for.)
import torch.distributed as dist

from slurmft.checkpoint.checkpointer import StepCheckpointer
from slurmft.errors import InputError
from tests.worker.loader_parts import seed


def live(build, folder, stops, ranks=1):
    """Rank 0's results by step. A refusal's message takes its step's place, and ends the list.

    `build()` returns a state and a function that makes a step. There is one life for each stop.
    """
    folder.mkdir(exist_ok=True)
    results = folder / "results"
    results.write_text("")
    for stop in stops:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        pids = [os.fork() or _rank(build, folder, stop, rank, ranks, port) for rank in range(ranks)]
        for pid in pids:
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        for pid in pids:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)  # Its loader's workers are in its group.
        statuses = {os.waitpid(pid, 0)[1] for pid in pids}
        if statuses != {signal.SIGKILL}:
            break
    return [json.loads(line) for line in results.read_text().splitlines()]


def _rank(build, folder, stop, rank, ranks, port):
    def write(result):
        if rank == 0:
            with open(folder / "results", "a") as file:
                print(json.dumps(result), file=file)

    try:
        os.setpgid(0, 0)
        if ranks > 1:
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
            os.environ.update({name: str(value) for name, value in place.items()})
            os.environ["MASTER_ADDR"] = "127.0.0.1"
            dist.init_process_group("gloo")
        seed()
        state, step = build()
        checkpointer = StepCheckpointer(folder / "store", state)
        for number in range((checkpointer.restore() or 0) + 1, stop + 1):
            write(step(number))
        checkpointer.save(stop).wait()
        if ranks > 1:
            dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    except InputError as error:
        write(f"refused: {error}")
    except BaseException:
        write(traceback.format_exc())
    os._exit(1)
