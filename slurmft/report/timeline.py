"""Goodput and checkpoint age over time, followed in the journal."""

from typing import Any

import msgspec
import numpy as np

from slurmft.history import journal
from slurmft.history.rundir import MALFORMED, RunDir
from slurmft.system import files

PERIODS = 60
SAMPLES_PER_PERIOD = 16
PERIOD_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400)


class _Numbered(msgspec.Struct, gc=False):
    number: int


class _Entry(msgspec.Struct, gc=False):
    """Just what is needed of any entry. Few of two months' `seconds` are ever decoded.

    The fields stay raw, since an entry of another type may mean something else by their names.
    """

    type: str
    at: float
    seconds: msgspec.Raw = msgspec.Raw()
    generation: msgspec.Raw = msgspec.Raw()
    incident: msgspec.Raw = msgspec.Raw()


class Timeline:
    """Owns a position in the journal, and the goodput samples and checkpoint times up to it."""

    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._offsets: dict[int, int] = {}
        self._times: list[float] = []
        self._seconds: list[bytes] = []
        self._checkpointed_at: list[float] = []
        self._generation = 0
        self.generations: dict[int, int] = {}  # the one that each incident happened in

    @files.retrying
    def follow(self) -> None:
        decode = msgspec.json.Decoder(_Entry).decode
        for epoch in self._run.epochs():
            if epoch < max(self._offsets, default=0):
                continue
            path = self._run.journal_file(epoch)
            for line in journal.lines(path, self._offsets.setdefault(epoch, 0)):
                try:
                    self._take(decode(line))
                except MALFORMED as error:
                    raise journal.damaged(path, self._offsets[epoch], error) from None
                self._offsets[epoch] += len(line)

    def _take(self, entry: _Entry) -> None:
        if entry.type == "Progress" and entry.at:
            self._times.append(entry.at)
            self._seconds.append(bytes(entry.seconds))
        elif entry.type == "CheckpointAdded":
            self._checkpointed_at.append(entry.at)
        elif entry.type == "GenerationStarted":
            self._generation = msgspec.json.decode(entry.generation, type=int)
        elif entry.type == "IncidentChanged":
            number = msgspec.json.decode(entry.incident, type=_Numbered).number
            self.generations.setdefault(number, self._generation)

    def periods(self, seconds_now: dict[str, float]) -> dict[str, Any] | None:
        """Each period's seconds by cause, and the greatest age of the newest checkpoint in it."""
        if not self._times:
            return None
        times = np.maximum.accumulate(self._times)  # each launch has another machine's clock
        unjournalled = sum(seconds_now.values()) - sum(self._decode(-1).values())
        began, ended = times[0], times[-1] + max(0.0, unjournalled)
        if ended <= began:
            return None
        span = (ended - began) / PERIODS
        period = next((p for p in PERIOD_SECONDS if p >= span), -(-span // 86400) * 86400)
        edges = np.r_[np.arange(began, ended, period), ended]
        # The entries on both sides of each moment, so that a long outage keeps its own times.
        after = np.searchsorted(times, np.linspace(began, ended, PERIODS * SAMPLES_PER_PERIOD))
        picked = np.unique(np.clip([after - 1, after], 0, len(times) - 1))
        samples = [*map(self._decode, picked), seconds_now]
        totals = {cause: np.array([s.get(cause, 0.0) for s in samples]) for cause in seconds_now}
        # What a later rollback undid was lost when it was done, not when that was found.
        kept = np.minimum.accumulate(totals["useful"][::-1])[::-1]
        totals["lost_work"] += totals["useful"] - kept
        totals["useful"] = kept
        at = np.r_[times[picked], ended]
        seconds = {}
        for cause, total in totals.items():
            rising = np.minimum.accumulate(total[::-1])[::-1]
            seconds[cause] = np.diff(np.interp(edges, at, rising)).round(3).tolist()
        return {"edges": edges.tolist(), "seconds": seconds, "checkpoint_age": self._ages(edges)}

    def _decode(self, index: int) -> dict[str, float]:
        return msgspec.json.decode(self._seconds[index], type=dict[str, float])

    def _ages(self, edges: np.ndarray) -> list[float]:
        """Age peaks at a period's end, or just before a new checkpoint."""
        written = np.sort(np.r_[edges[0], self._checkpointed_at])
        moments = np.sort(np.r_[edges[1:], written[(written > edges[0]) & (written < edges[-1])]])
        ages = moments - written[np.searchsorted(written, moments) - 1]
        return np.maximum.reduceat(ages, np.searchsorted(moments, edges[:-1], "right")).tolist()
