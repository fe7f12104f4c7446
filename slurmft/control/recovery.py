"""The controller's phases, and every transition between them.

                 +--------- a failure, a drain, a stop, or the last step ---------+
                 v                                                                |
    launch -> Halting ---> Restoring ---> Training -------------------------------+
               ^ |                           ^
               | +-> Saving -> Done          |
               +--------- Adopting ----------+     (the controller itself was restarted)

Every way into a generation, and every way out of the run, passes through Halting: the agents end
their workers and list the snapshots that they hold. No other file sets the phase or its deadline.

A lost host takes this path, from the monitor's `LoseHost` to the next step:

    carry_out -> _lose_host -> _remove_host   cordon the host
    _halt_now -> become_halting               open an incident, and order every agent to halt
    assign_spares_and_await_hosts             give its node rank to a spare (hosts/membership.py)
    on_halted -> _advance_halting             collect their snapshot lists (snapshots/inventory.py)
    _start_generation                         choose a snapshot, and start workers (generation.py)
    on_restored -> become_training            close the incident
"""

import math

from msgspec import Struct
from msgspec.structs import asdict, replace

from slurmft.checkpoint.ids import SnapshotId
from slurmft.control import decisions
from slurmft.control.decisions import Decision, LoseHost, Verdict
from slurmft.control.events import Broadcast, Exit, StartAgents
from slurmft.control.generation import Generation
from slurmft.control.goodput import GoodputTracker
from slurmft.control.policies import attribution
from slurmft.control.policies.crash_loops import CrashLoopPolicy
from slurmft.control.policies.hangs import HangPolicy
from slurmft.control.shared_state import Component, ControllerState
from slurmft.control.snapshots.inventory import Inventory
from slurmft.health.blame import Failure, culprits
from slurmft.health.hangs import RankState
from slurmft.history import entries
from slurmft.history.entries import State
from slurmft.protocol import messages as msg
from slurmft.protocol import unclaimed

CULPRIT_SECONDS = 2.0  # how long a victim's report waits for the culprit's
ALIKE_SECONDS = 1.0  # how long one rank's error waits to see if the others meet it too
EXAMINE_SECONDS = 6.0
QUEUE_PATIENCE = 2  # With no spare, the run waits this many requeues' time for an extra job.
# These do not use up the restart budget, since each has a limit of its own.
FREE_KINDS = ("storage", "operator", "straggler", "nan", "loss_spike", "sdc")
SUSPECT_KINDS = ("hang", "sdc")  # After these, a rank that is blamed never keeps its process.
# When there are two reasons to end, the later in this list decides how.
EXIT_PRECEDENCE: tuple[State, ...] = ("recovering", "requeued", "failed", "stopped", "completed")


class Phase(Struct):
    deadline: float


class Adopting(Phase):
    """A new controller waits for the agents to join it. At the deadline it halts the workers."""

    missing: set[str]
    standings: dict[str, msg.Standing | None] = {}


class Halting(Phase):
    """Agents end their workers and list their snapshots. One that misses the deadline is lost."""

    inventory: Inventory
    awaited: set[str] = set()
    grace_seconds: float = 0.0  # how long the workers have between SIGTERM and SIGKILL
    rewind_step: int | None = None  # the script asked for it, and waits in Worker.restore
    short_since: float | None = None  # with no spare left, it began to wait for more hosts then


class Running(Phase):
    """A generation's workers are alive. At the deadline they are examined for a hang."""

    generation: Generation
    inventory: Inventory  # of the halt before it
    examined: dict[str, list[RankState]] | None = None  # the answers, during an examination
    pausing: bool = False  # the workers have been told to stop at the end of a step


class Restoring(Running):
    """The workers start, and load the chosen snapshot."""


class Training(Running):
    """The workers train. Each completed step moves the deadline on."""


class Saving(Phase):
    """The newest snapshot is made durable. The deadline runs from the first attempt."""

    inventory: Inventory


class Done(Phase):
    """The launch is over."""


class FailureEvidence(Struct):
    """Owns what has been reported since a generation began to end, to be read as one incident."""

    lost: list[Verdict] = []
    failures: dict[Failure, str] = {}  # each with its host
    detected: Verdict | None = None  # what the controller saw for itself, such as a hang
    planned: Verdict | None = None  # why it chose to end a generation that was working
    drains: list[Verdict] = []  # each gets an incident, even if the generation ends for another
    incident: int | None = None
    journaled: list[Verdict] = []  # each has an incident; the last has `incident`
    late_failures: bool = False  # they came while an overdue step was being examined
    judged: bool = False  # the crash loop policy has seen it

    def verdict(self, crash_loops: CrashLoopPolicy) -> Verdict | None:
        """A lost or broken host, or Slurm's signals, explain any worker's failure."""
        if self.lost:
            return attribution.merge(self.lost)
        if self.planned and self.planned.kind in ("hardware", "preemption"):
            return self.planned
        if self.detected or not self.failures:
            return self.detected or self.planned
        return crash_loops.explain(self.failures)


