"""The controller's machine with the simulator's shortcuts: merged hosts, and leaps.

This is the only file of the simulator that reaches inside the controller.
"""

import itertools
import math
from collections import deque
from collections.abc import Collection
from typing import NamedTuple, cast

from slurmft.control.events import Send
from slurmft.control.machine import Machine
from slurmft.control.policies.audits import CASES_PER_SPARE, ROUNDS
from slurmft.control.recovery import Halting, Training
from slurmft.health.liveness import Liveness
from slurmft.health.spikes import LEVEL_REPORTS
from slurmft.protocol.messages import AgentMessage, Halted, Heartbeat, Record, StepDone
from slurmft.simulation.holdings import Holdings, Layout


class Rounds(NamedTuple):
    """How the audits go on while all is well. In each round the next hosts in turn are audited."""

    first_step: int  # after which the next round begins
    every_steps: int
    hosts: int  # in each

    def until(self, step: int) -> range:
        """The steps after which rounds begin, up to this one."""
        return range(self.first_step, step + 1, self.every_steps)


class Forecast(NamedTuple):
    checkpoint_at: float | None  # when the next is due by the clock; unknown while one is written
    mtbf_seconds: float
    rounds: Rounds | None


class SimulatedMachine(Machine):
    """Takes one heartbeat for many hosts. It owns nothing more than the machine does."""

    def _on_message(self, host: str, message: AgentMessage, hosts: Collection[str]) -> None:
        if not isinstance(message, Heartbeat):
            return super()._on_message(host, message, hosts)
        members = self._state.hosts
        for sender in filter(members.addresses.__contains__, hosts):
            members.hear(sender)


class MergedLiveness(Liveness):
    """Owns the times of only the hosts that have fallen silent. All others are heard always."""

    def __init__(self, silence_seconds: float, joined: Collection[str]) -> None:
        super().__init__(silence_seconds)
        self._joined = joined

    def hear(self, host: str, now: float) -> None:
        self.forget(host)

    def fall_silent(self, host: str, now: float) -> None:
        if host in self._joined:
            super().hear(host, now)

    def latest(self, count: int) -> list[str]:
        return list(itertools.islice((h for h in self._joined if h not in self._heard), count))

    def is_mostly_quiet(self, now: float) -> bool:
        return 2 * len(self._unheard_since(now - self._silence_seconds / 2)) >= len(self._joined)


