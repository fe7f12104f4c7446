"""When to tell a person: a pure function of the run's tables, what was said before, and the time.

To avoid floods, news is put off and merged. Only a condition that clears meanwhile goes unsaid.
"""

from copy import deepcopy
from itertools import pairwise
from typing import Literal, NamedTuple

from msgspec import Struct

from slurmft.history.actions import is_spare
from slurmft.history.entries import Incident
from slurmft.history.record import RunRecord
from slurmft.report import attention, remedies
from slurmft.report.actions import actions_by_incident
from slurmft.report.attention import SPIKE_KINDS, SPIKE_WINDOW_SECONDS, Problem
from slurmft.report.subject import Subject
from slurmft.report.text import NOTHING_NEEDED, duration, quote

PAGE_GAP_SECONDS = 3600.0  # between pages of one kind
DIGEST_GAP_SECONDS = 600.0
DIGEST_LINES = 5


class Alert(Struct, frozen=True):
    level: Literal["page", "info"]
    kind: str
    text: str
    at: float


class Memory(Struct, kw_only=True):
    incidents_seen: int | None = None
    unreported: list[int] = []  # incidents whose recovery is still to be told
    spike: int | None = None  # a repeat that is still to be paged
    raised: list[str] = []  # conditions that were paged, and have not cleared
    said_at: dict[str, float] = {}
    failed_launch: float | None = None


class Moment(NamedTuple):
    now: float
    launched_at: float  # also tells one launch from another
    last: bool = False  # the launch has ended, so nothing can be put off


def review(
    memory: Memory, record: RunRecord, moment: Moment, subject: Subject
) -> tuple[Memory, list[Alert]]:
    memory = deepcopy(memory)
    alerts: list[Alert] = []

    def say(level: Literal["page", "info"], kind: str, text: str) -> None:
        memory.said_at[kind] = moment.now
        alerts.append(Alert(level, kind, text, moment.now))

    def page(problem: Problem) -> None:
        say("page", problem.kind, f"{problem.summary}\n{quote(problem.advice)}")

    def may_say(kind: str, gap_seconds: float) -> bool:
        # abs: a clock that was set back must not silence us.
        return kind not in memory.said_at or abs(moment.now - memory.said_at[kind]) >= gap_seconds

    _take_in(memory, record.incidents, moment.launched_at)
    recovered = [i for n in memory.unreported if (i := record.incidents[n]).recovered_at]
    if recovered and (moment.last or may_say("recovered", DIGEST_GAP_SECONDS)):
        say("info", "recovered", _digest(recovered, record, subject))
        memory.unreported = [n for n in memory.unreported if not record.incidents[n].recovered_at]

    if record.state == "failed":  # one page is enough, and it gives the reason
        if memory.failed_launch != moment.launched_at:
            page(attention.failure(record, subject))
        memory.failed_launch, memory.spike = moment.launched_at, None
        return memory, alerts

    if memory.spike is not None and (
        moment.last or (_is_settled(record, memory.spike) and may_say("spikes", PAGE_GAP_SECONDS))
    ):
        page(attention.repeated_spike(record.incidents[memory.spike], subject))
        memory.spike = None

    if record.state not in ("stopped", "completed"):
        spares = attention.lack_of_spares(record, subject)
        checkpoint = attention.lack_of_checkpoint(record, subject, moment.now, moment.launched_at)
        for kind, problem in (("spares", spares), ("checkpoint", checkpoint)):
            if problem and kind not in memory.raised and may_say(kind, PAGE_GAP_SECONDS):
                page(problem)
                memory.raised.append(kind)
            elif not problem and kind in memory.raised:
                memory.raised.remove(kind)
                if relief := _relief(kind, record, memory.said_at[kind]):
                    say("info", f"{kind}_cleared", relief)
    return memory, alerts


def _take_in(memory: Memory, incidents: list[Incident], launched_at: float) -> None:
    seen = memory.incidents_seen
    # Alerts that are turned on in the middle of a run do not tell its whole past.
    new = [
        incident.number
        for incident in incidents[seen:]
        if seen is not None or (incident.recovered_at or launched_at) >= launched_at
    ]
    memory.incidents_seen = len(incidents)
    # A host that lost power may have taken the journal's last lines with it.
    memory.unreported = [n for n in memory.unreported if n < len(incidents)]
    if memory.spike is not None and memory.spike >= len(incidents):
        memory.spike = None
    # What was over as soon as it was seen is no recovery.
    memory.unreported += [n for n in new if incidents[n].recovered_at != incidents[n].detected_at]
    for first, second in pairwise(i for i in incidents if i.kind in SPIKE_KINDS):
        if second.number in new and second.detected_at - first.detected_at <= SPIKE_WINDOW_SECONDS:
            memory.spike = second.number


def _is_settled(record: RunRecord, number: int) -> bool:
    """A spike's skip may yet be withdrawn, until the run is well past where the spike was."""
    incident = record.incidents[number]
    margin = sum(count for _, count in incident.skipped) if incident.kind == "loss_spike" else 0
    return not margin or record.step > incident.step + margin


def _relief(kind: str, record: RunRecord, paged_at: float) -> str:
    """Empty if the condition has lapsed without being mended, as when a new launch begins."""
    if kind == "spares":
        has_spare = any(map(is_spare, record.hosts.values()))
        return "The run has a spare again." if has_spare else ""
    newest = next(iter(record.usable_checkpoints()), None)
    if newest and newest.created_at >= paged_at:
        return f"There is a new checkpoint, of step {newest.id.step:,}."
    return ""


def _digest(incidents: list[Incident], record: RunRecord, subject: Subject) -> str:
    actions, lines = actions_by_incident(record), []
    for incident in incidents[-DIGEST_LINES:]:
        what = f"{incident.kind} at step {incident.step:,}: {quote(incident.summary)}"
        done = quote(
            "; ".join([*actions[incident.number], f"{duration(incident.lost_seconds)} lost"])
        )
        advice = remedies.for_incident(incident, record, subject) or NOTHING_NEEDED
        lines.append(f"{what}; {done}. {quote(advice)}")
    if len(incidents) == 1:
        return f"Recovered from {lines[0]}"
    lost = duration(sum(incident.lost_seconds for incident in incidents))
    newest = "".join(f"\n- {line}" for line in lines)
    return f"Recovered from {len(incidents)} incidents, {lost} lost. The newest:{newest}"
