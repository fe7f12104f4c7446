"""In place of weights: what has been trained on, and whether anything has corrupted it."""

import random
from typing import NamedTuple, Self

from slurmft.protocol.overrides import ScheduleOverrides, Span

HEAL_STEPS = 200  # A spike that nobody rolls back lasts this long.


class State(NamedTuple):
    step: int = 0
    batch: int = -1  # the last that was trained on
    gaps: tuple[Span, ...] = ()  # the earlier batches that were skipped
    corrupted_by: frozenset[str] = frozenset()  # the wrong hosts that have had a part in it
    spiked_at: int | None = None
    is_wrong_in_a_test: bool = False  # in a step after which a self-test could show it

    def advance(self, step: int, overrides: ScheduleOverrides) -> Self:
        batch = overrides.batch_of(step)
        gaps = tuple(span for span in overrides.skips if self.batch < span[0] < batch)
        return self._replace(step=step, batch=batch, gaps=self.gaps + gaps)

    def follows(self, overrides: ScheduleOverrides) -> bool:
        """Whether an unbroken run with these overrides would have trained on the same batches."""
        return not self.step or self[:3] == State().advance(self.step, overrides)[:3]

    @property
    def is_spiking(self) -> bool:
        return self.spiked_at is not None and self.step < self.spiked_at + HEAL_STEPS

    def scalars(self, rng: random.Random) -> dict[str, float]:
        """A made-up curve, for the spike detector to watch."""
        loss = 1.6 + 9 * (1 + self.step / 30) ** -0.35 + 0.04 * rng.random()
        grad_norm = 0.2 + 3 * self.step**-0.4 + 0.05 * rng.random()
        if self.is_spiking:
            loss, grad_norm = 2 * loss, 20 * grad_norm
        return {"loss": loss, "grad_norm": grad_norm}
