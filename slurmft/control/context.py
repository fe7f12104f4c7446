"""How any part of the machine reads the time, writes to the journal, and acts."""

from typing import Any

from msgspec.structs import asdict, replace

from slurmft.config import Config
from slurmft.control.decisions import Verdict
from slurmft.control.events import Action, Journal
from slurmft.history.entries import AnyEntry, Incident, IncidentChanged, Noted, Progress
from slurmft.history.record import RunRecord


class Context:
    """Owns the time of the current event, and the actions that it has led to so far."""

    def __init__(self, config: Config, record: RunRecord, now: float) -> None:
        self.config = config
        self.record = record
        self.now = now
        self._actions: list[Action] = []

    def act(self, *actions: Action) -> None:
        self._actions += actions

    def take_actions(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def journal(self, entry: AnyEntry) -> None:
        """Changes the record. The shell stores the entry before it acts on this event."""
        self.record.apply(entry)
        self.act(Journal(entry))

    def write_progress(self, step: int | None = None, total_steps: int | None = None) -> None:
        """Journals the accounts so far, with the run's step or total if that is news."""
        record = self.record
        at, step = record.accounted_until or 0.0, record.step if step is None else step
        self.journal(Progress(at, step, dict(record.seconds), total_steps))

    def open_incident(self, verdict: Verdict, **fields: Any) -> int:
        """Returns the new incident's number."""
        number, fields = len(self.record.incidents), asdict(verdict) | fields
        incident = Incident(number=number, step=self.record.step, detected_at=self.now, **fields)
        self.journal(IncidentChanged(self.now, incident))
        return number

    def note_incident(self, verdict: Verdict) -> None:
        """Journals an incident that training did not stop for, and that is over already."""
        self.open_incident(verdict, recovered_at=self.now)

    def amend_incident(self, number: int, **changes: object) -> None:
        incident = replace(self.record.incidents[number], **changes)
        if incident != self.record.incidents[number]:
            self.journal(IncidentChanged(self.now, incident))

    def note(self, host: str, summary: str, evidence: str) -> None:
        """Journals an observation that calls for no action, once for each host."""
        if self.record.has_room_to_note(host, summary):
            self.journal(Noted(self.now, host, summary, evidence))
