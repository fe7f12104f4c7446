"""What a rank of recovery.py uses under the peers: their checkpoints, detectors and restarts."""

import gc
import os
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from slurmft import Config
from slurmft.train.mesh import Mesh
from slurmft.worker import groups

LAUNCHER = os.environ["BENCH_LAUNCHER"]
if LAUNCHER == "ft_launcher":
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient
elif LAUNCHER == "lm_resiliency":
    from lm_resiliency import InMemoryCkptConfig
    from lm_resiliency.checkpointing.manager import InMemoryCheckpointManager
elif LAUNCHER == "inprocess":
    from nvidia_resiliency_ext import inprocess

    class Store(inprocess.store.TCPStore):
        TCP_STORE_HOST_RANK = -1  # The benchmark hosts it, where no fault can take it.

    class AbortGloo(inprocess.abort.Abort):
        """Its own abort reaches only NCCL, so on gloo a survivor would wait for its timeout."""

        def __call__(self, state: Any) -> Any:
            groups.abort()
            return state


_groups: list[dist.ProcessGroup] = []


def _watch_for_hangs(seconds: float) -> Callable[[], None]:
    """Returns what to call after each step."""
    if LAUNCHER == "ft_launcher":  # which has the timeout on its command line
        monitor = RankMonitorClient()
        monitor.init_workload_monitoring()
        return monitor.send_heartbeat
    # torchrun also has a watchdog timer, but when it expires it kills the agent too.
    for group in _groups:
        group.set_timeout(timedelta(seconds=seconds))
    return lambda: None


def connect(config: Config) -> Mesh:
    """As the trainer's, but rank 0's store listens on loopback and not on every interface."""
    rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
    hosts = rank == 0 and LAUNCHER != "inprocess"
    listener = socket.create_server(("127.0.0.1", port)).detach() if hosts else None
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=hosts, wait_for_workers=False, master_listen_fd=listener
    )
    dist.init_process_group(
        "gloo",
        store=dist.PrefixStore(os.environ.get("BENCH_ITERATION", ""), store),
        rank=rank,
        world_size=config.parallel.world_size,
        timeout=timedelta(seconds=config.parallel.timeout_seconds),
    )
    mesh = Mesh(config.parallel, torch.device("cpu"))
    _groups.extend(mesh.groups.values())
    return mesh


def restart_in_process(train: Callable[[], None], config: Config) -> None:
    """Calls `train` under NVIDIA's wrapper. Survivors keep their ranks, and spares wait inside."""
    often, ranks = timedelta(seconds=0.1), inprocess.rank_assignment

    # The wrapper's collections must find the old groups, and need not walk the imports.
    gc.freeze()
    gc.freeze = lambda: None

    @inprocess.Wrapper(
        store_factory=Store,
        abort=inprocess.Compose(inprocess.abort.AbortTorchDistributed(), AbortGloo()),  # last first
        store_kwargs={"wait_for_workers": False},
        rank_assignment=inprocess.Compose(
            ranks.MaxActiveWorldSize(config.parallel.world_size), ranks.FillGaps()
        ),
        monitor_thread_interval=often,
        monitor_process_interval=often,
        heartbeat_interval=often,
        progress_watchdog_interval=often,
        last_call_wait=often / 10,
        heartbeat_timeout=timedelta(seconds=3),  # as long as torchrun waits for keep-alives
    )
    def wrapped(call: inprocess.CallWrapper = None) -> None:
        groups.hang_up()
        os.environ["BENCH_ITERATION"] = str(call.iteration)
        try:
            train()
        finally:
            _groups.clear()

    wrapped()


class DcpWorker:
    """As much of Worker as the loop uses."""

    def __init__(self, state: dict[str, Any], lazy: bool) -> None:
        self._config = Config.load(os.environ["SLURMFT_CONFIG"])
        self._folder = Path(self._config.run.dir)
        # Named by parameter, so that pipeline stages do not collide, and loaded in place.
        self._state = {
            name: {"weight": parameter.detach(), **state["optimizer"].state[parameter]}
            for name, parameter in state["model"].named_parameters()
        }
        self.step = 0
        self._saving = None

    def __enter__(self) -> Self:
        complete = [int(path.parent.name) for path in self._folder.glob("*/.metadata")]
        if complete:
            self.step = max(complete)
            dcp.load(self._state, checkpoint_id=self._folder / str(self.step))
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def config_at(self, config: Config, step: int) -> Config:
        return config

    def fetch(self, read: Callable[[int], Any]) -> Any:
        return read(self.step)

    def steps(self, total: int) -> Iterator[int]:
        heartbeat = None
        while self.step < total:
            yield self.step + 1
            self.step += 1
            # Only now: as in slurmft, a process's first step is exempt.
            heartbeat = heartbeat or _watch_for_hangs(self._config.health.hang_seconds)
            heartbeat()
            self._save()

    def report(self, **scalars: object) -> None:
        pass

    def _save(self) -> None:
        if self.step % self._config.checkpoint.durable_every_steps == 0:
            if self._saving:
                self._saving.result()
            # The trainer leaves the default group idle, so the writing thread may have it.
            self._saving = dcp.async_save(self._state, checkpoint_id=self._folder / str(self.step))


class LmWorker(DcpWorker):
    """lm-resiliency's snapshots at every step, which ranks flush with their peers' as they exit."""

    def __enter__(self) -> Self:
        self._shards = {
            f"{name}.{key}": tensor.to_local() if isinstance(tensor, DTensor) else tensor
            for name, tensors in self._state.items()
            for key, tensor in tensors.items()
        }
        options = InMemoryCkptConfig(
            interval=1, disk_folder=str(self._folder), run_id="bench", pin_memory=False
        )
        self._manager = InMemoryCheckpointManager(options)
        if found := self._manager.load():
            saved, self.step = found
            for name, shard in self._shards.items():
                shard.copy_(saved[name])
        return self

    def _save(self) -> None:
        self._manager.save(self._shards, self.step)
        self._manager.maybe_wait()  # The next step writes to these tensors.
