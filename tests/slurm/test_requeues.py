"""Faults after which a real job must requeue without its bad nodes."""

import pytest

from tests.slurm.job import Job


@pytest.mark.parametrize("way", ["sbatch", "submit"])
def test_out_of_spares_the_job_requeues_without_its_bad_nodes(cluster, unbroken_loop, way):
    job = Job(cluster, hold=[8, 14, 20])
    if way == "sbatch":
        job.sbatch("-N3 --exclude=n[5-6] --gpus=6 --ntasks-per-node=2", job.loop())
    else:
        job.submit(job.loop("slurm.exclude=n6", "slurm.time=90", "slurm.options=--mem=100"))
    job.until_step(7)
    dead = job.host_of(0)["id"]
    cluster.power_off(dead)
    job.until_step(7, generation=2)
    job.release(8)
    job.until_step(13)
    up_but_bad = job.host_of(0)
    if up_but_bad["id"] == job.show()["BatchHost"] and way == "submit":
        up_but_bad = job.host_of(1)
    cluster.kill(up_but_bad["id"], up_but_bad["pid"])

    status = job.until_step(12, generation=3)
    bad = {dead, up_but_bad["id"]}
    assert job.nodes() == set(cluster.nodes[: 4 if way == "sbatch" else 5]) - bad
    if way == "sbatch":  # Only two good nodes are left, so its tasks and GPUs shrink too.
        assert (job.show()["NumTasks"], job.show()["TresPerJob"][-5:]) == ("4", "gpu:4")
        job.assert_agents_have_whole_nodes()
    assert {host["id"] for host in status["hosts"] if host["state"] == "cordoned"} == bad
    assert status["incidents"][-1]["resumed_step"] >= 12, "a snapshot, made durable from a peer"
    job.release(14)
    job.release(20)
    job.finish().assert_same_training(unbroken_loop)
    assert job.status()["goodput"]["seconds"]["queue_wait"] > 0


def test_cut_off_from_the_batch_host_the_others_save_and_requeue(cluster, unbroken_loop):
    job = Job(cluster, hold=[14])
    job.sbatch("-N3", job.loop())
    job.until_step(13)
    batch_host = job.show()["BatchHost"]
    cluster.set_link(batch_host, "down")
    status = job.until_step(13, generation=2)
    assert [host["id"] for host in status["hosts"] if host["state"] == "cordoned"] == [batch_host]
    assert batch_host not in job.nodes()
    cluster.set_link(batch_host, "up")
    job.release(14)
    job.finish().assert_same_training(unbroken_loop)
    (incident,) = job.status()["incidents"]
    assert (incident["hosts"], incident["resumed_step"]) == ([batch_host], 13)


def test_with_too_few_good_nodes_left_the_job_ends_and_pages(cluster):
    job = Job(cluster, hold=[6])
    page = f"alerts.command=['tee', '-a', '{job.folder}/pages']"
    job.sbatch("-N2 --exclude=n[3-6]", job.loop(page, "checkpoint.snapshot_every_steps=1"))
    job.until(lambda s: (s["snapshots"]["peer"] or {"step": 0})["step"] >= 4, "a peer's copy")
    victim = job.host_of(0)
    cluster.kill(victim["id"], victim["pid"])
    status = job.finish("FAILED").status_by_id()
    assert (status["state"], status["checkpoints"][-1]["step"] >= 4) == ("failed", True)
    assert (
        "cannot requeue" in status["reason"]
        and "cannot requeue" in (job.folder / "pages").read_text()
    )
