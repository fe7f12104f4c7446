"""bench/gpu.sh on CPUs, so that scarce GPU time meets only faults of the GPU's own."""

import os
import subprocess
import sys

import pytest

from bench.gpu import FRAMEWORKS, parts
from tests.support import REPO

# On CPUs each of these only repeats another part, with other numbers. The drills on the pipelined
# trainer are also in test_in_place.py.
REPEATS = {"drills-pp", "checkpoint-6gb", "llama-eager"}


def gpu_sh(*arguments, **env):
    command = [REPO / "bench" / "gpu.sh", "--rehearse", *arguments]
    return subprocess.run(command, env=os.environ | {"PYTHON": sys.executable, **env}).returncode


@pytest.mark.timeout(2400)
def test_every_part_passes(tmp_path):
    names = [name for name in parts(rehearse=True) if name not in {*FRAMEWORKS, *REPEATS}]
    status = gpu_sh(*names, "--out", tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert status == 0, report
    assert report.startswith("# Rehearsal on CPUs") and report.count("| passed") == 10
    assert report.count("ok     both end as") == 4


def test_it_goes_on_after_a_part_fails(tmp_path):
    status = gpu_sh("tests", "build", "--out", tmp_path, PYTEST_ADDOPTS="--no-such-option")
    report = (tmp_path / "report.md").read_text()
    assert status == 1 and "| tests | FAILED" in report and "| build | passed" in report
    assert "--no-such-option" in report
