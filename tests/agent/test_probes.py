"""Real files and commands throughout, but for NVML, which needs a GPU that is failing."""

import asyncio
import os
import shlex
import socket
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace as Record

import pynvml
import pytest

from slurmft.agent import probes
from slurmft.agent.probes import gpus, host, kernel_log, readiness, watch
from slurmft.config import Config
from slurmft.health.hardware import MemoryReading
from tests.support import public_data, wait_for

GIB = 1 << 30


class Nvml:
    """Three GPUs. It replaces pynvml's own functions, so a name that pynvml lacks is an error."""

    def __init__(self, monkeypatch):
        self.gpus = [
            Record(bus=bus, events=[], error=0, links=[1, 1, 0], rows=(0, 0, 0, 0), reasons=4)
            for bus in (0x1A, 0x9B, 0xC1)
        ]
        for gpu in self.gpus:
            vars(gpu).update(recovery=0, used=GIB // 2, users=[], node=None)
        self.answering = threading.Event()
        self.answering.set()
        functions = {
            "Init": lambda: None,
            "DeviceGetCount": lambda: len(self.gpus),
            "DeviceGetHandleByIndex": self.gpus.__getitem__,
            "DeviceGetPciInfo": lambda gpu: Record(domain=0, bus=gpu.bus, device=0),
            "DeviceGetUUID": lambda gpu: f"GPU-{gpu.bus:x}-00",
            "EventSetCreate": list,
            "DeviceRegisterEvents": lambda gpu, _, queue: queue.append(gpu),
            "EventSetWait_v2": self.next_event,
            "DeviceGetFieldValues": lambda gpu, _: [
                Record(nvmlReturn=0, value=Record(uiVal=gpu.recovery))
            ],
            "DeviceGetTotalEccErrors": lambda *_: 12,
            "DeviceGetNvLinkState": lambda gpu, link: (
                gpu.links[link] if link < 3 else self.fail(pynvml.NVML_ERROR_INVALID_ARGUMENT)
            ),
            "DeviceGetNvLinkErrorCounter": lambda *_: self.fail(pynvml.NVML_ERROR_NOT_SUPPORTED),
            "DeviceGetRemappedRows": lambda gpu: gpu.rows,
            "DeviceGetCurrentClocksThrottleReasons": lambda gpu: gpu.reasons,
            "DeviceGetMemoryInfo": lambda gpu, _: Record(used=gpu.used, total=80 * GIB),
            "DeviceGetNumaNodeId": lambda gpu: (
                gpu.node or self.fail(pynvml.NVML_ERROR_NOT_SUPPORTED)
            ),
            "DeviceGetComputeRunningProcesses": lambda gpu: gpu.users,
            "DeviceGetGraphicsRunningProcesses": lambda gpu: [],
        }
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", self.guarded(function))

    def guarded(self, function):
        def call(*arguments):
            self.answering.wait()
            if arguments and getattr(arguments[0], "error", 0):
                self.fail(arguments[0].error)
            return function(*arguments)

        return call

    def fail(self, code):
        raise pynvml.NVMLError(code)

    def next_event(self, queue, _):
        events = self.guarded(lambda gpu: gpu.events)(queue[0])
        return Record(eventData=events.pop(0)) if events else self.fail(pynvml.NVML_ERROR_TIMEOUT)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A host with no GPUs, no InfiniBand and plenty of room, as files."""
    monkeypatch.setattr(host, "SYS", tmp_path / "sys")
    monkeypatch.setattr(host, "PROC", tmp_path / "proc")
    monkeypatch.setattr(kernel_log, "KMSG", tmp_path / "kmsg")
    monkeypatch.setattr(gpus, "DRIVER_FILES", [tmp_path / "nvidiactl"])
    monkeypatch.setattr(gpus, "NUMA_NODES", tmp_path / "nodes")
    monkeypatch.setattr(gpus, "_memories", {})
    monkeypatch.setattr(watch, "COUNTER_POLLS", 1)
    monkeypatch.setattr(watch, "DISK_POLLS", 1)
    monkeypatch.setattr("slurmft.health.hardware.LOW_DISK_BYTES", 0)
    gpus.visible.cache_clear()
    write(tmp_path / "proc/meminfo", "MemTotal:  104857600 kB\nMemAvailable:  52428800 kB")
    yield tmp_path
    gpus.visible.cache_clear()


@pytest.fixture
def nvml(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    (machine / "nvidiactl").touch()
    (machine / "kmsg").write_text("3,1,1,-;NVRM: Xid (PCI:0000:1a:00): 48, before this job\n")
    fake = Nvml(monkeypatch)
    yield fake
    fake.answering.set()


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.with_suffix(".new").write_text(f"{text}\n")
    file.with_suffix(".new").replace(file)


def log(machine, text):
    with (machine / "kmsg").open("a") as file:
        file.write(text)


class Watching:
    """A real Watch, whose loop runs while the test waits for something."""

    def __init__(self, folder, *settings):
        quick = ["poll_seconds=0.01", "check_every_seconds=0.01", *settings]
        config = Config.load("demo", "train.device=auto", *(f"hardware.{s}" for s in quick))
        self._found, self._polls = [], Counter()
        self.watch = probes.Watch(config, folder, self._found.append)
        self.probes = {probe.name: probe for probe in self.watch._probes}
        for probe in self.probes.values():
            probe.poll = self._counted(probe.name, probe.poll)

    def _counted(self, name, poll):
        def counted():
            self._polls[name] += 1
            return poll()

        return counted

    def __enter__(self):
        self._runner = asyncio.Runner()
        self._task = self._runner.get_loop().create_task(self.watch.run())
        return self

    def __exit__(self, *_):
        assert not self._task.done()
        self._runner.close()
        assert self._task.cancelled()

    def until(self, condition):
        wait_for(lambda: self._runner.run(asyncio.sleep(0.02)) or condition(self._found), "probes")

    def settle(self, but=()):
        """Lets every probe look several more times."""
        self._polls.clear()
        self.until(lambda _: all(self._polls[name] > 3 for name in self.probes if name not in but))

    def news(self, but=()):
        self.settle(but)
        self.last, self._found[:] = list(self._found), []
        return sorted((finding.action, finding.summary) for finding in self.last)


def test_this_machine_is_never_blamed(tmp_path):
    found = [f for probe in watch.probes(Config.load("demo"), tmp_path) for f in probe.poll()]
    assert {finding.action for finding in found} <= {"note"}
    assert not any("unavailable" in finding.summary for finding in found)


def test_a_plain_host_is_silent_until_memory_or_disk_fail(machine, monkeypatch):
    errors = machine / "sys/devices/system/edac/mc/mc0/ue_count"
    write(errors, 3)
    assert asyncio.run(probes.wait_for_gpu_memory(1000)) is None
    with Watching(machine) as watching:
        assert watching.news() == []
        write(errors, 4)
        write(machine / "proc/meminfo", "MemTotal:  1000 kB\nMemAvailable:  1 kB")
        monkeypatch.setattr("slurmft.health.hardware.LOW_DISK_BYTES", 1 << 70)
        assert watching.news()[:2] == [
            ("drain", "host memory has new uncorrectable ECC errors"),
            ("note", "host memory is nearly full"),
        ]
        assert any(f"{machine} is nearly full" in finding.summary for finding in watching.last)
        assert watching.news() == []


def test_infiniband_ports_that_were_up(machine):
    ports = [machine / f"sys/class/infiniband/mlx5_{index}/ports/1" for index in range(3)]
    for port, state in zip(ports, ("4: ACTIVE", "4: ACTIVE", "1: DOWN"), strict=True):
        write(port / "state", state)
        write(port / "rate", "400 Gb/sec (4X NDR)")
        write(port / "counters/link_downed", 200)
        write(port / "counters/symbol_error", 65535)
        write(port / "counters/port_rcv_errors", "N/A (no PMA)")
    with Watching(machine) as watching:
        assert watching.news() == []
        write(ports[0] / "counters/link_downed", 201)
        write(ports[0] / "rate", "2.5 Gb/sec (1X SDR)")
        write(ports[1] / "state", "1: DOWN")
        assert watching.news() == [
            ("drain", "port mlx5_1:1 is down"),
            ("note", "port mlx5_0:1 has slowed"),
            ("note", "port mlx5_0:1 lost its link"),
        ]
        ports[0].rename(machine / "removed")
        assert watching.news() == [("drain", "port mlx5_0:1 is down")]


def test_each_new_xid_of_our_gpus_counts_once(machine, nvml):
    with Watching(machine) as watching:
        assert watching.news() == []
        nvml.gpus[0].events += [45] * 100
        nvml.gpus[2].events.append(79)
        log(machine, "4,2,2,-;NVRM: Xid (PCI:0000:1a:00): 45, pid=5, Ch 00000008\n" * 100)
        log(machine, "4,3,3,-;NVRM: Xid (PCI:0000:c1:00): 79, another job's GPU\n")
        log(machine, "4,4,4,-;NVRM: Xid (PCI:0000:1a:00): 11")
        assert [(action, text[:6]) for action, text in watching.news()] == [("note", "Xid 45")]
        log(machine, "9, the rest of the line\n")
        nvml.gpus[0].events += [119, 94]
        log(machine, "4,5,5,-;NVRM: GPU 0000:9b:00.0: GPU has fallen off the bus.\n")
        nvml.gpus[1].error = pynvml.NVML_ERROR_GPU_IS_LOST
        assert watching.news() == [
            ("drain", "Xid 119 on GPU 0000:1a:00: the GSP firmware timed out"),
            ("drain", "Xid 79 on GPU 0000:9b:00: the GPU fell off the bus"),
            ("restart", "Xid 94 on GPU 0000:1a:00: contained memory error"),
        ]


def test_nvml_alone_is_enough(machine, nvml):
    (machine / "kmsg").unlink()
    with Watching(machine) as watching:
        watching.until(bool)
        assert watching.news() == [("note", "the kernel log probe is unavailable")]
        first, second, _ = nvml.gpus
        first.error = pynvml.NVML_ERROR_UNKNOWN
        vars(second).update(links=[1, 0, 0], rows=(0, 1, 0, 1), reasons=0x48, recovery=1)
        second.events.append(154)
        assert watching.news() == [
            ("drain", "GPU 0000:9b:00 could not remap a bad memory row"),
            ("drain", "GPU 0000:9b:00 has lost an NVLink"),
            ("drain", "Xid 154 on GPU 0000:9b:00: the driver's recovery action changed"),
            ("note", "GPU 0000:9b:00 is throttled"),
            ("note", "the gpu probe is unavailable"),
            ("note", "the xid probe is unavailable"),
        ]


def test_a_stuck_driver_is_a_note_and_holds_up_nothing(machine, nvml):
    real_log = public_data("gpu/dmesg-with-xid-119.log").read_text()
    with Watching(machine) as watching:
        watching.probes["gpu"].limit_seconds = watching.probes["xid"].limit_seconds = 0.05
        watching.settle()
        nvml.answering.clear()
        watching.until(lambda found: len(found) == 2)
        hung = [("note", "the gpu probe hangs"), ("note", "the xid probe hangs")]
        assert watching.news(but=("gpu", "xid")) == hung
        log(machine, real_log + "\n")
        assert [action for action, _ in watching.news(but=("gpu", "xid"))] == ["drain"]
    assert asyncio.run(probes.wait_for_gpu_memory(0.05)).action == "note"


@pytest.mark.parametrize(
    ("setting", "buses"),
    [(None, "1a 9b c1"), ("", ""), ("2, 0", "c1 1a"), ("GPU-9b", "9b"), ("0,-1,1", "1a")],
)
def test_the_gpus_are_those_that_cuda_would_show(nvml, monkeypatch, setting, buses):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [gpu.address for gpu in gpus.visible()] == [f"0000:{bus}:00" for bus in buses.split()]


def test_waiting_for_the_memory_of_the_dead_but_not_of_the_living(nvml):
    gpu = nvml.gpus[1]
    with subprocess.Popen(["true"]) as killed:
        os.waitid(os.P_PID, killed.pid, os.WEXITED | os.WNOWAIT)
        gpu.used = 70 * GIB
        gpu.users = [Record(pid=pid, usedGpuMemory=35 * GIB) for pid in (os.getpid(), killed.pid)]
        assert gpus._unfreed_memory() == {"0000:9b:00": MemoryReading(80 * GIB, 35 * GIB, 35 * GIB)}
        stuck = asyncio.run(probes.wait_for_gpu_memory(1))
    assert stuck.action == "drain" and "35.0 GiB on GPU 0000:9b:00" in stuck.evidence

    async def freed_later():
        waiting = asyncio.create_task(probes.wait_for_gpu_memory(100))
        await asyncio.sleep(0.1)
        assert not waiting.done()
        gpu.used = 35 * GIB
        return await waiting

    assert asyncio.run(freed_later()) is None


def test_memory_that_was_in_use_before_the_workers_is_no_leak(machine, nvml):
    gpu = nvml.gpus[1]
    gpu.used = 30 * GIB
    with Watching(machine) as watching:
        assert watching.news() == []
    assert asyncio.run(probes.wait_for_gpu_memory(1000)) is None
    gpu.used = 55 * GIB
    leak = asyncio.run(probes.wait_for_gpu_memory(1))
    assert leak.action == "drain" and "25.0 GiB on GPU 0000:9b:00" in leak.evidence
    gpu.used = GIB  # Whoever held it has gone, and no longer excuses a leak of that size.
    assert asyncio.run(probes.wait_for_gpu_memory(1000)) is None
    gpu.used = 30 * GIB
    assert list(gpus._unfreed_memory()) == ["0000:9b:00"]


def test_on_a_grace_host_the_page_cache_is_no_leak_however_it_grows(machine, nvml):
    gpu = nvml.gpus[1]

    def show(cached_gib, other_gib):
        gpu.node, gpu.used = 2, (cached_gib + other_gib) * GIB
        fields = {"MemTotal": 80, "Active(file)": cached_gib, "FilePages": cached_gib, "Shmem": 1}
        lines = (f"Node 2 {name}:    {gib << 20} kB" for name, gib in fields.items())
        write(machine / "nodes/node2/meminfo", "\n".join(lines))

    show(5, 2)
    with Watching(machine) as watching:
        assert watching.news() == []
    show(70, 2)
    assert asyncio.run(probes.wait_for_gpu_memory(1000)) is None
    show(10, 30)  # Nothing says whose this is, so it is waited for once and drains nothing.
    assert asyncio.run(probes.wait_for_gpu_memory(1)).action == "note"
    assert asyncio.run(probes.wait_for_gpu_memory(1000)) is None
    with subprocess.Popen(["true"]) as killed:
        os.waitid(os.P_PID, killed.pid, os.WEXITED | os.WNOWAIT)
        show(10, 60)
        gpu.users = [Record(pid=killed.pid, usedGpuMemory=30 * GIB)]
        leak = asyncio.run(probes.wait_for_gpu_memory(1))
    assert leak.action == "drain" and "30.0 GiB on GPU 0000:9b:00" in leak.evidence


def running(pid_file):
    try:
        return ") Z " not in Path(f"/proc/{int(pid_file.read_text())}/stat").read_text()
    except OSError:
        return False


def test_the_sites_check(machine):
    script, pid_file = machine / "site check.sh", machine / "pid"
    command = f"check_command=exec /bin/sh {shlex.quote(str(script))}"
    write(script, "echo fine")
    with Watching(machine, command) as watching:
        assert watching.news() == []
        write(script, "no-such-program")
        assert watching.news() == [("note", "hardware.check_command could not be run")]
        write(script, "kill -TERM $$")
        assert watching.news() == [("note", "hardware.check_command was killed by a signal")]
        write(script, r"seq 50000; printf 'fan 3 \377 stopped' >&2; sleep 1000 & exit 3")
        assert watching.news() == [("drain", "hardware.check_command failed")]
        assert len(evidence := watching.last[0].evidence) < 5000
        assert evidence.startswith("exit status 3") and evidence.endswith("fan 3 \ufffd stopped")
        write(script, f"sleep 1000 & echo $! > {pid_file}; wait")
        watching.until(lambda _: pid_file.exists() and pid_file.read_text())
    wait_for(lambda: not running(pid_file), "the check's child to end with the watch")
    with Watching(machine, command, "check_timeout_seconds=0.05") as watching:
        assert watching.news() == [("note", "hardware.check_command did not end in 0.05 s")]


def test_the_store_is_only_looked_at(tmp_path, monkeypatch):
    assert probes.check_store(str(tmp_path / "not yet")) is None
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "file").touch()
    blocked = probes.check_store(str(tmp_path / "file"))
    assert blocked.action == "note" and "Not a directory" in blocked.evidence
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        silence = probes.check_store("s3://bucket/run", timeout_seconds=0.1)
        assert silence.action == "note" and silence.evidence == "no answer in 0.1 s"
        silent.accept()[0].close()


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job 7/step", "job 7/memory.max"), ("4:memory:/j/s", "memory/j/memory.limit_in_bytes")],
)
def test_the_snapshots_must_fit_the_jobs_memory(machine, line, file):
    config = Config.load("llama3-405b")
    assert readiness.slot_bytes(config, 5) == 405_853_388_800 * 12 * (5 + 2 + 2) // 2048
    write(machine / "proc/self/cgroup", f"3:cpu:/other\n{line}")
    write(machine / "sys/fs/cgroup" / file, "max")
    assert probes.check_host_memory(config, 5) is None
    write(machine / "sys/fs/cgroup" / file, 15 * GIB)
    finding = probes.check_host_memory(config, 5)
    assert finding.action == "note" and "19.9 GiB and the job has 15.0 GiB" in finding.evidence


# Forks as the zygote does. Each fault changes one value, of one rank, in what torch really gives.
PREFLIGHTS = """
import os, sys, threading, torch
from slurmft.worker import preflight

def corrupt(module, name, when=lambda result: True):
    real = getattr(module, name)
    def faulty(*args, **kwargs):
        result = real(*args, **kwargs)
        tensor = args[0] if result is None else result
        if when(tensor):
            tensor.view(-1)[5] += 1
        return result
    setattr(module, name, faulty)

def hang():
    preflight.TIMEOUT_SECONDS = 0.05
    torch.mm = lambda *_: threading.Event().wait()

cases = {
    "sound": (3, "auto", lambda: None),
    "fp32": (2, "cpu", lambda: corrupt(torch, "mm", lambda t: t.dtype == torch.float32)),
    "bf16": (1, "cpu", lambda: corrupt(torch, "mm", lambda t: t.dtype == torch.bfloat16)),
    "memory": (1, "cpu", lambda: corrupt(torch, "bitwise_xor")),
    "collective": (2, "cpu", lambda: corrupt(torch.distributed, "all_reduce")),
    "hang": (1, "cpu", hang),
    "missing": (1, "cuda", lambda: None),
}
for name, (size, device, fault) in cases.items():
    for rank in range(size):
        if os.fork() == 0:
            if rank == size - 1:
                fault()
            found = preflight.check(rank, size, f"{sys.argv[1]}/{name}", device)
            for finding in found:
                print(f"{name} {rank} {finding.action}: {finding.summary}", flush=True)
            os._exit(0)
    assert all(os.wait()[1] == 0 for _ in range(size))
os._exit(0)
"""


def test_the_preflight_passes_a_sound_host_and_finds_one_wrong_value(tmp_path):
    command, env = [sys.executable, "-c", PREFLIGHTS, tmp_path], {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(command, env=os.environ | env, text=True)
    assert output.splitlines() == [
        "fp32 1 drain: the fp32 matrix product on the CPU gave a wrong answer",
        "bf16 0 drain: the bf16 matrix product on the CPU gave a wrong answer",
        "memory 0 drain: the memory test on the CPU gave a wrong answer",
        "collective 1 drain: the collective on the CPU gave a wrong answer",
        "hang 0 note: the fp32 matrix product on the CPU did not finish in 0.05 s",
        "missing 0 drain: the host shows 0 GPUs for its 1 ranks",
    ]
