"""Looks from outside at a worker that cannot answer, without touching it.

No signal is sent. A handler that walks stacks without the GIL can crash a sound rank, and a stopped
rank that is continued can finish its step and so hide the hang. py-spy only reads the memory.
"""

import subprocess
from importlib import metadata
from pathlib import Path

import msgspec

from slurmft.health import hangs

READ_SECONDS = 2.0


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Thread(msgspec.Struct):
    thread_name: str | None
    os_thread_id: int | None
    frames: list[_Frame]  # innermost first


def process_state(pid: int | None) -> str:
    """The kernel's letter for the process, or X if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1].decode() or "X"
    except OSError:
        return "X"


def observe(
    rank: int, pid: int, timeout_seconds: float = READ_SECONDS
) -> tuple[hangs.RankState, str]:
    """The rank's state, and the stacks of all its threads or the reason that there are none."""
    process = process_state(pid)
    try:
        threads = _read_threads(pid, timeout_seconds)
    except (OSError, ImportError, subprocess.SubprocessError, msgspec.DecodeError) as error:
        detail = (getattr(error, "stderr", None) or b"").decode(errors="replace")
        return hangs.RankState(rank, False, process), f"py-spy read no stack: {error}\n{detail}"
    main = next((t.frames for t in threads if t.os_thread_id == pid), [])
    state = hangs.RankState(
        rank,
        answered=False,
        process=process,
        waiting=hangs.is_communication(frame.filename for frame in main),
        frames=tuple(
            hangs.format_frame(frame.filename, frame.line, frame.name.rpartition(".")[2])
            for frame in main[: hangs.TOP_FRAMES]
        ),
    )
    return state, "\n".join(
        f"Thread {thread.thread_name or thread.os_thread_id} (most recent call first):\n"
        + "".join(f'  File "{f.filename}", line {f.line} in {f.name}\n' for f in thread.frames)
        for thread in threads
    )


def _read_threads(pid: int, timeout_seconds: float) -> list[_Thread]:
    # The program is found through its package, since a job's PATH need not have its folder.
    (program,) = (file.locate() for file in metadata.files("py-spy") or () if file.name == "py-spy")
    command = [str(program), "dump", "--nonblocking", "--json", "--pid", str(pid)]
    done = subprocess.run(command, capture_output=True, timeout=timeout_seconds, check=True)
    return msgspec.json.decode(done.stdout, type=list[_Thread])
