"""Which hosts have gone silent, in constant time per heartbeat."""

from collections import OrderedDict
from itertools import islice, takewhile

QUIET_SHARE = 0.25


class Liveness:
    """Owns when each host was last heard from."""

    def __init__(self, silence_seconds: float) -> None:
        self._silence_seconds = silence_seconds
        self._heard: OrderedDict[str, float] = OrderedDict()  # longest silent first
        self._deaf_seconds = 0.0  # times are on a clock that stops while the listener is deaf

    def hear(self, host: str, now: float) -> None:
        self._heard[host] = now - self._deaf_seconds
        self._heard.move_to_end(host)

    def forget(self, host: str) -> None:
        self._heard.pop(host, None)

    def excuse(self, seconds: float) -> None:
        """The listener itself was stalled or cut off for this long, which proves nothing."""
        self._deaf_seconds += seconds

    def silent(self, now: float) -> list[str]:
        return self._unheard_since(now - self._silence_seconds)

    def quiet(self, now: float, share: float = QUIET_SHARE) -> list[str]:
        """The hosts that have missed a few heartbeats: this share of those that they may miss."""
        return self._unheard_since(now - self._silence_seconds * share)

    def latest(self, count: int) -> list[str]:
        return list(islice(reversed(self._heard), count))

    def is_mostly_quiet(self, now: float) -> bool:
        return 2 * len(self._unheard_since(now - self._silence_seconds / 2)) >= len(self._heard)

    def _unheard_since(self, since: float) -> list[str]:
        since -= self._deaf_seconds
        return [host for host, _ in takewhile(lambda item: item[1] <= since, self._heard.items())]
