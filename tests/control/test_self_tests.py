"""What the controller makes of the ranks' own tests, and whom it audits when."""

from itertools import count

import pytest

from slurmft.health.corruption import right_answer
from slurmft.history.entries import Audited
from slurmft.protocol import messages as msg
from slurmft.simulation.controller import decode_entry
from tests.control.scenario import Scenario


def scenario(*settings, **options):
    world = Scenario(*settings, **options)
    world.hardware.shows_in = "some values"
    return world


def kept_wrong_work(world):
    return world.cluster.states[max(world.store.committed_at)].corrupted_by


def named(world):
    return [incident.hosts for incident in world.record.incidents if incident.hosts]


def audited(world):
    return [e for e in map(decode_entry, world.entries) if isinstance(e, Audited)]


@pytest.mark.parametrize(
    ("counts", "known", "right"),
    [
        ({1: 1}, None, 1),
        ({1: 1, 2: 1}, None, None),
        ({1: 2, 2: 1}, None, 1),
        ({1: 2, 2: 2}, None, None),
        ({1: 1, 2: 1, 3: 1}, None, None),
        ({2: 1}, 1, 1),
        ({1: 1, 2: 1}, 1, 1),
        ({2: 2}, 1, 2),  # All have a new driver.
        ({2: 1, 3: 1}, 1, None),
    ],
)
def test_an_answer_needs_a_clear_majority(counts, known, right):
    assert right_answer({answer: range(n) for answer, n in counts.items()}, known) == right


@pytest.mark.parametrize(("period", "resumed_step"), [(1, 27), (8, 24)])
def test_a_failed_test_goes_back_only_to_the_last_that_passed(period, resumed_step):
    settings = ("numerics.audit_every_steps=1000", "checkpoint.durable_every_steps=4")
    world = scenario(*settings, timings={"test_period_steps": period})
    world.run_to(27)
    world.cause("wrong", "h2")
    world.run()
    (incident,) = world.record.incidents
    assert (incident.hosts, incident.resumed_step) == (["h2"], resumed_step)
    assert (world.record.state, kept_wrong_work(world)) == ("completed", set())


def test_the_loss_of_a_sound_host_costs_no_further_step():
    world = scenario("numerics.audit_every_steps=1000")
    world.run_to(27)
    world.kill("h2")
    world.run()
    assert (world.kinds(), world.record.incidents[0].resumed_step) == (["host_lost"], 27)


@pytest.mark.parametrize("hosts", [2, 4])
def test_a_host_that_is_wrong_from_the_start_is_outvoted_before_any_snapshot(hosts):
    """Two hosts tie, so the spare runs the ranks of one."""
    world = scenario(f"parallel.dp={hosts}", "numerics.audit_every_steps=1000")
    world.cause("wrong", "h0")
    world.run()
    assert (world.record.state, named(world), world.cordoned()) == ("completed", [["h0"]], ["h0"])
    assert not kept_wrong_work(world)


def test_two_hosts_that_tie_with_no_third_stop_the_run_and_keep_nothing():
    world = scenario("parallel.dp=2", "cluster.spares=0")
    world.cause("wrong", "h0")
    world.run()
    assert (world.record.state, world.cordoned(), world.stored_steps()) == ("failed", [], [])
    assert "no third host can decide" in world.record.reason


def test_answers_that_were_agreed_in_an_earlier_launch_decide_between_two_hosts():
    settings = ("parallel.dp=2", "cluster.spares=0")
    world = scenario(*settings)
    world.run_to(14)
    again = Scenario(*settings, after=world, can_requeue=True)
    again.cause("wrong", "h1")
    again.run()
    assert (again.record.state, again.cordoned()) == ("requeued", ["h1"])
    assert not kept_wrong_work(again)


def test_a_wrong_spare_is_outvoted_as_it_takes_a_node_rank():
    world = scenario("cluster.spares=2", "numerics.audit_every_steps=1000")
    world.cause("wrong", "h4")
    world.run_to(14)
    world.kill("h1")
    world.run()
    assert (world.record.state, named(world)) == ("completed", [["h1"], ["h4"]])
    assert world.record.incidents[1].resumed_step <= 14 and not kept_wrong_work(world)


def test_a_host_that_is_outvoted_after_it_was_lost_never_comes_back():
    world = scenario("cluster.spares=2")
    world.run_to(14)
    world.fleet.report("h1", msg.Answered(1, 14, 1, [(7, 1)], 10))
    world.run_to(15)
    world.kill("h1")
    world.run_to(17)
    for rank in (0, 2):
        world.fleet.report(world.host_of(rank), msg.Answered(2, 18, rank, [(7, 2)], 10))
    world.run()
    assert (world.kinds(), named(world)) == (["host_lost", "sdc"], [["h1"], ["h1"]])
    assert world.record.hosts["h1"].exclusion == "lasting"


