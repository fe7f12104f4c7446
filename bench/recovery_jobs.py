"""Starts recovery.py's training jobs under each launcher, and ends them."""

import getpass
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from torch.distributed import TCPStore

from slurmft import Config
from slurmft.config.render import to_toml

RANK_SCRIPT = str(Path(__file__).resolve().with_name("recovery_rank.py"))
CACHE = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")  # torch's default
MODULES = {
    "torchrun": "torch.distributed.run",
    "ft_launcher": "nvidia_resiliency_ext.fault_tolerance.launcher",
    "lm_resiliency": "torch.distributed.run",
}


class Job:
    """Its ranks report to `events`. With no spares, one of a peer's agents runs all of them."""

    def __init__(
        self,
        launcher: str,
        folder: Path,
        spares: int,
        hang_seconds: float,
        *settings: str,
        workload: str = "toy",
    ) -> None:
        folder.mkdir()
        self.launcher, self.log = launcher, folder / "log"
        self._folder, self._spares, self._workload = folder, spares, workload
        self._config = Config.load(
            "demo",
            f"run.dir={folder / 'run'}",
            "train.steps=1000000",
            f"cluster.spares={spares}",
            f"health.hang_seconds={hang_seconds}",
            "health.max_host_crashes=1000",  # or else a second fault would move a rank to a spare
            f"train.compile={str(workload == 'compiled').lower()}",
            *settings,
        )
        self.world_size = self._config.parallel.world_size
        self.events = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.events.bind(str(folder / "events"))
        self._processes: list[subprocess.Popen] = []

    def __enter__(self) -> Self:
        config = self._folder / "config.toml"
        config.write_text(to_toml(self._config))
        env = os.environ | {
            "BENCH_LAUNCHER": self.launcher,
            "BENCH_SOCKET": self.events.getsockname(),
            "BENCH_WORKLOAD": self._workload,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # or else a peer would compile at every restart
            # torch looks up the name of each store's address: as it connects, and whenever a wait
            # times out, as NVIDIA's polling does all the time. A lost answer would cost 5 s.
            "RES_OPTIONS": "attempts:0",
        }
        if self.launcher == "slurmft":
            command, count = ["-m", "slurmft", "run", str(config), "--"], 1
        elif self.launcher == "inprocess":  # It has no agents, and its spares start with the ranks.
            command, count = [], self.world_size + self._spares
            ip, port = self._start_store()
            env |= {"SLURMFT_CONFIG": str(config), "WORLD_SIZE": str(count)}
            env |= {"MASTER_ADDR": ip, "MASTER_PORT": str(port)}
        else:
            command, count = self._agent_command(), self.world_size + 1 if self._spares else 1
            env |= {
                "SLURMFT_CONFIG": str(config),
                "TMPDIR": str(self._folder),
                "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR", CACHE),
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
            }
        # A peer imports it later, with the garbage collector off, which is sooner done.
        at_top = (self.launcher, self._workload) == ("slurmft", "transformers")
        script = RANK_SCRIPT.replace("_rank.py", "_transformers.py") if at_top else RANK_SCRIPT
        self._command, self._env = [sys.executable, *command, script], env
        for _ in range(count):
            self.start_agent()
        return self

    def __exit__(self, *_: object) -> None:
        end_all(f"BENCH_SOCKET={self.events.getsockname()}")
        for process in self._processes:
            process.wait()
        self.events.close()

    def start_agent(self) -> None:
        """A peer gets its spares one at a time: with two waiting, torchrun was far slower."""
        env = self._env | {"BENCH_HOST": (number := str(len(self._processes)))}
        if self.launcher == "inprocess":
            env |= {"RANK": number, "LOCAL_RANK": "0"}
        with self.log.open("a") as log:
            agent = subprocess.Popen(self._command, env=env, stdout=log, stderr=log)
        self._processes.append(agent)

    def host(self, agent: int) -> list[int]:
        """The processes of a host, which slurmft's ranks name by its agent and peers' by number."""
        if self.launcher == "slurmft":
            return family(agent)
        ours = marked(f"BENCH_SOCKET={self.events.getsockname()}")
        return [pid for pid in marked(f"BENCH_HOST={agent}") if pid in ours]

    def is_warm(self) -> bool:
        """Whether each of slurmft's agents has its warm zygote, or knows that it will have none."""
        logs = Path(self._config.run.dir, "logs").glob("agent-*.log")
        return all("warm zygote" in log.read_text() for log in logs)

    def is_alive(self) -> bool:
        return any(process.poll() is None for process in self._processes)

    def incidents(self) -> list[dict[str, Any]]:
        command = [sys.executable, "-m", "slurmft", "status", self._config.run.dir, "--json"]
        return json.loads(subprocess.check_output(command))["incidents"]

    def _start_store(self) -> tuple[str, int]:
        # The rendezvous store is here, on loopback, where no fault can take it from the agents.
        listener = socket.create_server(("127.0.0.1", 0))
        ip, port = listener.getsockname()
        self._store = TCPStore(
            ip, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return ip, port

    def _agent_command(self) -> list[str]:
        ip, port = self._start_store()
        hosts = self.world_size if self._spares else 1
        command = [
            "-m",
            MODULES[self.launcher],
            f"--nnodes={hosts}",
            f"--nproc-per-node={self.world_size // hosts}",
            "--max-restarts=1000",
            "--monitor-interval=0.1",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={ip}:{port}",
            "--rdzv-conf=is_host=0,keep_alive_interval=1,keep_alive_max_attempt=3",
            f"--local-addr={ip}",
        ]
        if self.launcher == "ft_launcher":
            command += [
                f"--ft-rank-heartbeat-timeout={self._config.health.hang_seconds}",
                "--ft-workload-check-interval=0.1",
                "--ft-enable-nic-monitor=false",
            ]
        return command


def family(pid: int) -> list[int]:
    """A process and all its descendants."""
    parents = {child: int(stat.rpartition(b")")[2].split()[1]) for child, stat in _read_all("stat")}
    found = [pid]
    for member in found:
        found.extend(child for child, parent in parents.items() if parent == member)
    return found


def marked(variable: str) -> list[int]:
    """The processes that have inherited this NAME=VALUE."""
    return [pid for pid, environ in _read_all("environ") if f"{variable}\0".encode() in environ]


def end_all(variable: str) -> None:
    while pids := marked(variable):
        kill(pids)


def kill(pids: Iterable[int], number: int = signal.SIGKILL) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _read_all(name: str) -> list[tuple[int, bytes]]:
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found.append((int(process.name), (process / name).read_bytes()))
    return found
