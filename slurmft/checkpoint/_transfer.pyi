"""The native side of the stores: HTTP transfers and byte planes. Work is done without the GIL."""

from typing_extensions import Buffer

def expected_crc32c(data: Buffer, crcs: Buffer, chunk_bytes: int, /) -> int:
    """The CRC32C of `data`, reading only what follows the chunks whose CRC32Cs `crcs` gives."""

def coded_bytes(size: int, mask: int, /) -> int:
    """How many of a block's bytes lie in the planes of `mask`."""

def split_planes(block: Buffer, out: Buffer, /) -> int:
    """Returns the mask of the planes worth coding, and puts those last in `out`.

    If there are none, `out` is not written.
    """

def join_planes(plain: Buffer, coded: Buffer, mask: int, out: Buffer, /) -> None: ...

class Client:
    """Settings and reusable connections. Thread-safe. RuntimeError if libcurl does not load."""

    def __init__(self, ca_bundle: str, proxy: str, stall_seconds: float, /) -> None: ...

class Response:
    id: int
    status: int  # 0 if the server gave none
    error: str  # why the exchange broke off, without the URL; empty if it ran to its end
    etag: bytes
    location: bytes
    body: bytes  # the start of any body that was not the range asked for

class Batch:
    """Transfers in flight, each on a native thread. For one calling thread."""

    def start(
        self,
        client: Client,
        url: str,
        headers: list[str],
        upload: bool,
        data: Buffer,
        ask_first: bool,
        /,
    ) -> int:
        """PUTs `data`, or GETs a range that fills it. Returns the id of the response.

        `ask_first` costs a round trip, but makes sure that the reason for a refusal is heard.
        """

    def wait(self, seconds: float, /) -> list[Response]:
        """The transfers that have ended, after waiting up to `seconds` for one."""

    def cancel(self) -> None:
        """Ends every transfer, and lets go of its buffer."""
