"""The wait for a killed worker's GPU memory, on real NVML."""

import asyncio
import subprocess
import sys

import pytest

from slurmft.agent.probes import gpus
from slurmft.health.hardware import GpuMemory
from tests.support import require

HOLD = "import torch; x = torch.ones(1 << 30, device='cuda'); print(flush=True); input()"


@pytest.mark.gpu
def test_the_memory_of_a_killed_worker_is_seen_to_be_freed(monkeypatch):
    require(gpus.has_driver(), "an NVIDIA GPU")
    found = gpus.visible()
    baselines = {
        gpu.address: GpuMemory(gpus._read_memory(gpu.handle).unowned_bytes) for gpu in found
    }
    monkeypatch.setattr(gpus, "_memories", baselines)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD], **pipes) as worker:
        assert worker.stdout.readline() and found
        worker.kill()
        assert asyncio.run(gpus.wait_for_gpu_memory(30)) is None
