"""Copies tensors to and from a slot, with a CRC32C for each chunk. The source is in csrc/.

It takes addresses and sizes, knows nothing of torch, and releases the GIL for anything long.
Buffers must be contiguous. Bad arguments raise ValueError, and CUDA failures RuntimeError.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from typing_extensions import Buffer

has_cuda: bool
"""Whether it was built with nvcc. If not, `Pinned` and plans for a GPU raise RuntimeError."""

def crc32c(data: Buffer, value: int = 0) -> int: ...
def crc32c_combine(first: int, second: int, second_size: int) -> int: ...
def checksums(data: Buffer, chunk_bytes: int) -> bytes:
    """The little-endian u32 CRC32C of each chunk. The last chunk may be short."""

def populate(buffer: Buffer) -> None:
    """Faults the pages in for writing. Contents do not change, even under a running copy.

    A shared mapping gets huge pages where the kernel will give them.
    """

def fingerprint(tensors: list[Any], kind: type) -> bytes | None:
    """Equal only if all addresses, devices, shapes and strides are, and dtypes of over one byte.

    `kind` is a base class of them all that has DLPack's C exchange API. None if that cannot
    describe one of them.
    """

def small_bytes(tensor: Any, kind: type, most_bytes: int) -> bytes | None:
    """A copy of its memory. None unless it is contiguous, on the CPU, not empty and small enough.

    `kind` and the storage are as for `maybe_not_finite`.
    """

def maybe_not_finite(
    tensors: list[Any],
    kind: type,
    engine: Engine | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> list[Any]:
    """All but the contiguous floats on the CPU that it has read, and found to be finite.

    `kind` is as for `fingerprint`. No tensor's storage may have been freed. The engine's threads
    begin to read while this one calls `meanwhile`, which must leave the tensors alone.
    """

def lane_sums(
    tensors: list[Any], kind: type, most_lanes: int, engine: Engine | None = None
) -> bytearray | None:
    """Each tensor's memory as rows of integers, and the u32 sum of each column, one after another.

    The integers have four bytes if the size and address allow, or else one. A row has the greatest
    common divisor of their number and `most_lanes`. None unless all are dense and on the CPU.
    The other arguments are as for `maybe_not_finite`.
    """

def entries(owners: list[Any], attribute: str) -> tuple[list[Any], tuple[tuple[Any, ...], bytes]]:
    """The values, other than None, in the mapping that each owner has as `attribute`.

    With them comes their outline: their names, and each one's owner as a native u32 index.
    """

def descendants(
    root: Any, attribute: str, once: bool = False
) -> tuple[list[Any], tuple[tuple[Any, ...], bytes]]:
    """`root`, and then depth first its `entries` and theirs. An owner is an index in the result.

    With `once` a node is passed over if it has been found before. Otherwise a cycle raises
    RecursionError.
    """

def unwrap(items: list[Any], kind: Any, attribute: str, keep_others: bool = True) -> list[Any]:
    """The `attribute` of each item whose class is just `kind`. Others stay, or else become None."""

class Witness:
    """Facts about the objects that can be reached from some roots, to be checked in one pass.

    Each fact must be about a root, or about an object that an earlier fact has found. If not, or
    if it cannot be recorded, that is a KeyError. Every object's address and class are facts too.
    An object is kept alive only if nothing else is recorded of it, so record all that matters of
    one, or nothing.
    """

    def start(self, roots: list[Any]) -> None:
        """Begins a stage. Other code may run between the checks of two stages."""

    def attributes(self, owners: list[Any], name: str) -> None: ...
    def lookups(self, dicts: list[Any], names: tuple[str, ...]) -> None:
        """What each dict has under these names, or that it has nothing."""

    def items(self, containers: list[Any], loose: Collection[Any] = ()) -> None:
        """The names and values, in order. Under a `loose` name or index, only the value's class."""

    def tensors(self, tensors: list[Any], kind: type) -> None:
        """What `fingerprint` tells of them."""

    def prefetch_native(self, tensor: Any, address: int) -> None:
        """Has a tensor's native object prefetched for the last fact. It changes no result."""

    def numbers(self, objects: list[Any]) -> list[int]:
        """Where `holds` will put these objects."""

    def close(self) -> None:
        """Ends the recording."""

    def holds(self, stage: int, roots: list[Any], found: list[Any]) -> bool:
        """Checks a stage, and adds its objects to `found`, which has those of earlier stages."""

class Plan:
    """One region of a slot, cut into equal chunks whatever the tensors' edges. Build it once.

    Segments are (address, offset, nbytes), in order of offset and not overlapping, all on one
    device; -1 is the CPU. Gaps are saved as zeros and count in the CRCs. Copies are fastest with
    offsets that are multiples of 64 and chunks of 256 KiB.
    """

    def __init__(
        self,
        segments: Sequence[tuple[int, int, int]],
        size: int,
        chunk_bytes: int,
        device: int = -1,
    ) -> None: ...

class Copy:
    """A save in flight. Thread-safe. Dropping it waits for it, as does the interpreter's exit.

    It holds `region` and `crcs` until a call finds it complete. The caller keeps the source tensors
    alive until `wait` returns, or on the CPU `fence`.
    """

    def fence(self, stream: int = 0) -> None:
        """After it the sources may change.

        On the CPU the caller helps to finish. On a GPU `stream` waits and the host does not. In a
        forked child it does nothing.
        """

    def wait(self) -> None:
        """Returns once `region` and `crcs` are complete. Does not take the work over."""

    def done(self) -> bool: ...

class Engine:
    """A thread pool, and a side stream for each GPU, made on first use and again after a fork.

    The caller is one of the `threads`, except in a lazy save. `stream` is the CUDA stream whose
    work produces and then uses the tensors: `torch.cuda.current_stream(device).cuda_stream`.
    """

    def __init__(self, threads: int) -> None: ...
    def save(
        self, plan: Plan, region: Buffer, crcs: Buffer, lazy: bool = False, stream: int = 0
    ) -> Copy:
        """Copies the tensors to `region`, and each chunk's CRC to `crcs`.

        Unless it is lazy, the copy comes back fenced. On a GPU it still has to be waited for.
        """

    def load(self, plan: Plan, region: Buffer, crcs: Buffer, stream: int = 0) -> list[int]:
        """Copies `region` to the tensors, and returns the chunks that failed their CRC.

        Failed chunks are copied too, so the tensors then hold bad bytes.
        """

class Pinned:
    """Registers a buffer with CUDA until closed, so that GPUs copy to it at full rate."""

    def __init__(self, buffer: Buffer) -> None: ...
    def close(self) -> None: ...
