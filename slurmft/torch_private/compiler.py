"""What a zygote needs of torch.compile's private parts."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock


def import_compiler() -> None:
    """Imports what the first call of a compiled function would."""
    importlib.import_module("torch._inductor.compile_fx")


def fake_backend() -> str:
    """Registers the backend that has no threads and no sockets, and returns its name."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    return "fake"


@contextmanager
def without_helpers() -> Iterator[None]:
    """A context in which compiling starts no thread and no pool of processes."""
    bar = importlib.import_module("torch.hub").tqdm  # Even a hidden bar starts a monitor thread.
    with (
        importlib.import_module("torch._inductor.config").patch(compile_threads=1),
        mock.patch.object(bar, "monitor_interval", 0, create=True),
    ):
        yield
