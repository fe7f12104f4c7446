"""Accelerate's prepared objects go in a Worker's state as they are."""

import common
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import slurmft

ACCUMULATION = 2


def main():
    args = common.parser(__doc__).parse_args()
    on_gpu = common.join().type == "cuda"
    accelerator = Accelerator(
        cpu=not on_gpu,
        mixed_precision="fp16" if on_gpu else "no",
        gradient_accumulation_steps=ACCUMULATION,
    )

    torch.manual_seed(0)
    model = common.Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader = DataLoader(common.samples(args.text), batch_size=8, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    batches = slurmft.Batches(loader)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "batches": batches}
    with slurmft.Worker(state) as worker:
        # Here a step is one batch, and snapshots wait for the next update.
        for _ in worker.steps(args.steps):
            tokens = batches.at(worker.batch_index)
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(tokens))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            worker.report(loss=loss)
    common.finish(model)


if __name__ == "__main__":
    main()
