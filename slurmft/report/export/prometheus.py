"""A Prometheus endpoint. No label names a host or a rank, so a run's size adds no series."""

import ipaddress
import json
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from msgspec import field
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from slurmft.history.entries import State
from slurmft.history.journal import read_record
from slurmft.history.record import RunRecord
from slurmft.history.rundir import RunDir
from slurmft.report.export import state
from slurmft.report.export.tail import Batch, Cursor, batches
from slurmft.report.export.watch import Watch
from slurmft.system.files import replace_file

MAX_SCALARS = 512  # twice what one step may report, as a loop can make up new names for ever


class Saved(state.State):
    cursor: Cursor = Cursor()
    last_step_at: float | None = None
    # Each one's step, and its value as text: JSON has no NaN.
    scalars: dict[str, tuple[int, str]] = field(default_factory=dict)


def serve(watch: Watch) -> None:
    saved_file, export = state.path(watch.run, "prometheus"), watch.config.export
    gauges = Gauges(watch.run, state.load(saved_file, Saved))
    registry = CollectorRegistry()
    registry.register(gauges)
    server, _ = start_http_server(export.prometheus_port, export.prometheus_address, registry)
    try:
        _announce(watch)
        for batch in batches(watch, gauges.saved.cursor):
            gauges.saved = _advance(gauges.saved, batch)
            state.save(saved_file, gauges.saved)
    finally:
        server.shutdown()
        server.server_close()


def _announce(watch: Watch) -> None:
    """Writes the endpoint for Prometheus's file_sd_configs, since a requeue moves it."""
    address = ipaddress.ip_address(watch.config.export.prometheus_address)
    literal = f"[{address}]" if address.version == 6 else str(address)
    host = socket.gethostname() if address.is_unspecified else literal
    target = f"{host}:{watch.config.export.prometheus_port}"
    groups = [{"targets": [target], "labels": {"run": watch.run.path.name}}]
    state.directory(watch.run).mkdir(exist_ok=True)
    replace_file(state.path(watch.run, "prometheus-targets"), json.dumps(groups).encode())


def _advance(saved: Saved, batch: Batch) -> Saved:
    """Returns a new state with the batch applied, since a scrape may be reading the old one."""
    scalars, last_step_at = dict(saved.scalars), saved.last_step_at
    if batch.undone_after is not None:
        scalars = {name: kept for name, kept in scalars.items() if kept[0] <= batch.undone_after}
    for row in batch.rows:
        scalars.update((name, (row.step, repr(value))) for name, value in row.scalars.items())
        last_step_at = row.time
    newest = sorted(scalars.items(), key=lambda item: item[1][0])[-MAX_SCALARS:]
    return Saved(cursor=batch.cursor, last_step_at=last_step_at, scalars=dict(newest))


class Gauges(Collector):
    """Owns the newest scalars, and collects them with the run's record at each scrape."""

    def __init__(self, run: RunDir, saved: Saved) -> None:
        self._run = run
        self.saved = saved

    def collect(self) -> Iterator[Metric]:
        record, saved = read_record(self._run), self.saved
        yield from _totals(record, saved.last_step_at)
        states = {name: name == record.state for name in get_args(State)}
        yield _labelled("state", "1 for the run's state.", "state", states)
        hosts = Counter(active=0, spare=0, cordoned=0)
        hosts.update(host.state for host in record.hosts.values())
        yield _labelled("hosts", "Hosts in each state.", "state", hosts)
        # Not a counter: a rollback moves seconds out of `useful`.
        yield _labelled("wall_seconds", "Wall time by cause.", "cause", record.seconds)
        scalars = {name: float(value) for name, (_, value) in saved.scalars.items()}
        yield _labelled("scalar", "The newest value that the loop reported.", "name", scalars)
        incidents = CounterMetricFamily("slurmft_incidents", "Incidents so far.", labels=["kind"])
        for kind, count in Counter(incident.kind for incident in record.incidents).items():
            incidents.add_metric([kind], count)
        yield incidents


def _totals(record: RunRecord, last_step_at: float | None) -> Iterator[Metric]:
    wall_seconds = sum(record.seconds.values())
    goodput = record.seconds["useful"] / wall_seconds if wall_seconds else None
    newest = next(iter(record.usable_checkpoints()), None)
    step, created_at = (newest.id.step, newest.created_at) if newest else (None, None)
    for name, about, value in (
        ("step", "Optimizer steps completed.", record.step),
        ("total_steps", "Optimizer steps in the whole run.", record.total_steps),
        ("generation", "Starts of the workers.", record.generation),
        ("goodput_ratio", "Useful time over wall time.", goodput),
        ("step_timestamp_seconds", "When the last step ended.", last_step_at),
        ("checkpoint_step", "The step of the newest checkpoint.", step),
        ("checkpoint_timestamp_seconds", "When the newest checkpoint was made.", created_at),
    ):
        if value is not None:
            yield GaugeMetricFamily(f"slurmft_{name}", about, value)


def _labelled(name: str, about: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"slurmft_{name}", about, labels=[label])
    for key, value in values.items():
        family.add_metric([key], float(value))
    return family
