"""The controller's state machine: `handle(event, now) -> actions`, with no I/O, clock or chance.

This file only routes. It takes each event to the part that it concerns, and each policy's decision
to `recovery`, which alone changes the phase.
"""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.control import events as ev
from slurmft.control import launch_journal
from slurmft.control.context import Context
from slurmft.control.decisions import StopRun, Verdict
from slurmft.control.generation import Generation
from slurmft.control.goodput import GoodputTracker
from slurmft.control.hosts.placement import Allocation
from slurmft.control.policies.audits import AuditPolicy
from slurmft.control.policies.hardware import HardwarePolicy
from slurmft.control.policies.nans import NanPolicy
from slurmft.control.policies.operator import OperatorPolicy
from slurmft.control.policies.pool import PoolPolicy
from slurmft.control.policies.repeats import RepeatPolicy, Seen
from slurmft.control.policies.replicas import ReplicaPolicy
from slurmft.control.policies.self_tests import SelfTestPolicy
from slurmft.control.policies.spikes import Point, SpikePolicy
from slurmft.control.policies.stragglers import StragglerPolicy
from slurmft.control.recovery import Adopting, Done, Phase, Recovery, Running, Saving, Training
from slurmft.control.shared_state import ControllerState
from slurmft.errors import InputError
from slurmft.history.entries import Change, CheckpointRecord, CheckpointsDeleted
from slurmft.history.record import RunRecord
from slurmft.protocol import messages as msg
from slurmft.protocol.overrides import ScheduleOverrides

STALL_SECONDS = 2.0  # a longer gap between events means that the controller itself stood still
PROGRESS_SECONDS = 60.0


