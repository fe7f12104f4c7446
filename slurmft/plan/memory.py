"""A chip's peak memory under the built-in trainer.

A child process measures the trainer's parts (`slurmft.train.sizing`). Here one step is played
through in the schedule's own order, adding up what each pass takes and gives back.
"""

import re
import subprocess
import sys
from collections import Counter

import msgspec
from msgspec import Struct

from slurmft.config import Config
from slurmft.config.phases import periods
from slurmft.errors import Error
from slurmft.train.layout import microbatches
from slurmft.train.parameters import SAVED_BYTES_PER_PARAMETER

FP32_BYTES = 4


class Block(Struct):
    """An embedding, a layer or a head: what FSDP gathers and reduces as one. In parameters."""

    kind: str
    sharded: int
    gathered: int


class Rank(Struct):
    pp_rank: int
    stages: dict[int, list[Block]]
    microbatches: int  # those in `order`, which stops soon after the pipeline is full
    order: list[tuple[str, int]]  # forward or backward, and the stage

    @property
    def blocks(self) -> list[Block]:
        return [block for blocks in self.stages.values() for block in blocks]

    @property
    def shard_bytes(self) -> int:
        return SAVED_BYTES_PER_PARAMETER * sum(block.sharded for block in self.blocks)


class Span(Struct):
    """One block's pass over one microbatch, against the memory in use when it began."""

    kept_bytes: int
    peak_bytes: int


class Sizing(Struct):
    ranks: list[Rank]
    forward: dict[str, Span]
    backward: dict[str, Span]  # the head's has its forward too, since nothing runs between them
    embedding_gradient_bytes: int


def fullest_phase(config: Config) -> Config:
    """The one with the longest samples, and of those the largest batch."""
    reached = (each for _, steps, each in periods(config) if steps)
    return max(reached, key=lambda each: (each.data.seq_len, each.train.global_batch))


def measure(config: Config) -> Sizing:
    config = fullest_phase(config)
    command = [sys.executable, "-P", "-m", "slurmft.train.sizing"]
    child = subprocess.run(command, input=msgspec.json.encode(config), capture_output=True)
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        cause = (
            re.sub(r"\[rank\d+\]: ", "", lines[-1]) if lines else f"exit status {child.returncode}"
        )
        raise Error(f"cannot build the trainer to measure it: {cause}")
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=Sizing)


def peak(config: Config, sizing: Sizing, rank: Rank) -> dict[str, int]:
    """The bytes of tensors by their use, at the fullest moment of a step."""
    return _Step(fullest_phase(config), sizing, rank).play()


class _Step:
    """Owns the bytes in use, and their peak, as one rank's step is played through."""

    def __init__(self, config: Config, sizing: Sizing, rank: Rank) -> None:
        self._config, self._sizing, self._rank = config, sizing, rank
        self._width = 2 if config.train.dtype == "bf16" else FP32_BYTES
        tokens = config.train.micro_batch * config.data.seq_len // config.parallel.tp
        self._message_bytes = tokens * config.model.dim * self._width
        self._logits_bytes = tokens * config.model.vocab_size * self._width
        self._final = config.parallel.pp * config.parallel.stages_per_rank - 1
        uses = ("state", "gathered_weights", "gradients", "activations", "pipeline_buffers")
        self._held = self._peak = dict.fromkeys(uses, 0)
        self._unreduced: dict[int, int] = {}  # by the block's id
        self._reduced: set[int] = set()
        self._reducing_bytes = 0

    def play(self) -> dict[str, int]:
        rank, parallel = self._rank, self._config.parallel
        self._held = self._held | {"state": rank.shard_bytes, "gathered_weights": self._gathered()}
        # torch keeps a buffer for every message that a step receives. Interleaving also keeps
        # every one sent until the step ends, so those of passes left out of the order count now.
        total = microbatches(self._config)
        kept = total + (total - rank.microbatches) * (parallel.stages_per_rank > 1)
        neighbours = sum((stage > 0) + (stage < self._final) for stage in rank.stages)
        self._held["pipeline_buffers"] = kept * neighbours * self._message_bytes
        done: Counter[int] = Counter()
        for direction, stage in rank.order:
            if direction == "forward":
                self._forward(stage)
            else:
                done[stage] += 1
                self._backward(stage, last=done[stage] == rank.microbatches)
        return self._peak

    def _gathered(self) -> int:
        blocks = self._rank.blocks
        if not self._config.parallel.keep_gathered:  # the embedding, the head and two layers
            layers = [block for block in blocks if block.kind == "layer"]
            blocks = [block for block in blocks if block.kind != "layer"] + layers[:2]
        return self._width * sum(block.gathered for block in blocks)

    def _forward(self, stage: int) -> None:
        for block in self._rank.stages[stage]:
            if span := self._sizing.forward.get(block.kind):
                self._note("activations", span.peak_bytes)
                self._held["activations"] += span.kept_bytes

    def _backward(self, stage: int, last: bool) -> None:
        parallel, blocks = self._config.parallel, self._rank.stages[stage]
        piped = parallel.pp > 1
        reducing = not piped and (last or not parallel.keep_gathered)
        for block in reversed(blocks):
            if not reducing and id(block) not in self._unreduced:
                self._unreduced[id(block)] = self._gradient_bytes(block)
                self._held["gradients"] += self._gradient_bytes(block)
            span = self._sizing.backward[block.kind]
            output = self._logits_bytes if piped and block.kind == "head" else 0
            self._note("activations", span.peak_bytes + output)
            if block.kind != "head":
                self._held["activations"] -= self._sizing.forward[block.kind].kept_bytes
            if reducing:
                self._reduce(block)
        if parallel.stages_per_rank > 1:
            self._held["pipeline_buffers"] += self._message_bytes * (
                (stage > 0) + (stage < self._final)
            )
        if piped and last:
            for block in blocks:
                self._reduce(block)
        if reducing or last:
            self._set_reducing(0)

    def _gradient_bytes(self, block: Block) -> int:
        if block.kind == "embedding":
            return self._sizing.embedding_gradient_bytes
        return FP32_BYTES * block.gathered

    def _reduce(self, block: Block) -> None:
        """FSDP copies the gradients into one fp32 buffer, and keeps it until the next reduction."""
        if self._config.parallel.keep_gathered:
            self._held["gathered_weights"] -= self._width * block.gathered
        self._set_reducing(FP32_BYTES * block.gathered)
        unreduced = self._unreduced.pop(id(block), 0)
        fresh = 0 if unreduced else self._gradient_bytes(block) * self._width // FP32_BYTES
        self._note("gradients", fresh)
        self._held["gradients"] -= unreduced
        self._note("gradients", FP32_BYTES * block.sharded)
        if id(block) not in self._reduced:
            self._reduced.add(id(block))
            self._held["gradients"] += FP32_BYTES * block.sharded

    def _set_reducing(self, nbytes: int) -> None:
        self._held["gradients"] += nbytes - self._reducing_bytes
        self._reducing_bytes = nbytes

    def _note(self, use: str, passing_bytes: int) -> None:
        if sum(self._held.values()) + passing_bytes > sum(self._peak.values()):
            self._peak = self._held | {use: self._held[use] + passing_bytes}
