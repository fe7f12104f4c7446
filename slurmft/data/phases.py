"""The built-in trainer's samples, through all the phases of a run.

Each source is cut into blocks, and its blocks are shuffled anew for each epoch. That makes an
endless tape of tokens, and a sample is the next stretch of its source's tape. A phase only says how
long those stretches are and which sources take turns. So a source goes on from where it was, and
no token comes twice in an epoch. With no phases a block is a sample, as in `samples.py`.

A sample always lies inside one block, so it is contiguous text. If a phase's samples would not, the
source is cut anew, as `tapes.py` explains.

Running jobs depend on this exact order. Nothing about a phase depends on a later one, except
data.shuffle and data.block_len, which are therefore part of a run's identity.
"""

import bisect
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from slurmft.config import Config
from slurmft.config.phases import Period, block_len, periods, shuffle
from slurmft.data.catalog import Catalog
from slurmft.data.order import Blend, part_seed
from slurmft.data.source import Source
from slurmft.data.stream import TokenStream
from slurmft.data.tapes import Recut, Tape
from slurmft.errors import InputError

MAX_NAME_CHARACTERS = 72
_Key = tuple[tuple[str, ...], int]


class Mix(NamedTuple):
    """Samples of one length from a blend of tapes, each read from its own offset on."""

    tapes: Sequence[Tape]
    blend: Blend
    seq_len: int
    global_batch: int
    offsets: Sequence[int]

    def start(self, batch: int, row: int) -> int:
        """The sample's first token in the stream."""
        part, draw = self.blend.at(batch * self.global_batch + row)
        return self.tapes[part].start(self.offsets[part] + draw * self.seq_len)

    def offsets_after(self, batches: int) -> list[int]:
        draws = zip(self.offsets, self.blend.draws(batches * self.global_batch), strict=True)
        return [offset + count * self.seq_len for offset, count in draws]


class _Part(NamedTuple):
    """Files that are shuffled as one: a weighted path, or all the paths of a run without any."""

    paths: tuple[str, ...]
    sources: list[Source]
    repeat: int = 0  # A path that is listed twice is two parts.

    @property
    def key(self) -> _Key:
        """It is the same in every phase, however the path is spelled."""
        return tuple(source.path for source in self.sources), self.repeat

    @property
    def tokens(self) -> int:
        return sum(source.tokens for source in self.sources)


