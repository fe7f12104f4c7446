"""The name of a snapshot, and of the checkpoint made from it."""

from typing import Literal

from msgspec import Struct

# How a run went back to before a checkpoint; see `marks`.
Branch = Literal["abandoned", "left", "tip"]


class SnapshotId(Struct, frozen=True, order=True, array_like=True):
    """Ordered by generation first: after a rollback, a lower step is the newer one."""

    generation: int
    step: int

    def __str__(self) -> str:
        return f"step {self.step} of generation {self.generation}"
