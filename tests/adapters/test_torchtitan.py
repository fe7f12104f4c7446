"""torchtitan with slurmft's checkpoint manager ends as with its own, whichever steps are broken."""

import dataclasses
import importlib.util
import math
import runpy
import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from slurmft.adapters import support
from slurmft.errors import InputError
from tests.adapters import trainings
from tests.adapters.conftest import Killed
from tests.support import REPO, require


@pytest.fixture
def script(monkeypatch):
    require(importlib.util.find_spec("torchtitan"), "torchtitan: see .ci/run")
    monkeypatch.syspath_prepend(REPO / "examples")
    monkeypatch.setenv("LOCAL_RANK", "0")
    import titan_llama
    import torchtitan.trainer
    from torchtitan.components import checkpointer

    monkeypatch.setattr(torchtitan.trainer, "time", Namespace(**vars(time) | {"sleep": id}))

    def run(folder, manager=titan_llama.CheckpointManager, poisoned=0, steps=5, **schedule):
        config = titan_llama.configure(Namespace(out=str(folder), text=Path(__file__), steps=steps))
        config.lr_scheduler = dataclasses.replace(config.lr_scheduler, **schedule)
        del config.model_spec.model.layers[1:]
        config.training.global_batch_size, config.validator.freq = 4, 2
        config.debug.deterministic = False
        config.checkpoint = manager.Config(enable=True, interval=2, keep_latest_k=0)
        trainer, lines = config.build(), folder / "lines"
        (model,) = trainer.model_parts

        def log(metrics, step):
            with lines.open("a") as file:
                print(step, [v for name, v in metrics.items() if "avg_loss" in name], file=file)

        trainer.metrics_processor.logger.log = log
        model.norm.register_forward_hook(
            lambda _, __, output: output * (math.nan if trainer.step == poisoned else 1)
        )
        trainer.train()
        trainer.close()
        return {
            "weights": trainings.digest(weight.full_tensor() for weight in model.parameters()),
            "counters": (trainer.state_dict(), trainer.lr_schedulers.state_dict()),
            "lines": lines.read_text().splitlines(),
            "checkpoints": sorted(path.name for path in (folder / "checkpoint").iterdir()),
        }

    run.stock = checkpointer.CheckpointManager
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield run
    dist.destroy_process_group()
    torch.use_deterministic_algorithms(False)


def test_a_kill_in_every_step_changes_nothing(lives, script):
    expected = script(lives.stock, script.stock)
    lives.dies_after = 1
    assert lives.run(script) == expected
    assert lives.starts == list(range(5)) and lives.sections == {"validation", "saving"}
    assert lives.reports[2].keys() == {"loss", "grad_norm", "tokens", "flops", "data_wait_ms"}
    assert lives.reports[2]["tokens"] == 4 * 32


def test_a_nan_ends_its_step_and_its_batches_can_be_skipped(lives, script):
    lives.dies_after = 1  # Here the Worker would raise the alarm.
    lives.begin_process()
    with pytest.raises(Killed):
        script(lives.folder, poisoned=2)
    assert math.isnan(lives.reports[2]["loss"]) and "saving" not in lives.sections
    lives.dies_after, lives.skips, lives.returns = None, (1,), {4: 2}
    found = lives.run(script)
    assert found["counters"][0]["step"] == 5 and not lives.returns
    plain = script(lives.stock, script.stock)
    assert found["lines"][0] == plain["lines"][0] and found["lines"][2] != plain["lines"][2]


def test_more_steps_do_not_lift_the_learning_rate_unless_a_schedule_is_named(lives, script):
    decaying = partial(script, warmup_steps=0, decay_ratio=None)
    lives.run(partial(decaying, steps=2))
    with pytest.raises(InputError, match=r"lift the learning rate .* lr_scheduler\.total_steps"):
        lives.run(partial(decaying, steps=3))
    assert lives.run(partial(decaying, steps=3, total_steps=3))["counters"][0]["step"] == 3


def test_another_version_is_refused_before_any_of_it_is_imported(monkeypatch):
    monkeypatch.setattr(support.metadata, "version", lambda _: "0.4.0")
    monkeypatch.setitem(sys.modules, "torchtitan.components", None)
    support.check_version.cache_clear()
    with pytest.raises(InputError, match=r"not know torchtitan 0\.4\.0"):
        runpy.run_path(str(REPO / "slurmft" / "adapters" / "torchtitan.py"))
