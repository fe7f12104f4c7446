"""A launch's plan, with the keys that `slurmft restart` has asked to change."""

import dataclasses
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from slurmft.config import Config
from slurmft.config.loading import with_values
from slurmft.errors import Error
from slurmft.history.lease import DisplacedError, Lease
from slurmft.history.requests import Inbox, Restart
from slurmft.history.rundir import RunDir
from slurmft.launcher.prepare import Plan
from slurmft.launcher.resume import carry_over
from slurmft.launcher.supervisor import RENEW_SECONDS

Planner = Callable[[Config, int | None], Plan]  # from a config, and the step to go back to
log = logging.getLogger(__name__)


def with_requests(
    config: Config, script: Sequence[str], requests: dict[str, Restart], planner: Planner
) -> Plan | None:
    """Returns None if no request changes a key, or if the changes are refused.

    A refusal is the requests' answer, and the run goes on as it was.
    """
    changing = {name: request for name, request in requests.items() if request.values}
    if not changing:
        return None
    values = {key: value for each in changing.values() for key, value in each.values.items()}
    steps = [each.from_step for each in requests.values() if each.from_step is not None]
    from_step = steps[-1] if steps else None
    try:
        plan = planner(carry_over(with_values(config, values), script, from_step)[0], from_step)
    except Error as error:
        log.warning("the run goes on without the change of %s: %s", ", ".join(values), error)
        for name in changing:
            Inbox(RunDir(config.run.dir)).answer(name, False, f"{error}. The run goes on as it was")
        return None
    return dataclasses.replace(plan, asked=tuple(values), requests=tuple(changing))


@contextmanager
def renewing(lease: Lease) -> Iterator[None]:
    """Between two launches no supervisor renews the lease, and checking the data may take long."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
            with suppress(OSError, DisplacedError):  # The next launch deals with these.
                lease.renew()

    thread = threading.Thread(target=renew, name="slurmft-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
