"""The GPUs that this job can see, through NVML, which makes no CUDA context."""

import asyncio
import functools
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pynvml as nvml

from slurmft.agent.probes.base import Probe
from slurmft.config.schema import Hardware
from slurmft.health import xid
from slurmft.health.findings import Finding
from slurmft.health.hardware import GpuHealth, GpuMemory, GpuReading, MemoryReading, size
from slurmft.system.threads import in_thread

DRIVER_FILES = ("/proc/driver/nvidia", "/dev/nvidiactl")
NUMA_NODES = Path("/sys/devices/system/node")
MAX_EVENTS_PER_POLL = 64
STALE_SECONDS = 5.0

_UNSUPPORTED = (
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_INVALID_ARGUMENT,
    nvml.NVML_ERROR_NO_PERMISSION,
)
# The power cap is left out, since a healthy GPU sits at it while it trains.
_SLOWDOWNS = {
    nvml.nvmlClocksThrottleReasonHwSlowdown: "hardware slowdown",
    nvml.nvmlClocksThrottleReasonHwThermalSlowdown: "too hot (hardware limit)",
    nvml.nvmlClocksThrottleReasonSwThermalSlowdown: "too hot (driver limit)",
    nvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "power brake",
}
_LINK_ERRORS = {
    nvml.NVML_NVLINK_ERROR_DL_REPLAY: "replays",
    nvml.NVML_NVLINK_ERROR_DL_RECOVERY: "recoveries",
}

_memories: dict[str, GpuMemory] = {}  # by address, from the agent's first reading of each GPU


class Gpu(NamedTuple):
    handle: Any  # None if NVML could not open it
    address: str
    uuid: str = ""
    error: int = 0


def has_driver() -> bool:
    return any(map(os.path.exists, DRIVER_FILES))


@functools.cache
def visible() -> list[Gpu]:
    """Lists the job's GPUs. It is cached, since a failed GPU no longer reports its address."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    if wanted == "" or not has_driver():
        return []
    nvml.nvmlInit()
    every = [_open(index) for index in range(nvml.nvmlDeviceGetCount())]
    # CUDA does not number the GPUs that the job's cgroup hides.
    every = [gpu for gpu in every if gpu.error != nvml.NVML_ERROR_NO_PERMISSION]
    if wanted is None:
        return every
    chosen: list[Gpu] = []
    for name in map(str.strip, wanted.split(",")):
        matches = [
            gpu
            for index, gpu in enumerate(every)
            if name == str(index) or (name.startswith("GPU-") and gpu.uuid.startswith(name))
        ]
        if len(matches) != 1:
            break  # CUDA also stops at the first name that it cannot resolve.
        chosen += matches
    return chosen


def _open(index: int) -> Gpu:
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        pci = nvml.nvmlDeviceGetPciInfo(handle)
        address = xid.pci_address(pci.domain, pci.bus, pci.device)
        return Gpu(handle, address, nvml.nvmlDeviceGetUUID(handle))
    except nvml.NVMLError as error:
        return Gpu(None, f"number {index}", error=error.value)


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the query's result, or None if this GPU or driver does not support it."""
    try:
        return query(*arguments)
    except nvml.NVMLError as error:
        if error.value in _UNSUPPORTED:
            return None
        raise


class _EachGpu(Probe):
    """Owns the GPUs' addresses, and polls each GPU apart, so that one failure hides no other."""

    def __init__(self, site: Hardware, every_seconds: float) -> None:
        self._site = site
        self.every_seconds = every_seconds
        self.addresses: set[str] | None = None  # until NVML has answered

    def poll(self) -> list[Finding]:
        gpus = visible()
        self.addresses = {gpu.address for gpu in gpus}
        self.seen = f"{len(gpus)} GPUs"
        found: list[Finding] = []
        for gpu in gpus:
            try:
                if gpu.error:
                    raise nvml.NVMLError(gpu.error)
                self._look(gpu, found)
            except nvml.NVMLError as error:
                found.append(self._explain(gpu, error))
        return found

    def _look(self, gpu: Gpu, found: list[Finding]) -> None:
        raise NotImplementedError

    def _xid(self, code: int, gpu: Gpu, message: str) -> Finding:
        return xid.judge(xid.Xid(code, gpu.address, f"NVML: {message}"), self._site)

    def _explain(self, gpu: Gpu, error: Any) -> Finding:
        if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
            return self._xid(xid.OFF_THE_BUS, gpu, str(error))
        if error.value == nvml.NVML_ERROR_RESET_REQUIRED:
            return Finding("gpu", "drain", f"GPU {gpu.address} needs a reset", f"NVML: {error}")
        return self.unavailable(error)


class XidEvents(_EachGpu):
    """Owns each GPU's queue of NVML events. These need no privilege, but carry no Xid's text."""

    name = "xid"

    def __init__(self, site: Hardware) -> None:
        super().__init__(site, site.poll_seconds)
        self._queues: dict[str, Any] = {}

    def _look(self, gpu: Gpu, found: list[Finding]) -> None:
        if gpu.address not in self._queues:
            queue = nvml.nvmlEventSetCreate()
            try:
                nvml.nvmlDeviceRegisterEvents(gpu.handle, nvml.nvmlEventTypeXidCriticalError, queue)
            except nvml.NVMLError:
                nvml.nvmlEventSetFree(queue)
                raise
            self._queues[gpu.address] = queue
        for _ in range(MAX_EVENTS_PER_POLL):
            try:
                code = nvml.nvmlEventSetWait_v2(self._queues[gpu.address], 0).eventData
            except nvml.NVMLError as error:
                if error.value == nvml.NVML_ERROR_TIMEOUT:
                    return
                raise
            # GpuState reports this Xid itself, together with the recovery action.
            if code != xid.RECOVERY_ACTION:
                found.append(self._xid(code, gpu, f"an event on {gpu.uuid}"))


