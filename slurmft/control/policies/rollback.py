"""Taking the run back to before its numbers went wrong, and around the steps that did it."""

from msgspec.structs import replace

from slurmft.control.context import Context
from slurmft.control.decisions import RestartNow, Rollback, Verdict
from slurmft.history.record import RunRecord

BURST_STEPS, MAX_IN_A_BURST = 1000, 10  # more rollbacks than this in so many steps need a person


def can_reach(record: RunRecord, step: int) -> bool:
    """Whether the run can go back to this step or before it, if need be to its very start."""
    first = record.first_checkpoint_step
    return (
        first is None or step < first or any(c.id.step <= step for c in record.usable_checkpoints())
    )


def go_around(
    context: Context, verdict: Verdict, first: int, last: int, may_cool: bool
) -> RestartNow:
    """Goes back to before `first`, and skips the batches up to `last` or lowers their rate."""
    numerics, record = context.config.numerics, context.record
    first = max(first, 1)
    tries = sum(abs(step - last) <= numerics.spike_patience_steps for step in record.rollbacks)
    burst = sum(step > last - BURST_STEPS for step in record.rollbacks)
    if tries >= numerics.max_rollbacks or burst >= MAX_IN_A_BURST:
        summary = f"{verdict.summary}, again after {max(tries, burst)} rollbacks"
        fail = f"{summary}; it needs a person, and will resume before step {first}"
        return RestartNow(
            replace(verdict, summary=summary), rollback=Rollback(first - 1), fail=fail
        )
    if may_cool and numerics.on_spike == "lower-lr":
        factor = numerics.lower_lr_factor ** (tries + 1)
        steps = last - first + 1 + numerics.lower_lr_steps
        overrides = record.overrides.cooling(first, steps, factor)
        done = f"steps {first} to {first + steps - 1} get {factor:g} of the learning rate"
    else:
        span = record.overrides.batches_of(first, last)
        overrides, verdict = record.overrides.skipping([span]), replace(verdict, skipped=(span,))
        done = f"batch {span[0]} is skipped"
        if span[1] > 1:
            done = f"batches {span[0]} to {sum(span) - 1} are skipped"
    verdict = replace(verdict, summary=f"{verdict.summary}; {done}")
    return RestartNow(verdict, rollback=Rollback(first - 1, overrides, bad_step=last))


def withdraw(context: Context, failure: RestartNow, last: int) -> RestartNow:
    """Adds to a failure that the attempts to get around this spike are taken back.

    The loss rose without those batches too, so they did not cause it.
    """
    record, patience = context.record, context.config.numerics.spike_patience_steps
    futile = []
    for attempt in reversed(record.attempts):
        if attempt.bad_step < last - patience:  # The run got past that one.
            break
        futile.append(attempt)
    steps = [attempt.rollback_step for attempt in futile]
    step = min([*steps, failure.rollback.step] if failure.rollback else steps, default=0)
    if not futile or not can_reach(record, step):
        return failure
    overrides = futile[-1].overrides_before
    for incident in record.incidents:
        if any(overrides.skipping([span]) != overrides for span in incident.skipped):
            summary = f"{incident.summary}, which was withdrawn"
            context.amend_incident(incident.number, summary=summary, skipped=(), skipped_samples=[])
    assert failure.verdict
    fail = (
        f"{failure.verdict.summary}. Going around it did not help, so the schedule is as it was "
        f"before, and the run will resume before step {step + 1}. It needs a person: if the rise "
        "is harmless, resume with numerics.on_spike=record; if not, skip more or lower the rate"
    )
    return replace(failure, rollback=Rollback(step, overrides), fail=fail)
