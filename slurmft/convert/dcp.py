"""torch.distributed.checkpoint's files, with each slab as one of a tensor's chunks.

`dcp.save` keeps every tensor of a file until the file is done, so the chunks are written here.
"""

import io
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.storage import WriteResult

from slurmft.checkpoint.reader import Reader
from slurmft.checkpoint.values import dtype_named
from slurmft.convert import slabs
from slurmft.convert.export import Job
from slurmft.convert.state import Stored, nested_state
from slurmft.torch_private import optional

FILE_BYTES = 5 * 10**9


def write(reader: Reader, job: Job) -> None:
    slabs.check_copies(reader, reader.groups.keys() | reader.value_ranks.keys())
    flat, paths = optional.flatten_state_dict(nested_state(reader))
    entries: dict[str, Any] = {}
    names: dict[str, list[str]] = defaultdict(list)  # One tensor may have many names.
    for name, item in flat.items():
        if isinstance(item, Stored):
            group = reader.groups[item.key][0]
            names[item.key].append(name)
            properties = meta.TensorProperties(dtype_named(group.dtype))
            entries[name] = meta.TensorStorageMetadata(properties, torch.Size(group.shape), [])
        else:
            entries[name] = meta.BytesStorageMetadata()

    def chunks() -> Iterator[tuple[meta.MetadataIndex, Any]]:
        for key, box, slab in slabs.stream(reader, names):
            for name in names[key]:
                listed = entries[name].chunks
                listed.append(meta.ChunkStorageMetadata(*map(torch.Size, box)))
                yield meta.MetadataIndex(name, box.offset, len(listed) - 1), slab

    plain = ((meta.MetadataIndex(n), item) for n, item in flat.items() if type(item) is not Stored)
    results, number, encoded = [], 0, io.BytesIO()
    for index, item in chain(plain, chunks()):
        path = Path(job.folder, f"__0_{number}.distcp")
        encoded.seek(0)
        torch.save(item, encoded)  # Given the file itself, torch.save would hide a full disk.
        with path.open("ab") as file, encoded.getbuffer() as data:
            start = file.tell()
            file.write(data[: encoded.tell()])
            end = file.tell()
        place = optional.StorageInfo(path.name, start, end - start)  # The format pickles it.
        results.append(WriteResult(index, end - start, place))
        number += end >= FILE_BYTES
    FileSystemWriter(job.folder).finish(meta.Metadata(entries, planner_data=paths), [results])
