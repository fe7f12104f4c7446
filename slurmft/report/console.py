"""What `slurmft run` prints as the run goes."""

import os
import sys
import time
from contextlib import suppress
from typing import Any

from slurmft.errors import Error
from slurmft.history import entries
from slurmft.history.record import RunRecord
from slurmft.history.rundir import RunDir
from slurmft.report import text
from slurmft.report.status import status
from slurmft.report.subject import Subject
from slurmft.system import files

LINE_SECONDS = 1.0


class Console:
    """Owns what has been printed about incidents and hosts, so that nothing is said twice."""

    def __init__(self, known_incidents: int = 0) -> None:
        self._printed_at = float("-inf")
        self._recovered: set[int] = set()
        self._seen = set(range(known_incidents))
        self._reason = ""
        self._host_states: dict[str, str] = {}

    def say(self, line: str) -> None:
        try:
            print(text.printable(f"{time.strftime('%H:%M:%S')}  {line}"), flush=True)
        except OSError:  # the terminal or pipe is gone, which must not end the run
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def on_step(self, values: dict[str, Any], record: RunRecord) -> None:
        notable = "validation_loss" in values or values["step"] == record.total_steps
        if values["time"] - self._printed_at < LINE_SECONDS and not notable:
            return
        self._printed_at = values["time"]
        parts = [text.progress(values["step"], record.total_steps)]
        for name in ("loss", "validation_loss", "grad_norm"):
            if values.get(name) is not None:
                parts.append(f"{name.replace('_', ' ')} {values[name]:.4f}")
        if "tokens" in values:
            parts.append(f"{values['tokens'] / values['step_time_ms'] * 1e3:,.0f} tokens/s")
        parts.append(f"{values['step_time_ms']:,.0f} ms a step")
        self.say("  ".join(parts))

    def on_entry(self, entry: entries.AnyEntry, record: RunRecord) -> None:
        match entry:
            case entries.StateChanged(state="starting" | "running"):
                if entry.reason != self._reason:
                    self.say(f"{entry.state}: {entry.reason}")
                self._reason = entry.reason
            case entries.HostChanged(host=host) if host.reason:
                if self._host_states.get(host.id) != host.state:
                    self._host_states[host.id] = host.state
                    self.say(f"{host.id} is now {host.state}: {host.reason}")
            case entries.Noted() if len(record.notes[entry.summary].hosts) == 1:
                self.say(": ".join(filter(None, ["note", entry.host, entry.summary])))
            case entries.Reconfigured():
                for change in entry.changes:
                    self.say(f"changed: {text.change(change.key, change.old, change.new)}")
            case entries.CheckpointAdded():
                self.say(f"checkpoint of step {entry.checkpoint.id.step:,} written")
            case entries.IncidentChanged(incident=incident):
                known = text.is_progress_known(record)
                if incident.number not in self._seen:
                    self._seen.add(incident.number)
                    when = f" after step {incident.step:,}" if known else ""
                    self.say(f"INCIDENT{when}: {incident.summary}")
                if incident.resumed_step is not None and incident.number not in self._recovered:
                    self._recovered.add(incident.number)
                    cost = text.cost(incident.lost_seconds, known)
                    self.say(f"{text.resumed(incident, record)}, {cost}")

    def summarise(self, record: RunRecord, run: RunDir) -> None:
        subject = Subject()
        with suppress(Error, OSError), files.no_retry():
            subject = Subject.of(run)
        found = status(record, None, subject)
        for problem in found["attention"]:
            problem["evidence"] = ""  # The launch's error has it.
        self.say(f"the run is over\n\n{text.render(found)}")