class Machine:
    """Owns every part of the controller. Call `launch`, `adopt` or `rescue` once, then `handle`."""

    def __init__(
        self,
        config: Config,
        record: RunRecord,
        allocation: Allocation,
        builtin: bool,
        now: float,
        history: Iterable[Point] = (),
        seen: Iterable[Seen] = (),
    ) -> None:
        self.record = record
        self._context = Context(config, record, now)
        self._allocation, self._builtin, self._history = allocation, builtin, history
        self._seen, self._progress_at = seen, now

    @property
    def phase(self) -> Phase:
        return self._recovery.phase

    def launch(
        self,
        stored: list[CheckpointRecord],
        generation: int,
        overrides: ScheduleOverrides,
        deleted: Collection[SnapshotId] = (),
    ) -> list[ev.Action]:
        """Starts the run on fresh agents, given what the store holds and has deleted.

        `generation` is the newest in the store, and `overrides` are its newest checkpoint's.
        """
        context, allocation = self._context, self._allocation
        total = context.config.train.steps if self._builtin else None
        known, found = {c.id for c in self.record.checkpoints}, {c.id for c in stored}
        gap = launch_journal.begin(context, allocation, stored, generation, overrides, total)
        self._assemble()
        self._goodput.on_launch(gap)
        if found <= known:  # Otherwise the journal is behind, and has missed some pruning too.
            self._state.reconciler.report_missing(known.difference(found, deleted))
        self._recovery.launch(launch_journal.reason_not_to_start(context, allocation))
        return self._finish_event()

    def note_changes(self, changes: list[Change]) -> list[ev.Action]:
        """Journals how the settings of a launch that has just begun differ from the last one's."""
        launch_journal.journal_changes(self._context, changes)
        return self._context.take_actions()

    def adopt(self, measured_step: int) -> list[ev.Action]:
        """Takes over from a controller that died, leaving its workers running if it can."""
        self._take_over(measured_step)
        summary = "the controller ended, and was started again"
        self._context.note_incident(Verdict("controller", summary))
        self._recovery.adopt()
        return self._finish_event()

    def rescue(self, measured_step: int, batch_host: str) -> list[ev.Action]:
        """Saves and requeues a run whose controller went down with the batch host."""
        self._take_over(measured_step)
        self._recovery.rescue(batch_host)
        return self._finish_event()

    def handle(self, event: ev.Event, now: float) -> list[ev.Action]:
        """Routes one event, and returns what the shell must journal, send and do because of it."""
        state, recovery, monitor = self._state, self._recovery, self._state.monitor
        is_late_news = isinstance(event, ev.Pruned | ev.Located | ev.Remarked)
        if isinstance(recovery.phase, Done) and not is_late_news:
            return []
        if (gap := now - self._context.now) > STALL_SECONDS or monitor.checking_network:
            state.hosts.liveness.excuse(gap)
            recovery.on_stall(gap)
        self._context.now = now
        match event:
            case ev.Received():
                self._on_message(event.host, event.message, event.hosts or (event.host,))
            case ev.Tick():
                self._on_tick()
            case ev.Disconnected():
                recovery.carry_out(monitor.on_disconnected(event.host))
            case ev.HostGone():
                recovery.carry_out(monitor.on_gone(event.host, event.reason, event.evidence))
            case ev.SlurmStepLost():
                recovery.carry_out(*monitor.on_slurm_step_lost(event.hosts, event.evidence))
            case ev.NetworkChecked():
                monitor.on_network_checked(event.interrupted)
            case ev.HostsAllocated():
                recovery.on_hosts_allocated(event.job_id, event.domains)
            case ev.HostsLeaving():
                recovery.carry_out(*self._pool.on_leaving(event))
            case ev.HostsExpected():
                state.hosts.expected = event
            case ev.StopRequested():
                recovery.carry_out(StopRun(event.state, event.reason))
            case ev.Asked():
                self._on_request(event)
            case ev.Committed():
                was_save = event.id in self.record.saves
                state.uploads.on_committed(event)
                recovery.on_committed(was_save)
            case ev.Reconciled():
                state.reconciler.on_reconciled(event)
            case ev.ReconcileFailed():
                recovery.carry_out(state.reconciler.on_failed(event))
            case ev.CommitFailed():
                state.uploads.fail(event.attempt, event.error)
            case ev.Located():
                self._context.amend_incident(event.incident, skipped_samples=event.samples)
            case ev.Remarked():
                self._context.note("", event.summary, event.evidence)
            case ev.Discarded():
                state.uploads.discarding.discard(event.id)
            case ev.Pruned():
                self._context.journal(CheckpointsDeleted(now, event.ids))
        return self._finish_event()

    def _assemble(self) -> None:
        """Builds the parts, which read the record as a launch or an earlier controller left it."""
        self._goodput = goodput = GoodputTracker(self._context)
        self._state = state = ControllerState(self._context, self._allocation, goodput.useful_at)
        state.uses_worker = self._builtin or bool(self.record.checkpoints or self.record.step)
        self._recovery = Recovery(state, self._goodput)
        self._audits = AuditPolicy(state)
        self._self_tests = SelfTestPolicy(state, self._audits)
        self._replicas = ReplicaPolicy(state, self._audits)
        self._repeats = RepeatPolicy(state, self._seen)
        self._spikes = SpikePolicy(state, self._history)
        self._nans = NanPolicy(state)
        self._stragglers = StragglerPolicy(state)
        self._hardware = HardwarePolicy(state)
        self._operator = OperatorPolicy(state)
        self._pool = PoolPolicy(state, self._audits)

    def _take_over(self, measured_step: int) -> None:
        """Whether or not the workers go on, the steps that they have done must be measured."""
        self._assemble()
        state = self._state
        state.hosts.expect_back()
        if self.record.generation:
            self._context.write_progress(measured_step)
            state.generation = Generation(self._context, state.hosts, state.uploads)

    def _finish_event(self) -> list[ev.Action]:
        """Lets the recovery leave a phase that has all it waits for, and returns the actions.

        This is where a halt that every host has answered becomes the next generation.
        """
        if decision := self._audits.undo_disputed(halted=not isinstance(self.phase, Running)):
            self._recovery.carry_out(decision)
        if not isinstance(self._recovery.phase, Running):
            generation = self.record.generation
            self._recovery.advance()
            if self.record.generation != generation:
                self._audits.on_generation()
        if actions := self._context.take_actions():
            self._state.reconciler.on_actions(actions)
        return actions + self._context.take_actions()

    def _on_tick(self) -> None:
        recovery, now = self._recovery, self._context.now
        recovery.carry_out(*self._state.monitor.on_tick())
        recovery.carry_out(*self._pool.on_tick())
        self._state.uploads.on_tick()
        self._state.reconciler.on_tick()
        if now - self._progress_at > PROGRESS_SECONDS:
            self._progress_at = now
            self._context.write_progress()
        if isinstance(recovery.phase, Training):
            self._hardware.check_spares()
            recovery.phase.generation.snapshots.advance()
            self._audits.on_tick()
            recovery.end_if_finished(self._audits.are_open)
        if isinstance(recovery.phase, Training) and not recovery.phase.generation.finished_as:
            recovery.carry_out(*self._pool.admissions())
            recovery.carry_out(self._pool.growth())
        recovery.on_tick()

    def _on_request(self, event: ev.Asked) -> None:
        training = isinstance(self.phase, Training)
        try:
            decision, answer = self._operator.on_request(event.request, training)
        except InputError as error:
            self._context.act(ev.Answer(event.name, False, str(error)))
        else:
            self._recovery.carry_out(decision)
            if answer:
                self._context.act(ev.Answer(event.name, True, answer))

    def _on_message(self, host: str, message: msg.AgentMessage, hosts: Collection[str]) -> None:
        """Routes an agent's message. `hosts` are all those that it speaks for."""
        state, recovery, record = self._state, self._recovery, self.record
        members, phase, generation = state.hosts, recovery.phase, state.generation
        if host not in members.addresses:
            if not members.is_member(host):
                self._context.act(ev.Send(host, msg.Dismiss("this host is cordoned or unknown")))
                return
            if not isinstance(message, msg.Join):
                return  # It comes from an old agent, which is being replaced.
            if self._pool.is_stale(message):
                self._context.act(ev.Send(host, msg.Dismiss("a new agent is being started")))
                return
        members.hear(host)
        match message:
            case msg.Heartbeat():
                pass
            case msg.Halted():
                # What a generation trained on is unknown if the journal has lost it.
                known = [h for h in message.holdings if h[0].generation <= record.generation]
                recovery.on_halted(host, replace(message, holdings=known))
            case msg.Join():
                if message.generation > record.generation and not record.exit_plan:
                    reason = "the journal has lost its last entries; going on from a checkpoint"
                    recovery.carry_out(StopRun("recovering", reason))
                recovery.on_join(message)
                members.join(message)
                if not message.warm:
                    self._context.act(ev.Send(host, msg.Preflight(members.others(host))))
                elif not isinstance(phase, Adopting):
                    self._ask_holdings(host)
            case msg.Checked():
                if host not in members.warm:
                    members.on_checked(host)
                    self._ask_holdings(host)
            case msg.Found(finding=finding):
                running = isinstance(phase, Running)
                recovery.carry_out(self._hardware.on_finding(host, finding, running))
            case msg.HostProbed():
                recovery.carry_out(state.monitor.on_probed(host, message))
            case msg.Signalled():
                self._context.act(ev.Signalled(message.name))
            case msg.Persisted():
                upload = state.uploads.current
                state.uploads.on_persisted(host, message, hosts)
                if message.corrupt and upload and upload.attempt == message.attempt:
                    recovery.on_unwritable(host, upload.id, message.error)
            case msg.Report() if message.generation != record.generation:
                pass
            case msg.CheckpointWanted():
                self._on_save(message)
            case _ if not generation or isinstance(phase, Saving):
                pass
            case msg.StepDone() if generation and message.step > generation.measured_step:
                if reports := generation.steps.add(message.rank, message, message.step, len(hosts)):
                    generation.measured_step = message.step
                    self._on_step(msg.merge_steps(list(reports.values())))
            case msg.Failed():
                state.monitor.on_failed(message.failure)
                recovery.on_failed(host, message.failure)
            case msg.Miscomputed():
                recovery.carry_out(self._self_tests.on_miscomputed(host, message))
            case msg.Flipped():
                recovery.carry_out(*self._self_tests.on_flipped(host, message))
            case msg.Answered() if generation:
                self._self_tests.on_answered(host, message)
                if message.step <= generation.measured_step:  # It is replayed for a new controller.
                    recovery.carry_out(*self._self_tests.judge(message.step))
            case _ if isinstance(phase, Running):
                self._on_report(phase, host, message, hosts)

    def _on_save(self, message: msg.CheckpointWanted) -> None:
        """Records a script's save. It counts during a halt too, as the run may resume after it."""
        uploads, restored = self._state.uploads, self._state.pins.restore_point
        if restored and message.step <= restored.step:  # The state is still the restored one.
            uploads.saves.request(restored)
        else:
            uploads.saves.request(SnapshotId(message.generation, message.step))

    def _ask_holdings(self, host: str) -> None:
        self._context.act(ev.Send(host, msg.Halt(self.record.generation, True, self.record.step)))

    def _on_report(
        self, phase: Running, host: str, message: msg.AgentMessage, hosts: Collection[str]
    ) -> None:
        """Routes news of the running generation. Most of it waits at a barrier for all hosts."""
        state, recovery = self._state, self._recovery
        generation, count = phase.generation, len(hosts)
        match message:
            case msg.Snapshotted():
                if generation.snapshots.on_snapshotted(host, message, count):
                    state.intervals.on_snapshot(message.step)
            case msg.Mirrored():
                generation.snapshots.on_mirrored(host, message, hosts)
            case msg.Spawned():
                state.hosts[host].workers = message.pids
                if generation.reached["fork"].add(host, None, count=count):
                    self._goodput.on_milestone("fork")
                    if not state.uses_worker:
                        recovery.become_training(phase, [])
            case msg.Reached():
                if message.milestone == "build" and not state.uses_worker:
                    state.uses_worker = True
                    self._goodput.on_worker_built()
                if generation.reached[message.milestone].add(host, None, count=count):
                    self._goodput.on_milestone(message.milestone)
            case msg.Restored():
                if found := generation.restored.add(host, message, count=count):
                    recovery.on_restored(phase, list(found.values()))
            case msg.Unrestorable():
                recovery.on_unrestorable(phase, message)
            case msg.LoopEnded():
                recovery.on_loop_ended(phase, message.step)
            case msg.Section():
                recovery.on_section(phase, message)
            case msg.Examined():
                recovery.on_examined(phase, host, message)
            case msg.NotFinite():
                recovery.carry_out(self._nans.on_not_finite(message))
            case msg.Traced():
                if traces := generation.traced.add(host, message, count=count):
                    recovery.carry_out(self._nans.on_traced(traces))
            case msg.Recorded():
                self._audits.on_recorded(host, message, phase.pausing)
                if isinstance(phase, Training):
                    self._audits.assign()
            case msg.Repeated():
                recovery.carry_out(self._audits.on_repeated(host, message))
                if isinstance(recovery.phase, Training):
                    self._audits.assign()
                recovery.end_if_finished(self._audits.are_open)
            case msg.Paused():
                if not phase.pausing:  # The last controller may have told only some hosts to pause.
                    recovery.halt_after_step()
                if steps := generation.paused.add(host, message.step, count=count):
                    stop = msg.StopAt(max(steps.values()), recovery.may_stop_in_place())
                    self._context.act(ev.Broadcast(stop))
            case msg.Rewind():
                if generation.rewinding.add(host, message.step, message.step, count):
                    generation.rewind_to = message.step
                    recovery.rewind_when_saved()
            case msg.Finished():
                if stopped := generation.finished.add(host, message.stopped, count=count):
                    recovery.on_finished(phase, any(stopped.values()))
                    recovery.end_if_finished(self._audits.are_open)

    def _on_step(self, step: msg.StepDone) -> None:
        """Takes a step that every rank has completed to the accounts, recovery and policies."""
        recovery, phase = self._recovery, self._recovery.phase
        self._state.uses_worker = True
        self._goodput.on_step(step, training=isinstance(phase, Training))
        self.record.step = step.step
        if step.total_steps and step.total_steps != self.record.total_steps:
            self._context.write_progress(total_steps=step.total_steps)
        self._state.intervals.on_step(step)
        self._context.act(ev.Measure(step))
        # This counts during a halt too, since the run may resume from this step.
        recovery.carry_out(*self._self_tests.judge(step.step))
        if not isinstance(phase, Training) or recovery.phase is not phase:
            return
        recovery.on_step(phase, step)
        if self._nans.on_step(step.step):
            recovery.on_replay_passed(step.step)
        policies = (self._repeats, self._replicas, self._spikes)
        if decision := next(filter(None, (policy.on_step(step) for policy in policies)), None):
            recovery.carry_out(decision)
            return
        for host, straggler in self._stragglers.on_step(step):
            self._goodput.on_straggler(host, straggler)
            recovery.carry_out(self._stragglers.judge(host, straggler, step.seconds))
        self._audits.on_step(step, phase.pausing)
