"""The controller's decisions: `handle(event, now) -> actions`, with no I/O, clock or randomness.

                 +--------------- a failure ---------------+
                 v                                         |
    launch -> HALTING -> RESTORING -> TRAINING ------------+ a drain, a stop, or the end
               ^ |                       ^
               | +-> SAVING -> DONE      |
               +------- ADOPTING --------+   the controller itself was restarted

Every way into a generation, and every way out of the run, passes through HALTING: the agents end
their workers and list the snapshots that they hold. Each phase has a deadline. This file only
routes events to the parts that decide.
"""

from collections.abc import Collection, Iterable

from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control import opening
from slurmft.control.course import Course, Phase
from slurmft.control.curves import Point
from slurmft.control.ending import Ending
from slurmft.control.generation import Generation
from slurmft.control.hosts import Hosts
from slurmft.control.ledger import Ledger
from slurmft.control.operator import Operator
from slurmft.control.placement import Allocation
from slurmft.control.recovery import Recovery
from slurmft.control.training import Training
from slurmft.control.triage import Triage
from slurmft.history.entries import CheckpointRecord, CheckpointsDeleted, State
from slurmft.history.record import RunRecord
from slurmft.protocol import messages as msg
from slurmft.protocol.overrides import ScheduleOverrides

STALL_SECONDS = 2.0  # a longer gap between events means that the controller itself stood still
PROGRESS_SECONDS = 60.0


