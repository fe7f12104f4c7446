"""train.device=auto is settled once for a run, and local hosts share out the machine's GPUs."""

import shutil
from types import SimpleNamespace

import pytest

from slurmft import Config
from slurmft.agent.environment import _share_of_gpus
from slurmft.config.render import to_toml
from slurmft.errors import InputError
from slurmft.launcher.device import settle_device
from slurmft.worker import preflight
from tests.support import REPO


def job(gpus, restarts=0):
    return SimpleNamespace(
        has_gpus=gpus, restarts=restarts, at_start={"TresPerJob": "gres/gpu:8" if gpus else ""}
    )


def config(path, device="auto"):
    return Config.load("demo", f"run.dir={path}", f"train.device={device}")


def trained_on(device, tmp_path):
    path = shutil.copytree(REPO / "tests" / "e2e" / "run-v1", tmp_path / "run")
    (path / "config.toml").write_text(to_toml(config(path, device)))
    return config(path)


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setattr("slurmft.agent.probes.gpus.visible", list)


def test_a_new_run_takes_the_gpus_of_its_job_though_this_host_shows_none(tmp_path):
    new = config(tmp_path / "run")
    assert settle_device(new, job(gpus=True)).train.device == "cuda"
    assert settle_device(new, job(gpus=False)).train.device == "cpu"
    assert settle_device(new, None).train.device == "cpu"


@pytest.mark.parametrize(("device", "other"), [("cuda", None), ("cpu", job(gpus=True))])
def test_a_run_does_not_move_between_gpus_and_cpus_unless_told_to(tmp_path, device, other):
    again = trained_on(device, tmp_path)
    with pytest.raises(InputError, match=r"has trained on .* set train\.device"):
        settle_device(again, other)
    assert settle_device(again, job(gpus=device == "cuda")).train.device == device
    for told in ("cpu", "cuda"):
        assert settle_device(config(again.run.dir, told), other).train.device == told


def test_a_requeued_run_keeps_its_gpus_and_a_host_without_any_is_drained(tmp_path, monkeypatch):
    settled = settle_device(trained_on("cuda", tmp_path), job(gpus=False, restarts=1))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    (finding,) = preflight.check(0, 1, tmp_path / "rendezvous", settled.train.device)
    assert (finding.action, finding.summary) == ("drain", "the host shows 0 GPUs for its 1 ranks")


def test_local_hosts_take_the_gpus_in_turn_and_share_them_only_if_they_must(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert _share_of_gpus(1, 2, 4) == {"CUDA_VISIBLE_DEVICES": "6,7"}
    shares = [_share_of_gpus(node_rank, 2, 6) for node_rank in range(3)]
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares] == ["4,5", "6,7", "4,5"]
    assert len({share["NCCL_HOSTID"] for share in shares}) == 3
    assert _share_of_gpus(1, 8, 16) == {}, "a host's own ranks never share one"
