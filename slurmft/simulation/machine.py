"""The controller's machine with the simulator's two shortcuts: merged heartbeats, and leaps.

This is the only file of the simulator that reaches inside the controller.
"""

from collections.abc import Collection
from typing import NamedTuple

from slurmft.control.machine import Machine
from slurmft.control.recovery import Training
from slurmft.protocol.messages import AgentMessage, Heartbeat


class Forecast(NamedTuple):
    is_calm: bool
    checkpoint_at: float | None  # when the next is due by the clock; unknown while one is written
    audit_every_steps: float


class SimulatedMachine(Machine):
    """Owns nothing more than the machine does, and decides exactly as it would."""

    def forecast(self) -> Forecast:
        uploads = self._state.uploads
        is_owed = uploads._owed or uploads._owed_after is not None or self.record.saves
        return Forecast(
            isinstance(self.phase, Training) and not (is_owed or self.phase.pausing),
            uploads._next_at if uploads.current is None else None,
            self._audits.every_steps(),
        )

    def pass_over(self, steps: int, seconds: dict[str, float]) -> None:
        """Leaves the controller as if it had seen these healthy steps."""
        for cause, spent in seconds.items():
            self._goodput.charge(cause, (self.record.accounted_until or 0) + spent)
        self.record.step += steps
        self._goodput.mark_step(self.record.step)
        self._audits._last_step += steps

    def _on_message(self, host: str, message: AgentMessage, hosts: Collection[str]) -> None:
        if not isinstance(message, Heartbeat):
            return super()._on_message(host, message, hosts)
        members = self._state.hosts
        for sender in filter(members.addresses.__contains__, hosts):
            members.hear(sender)
