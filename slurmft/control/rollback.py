"""Taking the run back to before its numbers went wrong.

The journal has the new detours and the step to go back to before anything is done, so a run that is
killed on the way still ends up where it would have.
"""

from slurmft.control.course import Course
from slurmft.control.trouble import Verdict
from slurmft.history.entries import RewindChosen
from slurmft.protocol.overrides import ScheduleOverrides

FLURRY_STEPS = 1000
MAX_IN_A_FLURRY = 10


def can_reach(course: Course, step: int) -> bool:
    record = course.record
    first = record.first_checkpoint_step
    return (
        first is None or step < first or any(c.id.step <= step for c in record.usable_checkpoints())
    )


def give_up(course: Course, verdict: Verdict) -> None:
    """With nowhere to go back to, nothing is abandoned: a person can still choose."""
    course.end("failed", f"{verdict.summary}, and no checkpoint from before that is left")


def go_back(course: Course, step: int, detours: ScheduleOverrides | None = None) -> None:
    """To the newest restore point up to `step`. The caller halts the workers."""
    record = course.record
    if record.rewind_step is not None:
        step = min(step, record.rewind_step)
    chosen = RewindChosen(course.context.now, max(step, 0), False, detours or record.detours)
    course.context.journal(chosen)


def tries_at(course: Course, onset: int) -> int:
    """How often the run has gone back without getting clear of this step."""
    reach = course.config.numerics.spike_patience_steps
    return sum(abs(step - onset) <= reach for step in course.record.rollbacks)


def detour(course: Course, verdict: Verdict, first: int, last: int, may_cool: bool) -> Verdict:
    """Goes back to before `first`, and then around the steps to `last`, unless that has been tried.

    Returns the verdict with what was done.
    """
    numerics, record = course.config.numerics, course.record
    first = max(first, 1)
    tries = tries_at(course, last)
    flurry = sum(step > last - FLURRY_STEPS for step in record.rollbacks)
    if tries >= numerics.max_rollbacks or flurry >= MAX_IN_A_FLURRY:
        go_back(course, first - 1)
        summary = f"{verdict.summary}, again after {max(tries, flurry)} rollbacks"
        course.end("failed", f"{summary}; it needs a person, and will resume before step {first}")
        return verdict._replace(summary=summary)
    if may_cool and numerics.on_spike == "lower-lr":
        factor = numerics.lower_lr_factor ** (tries + 1)
        steps = last - first + 1 + numerics.lower_lr_steps
        detours, skipped = record.detours.cooling(first, steps, factor), ()
        done = f"steps {first} to {first + steps - 1} get {factor:g} of the learning rate"
    else:
        span = record.detours.batches_of(first, last)
        detours, skipped = record.detours.skipping([span]), (span,)  # type: ignore[assignment]
        done = f"batch {span[0]} is skipped"
        if span[1] > 1:
            done = f"batches {span[0]} to {sum(span) - 1} are skipped"
    course.context.journal(RewindChosen(course.context.now, first - 1, False, detours, last))
    return verdict._replace(summary=f"{verdict.summary}; {done}", skipped=skipped)
