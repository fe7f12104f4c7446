"""Each framework's example runs, and the extras install the versions that the adapters know.

The faults of bench/gpu.sh go through the same examples.
"""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from slurmft.adapters import support
from tests.e2e.harness import cli
from tests.support import REPO

EXAMPLES = REPO / "examples"


def python(*arguments, cwd):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "example", ["hf_trainer.py", "lightning_fit.py", "accelerate_loop.py", "deepspeed_zero.py"]
)
def test_it_trains_under_plain_python(tmp_path, example):
    assert re.search(r"^weights \w+$", python(EXAMPLES / example, "--steps=2", cwd=tmp_path), re.M)


def test_a_real_gpt_of_megatrons_goes_into_another_layout(tmp_path):
    options = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    torchrun = ("-m", "torch.distributed.run", *options.split(), "--local-addr=127.0.0.1")
    digests = []
    for layout in ("--tp=2", "--pp=2"):
        output = python(*torchrun, EXAMPLES / "megatron_layouts.py", "store", layout, cwd=tmp_path)
        digests.append(cli("ckpt", "digest", tmp_path / "store")[1].splitlines()[-1])
    assert "restored step 1, and saved step 2" in output and digests[0] == digests[1]


def test_the_extras_state_the_known_versions():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    stated = {name for extra in project["optional-dependencies"].values() for name in extra}
    assert set(map(support.requirement, support.VERSIONS.keys() - {"pytorch-lightning"})) <= stated
