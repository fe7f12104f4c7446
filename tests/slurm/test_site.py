"""Runs on a cluster that is set up as large sites are.

Its nodes are private and stand in blocks. Its epilog is slow, and ends every process that a job
leaves behind, as a cgroup would.
"""

import contextlib
import inspect

import pytest

from slurmft.history.jobs import JobEntry
from slurmft.history.rundir import read_json
from slurmft.launcher.slurm.requeue import FIRST_DELAY_SECONDS, PENALTY_SECONDS
from tests.slurm.cluster import EPILOG_SECONDS, SLURM, Cluster
from tests.slurm.job import Job
from tests.support import wait_for

SCALED_DOWN = """
    model.vocab_size=256 model.dim=64 model.layers=2 model.heads=4 model.kv_heads=2
    model.ffn_dim=128 model.dropout=0.1 parallel.tp=1 parallel.pp=1 parallel.dp=2
    parallel.stages_per_rank=1 train.steps=120 train.global_batch=8 train.micro_batch=1
    train.warmup_steps=5 train.lr=3e-3 train.device=cpu train.dtype=fp32 data.seq_len=64
    cluster.ranks_per_host=1 cluster.spares=0 checkpoint.snapshot_every_steps=1
    checkpoint.durable_every_steps=50 health.host_silence_seconds=6
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def whole_cluster():
    with Cluster(8, large_site=True) as cluster:
        yield cluster


def skip_the_queue(job, restarts):
    """Returns the seconds for which Slurm would have held the job after its cleanup."""

    def pending():
        shown = job.show()
        assert job.is_alive(), job.output()
        assert shown["JobState"] != "PENDING" or shown["Reason"] != "BadConstraints"
        started = shown["JobState"] in ("PENDING", "RUNNING")
        return started and shown["Restarts"] == str(restarts) and shown

    shown = wait_for(pending, "the requeue", 200, pause_seconds=0.3)
    with contextlib.suppress(AssertionError):  # The job may have started by itself.
        job.cluster.admin("scontrol", "update", f"JobId={job.id}", "StartTime=now+2")
    return int(shown["EligibleTime"]) - int(shown["SubmitTime"])


def test_the_400b_script_outlives_a_node_the_batch_host_and_a_requeue(cluster, new_run):
    job = Job(cluster, nfs=True)
    (job.folder / "text.txt").write_text(inspect.getsource(inspect))
    job.slurmft("tokenize", job.folder / "text.txt", "--out", job.folder / "tokens")
    keys = [*SCALED_DOWN, f"data.paths={job.folder}/tokens"]
    uri = f"checkpoint.uri={cluster.start_minio()}/405b"
    job.sbatch("-N3 --gpus=6 -c1", [f"run.dir={job.path}", uri, *keys])

    step = job.until_step(5)["step"]
    assert job.assert_agents_have_whole_nodes()["SLURM_CPUS_PER_TASK"] == "1", "for users' scripts"
    node = job.host_of(0)["id"]
    cluster.power_off(node)
    step = job.until_step(step + 5, generation=2)["step"]
    (incident,) = job.status()["incidents"]
    assert (incident["kind"], incident["hosts"]) == ("host_lost", [node])
    assert incident["restored_from"] == ["memory", "peer"]
    assert incident["step"] + 1 - incident["resumed_step"] <= 2
    assert job.show()["Restarts"] == "0"

    batch_host = job.show()["BatchHost"]
    cluster.power_off(batch_host)
    step = job.history()[-1][0]
    assert skip_the_queue(job, restarts=1) <= FIRST_DELAY_SECONDS, job.output()
    incident = job.until_step(step + 5, generation=3)["incidents"][-1]
    assert incident["hosts"] == [batch_host]
    assert max(step, incident["step"]) - incident["resumed_step"] <= 3
    entry = read_json(cluster.home / f".local/state/slurmft/jobs/{job.id}.json", JobEntry)
    assert entry.cleanup_seconds >= EPILOG_SECONDS

    cluster.user("scancel", "--batch", "--signal=USR2", job.id)
    assert skip_the_queue(job, restarts=2) < PENALTY_SECONDS, job.output()
    status = job.finish().status_by_id()
    excluded = cluster.admin("scontrol", "show", "hostnames", job.show()["ExcNodeList"]).split()
    recorded = [path.stem for path in job.path.glob("bad-hosts/*.json")]
    assert sorted(excluded) == sorted(recorded) == sorted([node, batch_host])
    assert [incident["kind"] for incident in status["incidents"]][2:] == ["preemption"]
    assert status["checkpoints"][0]["uri"].startswith("s3://")

    unbroken = new_run(*keys, preset="llama3-405b").start().finish()
    assert job.history() == unbroken.history()
    assert job.slurmft("ckpt", "digest", job.id).splitlines()[-1] == unbroken.digest()


def test_a_task_of_an_array_requeues_alone_in_whole_segments_and_restarts_alike(
    cluster, unbroken_loop
):
    job = Job(cluster, hold=[6, 12])
    script = job.folder / "array.sh"
    script.write_text(
        f"#!/bin/sh\n{'#SBATCH --segment=2' if SLURM else ''}\n"
        '[ $SLURM_ARRAY_TASK_ID = 0 ] || exec python -m slurmft run "$@"\n'
    )
    flags = "--array=0-1 -N4 --exclude=n[5-8] --gres=gpu:2 --exclusive --network=job_vni"
    array = job.sbatch(flags, job.loop(), script).id
    job.id = f"{array}_1"
    status = job.until_step(5)
    assert (job.show()["JobId"], status["job_id"]) == (array, job.id), "it has the array's number"
    job.assert_agents_have_whole_nodes()

    spare = next(host["id"] for host in status["hosts"] if host["state"] == "spare")
    job.slurmft("cordon", job.id, spare)
    cluster.user("scancel", "--batch", "--signal=USR2", job.id)
    job.until(lambda status: "SIGUSR2" in status["reason"], "the signal")
    job.release(6)
    skip_the_queue(job, restarts=1)
    job.until_step(11, generation=2)
    assert len(job.nodes()) == (2 if SLURM else 3) and spare not in job.nodes()
    job.assert_agents_have_whole_nodes()
    assert "Restarts=0" in cluster.admin("scontrol", "show", "job", f"{array}_0")

    cluster.user("scancel", job.id)
    job.until(lambda status: "cancelled" in status["reason"], "the cancellation")
    job.release(12)
    job.finish("CANCELLED").slurmft("uncordon", job.id, spare)
    job.id = job.slurmft("restart", array).splitlines()[-1]
    asked = set(cluster.admin("scontrol", "write", "batch_script", job.id, "-").split())
    assert {"--gres=gpu:2", "--nodes=4", "--network=job_vni"} <= asked
    assert ("--segment=2" in asked) == bool(SLURM)
    job.finish().assert_same_training(unbroken_loop)
    assert "FAIL" not in cluster.user("python", "-m", "slurmft", "doctor").stdout
