"""The entry points of the processes that the zygote forks: workers, audits and preflights."""

import builtins
import importlib
import os
import runpy
import socket
import sys
import time
import zipfile
from importlib.machinery import SourceFileLoader
from types import ModuleType

import numpy
import torch

from slurmft.checkpoint.slot import Slot
from slurmft.config import Config
from slurmft.protocol import local
from slurmft.protocol.messages import Failed, Found
from slurmft.system.packets import Packets
from slurmft.worker import link, preflight
from slurmft.worker.drills.drills import apply_host_faults
from slurmft.worker.failures import describe, printable, show
from slurmft.worker.guards import introspection, replay, switch
from slurmft.worker.guards.matmul_settings import machine

_worker_pid = 0


def run(end: socket.socket, generation: int, script: list[str]) -> None:
    connect(end, generation)
    run_script(script)


def connect(end: socket.socket, generation: int) -> None:
    """Makes this process a worker, which may have begun its script in a zygote."""
    global _worker_pid
    # A fork copies the zygote's generators; a process of its own would have had fresh ones.
    torch.default_generator.seed()
    numpy.random.seed()
    link.current = agent = link.Link(Packets(end, local.TO_WORKER), generation)
    switch.report = lambda finding: agent.send(Found(finding))
    introspection.check()
    agent.start()
    _worker_pid = os.getpid()
    if Config.load(os.environ["SLURMFT_CONFIG"]).run.attach:
        importlib.import_module("slurmft.adapters.protection").attach()  # It is a layer above.


def run_script(script: list[str]) -> None:
    """Runs the script, and in a worker tells the agent if it raises."""
    try:
        if script:
            _run_as_main(script)
        else:
            runpy.run_module("slurmft.train", run_name="__main__")
    except Exception as error:
        if os.getpid() != _worker_pid or not (agent := link.current):
            raise
        failure = describe(error)
        show(failure)
        agent.send(Failed(agent.generation, failure))
        os._exit(1)  # A normal exit could block forever on a broken process group.


def _run_as_main(script: list[str]) -> None:
    """Runs the script as `python SCRIPT.py` or `python -m MODULE` would.

    runpy's public functions put the old `__main__` back when the script's last line has run, and
    its threads and exit handlers could then no longer pickle its classes.
    """
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if script[0] == "-m":
        sys.argv = ["-m", *script[2:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(script[1])  # type: ignore[attr-defined]
        return
    sys.argv = list(script)
    sys.path.insert(0, os.path.dirname(os.path.realpath(script[0])))
    path = os.path.join(os.getcwd(), script[0])
    if zipfile.is_zipfile(path) or path.endswith(".pyc"):
        runpy.run_path(path, run_name="__main__")
        return
    loader = SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def run_preflight(end: socket.socket, rank: int, count: str, path: str, device: str) -> None:
    Packets(end, None).send(preflight.check(rank, int(count), path, device))
    os._exit(0)


def run_audit(end: socket.socket, local_rank: str, choice: str) -> None:
    agent = Packets[None](end, None)
    _, fd = agent.receive()
    assert fd is not None
    try:
        apply_host_faults(Config.load(os.environ["SLURMFT_CONFIG"]))
        gpus = 0 if choice == "cpu" else torch.cuda.device_count()
        device = torch.device("cuda", int(local_rank) % gpus) if gpus else torch.device("cpu")
        answer = local.Recomputed(replay(Slot(fd).view, device), machine(device))
    except Exception as error:
        answer = local.Recomputed([], "", printable(f"{type(error).__name__}: {error}")[:2000])
    agent.send(answer)
    os._exit(0)


def serve_rendezvous(listener: socket.socket) -> None:
    """Serves one generation's c10d store, in a process of its own, as under torchrun."""
    ip, port = listener.getsockname()
    _store = torch.distributed.TCPStore(
        ip, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while True:
        time.sleep(3600)
