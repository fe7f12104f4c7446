"""The environment variables that workers get: torchrun's, and a few of our own."""

import os
from pathlib import Path

from slurmft.config import Config
from slurmft.history.rundir import Launch, RunDir
from slurmft.protocol.messages import Start
from slurmft.system.network import interface_of


def zygote_environment(
    config: Config, launch: Launch, ip: str, compile_cache: Path | None
) -> dict[str, str]:
    """Includes what libraries read when they are imported. The user's own settings win."""
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "PYTHONFAULTHANDLER": "1",
    }
    if config.numerics.audit:  # or else cuBLAS's results may depend on what other streams do
        defaults["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if compile_cache:
        defaults["TORCHINDUCTOR_CACHE_DIR"] = str(compile_cache)
    if config.parallel.world_size > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    if interface := interface_of(ip):  # gloo's own guess, the host's name, is often loopback
        defaults["GLOO_SOCKET_IFNAME"] = interface
    ours = {"SLURMFT_CONFIG": launch.config_file, "SLURMFT_AGENT_PID": str(os.getpid())}
    if interface := config.cluster.interface:
        ours |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    if launch.warm_start:
        uri, id = launch.warm_start
        ours["SLURMFT_WARM_START_URI"] = uri
        ours["SLURMFT_WARM_START_ID"] = f"{id.generation} {id.step}"
    return defaults | dict(os.environ) | ours


def worker_environment(
    run: RunDir, config: Config, launch: Launch, start: Start, rank: int
) -> dict[str, str]:
    world_size, per_host = config.parallel.world_size, config.cluster.ranks_per_host
    seat, local_rank = divmod(rank, per_host)
    values = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": per_host,
        "GROUP_RANK": seat,
        "GROUP_WORLD_SIZE": world_size // per_host,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": start.master.ip,
        "MASTER_PORT": start.master.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": run.path.name,
        "TORCHELASTIC_RESTART_COUNT": start.generation - 1,
        "TORCHELASTIC_MAX_RESTARTS": config.health.max_restarts,
        "TORCHELASTIC_ERROR_FILE": run.logs / f"error-{start.generation}-rank-{rank}.json",
        "TORCH_FR_DUMP_TEMP_FILE": run.logs / f"nccl-generation-{start.generation}-rank-",
    }
    if launch.one_machine and world_size > per_host:
        # Hosts that share a machine share out its GPUs, and a spare inherits its seat's.
        every = ",".join(map(str, range(world_size)))
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", every).split(",")
        values["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[seat * per_host : (seat + 1) * per_host])
    return {name: str(value) for name, value in values.items()}
