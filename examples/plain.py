"""An ordinary torchrun script with checkpoints of its own. It knows nothing of slurmft."""

from pathlib import Path

import common
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--loader-workers", type=int, default=1)
    parser.add_argument("--checkpoint", type=Path, default=Path("plain.pt"))
    args = parser.parse_args()
    device = common.join()

    torch.manual_seed(0)
    model = common.ddp_model(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    scaler = torch.amp.GradScaler(device.type, growth_interval=4)  # so that it overflows often
    data = common.samples(args.text)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=16, sampler=sampler, num_workers=args.loader_workers)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}

    def train_on(tokens):
        with torch.autocast(device.type, torch.float16):
            loss = model(tokens.to(device))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        return loss, norm

    step, rng = 0, torch.cuda if device.type == "cuda" else torch
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu")
        for name, part in state.items():
            part.load_state_dict(saved[name])
        rng.set_rng_state(saved["rng"])
        step = saved["step"]

    while step < args.steps:
        sampler.set_epoch(step // len(loader))
        for tokens in loader:
            loss, _ = train_on(tokens)
            step += 1
            if step == args.steps:
                break
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")
            if step % len(loader) == 0:  # it can resume only between epochs
                saved = {name: part.state_dict() for name, part in state.items()}
                partial = args.checkpoint.with_suffix(".partial")
                torch.save(saved | {"rng": rng.get_rng_state(), "step": step}, partial)
                partial.replace(args.checkpoint)
    common.finish(model)


if __name__ == "__main__":
    main()
