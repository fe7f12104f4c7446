"""What `status` says was done and is to do, for stories that the real controller has played."""

import re
from functools import partial

import msgspec
import pytest

from slurmft.config import Config
from slurmft.history import requests
from slurmft.history.entries import Incident
from slurmft.history.lease import Holder
from slurmft.history.record import RunRecord
from slurmft.report.advice import advise
from slurmft.report.remedies import FAILURES, for_incident
from slurmft.report.status import status
from slurmft.report.subject import Subject
from slurmft.report.text import render
from slurmft.simulation.search import Trial
from tests.control.scenario import Scenario
from tests.support import REPO

SCRIPT = Subject(is_script=True, simulated=True)


def seen(world, subject=SCRIPT):
    assert world.replay().actions == world.record.actions
    lease = None if world.is_over else Holder(1, "h4", 1, "", world.now)
    return status(world.record, lease, subject)


def kinds(found):
    return [problem["kind"] for problem in found["attention"]]


def test_lost_and_drained_hosts_are_told_with_their_spares_until_they_are_back():
    world = Scenario("cluster.spares=2")
    world.run_to(10)
    world.kill("h1")
    world.run(lambda: world.record.incidents)
    assert kinds(seen(world)) == ["recovering"]
    world.run_to(20)
    assert kinds(seen(world)) == []
    world.find("h3", "drain")
    world.run_to(30)
    lost, drained = (found := seen(world))["incidents"]
    assert lost["actions"] == [
        "cordoned h1",
        "the spare h4 took over, which left 1 spare",
        "resumed at step 10 from memory and peer",
    ]
    assert drained["actions"][:-1] == [
        "moved the ranks off h3",
        "the spare h5 took over",
        "cordoned h3, which left no spare",
    ]
    assert "`slurmft uncordon RUN h1`" in lost["advice"] and "h3 repaired" in drained["advice"]
    assert kinds(found) == ["spares"] and "WARNING     No spare is left" in render(found)

    world.ask(requests.Uncordon("h1"))
    lost, _ = (found := seen(world))["incidents"]
    assert lost["actions"][-1] == "took h1 back as a spare, which left 1 spare"
    assert (lost["advice"], kinds(found)) == (None, [])


def test_hosts_that_are_lost_together_and_a_requeue():
    world = Scenario(job_id="7", can_requeue=True)
    world.run_to(14)
    for name in ("h0", "h2"):
        world.kill(name)
    world.run()
    (incident,) = (found := seen(world))["incidents"]
    assert incident["actions"][0] == "cordoned h0, h2"
    assert (incident["actions"][-1], incident["outcome"]) == ("requeued the job", "recovering")
    assert [(p["kind"], p["level"], p["incident"]) for p in found["attention"]] == [
        ("queue", "info", 0)
    ]


def test_a_host_that_passes_its_probation_needs_nothing_more():
    world = Scenario(
        "train.steps=400", "health.probation_seconds=60", seconds_of=lambda step: 1.0, job_id="7"
    )
    world.run_to(5)
    world.kill("h1")
    world.run_to(10)
    (problem,) = seen(world)["attention"]
    assert "`slurmft spares RUN --add 1`" in problem["advice"]
    assert "by itself" in seen(world, SCRIPT._replace(refills=True))["attention"][0]["advice"]
    world.run(lambda: not seen(world)["attention"])
    (incident,) = seen(world)["incidents"]
    assert incident["actions"][-2:] == [
        "tested h1 again",
        "took h1 back as a spare, which left 1 spare",
    ]
    assert incident["advice"] is None


def test_a_run_that_has_shrunk_says_so():
    world = Scenario("cluster.spares=0", "cluster.min_dp=2", min_hosts=2)
    world.run_to(14)
    world.kill("h1")
    world.run()
    world = Scenario("cluster.spares=0", "parallel.dp=2", after=world)
    world.run_to(20)
    assert kinds(found := seen(world)) == ["shrunk"]
    assert "started again on 2 hosts" in found["incidents"][0]["actions"]


