"""Settles `train.device = "auto"` once for the whole run.

If each host chose for itself, one whose GPUs had vanished would go on to train on its CPUs. The
choice is kept in the run's config.toml, so every later launch and resubmission has it too.
"""

import subprocess
import sys

import pynvml
from msgspec.structs import replace

from slurmft.agent.probes import gpus
from slurmft.config import Config
from slurmft.errors import InputError
from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from slurmft.launcher.slurm.job import Job

_NAMES = {"cpu": "CPUs", "cuda": "GPUs"}
_TORCH_SEES_GPUS = "import sys, torch; sys.exit(not torch.cuda.device_count())"


def settle_device(config: Config, job: Job | None) -> Config:
    if config.train.device != "auto":
        return config
    run, device = RunDir(config.run.dir), "auto"
    # A requeued job may start on a host with broken GPUs, which is for the preflight to deal with.
    requeued = bool(job and job.restarts)
    if run.exists() and (requeued or read_record(run).step):
        device = Config.load(str(run.config_file)).train.device
    if device == "auto" or not requeued:
        found = "cuda" if _has_gpus(job) else "cpu"
        if device not in ("auto", found):
            raise InputError(
                f"the run in {run.path} has trained on {_NAMES[device]}, and train.device=auto "
                f"would now choose {_NAMES[found]}: check the allocation and "
                "CUDA_VISIBLE_DEVICES, or set train.device to cuda or cpu"
            )
        device = found
    return replace(config, train=replace(config.train, device=device))


def _has_gpus(job: Job | None) -> bool:
    if job and job.has_gpus:
        return True
    try:
        if not gpus.visible():
            return False
    except pynvml.NVMLError as error:
        raise InputError(
            f"cannot count this host's GPUs (NVML: {error}): see if nvidia-smi works, or set "
            "train.device to cuda or cpu"
        ) from None
    # A job's workers may have another torch, in a container. This machine's may be a CPU build.
    return (
        bool(job) or not subprocess.run([sys.executable, "-P", "-c", _TORCH_SEES_GPUS]).returncode
    )
