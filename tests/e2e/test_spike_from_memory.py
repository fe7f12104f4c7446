"""A spike long after the last checkpoint costs only tens of steps."""


def test_a_spike_200_steps_after_the_last_checkpoint_goes_back_from_memory(new_run):
    defaults = ("checkpoint.snapshot_every_steps=0", "checkpoint.durable_every_steps=0")
    small = ("parallel.pp=1", "parallel.dp=1", "cluster.spares=0", "train.global_batch=8")
    # Young and Daly's interval would otherwise bring a second checkpoint on a slow machine.
    rare = "checkpoint.mtbf_hours=1e6"
    run = new_run(*defaults, *small, rare, "train.steps=220", "faults=spike:rank=0,step=201")
    (spike,) = run.start().finish().status()["incidents"]
    assert (spike["kind"], spike["restored_from"]) == ("loss_spike", ["memory"])
    assert spike["step"] - 40 <= spike["resumed_step"] < 200
