"""A DeepSpeed engine goes in a Worker's state as it is, with its optimizer and its scheduler."""

import os

import common
import deepspeed
import torch
from torch.utils.data import DataLoader, DistributedSampler

import slurmft

ACCUMULATION = 2


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--stage", type=int, choices=range(4), default=3, help="of ZeRO")
    args = parser.parse_args()
    device = common.join()
    os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed wants it under plain python too.
    # On CPUs, DeepSpeed would compile collectives that work only within one host.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    torch.manual_seed(0)
    model = common.Model()
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": args.stage > 0},
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1 << 16},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    data = common.samples(args.text)
    batches = slurmft.Batches(DataLoader(data, batch_size=8, sampler=DistributedSampler(data)))

    with slurmft.Worker({"engine": engine, "batches": batches}) as worker:
        for _ in worker.steps(args.steps):
            for part in range(ACCUMULATION):
                loss = engine(batches.at(worker.batch_index * ACCUMULATION + part).to(device))
                engine.backward(loss)
                engine.step()
            worker.report(loss=loss)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        whole = torch.nn.ParameterList(weight.clone() for weight in model.parameters())
    common.finish(whole)


if __name__ == "__main__":
    main()
