"""The environment variables that workers get: torchrun's, and a few of our own."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import pynvml

from slurmft.agent.probes import gpus
from slurmft.config import Config
from slurmft.config.ranks import node_count
from slurmft.history.rundir import Launch, RunDir
from slurmft.protocol.messages import Start
from slurmft.system.network import interface_of


def training_ip(config: Config, ip: str) -> str:
    """Torch's ports let anyone in, so they stay off the network if one host has all the ranks."""
    return "127.0.0.1" if node_count(config) == 1 else ip


def zygote_environment(
    config: Config, launch: Launch, ip: str, compile_cache: Path | None
) -> dict[str, str]:
    """Includes what libraries read when they are imported. The user's own settings win."""
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "3",
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "PYTHONFAULTHANDLER": "1",
        # With the same order of sets on every host, an import gives the same values on each.
        "PYTHONHASHSEED": str(zlib.crc32(os.fsencode(launch.config_file))),
    }
    # Without a fixed workspace, cuBLAS's results may depend on what other streams do.
    if config.numerics.audit:
        defaults["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if config.health.in_place == "always":  # Otherwise NCCL's watchdog would end each survivor.
        defaults |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "NCCL_NVLS_ENABLE": "0"}
    if compile_cache:
        defaults["TORCHINDUCTOR_CACHE_DIR"] = str(compile_cache)
    if config.parallel.world_size > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    # Gloo would otherwise resolve the host's name, which often gives the loopback address.
    if interface := interface_of(training_ip(config, ip)):
        defaults["GLOO_SOCKET_IFNAME"] = interface
    ours = {"SLURMFT_CONFIG": launch.config_file, "SLURMFT_AGENT_PID": str(os.getpid())}
    if interface := config.cluster.interface:
        ours |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    if network_ids := os.environ.get("SLINGSHOT_VNIS"):
        # libfabric uses the first, which is this Slurm step's own. The last is the whole job's.
        ours["SLINGSHOT_VNIS"] = network_ids.rpartition(",")[2]
    if launch.warm_start:
        uri, id = launch.warm_start
        ours["SLURMFT_WARM_START_URI"] = uri
        ours["SLURMFT_WARM_START_ID"] = f"{id.generation} {id.step}"
    return defaults | dict(os.environ) | ours


def worker_environment(
    run: RunDir, config: Config, launch: Launch, start: Start, rank: int
) -> dict[str, str]:
    world_size, per_host = config.parallel.world_size, config.cluster.ranks_per_host
    node_rank, local_rank = divmod(rank, per_host)
    values: dict[str, object] = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": per_host,
        "GROUP_RANK": node_rank,
        "GROUP_WORLD_SIZE": world_size // per_host,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": world_size,
        "MASTER_ADDR": training_ip(config, start.master.ip),
        "MASTER_PORT": start.master.port,
        "SLURMFT_CATALOGS": run.catalogs,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RUN_ID": run.path.name,
        "TORCHELASTIC_RESTART_COUNT": start.generation - 1,
        "TORCHELASTIC_MAX_RESTARTS": config.health.max_restarts,
        "TORCHELASTIC_ERROR_FILE": run.logs / f"error-{start.generation}-rank-{rank}.json",
        "TORCH_FR_DUMP_TEMP_FILE": run.logs / f"nccl-generation-{start.generation}-rank-",
    }
    if launch.one_machine and world_size > per_host:
        values |= _share_of_gpus(node_rank, per_host, world_size)
    return {name: str(value) for name, value in values.items()}


def _share_of_gpus(node_rank: int, per_host: int, world_size: int) -> dict[str, str]:
    """Hosts that are one machine take its GPUs in turn, and a spare takes over a lost host's.

    With fewer GPUs than ranks, hosts share them, which is slow but serves for a trial. NCCL allows
    that only between ranks that it believes to be on different hosts, and then uses sockets.
    """
    names = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    with suppress(pynvml.NVMLError):  # The probes report a driver that does not answer.
        names = names or [str(index) for index in range(len(gpus.visible()))]
    if len(names) < per_host:
        return {}
    mine = [names[(node_rank * per_host + index) % len(names)] for index in range(per_host)]
    share = {"CUDA_VISIBLE_DEVICES": ",".join(mine)}
    if len(names) < world_size:
        share["NCCL_HOSTID"] = f"slurmft-node-{node_rank}"
        share |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    return share
