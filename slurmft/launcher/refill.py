"""When to ask Slurm for more hosts, and for how many. It has no clock and makes no call.

The supervisor runs this against Slurm (`slurm/pool.py`), and the simulator against its own queue.
"""

from slurmft.config import Config
from slurmft.config.ranks import node_count
from slurmft.control import events as ev

MAX_JOB_HOSTS = 16  # A small job fits into gaps in the schedule.
MAX_QUEUED_JOBS = 16
BATCHES = 8  # The spares are topped up once this share of them is gone, so that jobs stay few.
SETTLE_SECONDS = 6.0  # The hosts of a lost Slurm step are back within this time.
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 60.0, 3600.0


class Refill:
    """Owns the count of the run's good hosts and of those that are queued, and the back-off."""

    def __init__(self, is_possible: bool = True) -> None:
        self._is_possible, self._enabled = is_possible, False
        self._needed = self._spares = 0
        self._good: set[str] = set()  # the members, and the newcomers that are still being tested
        self._queued: dict[str, int] = {}  # each extra job's count of hosts
        self._own: set[str] = set()  # the queued jobs that no person has asked for
        self._avoid_seconds = 0.0
        self._avoided_until: dict[str, float] = {}
        self._short_since: float | None = None
        self._backoff_seconds = self._retry_at = 0.0

    @property
    def queued_jobs(self) -> list[str]:
        return list(self._queued)

    def avoided(self, now: float) -> list[str]:
        """The newcomers that have failed. Slurm would offer the same idle nodes again and again."""
        return [host for host, until in self._avoided_until.items() if until > now]

    def on_launch(self, config: Config, hosts: list[str]) -> None:
        """`hosts` are all that the launch can use, and those that it is about to be told of.

        `config` has the whole layout, so that a shrunk run asks for what it needs to grow back.
        """
        self._enabled = self._is_possible and config.cluster.refill
        self._needed, self._spares = node_count(config), config.cluster.spares
        self._avoid_seconds = config.slurm.bad_host_hours * 3600
        self._good = set(hosts)

    def on_message(self, message: ev.ToSupervisor, now: float) -> None:
        """Follows the controller's decisions."""
        match message:
            case ev.Cordoned(host=host):
                self._good.discard(host.id)
                # What has failed one newcomer may fail all, and must not use up the cluster.
                if host.on_probation and not host.probations:
                    self._turn_away(host.id, now)
            case ev.Readmitted(is_member=True):
                if message.host in self._good:  # A newcomer has passed its tests.
                    self._backoff_seconds = 0.0
                self._good.add(message.host)
            case ev.GiveBack() if message.host in self._good:  # It was refused before any test.
                self._good.discard(message.host)
                self._turn_away(message.host, now)
            case ev.Draining():
                self._good.discard(message.host)

    def _turn_away(self, host: str, now: float) -> None:
        self._avoided_until[host] = now + self._avoid_seconds
        self.on_failed(now)

    def on_queued(self, job_id: str, count: int, own: bool = False) -> None:
        self._queued[job_id] = count
        if own:
            self._own.add(job_id)

    def on_dequeued(self, job_id: str, hosts: list[str], now: float) -> None:
        """The job has started with these usable hosts. Without any, the next one must wait."""
        was_wanted = self._queued.pop(job_id, None) is not None and job_id in self._own
        self._own.discard(job_id)
        self._good.update(hosts)
        if was_wanted and not hosts:
            self.on_failed(now)

    def on_failed(self, now: float) -> None:
        """Slurm has refused a job, or the job has come to nothing."""
        if now >= self._retry_at:
            doubled = max(FIRST_BACKOFF_SECONDS, 2 * self._backoff_seconds)
            self._backoff_seconds = min(doubled, MAX_BACKOFF_SECONDS)
            self._retry_at = now + self._backoff_seconds

    def due_at(self, now: float) -> float | None:
        """When the next job is to be submitted, if one is."""
        batch = max(1, self._spares // BATCHES)
        if not self._enabled or self._missing() < batch or len(self._queued) >= MAX_QUEUED_JOBS:
            self._short_since = None
            return None
        if self._short_since is None:
            self._short_since = now
        return max(self._short_since + SETTLE_SECONDS, self._retry_at)

    def hosts_to_ask_for(self, now: float) -> int:
        due_at = self.due_at(now)
        return min(self._missing(), MAX_JOB_HOSTS) if due_at is not None and due_at <= now else 0

    def take_needless_job(self) -> str | None:
        """Forgets and returns a queued job that the run can do without, for it to be cancelled."""
        for job_id, count in reversed(self._queued.items()):
            if job_id in self._own and self._missing() + count <= 0:
                del self._queued[job_id]
                self._own.remove(job_id)
                return job_id
        return None

    def outlook(self, now: float) -> ev.HostsExpected:
        """Tells the controller whether, with no spare left, it is worth waiting for hosts."""
        return ev.HostsExpected(sum(self._queued.values()), self._enabled and now >= self._retry_at)

    def _missing(self) -> int:
        return self._needed + self._spares - len(self._good) - sum(self._queued.values())
