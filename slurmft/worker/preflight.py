"""Tests a chip's arithmetic, memory and collectives against answers that are known beforehand.

It runs in a process of its own for each chip, since it makes a CUDA context and a process group.
That process should end with os._exit: a check that hung leaves its thread running.
"""

import asyncio
import os
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy
import torch
import torch.distributed as dist

from slurmft.health.findings import Action, Finding
from slurmft.system.threads import in_thread
from slurmft.worker.guards.self_test import exact_operands

T = TypeVar("T")

TIMEOUT_SECONDS = 120.0

_GPU_BLOCK_WORDS = 32 << 20
_GPU_MEMORY_FRACTION = 0.8
_SCRAMBLE = 0x2545F4914F6CDD1D  # odd, so that no two addresses get the same word


def check(
    local_rank: int, local_size: int, rendezvous_path: str | os.PathLike[str], device_choice: str
) -> list[Finding]:
    """Call it in `local_size` processes at once, with the path of a local file that is not there.

    `device_choice` is "cpu" or "cuda". On a GPU it takes most of the free memory for a moment.
    """
    torch.set_num_threads(1)
    return asyncio.run(_check(local_rank, local_size, os.fspath(rendezvous_path), device_choice))


async def _check(local_rank: int, local_size: int, path: str, choice: str) -> list[Finding]:
    try:
        gpus = 0 if choice == "cpu" else await _limited(torch.cuda.device_count)
    except TimeoutError:
        return [Finding("preflight", "note", "counting the GPUs did not finish")]
    on_gpu = choice == "cuda"
    if on_gpu and gpus < local_size:
        summary = f"the host shows {gpus} GPUs for its {local_size} ranks"
        evidence = f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES', 'not set')}"
        return [Finding("preflight", "drain", summary, evidence)]
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    chip = f"GPU {local_rank}" if on_gpu else "the CPU"
    stages: dict[str, Callable[[], str]] = {
        "fp32 matrix product": partial(_product, device, torch.float32),
        "bf16 matrix product": partial(_product, device, torch.bfloat16),
        "memory test": partial(_memory, device),
    }
    if local_size > 1:
        stages["collective"] = partial(_collective, device, local_rank, local_size, path)

    found: list[Finding] = []
    for name, stage in stages.items():
        action: Action
        try:
            evidence = await _limited(partial(_on, device, stage))
            action, what = "drain", "gave a wrong answer"
        except TimeoutError:
            summary = f"the {name} on {chip} did not finish in {TIMEOUT_SECONDS:g} s"
            return [*found, Finding("preflight", "note", summary)]
        except Exception as error:
            # Only a GPU is blamed for an error, and not for a full memory or a missing sibling.
            excused = isinstance(error, torch.OutOfMemoryError | dist.DistStoreError)
            action = "drain" if on_gpu and not excused else "note"
            what, evidence = "failed", "".join(traceback.format_exception_only(error))[:4000]
        if evidence:
            summary = f"the {name} on {chip} {what}"
            found.append(Finding("preflight", action, summary, evidence.strip()))
    return found


async def _limited(call: Callable[[], T]) -> T:
    return await asyncio.wait_for(in_thread(call), TIMEOUT_SECONDS)


def _on(device: torch.device, stage: Callable[[], str]) -> str:
    """Selects the GPU, since a new thread starts on GPU 0, and frees torch's cache for NCCL."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.empty_cache()
    return stage()


def _difference(got: torch.Tensor, expected: torch.Tensor) -> str:
    if torch.equal(got, expected):
        return ""
    wrong = (got != expected).flatten()
    first = int(wrong.byte().argmax())
    return (
        f"{int(wrong.sum()):,} of {wrong.numel():,} values are wrong; number {first:,} is "
        f"{got.flatten()[first].item()} and should be {expected.flatten()[first].item()}"
    )


def _product(device: torch.device, dtype: torch.dtype) -> str:
    """Tests a large product against a small one that is computed in the CPU's integer arithmetic.

    The large one repeats the small one's rows and columns at random, so it uses all of a GPU.
    """
    distinct, side, rounds = (127, 8192, 8) if device.type == "cuda" else (24, 64, 1)
    random, (left, right) = numpy.random.default_rng(0), exact_operands(dtype, distinct)
    a, b, answer = (torch.from_numpy(x).to(device, dtype) for x in (left, right.T, left @ right.T))
    for _ in range(rounds):
        rows, columns = torch.from_numpy(random.integers(0, distinct, (2, side))).to(device)
        if wrong := _difference(torch.mm(a[rows], b[:, columns]), answer[rows][:, columns]):
            return wrong
    return ""


def _memory(device: torch.device) -> str:
    """Gives each word a unique value, then its inverse. All are written before any is read."""
    count, words = 2, 1 << 16
    if device.type == "cuda":
        words = _GPU_BLOCK_WORDS
        free_bytes = torch.cuda.mem_get_info(device)[0]
        count = max(1, int(free_bytes * _GPU_MEMORY_FRACTION) // (8 * words) - 3)
    pattern = torch.arange(words, device=device).mul_(_SCRAMBLE)
    blocks = [torch.empty_like(pattern) for _ in range(count)]
    for masks in (range(count), range(-1, -1 - count, -1)):
        for block, mask in zip(blocks, masks, strict=True):
            torch.bitwise_xor(pattern, mask, out=block)
        for block, mask in zip(blocks, masks, strict=True):
            if wrong := _difference(block, pattern ^ mask):
                return wrong
    return ""


def _collective(device: torch.device, rank: int, size: int, path: str) -> str:
    on_gpu = device.type == "cuda"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.FileStore(path, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=2 * TIMEOUT_SECONDS),  # NCCL's timeout would kill this process.
    )
    base = (torch.arange(16 << 20 if on_gpu else 4096, device=device) % 251 + 1).float()
    values = base * (rank + 1)
    dist.all_reduce(values)
    wrong = _difference(values, base * (size * (size + 1) // 2))
    dist.destroy_process_group()
    return wrong


def main() -> None:
    """For `slurmft doctor`: writes torch's version and each rank's findings into a folder."""
    size, folder, choice = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    (folder / "torch.json").write_bytes(
        msgspec.json.encode([str(torch.__version__), torch.version.cuda])
    )
    for rank in range(size):
        if os.fork() == 0:
            found = check(rank, size, folder / "rendezvous", choice)
            (folder / f"{rank}.json").write_bytes(msgspec.json.encode(found))
            os._exit(0)
    for _ in range(size):
        os.wait()
    os._exit(0)


if __name__ == "__main__":
    main()