class Machine:
    """Call `launch`, `adopt` or `rescue` once, and then `handle`."""

    def __init__(
        self,
        config: Config,
        record: RunRecord,
        allocation: Allocation,
        builtin: bool,
        now: float,
        history: Iterable[Point] = (),
    ) -> None:
        self.record = record
        self._config = config
        self._allocation = allocation
        self._builtin = builtin
        self._context = ev.Context(record, now)
        self._ledger = Ledger(self._context)
        self._history = history
        self._progress_at = now

    @property
    def phase(self) -> Phase:
        return self.course.phase

    def launch(
        self,
        stored: list[CheckpointRecord],
        stored_generation: int,
        stored_detours: ScheduleOverrides,
    ) -> list[ev.Action]:
        """Starts the run on fresh agents, given what the store holds."""
        record, total = self.record, self._config.train.steps if self._builtin else None
        opening.close_gap(self._ledger, record)
        self._context.journal(
            opening.began(
                self._context,
                self._config,
                self._allocation,
                stored,
                stored_generation,
                stored_detours,
                total,
            )
        )
        self._ledger.write_progress()
        course = self._assemble()
        course.set_state("starting", "waiting for the hosts")
        opening.check_requeues(course)
        self.recovery.halt()
        return self._settle()

    def adopt(self, measured_step: int) -> list[ev.Action]:
        """Takes over from a controller that died, leaving its workers running if it can."""
        course = self._succeed(measured_step)
        self._ledger.note("controller", "the controller ended, and was started again", [])
        if self.record.resumed and not self.record.ending and course.roster.is_full():
            course.phase = Phase.ADOPTING
            course.allow(self._config.health.stop_seconds)
        else:
            self.recovery.halt()
        return self._settle()

    def rescue(self, measured_step: int, batch_host: str) -> list[ev.Action]:
        """Saves and requeues a run whose controller went down with the batch host."""
        course = self._succeed(measured_step)
        state: State = "requeued" if self._allocation.can_requeue else "failed"
        course.end(state, f"the batch host {batch_host} was lost")
        self._hosts.lose_batch_host(batch_host)
        self.recovery.halt()
        return self._settle()

    def handle(self, event: ev.Event, now: float) -> list[ev.Action]:
        course, hosts = self.course, self._hosts
        if course.phase is Phase.DONE and not isinstance(event, ev.Pruned | ev.Located):
            return []
        if (gap := now - self._context.now) > STALL_SECONDS or hosts.doubts_itself:
            course.roster.liveness.excuse(gap)
            course.deadline += gap
        self._context.now = now
        match event:
            case ev.Received(message=msg.Heartbeat()) if event.hosts:
                course.roster.hear_all(event.hosts)
            case ev.Received():
                self._on_message(event.host, event.message, event.hosts or (event.host,))
            case ev.Tick():
                self._on_tick()
            case ev.Disconnected():
                hosts.on_disconnected(event.host)
            case ev.HostGone():
                hosts.on_gone(event.host, event.reason, event.evidence)
            case ev.StepLost():
                hosts.on_step_lost(event.hosts, event.evidence)
            case ev.NetworkChecked():
                hosts.on_network_checked(event.interrupted)
            case ev.StopRequested():
                self._operator.stop(event.state, event.reason)
            case ev.Asked():
                self._operator.on_request(event)
            case ev.Committed():
                course.uploads.on_committed(event)
            case ev.CommitFailed():
                course.uploads.fail(event.attempt, event.error)
            case ev.Located():
                self._ledger.amend(event.incident, skipped_samples=event.samples)
            case ev.Discarded():
                course.uploads.discarding.discard(event.id)
            case ev.Pruned():
                self._context.journal(CheckpointsDeleted(now, event.ids))
        return self._settle()

    def _assemble(self) -> Course:
        self.course = course = Course(self._context, self._config, self._allocation, self._ledger)
        course.uses_worker = self._builtin or bool(self.record.checkpoints or self.record.step)
        self.recovery = Recovery(course)
        self._hosts = Hosts(course, self.recovery)
        self._triage = Triage(course, self.recovery, self._hosts)
        self.training = Training(course, self.recovery, self._hosts, self._triage, self._history)
        self._operator = Operator(course, self.recovery, self._hosts)
        self._adoption = opening.Adoption(course, self.recovery)
        self._ending = Ending(course)
        self._ledger.reopen_outage()
        return course

    def _succeed(self, measured_step: int) -> Course:
        """Whether or not the workers go on, the steps that they have done must be measured."""
        course = self._assemble()
        course.roster.expect_back()
        if self.record.generation:
            self.record.step = measured_step
            course.generation = Generation(self._context, course.roster, course.uploads, ())
        return course

    def _settle(self) -> list[ev.Action]:
        """Lets each phase that has all that it waits for move on."""
        course = self.course
        if course.phase is Phase.ADOPTING:
            self._adoption.advance()
        if course.phase is Phase.HALTING:
            self.recovery.advance()
        if course.phase is Phase.SAVING:
            self._ending.advance()
        return self._context.take_actions()

    def _on_message(self, host: str, message: msg.AgentMessage, hosts: Collection[str]) -> None:
        course = self.course
        if host not in course.roster.addresses:
            if not course.roster.is_member(host):
                self._context.act(ev.Send(host, msg.Dismiss("this host is cordoned or unknown")))
                return
            if not isinstance(message, msg.Join):
                return  # the last words of an agent that is being replaced
        course.roster.hear(host)
        match message:
            case msg.Heartbeat():
                pass
            case msg.Halted():
                self.recovery.on_halted(host, message)
            case msg.Join():
                self._adoption.on_join(message)
                self._hosts.on_join(message)
            case msg.Checked():
                self._hosts.on_checked(host, message)
            case msg.Found():
                self._triage.on_finding(host, message.finding)
            case msg.Signalled():
                self._context.act(ev.Signalled(message.name))
            case msg.Persisted():
                upload = course.uploads.current
                if message.corrupt and upload and course.phase is Phase.SAVING:
                    course.inventory.discard(host, upload.id)
                course.uploads.on_persisted(host, message, hosts)
            case msg.Report() if message.generation != self.record.generation:
                pass
            case _ if course.generation and course.phase is not Phase.SAVING:
                self.training.on_report(course.generation, host, message, hosts)

    def _on_tick(self) -> None:
        course, now = self.course, self._context.now
        self._hosts.on_tick()
        self._triage.on_tick()
        course.uploads.on_tick()
        if now - self._progress_at > PROGRESS_SECONDS:
            self._progress_at = now
            self._ledger.write_progress()
        if course.workers_run and course.generation:
            self.training.on_tick(course.generation)
        elif course.phase is Phase.HALTING and now >= course.deadline:
            self._hosts.lose_late()
