"""A step that is done again is compared with its first time."""

import pytest

from slurmft.protocol.messages import CONTENT_BITS
from tests.control.scenario import Scenario


def crashed_at_step_7(content=lambda worker: 1, place=lambda worker: 1, deterministic=True):
    """Snapshots are of every fourth step, so steps 5 and 6 are done twice."""
    script = Scenario("checkpoint.snapshot_every_steps=4", "train.steps=12")
    script.crashes = lambda worker: (worker.generation, worker.rank, worker.begun) == (1, 1, 6)
    script.more_of = lambda worker: {
        "fingerprint": (place(worker) << CONTENT_BITS | content(worker)) << worker.rank,
        "deterministic": deterministic,
    }
    return script


def changed_on_one_rank(worker):
    return 1 + ((worker.generation, worker.rank, worker.begun) == (2, 2, 6))


def test_the_same_batches_and_losses_pass_in_silence():
    script = crashed_at_step_7()
    script.run()
    assert [row.step for row in script.rows].count(6) == 2
    assert (script.record.state, script.kinds()) == ("completed", ["worker_exit"])
    assert not script.record.notes


def test_another_batch_on_any_rank_stops_the_run_before_that_step():
    script = crashed_at_step_7(content=changed_on_one_rank)
    script.run()
    assert (script.record.state, script.kinds()) == ("failed", ["worker_exit", "data"])
    assert "step 6 got another batch" in script.record.incidents[-1].summary
    assert script.stored_steps() == [4]


def test_nothing_is_compared_once_the_run_has_asked_for_other_batches():
    def skips_in_step_5(worker):
        return 1 + ((worker.generation, worker.rank, worker.begun) == (2, 0, 5))

    script = crashed_at_step_7(changed_on_one_rank, skips_in_step_5)
    script.run()
    assert (script.record.state, script.kinds()) == ("completed", ["worker_exit"])


@pytest.mark.parametrize("deterministic", [True, False])
def test_another_loss_is_noted_where_kernels_are_deterministic(deterministic):
    script = crashed_at_step_7(deterministic=deterministic)
    script.loss_of = lambda step, _: 1.0 + 1e-7 * script.record.generation
    script.run()
    assert script.record.state == "completed"
    assert ["another loss" in note for note in script.record.notes] == [True] * deterministic
