"""Time per byte with a shard ten times the size: 3.9 GB, which needs 16 GB of memory.

docs/benchmarks.md gives the method.
"""

import mmap
import os
import shutil
import statistics
from functools import partial
from pathlib import Path

from common import (
    at_most,
    interleave,
    make_parser,
    make_tensors,
    print_table,
    time_ms,
    workspace,
)

from slurmft import Checkpointer

FACTOR = 10
COLUMNS = ["blocking stall", "until durable", "restore"]
PIECE_BYTES = 32 << 20


def bare_write_ms_per_gigabyte(megabytes: int, rounds: int, folder: Path) -> float:
    """The disk's own rate: as many direct writes as the saves, with none of slurmft's code."""
    piece = mmap.mmap(-1, PIECE_BYTES)
    piece.write(os.urandom(PIECE_BYTES))
    count = -(-megabytes * 10**6 // PIECE_BYTES)

    def write(path: Path) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT), "wb", 0) as file:
            for _ in range(count):
                file.write(piece)
            os.fsync(file.fileno())

    folder.mkdir()
    took = [time_ms(partial(write, folder / str(number))) for number in range(rounds + 2)]
    shutil.rmtree(folder)
    return 1e9 * statistics.median(took[2:]) / (count * PIECE_BYTES)


def ms_per_gigabyte(megabytes: int, rounds: int, folder: Path) -> list[float]:
    state = make_tensors(megabytes)
    steps = iter(range(1, rounds + 3))
    with Checkpointer(str(folder), state) as checkpointer:

        def save() -> list[float]:
            os.sync()
            stall = time_ms(lambda: checkpointer.save(next(steps)))
            return [stall, stall + time_ms(checkpointer.wait)]

        save(), save()  # Until every slot that it will use is warm.
        (saving,) = interleave({"save": save}, rounds).values()

    def restore() -> list[float]:
        with Checkpointer(str(folder), state) as checkpointer:
            return [time_ms(checkpointer.restore)]

    restore()  # Into the page cache: the disk's own rate is in the save.
    (restoring,) = interleave({"restore": restore}, rounds).values()
    shutil.rmtree(folder)
    bare = bare_write_ms_per_gigabyte(megabytes, rounds, folder)
    return [*(1e3 * took / megabytes for took in saving + restoring), bare]


def main() -> None:
    options = make_parser(__doc__, rounds=3).parse_args()
    with workspace(options) as folder:
        rows = {
            f"{megabytes:,} MB": ms_per_gigabyte(megabytes, options.rounds, folder / "checkpoints")
            for megabytes in (options.megabytes, FACTOR * options.megabytes)
        }
    print_table("In ms per GB", [*COLUMNS, "bare write"], rows)
    for column, small, large in zip(COLUMNS, *rows.values(), strict=False):
        at_most(f"{column} per byte, large over small", large / small, 1.3)
    small, large = (row[-1] for row in rows.values())
    print(f"The disk's own time per byte, large over small: {large / small:.2f}")


if __name__ == "__main__":
    main()
