"""Uploads and downloads beside boto3, and compression beside plain zstd level 1.

    python bench/upload.py [--tls]

The shard is really trained state, repeated to 390 MB: the fp32 weights and AdamW moments of a
3-layer, 256-wide byte-level transformer after 300 steps on the Python standard library's text.
Both compressors look back less far than it repeats. Transfers go to a MinIO started on loopback,
over plain HTTP or, with --tls, over HTTPS; CPU time is this process's alone.

boto3's transfer manager sends an unsigned payload with no checksum, from the same memory. A sweep
over its way of reading the slot, its part size and its concurrency finds the setting with the least
wall time and the one with the least CPU time, and each target is judged against the better of the
two. Medians of interleaved rounds.
"""

import argparse
import io
import itertools
import mmap
import os
import statistics
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import boto3
import torch
import zstandard
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from slurmft.checkpoint import _copy
from slurmft.checkpoint.store import container, open_store
from slurmft.checkpoint.store.blob import Source
from slurmft.system.memfd import memfd_create
from tests.minio import BUCKET, Minio

SHARD_BYTES = 390_000_000
CHUNK_BYTES = MIB = 1 << 20
ROUNDS = 5
SETTINGS = [(8, 4), (16, 8), (32, 4), (64, 8)]  # MiB a part, and parts at once


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


def trained_state(steps: int = 300, width: int = 256, length: int = 64, rows: int = 4) -> bytes:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    tokens, positions = nn.Embedding(256, width), nn.Embedding(length, width)
    layers = [
        nn.TransformerEncoderLayer(
            width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(3)
    ]
    head = nn.Linear(width, 256)
    weights = list(nn.ModuleList([tokens, positions, *layers, head]).parameters())
    optimizer = torch.optim.AdamW(weights, 1e-3, (0.9, 0.95), weight_decay=0.1, fused=True)
    mask = nn.Transformer.generate_square_subsequent_mask(length)
    losses = []
    for _ in range(steps):
        batch = text[torch.randint(len(text) - length, (rows, 1)) + torch.arange(length + 1)].long()
        hidden = tokens(batch[:, :-1]) + positions.weight
        for layer in layers:
            hidden = layer(hidden, mask, is_causal=True)
        loss = nn.functional.cross_entropy(head(hidden).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"Trained for {steps} steps: loss {losses[0]:.2f} -> {losses[-1]:.2f}")
    moments = [optimizer.state[w][name] for w in weights for name in ("exp_avg", "exp_avg_sq")]
    return b"".join(tensor.detach().numpy().tobytes() for tensor in weights + moments)


class MemoryFile(io.RawIOBase):
    """Lets boto3 read and write a slot with no copy of our making."""

    def __init__(self, memory: memoryview) -> None:
        self.memory, self.position = memory, 0

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, len(self.memory))[whence]
        return self.position

    def read(self, size: int = -1) -> Any:
        data = self.memory[self.position :][: size if size >= 0 else None]
        self.position += len(data)
        return data

    def write(self, data: Any) -> int:
        self.read(len(data))[:] = data
        return len(data)


def measure(call: Callable[[], object]) -> Cost:
    wall, cpu = time.perf_counter(), time.process_time()
    call()
    return Cost(time.perf_counter() - wall, time.process_time() - cpu)


def tune(candidates: dict[str, Callable[[], object]]) -> dict[str, Callable[[], object]]:
    """The fastest and the leanest, which may be the same one."""
    costs = {name: measure(call) for name, call in candidates.items()}
    fastest = min(costs, key=lambda name: costs[name].wall_seconds)
    leanest = min(costs, key=lambda name: costs[name].cpu_seconds)
    return {name: candidates[name] for name in (fastest, leanest)}


