"""Faults that a real job outlives in its allocation, run by a user with no privileges."""

from tests.slurm.job import Job
from tests.support import wait_for


def test_a_cut_link_names_its_rank_on_either_stage(cluster, unbroken_demo):
    job = Job(cluster)
    job.submit(
        unbroken_demo.arguments(
            f"run.dir={job.path}", "cluster.spares=2", "health.host_silence_seconds=6"
        )[1:]
    )
    active = [host["id"] for host in job.until_step(0)["hosts"] if host["state"] == "active"]
    switches = [int(node[1:]) % 2 for node in active]
    assert switches == sorted(switches, key=switches.index), "a switch's hosts sit together"
    step = 0
    for generation, rank in ((1, 0), (2, 3)):
        step = job.until_step(step + 3, generation)["step"]
        cluster.set_link(victim := job.host_of(rank)["id"], "down")
        job.until_step(0, generation + 1)
        cluster.set_link(victim, "up")
    job.finish().assert_same_training(unbroken_demo)
    assert [incident["ranks"] for incident in job.status()["incidents"]] == [[0], [3]]


def test_the_controller_a_step_and_a_link_are_lost_within_one_allocation(cluster, unbroken_loop):
    job = Job(cluster, hold=[5, 12, 18, 25])
    flags = "-N4 --ntasks-per-node=2 --gpus-per-task=1"
    job.sbatch(flags, job.loop("slurm.max_steps=2"), script="train_small.sh")
    before = job.until_step(4)
    job.assert_agents_have_whole_nodes()
    cluster.kill(before["controller"]["host"], before["controller"]["pid"])
    job.release(5)
    after = job.until_step(11)
    assert after["controller"] != before["controller"]
    assert [h["workers"] for h in after["hosts"]] == [h["workers"] for h in before["hosts"]]

    second = Job(cluster).sbatch("-N2", job.loop()).finish("FAILED").status_by_id()
    assert (second["state"], "is in use" in second["reason"]) == ("failed", True)

    steps = cluster.admin("squeue", "-hs", "-j", job.id, "-o%i %j %N").splitlines()
    for step, name, nodes in map(str.split, steps):
        members = cluster.admin("scontrol", "show", "hostnames", nodes).split()
        if name == "agent" and job.host_of(0)["id"] in members:
            cluster.user("scancel", "--signal=KILL", step)
            break
    job.until(
        lambda s: (
            s["generation"] == 2
            and s["state"] == "running"
            and all(host["state"] != "cordoned" and host["pid"] for host in s["hosts"])
        ),
        "the step's agents to be started again",
    )
    job.release(12)
    job.until_step(17)

    ranks = (job.host_of(rank)["id"] for rank in (0, 1))
    victim = next(host for host in ranks if host != job.show()["BatchHost"])
    cluster.set_link(victim, "down")
    job.until_step(16, generation=3)
    cluster.set_link(victim, "up")
    job.release(18)
    job.until_step(24)
    wait_for(
        lambda: (
            not any("slurmft.agent" in line for line in cluster.user_processes(victim).values())
        ),
        "the host that came back to be dismissed",
    )
    job.release(25)
    job.finish().assert_same_training(unbroken_loop)
    assert job.show()["Restarts"] == "0"