class MergedMachine(SimulatedMachine):
    """Hears from a merged fleet, and can pass over steps. It decides as the machine does."""

    test_seconds = 0.0  # of each step, which a real controller cannot tell from training
    skips_sound_audits = False  # If so, an audit that is bound to pass is only credited.

    def _assemble(self) -> None:
        super()._assemble()
        hosts, seconds = self._state.hosts, self._context.config.health.host_silence_seconds
        hosts.liveness = self._liveness = MergedLiveness(seconds, hosts.addresses)
        # The detector is rebuilt from these after each lost step, and a made-up curve needs few.
        self._spikes._history = deque(self._spikes._history, maxlen=2 * LEVEL_REPORTS)

    def fall_silent(self, host: str) -> None:
        self._liveness.fall_silent(host, self._context.now)

    def on_all_halted(self, generation: int, hosts: set[str], holdings: Holdings) -> None:
        """Stands for each of these hosts' answers to a halt. The next event acts on them."""
        phase, answered = self.phase, hosts & self._state.hosts.warm
        if isinstance(phase, Halting) and generation == self.record.generation:
            holdings.answers = dict.fromkeys(answered, Halted(generation, [], 0))
            for host in hosts - answered:
                holdings.remove(host)
            holdings.answers |= phase.inventory.answers
            phase.inventory = holdings
            phase.awaited -= answered

    def layout(self) -> Layout:
        """Of the generation that has just begun."""
        assert self._state.generation
        hosts = self._state.hosts.active()
        return Layout(hosts, dict(zip(hosts, itertools.count())), self._state.generation.ring)

    def leavers(self, step: int) -> list[str]:
        """The hosts that train no more after this step, at which the workers stop."""
        hosts = self._state.hosts
        if self._audits._is_leaving("", step):
            return hosts.active()
        return [host for host in hosts.draining if hosts.ranks(host)]

    def _on_step(self, step: StepDone) -> None:
        if isinstance(self.phase, Training):
            self._goodput.charge("audits", (self.record.accounted_until or 0) + self.test_seconds)
        was_open = bool(self._audits._open)
        super()._on_step(step)
        if self.skips_sound_audits and self._audits._open and not was_open:
            self._thin_out_round(step.step)

    def _thin_out_round(self, step: int) -> None:
        """Plays one audit for each host that waits to be vetted, and at least one."""
        audits, hosts, actions = self._audits, self._state.hosts, self._context.take_actions()
        is_record = [isinstance(a, Send) and isinstance(a.order, Record) for a in actions]
        records = cast(list[Send], list(itertools.compress(actions, is_record)))
        played = records[: max(1, len(audits._unvetted()))]
        self._context.act(*(a for a, skip in zip(actions, is_record, strict=True) if not skip))
        self._context.act(*played)
        audits._open = {send.host for send in played}
        node_ranks = (hosts[send.host].node_rank for send in records[len(played) :])
        self._clear(cast(list[int], list(node_ranks)), step - 1)

    # Leaps.

    def is_calm(self) -> bool:
        uploads, phase = self._state.uploads, self.phase
        is_owed = uploads._owed or uploads._owed_after is not None or self.record.saves
        is_auditing = self._audits._open or self._audits._urgent or self._audits._unvetted()
        return isinstance(phase, Training) and not (is_owed or phase.pausing or is_auditing)

    def forecast(self, audit_steps: float, audit_cost_steps: float) -> Forecast:
        """It takes `audit_steps` to repeat a host's products, and the other to record them."""
        state, costs = self._state, self._audits._costs
        # A change of speed misleads the controller about that cost, but only for three rounds.
        costs.extend([audit_cost_steps] * len(costs))
        checkpoint_at = state.uploads._next_at if state.uploads.current is None else None
        rounds = self._rounds(audit_steps) if self._context.config.numerics.audit else None
        return Forecast(checkpoint_at, state.intervals.mtbf_seconds(), rounds)

    def pass_over(self, steps: int, seconds: dict[str, float], forecast: Forecast) -> None:
        """Leaves the controller as if it had seen these healthy steps, and their audits."""
        for cause, spent in seconds.items():
            self._goodput.charge(cause, (self.record.accounted_until or 0) + spent)
        self.record.step += steps
        self._goodput.mark_step(self.record.step)
        if forecast.checkpoint_at is not None:
            self._state.uploads._next_at = forecast.checkpoint_at
        if forecast.rounds:
            self._credit(forecast.rounds.until(self.record.step), forecast.rounds.hosts)

    def _rounds(self, audit_steps: float) -> Rounds:
        audits, hosts = self._audits, self._state.hosts
        active, spares = len(hosts.by_node_rank), len(hosts.warm_spares())
        count = audits.hosts_at_once()
        are_queued = spares and spares * CASES_PER_SPARE >= active // ROUNDS
        open_steps = 2 + math.ceil(audit_steps * (math.ceil(count / spares) if are_queued else 1))
        every = max(math.ceil(audits.every_steps()), open_steps)
        return Rounds(max(audits._last_step + every, self.record.step + 1), every, count)

    def _credit(self, begun: range, count: int) -> None:
        """Each of these rounds has cleared the next `count` node ranks in turn."""
        if not begun:
            return
        audits, active, record = self._audits, self._state.hosts.by_node_rank, self.record
        order = list(audits._turns)
        if len(order) < len(active):  # Those that have had their turn follow, the earliest first.
            rest = sorted(active.keys() - order)
            is_known = len(record.clean_steps) == len(active)
            order += sorted(
                rest, key=record.clean_steps.__getitem__ if is_known else record.clean_step
            )
        twice = order * 2
        for number in range(max(0, len(begun) - math.ceil(len(order) / count)), len(begun)):
            start = number * count % len(order)
            self._clear(twice[start : start + count], min(begun[number] + 1, record.step))
        start = len(begun) * count % len(order)
        audits._turns, audits._last_step = deque(twice[start : start + len(order)]), begun[-1]

    def _clear(self, node_ranks: list[int], step: int) -> None:
        """These node ranks have passed an audit, and so have the spares that repeated it."""
        hosts, record = self._state.hosts, self.record
        record.clean_steps.update(dict.fromkeys(node_ranks, step))
        record.proven_node_ranks.update(node_ranks)
        for host in [host for host in record.unaudited_hosts if host in hosts.warm]:
            if hosts[host].node_rank is None or hosts[host].node_rank in node_ranks:
                del record.unaudited_hosts[host]
