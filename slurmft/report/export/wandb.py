"""Weights & Biases, as one run however often this one restarts.

W&B's own step may only grow, so it counts rows, and charts are drawn against `step`. Its client
sends in the background, so the saved cursor trails. After a kill some rows are logged again, under
the same numbers, and a resumed run takes no number twice.
"""

import math
import os
import secrets
import time

import msgspec

from slurmft.history.journal import read_record
from slurmft.report.export import state
from slurmft.report.export.tail import Cursor, batches
from slurmft.report.export.watch import Watch

os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read as it is imported
import wandb

TRAIL_SECONDS = 300.0
FINISH_SECONDS = 4.0


class Saved(state.State):
    run_id: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    cursor: Cursor = Cursor()


def serve(watch: Watch) -> None:
    saved_file = state.path(watch.run, "wandb")
    saved = state.load(saved_file, Saved)
    state.save(saved_file, saved)
    try:
        run = wandb.init(
            project=watch.config.export.wandb_project,
            id=saved.run_id,
            name=os.environ.get("WANDB_NAME") or watch.run.path.name,
            resume="allow",
            dir=state.directory(watch.run),
            config=_hyperparameters(watch),
            settings=wandb.Settings(
                silent=True,
                console="off",
                finish_timeout=FINISH_SECONDS,
                finish_timeout_raises=True,
                # These would describe this process and its host, which do no training.
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )
        run.define_metric("*", step_metric="step")
        cursor, trailing, trailing_since = saved.cursor, saved.cursor, -math.inf
        for batch in batches(watch, cursor, FINISH_SECONDS):
            for row in batch.rows:
                values = {**row.scalars, "step": row.step, "_timestamp": row.time}
                run.log(values, step=row.number, commit=True)
            cursor = batch.cursor
            if time.monotonic() - trailing_since > TRAIL_SECONDS:
                state.save(saved_file, Saved(run_id=saved.run_id, cursor=trailing))
                trailing, trailing_since = cursor, time.monotonic()
        run.finish(exit_code=int(read_record(watch.run).state == "failed"))
        if not watch.is_replaced():
            state.save(saved_file, Saved(run_id=saved.run_id, cursor=cursor))
    finally:
        # Without this, the next attempt would talk to a service that may have died.
        wandb.teardown()


def _hyperparameters(watch: Watch) -> dict[str, object]:
    """Returns the parts of the config to share, which leave out commands and Slurm options."""
    sections = ("parallel",) if watch.run.launch().script else ("parallel", "model", "train")
    return {name: msgspec.to_builtins(getattr(watch.config, name)) for name in sections}
