"""A node that reboots, in a Slurm step that it shares with hosts that train."""

from tests.slurm.job import Job
from tests.support import wait_for


def test_a_dead_node_leaves_the_job_so_that_its_reboot_stops_nobody(cluster, unbroken_loop):
    job = Job(cluster, hold=[3, 20])
    keys = ("cluster.refill=true", "slurm.max_steps=1")
    job.sbatch("-N3 --exclude=n4,n5,n6", job.loop(*keys)).until_step(2)
    ranks = (job.host_of(rank)["id"] for rank in (0, 1))
    victim = next(host for host in ranks if host != job.show()["BatchHost"])
    cluster.power_off(victim)
    wait_for(lambda: victim not in job.nodes(), "the node to leave the job", pause_seconds=0.2)
    cluster.boot(victim)
    job.release(3)
    job.until_step(19, generation=2)
    job.release(20)
    job.finish().assert_same_training(unbroken_loop)
    assert (job.kinds(), job.status()["generation"]) == (["host_lost"], 2)
