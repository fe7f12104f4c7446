"""A Lightning fit with accumulation, dropout, validation, epoch metrics and checkpoints."""

import csv
import os
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

from tests.adapters import trainings


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        embedding, head = nn.Embedding(trainings.VOCABULARY, 8), nn.Linear(8, trainings.VOCABULARY)
        self.layers = nn.Sequential(embedding, nn.Dropout(0.1), nn.Linear(8, 8), nn.GELU(), head)
        self.mean = torchmetrics.MeanMetric()
        self.losses, self.events = [], []

    def forward(self, batch):
        logits = self.layers(batch["input_ids"][:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())

    def training_step(self, batch):
        loss = self(batch)
        self.mean(loss)
        self.losses.append(loss.detach())
        self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=2)
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx=max, sync_dist=True)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("held_out", self(batch) + torch.rand(()).item(), sync_dist=True, batch_size=2)

    def on_train_start(self):
        self.events.append(torch.rand(()).item())

    def on_train_epoch_start(self):
        self.layers[1].p *= 1.5
        self.events.append((self.current_epoch, self.global_step, torch.rand(()).item()))

    def on_train_epoch_end(self):
        self.events.append(sum(self.losses).item())
        self.losses.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        schedulers = torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, "max", factor=0.7, patience=0)
        return [optimizer], [
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.95), "interval": "step"},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


class ManualModel(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := super().training_step(batch))
        if batch_idx % 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


class Peeker(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_validation_end(self, trainer, module):
        if trainer.train_dataloader is not None:
            self.seen.append(next(iter(trainer.train_dataloader))["input_ids"].tolist())


def make(folder, *, count=22, stream=False, manual=False, workers=0, callbacks=(), **changes):
    """With `count` at 22 on one rank, an epoch is 11 batches: three updates of 3, and one of 2."""
    settings = {
        "max_epochs": 3,
        "accumulate_grad_batches": 1 if manual else 3,
        "gradient_clip_val": None if manual else 1.0,
        "val_check_interval": 5,
        "log_every_n_steps": 2,
        "enable_model_summary": False,
        "devices": 1,
    } | changes
    saver = ModelCheckpoint(monitor="held_out", save_top_k=2, save_last=True)
    trainer = lightning.Trainer(
        logger=CSVLogger(folder),
        callbacks=[saver, EarlyStopping("held_out", patience=99), Peeker(), *callbacks],
        **settings,
    )
    data = trainings.samples(count)
    loader = DataLoader(trainings.Stream(data), 2) if stream else DataLoader(data, 2, shuffle=True)
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    held_out = DataLoader(trainings.samples(4, 1), 2, **options)
    return trainer, (ManualModel() if manual else Model(), loader, held_out)


def outcome(trainer):
    module, saver = trainer.lightning_module, trainer.checkpoint_callback
    peeker = next(found for found in trainer.callbacks if isinstance(found, Peeker))
    trainer.strategy.barrier()
    with open(Path(trainer.log_dir, "metrics.csv")) as file:
        rows = [{name: v for name, v in row.items() if v} for row in csv.DictReader(file)]
    return {
        "weights": trainings.digest(module.parameters()),
        "moments": trainings.optimizer_state(trainer.optimizers[0]),
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "counters": trainer.fit_loop.state_dict(),
        "metrics": {name: value.item() for name, value in trainer.callback_metrics.items()},
        "best": {Path(path).name: score.item() for path, score in saver.best_k_models.items()},
        "patience": trainer.early_stopping_callback.wait_count,
        "hooks": (module.events, peeker.seen),
        "generator": trainings.digest([torch.get_rng_state()]),
        "files": trainings.files_in(trainer.logger.root_dir),
        "lines": rows,
    }


if __name__ == "__main__":
    _, folder, *options = sys.argv
    ranks = int(os.environ["WORLD_SIZE"])
    trainer, arguments = make(folder, count=22 * ranks, strategy="ddp", devices=ranks)
    if "protect" in options:
        import slurmft

        slurmft.protect(trainer)
    trainer.fit(*arguments)
    trainings.write_result(folder, outcome(trainer))
