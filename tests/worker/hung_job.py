"""Imports torch once, then for each line of input forks a 2 x 2 gloo job in which one rank hangs.

Ranks 0 and 2 are the first pipeline stage. Each answers on the socket `RANK.sock`.
"""

import json
import os
import queue
import re
import signal
import socket
import sys
import threading
from pathlib import Path

import msgspec
import torch
import torch.distributed as dist

from slurmft.system.orphans import die_with
from slurmft.worker.guards import introspection

FAULTY_STEP = 3
step = 0


def answer(listener, rank, folder):
    while True:
        with listener.accept()[0] as agent:
            introspection.dump_stacks(folder / f"{rank}.stacks")
            introspection.dump_flight_record(folder / f"{rank}.json")
            agent.sendall(msgspec.json.encode(introspection.describe(rank, step, "step")))


def serve(rank, folder):
    die_with(os.getppid())
    os.chdir(folder)  # a socket's path must be short
    listener = socket.create_server(f"{rank}.sock", family=socket.AF_UNIX)
    threading.Thread(target=answer, args=(listener, rank, folder), daemon=True).start()


def hold_the_gil():
    re.match("(a+)+b", "a" * 100)


def spin():
    while True:
        pass


def read_data():
    os.read(os.pipe()[0], 1)


def read_with_a_gather_in_flight(group):
    dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1), group=group, async_op=True)
    queue.Queue().get()


def train(rank, folder, fault, culprit):
    global step
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=4)
    dp = dist.new_group([rank % 2, rank % 2 + 2], use_local_synchronization=True, group_desc="dp")
    pp = dist.new_group([rank & 2, rank | 1], use_local_synchronization=True, group_desc="pp")
    x = torch.ones(1)
    while True:
        step += 1
        now = fault if step == FAULTY_STEP and rank == culprit else None
        if now:
            (folder / "struck").touch()
        match now:
            case "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            case "gil":
                hold_the_gil()
            case "spin":
                spin()
            case "read":
                read_data()
            case "prefetch":
                read_with_a_gather_in_flight(dp)
        if rank % 2:
            dist.irecv(x, rank - 1, group=pp).wait()
            dist.send(x, rank - 1, group=pp)
        else:
            dist.send(x, rank + 1, group=pp)
            dist.recv(x, rank + 1, group=pp)
        dist.all_reduce(x, group=dp)
        if now != "skip":
            dist.all_reduce(x)


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        folder, fault, culprit = json.loads(line)
        pids = []
        for rank in range(4):
            if (pid := os.fork()) == 0:
                try:
                    serve(rank, Path(folder))
                    train(rank, Path(folder), fault, culprit)
                finally:
                    read_data()  # until it is killed, so that its pid stays its own
            pids.append(pid)
        print(json.dumps(pids), flush=True)
