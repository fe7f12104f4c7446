"""The way out of a launch: make the newest snapshot that survives durable, then let go."""

from slurmft.control.course import Course, Phase
from slurmft.control.events import Broadcast, Exit
from slurmft.protocol.messages import Dismiss


class Ending:
    def __init__(self, course: Course) -> None:
        self._course = course

    def advance(self) -> None:
        course, record, uploads = self._course, self._course.record, self._course.uploads
        assert record.ending
        state, reason = record.ending
        now = course.context.now
        stored = [c.id for c in record.usable_checkpoints() if c.id not in uploads.rejected]
        best = course.inventory.newest(
            lambda id: id not in uploads.rejected and record.allows(id.step)
        )
        if uploads.current and (uploads.current.id == best or not uploads.current.waiting):
            return
        if best and (not stored or best.step > stored[0].step):
            if course.deadline == float("inf") or (uploads.may_start() and now < course.deadline):
                course.deadline = min(course.deadline, now + course.config.health.stop_seconds)
                uploads.start(best, course.inventory.writers(best, course.roster.host_of))
            if now < course.deadline:
                return
            reason = f"{reason}, but {uploads.error or 'it could not be saved'}"
            if state in ("completed", "stopped"):  # or else it goes on from an older checkpoint
                state = "failed"
        elif state == "completed" and (stored[0].step if stored else 0) < record.step:
            state, reason = "failed", f"{reason}, but the last step's snapshot was lost"
        if state == "completed" and stored:
            uploads.prune()  # what was kept for a rollback is no longer needed
        course.roster.dismiss_leavers(all_of_them=True)
        course.ledger.charge("restart" if state in ("requeued", "recovering") else "shutdown")
        course.ledger.file_phases()
        course.ledger.end_outage()
        course.set_state(state, reason)
        course.context.act(Broadcast(Dismiss(f"the run is {state}")))
        course.context.act(Exit())
        course.phase = Phase.DONE
