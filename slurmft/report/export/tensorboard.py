"""TensorBoard events, in export/tensorboard.

A session's START event makes TensorBoard drop what it has read from that step on. One follows each
rollback. One also opens each file, which undoes whatever a killed exporter wrote past its cursor.
"""

import os
import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from slurmft.report.export import state
from slurmft.report.export.tail import Cursor, Row, batches
from slurmft.report.export.watch import Watch

PREFIX = "events.out.tfevents."


class Saved(state.State):
    cursor: Cursor = Cursor()


def serve(watch: Watch) -> None:
    saved_file = state.path(watch.run, "tensorboard")
    directory = state.directory(watch.run) / "tensorboard"
    for folder in (directory.parent, directory):
        folder.mkdir(exist_ok=True)
    # TensorBoard reads files in the order of their names. Hosts' clocks differ, so we count.
    numbers = [int(f.name.removeprefix(PREFIX)) for f in directory.glob(PREFIX + "[0-9]" * 6)]
    cursor = state.load(saved_file, Saved).cursor if numbers else Cursor()
    with (directory / f"{PREFIX}{max(numbers, default=0) + 1:06}").open("xb") as file:
        records = RecordWriter(file)

        def write(events: list[Event]) -> None:
            for event in events:
                records.write(event.SerializeToString())
            file.flush()
            os.fsync(file.fileno())

        write([Event(wall_time=time.time(), file_version="brain.Event:2"), _start(cursor.step)])
        for batch in batches(watch, cursor):
            purge = [] if batch.undone_after is None else [_start(batch.undone_after)]
            write([*purge, *map(_scalars, batch.rows)])
            state.save(saved_file, Saved(cursor=batch.cursor))


def _start(after_step: int) -> Event:
    session = SessionLog(status=SessionLog.START)
    return Event(wall_time=time.time(), step=after_step + 1, session_log=session)


def _scalars(row: Row) -> Event:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in row.scalars.items()]
    return Event(wall_time=row.time, step=row.step, summary=Summary(value=values))
