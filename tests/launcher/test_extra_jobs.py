"""What an extra job asks Slurm for, and when `slurmft spares` refuses."""

import pytest

from slurmft.launcher.slurm.extra_jobs import confinement, options
from tests.e2e.harness import cli
from tests.support import REPO

OWN = {
    "NumNodes": "100",
    "NumCPUs": "3200",
    "TimeLimit": "02:00:00",
    "StartTime": "1000",
    "EndTime": "8200",
    "OverSubscribe": "NO",
    "MinMemoryNode": "0",
}
FIXED = ["--nodes=2", "--ntasks-per-node=1", "--no-kill", "--no-requeue"]


def test_an_extra_job_keeps_what_describes_a_node_and_nothing_of_the_jobs_size_or_schedule():
    kept = ["--wckey=a b", "--partition=gpu", "--account=lab", "--gres=gpu:h100:8"]
    dropped = ["--gpus=800", "--nodes=100", "--time=02:00:00", "--nodelist=n[1-100]", "--hold"]
    dropped += ["--signal=USR2@60", "--dependency=afterok:7", "--mail-type=ALL", "--requeue"]
    asked = ["--wckey a b", *dropped, *kept[1:], kept[1]]
    assert options(OWN, asked, 2, 4570) == [*kept, *FIXED, "--exclusive", "--mem=0", "--time=61"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"OverSubscribe": "OK"}, {"--cpus-per-task=32"}),
        ({"OverSubscribe": "USER"}, {"--exclusive=user", "--cpus-per-task=32"}),
        ({"MinMemoryCPU": "4G"}, {"--mem-per-cpu=4G"}),
        ({"MemPerTres": "gres/gpu:90000"}, {"--mem-per-gpu=90000"}),
        ({"TimeLimit": "UNLIMITED", "EndTime": "Unknown"}, {"--time=UNLIMITED"}),
        ({"StartTime": "5000", "EndTime": "5600"}, {"--time=10"}),  # Slurm's clock is ahead.
    ],
)
def test_an_extra_job_gets_the_same_share_of_a_node_and_no_more_time(changes, expected):
    assert set(options(OWN | changes, [], 2, 4570)) - set(options(OWN, [], 2, 4570)) == expected


def test_a_fabric_that_keeps_jobs_apart_rules_out_extra_jobs():
    assert "Slingshot" in confinement({"SwitchType": "switch/hpe_slingshot"})
    assert "NVLink" in confinement({"SwitchType": "switch/nvidia_imex"})
    assert "NVLink" in confinement({"TopologyPlugin": "topology/block"})
    assert not confinement({"SwitchType": "(null)", "TopologyPlugin": "topology/tree"})


def test_spares_refuses_a_bad_count_and_a_run_that_is_not_live(tmp_path):
    for count, words in (("0", "from 1 to"), ("5000", "from 1 to"), ("1", "not a run")):
        status, _, error = cli("spares", tmp_path, "--add", count)
        assert status == 2 and words in error
    status, _, error = cli("spares", REPO / "tests/e2e/run-v2", "--add", "1")
    assert status == 2 and "is not running" in error
