"""What a worker can say about where it is stuck.

Two sources are needed. gloo blocks the main thread, which its stack shows, but leaves sends and
receives out of the flight record. NCCL returns at once, so the main thread blocks at whatever next
needs the GPU, and only the flight record shows that it is waiting.
"""

import json
import os
import sys
import sysconfig
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from slurmft.health import hangs
from slurmft.system.files import replace_file
from slurmft.torch_private import optional
from slurmft.worker.guards.switch import Switch

FLIGHT_RECORD_VERSION = 1

_STDLIB = sysconfig.get_path("stdlib") + "/"
_TORCH = os.path.dirname(torch.__file__) + "/"
_WORKER = tuple(str(Path(__file__).parents[1] / name) for name in ("session.py", "slots.py"))

Entry = dict[str, Any]  # one operation in a flight record

_switch = Switch("the reading of flight records")
_since_ns = 0


def forget_past() -> None:
    """Leaves out the operations so far, since the next process groups take the same names."""
    global _since_ns
    _since_ns = time.time_ns()


def check() -> None:
    """Tries torch's private names, so that any note of them comes before the first hang."""
    with _switch:
        optional.flight_recorders(), _group_names()


def describe(rank: int, step: int, phase: str) -> hangs.RankState:
    """The main thread's state. Call it from another thread."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    stack = traceback.StackSummary.extract(
        traceback.walk_stack(frame), limit=hangs.TOP_FRAMES, lookup_lines=False
    )
    frames = tuple(hangs.format_frame(f.filename, f.lineno or 0, f.name) for f in stack)
    state = hangs.RankState(rank, True, "", step, phase, frames=frames)
    with _switch:
        return _with_flight_records(state, stack)
    # With no record, a rank that waits for NCCL would look stuck, and be blamed.
    return replace(state, waiting=_is_waiting(stack, [], on_gpu=torch.cuda.is_initialized()))


def _with_flight_records(state: hangs.RankState, stack: traceback.StackSummary) -> hangs.RankState:
    records = _flight_records()
    entries = [entry for record in records.values() for entry in record["entries"]]
    entries = [entry for entry in entries if entry["time_created_ns"] >= _since_ns]
    unfinished = _unfinished(entries)
    names = _group_names()
    group = operation = ""
    if unfinished:
        oldest = unfinished[0]
        operation = oldest["profiling_name"].partition(":")[2]
        group = "" if oldest["is_p2p"] else names.get(oldest["process_group"][0], "")
    firsts = [record["entries"][0] for record in records.values()]
    whole = all(first["record_id"] == 0 or first["time_created_ns"] < _since_ns for first in firsts)
    return replace(
        state,
        waiting=_is_waiting(stack, unfinished),
        groups=_progress(names, entries, unfinished, whole=whole and bool(records)),
        pending_group=group,
        pending_operation=operation,
    )


def dump_stacks(path: str | os.PathLike[str]) -> None:
    """Writes every thread's stack. They are read under the GIL, so that none changes meanwhile."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    text = "\n".join(
        f"Thread {names.get(ident, ident)} (most recent call first):\n"
        + "".join(
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
            for frame, line in traceback.walk_stack(top)
        )
        for ident, top in sys._current_frames().items()
    )
    replace_file(Path(path), text.encode(errors="backslashreplace"), sync=False)


def dump_flight_record(path: str | os.PathLike[str]) -> None:
    """Writes torch's records of recent operations, under the name of each backend that has any."""
    with _switch:
        text = json.dumps({"version": FLIGHT_RECORD_VERSION, **_flight_records()})
        replace_file(Path(path), text.encode(), sync=False)  # It will be killed soon.


def _flight_records() -> dict[str, dict[str, Any]]:
    records = {backend: json.loads(dump()) for backend, dump in optional.flight_recorders().items()}
    return {backend: record for backend, record in records.items() if record.get("entries")}


def _unfinished(entries: list[Entry]) -> list[Entry]:
    """The unfinished operations, oldest first.

    The parts of an NCCL batch stay "scheduled" forever, but an entry for the whole batch follows
    them, with the same numbers. gloo never marks an entry "completed", only retired.
    """
    latest = {
        (e["pg_id"], *e["process_group"], e["collective_seq_id"], e["p2p_seq_id"]): e
        for e in entries
    }
    unfinished = [e for e in latest.values() if not e["retired"] and e["state"] != "completed"]
    return sorted(unfinished, key=lambda entry: entry["time_created_ns"])


def _group_names() -> dict[str, str]:
    """Maps torch's name of each group of several ranks to a short one that its ranks share."""
    return {
        group.group_name: f"{group.group_desc}@{min(ranks)}/{group.group_name[:6]}"
        for group, ranks in list(optional.group_ranks.items())
        if isinstance(group, torch.distributed.ProcessGroup) and len(ranks) > 1
    }


def _progress(
    names: dict[str, str], entries: list[Entry], unfinished: list[Entry], whole: bool
) -> tuple[hangs.Progress, ...]:
    """A group with no entry is at 0 if the record is whole, and unknown once it has wrapped."""
    enqueued = dict.fromkeys(names, 0) if whole else {}
    # Take the highest number, since a group with two backends has its entries in two records.
    ordered = sorted(entries, key=lambda entry: entry["collective_seq_id"])
    enqueued |= {entry["process_group"][0]: entry["collective_seq_id"] for entry in ordered}
    completed = {
        entry["process_group"][0]: entry["collective_seq_id"] - 1
        for entry in reversed(unfinished)
        if not entry["is_p2p"]
    }
    return tuple(
        hangs.Progress(names[name], count, completed.get(name, count))
        for name, count in enqueued.items()
        if name in names
    )


def _is_waiting(
    stack: traceback.StackSummary, unfinished: list[Entry], on_gpu: bool = False
) -> bool:
    path = stack[0].filename
    if hangs.is_communication(frame.filename for frame in stack):
        return True
    # The Worker waits for the GPU's last step by way of its own threads, and so on a lock.
    callers = (frame.filename for frame in stack if not _is_stdlib(frame.filename))
    is_locked = _is_stdlib(path) and not next(callers, "").startswith(_WORKER)
    if is_locked or path.startswith(_TORCH + "utils/data/"):
        return False  # It waits for a lock, a queue or a socket, whatever else is in flight.
    if on_gpu or any(entry["profiling_name"].startswith("nccl") for entry in unfinished):
        return True
    if unfinished and path.startswith(_TORCH):
        return True  # DDP waits like this at the end of the backward pass.
    # A `wait` with no frame of its own is native: the handle of an asynchronous operation.
    return ".wait(" in (stack[0].line or "")


def _is_stdlib(path: str) -> bool:
    return path.startswith(_STDLIB) and "-packages/" not in path
