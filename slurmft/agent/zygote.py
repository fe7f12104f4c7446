"""A process that has imported torch, so that a worker starts with a fork and no imports.

It stays single-threaded and never touches CUDA, since neither survives a fork. Each child leads a
process group, which is killed when the child ends or the agent does, so nothing that a script
started can outlive the run.

The zygote forks a second, warm one, which waits for the first start to end and then compiles, and
runs the script's imports. It takes over the workers once it is ready, so no fork ever waits for it.
"""

import gc
import importlib
import os
import select
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from slurmft.system import files
from slurmft.system.orphans import die_with
from slurmft.system.packets import Packets

SLURM_SIGNALS = (signal.SIGTERM, signal.SIGUSR2)
_zygotes: set[int] = set()  # this process, if it is one, and those that it descends from


class Fork(Struct, tag=True):
    """Comes with the child's socket to the agent, or with the rendezvous listener."""

    role: Literal["worker", "preflight", "audit", "rendezvous", "zygote"]
    rank: int | None
    generation: int
    arguments: list[str]
    env: dict[str, str]
    log: str  # where its output goes; if empty, to the agent's own log


class KillAll(Struct, tag=True):
    spare: list[int] = []


class Ready(Struct, tag=True):
    pass


class Forked(Struct, tag=True):
    rank: int | None
    pid: int


class Exited(Struct, tag=True):
    rank: int | None
    status: int  # negative: the signal


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def serve(agent: Packets[Fork | KillAll]) -> tuple[Fork, socket.socket]:
    """Returns only in a child."""
    children: dict[int, int | None] = {}
    _zygotes.add(zygote := os.getpid())
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, _ignore)
    signal.set_wakeup_fd(wake)
    with suppress(EOFError, ConnectionError):
        agent.send(Ready())
        while True:
            if woken in select.select([woken, agent.socket.fileno()], [], [])[0]:
                os.read(woken, 4096)
                _reap(agent, children)
                continue
            order, fd = agent.receive()
            if isinstance(order, KillAll):
                for pid, rank in children.items():
                    if rank not in order.spare:
                        kill_group(pid)
                continue
            assert fd is not None
            if (pid := os.fork()) == 0:
                die_with(zygote)
                if order.role != "zygote":
                    os.setpgid(0, 0)
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for own in (woken, wake, agent.socket.detach()):
                    os.close(own)
                os.set_inheritable(fd, False)
                return order, socket.socket(fileno=fd)
            os.close(fd)
            if order.role == "zygote":
                continue
            with suppress(OSError):
                # The parent sets the group too, so that no kill can come before it exists.
                os.setpgid(pid, pid)
            children[pid] = order.rank
            agent.send(Forked(order.rank, pid))
    for pid in children:
        kill_group(pid)
    os._exit(0)


def _reap(agent: Packets[Fork | KillAll], children: dict[int, int | None]) -> None:
    while ended := _next_ended():
        kill_group(ended.si_pid)  # Kill before reaping, while no other process can have this pid.
        status = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
        if ended.si_pid in children:
            agent.send(Exited(children.pop(ended.si_pid), status))


def _next_ended() -> os.waitid_result | None:
    with suppress(ChildProcessError):
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return None


def _serve_warm(agent: Packets[Fork | KillAll], warmth: Any, worker: Any) -> None:
    """Returns only in a worker, which may be in the middle of its script."""
    gc.collect()
    gc.freeze()
    die_with(None)
    order, end = serve(agent)
    _enter(order, warmth)
    worker.connect(end, order.generation)


def _enter(order: Fork, warmth: Any) -> None:
    if order.log:
        _redirect_output(order)
    # A worker could not read its script during an outage of the file system, so it waits here.
    with suppress(OSError):
        files.status_of(Path(os.environ["SLURMFT_CONFIG"]))
    files.forgive_output()
    if order.role == "worker":
        warmth.enter_worker(order.rank, order.env)


def _rehearse(config: Any) -> Any:
    return importlib.import_module("slurmft.train.rehearsal").rehearse(config)


def _outlast_slurms_signals() -> None:
    """Ignores Slurm's signals, which reach every process, so that workers can finish their step.

    A worker's own children get the default again, since multiprocessing ends them by SIGTERM.
    """

    def restore() -> None:
        if os.getppid() not in _zygotes and signal.getsignal(signal.SIGTERM) is _ignore:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    for number in SLURM_SIGNALS:
        signal.signal(number, _ignore)
        signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=restore)


def _ignore(*_: object) -> None:
    """Unlike SIG_IGN, this does not pass to programs that the script runs."""


def _redirect_output(order: Fork) -> None:
    with open(order.log, "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        print(f"slurmft: generation {order.generation}, pid {os.getpid()}", file=log)


def main() -> None:
    agent_pid, fd = map(int, sys.argv[1:])
    die_with(agent_pid)
    if "SLURM_JOB_ID" in os.environ:
        _outlast_slurms_signals()
    gc.disable()  # imports make many objects and little garbage
    # By name, so that the agent can import this module's messages without importing torch.
    importlib.import_module("slurmft.train.loop")
    warmth = importlib.import_module("slurmft.worker.warmth").Warmth(os.environ["SLURMFT_CONFIG"])
    worker = importlib.import_module("slurmft.worker.main")
    gc.freeze()  # Without this, each child's first collection would copy every page.
    gc.enable()
    # From here on the zygote notices the agent's death by its socket, and cleans up first.
    die_with(None)

    order, end = serve(Packets(socket.socket(fileno=fd), Fork | KillAll))
    _enter(order, warmth)
    if order.role == "zygote":
        agent, zygote = Packets[Fork | KillAll](end, Fork | KillAll), os.getpid()
        if warmth.is_wanted:
            warmth.run_ahead(_rehearse, partial(_serve_warm, agent, warmth, worker))
        if os.getpid() == zygote:
            os._exit(0)
    elif order.role == "rendezvous":
        worker.serve_rendezvous(end)
    elif order.role == "audit":
        worker.run_audit(end, *order.arguments)
    elif order.role == "preflight":
        worker.run_preflight(end, order.rank, *order.arguments)
    else:
        worker.run(end, order.generation, order.arguments)


if __name__ == "__main__":
    main()
