"""The shell around the state machine: it feeds in events and the time, and carries actions out."""

import asyncio
import gc
import logging
import math
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal, Protocol

import msgspec

from slurmft.checkpoint.repository import Repository
from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control.hosts.placement import Allocation
from slurmft.control.launch_journal import is_behind
from slurmft.control.machine import Machine
from slurmft.control.policies.repeats import Seen
from slurmft.control.policies.spikes import point
from slurmft.control.process import on_written
from slurmft.control.process.server import Server, make_room
from slurmft.control.snapshots.uploads import is_milestone
from slurmft.data.skipped_samples import write_skipped
from slurmft.errors import CorruptError, Error, OwnershipError
from slurmft.health.spikes import HISTORY_STEPS
from slurmft.history.branches import last_step, recent_rows
from slurmft.history.entries import (
    AnyEntry,
    Checked,
    CheckpointRecord,
    GenerationStarted,
    Incident,
    IncidentChanged,
    Resumed,
)
from slurmft.history.journal import JournalWriter, read_record
from slurmft.history.lease import is_held
from slurmft.history.metrics import FINGERPRINT, MetricsWriter, row
from slurmft.history.record import RunRecord
from slurmft.history.requests import Inbox, Restart
from slurmft.history.rundir import RunDir, Settings, read_json
from slurmft.protocol.messages import Pulse
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.system import files
from slurmft.system.threads import in_thread

TICK_SECONDS = 0.1
PULSE_SECONDS = 1.0
# A bigger summary is written less often, and none more often than every TICK_SECONDS.
SUMMARY_SECONDS_PER_HOST = 0.001
CLEAN_UP_SECONDS = 60.0
WARNING_SECONDS = 600.0
log = logging.getLogger(__name__)
Mode = Literal["launch", "adopt", "rescue"]


def _tune_interpreter() -> None:
    """Keeps the event loop responsive while a commit makes a million objects in a thread."""
    gc.freeze()
    # With the default threshold, a commit spends most of its time collecting garbage.
    gc.set_threshold(50_000)
    # The event loop waits this long for the GIL after each system call.
    sys.setswitchinterval(0.0001)


class UnrecordedError(Error):
    """The launch has ended, and the journal does not say how."""


class Observer(Protocol):
    def on_entry(self, entry: AnyEntry, record: RunRecord) -> None: ...
    def on_step(self, values: dict[str, Any], record: RunRecord) -> None: ...