class GpuState(_EachGpu):
    """Owns one health detector for each GPU, and feeds it the GPU's counters."""

    name = "gpu"

    def __init__(self, site: Hardware, every_seconds: float) -> None:
        super().__init__(site, every_seconds)
        self._health = functools.cache(GpuHealth)

    def _look(self, gpu: Gpu, found: list[Finding]) -> None:
        if gpu.address not in _memories and (reading := _read_memory(gpu.handle)):
            _memories[gpu.address] = GpuMemory(reading.unowned_bytes)
        asked = [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION]
        for field in _ask(nvml.nvmlDeviceGetFieldValues, gpu.handle, asked) or ():
            if field.nvmlReturn == nvml.NVML_SUCCESS and field.value.uiVal:
                message = f"the recovery action is set to {field.value.uiVal:#x}"
                found.append(self._xid(xid.RECOVERY_ACTION, gpu, message))
        found += self._health(gpu.address).judge(_read(gpu.handle), time.monotonic())


def _read(handle: Any) -> GpuReading:
    def ecc(kind: int) -> Any:
        return _ask(nvml.nvmlDeviceGetTotalEccErrors, handle, kind, nvml.NVML_VOLATILE_ECC)

    errors = {"single-bit ECC": ecc(nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED)}
    links = {}
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        if (state := _ask(nvml.nvmlDeviceGetNvLinkState, handle, link)) is not None:
            links[link] = bool(state)
        for counter, name in _LINK_ERRORS.items() if state else ():
            count = _ask(nvml.nvmlDeviceGetNvLinkErrorCounter, handle, link, counter)
            errors[f"NVLink {link} {name}"] = count
    _, _, pending, failed = _ask(nvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
    reasons = _ask(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    return GpuReading(
        uncorrected_errors=ecc(nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
        remap_pending=bool(pending),
        remap_failed=bool(failed),
        slowdowns=tuple(name for bit, name in _SLOWDOWNS.items() if reasons & bit),
        links=links,
        errors={name: count for name, count in errors.items() if count is not None},
    )


async def wait_for_gpu_memory(timeout_seconds: float) -> Finding | None:
    """Waits for the driver to free what killed workers held, or else new ones would run out."""
    if not has_driver():
        return None
    held: dict[str, MemoryReading] = {}
    answered = 0.0
    try:
        async with asyncio.timeout(timeout_seconds):
            while held := await in_thread(_unfreed_memory):
                answered = time.monotonic()
                await asyncio.sleep(0.05)
        return None
    except nvml.NVMLError as error:
        return Finding("gpu", "note", "cannot tell whether GPU memory is free", f"NVML: {error}")
    except TimeoutError:
        waited = f"after {timeout_seconds:g} s"
    if not held or time.monotonic() - answered > STALE_SECONDS:
        evidence = f"NVML had not answered {waited}"
        return Finding("gpu", "note", "cannot tell whether GPU memory is free", evidence)
    amounts = ", ".join(f"{size(_memories[a].held_bytes(r))} on GPU {a}" for a, r in held.items())
    actions = [_memories[address].give_up(reading) for address, reading in held.items()]
    summary, evidence = "killed workers' GPU memory was not freed", f"{amounts} {waited}"
    return Finding("gpu", "drain" if "drain" in actions else "note", summary, evidence)


def _unfreed_memory() -> dict[str, MemoryReading]:
    """The GPUs that have more in use than their baseline and living processes account for."""
    return {
        gpu.address: reading
        for gpu in visible()
        if not gpu.error and (reading := _read_memory(gpu.handle))
        if _memories.setdefault(gpu.address, GpuMemory(0)).held_bytes(reading)
    }


def _read_memory(handle: Any) -> MemoryReading | None:
    # Version 1 counts what the driver reserves for itself as used.
    if (memory := _ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)) is None:
        return None
    users = {
        user.pid: user.usedGpuMemory or 0
        for query in (
            nvml.nvmlDeviceGetComputeRunningProcesses,
            nvml.nvmlDeviceGetGraphicsRunningProcesses,
        )
        for user in _ask(query, handle) or ()
    }
    living = sum(nbytes for pid, nbytes in users.items() if _alive(pid))
    node = _ask(nvml.nvmlDeviceGetNumaNodeId, handle)  # Only a GPU that is a NUMA node has one.
    unowned = memory.used - living - (0 if node is None else _used_by_linux(node))
    dead = sum(users.values()) - living
    return MemoryReading(memory.total, max(0, unowned), dead, shared=node is not None)


def _used_by_linux(node: int) -> int:
    """The page cache, which includes shared memory such as snapshots, and host processes' pages."""
    try:
        text = (NUMA_NODES / f"node{node}" / "meminfo").read_text()
    except OSError:
        return 0
    return 1024 * sum(map(int, re.findall(r" (?:FilePages|AnonPages|Slab): +(\d+) kB", text)))


def _alive(pid: int) -> bool:
    """A dying process gives up its address space before the driver cleans up after it."""
    try:
        return not Path(f"/proc/{pid}/statm").read_text().startswith("0 ")
    except OSError:
        return False
