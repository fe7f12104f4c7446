"""Checks the install, Slurm, this host's hardware and, with CONFIG, the layout, data and storage.

It sees only the host that it runs on, so for the GPUs run it on a compute node.

examples: slurmft doctor
          srun --gpus-per-node=8 slurmft doctor my.toml checkpoint.uri=s3://bucket/run
"""

import argparse
import importlib
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import pynvml

from slurmft.agent.probes import gpus, readiness, watch
from slurmft.agent.probes.base import Probe, within
from slurmft.agent.probes.command import Command
from slurmft.agent.probes.host import memory_limit_bytes, nearest_existing
from slurmft.cli.config import OVERRIDES_HELP
from slurmft.config import Config
from slurmft.config.loading import load, presets
from slurmft.errors import Error
from slurmft.health.findings import Finding
from slurmft.health.hardware import size
from slurmft.plan.result import Result
from slurmft.report.text import printable

LIMIT_SECONDS = 600.0
SLURM_SECONDS = 30.0
OLDEST_TORCH = (2, 11)
SLURM_COMMANDS = ("sbatch", "srun", "scontrol", "squeue", "scancel", "sinfo")
REINSTALL = "reinstall slurmft with this Python, where there is a C++ compiler"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = f"a TOML file, or a preset: {', '.join(presets())}"
    parser.add_argument("config", metavar="CONFIG", nargs="?", help=about)
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help=OVERRIDES_HELP
    )


def run(args: argparse.Namespace) -> int:
    config = Config() if args.config is None else load(args.config, args.overrides)
    failed = []
    for name, check in _checks(config, whole_run=args.config is not None):
        verdict, text = _attempt(check)
        print(printable(f"{verdict:<6}{name:<13}{' '.join(text.split())}"), flush=True)
        if verdict == "FAIL":
            failed.append(name)
    if failed:
        raise Error(f"these checks failed: {', '.join(failed)}")
    return 0


def _checks(config: Config, whole_run: bool) -> Iterator[tuple[str, Callable[[], Result]]]:
    torch = _TorchChecks(config)
    yield "extensions", _extensions
    yield "crc32c", _crc32c
    yield "libcurl", partial(_libcurl, config)
    yield "slurm", _slurm
    yield "cuda", partial(_cuda, config)
    for probe in watch.probes(config, config.run.dir):
        yield probe.name, partial(_probe, probe)
    yield "torch", torch.version
    yield "preflight", torch.preflight
    if whole_run:
        yield from _shared(config)
        yield "snapshots", partial(_snapshots, config)
        yield "run.dir", partial(_run_dir, config)
        yield "store", partial(_store, config)


def _shared(config: Config) -> Iterator[tuple[str, Callable[[], Result]]]:
    try:
        from slurmft.plan.checks import checks
    except ImportError as error:
        yield "config", partial(Result, "FAIL", f"{error}: {REINSTALL}")
        return
    yield from checks(config, not config.assume.parameters)


def _attempt(check: Callable[[], Result]) -> Result:
    """Runs one check. Each imports the extensions itself, so that a broken build is reported."""
    try:
        return within(LIMIT_SECONDS, check)
    except TimeoutError:
        return Result("FAIL", f"no answer in {LIMIT_SECONDS:g} s: look for a stuck mount or driver")
    except ImportError as error:
        return Result("FAIL", f"{error}: {REINSTALL}")
    except Exception as error:
        return Result("FAIL", str(error) if isinstance(error, Error | OSError) else repr(error))


def _summarise(findings: list[Finding], fine: str) -> Result:
    if not findings:
        return Result("ok", fine)
    text = "; ".join(
        dict.fromkeys(f"{f.summary} ({f.evidence})" if f.evidence else f.summary for f in findings)
    )
    if all(finding.action == "note" for finding in findings):
        return Result("warn", text)
    return Result("FAIL", f"{text}: exclude this host, and tell its administrators")


def _extensions() -> Result:
    for name in ("_copy", "_transfer"):
        importlib.import_module(f"slurmft.checkpoint.{name}")
    return Result("ok", "the copy and transfer extensions load")


def _crc32c() -> Result:
    """Tests the CRC against its definition, on enough data to reach the widest kernel."""
    from slurmft.checkpoint import _copy

    data, crc = secrets.token_bytes(20_011), 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    if _copy.crc32c(data) != crc ^ 0xFFFFFFFF:
        return Result("FAIL", f"this CPU's kernel gives wrong checksums: {REINSTALL}")
    return Result("ok", "this CPU's kernel agrees with the definition")


def _libcurl(config: Config) -> Result:
    from slurmft.checkpoint import _transfer

    try:
        _transfer.Client("", "", 1.0)
    except RuntimeError as error:
        needed = config.checkpoint.uri.lower().startswith("s3:")
        return Result("FAIL" if needed else "warn", f"{error} (only S3 needs it)")
    return Result("ok", "it loads")


def _slurm() -> Result:
    missing = [name for name in SLURM_COMMANDS if not shutil.which(name)]
    if len(missing) == len(SLURM_COMMANDS):
        return Result("ok", "not installed, and runs on this machine do not need it")
    if missing:
        return Result("FAIL", f"{', '.join(missing)} not found: put Slurm's bin folder on PATH")
    status, output = Command(["sinfo", "--noheader", "--format=%P"]).finish(SLURM_SECONDS)
    if status == 0:
        return Result("ok", f"it answers; partitions: {', '.join(output.split()) or 'none'}")
    if "Access/permission denied" in output:
        return Result("ok", "it answers, and keeps its nodes private")
    if "Could not establish a configuration source" in output:
        return Result("warn", "installed but not configured: for a cluster, set SLURM_CONF")
    reason = f"gave no answer in {SLURM_SECONDS:g} s" if status is None else f"failed ({output})"
    return Result("FAIL", f"sinfo {reason}: check SLURM_CONF, and that slurmctld is up")


