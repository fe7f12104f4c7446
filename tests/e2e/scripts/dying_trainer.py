"""The built-in trainer. In generation N, rank R meets the Nth "PHASE:R[:hang|:host]".

It dies, hangs or loses its host in that phase of its third step, or of the recovery before them.
"""

import os
import signal
import sys
import threading

import torch

from slurmft.train import loop, model, passes

IN_A_RECOVERY = ("connecting", "building", "restoring")
begun = {}  # steps, by generation


def reach(phase):
    generation = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    begun[generation] = begun.get(generation, 0) + (phase == "reading")
    fault = "".join(sys.argv[1 + generation : 2 + generation]).split(":")
    is_due = phase in IN_A_RECOVERY or begun[generation] == 3
    if fault[:2] == [phase, os.environ["RANK"]] and is_due:
        if "hang" in fault:
            threading.Event().wait()
        if "host" in fault:
            os.kill(int(os.environ["SLURMFT_AGENT_PID"]), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)


def before(owner, name, phase):
    original = getattr(owner, name)

    def call(*args, **kwargs):
        reach(phase)
        return original(*args, **kwargs)

    setattr(owner, name, call)


before(loop, "connect", "connecting")
before(loop, "Passes", "building")
before(loop.Worker, "__enter__", "restoring")
before(loop, "seed_dropout", "reading")
before(model.Stage, "forward", "forward")
before(torch.autograd, "backward", "backward")
before(loop.ShardedAdamW, "squared_norm_share", "reducing")
before(loop.ShardedAdamW, "zero_grad", "updating")
before(passes.Passes, "evaluate", "validation")
loop.main(loop.Config.load(os.environ["SLURMFT_CONFIG"]))