def test_a_slow_host_that_has_to_stay_is_an_open_problem():
    world = Scenario("cluster.spares=0", "train.steps=400", seconds_of=lambda step: 6.0)
    world.run_to(5)
    world.hardware.slow["h2"] = 0.3
    world.run(lambda: world.record.incidents)
    (problem,) = seen(world)["attention"]
    assert (problem["kind"], "`slurmft cordon RUN h2`" in problem["advice"]) == ("hosts", True)
    world.record.state = "failed"
    found = status(world.record, None, SCRIPT)
    assert "still trains" not in render(found) and "never taken out" in render(found)
    assert {host["state"] for host in found["hosts"]} == {"released"}


@pytest.mark.parametrize("spares", [0, 1])
def test_a_bug_in_the_script_is_held_against_no_host(spares):
    world = Scenario(f"cluster.spares={spares}")
    world.run_to(14)
    world.crashes = lambda worker: worker.rank == 1
    world.crash = partial(world.crash, summary="raised ZeroDivisionError")
    world.run()
    found = seen(world)
    (problem,) = found["attention"]
    assert (problem["kind"], problem["incident"]) == ("failed", len(found["incidents"]) - 1)
    assert problem["advice"].startswith("Read the traceback")
    assert problem["advice"] == found["incidents"][-1]["advice"]
    assert "`slurmft logs RUN --rank 1`" in found["incidents"][0]["advice"]
    changes = advise(found["goodput"]["seconds"], found["incidents"], found["step"], True)
    assert not re.search("Keep out|uncordon|tested", f"{changes}{render(found)}")


@pytest.mark.parametrize(
    ("state", "fields", "words"),
    [
        ("running", {"kind": "storage"}, "only in memory."),
        ("failed", {"kind": "storage"}, "quota and credentials."),
        ("running", {"kind": "preemption", "resumed_step": 0}, "enough to save in."),
    ],
)
def test_advice_fits_what_has_become_of_the_run(state, fields, words):
    incident = Incident(number=0, step=9, ranks=[], hosts=[], detected_at=0.0, summary="", **fields)
    assert for_incident(incident, RunRecord(state=state), SCRIPT).endswith(words)


def test_a_scripts_own_validation_is_not_blamed_on_the_trainers_key():
    seconds = {"useful": 100.0, "validation": 50.0}
    script, trainer = (advise(seconds, [], 10, is_script)[0] for is_script in (True, False))
    assert "train." not in script["change"] and "train.validate_every_steps" in trainer["change"]


def test_a_script_with_no_worker_has_unknown_progress():
    world = Scenario(plain_script=True)
    world.run_for(2)
    world.crash(1)
    world.run(lambda: world.record.generation == 2 and world.record.state == "running")
    screen = render(found := seen(world))
    assert not found["progress_known"] and "run.attach=true" in screen
    assert "unknown loss of work" in screen and "step 0" not in screen.partition("\n")[2]


def test_every_reason_that_has_a_remedy_is_one_that_the_code_gives():
    sources = (p for p in (REPO / "slurmft").rglob("*.py") if p.name != "remedies.py")
    text = re.sub(r'"\n\s+f?"', "", "".join(path.read_text() for path in sources))
    assert [phrase for phrases in FAILURES for phrase in phrases if phrase not in text] == []


def test_a_run_with_no_stored_settings_has_the_default_limit_on_checkpoints():
    hours = msgspec.to_builtins(Config.load("demo"))["alerts"]["max_checkpoint_age_hours"]
    assert Subject().max_checkpoint_age_seconds == hours * 3600


def test_under_random_faults_a_lost_hosts_cordon_is_told_in_its_own_incident():
    told = 0
    for seed in range(20):
        found = status(Trial(seed).run(), None, SCRIPT)
        assert "to do" in render(found)
        for incident in found["incidents"]:
            hosts, is_plain = incident["hosts"], "Slurm step" not in incident["summary"]
            if incident["kind"] == "host_lost" and len(hosts) == 1 and is_plain:
                cordons = [each for each in incident["actions"] if each.startswith("cordoned")]
                assert hosts[0] in "".join(cordons), (seed, incident)
                told += 1
    assert told > 5