def _gpu_count(config: Config) -> int:
    try:
        return 0 if config.train.device == "cpu" else len(gpus.visible())
    except pynvml.NVMLError as error:
        raise Error(f"cannot count the GPUs (NVML: {error}): see if nvidia-smi works") from None


def _cuda(config: Config) -> Result:
    from slurmft.checkpoint import _copy

    count = _gpu_count(config)
    build = f"slurmft was built {'with' if _copy.has_cuda else 'without'} CUDA"
    rebuild = "reinstall it with nvcc on PATH and SLURMFT_CUDA=1"
    if config.train.device == "cpu":
        return Result("ok", f"not used, as train.device is cpu; {build}")
    if count and not _copy.has_cuda:
        return Result("FAIL", f"there are {count} GPUs, but {build}: {rebuild}")
    if 0 < count < config.cluster.ranks_per_host:
        return Result(
            "FAIL",
            f"{count} GPUs are too few for cluster.ranks_per_host = "
            f"{config.cluster.ranks_per_host}: check the allocation and CUDA_VISIBLE_DEVICES",
        )
    if not count and (config.train.device == "cuda" or config.cluster.ranks_per_host > 1):
        advice = "run this on a compute node too" if _copy.has_cuda else f"for GPUs, {rebuild}"
        return Result("warn", f"no GPUs here, and {build}: {advice}")
    return Result("ok", f"{count or 'no'} GPUs; {build}")


def _probe(probe: Probe) -> Result:
    try:
        findings = within(probe.limit_seconds, probe.poll)
    except TimeoutError:
        findings = [probe.hung()]
    except Exception as error:
        findings = [probe.unavailable(error)]
    return _summarise(findings, probe.seen)


class _TorchChecks:
    """Owns the result of one subprocess, which imports torch and forks the preflight's ranks."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._preflight = Result("warn", "not run, as torch is not ready")

    def version(self) -> Result:
        count = _gpu_count(self._config)
        ranks, device = (count, "cuda") if count else (2, "cpu")
        with tempfile.TemporaryDirectory(prefix="slurmft-doctor-") as folder:
            module = [sys.executable, "-P", "-m", "slurmft.worker.preflight"]
            _, output = Command([*module, str(ranks), folder, device]).finish(0.9 * LIMIT_SECONDS)
            answers = {file.name: file.read_bytes() for file in Path(folder).glob("*.json")}
        last_words = output.rpartition("\n")[2] or "no output"
        if "torch.json" not in answers:
            return Result("FAIL", f"it does not import ({last_words}): reinstall torch")
        version, cuda = msgspec.json.decode(answers["torch.json"])
        if tuple(map(int, version.split(".")[:2])) < OLDEST_TORCH:
            oldest = ".".join(map(str, OLDEST_TORCH))
            return Result("FAIL", f"{version} is too old: install {oldest} or later")
        if count and not cuda:
            return Result("FAIL", f"{version} cannot use the GPUs: install a CUDA build of torch")
        findings = []
        for rank in range(ranks):
            if answer := answers.get(f"{rank}.json"):
                findings += msgspec.json.decode(answer, type=list[Finding])
            else:
                findings.append(Finding("preflight", "drain", f"rank {rank} died", last_words))
        where = f"{count} GPUs" if count else "the CPU"
        passed = "matrix products, memory" + (" and a collective" if ranks > 1 else "")
        self._preflight = _summarise(findings, f"{passed} are right on {where}")
        return Result("ok", version + (f", for CUDA {cuda}" if cuda else ""))

    def preflight(self) -> Result:
        return self._preflight


def _snapshots(config: Config) -> Result:
    from slurmft.protocol.pins import slots_per_rank

    slots = slots_per_rank(config)
    if finding := readiness.check_host_memory(config, slots):
        return _summarise([finding], "")
    needed = size(readiness.slot_bytes(config, slots))
    return Result("ok", f"they need at least {needed} a host, of {size(memory_limit_bytes())}")


def _run_dir(config: Config) -> Result:
    from slurmft.history.rundir import RunDir

    run = RunDir(config.run.dir)
    try:
        with tempfile.TemporaryFile(dir=nearest_existing(run.path), buffering=0) as file:
            file.write(b"slurmft")
            os.fsync(file.fileno())
    except OSError as error:
        return Result("FAIL", f"cannot write to {run.path} ({error.strerror}): choose another")
    if run.exists():
        run.info()
        return Result("ok", f"{run.path} is writable, and holds a run")
    return Result("ok", f"{run.path} can be written")


def _store(config: Config) -> Result:
    """Tests the store as manifests and shards use it, with a blob large enough to have parts."""
    from slurmft.checkpoint.store import open_store
    from slurmft.history.rundir import RunDir

    uri = RunDir(config.run.dir).checkpoint_uri(config.checkpoint.uri)
    store = open_store(uri, config.checkpoint.compression)
    root = Path(store.uri)
    new = [f for f in (root, *root.parents) if root.is_absolute() and not os.path.lexists(f)]
    try:
        store.probe(6 << 20)
    finally:
        for made in new:
            with suppress(OSError):
                made.rmdir()
    checksums = f", with {kind}" if (kind := getattr(store, "checksums", None)) else ""
    return Result("ok", f"wrote, read, listed and deleted in {store.uri}{checksums}")
