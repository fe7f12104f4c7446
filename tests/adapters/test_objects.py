"""Accelerate's objects and a DeepSpeed engine resume exactly from any step, as they are."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import slurmft
from slurmft.errors import InputError
from slurmft.worker.guards import nans
from tests.adapters import trainings

STEPS = 5


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, inputs):
        self.mean.lerp_(inputs.detach().mean(0).to(self.mean), 0.5)
        return inputs - self.mean.to(inputs)


def small_model():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(4, 8), Centres(), nn.Dropout(0.1), nn.Linear(8, 4))
    layers[0].bias.requires_grad_(False)
    return layers


def broken_at_every_step(folder, build, step):
    """Returns the last objects, which were built and restored anew for each step."""
    for done in range(STEPS):
        state = build()
        with slurmft.Checkpointer(str(folder), state) as checkpointer:
            assert (checkpointer.restore() or 0) == done
            step(state, done)
            checkpointer.save(done + 1)
    return state


def unbroken(build, step):
    state = build()
    for done in range(STEPS):
        step(state, done)
    return state


def test_accelerates_optimizer_brings_its_scaler_and_takes_a_lower_rate(tmp_path):
    from accelerate import Accelerator

    def build():
        accelerator, model = Accelerator(cpu=True), small_model()
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(torch.rand(12, 4), 4, shuffle=True)
        *prepared, loader = accelerator.prepare(model, optimizer, scheduler, loader)
        state = dict(zip(("model", "optimizer", "scheduler"), prepared, strict=True))
        return state | {"batches": slurmft.Batches(loader)}

    def step(state, done):
        optimizer, loss = state["optimizer"], state["model"](state["batches"].at(done)).square()
        optimizer.scaler.scale(loss.mean() * (torch.inf if done == 2 else 1)).backward()
        optimizer.step()
        state["scheduler"].step()
        optimizer.zero_grad()

    def outcome(state):
        weights, scaler = state["model"].state_dict().values(), state["optimizer"].scaler
        return trainings.digest(weights), scaler.state_dict(), state["scheduler"].get_last_lr()

    state = broken_at_every_step(tmp_path, build, step)
    assert outcome(state) == outcome(unbroken(build, step))
    assert "the loss" not in nans.suspects(state, {"loss": torch.inf})

    before = trainings.digest(state["model"].parameters())
    undo = nans.lower_rates(state, 0.0)
    step(state, STEPS)
    undo()
    assert trainings.digest(state["model"].parameters()) == before


@pytest.fixture
def new_engine(monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    import deepspeed

    monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def make(stage, **more):
        model = small_model()
        config = {
            "train_micro_batch_size_per_gpu": 4,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 1.0,
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
            "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
            "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}},
        }
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return deepspeed.initialize(model=model, model_parameters=trained, config=config | more)[0]

    yield make
    deepspeed.comm.comm.cdb = None
    deepspeed.utils.groups._WORLD_GROUP = None
    dist.destroy_process_group()


def engine_step(state, done, batches=2):
    engine = state["engine"]
    for _ in range(batches):
        inputs = torch.rand(4, 4).to(next(engine.parameters()).dtype)
        engine.backward(engine(inputs).float().square().mean())
        engine.step()


def engine_outcome(state):
    engine = state["engine"]
    weights = [
        getattr(w, "ds_tensor", w) for w in engine.module.state_dict(keep_vars=True).values()
    ]
    base = getattr(engine.optimizer, "optimizer", engine.optimizer)
    moments = [moment for held in base.state.values() for _, moment in sorted(held.items())]
    counters = engine.global_steps, engine.global_samples, engine.micro_steps, engine.get_lr()
    return trainings.digest(weights), trainings.digest(moments), counters


BF16 = {"bf16": {"enabled": True}}


@pytest.mark.parametrize(
    "stage, more",
    [
        (0, {}),
        (1, BF16),
        (1, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
        (2, {}),
        (3, BF16),
    ],
)
def test_a_deepspeed_engine(tmp_path, new_engine, stage, more):
    def build():
        return {"engine": new_engine(stage, **more)}

    state = broken_at_every_step(tmp_path, build, engine_step)
    expected = engine_outcome(unbroken(build, engine_step))
    assert engine_outcome(state) == expected
    with slurmft.Checkpointer(str(tmp_path), state) as checkpointer:  # back, in the same engine
        engine_step(state, checkpointer.restore(STEPS - 1))
    assert engine_outcome(state) == expected


def test_an_engine_is_saved_whole_and_only_between_updates(tmp_path, new_engine):
    engine = new_engine(2)
    engine_step({"engine": engine}, 0, batches=1)
    for state, words in (
        ({"engine": engine}, "train on 2 batches in each step"),
        ({"model": engine.module, "optimizer": engine.optimizer}, "only the DeepSpeed engine"),
    ):
        with pytest.raises(InputError, match=words), slurmft.Checkpointer(tmp_path, state) as saver:
            saver.save(1)


def test_an_engine_that_the_first_version_stored_restores(tmp_path, new_engine):
    store = shutil.copytree(Path(__file__).with_name("deepspeed-v1"), tmp_path / "store")
    state = {"engine": new_engine(2)}
    with slurmft.Checkpointer(store, state) as checkpointer:
        assert checkpointer.restore() == 2
    *digests, counters = engine_outcome(state)
    assert digests == ["0580fd8342470063", "57bb8b148230665d"] and counters[:3] == (2, 16, 4)
