import random
import re
from collections import defaultdict
from itertools import pairwise

import msgspec
import pytest

from slurmft.checkpoint.ids import SnapshotId
from slurmft.history.entries import CheckpointRecord, HostRecord
from slurmft.history.record import RunRecord
from slurmft.report.export.rules import Memory, Moment, review
from slurmft.report.subject import Subject
from tests.export.support import incident

HOUR = 3600.0


class Listener:
    def __init__(self):
        self.memory, self.launched_at = Memory(), 0.0
        self.record = RunRecord(state="running", reason="training")
        self.hosts("active", "spare")

    def hosts(self, *states):
        self.record.hosts = {str(n): HostRecord(id=str(n), state=s) for n, s in enumerate(states)}

    def add(self, kind, at, recovered_at=None):
        number = len(self.record.incidents)
        self.record.incidents.append(incident(number, kind, at, recovered_at, "it broke"))

    def checkpoint(self, at):
        id = SnapshotId(1, self.record.step)
        self.record.checkpoints = [CheckpointRecord(id=id, uri="", created_at=at)]

    def hear(self, now, last=False):
        """Through the stored form each time, as if the exporter were always restarted."""
        stored, moment = msgspec.json.encode(self.memory), Moment(now, self.launched_at, last)
        before = msgspec.json.decode(stored, type=Memory)
        self.memory, alerts = review(before, self.record, moment, Subject())
        assert msgspec.json.encode(before) == stored
        assert review(self.memory, self.record, moment, Subject()) == (self.memory, [])
        return alerts

    def kinds(self, now):
        return [f"{alert.level} {alert.kind}" for alert in self.hear(now)]


def test_each_problem_is_paged_once_and_its_end_is_told():
    run = Listener()
    assert run.kinds(4 * HOUR) == []  # a script with no steps has nothing to checkpoint
    run.record.step = 10
    run.checkpoint(4 * HOUR)
    run.record.step = 20
    assert run.kinds(7 * HOUR) == []
    assert run.kinds(7 * HOUR + 1) == ["page checkpoint"]
    assert run.kinds(9 * HOUR) == []
    run.checkpoint(9 * HOUR)
    assert run.kinds(9 * HOUR + 1) == ["info checkpoint_cleared"]

    run.record.step, run.launched_at = 30, 20 * HOUR  # after a night in the queue
    assert run.kinds(20 * HOUR) == []
    run.hosts("cordoned", "active")
    assert run.kinds(20 * HOUR + 1) == ["page spares"]
    run.hosts("spare", "active")
    assert run.kinds(20 * HOUR + 2) == ["info spares_cleared"]
    run.hosts("active", "cordoned")
    assert run.kinds(20 * HOUR + 3) == []
    assert run.kinds(21 * HOUR + 1) == ["page spares"]


def test_a_spike_is_paged_when_it_repeats_and_a_failure_once_for_each_launch():
    run = Listener()
    run.add("loss_spike", 10)
    run.add("hang", 20)
    run.add("loss_spike", 11 + HOUR)
    assert run.kinds(12 + HOUR) == []
    run.add("nan", 2 * HOUR)
    assert run.kinds(2 * HOUR) == ["page spikes"]

    run.add("nan", 2 * HOUR + 5)
    run.hosts("cordoned", "active")
    run.record.state, run.record.reason = "failed", "it repeats\n[page] \x1b[2J" + "x" * 9000
    (page,) = run.hear(4 * HOUR)
    assert page.text.startswith("The run has failed: it repeats [page] \\x1b[2Jxx")
    assert len(page.text) < 700 and page.text.endswith("Then resume with `slurmft restart RUN`.")
    run.launched_at = 4 * HOUR + 1
    assert run.kinds(4 * HOUR + 2) == ["page failed"]


def test_a_second_spike_is_not_paged_while_its_skip_may_still_be_withdrawn():
    run = Listener()
    assert run.kinds(1) == []
    run.add("loss_spike", 10)
    run.add("loss_spike", 20)
    second = run.record.incidents[1]
    second.skipped, run.record.step = ((0, 10),), second.step + 10
    assert run.kinds(30) == []
    run.record.step += 1
    assert run.kinds(40) == ["page spikes"]


def test_alerts_that_are_turned_on_late_leave_the_past_out():
    run = Listener()
    run.add("nan", 10, 20)
    run.add("nan", 30, 40)
    run.add("preemption", 50, 110)
    run.launched_at = 100
    (alert,) = run.hear(120)
    assert alert.text == (
        "Recovered from preemption at step 7: it broke; resumed at step 6 from peer; 12.0 s lost. "
        "Steps were lost. Ask for a grace time that is long enough to save in."
    )


@pytest.mark.parametrize("seed", range(8))
def test_in_a_storm_every_recovery_is_counted_once_and_nothing_floods(seed):
    rng, run, now, said = random.Random(seed), Listener(), 0.0, defaultdict(list)
    for _ in range(300):
        now += rng.choice([1, 30, 30, 300, 2000])
        run.record.step += 1
        for open_one in (i for i in run.record.incidents if not i.recovered_at):
            open_one.recovered_at = rng.choice([now, None])
        if rng.random() < 0.3:
            run.add(rng.choice(["hang", "nan", "loss_spike", "host_lost"]), now)
        if rng.random() < 0.2:
            run.hosts("active", "cordoned", rng.choice(["spare", "active"]))
        if rng.random() < 0.02:
            run.checkpoint(now)
        for alert in run.hear(now):
            said[alert.kind].append(alert)
        out_of_spares = [h.state for h in run.record.hosts.values()][1:] == ["cordoned", "active"]
        if out_of_spares:  # the last word about them is a page, or one was sent within the hour
            cleared_at = max((alert.at for alert in said["spares_cleared"]), default=0)
            assert said["spares"][-1].at > min(cleared_at, now - HOUR)

    for kind, gap in {"recovered": 600, "spares": HOUR, "spikes": HOUR, "checkpoint": HOUR}.items():
        assert said[kind]
        assert all(b.at - a.at >= gap for a, b in pairwise(said[kind]))
    digests = said["recovered"] + [a for a in run.hear(now, last=True) if a.kind == "recovered"]
    told = sum(int(re.match(r"Recovered from (\d*)", alert.text)[1] or 1) for alert in digests)
    assert told == sum(bool(i.recovered_at) for i in run.record.incidents)
