"""Trainers on two ranks lose workers and hosts, and end as the stock script does under torchrun."""

import json
import subprocess
import sys

import pytest

from tests.support import REPO

SMALL = REPO / "examples" / "small.toml"
HF, LIGHTNING = "tests.adapters.hf_training", "tests.adapters.lightning_training"
# An epoch has four steps. Rank 0 writes the logs, so only its own death comes at a known line.
FAULTS = {"kill-host:rank=0,step=5": "host_lost", "kill-worker:rank=0,step=8": "worker_exit"}


@pytest.fixture(autouse=True)
def on_cpus(monkeypatch):
    monkeypatch.chdir(REPO)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def results(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("result-*.json"))]


def torchrun(module, folder, *arguments):
    options = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    launcher = ("-m", "torch.distributed.run", *options.split(), "--local-addr=127.0.0.1")
    command = [sys.executable, *launcher, "-m", module, folder, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return results(folder)


@pytest.mark.parametrize(
    "module, arguments, keys",
    [(HF, ["full"], []), (HF, ["lora"], ["run.attach=true"]), (LIGHTNING, [], ["run.attach=true"])],
    ids=["Trainer", "SFTTrainer with LoRA, attached", "Lightning, attached"],
)
def test_faults_change_nothing(new_run, tmp_path, module, arguments, keys):
    for name in ("stock", "broken"):
        (tmp_path / name).mkdir()
    expected = torchrun(module, tmp_path / "stock", *arguments)
    script = ["-m", module, tmp_path / "broken", *arguments, *([] if keys else ["protect"])]
    run = new_run(*keys, f"faults={json.dumps(list(FAULTS))}", script=script, preset=str(SMALL))
    status = run.start().finish().status()
    assert [incident["kind"] for incident in status["incidents"]] == list(FAULTS.values())
    assert status["incidents"][1]["resumed_step"] == 7 and not status["notes"]
    assert len(expected) == 2 and results(tmp_path / "broken") == expected
    assert [row[:2] for row in run.metrics("step", "tokens", "loss", "flops")][2:4] == [
        (3, 2 * 6 * 8),
        (4, 2 * 4 * 8),
    ]


@pytest.mark.parametrize("module, arguments", [(HF, ["full"]), (LIGHTNING, [])])
def test_a_batch_that_makes_nans_is_skipped(new_run, tmp_path, module, arguments):
    """It is the last of an epoch, after which the framework would evaluate and save."""
    keys = ("parallel.dp=1", "cluster.spares=0", "faults=nan:rank=0,step=4")
    script = ["-m", module, tmp_path, *arguments, "protect"]
    status = new_run(*keys, script=script, preset=str(SMALL)).start().finish().status()
    assert [incident["kind"] for incident in status["incidents"]] == ["nan"]
    assert status["skipped_batches"] == [[3, 1]]
    assert status["step"] == (12 if module == HF else 11)
    assert "nan" not in json.dumps(results(tmp_path)).lower()
