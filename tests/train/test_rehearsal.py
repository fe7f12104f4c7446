import os
import subprocess
import sys

import pytest

# The parent takes a step cold in one child, rehearses, and takes the same step in another.
PROGRAM = """
import os, torch
from slurmft.config import Config
from slurmft.train import loop
from slurmft.train.rehearsal import rehearse
from slurmft.worker.import_effects import unforkable_state

config = Config.load("demo", "train.compile=true", "parallel.pp=1", "parallel.dp=1")

def step(stance):
    if os.fork() == 0:
        mesh = loop.connect(config)
        model, stages = loop.build(config, mesh)
        loop.allocate(model, mesh.device)
        loop.initialize(model, 0, 0.02, False)
        batch = loop.batch_at(loop.Loader(config, mesh), 0)
        with torch.compiler.set_stance(stance):
            loss = loop.Passes(config, mesh, stages).train(batch)
        sums = [p.grad.to_local().double().sum().item() for p in model.parameters()]
        print(loss.item(), sums, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0

step("default")
before = unforkable_state()
rehearse(config)
assert unforkable_state() == before
step("default" if torch.version.cuda else "fail_on_recompile")  # A CUDA build only imports.
"""


@pytest.mark.slow
def test_a_fork_after_the_rehearsal_compiles_nothing_and_computes_the_same():
    env = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo"}
    cold, warm = subprocess.check_output([sys.executable, "-c", PROGRAM], env=env).splitlines()
    assert cold == warm
