"""One generation's workers as a whole: no step ends unless every one of them takes part."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from slurmft.checkpoint.ids import SnapshotId
from slurmft.config.ranks import node_count
from slurmft.health.blame import Failure
from slurmft.protocol import messages as msg
from slurmft.simulation.state import State

if TYPE_CHECKING:
    from slurmft.simulation.crew import WorkerGroup
    from slurmft.simulation.world import World


class Outcome(NamedTuple):
    state: State
    seconds: float
    scalars: dict[str, float]
    nan_makers: set[str]


class Job:
    def __init__(self, world: "World", start: msg.Start) -> None:
        self._world = world
        self._clock = world.clock
        self.start = start
        self.config = world.site.fitted
        self.timings = world.site.timings
        self.state = world.states[start.restore.id] if start.restore else State()
        self.seats: dict[str, int] = {}
        self.crews: list[WorkerGroup] = []
        self.hung: set[str] = set()
        self.absent: set[str] = set()  # the hosts whose ranks take no further part
        self.is_over = False
        self.played_steps = self.ailing_since = 0
        self._arrived = 0

    def join(self, crew: "WorkerGroup", seats: dict[str, int]) -> None:
        self.crews.append(crew)
        self.seats |= seats
        if len(self.seats) == node_count(self.config):
            self._clock.after(self.timings.start_seconds, self.together, self._restore)

    @property
    def is_blocked(self) -> bool:
        return bool(self.absent) and not self.is_over

    def block(self, host: str) -> None:
        """The others wait for this host until they time out."""
        if host in self.seats:
            self.absent.add(host)
            self._clock.after(self.config.parallel.timeout_seconds, self._time_out)
            self._world.watch()

    def slowdown(self) -> float:
        slow = self._world.hardware.slow
        return max((lag for host, lag in slow.items() if host in self.seats), default=0.0)

    def wrong_hosts(self) -> set[str]:
        return self.seats.keys() & self._world.hardware.wrong

    def arrive(self) -> None:
        """A crew has begun the next step."""
        self._arrived += 1
        if self._arrived == len(self.crews):
            self._arrived = 0
            seconds = self.timings.step_seconds * (1 + self.slowdown())
            if any(crew.auditees for crew in self.crews):
                seconds += self.timings.audit_step_seconds
            self._clock.after(seconds, self.together, self._end_step, seconds)

    def advance(self, step: int) -> None:
        self.state = self.state.advance(step, self.start.overrides)
        if wrong := self.wrong_hosts():
            self.state = self.state._replace(spoilt_by=self.state.spoilt_by | wrong)

    def remember(self, id: SnapshotId, state: State) -> None:
        self._world.states[id] = state

    def together(self, call: Callable[..., None], *arguments: object) -> None:
        """A collective ends only when every host can be reached."""
        if self.is_blocked or self.is_over:
            return
        if (healed_at := self._world.fleet.reachable_at(self.seats)) > self._clock.now:
            self._clock.at(healed_at, self.together, call, *arguments)
        else:
            call(*arguments)

    def _restore(self) -> None:
        for crew in self.crews:
            crew.restore()

    def _end_step(self, seconds: float) -> None:
        world = self._world
        self.advance(self.state.step + 1)
        self.played_steps += 1
        flaw = world.bad_batches.get(self.state.batch)
        if flaw == "spike":
            self.state = self.state._replace(spiked_at=self.state.step)
        makers = (
            set(self.seats) if flaw == "nan" else self.seats.keys() & world.hardware.making_nans
        )
        outcome = Outcome(self.state, seconds, self.state.scalars(world.chance), makers)
        for crew in self.crews:
            self._clock.after(world.jitter(), crew.end_step, outcome)

    def _time_out(self) -> None:
        waiting = (host for host in self.seats if host not in self.absent)
        if not self.is_over and self is self._world.job and (host := next(waiting, None)):
            rank = self.seats[host] * self.config.cluster.ranks_per_host
            failure = Failure(rank, self._clock.now, "timed out", "", communication=True)
            self._world.fleet.crash(host, msg.Failed(self.start.generation, failure))
