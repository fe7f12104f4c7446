"""What the object stores share: their URIs, how a shard is cut up, and the host's window."""

import re

from slurmft.checkpoint.store.base import Store
from slurmft.checkpoint.store.retry import MAX_WINDOW, Window
from slurmft.errors import InputError

_MIN_PART_BYTES = 5 << 20
_MAX_PART_BYTES = 64 << 20  # Larger parts take fewer signatures, but cost more to repeat.
_MIN_RANGE_BYTES = 2 << 20
_MAX_PARTS = 9_990  # S3 and GCS take 10,000; a container's table may need some.
_FORMS = {
    "s3": ("s3://bucket/prefix", "a server other than AWS goes in AWS_ENDPOINT_URL"),
    "gs": ("gs://bucket/prefix", "a server other than Google's goes in GOOGLE_BASE_URL"),
    "az": ("az://container/prefix", "the account goes in AZURE_STORAGE_ACCOUNT_NAME"),
}


def plan_upload(size: int, copied: bool) -> tuple[int, int]:
    """The part size, and how many parts to have in flight."""
    smallest = max(_MIN_PART_BYTES, -(-size // _MAX_PARTS))
    if not copied:
        return max(smallest, min(-(-size // MAX_WINDOW), _MAX_PART_BYTES)), MAX_WINDOW
    # Parts that are copies, as compressed ones are, must together stay a small share of the shard.
    budget_bytes = size // 16
    part_bytes = max(smallest, min(budget_bytes // MAX_WINDOW, _MAX_PART_BYTES))
    return part_bytes, min(max(2, budget_bytes // part_bytes), MAX_WINDOW)


def plan_download(offset: int, out: memoryview) -> list[tuple[int, memoryview]]:
    """The ranges to fetch side by side, each as its offset and the memory that it fills."""
    step = max(_MIN_RANGE_BYTES, min(-(-len(out) // MAX_WINDOW), _MAX_PART_BYTES))
    return [(offset + start, out[start:][:step]) for start in range(0, len(out), step)]


class RemoteStore(Store):
    """Owns a prefix in a bucket, and the window that all its transfers share."""

    remote = True

    def __init__(self, scheme: str, location: str, compress: bool) -> None:
        bucket, _, prefix = location.partition("/")
        folders = [folder for folder in prefix.split("/") if folder]
        if not re.fullmatch(r"[\w.-]{3,255}", bucket, re.ASCII) or {".", ".."} & set(folders):
            form, hint = _FORMS[scheme]
            raise InputError(
                f"the location must read {form}, with no host, password, . or .. in it; {hint}"
            )
        super().__init__("/".join([f"{scheme}://{bucket}", *folders]), compress)
        self._bucket_name = bucket
        self._prefix = "".join(f"{folder}/" for folder in folders)
        self._window = Window()

    def _folder(self, prefix: str) -> str:
        return self._prefix + (prefix.rstrip("/") + "/" if prefix else "")
