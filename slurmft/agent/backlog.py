"""What an agent has said, so that a new controller can hear whatever the last one may have lost."""

import math
from collections import deque

from slurmft.protocol import messages as msg

MAX_KEPT_REPORTS = 20_000
# A new controller adopts only a generation that has restored, so it needs none of these.
_NOT_KEPT = (msg.Halted, msg.Spawned, msg.Restored, msg.Unrestorable, msg.Examined, msg.Repeated)


class Backlog:
    """Each method returns the messages that are to be sent now."""

    def __init__(self) -> None:
        self._unsent: list[msg.AgentMessage] = []
        self._kept: deque[msg.AgentMessage] = deque(maxlen=MAX_KEPT_REPORTS)
        self._holding_back = False  # until the controller knows what to do with reports

    def on_message(self, message: msg.AgentMessage, connected: bool) -> list[msg.AgentMessage]:
        is_report = isinstance(message, msg.Report)
        if is_report and not isinstance(message, _NOT_KEPT):
            self._kept.append(message)
        if connected and not (is_report and self._holding_back):
            return [message]
        if isinstance(message, msg.Signalled | msg.Found):
            self._unsent.append(message)
        return []

    def on_connected(self, join: msg.Join) -> list[msg.AgentMessage]:
        self._holding_back = join.warm
        unsent, self._unsent = self._unsent, []
        return [join, *unsent]

    def on_order(self, order: msg.Order) -> list[msg.AgentMessage]:
        if isinstance(order, msg.Start):
            self._kept.clear()
        elif isinstance(order, msg.Halt):
            order = msg.Replay(order.step, math.inf)
        if not isinstance(order, msg.Replay) or not self._holding_back:
            return []
        self._holding_back = False
        return list(filter(order.wants, self._kept))
