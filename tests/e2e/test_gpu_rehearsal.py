"""bench/gpu.sh on CPUs, so that scarce GPU time meets only faults of the GPU's own."""

import os
import subprocess
import sys

import pytest

from tests.support import REPO


def gpu_sh(*arguments, **env):
    command = [REPO / "bench" / "gpu.sh", "--rehearse", *arguments]
    return subprocess.run(command, env=os.environ | {"PYTHON": sys.executable, **env}).returncode


@pytest.mark.timeout(2400)
def test_every_part_passes(tmp_path):
    status = gpu_sh("--out", tmp_path)
    report = (tmp_path / "report.md").read_text()
    assert status == 0, report
    assert report.startswith("# Rehearsal on CPUs") and report.count("| passed") == 13
    assert report.count("ok     both end as") == 5


def test_it_goes_on_after_a_part_fails(tmp_path):
    status = gpu_sh("tests", "build", "--out", tmp_path, PYTEST_ADDOPTS="--no-such-option")
    report = (tmp_path / "report.md").read_text()
    assert status == 1 and "| tests | FAILED" in report and "| build | passed" in report
    assert "--no-such-option" in report
