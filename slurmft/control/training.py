"""The reports of a generation whose workers are running."""

from collections.abc import Collection, Iterable

from slurmft.control import rollback
from slurmft.control.audits import Audits
from slurmft.control.course import Course, Phase
from slurmft.control.curves import Curves, Point
from slurmft.control.events import Broadcast, Measure
from slurmft.control.generation import Generation
from slurmft.control.hosts import Hosts
from slurmft.control.nans import Nans
from slurmft.control.recovery import Recovery
from slurmft.control.replicas import Replicas
from slurmft.control.triage import Triage
from slurmft.control.trouble import Verdict
from slurmft.control.watchdog import Watchdog
from slurmft.protocol import messages as msg
from slurmft.protocol import unclaimed


class Training:
    def __init__(
        self,
        course: Course,
        recovery: Recovery,
        hosts: Hosts,
        triage: Triage,
        history: Iterable[Point],
    ) -> None:
        self._course = course
        self._recovery = recovery
        self._triage = triage
        self._watchdog = Watchdog(course, recovery)
        self._nans = Nans(course, recovery, hosts)
        self._curves = Curves(course, recovery, history)
        self.audits = Audits(course, recovery, hosts)
        self._replicas = Replicas(course, recovery, self.audits)
        self._health = course.config.health

    def on_report(
        self, generation: Generation, host: str, message: msg.AgentMessage, hosts: Collection[str]
    ) -> None:
        course, recovery, count = self._course, self._recovery, len(hosts)
        match message:
            case msg.StepDone() if message.step > generation.measured_step:
                if reports := generation.steps.add(message.rank, message, message.step, count):
                    generation.measured_step = message.step
                    self._on_step(generation, list(reports.values()))
            case msg.Failed():
                recovery.on_failed(host, message.failure)
            case _ if not course.workers_run:
                pass
            case msg.Snapshotted():
                if generation.snapshots.on_snapshotted(host, message, count):
                    course.cadences.on_snapshot(message.step)
            case msg.Replicated():
                generation.snapshots.on_replicated(host, message, hosts)
            case msg.Spawned():
                course.roster[host].workers = message.pids
                if generation.reached["fork"].add(host, None, count=count):
                    course.ledger.end_phase("fork")
                    if not course.uses_worker:
                        self._resume([])
            case msg.Reached():
                self._on_reached(generation, host, message.milestone, count)
            case msg.CheckpointWanted():
                course.uploads.request(message.step)
            case msg.Restored():
                if found := generation.restored.add(host, message, count=count):
                    self._on_restored(generation, list(found.values()))
            case msg.Unrestorable() if course.uploads.in_use:
                id = course.uploads.in_use
                # Or else only a holder has been lost, and the next halt tells what is left.
                if generation.may_use_store or course.inventory.is_complete(id):
                    course.uploads.rejected.add(id)
                summary = f"step {course.record.resume_step} cannot be restored: {message.reason}"
                recovery.trouble.detected = Verdict("storage", [message.rank], [], summary)
                recovery.interrupt()
            case msg.LoopEnded() if not recovery.pausing:
                generation.loop_ended_at = message.step
                self._watchdog.allow(self._health.start_seconds)
            case msg.Section():
                self._watchdog.on_section(message)
            case msg.Examined():
                self._watchdog.on_examined(host, message)
            case msg.NotFinite():
                self._nans.on_not_finite(message)
            case msg.Traced():
                if traces := generation.traced.add(host, message):
                    self._nans.on_traced(traces)
            case msg.Recorded():
                self.audits.on_recorded(host, message)
            case msg.Repeated():
                self.audits.on_repeated(host, message)
                self._complete(generation)
            case msg.Paused():
                if not recovery.pausing:  # the controller before this one may have asked only some
                    recovery.pause()
                if steps := generation.paused.add(host, message.step, count=count):
                    course.context.act(Broadcast(msg.StopAt(max(steps.values()))))
            case msg.Rewind():
                if generation.rewinding.add(host, message.step, message.step):
                    recovery.halt(rewind_to=message.step)
            case msg.Finished():
                if stopped := generation.finished.add(host, message.stopped, count=count):
                    self._on_finished(generation, any(stopped.values()))

    def on_tick(self, generation: Generation) -> None:
        course = self._course
        if course.phase is Phase.TRAINING:
            generation.snapshots.advance()
            self.audits.on_tick()
            self._complete(generation)
            if not course.uses_worker and not self._recovery.trouble.failures:
                course.ledger.charge("useful")
                if course.context.now - course.started_at > self._health.start_seconds:
                    self._recovery.repeats.on_lasted()
                self._watchdog.allow(self._health.start_seconds)
        if course.workers_run and course.context.now >= course.deadline:
            self._watchdog.on_deadline()

    def _on_reached(
        self, generation: Generation, host: str, milestone: msg.Milestone, count: int
    ) -> None:
        course = self._course
        if milestone == "build" and not course.uses_worker:
            course.uses_worker = True
            course.ledger.reassign("useful", "startup")
        if generation.reached[milestone].add(host, None, count=count):
            course.ledger.end_phase(milestone)

    def _on_restored(self, generation: Generation, reports: list[msg.Restored]) -> None:
        course = self._course
        if extra := sorted(unclaimed.common(report.unclaimed for report in reports)):
            more = f" and {len(extra) - 8} more" if len(extra) > 8 else ""
            reason = f"the checkpoint has tensors that no rank has: {', '.join(extra[:8])}{more}"
            rollback.go_back(course, course.record.resume_step)  # so that nothing is saved
            course.end("failed", reason)
            self._recovery.interrupt()
            return
        tiers = {tier for report in reports for tier in report.tiers}
        self._resume(sorted(tiers))
        generation.snapshots.on_restored(bool(tiers) and "store" not in tiers)

    def _resume(self, tiers: list[str]) -> None:
        course, step = self._course, self._course.record.resume_step
        course.charge_start()
        course.ledger.end_phase("restore")
        course.ledger.on_resumed(step, tiers, course.uses_worker, course.trace_step is None)
        course.roster.dismiss_leavers()
        course.phase = Phase.TRAINING
        course.set_state("running", f"from step {step}")
        self._watchdog.allow(self._health.start_seconds)  # the first step may compile

    def _on_step(self, generation: Generation, reports: list[msg.StepDone]) -> None:
        course, step = self._course, msg.merge_steps(reports)
        training = course.phase is Phase.TRAINING
        course.uses_worker = True
        course.record.total_steps = step.total_steps or course.record.total_steps
        course.ledger.on_step(step, training)
        course.cadences.on_step(step)
        course.context.act(Measure(step))
        if not training:
            return
        self._watchdog.on_step(step)
        if step.step <= generation.loop_ended_at:
            self._watchdog.allow(self._health.start_seconds)
        self._recovery.repeats.on_step(step.step)
        self._nans.on_step(step.step)
        for watcher in (self._replicas, self._curves, self._triage, self.audits):
            if course.phase is Phase.TRAINING:  # until one of them ends the generation
                watcher.on_step(step)

    def _on_finished(self, generation: Generation, stopped: bool) -> None:
        course = self._course
        cause = "restart" if stopped and not course.record.ending else "shutdown"
        course.ledger.charge(cause if course.uses_worker else "useful")
        if stopped:
            self._recovery.interrupt()
        else:
            generation.has_finished = True
            self._watchdog.allow(self._health.start_seconds)
            self._complete(generation)

    def _complete(self, generation: Generation) -> None:
        """The run is over once its last step has passed its audits."""
        course = self._course
        audited = not self.audits.are_open or course.record.ending
        if generation.has_finished and course.workers_run and audited:
            course.ledger.charge("audits")
            course.end("completed", "every worker has finished")
            self._recovery.trouble.planned = None
            self._recovery.interrupt()
