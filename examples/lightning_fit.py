"""Lightning's Trainer, with accumulation, dropout and validation, protected by one line."""

import os

import common
import lightning
import torch
from torch.utils.data import DataLoader

import slurmft


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = common.Model()

    def training_step(self, batch):
        loss = self.model(batch["input_ids"])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", self.model(batch["input_ids"]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--out", default="runs/lightning-output", help="for Lightning's own files")
    args = parser.parse_args()
    common.join()

    lightning.seed_everything(0)
    data = [{"input_ids": row} for row in common.samples(args.text)]
    per_host = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        default_root_dir=args.out,
        strategy="ddp",
        devices=per_host,
        num_nodes=int(os.environ.get("WORLD_SIZE", 1)) // per_host,
        max_steps=args.steps,
        accumulate_grad_batches=2,
        enable_progress_bar=False,
    )

    slurmft.protect(trainer)
    trainer.fit(model := Model(), DataLoader(data[16:], 8, shuffle=True), DataLoader(data[:16], 8))
    common.finish(model)


if __name__ == "__main__":
    main()
