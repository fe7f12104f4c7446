"""The schedule of faults: a Poisson process with Llama 3's causes, or a recorded trace."""

import heapq
import itertools
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from slurmft.config import Config
from slurmft.errors import InputError
from slurmft.plan import formulas

DAY_SECONDS = 86_400.0
MAX_TRACE_BYTES = 64 << 20

Kind = Literal[
    "crash",  # a worker exits, and its host is sound
    "hang",  # a worker stops making progress, and its host is sound
    "gpu",  # a worker exits, and at its next look a probe finds the host broken
    "link",  # collectives block, until a probe or the step's deadline notices
    "wear",  # a probe finds the host broken while it still trains
    "dead",  # the host falls silent
    "dead_pair",  # and so does its peer
    "slow",
    "wrong",  # the host computes finite, wrong numbers from now on
    "spike",  # the next batch ruins the loss
]


class Fault(NamedTuple):
    seconds: float  # since the run began
    kind: Kind
    place: int  # in the allocation, whichever host is there by then


# The 419 unexpected interruptions of Llama 3 (arXiv 2407.21783, table 5), by how each would show.
LLAMA3: dict[Kind, int] = {
    "gpu": 256,  # a faulty GPU, its HBM3, SRAM or system processor
    "crash": 56,  # software and dependencies
    "dead": 46,  # unplanned maintenance, and every other part of a host
    "link": 42,  # switches, cables and NICs
    "hang": 7,  # NCCL watchdog timeouts
    "wrong": 6,
    "slow": 6,  # thermal faults
}

# The first words that a trace's class or description contains. Any other fault is a dead host,
# which is the slowest of the common ones to be noticed.
_TRACE_WORDS: list[tuple[Kind, tuple[str, ...]]] = [
    ("wrong", ("silent data",)),
    ("slow", ("width low", "speed low", "bandwidth low", "temperature high")),
    ("wear", ("fan", "redundancy lost", "battery", "correctable error", "single bit")),
    ("link", ("cable", "nic", "optical")),
    ("gpu", ("gpu",)),
]


class _Cause(msgspec.Struct, rename="pascal"):
    class_: str = msgspec.field(name="Class", default="")
    desc: str = ""


class _Event(msgspec.Struct):
    node_id: str | int
    event_time: Annotated[float, msgspec.Meta(ge=0, le=1e6)]  # in days
    event_type: Literal["fault_start", "fault_end"]
    fault_type: _Cause = msgspec.field(default_factory=_Cause)


class Trace(NamedTuple):
    name: str
    hosts: int
    seconds: float
    faults: list[Fault]  # in order; a place is one of its own hosts

    def mtbf_seconds(self, hosts: int) -> float:
        return self.seconds / len(self.faults) * self.hosts / hosts


def read_trace(path: Path, hosts: int) -> Trace:
    """InfiniteHBD's format. Its repairs are not used: a requeue always finds sound hosts."""
    try:
        if path.stat().st_size > MAX_TRACE_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TRACE_BYTES >> 20} MiB for a trace")
        events = msgspec.json.decode(path.read_text("utf-8-sig"), type=list[_Event])
    except OSError as error:
        raise InputError(f"cannot read the trace {path}: {error.strerror}") from None
    except (UnicodeDecodeError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not a fault trace in InfiniteHBD's JSON: {error}") from None
    places = {node: place for place, node in enumerate(dict.fromkeys(e.node_id for e in events))}
    if len(places) > hosts:
        raise InputError(
            f"{path} names {len(places):,} hosts, but simulate.trace_hosts is {hosts:,}: set it "
            "to the size of the traced cluster"
        )
    faults = [
        Fault(event.event_time * DAY_SECONDS, _kind(event.fault_type), places[event.node_id])
        for event in events
        if event.event_type == "fault_start"
    ]
    seconds = max((event.event_time for event in events), default=0) * DAY_SECONDS
    if not faults or not seconds:
        raise InputError(f"{path} has no fault_start event, or covers no time")
    return Trace(path.name, hosts, seconds, sorted(faults))


def _kind(cause: _Cause) -> Kind:
    text = f" {cause.class_} {cause.desc}".lower()
    found = (kind for kind, words in _TRACE_WORDS if any(f" {word}" in text for word in words))
    return next(found, "dead")


def schedule(config: Config, trace: Trace | None) -> Iterator[Fault]:
    """Endless, in order, and the same for a seed whatever the policy."""
    seed, hosts = config.run.seed, formulas.hosts(config)
    streams = []
    if per_day := config.simulate.spikes_per_day:
        spikes = _poisson(random.Random(f"spikes {seed}"), DAY_SECONDS / per_day)
        streams.append(Fault(seconds, "spike", 0) for seconds in spikes)
    allocated = hosts + config.cluster.spares
    faults = _tiled(trace, allocated, seed) if trace else [_mixed(config, hosts, seed)]
    return heapq.merge(*streams, *faults)


def _poisson(rng: random.Random, mean_seconds: float) -> Iterator[float]:
    return itertools.accumulate(rng.expovariate(1 / mean_seconds) for _ in itertools.count())


def _mixed(config: Config, hosts: int, seed: int) -> Iterator[Fault]:
    rng, simulate = random.Random(f"faults {seed}"), config.simulate
    mix: dict[Kind, int] = LLAMA3 if simulate.causes == "llama3" else {"crash": 1}
    for seconds in _poisson(rng, formulas.job_mtbf_seconds(config)):
        (kind,) = rng.choices(list(mix), list(mix.values()))
        if rng.random() < simulate.peer_loss_fraction and kind == "dead":
            kind = "dead_pair"
        yield Fault(seconds, kind, rng.randrange(hosts))


def _tiled(trace: Trace, hosts: int, seed: int) -> Iterator[Iterator[Fault]]:
    """Each block of the cluster replays the whole trace from a day of its own, bursts and all."""
    for block in range(math.ceil(hosts / trace.hosts)):
        rng = random.Random(f"block {block} {seed}")
        places = rng.sample(range(block * trace.hosts, (block + 1) * trace.hosts), trace.hosts)
        faults = [
            f._replace(place=places[f.place]) for f in trace.faults if places[f.place] < hosts
        ]
        if faults:
            yield _repeated(faults, trace.seconds, rng.uniform(0, trace.seconds))


def _repeated(faults: list[Fault], period_seconds: float, from_seconds: float) -> Iterator[Fault]:
    for lap in itertools.count():
        for fault in faults:
            if (seconds := fault.seconds + lap * period_seconds - from_seconds) > 0:
                yield fault._replace(seconds=seconds)