class Controller:
    """Owns one epoch's I/O: the server, the journal, the metrics, the inbox and the commits.

    Every write follows a look at the lease. While the run directory fails, the lease is unknown, so
    entries, rows and answers wait in memory, and the workers go on training.
    """

    def __init__(
        self,
        run: RunDir,
        epoch: int,
        token: str,
        observer: Observer,
        tell_supervisor: Callable[[ev.ToSupervisor], None],
    ) -> None:
        launch = run.launch()
        self._run = run
        self._config = config = Config.load(launch.config_file)
        self._epoch, self._token = epoch, token
        self._observer = observer
        self._tell_supervisor = tell_supervisor
        self._allocation = read_json(run.allocation_file, Allocation)
        make_room(len(self._allocation.domains))
        self._inbox = Inbox(run)
        self._settings = run.info().settings or Settings(values={})
        self._identity = run.info().identity | {"settings": self._settings.for_checkpoints()}
        self._repository = Repository(run.checkpoint_uri(config.checkpoint.uri), token=launch.claim)
        self._repository.store.keep_one_connection()
        # The wall clock may jump, so it is read once and a steady one counts from there.
        self._clock_offset = time.time() - time.monotonic()
        rows = []
        with suppress(OSError):  # Without its metrics, the spike detector starts afresh.
            rows = recent_rows(run, HISTORY_STEPS)
        history = [point(old["step"], old) for old in rows]
        changed_at = max((change.at for change in self._settings.changes), default=0.0)
        seen = [
            Seen(old["step"], int(old[FINGERPRINT]), old.get("loss"))
            for old in rows
            if isinstance(old.get(FINGERPRINT), int) and (old.get("time") or 0.0) >= changed_at
        ]
        self._machine = Machine(
            config,
            read_record(run),
            self._allocation,
            not launch.script,
            self._now(),
            history,
            seen,
        )
        self._journal = JournalWriter(run, epoch)
        self._metrics = MetricsWriter(run)
        self._server = Server(launch.secret, epoch, self.post)
        self._pruning, self._reconciling = asyncio.Lock(), asyncio.Lock()
        self._on_written = on_written.OnWritten(
            config.checkpoint, run, self._repository, lambda *note: self.post(ev.Remarked(*note))
        )
        self._last_prune: ev.Prune | None = None
        self._signalled = asyncio.Event()  # A signal has asked the launch to end.
        self._jobs: set[asyncio.Task[None]] = set()
        self._builtin = not launch.script
        self._located: set[int] = set()
        self._asked: set[str] = set()
        self._answers: list[ev.Answer] = []  # not written yet
        self._warned_at = -math.inf
        self._finished = self._observer_failed = False

    async def run(self, mode: Mode, ip: str, on_begun: Callable[[], None]) -> None:
        """Runs until the machine ends the launch."""
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        _tune_interpreter()
        self._carry_out(self._begin(mode))
        if mode == "launch":  # A successor that had not read of the launch could not adopt it.
            self._carry_out(self._machine.note_changes(self._settings.changes))
            with self._disk():
                files.when_writable(self._journal.flush)
        await self._take_requests()  # A restart request may have been waiting for this launch.
        url = await self._server.start(ip)
        loops = (self._tick(), self._pulse(url), self._read_inbox(), self._summarise())
        chores = [self._spawn(loop) for loop in loops]
        commands = self._spawn(self._on_written.serve())
        try:
            on_begun()
            await self._ended
            if pending := self._jobs - {*chores, commands}:
                await asyncio.wait(pending, timeout=CLEAN_UP_SECONDS)
            await self._await_commands()
            self._finished = True
            await asyncio.wait(chores)
        finally:
            commands.cancel()
            await asyncio.wait([commands], timeout=CLEAN_UP_SECONDS)
            await self._server.close()
        self._write_last()

    async def _await_commands(self) -> None:
        """Lets checkpoint.on_written catch up, unless a later launch is sure to do that."""
        state, idle = self._machine.record.state, self._on_written.is_idle
        if not self._config.checkpoint.on_written or state in ("requeued", "recovering"):
            return
        if not idle.is_set():
            log.warning("waiting for checkpoint.on_written; Ctrl-C leaves it to the next launch")
        self._signalled.clear()
        waits = [asyncio.ensure_future(event.wait()) for event in (idle, self._signalled)]
        limit = None if state == "completed" else self._config.health.stop_seconds
        await asyncio.wait(waits, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        for wait in waits:
            wait.cancel()
        if state == "completed" and self._last_prune:  # Retention had to spare what was held.
            await asyncio.wait(
                [self._spawn(self._prune(self._last_prune))], timeout=CLEAN_UP_SECONDS
            )

    def _begin(self, mode: Mode) -> list[ev.Action]:
        if mode != "launch":
            record = self._machine.record
            step = last_step(self._run, record.generation)
            step = record.resume_step if step is None else step
            self._metrics.begin(record.generation, step)
            if mode == "adopt":
                return self._machine.adopt(step)
            return self._machine.rescue(step, self._allocation.batch_host)
        repository = self._repository
        found, marks = repository.checkpoints(), repository.marks()
        generation, deleted = repository.newest_generation(), marks.having("deleted")
        repository.check_claim()
        stored = [CheckpointRecord.of(c.id, c.uri, c.created_at, marks.branch(c.id)) for c in found]
        return self._machine.launch(stored, generation, self._read_newest(stored), deleted)

    def _read_newest(self, stored: list[CheckpointRecord]) -> ScheduleOverrides:
        """For a journal that is behind: returns the newest one's overrides, and sets `checked`."""
        record = self._machine.record
        for checkpoint in reversed(stored if is_behind(record, stored) else []):
            with suppress(CorruptError, msgspec.ValidationError):
                if not checkpoint.abandoned:
                    identity = self._repository.manifest(checkpoint.id).identity or {}
                    checkpoint.checked = msgspec.convert(identity.get("checked"), Checked | None)
                    return msgspec.convert(identity.get("detours", {}), ScheduleOverrides)
        return record.overrides

    def post(self, event: ev.Event) -> None:
        if isinstance(event, ev.StopRequested):
            self._signalled.set()
        try:
            self._carry_out(self._machine.handle(event, self._now()))
        except Exception as error:
            self._abort(error)

    def _carry_out(self, actions: list[ev.Action]) -> None:
        record = self._machine.record
        self._store(actions)
        for action in actions:
            match action:
                case ev.Send():
                    self._server.send(action.host, action.order)
                case ev.SendEach():
                    for host in action.hosts:
                        self._server.send(host, action.order_for(host))
                case ev.Broadcast():
                    self._server.broadcast(action.order)
                case ev.Journal():
                    if isinstance(action.entry, IncidentChanged):
                        self._locate_once(action.entry.incident)
                    with self._shown():
                        self._observer.on_entry(action.entry, record)
                case ev.Relayed():
                    self._tell_supervisor(action)
                case ev.Measure():
                    with self._shown():
                        self._observer.on_step(row(action.step, self._now()), record)
                case ev.Commit():
                    self._spawn(self._commit(action))
                case ev.Reconcile():
                    self._spawn(self._reconcile(action))
                case ev.Prune():
                    self._last_prune = action
                    self._spawn(self._prune(action))
                case ev.Discard():
                    self._spawn(self._discard(action))
                case ev.Exit():
                    self._ended.set_result(None)

    def _store(self, actions: list[ev.Action]) -> None:
        """Writes down what the machine has decided, before any of it is carried out."""
        stored = [a for a in actions if isinstance(a, ev.Journal | ev.Measure | ev.Answer)]
        must_wait = False
        for action in stored:
            match action:
                case ev.Journal(entry=entry):
                    self._journal.add([entry])
                    # A successor that had not read of a generation could not use its snapshots.
                    must_wait |= isinstance(entry, GenerationStarted)
                    if isinstance(entry, Resumed):
                        self._metrics.begin(self._machine.record.generation, entry.step)
                case ev.Measure():
                    self._metrics.add(row(action.step, self._now()))
                case ev.Answer():
                    self._answers.append(action)
        if stored:
            with self._disk(), nullcontext() if must_wait else files.no_retry():
                self._flush()

    @files.retrying
    def _flush(self, sync: bool = False) -> None:
        self._check_lease()
        self._journal.flush()
        while self._answers:
            answer = self._answers[0]
            self._inbox.answer(answer.name, answer.accepted, answer.text)
            del self._answers[0]
        self._metrics.flush(sync)

    def _write_last(self) -> None:
        """The launcher learns from the journal how the run ended, so this waits for room."""
        record = self._machine.record
        with self._disk():
            files.when_writable(lambda: self._flush(sync=True))
        try:
            with files.no_retry():
                self._check_lease()
                summary = self._journal.summary(record)
        except OSError as error:
            raise UnrecordedError(
                f"the run is {record.state} at step {record.step:,} ({record.reason}), but its "
                f"journal cannot be written: {error}. Mend that, and run the same command again"
            ) from None
        with self._disk():
            files.replace_file(self._run.summary_file, summary, only_if=self._is_held)

    async def _until_lease_is_confirmed(self) -> None:
        """Flushes the journal and confirms the lease. Every change to the store waits for this."""
        while True:
            with self._disk(), files.no_retry():
                self._flush(sync=True)
            # A full run directory must not delay a checkpoint.
            with self._disk(), files.no_retry():
                return self._check_lease()
            await asyncio.sleep(PULSE_SECONDS)

    async def _commit(self, action: ev.Commit) -> None:
        await self._until_lease_is_confirmed()
        identity = self._identity | msgspec.to_builtins(
            {"detours": action.overrides, "checked": action.checked}
        )
        record, every_steps = self._machine.record, self._config.checkpoint.keep_every_steps
        is_pinned = is_milestone(record, action.id, every_steps)
        kinds = {"pinned": "checkpoint.keep_every_steps"} if is_pinned else {}
        if self._on_written.admits(action.id, is_pinned or bool(record.exit_plan)):
            kinds[on_written.HOLD] = on_written.NAME
        try:
            done = await in_thread(
                self._repository.commit, action.id, action.parts, identity, kinds
            )
        except Error as error:
            self.post(ev.CommitFailed(action.attempt, str(error)))
        else:
            if on_written.HOLD in kinds:
                self._on_written.add(action.id)
            self.post(ev.Committed(action.attempt, action.id, done.uri))

    async def _reconcile(self, action: ev.Reconcile) -> None:
        async with self._reconciling:
            await self._until_lease_is_confirmed()
            asked = action.branches, action.known, action.last
            plan = self._machine.record.exit_plan
            try:
                deleted, missing = await in_thread(self._repository.reconcile, *asked)
                if action.last and plan and plan[0] == "completed" and action.last not in missing:
                    await in_thread(self._repository.keep, action.last, "pinned")
            except Error as error:
                taken_over = isinstance(error, OwnershipError)
                self.post(ev.ReconcileFailed(action.number, str(error), taken_over))
            else:
                self.post(ev.Reconciled(action.number, deleted, missing))

    async def _prune(self, action: ev.Prune) -> None:
        keep = self._config.checkpoint
        async with self._pruning:
            await self._until_lease_is_confirmed()
            try:
                deleted = await in_thread(
                    self._repository.prune,
                    keep.keep_last,
                    keep.keep_daily,
                    action.protect,
                    action.unusable,
                )
            except Error as error:
                log.warning("old checkpoints stay until the next one is written: %s", error)
                return
        if deleted:
            self.post(ev.Pruned(deleted))

    def _locate_once(self, incident: Incident) -> None:
        async def locate() -> None:
            with suppress(Error, OSError):  # the incident still names the batches
                overrides = self._machine.record.overrides
                samples = await in_thread(
                    write_skipped, self._run, self._config, incident, overrides
                )
                self.post(ev.Located(incident.number, samples))

        wanted = self._builtin and incident.skipped and not incident.skipped_samples
        if wanted and incident.number not in self._located:
            self._located.add(incident.number)
            self._spawn(locate())

    async def _discard(self, action: ev.Discard) -> None:
        with suppress(Error):  # The next checkpoint's pruning sweeps up what is left.
            if action.id not in [c.id for c in await in_thread(self._repository.checkpoints)]:
                await self._until_lease_is_confirmed()
                world_size = self._config.parallel.world_size
                await in_thread(self._repository.discard, action.id, world_size)
        self.post(ev.Discarded(action.id))

    async def _tick(self) -> None:
        while not self._finished:
            await asyncio.sleep(TICK_SECONDS)
            self.post(ev.Tick())

    async def _pulse(self, url: str) -> None:
        due = 0.0
        while not self._finished:
            if self._now() >= due:
                due = self._now() + PULSE_SECONDS
                self._tell_supervisor(ev.Alive(url))
                self._server.broadcast(Pulse())
            await asyncio.sleep(TICK_SECONDS)

    async def _read_inbox(self) -> None:
        while not self._finished:
            await asyncio.sleep(2 * TICK_SECONDS)
            await self._take_requests()

    async def _take_requests(self) -> None:
        with self._disk():
            for name, request in await in_thread(self._inbox.pending):
                if name not in self._asked:
                    self._asked.add(name)
                    if name in self._settings.requests and isinstance(request, Restart):
                        request = Restart(request.from_step, request.skips)  # Its keys are in.
                    self.post(ev.Asked(name, request))

    async def _summarise(self) -> None:
        record = self._machine.record
        while not self._finished:
            with self._disk():
                with files.no_retry():
                    self._flush()
                    summary = self._journal.summary(record)
                await in_thread(self._write_summary, summary)
            await asyncio.sleep(max(TICK_SECONDS, SUMMARY_SECONDS_PER_HOST * len(record.hosts)))

    def _write_summary(self, summary: bytes) -> None:
        with files.no_retry():  # After a wait, the summary would be out of date.
            files.replace_file(self._run.summary_file, summary, sync=False, only_if=self._is_held)

    @contextmanager
    def _disk(self) -> Iterator[None]:
        """A full or failing run directory must not stop training."""
        try:
            yield
        except OSError as error:
            if time.monotonic() - self._warned_at > WARNING_SECONDS:
                self._warned_at = time.monotonic()
                log.warning("cannot write to %s; training goes on: %s", self._run.path, error)

    @contextmanager
    def _shown(self) -> Iterator[None]:
        """Nothing that goes wrong in showing the run may end it."""
        try:
            yield
        except Exception:
            if not self._observer_failed:
                log.exception("progress could not be shown; training goes on")
            self._observer_failed = True

    def _is_held(self) -> bool:
        return is_held(self._run, self._epoch, self._token)

    def _check_lease(self) -> None:
        if not self._is_held():
            raise Error(f"another controller has taken over {self._run.path}")

    def _spawn(self, job: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(job)
        self._jobs.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._jobs.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._abort(error)

    def _abort(self, error: BaseException) -> None:
        if not self._ended.done():
            self._ended.set_exception(error)

    def _now(self) -> float:
        return time.monotonic() + self._clock_offset
