"""The child that writes an export. The job comes on stdin, and a refusal goes to stdout."""

import logging
import sys

import msgspec

from slurmft.checkpoint.reader import Reader
from slurmft.checkpoint.repository import Repository
from slurmft.convert.export import Job
from slurmft.errors import Error, InputError
from slurmft.system.orphans import die_with


def write(job: Job) -> None:
    with Reader(Repository(job.uri), job.id) as reader:
        if job.format == "hf":
            from slurmft.convert import hf

            hf.write(reader, job)
        else:
            from slurmft.convert import dcp

            dcp.write(reader, job)


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    logging.basicConfig(format="slurmft: %(message)s")
    try:
        write(msgspec.json.decode(sys.stdin.buffer.read(), type=Job))
    except (Error, OSError) as error:
        print(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
