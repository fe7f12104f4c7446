"""What Slurm itself does to a job: preemption, time limits, cancellation and the queue."""

import contextlib

import pytest

from tests.slurm.cluster import SLURM
from tests.slurm.job import Job
from tests.support import REPO, wait_for


@pytest.mark.parametrize("partition", ["main", "grace"])
def test_a_preempted_job_saves_and_comes_back(cluster, unbroken_loop, partition):
    job = Job(cluster, hold=[14])
    job.sbatch(f"-N2 -p{partition}", job.loop())
    job.until_step(13)
    urgent = ["sbatch", "--parsable", "-purgent", "-N6", "--exclusive", "--wrap=sleep 600"]
    urgent_id = cluster.user(*urgent).stdout.strip()
    job.until(
        lambda status: "preempted" in status["reason"] or "requeued" in status["reason"], "SIGTERM"
    )
    job.release(14)
    wait_for(lambda: job.show()["JobState"] == "PENDING", "the requeue", pause_seconds=0.3)
    status = job.status_by_id()
    assert (status["state"], status["checkpoints"][-1]["step"]) == ("requeued", status["step"])
    assert status["step"] >= 14

    (job.folder / "hold-17").touch()  # Not sooner, or a slow stop could be held there.
    job.slurmft("cordon", job.id, "N1")
    job.slurmft("restart", job.id, "--from-step", "10")
    cluster.user("scancel", urgent_id)
    job.until_step(16, generation=2)
    assert "n1" not in job.nodes()
    job.release(17)
    # Slurm 24.11 remembers a grace time across the requeue, and names the job's end after it.
    job.finish("PREEMPTED" if SLURM and partition == "grace" else "COMPLETED")
    assert job.show()["ExitCode"] == "0:0"
    job.assert_same_training(unbroken_loop)
    assert job.kinds() == ["preemption", "operator"]
    assert job.status()["incidents"][-1]["resumed_step"] == 10


def test_the_time_limit_requeues_and_scancel_does_not(cluster, unbroken_loop):
    job = Job(cluster, hold=[14, 23])
    job.sbatch("-N2 --time=1 --gpus=4", job.loop())
    job.until(lambda status: "time limit" in status["reason"], "the time limit")
    job.release(14)
    status = job.until_step(22, generation=2)
    assert [(i["kind"], i["resumed_step"] >= 14) for i in status["incidents"]] == [
        ("preemption", True)
    ]

    cluster.user("scancel", job.id)
    job.until(lambda status: "cancelled" in status["reason"], "the cancellation")
    job.release(23)
    status = job.finish("CANCELLED").status_by_id()
    assert (status["state"], status["checkpoints"][-1]["step"]) == ("stopped", status["step"])
    assert status["step"] >= 23
    hosts = ["head", *cluster.nodes]
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not any(map(cluster.user_processes, hosts)), "every process to end", 30)
    assert [found for found in map(cluster.user_processes, hosts) if found] == []
    assert cluster.admin("squeue", "-h") == ""

    job.id = job.slurmft("restart", job.id).splitlines()[-1]
    assert job.show()["TresPerNode"].endswith("gpu:2")
    job.finish().assert_same_training(unbroken_loop)


def test_the_400b_script_fits_2100_nodes_and_wants_its_data(cluster):
    script = REPO / "sbatch" / "train_400b.sh"
    done = cluster.user("env", "SBATCH_PARTITION=fake", "sbatch", "--test-only", script)
    assert "nodes fake[1-2100]" in done.stderr
    job = Job(cluster).sbatch("-N1", []).finish("FAILED")
    assert "data.paths=" in job.output()


def test_a_job_in_the_queue_has_a_status_and_can_be_stopped(cluster):
    job = Job(cluster)
    job.submit(job.loop("slurm.options=--begin=now+3600"))
    status = job.status_by_id()
    assert (status["state"], "BeginTime" in status["reason"] or "None" in status["reason"]) == (
        "starting",
        True,
    )
    again = cluster.user("python", "-m", "slurmft", "submit", *job.loop(), check=False)
    assert (again.returncode, "is in use" in again.stderr) == (2, True)
    assert job.slurmft("stop", job.id).startswith("stopped")
    assert job.show()["JobState"] == "CANCELLED"


def test_a_typo_in_srun_options_is_shown_and_blames_no_host(cluster):
    job = Job(cluster)
    job.sbatch("-N3", job.loop("slurm.srun_options=--container-imag=x")).finish("FAILED")
    assert "unrecognized option" in job.output()
    assert list(job.path.glob("bad-hosts/*")) == []


def test_scancel_in_a_preemptions_grace_time_is_final(cluster):
    job = Job(cluster, hold=[4])
    job.sbatch("-N2 -pgrace", job.loop()).until_step(3)
    cluster.user("sbatch", "-purgent", "-N6", "--exclusive", "--wrap=sleep 600")
    job.until(lambda status: "preempted" in status["reason"], "SIGTERM")
    cluster.user("scancel", job.id)
    job.finish("CANCELLED")
    wait_for(lambda: job.status_by_id()["state"] == "stopped", "its lease to go stale")
    assert list(job.path.glob("bad-hosts/*")) == []


def test_every_way_to_ask_for_gpus_gives_a_count_for_each_node_and_settles_the_device(cluster):
    ask = (
        "from slurmft.config import Config; from slurmft.launcher.device import Job, settle_device;"
        "config, job = Config.load('demo', 'train.device=auto'), Job.current();"
        "print(job.gres, settle_device(config, job).train.device)"
    )
    expected = {
        "--gres=gpu": "gpu cuda",
        "--gpus-per-node=h100:2": "gpu:h100:2 cuda",
        "--gpus=h100:4": "gpu:h100:2 cuda",
        "--gpus-per-task=1 --ntasks=4": "gpu:2 cuda",
        "--gpus-per-socket=1 --sockets-per-node=2 --ntasks=4": "gpu:2 cuda",
    }
    found = {
        flags: cluster.user("salloc", "-N2", *flags.split(), "python", "-c", ask).stdout.strip()
        for flags in expected
    }
    assert found == expected
