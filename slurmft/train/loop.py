"""The training loop. It meets fault tolerance only through `Worker`, as a user's script does."""

import gc
import time

import torch
import torch.distributed as dist

from slurmft import Config, Worker, in_place
from slurmft.torch_private import compiler, optional, required
from slurmft.train import layout
from slurmft.train.batches import batch_at, open_loader
from slurmft.train.flops import peak_flops, step_flops
from slurmft.train.mesh import Mesh, connect
from slurmft.train.model import Llama, Stage
from slurmft.train.optimizer import ShardedAdamW, learning_rate
from slurmft.train.parallelize import allocate, build
from slurmft.train.passes import Passes
from slurmft.train.pretrained import load_pretrained
from slurmft.train.seeding import initialize, seed_dropout
from slurmft.train.tying import sum_tied_gradients

optional.preload()  # A zygote imports this module, and so pays for it once.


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
    train, seed, tied = config.train, config.run.seed, config.model.tie_embeddings
    mesh = connect(config)
    samples = open_loader(config, mesh, "train")
    held_out = open_loader(config, mesh, "validation") if train.validate_every_steps else None
    if not kept:
        kept.append(_build(config, mesh))
    model, stages, optimizer = kept[0]
    passes = Passes(config, mesh, stages)
    work = _work(config, mesh)

    with Worker({"model": model, "optimizer": optimizer}, lazy=config.checkpoint.lazy) as worker:
        if _is_pretrained(config) and worker.step == 0:  # there was nothing to resume from
            load_pretrained(model, config)
        for step in worker.steps(train.steps):
            seed_dropout(seed, step, mesh.device)
            asked_at = time.perf_counter()
            batch = worker.fetch(lambda index: batch_at(samples, index))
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
                batches = (batch_at(held_out, index) for index in range(train.validation_batches))
                with worker.section("validation"):
                    share = torch.stack([passes.evaluate(each) for each in batches]).mean()
                    worker.report(validation_loss=mesh.sum(share).float())
            gc.collect(1 if step % 100 else 2)
    dist.destroy_process_group()


def _work(config: Config, mesh: Mesh) -> dict[str, float]:
    """Each step's tokens and FLOPs, and the chips' peak FLOP/s, for the throughput figures."""
    work = {"tokens": config.train.global_batch * config.data.seq_len, "flops": step_flops(config)}
    chip = torch.cuda.get_device_name(mesh.device) if mesh.device.type == "cuda" else ""
    if peak := peak_flops(chip, config.train.dtype):
        work["peak_flops"] = peak * config.parallel.world_size
    return work