class PhasedSamples:
    """Owns the stream of all the run's files, their tapes, and where each phase begins."""

    def __init__(self, config: Config, catalog: Catalog, validates: bool = False) -> None:
        self._config, self._periods = config, periods(config)
        listed = [_each_path(period.config.data.paths, catalog) for period in self._periods]
        is_unweighted = len({part.key for part in listed[0]}) > 1 and not config.data.weights
        self.is_split = is_unweighted and shuffle(config) == "apart"
        streamed = listed[0] if is_unweighted and not self.is_split else []
        self._blends = _blends(self._periods, listed, streamed)
        self._streamed = {part.key for part in streamed}
        parts = {part.key: part for parts, _ in self._blends for part in parts}
        taken_apart = [parts.pop(key) for key in list(parts) if key in self._streamed]
        _check_apart(list(parts.values()))
        paths = config.data.validation_paths if validates else ()
        separate = _each_path(paths, catalog) if paths else []
        every = [*parts.values(), *separate]
        self.stream = TokenStream([s for p in every for s in p.sources], config.model.vocab_size)

        first_lengths: dict[_Key, int] = {}
        for period, (used, _) in zip(self._periods, self._blends, strict=True):
            for part in used:
                first_lengths.setdefault(part.key, period.config.data.seq_len)
        self._tapes: dict[_Key, Tape] = {}
        self._held_out: dict[_Key, Tape] = {}
        self._separate: list[Tape] = []
        named = [*every, *(streamed if taken_apart else ())]
        first, least, names = 0, block_len(config), _names(named)
        for number, (part, name) in enumerate(zip(every, names, strict=False)):
            whole = Tape(name, first, part.tokens, 1, part_seed(config.run.seed, number))
            if number < len(parts):
                kept = part.tokens - int(part.tokens * config.data.validation_fraction)
                length = _round_up(least, first_lengths[part.key])
                self._tapes[part.key] = _checked(replace(whole, tokens=kept, block_len=length))
                rest = replace(whole, first=first + kept, tokens=part.tokens - kept)
                self._held_out[part.key] = rest
            else:
                self._separate.append(replace(whole, seed=config.run.seed))
            first += part.tokens
        self._validated = list(self._held_out.values())  # each source's own held-out tokens
        if taken_apart:
            self._cut_stream(streamed, names[len(every) :], {part.key for part in taken_apart})
        self._first_batches: list[int] = []
        self.place(lambda step: step - 1)

    def _cut_stream(self, streamed: list[_Part], names: list[str], apart: set[_Key]) -> None:
        """Gives each of the stream's paths its whole blocks, and its part of the held-out end."""
        key, end, own_ends = self._blends[0][0][0].key, 0, []
        stream, held_out = self._tapes[key], self._held_out[key]
        for number, (part, name) in enumerate(zip(streamed, names, strict=True)):
            first, held_from = _round_up(end, stream.block_len), max(end, held_out.first)
            end += part.tokens
            own_ends.append(
                replace(held_out, name=name, first=held_from, tokens=max(0, end - held_from))
            )
            if part.key in apart:
                tokens = max(0, min(end, stream.tokens) - first)
                seed = part_seed(stream.seed, -1 - number)
                self._tapes[part.key] = _checked(Tape(name, first, tokens, stream.block_len, seed))
                self._held_out[part.key] = held_out
        self._validated[:1] = own_ends

    def place(self, batch_of: Callable[[int], int]) -> None:
        """Works out each phase's first batch, given each step's. A skip counts where it begins."""
        firsts = [0, *(batch_of(period.start_step - 1) + 1 for period in self._periods[1:])]
        if firsts == self._first_batches:
            return
        self._first_batches, self.mixes = firsts, list[Mix]()
        reached: dict[_Key, tuple[Tape, int]] = {}
        for number, (parts, blend) in enumerate(self._blends):
            if number:
                last, keys = self.mixes[-1], (part.key for part in self._blends[number - 1][0])
                ends = last.offsets_after(firsts[number] - firsts[number - 1])
                reached.update(zip(keys, zip(last.tapes, ends, strict=True), strict=True))
            config = self._periods[number].config
            seq_len = config.data.seq_len
            tapes, offsets = zip(*(self._go_on(p, seq_len, reached) for p in parts), strict=True)
            self.mixes.append(Mix(tapes, blend, seq_len, config.train.global_batch, offsets))

    def _go_on(
        self, part: _Part, seq_len: int, reached: dict[_Key, tuple[Tape, int]]
    ) -> tuple[Tape, int]:
        """A tape whose blocks are whole samples, and the offset of a phase's first on it."""
        own = self._tapes[part.key]
        length = max(1, own.block_len // seq_len) * seq_len
        before = reached[self._blends[0][0][0].key] if part.key in self._streamed else (own, 0)
        tape, offset = reached.get(part.key, before)
        if (tape.name, tape.block_len) == (own.name, length):
            return tape, _round_up(offset, seq_len)  # This leaves out less than a sample.
        return _checked(own.recut(length, tape, offset)), 0

    def find(self, batch: int) -> tuple[Mix, int]:
        """The mix that has this batch of the run, and the batch's number in it."""
        number = bisect.bisect_right(self._first_batches, batch) - 1
        return self.mixes[number], batch - self._first_batches[number]

    def epochs(self) -> dict[str, float]:
        """How many times each source is read in the whole run, if no batch is skipped."""
        found: dict[str, float] = {}
        for mix, period, (parts, _) in zip(self.mixes, self._periods, self._blends, strict=True):
            ends = mix.offsets_after(period.steps)
            for part, tape, start, end in zip(parts, mix.tapes, mix.offsets, ends, strict=True):
                in_stream = found[self.mixes[0].tapes[0].name] if part.key in self._streamed else 0
                before = found.get(tape.name, in_stream)
                found[tape.name] = before + (end - start) / (tape.blocks * tape.block_len)
        return found

    def warnings(self) -> Iterator[str]:
        """What the order of the steps before a phase has left no way to avoid."""
        for period, mix in zip(self._periods, self.mixes, strict=True):
            tapes = zip(mix.tapes, mix.offsets, mix.offsets_after(period.steps), strict=True)
            recut = ((t, end) for t, start, end in tapes if isinstance(t, Recut) and not start)
            for tape, end in recut:
                if share := round(tape.share_read_before(end), 2):
                    yield (
                        f"{period.label}about {share:.0%} of the tokens from {tape.name} have been "
                        f"read before, since too few stretches of {tape.block_len:,} are wholly "
                        "unread. A source that is new would have none"
                    )
                    break
        data, bare = self._config.data, [tape.name for tape in self._validated if not tape.tokens]
        if bare and self._config.train.validates and not data.validation_paths:
            yield (
                f"{bare[0]} has no validation loss of its own, since the run has held out only the "
                "end of its stream: for a loss of each source, pass data.validation_paths"
            )

    def validation(self, number: int) -> tuple[Mix, dict[str, Mix]]:
        """A period's held-out samples: as it blends them, and of each source if there are several.

        A source with less held out than one sample is left out.
        """
        config, (parts, blend) = self._periods[number].config, self._blends[number]
        seq_len = config.data.seq_len

        def mix(tapes: Sequence[Tape], blend: Blend) -> Mix:
            cut = [replace(tape, block_len=seq_len) for tape in tapes]
            return Mix(cut, blend, seq_len, config.train.global_batch, [0] * len(cut))

        if each := self._separate:
            whole = mix([replace(each[0], tokens=sum(tape.tokens for tape in each))], Blend([1]))
        else:
            each, shares = self._validated, Counter[Tape]()
            for part, weight in zip(parts, blend.weights, strict=True):
                if (held_out := self._held_out[part.key]).tokens > seq_len:
                    shares[held_out] += weight  # A stream's paths share its end.
            if not shares:
                raise InputError(
                    f"{self._periods[number].label}too little data: no source has a whole sample "
                    "held out; raise data.validation_fraction, or give data.validation_paths"
                )
            whole = mix(
                list(shares), blend if len(shares) == len(parts) else Blend([*shares.values()])
            )
        enough = [tape for tape in each if tape.tokens > seq_len and len(each) > 1]
        return whole, {tape.name: mix([tape], Blend([1])) for tape in enough}


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _each_path(paths: Sequence[str], catalog: Catalog) -> list[_Part]:
    repeats: dict[str, Iterator[int]] = defaultdict(itertools.count)
    listed = zip(paths, catalog.sources(paths), strict=True)
    return [_Part((path,), sources, next(repeats[path])) for path, sources in listed]


def _blends(
    periods: list[Period], listed: list[list[_Part]], streamed: list[_Part]
) -> list[tuple[list[_Part], Blend]]:
    """Each period's parts and their blend.

    Paths without weights are blended by size, which lets each go on from where it was. Those that
    are `streamed` are one part, until a phase gives them weights or reads just some of them.
    """
    keys, blends = {part.key for part in streamed}, []
    stream = _Part(periods[0].config.data.paths, [s for part in streamed for s in part.sources])
    for period, parts in zip(periods, listed, strict=True):
        weights = period.config.data.weights
        shared = keys.intersection(part.key for part in parts)
        if shared and (weights or shared != keys):
            keys = set()
        elif shared:
            parts = [stream, *(part for part in parts if part.key not in keys)]
        blends.append((parts, Blend(weights or [max(1, part.tokens) for part in parts])))
    return blends


def _check_apart(parts: list[_Part]) -> None:
    owners: dict[str, _Part] = {}
    for part in parts:
        for file in () if part.repeat else part.key[0]:
            if (owner := owners.setdefault(file, part)) is not part:
                raise InputError(
                    f"{file} is in both {owner.paths[0]} and {part.paths[0]}, so a phase would "
                    "train on it again: name a source in the same way in every phase or, to repeat "
                    "it on purpose, link it under another name"
                )


def _checked(tape: Tape) -> Tape:
    if not tape.blocks:
        raise InputError(
            f"too little data: the train split of {tape.name} has {tape.tokens:,} tokens, and a "
            f"block needs {tape.block_len + 1:,}; add data, or lower data.seq_len or data.block_len"
        )
    return tape


def _names(parts: list[_Part]) -> list[str]:
    """Short names for metrics and messages: the last part of each path, or more to tell apart."""

    def ends(count: int) -> list[str]:
        split = ([path.rstrip(os.sep).split(os.sep) for path in part.paths] for part in parts)
        joined = ("+".join("/".join(words[-count:]) for words in paths) for paths in split)
        return [name[-MAX_NAME_CHARACTERS:] for name in joined]

    choices = [ends(count) for count in (1, 2, 3)]
    counts = [Counter(names) for names in choices]
    return [
        next((n for n, seen in zip(names, counts, strict=True) if seen[n] == 1), f"{names[0]}#{at}")
        for at, names in zip(itertools.count(1), zip(*choices, strict=True))
    ]
