"""Hosts enter a run by a journal entry, and the journal alone gives the controller's record."""

import msgspec

from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control import recovery
from slurmft.control.hosts.placement import Allocation
from slurmft.control.machine import Machine
from slurmft.health.blame import Failure
from slurmft.history.entries import AnyEntry, HostsAdded
from slurmft.history.record import RunRecord
from slurmft.protocol import messages as msg
from slurmft.protocol.overrides import ScheduleOverrides

CONFIG = Config.load("demo", "parallel.pp=1", "parallel.dp=2", "checkpoint.peer_replicas=0")
ALLOCATION = Allocation(domains={"a": "rack0", "b": "rack0"})


class Script:
    """A machine that is fed events by hand, for a script's run on two hosts with no spare."""

    def __init__(self):
        self.actions = []
        self.launch()

    def fold(self):
        record = RunRecord()
        for entry in self.entries():
            record.apply(msgspec.json.decode(msgspec.json.encode(entry), type=AnyEntry))
        return record

    def entries(self):
        return [action.entry for action in self.actions if isinstance(action, ev.Journal)]

    def new_machine(self):
        self.machine = Machine(CONFIG, self.fold(), ALLOCATION, False, 1000.0)
        self.record = self.machine.record
        return self.machine

    def launch(self):
        self.actions += self.new_machine().launch([], 0, ScheduleOverrides())

    def post(self, event):
        self.actions += self.machine.handle(event, 1000.0)

    def say(self, hosts, message):
        for host in hosts:
            self.post(ev.Received(host, message))

    def join(self, hosts):
        for host in hosts:
            self.say(host, msg.Join(host, 1, msg.Address(host, 0), warm=True))

    def bring(self, host):
        """An extra job's host starts its agent, and passes its preflight."""
        self.say(host, msg.Join(host, 1, msg.Address(host, 0)))
        self.say(host, msg.Checked())
        self.post(ev.Tick())

    def restart(self, hosts):
        self.say(hosts, msg.Halted(self.record.generation, [], 0))
        self.say(hosts, msg.Spawned(self.record.generation, {}))


def training():
    script = Script()
    script.join("ab")
    script.restart("ab")
    assert isinstance(script.machine.phase, recovery.Training)
    return script


def test_a_host_that_is_added_later_replaces_a_lost_one():
    script = training()
    script.join("c")
    assert script.actions[-1] == ev.Send("c", msg.Dismiss("this host is cordoned or unknown"))
    script.post(ev.HostsAllocated("7", {"b": "rack0", "c": "rack1"}))
    script.bring("c")
    script.post(ev.Disconnected("b"))
    script.restart("ac")
    batches = [entry.domains for entry in script.entries() if isinstance(entry, HostsAdded)]
    assert batches == [ALLOCATION.domains, {"c": "rack1"}]
    assert (script.fold().state, script.fold().hosts["c"].node_rank) == ("running", 1)


def test_added_hosts_outlast_the_controller_but_not_the_launch():
    script = training()
    script.post(ev.HostsAllocated("7", {"c": "rack1"}))
    script.bring("c")
    script.actions += script.new_machine().adopt(0)
    assert script.machine._state.hosts.spares() == ["c"]
    script.launch()
    assert list(script.record.domains) == list(script.record.hosts) == ["a", "b"]


def test_the_journal_alone_tells_a_new_controller_which_agents_to_expect():
    script = training()
    script.post(ev.HostsAllocated("7", {"c": "rack1", "d": "rack1"}))
    script.bring("c")  # It then dies with the controller, while d is still starting.
    script.actions += script.new_machine().adopt(0)
    before = len(script.entries())
    script.join("ab")
    assert len(script.entries()) == before, "the same agents are not journaled again"
    for second in range(1, 2 * int(CONFIG.health.host_silence_seconds)):
        for event in (*(ev.Received(host, msg.Heartbeat()) for host in "ab"), ev.Tick()):
            script.machine.handle(event, 1000.0 + second)
    assert [script.record.hosts[host].state for host in "cd"] == ["cordoned", "spare"]


def test_a_scripts_total_and_the_reset_of_the_restart_count_are_journaled():
    script = training()
    for rank, host in enumerate("ab"):
        script.say(host, msg.StepDone(1, 1, rank, {}, 1.0, 0.0, total_steps=40))
    assert script.fold().total_steps == 40
    script.say("a", msg.Failed(1, Failure(0, 0.0, "was killed", "", signalled=True)))
    script.restart("ab")
    script.post(ev.StopRequested("a person asked"))
    script.say("ab", msg.Halted(2, [], 0))
    assert (script.fold().state, script.fold().restarts_without_progress) == ("stopped", 1)
    script.launch()
    assert script.fold().restarts_without_progress == 0
    assert script.fold() == script.record
