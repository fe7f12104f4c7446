import math
import resource
import signal
import tempfile

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmft.errors import CorruptError
from slurmft.history.branches import surviving_rows
from slurmft.history.entries import AnyEntry
from slurmft.history.journal import JournalWriter, read_record
from slurmft.history.metrics import MetricsWriter
from slurmft.history.record import RunRecord
from slurmft.history.rundir import RunDir
from slurmft.system.files import Appender
from tests.control.scenario import Scenario


@pytest.fixture(scope="module")
def entries():
    world = Scenario("train.steps=25")
    world.run_to(12)
    world.kill(world.host_of(1))
    world.run()
    return [msgspec.json.decode(line, type=AnyEntry) for line in world.entries]


@settings(max_examples=25)
@given(data=st.data())
def test_a_summary_at_any_point_and_a_torn_last_line_give_the_same_tables(entries, data):
    summary_at, new_controller_at = (data.draw(st.integers(0, len(entries) - 1)) for _ in "12")
    with tempfile.TemporaryDirectory() as folder:
        run, record = RunDir(folder), RunRecord()
        run.journal.mkdir()
        writer = JournalWriter(run, 1)
        for index, entry in enumerate(entries):
            if index == new_controller_at:
                writer.close()
                with run.journal_file(1).open("ab") as file:
                    file.write(b'{"type":"StateChanged","at')
                writer = JournalWriter(run, 2)
            writer.append([entry])
            record.apply(entry)
            if index == summary_at:
                run.summary_file.write_bytes(writer.summary(record))
        writer.close()
        assert read_record(run) == record
        run.summary_file.write_bytes(b"")
        assert read_record(run) == record


def test_a_damaged_journal_is_named(tmp_path):
    run = RunDir(tmp_path)
    run.journal.mkdir()
    run.journal_file(1).write_bytes(b"nonsense\n")
    with pytest.raises(CorruptError, match=r"000001\.jsonl is damaged at byte 0"):
        read_record(run)


def test_lines_that_a_full_disk_refused_are_written_whole_once_there_is_room(tmp_path):
    file = Appender(tmp_path / "lines")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (4, limits[1]))
    try:
        file.add(b"first line\n")
        with pytest.raises(OSError, match="too large"):
            file.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    file.add(b"second\n")
    file.flush()
    file.close()
    assert (tmp_path / "lines").read_bytes() == b"first line\nsecond\n"


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 5), st.lists(st.floats(), max_size=6)), max_size=6))
def test_metrics_are_the_surviving_history_and_floats_round_trip(generations):
    with tempfile.TemporaryDirectory() as folder:
        run, expected = RunDir(folder), []
        writer = MetricsWriter(run)
        for generation, (undone, losses) in enumerate(generations, 1):
            del expected[max(0, len(expected) - undone) :]
            writer.begin(generation, len(expected))
            for loss in losses:
                expected.append(loss)
                writer.append({"step": len(expected), "loss": loss})
        writer.close()
        rows = list(surviving_rows(run))
    assert [row["step"] for row in rows] == list(range(1, len(expected) + 1))
    for row, loss in zip(rows, expected, strict=True):
        assert row["loss"] == loss or (math.isnan(loss) and math.isnan(row["loss"]))
