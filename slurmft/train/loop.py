"""The training loop. It meets fault tolerance only through `Worker`, as a user's script does."""

import gc
import time

import torch
import torch.distributed as dist
from msgspec.structs import replace

from slurmft import Config, Worker, in_place
from slurmft.config import phases
from slurmft.data.phases import Mix
from slurmft.torch_private import compiler, optional, required
from slurmft.train import layout
from slurmft.train.batches import Loader, batch_at
from slurmft.train.flops import peak_flops, step_flops
from slurmft.train.mesh import Mesh, connect
from slurmft.train.model import Llama, Stage, rotary_table
from slurmft.train.optimizer import ShardedAdamW
from slurmft.train.parallelize import allocate, build
from slurmft.train.passes import Passes
from slurmft.train.pretrained import load_pretrained
from slurmft.train.schedule import learning_rate
from slurmft.train.seeding import initialize, seed_dropout
from slurmft.train.tying import sum_tied_gradients

optional.preload()  # A zygote imports this module, and so pays for it once.

MAX_VALIDATED_SOURCES = 200  # A step may report only so many numbers.
Built = tuple[Llama, dict[int, Stage], ShardedAdamW]


def main(config: Config) -> None:
    required.check()
    layout.check(config)
    gc.disable()  # Ranks collect together, below, since one rank's pause would hold up the rest.
    _train(config, [])


def _build(config: Config, mesh: Mesh) -> Built:
    """This involves no other rank, so a survivor of a failure need not repeat it."""
    tied = config.model.tie_embeddings
    model, stages = build(config, mesh)
    allocate(model, mesh.device)
    if not _is_pretrained(config):
        initialize(model, config.run.seed, config.model.init_std, tied)
    optimizer = ShardedAdamW(model, tied)
    if config.train.compile:
        compiler.import_compiler()  # Its objects are then frozen too, and no collection walks them.
    gc.freeze()
    return model, stages, optimizer


def _is_pretrained(config: Config) -> bool:
    return bool(config.model.pretrained) and not config.checkpoint.warm_start


@in_place
def _train(config: Config, kept: list[Built]) -> None:
    seed, tied = config.run.seed, config.model.tie_embeddings
    mesh = connect(config)
    loader, periods = Loader(config, mesh), phases.periods(config)
    if not kept:
        kept.append(_build(config, mesh))
    model, stages, optimizer = kept[0]

    with Worker({"model": model, "optimizer": optimizer}, lazy=config.checkpoint.lazy) as worker:
        if _is_pretrained(config) and worker.step == 0:  # there was nothing to resume from
            load_pretrained(model, config)
        period = phases.number_at(config, worker.step + 1)
        now = _config_at(worker, periods[period].config, worker.step + 1)
        passes, work = _enter(now, mesh, stages)
        for step in worker.steps(config.train.steps):
            before = period, now.train.micro_batch
            if config.phases:
                loader.samples.place(worker.batch_index_of)
                period = phases.number_at(config, step)
                if period and step == periods[period].start_step:
                    worker.expect_shift()
            now = _config_at(worker, periods[period].config, step)
            train = now.train
            if (period, train.micro_batch) != before:
                # The section covers this whole step, which may compile and be much longer.
                with worker.section("a new phase", config.health.start_seconds):
                    passes, work = _enter(now, mesh, stages)
            seed_dropout(seed, step, mesh.device)
            asked_at = time.perf_counter()
            batch = worker.fetch(lambda index: batch_at(loader, index))
            worker.report(data_wait_ms=(time.perf_counter() - asked_at) * 1e3)
            loss_share = passes.train(batch)
            if tied:
                sum_tied_gradients(model, mesh)
            shares = torch.stack([loss_share, optimizer.squared_norm_share(mesh)])
            loss, squared_norm = mesh.sum(shares)
            grad_norm = squared_norm.sqrt().float()
            if train.clip_norm:
                optimizer.clip(grad_norm, train.clip_norm)

            lr = learning_rate(train, step)
            optimizer.configure(train, lr)
            optimizer.step()  # This is the only write to the state, which a lazy snapshot needs.
            optimizer.zero_grad()
            worker.report(loss=loss.float(), grad_norm=grad_norm, lr=lr, **work)

            if train.validate_every_steps and step % train.validate_every_steps == 0:
                for name, mix in _held_out(loader, period).items():
                    batches = (loader.read(mix, index) for index in range(train.validation_batches))
                    with worker.section("validation"):
                        share = torch.stack([passes.evaluate(each) for each in batches]).mean()
                        worker.report(**{name: mesh.sum(share).float()})
            gc.collect(1 if step % 100 else 2)
    dist.destroy_process_group()


def _config_at(worker: Worker, config: Config, step: int) -> Config:
    """The step gets its own microbatch, unless the layout has changed since and does not fit it."""
    own, micro_batch = worker.config_at(config, step), config.train.micro_batch
    if own.train.micro_batch == micro_batch or layout.fits_batch(own):
        return own
    return replace(own, train=replace(own.train, micro_batch=micro_batch))


def _enter(config: Config, mesh: Mesh, stages: dict[int, Stage]) -> tuple[Passes, dict[str, float]]:
    """Fits the stages and the pipeline to a phase's sequence length and batch."""
    if any(len(stage.rotary[0]) != config.data.seq_len for stage in stages.values()):
        rotary = rotary_table(config.model, config.data.seq_len, mesh.device)
        for stage in stages.values():
            stage.rotary = rotary
        if config.train.compile:
            torch.compiler.reset()  # torch refuses to compile a layer for more than a few shapes.
    return Passes(config, mesh, stages), _work(config, mesh)


def _held_out(loader: Loader, period: int) -> dict[str, Mix]:
    """The samples behind each validation loss, by the name of its metric."""
    whole, sources = loader.samples.validation(period)
    some = list(sources.items())[:MAX_VALIDATED_SOURCES]
    return {"validation_loss": whole} | {f"validation_loss/{name}": mix for name, mix in some}


def _work(config: Config, mesh: Mesh) -> dict[str, float]:
    """Each step's tokens and FLOPs, and the chips' peak FLOP/s, for the throughput figures."""
    work = {"tokens": config.train.global_batch * config.data.seq_len, "flops": step_flops(config)}
    chip = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else ""
    if peak := peak_flops(chip, config.train.dtype):
        work["peak_flops"] = peak * config.parallel.world_size
    return work