def race(calls: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> list[Cost]:
    costs: dict[str, list[Cost]] = {name: [] for name in calls}
    for _, name in itertools.product(range(rounds), calls):
        costs[name].append(measure(calls[name]))
    medians = [Cost(*map(statistics.median, zip(*runs, strict=True))) for runs in costs.values()]
    for name, cost in zip(calls, medians, strict=True):
        print(f"{name:<50}{cost.wall_seconds:>8.3f}{cost.cpu_seconds:>8.3f}", flush=True)
    return medians


def race_transfers(minio: Minio, fd: int, source: Source) -> tuple[Cost, Cost]:
    """Returns the costs of our upload and of boto3's."""
    s3 = boto3.client(
        "s3",
        config=Config(
            s3={"payload_signing_enabled": False},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        ),
    )
    shard, out = source.data, memoryview(bytearray(SHARD_BYTES))

    def from_memory(config: TransferConfig) -> None:
        s3.upload_fileobj(MemoryFile(shard), BUCKET, "boto3", Config=config)

    def from_memfd(config: TransferConfig) -> None:
        s3.upload_file(f"/proc/self/fd/{fd}", BUCKET, "boto3", Config=config)

    def to_memory(config: TransferConfig) -> None:
        s3.download_fileobj(BUCKET, "boto3", MemoryFile(out), Config=config)

    def sweep(*ways: Callable[[TransferConfig], None]) -> dict[str, Callable[[], object]]:
        return {
            f"boto3 {way.__name__}, {at_once} x {mib} MiB": partial(
                way, TransferConfig(MIB, at_once, mib * MIB, io_chunksize=MIB)
            )
            for way, (mib, at_once) in itertools.product(ways, SETTINGS)
        }

    stores = {"none": open_store(minio.uri("none"), "none"), "zstd": open_store(minio.uri("zstd"))}

    def upload(compression: str) -> None:
        stores[compression].write_blob("shard", shard, source.crcs, CHUNK_BYTES)

    def download(compression: str) -> None:
        with stores[compression].open_blob("shard") as blob:
            blob.read_into(0, out)

    for compression in stores:  # Warms up, and shows that the bytes come back.
        upload(compression)
        out[:] = bytes(SHARD_BYTES)
        download(compression)
        assert _copy.crc32c(out) == _copy.crc32c(shard)

    def race_boto3(ours: Callable[[str], None], *ways: Callable[..., None]) -> tuple[Cost, Cost]:
        calls = {
            "slurmft": partial(ours, "none"),
            "slurmft, compressed": partial(ours, "zstd"),
            **tune(sweep(*ways)),
        }
        plain, _, *theirs = race({f"{ours.__name__}: {name}": calls[name] for name in calls})
        return plain, Cost(*map(min, zip(*theirs, strict=True)))

    uploads = race_boto3(upload, from_memory, from_memfd)
    race_boto3(download, to_memory)
    return uploads


def race_compression(source: Source) -> tuple[float, float]:
    """Returns the share of the bytes that ours leaves, and its time over plain zstd's."""
    sizes = {}

    def planes() -> None:
        sizes["slurmft"] = sum(len(piece.data) for piece in container.compress(source, 5 * MIB))

    def plain() -> None:
        compressor = zstandard.ZstdCompressor(level=1)
        blocks = (source.data[start:][:MIB] for start in range(0, SHARD_BYTES, MIB))
        sizes["zstd"] = sum(len(compressor.compress(block)) for block in blocks)

    ours, theirs = race({"compress: slurmft": planes, "compress: zstd level 1": plain}, 3)
    left = {name: size / SHARD_BYTES for name, size in sizes.items()}
    print(f"\nLeft after compression: slurmft {left['slurmft']:.3f}, zstd {left['zstd']:.3f}")
    return left["slurmft"], ours.wall_seconds / theirs.wall_seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tls", action="store_true", help="transfer over HTTPS")
    tls = parser.parse_args().tls
    state = trained_state()
    fd = memfd_create("slot")
    os.ftruncate(fd, SHARD_BYTES)
    shard = memoryview(mmap.mmap(fd, SHARD_BYTES))
    for start in range(0, SHARD_BYTES, len(state)):
        shard[start : start + len(state)] = state[: SHARD_BYTES - start]
    crcs = _copy.checksums(shard[: SHARD_BYTES - SHARD_BYTES % CHUNK_BYTES], CHUNK_BYTES)
    source = Source("write the shard", shard, memoryview(crcs), CHUNK_BYTES)

    title = f"390 MB over {'HTTPS' if tls else 'HTTP'}, in seconds"
    print(f"\n{title:<50}{'wall':>8}{'CPU':>8}")
    with tempfile.TemporaryDirectory() as folder, Minio(folder, tls=tls) as minio:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(minio.environment(), AWS_CONFIG_FILE=os.devnull)
        ours, theirs = race_transfers(minio, fd, source)
    left, slowdown = race_compression(source)

    print()
    for name, value, most in [
        ("upload wall time over boto3's", ours.wall_seconds / theirs.wall_seconds, 1.1),
        ("upload CPU time over boto3's", ours.cpu_seconds / theirs.cpu_seconds, 0.5),
        ("share left after compression", left, 0.83),
        ("compression time over zstd level 1's", slowdown, 1.0),
    ]:
        print(f"{'met' if value <= most else 'MISSED':<8}{name}: {value:.3f} (at most {most})")


if __name__ == "__main__":
    main()
