"""From the end of one generation to the start of the next: halt, judge, and restart."""

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control.course import Course, Phase
from slurmft.control.events import Broadcast
from slurmft.control.generation import Generation
from slurmft.control.inventory import Inventory
from slurmft.control.repeats import Repeats
from slurmft.control.trouble import Trouble, Verdict
from slurmft.health.blame import Failure
from slurmft.history.entries import GenerationStarted
from slurmft.protocol import messages as msg

CULPRIT_SECONDS = 2.0  # how long a victim's report waits for the culprit's
# These do not use up the restart budget, since each has a limit of its own.
FREE_KINDS = ("storage", "operator", "straggler", "nan", "loss_spike", "sdc")


class Recovery:
    def __init__(self, course: Course) -> None:
        self._course = course
        self._context = course.context
        self._health = course.config.health
        self._script_rewind: int | None = None  # the workers are alive, in Worker.restore
        self._grace_seconds = 0.0  # of this halt
        self.repeats = Repeats(course)
        self.trouble = Trouble()
        self.awaited: set[str] = set()
        self.pausing = False
        self.hold_until = 0.0  # before which lost hosts may yet come back

    # Ways to end a generation.

    def on_failed(self, host: str, failure: Failure) -> None:
        course = self._course
        self.trouble.failures[failure] = host
        if course.workers_run and failure.communication:
            if len(self.trouble.failures) == 1:
                course.deadline = min(course.deadline, self._context.now + CULPRIT_SECONDS)
        elif course.workers_run or self._script_rewind is not None:
            self.interrupt()

    def pause(self, why: Verdict | None = None) -> None:
        """Ends the generation when the current step is done, so that no work is lost."""
        course = self._course
        self.trouble.planned = self.trouble.planned or why
        if course.phase is not Phase.TRAINING or not course.uses_worker:
            if course.phase is Phase.TRAINING and not self.trouble.failures:
                self._grace_seconds = self._health.stop_seconds  # a script may save on SIGTERM
            self.interrupt()
            return
        if not self.pausing:
            self.pausing = True
            self._context.act(Broadcast(msg.Pause()))
        if course.record.ending and not self.trouble.failures:
            course.allow(self._health.stop_seconds)

    def interrupt(self, fault_at: float | None = None) -> None:
        """Ends the generation now, for the reasons in `trouble`."""
        course, trouble, ledger = self._course, self.trouble, self._course.ledger
        if course.phase is Phase.SAVING:
            return
        if trouble.incident is None and (verdict := trouble.verdict()):
            if course.phase not in (Phase.TRAINING, Phase.ADOPTING):
                course.charge_start()
            trouble.incident = ledger.open(**verdict._asdict(), outage=True)
            ledger.begin_phases(fault_at)
            ledger.charge("lost_work" if course.uses_worker else "useful", fault_at)
            ledger.charge("detection")
            if course.generation:
                course.set_state("recovering", verdict.summary)
        if course.phase is not Phase.HALTING or self._script_rewind is not None:
            self.halt()
        else:
            self.await_hosts()

    def halt(self, rewind_to: int | None = None) -> None:
        course = self._course
        course.phase, self._script_rewind, self.pausing = Phase.HALTING, rewind_to, False
        course.inventory = Inventory(course.config.parallel.world_size)
        record = course.record
        order = msg.Halt(record.generation, rewind_to is None, record.step, self._grace_seconds)
        self._context.act(Broadcast(order))
        self.await_hosts()

    # Halting.

    def await_hosts(self) -> None:
        """Waits for the hosts that run or hold something. Idle spares cannot hold the run up."""
        course, roster = self._course, self._course.roster
        if course.record.ending:
            needed = set(roster.warm)
        else:
            if self._script_rewind is None:
                roster.reseat()
            needed = roster.needed()
        self.awaited = needed - course.inventory.answers.keys()
        warm = self.awaited <= roster.warm
        seconds = self._health.stop_seconds if warm else self._health.start_seconds
        course.allow(self._grace_seconds + seconds)

    def on_halted(self, host: str, message: msg.Halted) -> None:
        course = self._course
        if course.phase is Phase.HALTING and message.generation == course.record.generation:
            course.inventory.add(host, message)
            self.awaited.discard(host)

    def advance(self) -> None:
        course, record, trouble = self._course, self._course.record, self.trouble
        if self.awaited:
            return
        if self._script_rewind is not None and self._choose_restore() is None:
            reason = f"step {self._script_rewind} is neither in memory nor a checkpoint"
            self._context.act(Broadcast(msg.RewindRefused(reason)))
            course.phase, self._script_rewind = Phase.TRAINING, None
            course.allow(self._health.start_seconds)
            return
        verdict = trouble.verdict() if trouble.incident is not None else None
        if verdict and trouble.incident is not None:
            course.ledger.amend(trouble.incident, **verdict._asdict())
            if not trouble.judged:
                trouble.judged = True
                self._judge(verdict)
                self.await_hosts()
        if not record.ending and not course.roster.is_full():
            if self._context.now < self.hold_until:
                return
            self._end_short_handed(verdict)
            self.await_hosts()
        if self.awaited:
            return
        self.trouble, self._grace_seconds = Trouble(), 0.0
        course.ledger.end_phase("stop")
        if not record.ending:
            self._restart(verdict)
        if record.ending:
            course.phase, course.deadline = Phase.SAVING, float("inf")
            course.uploads.hurry()

    def _judge(self, verdict: Verdict) -> None:
        course = self._course
        if self.trouble.is_fatal() and not course.record.ending:
            course.end("failed", f"{verdict.summary}; a restart cannot mend that")
        elif verdict.kind in ("worker_exit", "hang") and not course.record.ending:
            # Ranks that only tired of waiting for another to restore are not at fault.
            waited = verdict.kind == "worker_exit" and not course.record.resumed
            if not (waited and all(failure.communication for failure in self.trouble.failures)):
                self.repeats.judge(verdict, self.trouble.is_raised())

    def _end_short_handed(self, verdict: Verdict | None) -> None:
        course, allocation = self._course, self._course.allocation
        reason = "no spare is left to replace a host"
        reason = f"{reason}: {verdict.summary}" if verdict else "too few of the hosts are usable"
        if verdict and not course.roster.any_joined:
            course.end("failed", f"no agent could be started: {verdict.summary}")
        elif allocation.min_hosts and course.roster.usable_count() >= allocation.min_hosts:
            course.end("recovering", f"{reason}; going on with fewer replicas")
        else:
            course.end("requeued" if allocation.can_requeue else "failed", reason)

    # Restarting.

    def _restart(self, verdict: Verdict | None) -> None:
        """Starts the next generation, or else says why the run must end."""
        course, record, now = self._course, self._course.record, self._context.now
        restore = self._choose_restore()
        if restore is None and not record.may_start_afresh():
            reason = "the run had checkpoints and none is usable, so it will not start from scratch"
            if record.rewind_step:
                reason = f"it was to go back to step {record.rewind_step}, and has no usable copy"
            course.end("failed", f"{reason}: {verdict.summary}" if verdict else reason)
            return
        step = restore.step if restore else 0
        lasted = now - course.started_at > self._health.start_seconds
        progressed = step > record.resume_step if course.uses_worker else lasted
        restarts = 0 if progressed else record.restarts_without_progress
        if verdict and verdict.kind not in FREE_KINDS and not progressed:
            restarts += 1
            if restarts > self._health.max_restarts:
                reason = f"{self._health.max_restarts} restarts in a row made no progress"
                course.end("failed", f"{reason}: {verdict.summary}")
                return
        if verdict and verdict.kind == "worker_exit" and restarts > 1:
            course.trace_step = None  # which may be what it cannot bear; once may be chance
        fork = self._script_rewind is None
        why = verdict.summary if verdict else "a start" if fork else "a rewind"
        self._context.journal(GenerationStarted(now, record.generation + 1, step, restarts, why))
        replicated = course.generation.snapshots.replicated if course.generation else None
        if replicated and replicated.step > step:
            replicated = None
        course.uploads.on_start(restore)
        if record.rewind_step is not None:  # so that the store's newest is soon of this branch
            course.uploads.request(step + 1)
        course.cadences.on_start()
        course.generation = Generation.start(
            self._context,
            course.roster,
            course.uploads,
            course.inventory,
            restore,
            replicated,
            fork=fork,
            trace_step=course.trace_step,
            snapshot_every_steps=course.cadences.snapshot_every_steps,
        )
        course.phase, course.started_at, self._script_rewind = Phase.RESTORING, now, None
        course.allow(self._health.start_seconds)

    def _choose_restore(self) -> SnapshotId | None:
        course = self._course

        def is_allowed(id: SnapshotId) -> bool:
            wanted = self._script_rewind in (None, id.step) and course.record.allows(id.step)
            return wanted and id not in course.uploads.rejected

        stored = {checkpoint.id for checkpoint in course.record.usable_checkpoints()}
        return course.inventory.newest(is_allowed, stored)
