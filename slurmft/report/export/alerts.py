"""Applies the rules to the run, and delivers what they say.

An alert is saved with the memory of having raised it, and leaves a channel's queue once that has
taken it. So only a kill between a delivery and the save repeats one.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import field

from slurmft.errors import Error
from slurmft.history.journal import read_record
from slurmft.history.record import LIVE_STATES, RunRecord
from slurmft.history.rundir import RunDir
from slurmft.report.export import state
from slurmft.report.export.channels import Undelivered, post_to_webhook, run_command
from slurmft.report.export.rules import Alert, Memory, Moment, review
from slurmft.report.export.watch import Watch
from slurmft.report.subject import Subject, typed
from slurmft.report.text import printable
from slurmft.system import files

MAX_QUEUED = 20
MAX_ATTEMPTS = 100  # about eight hours; an alert that is refused for good must not block the rest
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 300.0
IDLE_SECONDS = 0.1
Send = Callable[[Watch, Alert], None]
log = logging.getLogger(__name__)


class Saved(state.State):
    memory: Memory = field(default_factory=Memory)
    queues: dict[str, list[Alert]] = field(default_factory=dict)


class Outbox:
    """Owns each channel's queue of alerts and the rules' memory, which are saved together."""

    def __init__(self, run: RunDir, channels: list[str]) -> None:
        self._file = state.path(run, "alerts")
        self._saved = state.load(self._file, Saved)
        self._saved.queues = {name: self._saved.queues.get(name, []) for name in channels}
        self._lock = threading.Lock()
        self.closed = threading.Event()  # no more will be added

    @property
    def memory(self) -> Memory:
        return self._saved.memory

    def add(self, memory: Memory, alerts: list[Alert]) -> None:
        with self._lock:
            self._saved.memory = memory
            for queue in self._saved.queues.values():
                queue += alerts
                while len(queue) > MAX_QUEUED:
                    queue.remove(min(queue, key=lambda alert: alert.level == "page"))
            self._save()

    def first(self, channel: str) -> Alert | None:
        with self._lock:
            return max(self._saved.queues[channel], key=lambda a: a.level == "page", default=None)

    def remove(self, channel: str, alert: Alert) -> None:
        with self._lock, suppress(ValueError):  # newer ones may have pushed it out
            self._saved.queues[channel].remove(alert)
            self._save()

    def _save(self) -> None:
        with suppress(OSError), files.no_retry():  # A failing disk is when alerts matter most.
            state.save(self._file, self._saved)


def _channels(watch: Watch) -> dict[str, Send]:
    settings = watch.config.alerts
    channels: dict[str, Send] = {"webhook": post_to_webhook} if settings.webhook_from else {}
    return channels | ({"command": run_command} if settings.command else {})


def page(watch: Watch, text: str) -> None:
    """Tells of a failure at once, for a launch that has no directory to keep a queue in."""
    for name, send in _channels(watch).items():
        try:
            send(watch, Alert("page", "failed", printable(text), time.time()))
        except (Error, OSError) as error:
            log.warning("the %s never took the last alert: %s", name, error)


def serve(watch: Watch) -> None:
    settings, channels = watch.config.alerts, _channels(watch)
    launch = watch.run.launch()
    limit_seconds = settings.max_checkpoint_age_hours * 3600
    subject = Subject(
        typed(watch.run),
        is_script=bool(launch.script),
        max_checkpoint_age_seconds=limit_seconds,
        refills=watch.config.cluster.refill,
    )
    outbox = Outbox(watch.run, list(channels))
    couriers = [
        threading.Thread(target=_deliver, args=(watch, outbox, name, send), daemon=True)
        for name, send in channels.items()
    ]
    for courier in couriers:
        courier.start()
    try:
        for last in watch.rounds():
            if record := _look(watch.run, last):
                moment = Moment(time.time(), launch.launched_at, last)
                memory, alerts = review(outbox.memory, record, moment, subject)
                if memory != outbox.memory:
                    outbox.add(memory, alerts)
    finally:
        outbox.closed.set()
        for courier in couriers:
            courier.join()


def _look(run: RunDir, last: bool) -> RunRecord | None:
    """Reads the record. Returns None while it still shows the previous launch's state."""
    has_begun = any(files.status_of(run.journal_file(e)).st_size for e in run.epochs()[-1:])
    if not has_begun and not last:
        return None
    record = read_record(run)
    shrinks = record.exit_plan is not None and record.exit_plan[0] == record.state == "recovering"
    if last and not (has_begun and (record.state not in LIVE_STATES or shrinks)):
        record.state = "failed"
        record.reason = "the controller could not go on; the same command resumes the run"
    return record


def _deliver(watch: Watch, outbox: Outbox, channel: str, send: Send) -> None:
    failures, failed_at, asked_seconds = 0, 0.0, 0.0
    while watch.seconds_left() > 0:
        closed, alert = outbox.closed.is_set(), outbox.first(channel)
        # Only the last alerts are worth waiting for; after an error, `serve` is called again.
        if closed and (alert is None or not watch.ended.is_set()):
            return
        backoff = FIRST_RETRY_SECONDS * (1 if watch.ended.is_set() else 2 ** (failures - 1))
        wait_seconds = min(max(backoff, asked_seconds), MAX_RETRY_SECONDS) if failures else 0
        if alert is None or time.monotonic() - failed_at < wait_seconds:
            time.sleep(IDLE_SECONDS)
            continue
        try:
            if watch.is_replaced():  # the other exporter has taken the queue up
                return
            send(watch, alert)
        except (Error, OSError) as error:
            failures, failed_at = failures + 1, time.monotonic()
            asked_seconds = error.wait_seconds if isinstance(error, Undelivered) else 0.0
            if failures == 1:
                log.warning("an alert waits to be tried again on the %s: %s", channel, error)
            if failures < MAX_ATTEMPTS:
                continue
            log.warning("the %s never took this alert: %s", channel, alert.text)
        failures = 0
        outbox.remove(channel, alert)
