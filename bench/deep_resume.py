"""How long a resume takes deep in a very long epoch, its peak memory, and the cost of each batch.

Each figure comes from a new process. The default size needs 6 GB of memory.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from common import positive
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

import slurmft

BATCH = 4096
DEPTHS = (0.01, 0.5, 0.99)
SAMPLERS = {
    "SequentialSampler": SequentialSampler,
    "RandomSampler": RandomSampler,
    "DistributedSampler, 1 of 8": lambda data: DistributedSampler(data, 8, 0),
}


class Numbers:
    """Reading is all but free, so that the times are those of finding the place."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitems__(self, indices):
        return [indices[0], indices[-1]]


def make_loader(sampler, size):
    torch.manual_seed(0)
    return DataLoader(data := Numbers(size), BATCH, sampler=SAMPLERS[sampler](data))


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def begin_plainly(sampler, size):
    loader, began_at = make_loader(sampler, size), time.perf_counter()
    next(iter(loader))
    return time.perf_counter() - began_at, peak_megabytes()


def save_on_the_way(sampler, size, folder):
    """Returns the batch that follows each save."""
    batches, following = slurmft.Batches(loader := make_loader(sampler, size)), {}
    with slurmft.Checkpointer(folder, {"batches": batches}) as checkpointer:
        for step in sorted({2 * max(1, int(depth * len(loader) / 2)) for depth in DEPTHS}):
            batches.at(step - 1)
            checkpointer.save(step).wait()
            following[step] = batches.at(step).tolist()
    return following


def resume(sampler, size, folder, step):
    batches = slurmft.Batches(make_loader(sampler, size))
    with slurmft.Checkpointer(folder, {"batches": batches}) as checkpointer:
        began_at = time.perf_counter()
        batch = batches.at(checkpointer.restore(step)).tolist()
        return time.perf_counter() - began_at, peak_megabytes(), batch


def added_microseconds():
    """What `Batches` adds to each batch of 8 x 4096 tokens, the fingerprint included."""
    tokens = torch.utils.data.TensorDataset(torch.randint(1 << 15, (4096, 4096)))
    plain, batches = iter(DataLoader(tokens, 8, True)), slurmft.Batches(DataLoader(tokens, 8, True))
    added = []
    for index in range(500):
        first = time.perf_counter()
        next(plain)
        second = time.perf_counter()
        batches.at(index)
        added.append(time.perf_counter() - 2 * second + first)
    return statistics.median(added) * 1e6


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=positive, default=100_000_000)
    parser.add_argument("--sampler", choices=SAMPLERS, action="append")
    options = parser.parse_args()
    torch.set_num_threads(1)
    size = options.samples
    for sampler in options.sampler or SAMPLERS:
        seconds, plain_megabytes = apart(begin_plainly, sampler, size)
        print(f"{sampler}\n  plain first batch: {seconds:.1f} s, {plain_megabytes:.0f} MB")
        met = True
        with tempfile.TemporaryDirectory(prefix="slurmft-bench-") as folder:
            for step, expected in apart(save_on_the_way, sampler, size, folder).items():
                seconds, megabytes, batch = apart(resume, sampler, size, folder, step)
                print(f"  resume at batch {step}: {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
                met &= batch == expected and seconds < 60 and megabytes < plain_megabytes + 100
        print(f"  exact, within a minute, in the plain loop's memory: {'met' if met else 'MISSED'}")
    print(f"added to each batch: {apart(added_microseconds):.0f} microseconds")


if __name__ == "__main__":
    main()
