"""One rank of stall.py's deep model: what a save after every step takes from the training thread.

`slurmft run` starts it, with the path of the file that is to get its figures.
"""

import contextlib
import gc
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import savers
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import slurmft

LAYERS, WIDTH, WARM_UPS, STEPS_IN_TURN = 32, 64, 3, 10
Rows = list[list[float]]
PEERS = {
    "DCP tuned, thread": partial(savers.TunedDcp, process=False, lazy=False),
    "torch-checkpointing": savers.TorchCheckpointing,
}


def clocks(function: Callable[[], object]) -> torch.Tensor:
    """The wall time and this thread's CPU time, in ms."""
    wall, cpu = time.perf_counter(), time.thread_time()
    function()
    took = [time.perf_counter() - wall, time.thread_time() - cpu]
    return 1e3 * torch.tensor(took, dtype=torch.float64)


class Training:
    """Owns a deep and narrow FSDP2 model, on which any cost for each tensor shows."""

    def __init__(self) -> None:
        layer = partial(torch.nn.TransformerEncoderLayer, WIDTH, 4, 4 * WIDTH, 0, batch_first=True)
        self.model = torch.nn.Sequential(*(layer() for _ in range(LAYERS)))
        for module in (*self.model, self.model):
            fully_shard(module)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.batch = torch.rand(2, 32, WIDTH)

    def passes(self) -> None:
        self.loss = self.model(self.batch).square().mean()
        self.loss.backward()

    def update(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state_dict(self) -> dict:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def cost(
        self,
        rounds: int,
        before: Callable[[], object],
        fence: Callable[[], object],
        after: Callable[[], object],
        settle: Callable[[], object] = lambda: None,
    ) -> Rows:
        """Between steps (wall, CPU), the fence, the update with its hooks, the step, all of it."""
        rows = []
        for _ in range(WARM_UPS + rounds):
            between, step, fenced = clocks(before), clocks(self.passes), clocks(fence)
            settle()
            step += (update := clocks(self.update))
            between += clocks(after)
            walls = (fenced, update, step, between + fenced + step)
            rows.append([*between.tolist(), *(took[0].item() for took in walls)])
        return rows[WARM_UPS:]

    def alone(self, rounds: int) -> Rows:
        return self.cost(rounds, lambda: None, lambda: None, lambda: None)

    def with_worker(self, rounds: int) -> Rows:
        state = {"model": self.model, "optimizer": self.optimizer}
        with slurmft.Worker(state, lazy=True) as worker:

            def before() -> None:
                worker.begin_step()
                worker.fetch(lambda _: self.batch)

            def after() -> None:
                worker.report(loss=self.loss)
                worker.end_step()

            return self.cost(rounds, before, worker._session._snapshotter.fence, after)

    def with_peer(self, rounds: int, saver: savers.Saver) -> Rows:
        """A peer cannot write as fast as steps come, and its wait for the disk is not counted."""

        def save() -> None:
            saver.state = self.state_dict()
            saver.save()

        def settle() -> None:
            saver.wait()
            saver.discard()

        with contextlib.closing(saver):
            figures = self.cost(rounds, lambda: None, saver.fence, save, settle)
            saver.wait()
        return figures


def main() -> None:
    result, rounds = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    with savers.process_group():
        training = Training()
        training.passes(), training.update()
        gc.freeze()
        rows = {
            name: training.with_peer(rounds, make({}, result.with_name(str(number))))
            for number, (name, make) in enumerate(PEERS.items())
        }
        for _ in range(rounds):  # They take turns, since the machine's speed drifts.
            rows.setdefault("no Worker", []).extend(training.alone(STEPS_IN_TURN))
            rows.setdefault("slurmft Worker, lazy", []).extend(training.with_worker(STEPS_IN_TURN))
    medians = {n: list(map(statistics.median, zip(*own, strict=True))) for n, own in rows.items()}
    result.write_text(json.dumps(medians))


if __name__ == "__main__":
    main()
