"""The built-in trainer. In generation N, rank R dies in its third step at the Nth "PHASE:R"."""

import os
import signal
import sys

import torch

from slurmft.train import loop, model

begun = {}  # steps, by generation


def reach(phase):
    generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    begun[generation] = begun.get(generation, 0) + (phase == "reading")
    fault = sys.argv[1 + generation : 2 + generation]
    if fault == [f"{phase}:{os.environ['RANK']}"] and begun[generation] == 3:
        os.kill(os.getpid(), signal.SIGKILL)


def before(owner, name, phase):
    original = getattr(owner, name)

    def call(*args, **kwargs):
        reach(phase)
        return original(*args, **kwargs)

    setattr(owner, name, call)


before(loop, "seed_dropout", "reading")
before(model.Stage, "forward", "forward")
before(torch.autograd, "backward", "backward")
before(loop.ShardedAdamW, "squared_norm_share", "reducing")
before(loop.ShardedAdamW, "zero_grad", "updating")
before(loop.Passes, "evaluate", "validation")
loop.main(loop.Config.load(os.environ["SLURMFT_CONFIG"]))
