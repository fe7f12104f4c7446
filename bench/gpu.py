"""Runs the parts of the GPU acceptance run, going on after a failure, and writes one report.

bench/gpu.sh starts this. docs/benchmarks.md says what each part checks.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPO = Path(__file__).resolve().parent.parent
LIMIT_SECONDS, REHEARSAL_LIMIT_SECONDS = 240, 1800
PACKAGES = """
    aiohttp botocore hypothesis jmespath msgspec numpy psutil pybind11 pynvml pytest pytest_timeout
    rich safetensors submitit tomli_w torch torch_checkpointing torchdata transformers zstandard
"""
GPU_TESTS = ["tests/agent", "tests/native", "tests/train", "tests/worker"]
# These parts run if their package is installed, and in a rehearsal only if they are named.
FRAMEWORKS = {
    "trainer": "accelerate",
    "trainer-fsdp": "accelerate",
    "lightning": "lightning",
    "accelerate": "accelerate",
    "torchtitan": "torchtitan",
    "zero1": "deepspeed",
    "zero2": "deepspeed",
    "zero3": "deepspeed",
}
DESCRIBE = """
import torch
card = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"{card}, torch {torch.__version__}")
"""

Command = list[str]


def parts(rehearse: bool) -> dict[str, Command]:
    """Each part's arguments for Python. A rehearsal uses the extension as it was installed."""
    device = ["--device=cpu" if rehearse else "--device=cuda"]
    doctor = ["-m", "slurmft", "doctor", "demo", f"train.device={'cpu' if rehearse else 'cuda'}"]
    tests = ["-m", "pytest", "-q", "-m", "gpu", *GPU_TESTS]
    in_place = ["--steps=6", "--drills", "kill-worker", "kill-host"] if rehearse else []
    kills = ["--steps=52", "--drills", "kill-worker", "kill-host"]
    frameworks = {  # The NaN drill spoils a module's weights, of which ZeRO 3 leaves none.
        name: ["bench/gpu_drills.py", *device, name, *kills, *["nan"] * (name != "zero3")]
        for name in FRAMEWORKS
    }
    return {
        "build": ["setup.py", "--version"] if rehearse else ["setup.py", "-q", "build_ext", "-i"],
        "tests": [*tests, "--collect-only"] if rehearse else tests,
        "doctor": doctor,
        "drills-tp": ["bench/gpu_drills.py", *device, "tp"],
        "drills-pp": ["bench/gpu_drills.py", *device, "pp"],
        "drills-ddp": ["bench/gpu_drills.py", *device, "ddp"],
        "drills-fsdp": ["bench/gpu_drills.py", *device, "fsdp"],
        "in-place": ["bench/gpu_drills.py", *device, "pp", "--in-place", *in_place],
        "own-checkpoints": ["bench/gpu_drills.py", *device, "plain", "checkpointer"],
        "checkpoint-390mb": ["bench/gpu_checkpoint.py", *device, "--megabytes=390"],
        "checkpoint-6gb": ["bench/gpu_checkpoint.py", *device, "--megabytes=6000", "--rounds=3"],
        "llama-eager": ["bench/gpu_llama.py", *device, "eager"],
        "llama-compiled": ["bench/gpu_llama.py", *device, "compiled"],
        **frameworks,
    }


def run_part(arguments: Command, folder: Path, limit_seconds: float) -> tuple[str, str]:
    """Returns the result and the output. The part's runs leave their logs in `folder`."""
    folder.mkdir()
    logs = {"KEEP_LOGS_IN": str(folder)}
    with tempfile.TemporaryDirectory() as scratch, (folder / "output.txt").open("w+") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=REPO,
            # With CI set, a test that would skip for want of CUDA fails.
            env=os.environ | {"SLURMFT_CUDA": "1", "CI": "1", "TMPDIR": scratch} | logs,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            result = "FAILED" if process.wait(limit_seconds) else "passed"
        except subprocess.TimeoutExpired:
            result = "FAILED, out of time"
            process.send_signal(signal.SIGINT)  # It then shows how far its runs have come.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        text = output.read()
    return result + (", with a target missed" if "\nMISSED" in text else ""), text


def check_packages() -> None:
    missing = [name for name in PACKAGES.split() if not importlib.util.find_spec(name)]
    if missing:
        names = " ".join(missing).replace("pynvml", "nvidia-ml-py")
        sys.exit(
            "Some packages are missing. Where there is a network, run\n"
            f"    pip download --no-deps --only-binary=:all: --python-version "
            f"{sys.version_info[0]}.{sys.version_info[1]} -d wheels {names}\n"
            "then bring that folder here and run bench/gpu.sh wheels"
        )


def main() -> int:
    parser = argparse.ArgumentParser("bench/gpu.sh [WHEELS]", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts(False))}; by default all")
    parser.add_argument("--out", type=Path, default=REPO / "build" / "gpu", help="for the report")
    parser.add_argument("--rehearse", action="store_true", help="on CPUs, at small sizes")
    options = parser.parse_intermixed_args()
    commands = parts(options.rehearse)
    if unknown := [name for name in options.parts if name not in commands]:
        parser.error(f"{unknown[0]} is neither a part nor a folder of wheels")
    check_packages()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    machine = subprocess.check_output([sys.executable, "-c", DESCRIBE], text=True).strip()
    if machine.startswith("no GPU") and not options.rehearse:
        parser.error("torch sees no GPU: pass --rehearse to try the script on CPUs")

    title = f"# {'Rehearsal on CPUs' if options.rehearse else 'GPU acceptance run'}: {machine}\n"
    table, sections = ["| Part | Result | Seconds |", "|---|---|---|"], []
    limit_seconds = REHEARSAL_LIMIT_SECONDS if options.rehearse else LIMIT_SECONDS
    out = options.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    left_out = [
        n for n, p in FRAMEWORKS.items() if options.rehearse or not importlib.util.find_spec(p)
    ]
    if left_out and not options.parts:
        title += f"\nNot run: {', '.join(left_out)}.\n"
    for name in dict.fromkeys(options.parts or [n for n in commands if n not in left_out]):
        began_at = time.monotonic()
        shutil.rmtree(out / f"part-{name}", ignore_errors=True)
        result, output = run_part(commands[name], out / f"part-{name}", limit_seconds)
        table.append(f"| {name} | {result} | {time.monotonic() - began_at:.0f} |")
        sections.append(f"\n## {name}\n\n````\n{output.strip()}\n````")
        (out / "report.md").write_text("\n".join([title, *table, *sections]) + "\n")
        print(table[-1])
    print(f"The report is {out / 'report.md'}")
    return int(any("FAILED" in row for row in table))


if __name__ == "__main__":
    sys.exit(main())
