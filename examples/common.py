"""What the examples share: a tiny byte-level model and its text. None of it uses slurmft."""

import argparse
import hashlib
import os
import textwrap
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--text", type=Path, default=Path(textwrap.__file__), help="to train on")
    return parser


def join():
    """Joins the job, or is a job of one under plain python. Returns this rank's device."""
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)  # so that two runs end with the same weights
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def samples(path, length=32):
    """A file's bytes, as a tensor with a sample in each row."""
    data = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8)
    return data.unfold(0, length, length).long()


class Model(nn.Module):
    """Predicts each byte from the one before it."""

    def __init__(self, width=32):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(256, width),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(width, 256),
        )

    def forward(self, tokens):
        logits = self.layers(tokens[:, :-1])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def ddp_model(device):
    return nn.parallel.DistributedDataParallel(Model().to(device))


def finish(model):
    """Prints a hash of the weights, by which two runs can be compared, and leaves the job."""
    digest = hashlib.sha256()
    for weight in model.parameters():
        whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
        digest.update(whole.detach().float().cpu().numpy().tobytes())
    if dist.get_rank() == 0:
        print("weights", digest.hexdigest()[:16])
    dist.destroy_process_group()
