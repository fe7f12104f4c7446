"""slurmft and its peers behind one interface, each set up as its best user would set it up.

A checkpoint is durable once it has been synced. Every peer that can do without torch.save's CRC-32
does so when tuned; slurmft always takes its CRC32C.
"""

import contextlib
import logging
import os
import resource
import shutil
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import CORES, Tensors, threads
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.utils.serialization import config as serialization
from torch_checkpointing import AsyncCheckpointSaverConfig, CheckpointManager
from torch_checkpointing.storage.filesystem import (
    LocalFileSystemStorage,
    LocalFileSystemStorageConfig,
)

from slurmft import Checkpointer

warnings.filterwarnings("ignore", module=r"torch\.distributed\.checkpoint")
logging.disable(logging.INFO)  # DCP's writer process, which imports this file, logs every save.


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    """One rank on loopback, which DCP's writer process needs."""
    os.environ.update(
        MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", DCP_DISABLE_AUTOMATIC_GC="1"
    )
    # The peers hold a descriptor for each tensor in shared memory.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def synced(path: Path) -> Iterator[Any]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


class Saver:
    """By itself it saves nothing, which shows a measurement's noise."""

    def __init__(self, state: Tensors, folder: Path) -> None:
        self.state, self.folder = state, folder
        self.path = folder / "checkpoint"
        self.written: Future[Any] = Future()
        self.written.set_result(None)
        folder.mkdir()

    def save(self) -> None:
        pass

    def fence(self) -> None:
        """After it the state may change."""

    def working(self) -> bool:
        return not self.written.done()

    def wait(self) -> None:
        self.written.result()

    def discard(self) -> None:
        """Not timed."""
        shutil.rmtree(self.path, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.folder)


class TorchSave(Saver):
    def save(self) -> None:
        self.path.mkdir()
        with synced(self.path / "state.pt") as file:
            torch.save(self.state, file)


class DefaultDcp(Saver):
    def save(self) -> None:
        with threads(CORES):
            self.written = dcp.async_save(self.state, checkpoint_id=self.path)


class UncheckedWriter(dcp.FileSystemWriter):
    def write_data(self, *args: Any) -> Any:
        with serialization.patch("save.compute_crc32", False):
            return super().write_data(*args)


class TunedDcp(Saver):
    """A reused stager, pinned for a GPU, and a cached plan. A blocking copy has every core."""

    def __init__(self, state: Tensors, folder: Path, *, process: bool, lazy: bool) -> None:
        super().__init__(state, folder)
        self.lazy = lazy
        self.kind = AsyncCheckpointerType.PROCESS if process else AsyncCheckpointerType.THREAD
        self.planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
        on_gpu = any(tensor.is_cuda for tensor in state.values())
        self.stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=on_gpu,
                use_shared_memory=process,
                use_async_staging=lazy,
                use_non_blocking_copy=on_gpu,
            )
        )
        # torch 2.11 closes the inner stager after each save, and then fails at the next one.
        inner = self.stager._state_dict_stager
        self.release, inner.close = inner.close, lambda: None

    def save(self) -> None:
        with threads(1 if self.lazy else CORES):
            self.response = dcp.async_save(
                self.state,
                storage_writer=UncheckedWriter(self.path),
                planner=self.planner,
                async_checkpointer_type=self.kind,
                async_stager=self.stager,
            )
        self.written = self.response.upload_completion if self.lazy else self.response

    def fence(self) -> None:
        if self.lazy:
            self.response.staging_completion.result()

    def close(self) -> None:
        self.stager.close()
        self.release()
        super().close()


class SyncedStorage(LocalFileSystemStorage):
    """The package's own storage never syncs."""

    @contextlib.contextmanager
    def get_write_stream(self, path: Path, data: object) -> Iterator[Any]:
        unchecked = serialization.patch("save.compute_crc32", False)
        with unchecked, synced(path) as file:
            yield file


class SyncedStorageConfig(LocalFileSystemStorageConfig):
    def create_storage(self) -> SyncedStorage:
        return SyncedStorage(self)


class TorchCheckpointing(Saver):
    """Always lazy: a thread copies to reused shared memory, and a process writes."""

    def __init__(self, state: Tensors, folder: Path) -> None:
        super().__init__(state, folder)
        save = AsyncCheckpointSaverConfig()
        save.process_config.subprocess_init_timeout_secs = 600  # A busy machine imports slowly.
        self.manager = CheckpointManager.Config(
            save=save,
            storage_config=SyncedStorageConfig(use_direct_io=False),
        ).build()

    def save(self) -> None:
        self.written = self.manager.save(str(self.path), {"state": self.state})

    def fence(self) -> None:
        with self.manager.lock():
            pass

    def close(self) -> None:
        self.manager.close()
        super().close()


class Slurmft(Saver):
    def __init__(self, state: Tensors, folder: Path, *, lazy: bool) -> None:
        super().__init__(state, folder)
        self.lazy, self.step = lazy, 0
        self.checkpointer = Checkpointer(str(folder), state)

    def save(self) -> None:
        self.step += 1
        self.ref = self.checkpointer.save(self.step, lazy=self.lazy)

    def fence(self) -> None:
        self.checkpointer.fence()

    def working(self) -> bool:
        """Pruning counts, and it follows the write."""
        return self.ref.status == "pending" or self.checkpointer._writer._busy

    def wait(self) -> None:
        self.checkpointer.wait()

    def discard(self) -> None:
        self.checkpointer._writer.drain()

    def close(self) -> None:
        self.checkpointer.close()
        super().close()