def flip(world, rank):
    alarm = msg.Flipped(world.record.generation, 15, rank, "head.weight", 13)
    world.fleet.report(world.host_of(rank), alarm)


def test_a_flip_evicts_its_host_unless_it_comes_again_on_another():
    world = scenario("cluster.spares=2")
    world.run_to(14)
    flip(world, 1)
    world.run(lambda: world.record.generation == 2 and world.record.resumed)
    assert (named(world), world.cordoned()) == ([["h1"]], ["h1"])
    assert world.record.resume_step <= 13
    world.run_to(14)
    flip(world, 1)
    world.run()
    assert (world.record.state, named(world), world.cordoned()) == ("failed", [], [])
    assert "numerics.check_state=false" in world.record.reason


def test_a_rare_fault_does_not_take_the_run_back_to_a_checkpoint_of_long_ago():
    world = scenario("train.steps=1200", "parallel.dp=2", "checkpoint.keep_last=1")
    world.run_to(1150)
    world.fleet.report("h1", msg.Miscomputed(1, 1151, 1, "erred", 5))
    world.run()
    assert (world.record.state, world.record.incidents[0].resumed_step > 1000) == (
        "completed",
        True,
    )


def test_all_hosts_are_audited_in_four_rounds_and_a_replacement_at_once():
    world = Scenario("parallel.dp=16", "numerics.audit_every_steps=20", "train.steps=150")
    world.run_to(85)
    assert sorted(entry.node_rank for entry in audited(world)) == list(range(16))
    assert len({entry.step for entry in audited(world)}) == 4
    world.kill("h13")
    world.run_to(95)
    assert 13 in [entry.node_rank for entry in audited(world)[16:]]


@pytest.mark.parametrize("wrong", [False, True])
def test_a_host_is_vetted_by_repeating_a_case_soon(wrong):
    world = Scenario("cluster.spares=2", "numerics.audit_every_steps=1000")
    world.hardware.wrong.update(["h5"] * wrong)
    world.run_to(14)
    vet = world.controller.machine._audits.vet
    assert not vet("h5")
    world.run_to(20)
    assert world.cordoned() == ["h5"] if wrong else vet("h5")


def test_two_untried_spares_that_are_wrong_alike_do_not_outvote_a_sound_host():
    world = Scenario("cluster.spares=2")
    world.hardware.checksum = lambda host: int(host in ("h4", "h5"))
    world.run()
    assert (world.record.state, world.cordoned()) == ("completed", ["h4", "h5"])


@pytest.mark.parametrize("wrong", ["h0", "h1", "h2", "h3"])
def test_a_wrong_spare_neither_shields_a_wrong_host_nor_takes_over_from_it(wrong):
    world = Scenario("cluster.spares=3", "numerics.self_test=false")
    world.hardware.wrong.update(["h4", wrong])
    world.run()
    assert sorted((incident.hosts, incident.ranks) for incident in world.record.incidents) == [
        ([wrong], [int(wrong[1])]),
        (["h4"], []),
    ]
    assert not world.record.notes and not kept_wrong_work(world)


@pytest.mark.parametrize("wrong", ["h0", "h1", "h2", "h3"])
@pytest.mark.parametrize("spares", [2, 3])
def test_three_answers_in_the_last_audit_leave_no_wrong_work(wrong, spares):
    world = Scenario(f"cluster.spares={spares}", "numerics.self_test=false", "train.steps=58")
    world.run_to(56)
    world.hardware.wrong.update(["h4", wrong])
    world.run()
    if "in doubt" in world.record.reason:  # The spare was cordoned as it judged the other.
        world = Scenario(after=world)
        world.run()
    assert world.record.state == "completed" and not kept_wrong_work(world)


@pytest.mark.parametrize("spares", [0, 2])
def test_products_that_differ_in_every_replay_convict_nobody(spares):
    world, answers = Scenario(f"cluster.spares={spares}", "numerics.self_test=false"), count(1)
    world.hardware.checksum = lambda _: next(answers)
    world.run()
    assert (world.record.state, world.kinds(), world.cordoned()) == ("completed", [], [])
    assert "do not repeat" in world.record.notes["an audit could not be completed"].evidence


def test_answers_that_used_to_repeat_and_now_all_differ_stop_a_run_with_nobody_left_to_ask():
    world = Scenario("cluster.spares=0", "numerics.self_test=false", "train.steps=90")
    world.run_to(60)
    world.hardware.wrong.update(["h0", "h1", "h2"])
    world.run()
    assert (world.record.state, world.cordoned()) == ("failed", [])
    assert "no third host can decide" in world.record.reason