class Recovery(Component):
    """Owns the phase, the failure evidence and the step to trace, and carries out decisions.

    It works on the hosts (`_hosts`), reads the run's tables (`_record`), and journals entries and
    sends orders through `_context`. Calls to `_goodput` only account for time, and decide nothing.
    """

    def __init__(self, state: ControllerState, goodput: GoodputTracker) -> None:
        super().__init__(state)
        self._goodput, self._health = goodput, self._config.health
        self._crash_loops = CrashLoopPolicy(self._context, self._hosts)
        self._hangs = HangPolicy(state)
        self._evidence = FailureEvidence()
        self._trace_step: int | None = None  # Workers are to replay it, and say where a NaN arose.
        self._trace_crashes = 0
        self.phase: Phase = Halting(self._context.now, self._new_inventory())

    # The three ways in which a controller begins.

    def launch(self, plan: tuple[State, str] | None) -> None:
        self._journal_state("starting", "waiting for the hosts")
        if plan:
            self._plan_exit(*plan)
        self.become_halting()

    def adopt(self) -> None:
        if self._record.resumed and not self._record.exit_plan and self._hosts.is_full():
            self.phase = Adopting(self._from_now(self._health.stop_seconds), self._hosts.needed())
        else:
            self.become_halting()

    def rescue(self, batch_host: str) -> None:
        state: State = "requeued" if self._hosts.allocation.can_requeue else "failed"
        self._plan_exit(state, f"the batch host {batch_host} was lost")
        reason = "went down, and the controller with it"
        self._lose_host(LoseHost(batch_host, reason), outage=True)
        if self._evidence.incident is None:  # The batch host had been cordoned already.
            self._evidence.lost.append(Verdict("host_lost", f"{batch_host} {reason}", [batch_host]))
            self._halt_now()
        self.become_halting()

    # Decisions.

    def carry_out(self, *made: Decision | None) -> None:
        """Carries out each decision, in order.

        A rollback is journaled first, so that a run that is killed on the way still makes it.
        """
        for decision in filter(None, made):
            if decision.rollback:
                self._roll_back(decision.rollback)
            if decision.fail:
                self._plan_exit("failed", decision.fail)
            match decision:
                case LoseHost():
                    self._lose_host(decision)
                case decisions.RestartNow(verdict=verdict):
                    if verdict and verdict.kind in ("operator", "nan"):  # These end any trace.
                        self._trace_step = decision.trace_step
                    if verdict and verdict.kind == "operator":
                        self._evidence.planned = verdict
                    elif verdict:
                        self._evidence.detected = verdict
                    self._halt_now(decision.fault_at)
                case decisions.RestartAfterStep():
                    self.halt_after_step(decision.verdict)
                case decisions.EndReplay():
                    self._end_replay(decision.summary, decision.verdict)
                case decisions.AbortLaunch():
                    self._hosts.draining.clear()
                    self._halt_now()
                case decisions.StopRun():
                    self._stop(decision.state, decision.reason)
                case decisions.DrainHost():
                    self._drain(decision.verdict, decision.lasting)
                case decisions.EvictHost(verdict=verdict):
                    outage = bool(decision.rollback or self._record.exit_plan)
                    self._remove_host(verdict, verdict.summary, outage=outage, lasting=True)
                case decisions.CordonHost(host=host):
                    self._hosts.cordon(host, self._hosts[host].reason, decision.lasting)
                case decisions.ReadmitHosts():
                    self._readmit(decision)
                case decisions.BeginProbation(host=host):
                    self._hosts.begin_probation(host)
                    self._context.act(StartAgents([host]))
                case decisions.AdmitHost():
                    self._hosts.admit(decision.host)
                case decisions.KeepHost():
                    self._hosts.keep(decision.host)
                case decisions.GiveBackHost():
                    self._hosts.give_back(decision.host, decision.blameless)

    def _roll_back(self, rollback: decisions.Rollback) -> None:
        step, pending = rollback.step, self._record.rollback_step
        if not rollback.exact:
            step = max(0, step if pending is None else min(step, pending))
        now, overrides = self._context.now, rollback.overrides or self._record.overrides
        chosen = entries.RollbackChosen(now, step, rollback.exact, overrides, rollback.bad_step)
        self._context.journal(chosen)

    def _end_replay(self, summary: str, verdict: Verdict | None) -> None:
        if verdict:
            self._trace_step = None
            for host in filter(self._hosts.is_member, verdict.hosts):
                self._hosts.draining[host] = (verdict.summary, False)
        self._goodput.on_replay_ended()
        if summary:
            self._journal_state("recovering", summary)
        self.become_halting()

    def _stop(self, state: State, reason: str) -> None:
        first, self._hosts.job_is_ending = self._record.exit_plan is None, True
        self._plan_exit(state, reason)
        if first and isinstance(self.phase, Training):
            self._state.uploads.want_now()  # SIGKILL may come before the step has ended.
            self._journal_state(self._record.state, f"stopping at the end of a step: {reason}")
        if first:
            self.halt_after_step(Verdict("preemption", reason) if state == "requeued" else None)

    def _lose_host(self, lost: LoseHost, outage: bool = False) -> None:
        """Removes a host that is gone, unless it has been cordoned already."""
        if self._hosts.is_member(host := lost.host):
            ranks = self._hosts.ranks(host)
            verdict = Verdict("host_lost", f"{host} {lost.reason}", [host], ranks, lost.evidence)
            self._remove_host(verdict, lost.reason, lost.fault_at, outage)

    def _drain(self, verdict: Verdict, lasting: bool) -> None:
        phase, (host,) = self.phase, verdict.hosts
        if host in self._hosts.draining:
            return
        may_hold_shards = isinstance(phase, Halting) and host not in self._hosts.on_probation
        if may_hold_shards or (verdict.ranks and not isinstance(phase, Saving)):
            if isinstance(phase, Training) and not self._record.exit_plan:
                self._journal_state(self._record.state, f"draining a host: {verdict.summary}")
            self._evidence.drains.append(verdict)
            self._hosts.draining[host] = (verdict.summary, lasting)
            self.halt_after_step(verdict)
            if verdict.kind == "hardware" and isinstance(phase, Training):
                self._expect_no_long_step(phase)
        else:
            self._remove_host(verdict, verdict.summary, lasting=lasting)

    def _expect_no_long_step(self, phase: Training) -> None:
        """The broken part may be what the step waits for, as a link that is down would be."""
        generation = phase.generation
        is_looping = self._record.step > generation.loop_ended_at and not generation.finished_as
        if self._state.uses_worker and is_looping and phase.examined is None:
            began_at = self._record.accounted_until or self._context.now
            late_at = min(phase.deadline, began_at + self._hangs.step_deadline.short_seconds())
            self._move_deadline(phase, late_at - self._context.now)

    def _remove_host(
        self,
        verdict: Verdict,
        reason: str,
        fault_at: float | None = None,
        outage: bool = False,
        lasting: bool = False,
    ) -> None:
        """Cordons the verdict's host, and halts the workers if it had ranks or for an `outage`."""
        phase, lost, (host,) = self.phase, self._evidence.lost, verdict.hosts
        is_old_news = self._hosts.is_returning(host) and not lasting  # It has failed a probation.
        self._hosts.cordon(host, reason, lasting)
        self._state.uploads.on_host_lost(host)
        if isinstance(phase, Halting | Running | Saving):
            phase.inventory.remove(host)
        halts = (verdict.ranks or outage) and not isinstance(phase, Saving)
        if halts and (not lost or lost[0].kind == verdict.kind):  # An incident has one kind.
            lost.append(verdict)
        elif not is_old_news:
            self._note_loss(verdict)
        if halts:
            self._halt_now(fault_at)
        elif isinstance(phase, Running):
            phase.generation.snapshots.on_spare_lost(host)
        else:
            self.assign_spares_and_await_hosts()

    def _note_loss(self, verdict: Verdict) -> None:
        incidents = self._record.incidents
        if shared := attribution.spare_lost_with(verdict, incidents, self._context.now):
            self._context.amend_incident(shared.number, hosts=shared.hosts, summary=shared.summary)
        else:
            self._context.note_incident(verdict)

    def _readmit(self, decision: decisions.ReadmitHosts) -> None:
        hosts, evidence = set(decision.hosts), self._evidence
        if decision.blameless_since is not None:
            incidents = self._record.incidents
            cause = attribution.slurm_step_ended(decision, incidents, self._context.now)
            evidence.lost = [
                replace(cause, ranks=v.ranks) if v.kind == "host_lost" and hosts & {*v.hosts} else v
                for v in evidence.lost
            ]
            for incident in reversed(incidents):
                if incident.detected_at < decision.blameless_since:
                    break
                if incident.kind == "host_lost" and incident.hosts and hosts >= {*incident.hosts}:
                    acquittal = replace(cause, ranks=incident.ranks)
                    self._context.amend_incident(incident.number, **asdict(acquittal))
        here = [host for host in decision.hosts if host in self._hosts.allocation.domains]
        for host in decision.hosts:
            if not self._hosts.is_member(host):
                self._hosts.readmit(host, decision.reason)
        if here and not self._record.exit_plan:
            self._context.act(StartAgents(here))
            self.assign_spares_and_await_hosts()

    def on_hosts_allocated(self, job_id: str, domains: dict[str, str]) -> None:
        """A launch that is ending leaves them to the next, which is told of them again."""
        if not self._record.exit_plan and (new := self._hosts.welcome(job_id, domains)):
            self._context.act(StartAgents(new))

    # Ending a generation.

    def halt_after_step(self, why: Verdict | None = None) -> None:
        """Ends the generation at a step boundary, so that no work is lost."""
        phase, evidence = self.phase, self._evidence
        evidence.planned = evidence.planned or why
        if not isinstance(phase, Training):
            self._halt_now()
        elif not self._state.uses_worker:  # A plain script has no steps, but may save on SIGTERM.
            self._halt_now(grace_seconds=0.0 if evidence.failures else self._health.stop_seconds)
        else:
            if not phase.pausing:
                phase.pausing = True
                self._context.act(Broadcast(msg.Pause(self._config.numerics.audit)))
            if self._record.exit_plan and not evidence.failures:
                phase.deadline = self._from_now(self._health.stop_seconds)

    def _halt_now(self, fault_at: float | None = None, grace_seconds: float = 0.0) -> None:
        """Ends the generation now, and opens an incident if the evidence has a verdict."""
        phase, evidence, state = self.phase, self._evidence, self._state
        if isinstance(phase, Saving | Done):
            return
        if evidence.incident is None and (verdict := evidence.verdict(self._crash_loops)):
            if evidence.detected and attribution.stands_alone(evidence.detected):
                verdict = evidence.detected  # Its policy may amend the next incident later.
            evidence.incident = self._context.open_incident(verdict, outage=True)
            evidence.journaled.append(verdict)
            was_training = isinstance(phase, Training | Adopting)
            self._goodput.on_outage(evidence.incident, fault_at, was_training, state.uses_worker)
            if state.generation:
                self._journal_state("recovering", verdict.summary)
        if isinstance(phase, Halting) and phase.rewind_step is None:
            self.assign_spares_and_await_hosts()
        else:
            self.become_halting(grace_seconds=grace_seconds)

    def become_halting(self, rewind_step: int | None = None, grace_seconds: float = 0.0) -> None:
        """Orders every agent to list its snapshots and, except for a rewind, to end its workers."""
        record, kill = self._record, rewind_step is None
        self.phase = Halting(math.inf, self._new_inventory(), set(), grace_seconds, rewind_step)
        halt = msg.Halt(record.generation, kill, record.step, grace_seconds)
        verdict = self._evidence.detected or self._evidence.planned
        if kill and self._survivors_may_stay(verdict):
            blamed = verdict.ranks if verdict and verdict.kind in SUSPECT_KINDS else []
            halt = replace(halt, in_place=True, blamed=list(blamed))
        self._context.act(Broadcast(halt))
        self.assign_spares_and_await_hosts()

    def may_stop_in_place(self) -> bool:
        return self._survivors_may_stay(self._evidence.planned)

    def _survivors_may_stay(self, verdict: Verdict | None) -> bool:
        """An operator's restart is to give new processes. So is a fault that may be in any."""
        if self._record.exit_plan or self._health.in_place == "never":
            return False
        if verdict and verdict.kind in SUSPECT_KINDS:
            return bool(verdict.ranks)
        return not verdict or verdict.kind != "operator" or bool(verdict.hosts)

    # Time, in any phase.

    def on_stall(self, seconds: float) -> None:
        """The controller itself stood still or was cut off, which counts against nobody."""
        self.phase.deadline += seconds

    def on_tick(self) -> None:
        phase, now = self.phase, self._context.now
        if isinstance(phase, Halting):
            self._lose_latecomers(phase)
        elif isinstance(phase, Running):
            plain = isinstance(phase, Training) and not self._state.uses_worker
            # A plain script reports no steps, so the time that it stays alive counts as progress.
            if plain and not self._evidence.failures:
                self._goodput.charge("useful")
                if now - self._state.started_at > self._health.start_seconds:
                    self.carry_out(*self._crash_loops.on_progress(math.inf))
                self._move_deadline(phase, self._health.start_seconds)
            waits = self._state.uploads.saves.may_hold_workers_up
            if (waits or phase.generation.rewind_to is not None) and not self._record.exit_plan:
                # Ranks that wait for the store to take their saves are not hung.
                seconds = max(phase.deadline - now, self._hangs.step_deadline.seconds())
                self._move_deadline(phase, seconds)
            if now >= phase.deadline:
                self._on_overdue(phase)
            self.rewind_when_saved()

    def advance(self) -> None:
        """Moves on from each phase that has all that it waits for."""
        if isinstance(self.phase, Adopting):
            self._advance_adopting(self.phase)
        if isinstance(self.phase, Halting):
            self._advance_halting(self.phase)
        if isinstance(self.phase, Saving):
            self._advance_saving(self.phase)

    # Adopting. The journal has the node ranks. The agents have the pins, and replay their reports.

    def on_join(self, message: msg.Join) -> None:
        if isinstance(self.phase, Adopting):
            self.phase.standings[message.host] = message.standing
            self.phase.missing.discard(message.host)

    def _advance_adopting(self, phase: Adopting) -> None:
        if phase.missing and self._context.now < phase.deadline:
            return
        record, hosts, state = self._record, self._hosts, self._state
        standings = {
            host: standing
            for host, standing in phase.standings.items()
            if standing
            and hosts.is_member(host)
            and standing.retain.generation == record.generation
            and standing.node_rank == hosts[host].node_rank
        }
        if not standings.keys() >= set(hosts.active()):
            self.become_halting()
            return
        retain = max((s.retain for s in standings.values()), key=lambda r: (r.floor, len(r.void)))
        state.pins.on_adopted(retain)
        state.uploads.on_adopted()
        state.generation = generation = Generation(self._context, hosts, state.uploads)
        generation.snapshots.mirrors = {host for host, s in standings.items() if s.mirrors}
        self.phase = Training(self._start_deadline(), generation, self._new_inventory())
        self._context.act(Broadcast(msg.Replay(record.step, retain.floor)))

    # Halting.

    def assign_spares_and_await_hosts(self) -> None:
        """Gives the empty node ranks to spares, then sets whose answers the halt waits for.

        It is called whenever the hosts change, and does nothing outside Halting. The halt waits for
        the hosts that will run ranks or may hold shards, so an idle spare cannot delay the run.
        """
        phase, hosts, health = self.phase, self._hosts, self._health
        if not isinstance(phase, Halting):
            return
        if not self._record.exit_plan and phase.rewind_step is None:
            hosts.assign_spares()
        needed = hosts.warm if self._record.exit_plan else hosts.needed()
        phase.awaited = needed - phase.inventory.answers.keys()
        seconds = health.stop_seconds if phase.awaited <= hosts.warm else health.start_seconds
        phase.deadline = self._from_now(phase.grace_seconds + seconds)

    def on_halted(self, host: str, message: msg.Halted) -> None:
        """Adds a host's list of snapshots to the inventory."""
        if isinstance(self.phase, Halting) and message.generation == self._record.generation:
            self.phase.inventory.add(host, message)
            self.phase.awaited.discard(host)

    def _lose_latecomers(self, phase: Halting) -> None:
        """Counts the hosts that have not answered the halt by its deadline as lost."""
        hosts = self._hosts
        # Hosts that are still starting get only so long, once warm spares could replace them.
        is_far = phase.deadline > self._from_now(self._health.stop_seconds)
        if is_far and 0 < len(phase.awaited) <= len(hosts.warm_spares()):
            phase.deadline = self._from_now(self._health.stop_seconds)
        for host in sorted(phase.awaited) if self._context.now >= phase.deadline else ():
            task = "pass its preflight in time" if host in hosts.addresses else "join"
            reason = "could not end its workers" if host in hosts.warm else f"did not {task}"
            self._lose_host(LoseHost(host, reason))

    def _advance_halting(self, phase: Halting) -> None:
        """Once all have answered, judges the failure, and starts a generation or goes to Saving."""
        record, evidence, generation = self._record, self._evidence, self._state.generation
        if phase.awaited:
            return
        if generation and phase.rewind_step is not None and self._choose_restore(phase) is None:
            reason = f"step {phase.rewind_step} is neither in memory nor a checkpoint"
            self._context.act(Broadcast(msg.RewindRefused(reason)))
            self.phase = Training(self._start_deadline(), generation, phase.inventory)
            return
        verdict = None
        if evidence.incident is not None and (verdict := evidence.verdict(self._crash_loops)):
            self._revise_incident(evidence.incident, verdict)
            if not evidence.judged:
                evidence.judged = True
                self.carry_out(None if record.exit_plan else self._judge_crash(verdict))
                self.assign_spares_and_await_hosts()
        if not record.exit_plan and not self._hosts.is_full():
            self._cut_probations_short()
        if not record.exit_plan and not self._hosts.is_full():
            if self._context.now < self._state.monitor.returning_until or self._may_refill(phase):
                return
            self._plan_exit(*self._exit_without_spares(verdict))
            self.assign_spares_and_await_hosts()
        if phase.awaited:
            return
        if phase.short_since is not None:
            self._goodput.charge("queue_wait")
        for drain in evidence.drains:
            if drain not in evidence.journaled:
                self._context.note_incident(drain)
        self._evidence = FailureEvidence()
        self._goodput.on_milestone("stop")
        if not record.exit_plan:
            self._start_generation(phase, verdict)
        if record.exit_plan:
            self.phase = Saving(math.inf, phase.inventory)
            self._state.uploads.hurry()

    def _cut_probations_short(self) -> None:
        """An audit needs training. So with no other spare, a host is audited once it has ranks."""
        if checked := [host for host in self._hosts.on_probation if host in self._hosts.warm]:
            self.carry_out(*map(decisions.AdmitHost, checked))
            self.assign_spares_and_await_hosts()

    def _may_refill(self, phase: Halting) -> bool:
        """Whether to wait for an extra job, which starts sooner than the whole job would again.

        A run that may shrink waits only for hosts that are already being tested.
        """
        hosts, now = self._hosts, self._context.now
        missing, starting = max(1, hosts.shortfall()), len(hosts.newcomers())
        may_come = hosts.expected.refills or starting + hosts.expected.queued >= missing
        seconds = QUEUE_PATIENCE * self._config.slurm.requeue_seconds
        if starting >= missing:
            seconds += self._health.start_seconds
        elif not may_come or not hosts.any_joined or self._may_shrink():
            return False
        if phase.short_since is None:
            phase.short_since = now
            self._goodput.charge("restart")
            self._journal_state("recovering", "no spare is left; waiting for another job's hosts")
        return now < phase.short_since + seconds

    def _may_shrink(self) -> bool:
        """With enough hosts, but not in the right blocks, only a requeue helps."""
        hosts = self._hosts
        return 0 < hosts.allocation.min_hosts <= hosts.usable_count() and hosts.shortfall() > 0

    def _revise_incident(self, number: int, verdict: Verdict) -> None:
        """The evidence is complete. If it shows another fault, that gets an incident of its own."""
        evidence = self._evidence
        if attribution.supersedes(verdict, evidence.journaled[-1], evidence.failures):
            self._context.amend_incident(number, **asdict(verdict))
            evidence.journaled[-1] = verdict
        else:
            evidence.incident = self._context.open_incident(verdict, outage=True)
            evidence.journaled.append(verdict)
            self._goodput.on_second_fault(evidence.incident)

    def _judge_crash(self, verdict: Verdict) -> Decision | None:
        failures = list(self._evidence.failures)
        if any(failure.fatal for failure in failures):
            return Decision(fail=f"{verdict.summary}; a restart cannot mend that")
        # Ranks that only timed out while they waited for another to restore are not at fault.
        waited = not self._record.resumed and all(failure.communication for failure in failures)
        if verdict.kind == "hang" or (verdict.kind == "worker_exit" and not waited):
            return self._crash_loops.judge(verdict, next(iter(culprits(failures)), None))
        return None

    def _exit_without_spares(self, verdict: Verdict | None) -> tuple[State, str]:
        allocation = self._hosts.allocation
        reason = "no spare is left to replace a host"
        reason = f"{reason}: {verdict.summary}" if verdict else "too few of the hosts are usable"
        if verdict and not self._hosts.any_joined:
            return "failed", f"no agent could be started: {verdict.summary}"
        if self._may_shrink():
            return "recovering", f"{reason}; going on with fewer replicas"
        return "requeued" if allocation.can_requeue else "failed", reason

    def _choose_restore(self, phase: Halting, up_to_step: float = math.inf) -> SnapshotId | None:
        """Returns the newest complete snapshot or checkpoint that the run may resume from."""

        def is_allowed(id: SnapshotId) -> bool:
            wanted = phase.rewind_step in (None, id.step) and self._record.allows(id.step)
            return wanted and id.step <= up_to_step and id not in self._state.uploads.rejected

        stored = {checkpoint.id for checkpoint in self._record.usable_checkpoints()}
        return phase.inventory.newest(is_allowed, stored)

    def _go_back_for_saves(self, phase: Halting, best: SnapshotId | None) -> SnapshotId | None:
        """A save whose snapshot has left with a host is made again, if the run can get there."""
        saves = self._state.uploads.saves
        if (
            not best
            or (step := saves.step_to_redo(phase.inventory, best, self._hosts.host_of)) is None
        ):
            return best
        earlier = self._choose_restore(phase, step)
        may_restart = phase.rewind_step is None and self._record.may_start_afresh()
        return earlier if earlier or may_restart else best

    def _start_generation(self, phase: Halting, verdict: Verdict | None) -> None:
        """Chooses the restore point and starts the workers, or else plans a failed exit."""
        state, record, now = self._state, self._record, self._context.now
        restore = self._go_back_for_saves(phase, self._choose_restore(phase))
        if restore is None and not record.may_start_afresh():
            reason = "the run had checkpoints and none is usable, so it will not start from scratch"
            if record.rollback_step:
                reason = f"it was to go back to step {record.rollback_step}, and has no usable copy"
            self._plan_exit("failed", f"{reason}: {verdict.summary}" if verdict else reason)
            return
        step = restore.step if restore else 0
        lasted = now - state.started_at > self._health.start_seconds
        progressed = step > record.resume_step if state.uses_worker else lasted
        restarts = 0 if progressed else record.restarts_without_progress
        counts = verdict and verdict.kind not in FREE_KINDS and not progressed
        if verdict and counts and not self._crash_loops.is_in_a_burst(verdict):
            restarts += 1
            if restarts > self._health.max_restarts:
                reason = f"{self._health.max_restarts} restarts in a row made no progress"
                self._plan_exit("failed", f"{reason}: {verdict.summary}")
                return
        # Stop tracing NaNs after a second crash: the tracer itself may be the cause.
        if self._trace_step is None:
            self._trace_crashes = 0
        elif verdict and verdict.kind == "worker_exit":
            self._trace_crashes += 1
            if self._trace_crashes > 1:
                self._trace_step = None
        fork = phase.rewind_step is None
        why = verdict.summary if verdict else "a start" if fork else "a rewind"
        self._context.journal(
            entries.GenerationStarted(now, record.generation + 1, step, restarts, why)
        )
        state.pins.on_generation(restore)
        state.uploads.on_generation(step)
        state.intervals.on_generation()
        self._hangs.on_generation()
        generation = Generation(self._context, self._hosts, state.uploads)
        # If a recovery in place has made no progress, what the survivors kept may be the cause.
        in_place = restarts <= 1 and self._survivors_may_stay(verdict)
        every_steps = state.intervals.snapshot_every_steps
        generation.start(phase.inventory, fork, in_place, self._trace_step, every_steps)
        state.generation, state.started_at = generation, now
        self.phase = Restoring(self._start_deadline(), generation, phase.inventory)

    # Restoring.

    def on_restored(self, phase: Running, reports: list[msg.Restored]) -> None:
        """Every host has restored. Training begins, unless some saved tensor went to no rank."""
        if extra := sorted(unclaimed.common(report.unclaimed for report in reports)):
            more = f" and {len(extra) - 8} more" if len(extra) > 8 else ""
            reason = f"the checkpoint has tensors that no rank has: {', '.join(extra[:8])}{more}"
            rollback = decisions.Rollback(self._record.resume_step)  # Nothing newer is saved.
            self.carry_out(decisions.RestartNow(None, rollback=rollback, fail=reason))
            return
        tiers = {tier for report in reports for tier in report.tiers}
        self.become_training(phase, sorted(tiers))
        phase.generation.snapshots.on_restored(bool(tiers) and "store" not in tiers)

    def on_unrestorable(self, phase: Running, message: msg.Unrestorable) -> None:
        if id := self._state.pins.restore_point:
            # The snapshot is not at fault if a host that held it has been lost since the halt, or
            # is out of reach just now. The next halt waits for that host, or loses it.
            quiet = set(self._hosts.liveness.quiet(self._context.now))
            in_reach = quiet.isdisjoint(host for host, _ in phase.inventory.holders(id))
            if phase.generation.may_use_store or (phase.inventory.is_complete(id) and in_reach):
                self._state.uploads.rejected.add(id)
            summary = f"step {self._record.resume_step} cannot be restored: {message.reason}"
            self.carry_out(decisions.RestartNow(Verdict("storage", summary, ranks=[message.rank])))

    def become_training(self, phase: Running, tiers: list[str]) -> None:
        """Journals the step that the run has resumed from, and closes the incident."""
        step = self._record.resume_step
        self._goodput.on_restored(step, self._state.uses_worker)
        named = self._record.rollback_is_exact and self._record.rollback_step is not None
        by_choice = named or phase.generation.is_rewind
        self._context.journal(entries.Resumed(self._context.now, step, tiers, by_choice))
        if self._trace_step is None:  # A traced replay does not end the outage.
            self._goodput.on_recovered(step, restored_from=tiers)
        self._hosts.cordon_drained()
        self.phase = phase = Training(**asdict(phase))
        self._journal_state("running", f"from step {step}")
        self._move_deadline(phase, self._health.start_seconds)  # The first step may compile.

    # Training.

    def on_step(self, phase: Training, step: msg.StepDone) -> None:
        if self._hangs.on_step(step):
            self._crash_loops.acquit()
        if step.step <= phase.generation.loop_ended_at:
            self._move_deadline(phase, self._health.start_seconds)
        elif phase.pausing:
            self._move_deadline(phase, self._health.stop_seconds)
        else:
            self._move_deadline(phase, self._hangs.step_deadline.seconds())
        self.carry_out(*self._crash_loops.on_progress(step.step))

    def on_replay_passed(self, step: int) -> None:
        """The step that had a NaN was finite in a plain replay, which ends the outage."""
        self._trace_step = None
        self._goodput.on_recovered(step - 1)

    def on_section(self, phase: Running, section: msg.Section) -> None:
        if section.step > self._record.step:
            self._hangs.on_section(section)
            self._move_deadline(phase, phase.deadline - self._context.now)

    def on_loop_ended(self, phase: Running, step: int) -> None:
        """What the script does after its loop may take as long as its start."""
        if not phase.pausing:
            phase.generation.loop_ended_at = step
            self._move_deadline(phase, self._health.start_seconds)

    def on_failed(self, host: str, failure: Failure) -> None:
        phase, failures = self.phase, self._evidence.failures
        examining = isinstance(phase, Running) and phase.examined is not None
        self._evidence.late_failures |= examining and not failures
        failures[failure] = host
        if self._evidence.late_failures and isinstance(phase, Running):
            return  # The examination ends soon, and the hang came first.
        if isinstance(phase, Running) and self._may_wait(phase):
            seconds = CULPRIT_SECONDS if failure.communication else ALIKE_SECONDS
            if not examining:
                phase.deadline = min(phase.deadline, self._from_now(seconds))
        elif isinstance(phase, Running) or (
            isinstance(phase, Halting) and phase.rewind_step is not None
        ):
            self._halt_now()

    def _may_wait(self, phase: Running) -> bool:
        """Whether the reports that are still to come could change who is blamed."""
        failures = self._evidence.failures
        if not (causes := [failure for failure in failures if not failure.communication]):
            return True
        some_run = len(failures) < self._config.parallel.world_size and phase.examined is None
        return some_run and all(cause.is_own and not cause.fatal for cause in causes)

    def on_examined(self, phase: Running, host: str, message: msg.Examined) -> None:
        if phase.examined is not None:
            phase.examined[host] = message.states
            if len(phase.examined) == len(self._hosts.by_node_rank):
                self._diagnose(phase.examined)

    def on_finished(self, phase: Running, stopped: bool) -> None:
        self._goodput.on_finished(stopped, self._state.uses_worker)
        phase.generation.finished_as = "stopped" if stopped else "completed"
        if self._record.exit_plan:
            self._state.uploads.want_now()  # SIGKILL may come before the audits are over.
        hurried = stopped or self._record.exit_plan
        seconds = self._health.stop_seconds if hurried else self._health.start_seconds
        self._move_deadline(phase, seconds)

    def end_if_finished(self, audits_open: bool) -> None:
        """The workers have exited, and the hosts that leave have had their last step audited."""
        phase = self.phase
        if not isinstance(phase, Running) or not (finished_as := phase.generation.finished_as):
            return
        hurried = finished_as == "stopped" or self._record.exit_plan
        if audits_open and not (hurried and self._context.now >= phase.deadline):
            return
        self._goodput.charge("audits")
        if finished_as == "completed":
            self._plan_exit("completed", "every worker has finished")
            self._evidence.planned = None
        self._halt_now()

    def _move_deadline(self, phase: Running, seconds: float) -> None:
        """Moves the deadline after progress, unless a rank has failed.

        A section that the script has declared may move it further, but not while the launch is
        ending.
        """
        if not self._evidence.failures:
            sections = () if self._record.exit_plan else self._hangs.sections.values()
            phase.deadline, phase.examined = max([self._from_now(seconds), *sections]), None

    def _on_overdue(self, phase: Running) -> None:
        failures = {} if self._evidence.late_failures else self._evidence.failures
        if any(not failure.communication or not self._state.uses_worker for failure in failures):
            self._halt_now(self._record.accounted_until)
        elif (planned := self._evidence.planned) and planned.kind == "hardware":
            self._halt_now(self._record.accounted_until)  # No examination could say more.
        elif phase.examined is None:
            phase.deadline, phase.examined = self._from_now(EXAMINE_SECONDS), {}
            self._context.act(Broadcast(msg.Examine(self._record.generation)))
        else:
            self._diagnose(phase.examined)

    def _diagnose(self, answers: dict[str, list[RankState]]) -> None:
        evidence = self._evidence
        failed = {failure.rank for failure in evidence.failures}
        self.carry_out(self._hangs.diagnose(answers, failed, evidence.late_failures or not failed))

    # The script's saves.

    def on_committed(self, was_save: bool) -> None:
        if isinstance(phase := self.phase, Saving) and was_save:
            phase.deadline = math.inf  # The next upload gets as long.
        elif isinstance(phase, Training) and was_save:
            phase.generation.snapshots.advance(changed=True)  # A rank may wait for its slot.
            self.rewind_when_saved()

    def on_unwritable(self, host: str, id: SnapshotId, error: str) -> None:
        """A host has no sound copy of the snapshot that it was to write."""
        if isinstance(self.phase, Saving):
            self.phase.inventory.discard(host, id)
        elif isinstance(self.phase, Training):
            verdict = self._state.uploads.saves.on_unwritable(id, error)
            self.carry_out(decisions.RestartNow(verdict) if verdict else None)

    def rewind_when_saved(self) -> None:
        """Worker.restore waits for the saves of later steps, whose snapshots it would erase."""
        step = self.phase.generation.rewind_to if isinstance(self.phase, Running) else None
        if step is not None and all(id.step <= step for id in self._record.saves):
            assert isinstance(self.phase, Running)
            self.phase.generation.rewind_to = None
            self.become_halting(rewind_step=step)

    # Saving.

    def _advance_saving(self, phase: Saving) -> None:
        record, uploads, now = self._record, self._state.uploads, self._context.now
        assert record.exit_plan
        state, reason = record.exit_plan
        if state == "completed" and not record.is_completing:
            undone = f"the steps after {record.rollback_step} are in doubt"
            state, reason = "failed", f"{reason}, but {undone}: start it again to redo them"
        stored = [c.id for c in record.usable_checkpoints() if c.id not in uploads.rejected]
        best = phase.inventory.newest(
            lambda id: id not in uploads.rejected and record.allows(id.step)
        )
        save = uploads.saves.next_before_exit(phase.inventory, best)
        best, reconciler = save or best, self._state.reconciler
        if reconciler.taken_over:
            state, reason = "failed", reconciler.error
        elif uploads.current and (uploads.current.id == best or not uploads.current.waiting):
            return
        elif best and (save or not stored or best.step > stored[0].step):
            if phase.deadline == math.inf or (uploads.may_start() and now < phase.deadline):
                phase.deadline = min(phase.deadline, self._from_now(self._health.stop_seconds))
                uploads.start(best, phase.inventory.writers(best, self._hosts.host_of))
            if now < phase.deadline:
                return
            reason = f"{reason}, but {uploads.error or 'it could not be saved'}"
            if state in ("completed", "stopped"):  # A requeue can use an older checkpoint.
                state = "failed"
        elif state == "completed" and (stored[0].step if stored else 0) < record.step:
            state, reason = "failed", f"{reason}, but the last step's snapshot was lost"
        elif stored and state in ("completed", "stopped"):
            if (is_there := reconciler.confirm(stored[0])) is None:
                return
            if not is_there:
                why = reconciler.error or "the store did not answer"
                state, reason = "failed", f"{reason}, but its last checkpoint was not found: {why}"
        if state == "completed" and stored:
            uploads.prune()  # What was kept for a rollback is no longer needed.
        self._hosts.cordon_drained(all_of_them=True)
        self._goodput.on_exit(state)
        self._journal_state(state, reason)
        self._context.act(Broadcast(msg.Dismiss(f"the run is {state}")), Exit())
        self.phase = Done(math.inf)

    def _plan_exit(self, state: State, reason: str) -> None:
        """Journals that the next halt is this launch's last, and the state that it ends in."""
        plan = self._record.exit_plan
        if plan is None or EXIT_PRECEDENCE.index(state) > EXIT_PRECEDENCE.index(plan[0]):
            self._context.journal(entries.ExitPlanned(self._context.now, state, reason))

    def _journal_state(self, state: State, reason: str) -> None:
        self._context.journal(entries.StateChanged(self._context.now, state, reason))

    def _from_now(self, seconds: float) -> float:
        return self._context.now + seconds

    def _start_deadline(self) -> float:
        return self._from_now(self._health.start_seconds)

    def _new_inventory(self) -> Inventory:
        return Inventory(self._config.parallel.world_size)
