"""Hosts that join a real job's run from other jobs, and bad nodes that leave it."""

import pytest

from slurmft.history.journal import read_record
from slurmft.history.rundir import RunDir
from tests.e2e.harness import SCRIPTS
from tests.runs import TWO_RANKS
from tests.slurm.job import SMALL, Job
from tests.support import wait_for


def queue(cluster):
    return dict(map(str.split, cluster.admin("squeue", "-h", "-o%A %T").splitlines()))


def until_host(job, condition, what):
    """Returns the host's row in the journal."""

    def found():
        return next(filter(condition, read_record(RunDir(job.path)).hosts.values()), None)

    job.until(lambda status: found(), what)
    return found()


def idle_job(cluster, flags):
    """One rank that only sleeps."""
    job = Job(cluster)
    (script := job.folder / "idle.py").write_text("import time\ntime.sleep(600)\n")
    keys = ("parallel.pp=1", "parallel.dp=1", "health.probation_seconds=1")
    job.sbatch(flags, ["demo", f"run.dir={job.path}", *keys, "--", script]).until_step(0)
    return job


def add_spares(job, count):
    extra = Job(job.cluster)
    extra.id = job.slurmft("spares", job.id, "--add", count).splitlines()[-1]
    return extra


def queue_spares(job):
    """Returns an extra job that cannot start, since every idle node is drained."""
    idle = job.cluster.admin("sinfo", "-h", "-pmain", "-tidle", "-o%N").strip()
    job.cluster.admin("scontrol", "update", f"NodeName={idle}", "State=DRAIN", "Reason=test")
    return add_spares(job, 1)


def until_the_queue_is_empty(job):
    wait_for(lambda: not queue(job.cluster), "every job to end", 100, pause_seconds=0.3)


def test_a_run_loses_more_nodes_than_it_has_spares_and_never_requeues(cluster, unbroken_loop):
    job = Job(cluster, hold=[3, 12, 20])
    job.sbatch("-N3 --exclude=n4 --gpus=6 -t90", job.loop("cluster.refill=true"))
    job.until_step(2)
    first, second = (job.host_of(rank)["id"] for rank in (0, 1))
    cluster.power_off(first)
    newcomer = until_host(job, lambda host: "awaits an audit" in host.reason, "a new host")
    extra = Job(cluster)
    extra.id = newcomer.job_id
    shown = extra.show()
    assert (shown["Partition"], shown["TresPerNode"][-5:]) == ("main", "gpu:2")
    assert newcomer.id != "n4" and int(shown["EndTime"]) <= int(job.show()["EndTime"]) + 90
    secret = RunDir(job.path).launch().secret
    lines = [cluster.admin("scontrol", "write", "batch_script", extra.id, "-")]
    for host in (newcomer.id, job.show()["BatchHost"]):
        lines += cluster.user_processes(host).values()
    assert not any(secret in line for line in lines)

    job.release(3)
    job.until_step(11)  # The first audit has been ordered by now.
    job.release(12)
    controller = job.until_step(19)["controller"]
    until_host(job, lambda host: host.job_id and not host.on_probation, "its audit")
    cluster.kill(controller["host"], controller["pid"])
    job.until(lambda status: len(status["incidents"]) == 2, "another controller")
    cluster.power_off(second)
    job.until_step(17, generation=3)
    assert job.host_of(1)["id"] == newcomer.id
    job.assert_agents_have_whole_nodes()
    job.release(20)
    job.finish().assert_same_training(unbroken_loop)
    assert job.show()["Restarts"] == "0"
    assert job.kinds() == ["host_lost", "controller", "host_lost"]
    until_the_queue_is_empty(job)


def test_a_shrunk_run_grows_back_and_scancel_leaves_nothing_queued(cluster, new_run):
    job, keys = Job(cluster, hold=[3, 6, 12]), ("numerics.audit=false", "train.steps=20")
    arguments = ["demo", f"run.dir={job.path}", *SMALL, *keys, "cluster.min_dp=1"]
    arguments.append("health.probation_seconds=0")
    job.sbatch("-N2", [*arguments, "--", SCRIPTS / "held_trainer.py", job.folder]).until_step(2)
    cluster.kill(job.host_of(0)["id"], job.host_of(0)["pid"])
    job.until_step(1, generation=2)
    job.release(3)
    job.until_step(5)
    extra = add_spares(job, 1)
    job.until(lambda status: "more replicas" in status["reason"], "the decision to grow")
    job.release(6)
    job.until_step(11, generation=3)
    assert job.host_of(1)["id"] in extra.nodes()

    queued = queue_spares(job)
    assert queue(cluster)[queued.id] == "PENDING"
    cluster.user("scancel", job.id)
    job.until(lambda status: "cancelled" in status["reason"], "the cancellation")
    job.release(12)
    until_the_queue_is_empty(job)
    unbroken = new_run(*TWO_RANKS, *keys, "parallel.dp=1").start().finish().history()
    history = job.history()
    assert len(history) >= 11
    for row, expected in zip(history, unbroken, strict=False):
        assert row == pytest.approx(expected, abs=1e-4)


def test_nodes_return_or_leave_and_extra_jobs_end_with_a_killed_supervisor(cluster):
    job = idle_job(cluster, "-N3")
    batch_host = job.show()["BatchHost"]
    spare = until_host(job, lambda h: h.state == "spare" and h.pid and h.id != batch_host, "spares")
    extra = add_spares(job, 1)
    until_host(job, lambda host: host.job_id and not host.on_probation, "a new spare")
    cluster.kill(spare.id, spare.pid)
    spare = until_host(job, lambda h: h.probations and not h.on_probation, "the end of a probation")
    wait_for(lambda: not list(job.path.glob("bad-hosts/*.json")), "its record to be cleared")
    cluster.kill(spare.id, spare.pid)
    wait_for(lambda: spare.id not in job.nodes(), "Slurm to take the node back", 100, 0.3)

    cluster.admin("scontrol", "update", f"JobId={extra.id}", "EndTime=now+25")
    left = until_host(job, lambda h: h.job_id == extra.id and h.state == "cordoned", "its drain")
    assert "about to reach its time limit" in left.reason and left.exclusion == "none"
    wait_for(lambda: extra.id not in queue(cluster), "the extra job to end", 100, 0.3)
    assert job.status()["generation"] == 1

    queued = queue_spares(job)
    processes = cluster.user_processes(batch_host)
    cluster.kill(batch_host, min(pid for pid, line in processes.items() if "slurmft run" in line))
    until_the_queue_is_empty(job)
    assert queued.show()["JobState"] == "CANCELLED"


def test_extra_jobs_end_when_the_batch_host_is_lost_and_the_job_requeues(cluster):
    job = idle_job(cluster, "-N1")
    extra = add_spares(job, 1)
    until_host(job, lambda host: host.job_id and not host.on_probation, "a new spare")
    queued = queue_spares(job)
    cluster.power_off(job.show()["BatchHost"])
    wait_for(lambda: list(queue(cluster)) == [job.id], "the extra jobs to end", 150, 0.3)
    assert job.show()["Restarts"] == "1"
    assert (queued.show()["JobState"], extra.show()["JobState"]) == ("CANCELLED", "COMPLETED")
