"""The outline, curves and recent rows, against a plain reading of every row."""

import json
import math
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmft.history.branches import recent_rows, surviving_rows
from slurmft.history.metrics import MetricsWriter
from slurmft.history.rundir import RunDir
from slurmft.report import curves, outline
from slurmft.report.curves import Curves
from slurmft.report.outline import FILE_NAME, Outline, OutlineWriter
from slurmft.report.timeline import Timeline


def write(run, generations, on_row=lambda row: None):
    """Each generation goes back some steps, then trains some."""
    metrics, step = MetricsWriter(run), 0
    for generation, (back, steps) in enumerate(generations, 1):
        first = step = max(0, step - back)
        metrics.begin(generation, step)
        for step in range(first + 1, first + steps + 1):
            loss = math.nan if step % 97 == 0 else generation + step * 7919 % 101 / 101
            row = {"step": step, "loss": loss, "grad_norm": None, "step_time_ms": 500.0}
            metrics.append(row | ({"rare": -step} if step % 50 == 0 else {}))
            on_row(row)
    metrics.close()


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 400)), min_size=1, max_size=5))
def test_every_reader_sees_the_surviving_history(generations):
    with tempfile.TemporaryDirectory() as folder:
        run = RunDir(folder)
        following, writer = Curves(run), OutlineWriter(run)

        def on_row(row):
            writer.add(row)
            if row["step"] % 150 == 0:
                following.between(0, None, 10)

        write(run, generations, on_row)
        rows = list(surviving_rows(run))
        for count in (1, 130, 5000):
            assert json.dumps(recent_rows(run, count)) == json.dumps(rows[-count:])
        if not rows:
            return
        losses = {row["step"]: row["loss"] for row in rows if row["step"] % 97}
        exact = following.between(0, None, 4000)["series"]
        steps, _, means, _ = exact["loss"]["points"]
        assert dict(zip(steps, means, strict=True)) == losses
        assert "grad_norm" not in exact
        undone = sum(map(len, exact["loss"]["abandoned"])) + len(exact["loss"]["not_finite"])
        assert len(losses) + undone == sum(steps for _, steps in generations)

        def coarse(reader):
            with mock.patch.object(curves, "EXACT_BLOCKS", 0):
                return reader.between(0, None, 3)["series"]["loss"]["points"]

        _, lows, _, highs = points = coarse(Curves(run))
        assert (min(lows), max(highs)) == (min(losses.values()), max(losses.values()))
        assert len(lows) <= 3 and coarse(following) == points
        (run.metrics / FILE_NAME).unlink(missing_ok=True)
        assert coarse(Curves(run)) == points


def test_a_stored_outline_spares_the_rows_and_a_damaged_one_is_made_good(tmp_path):
    run = RunDir(tmp_path)
    write(run, [(0, 300), (100, 184)])
    expected = Outline(run).read()
    shutil.copy(Path(__file__).with_name("outline-v1.jsonl"), run.metrics / FILE_NAME)
    with mock.patch.object(outline, "parse", side_effect=AssertionError("a row was read")):
        assert Outline(run).read() == expected

    first, _, *rest = (run.metrics / FILE_NAME).read_bytes().splitlines(keepends=True)
    (run.metrics / FILE_NAME).write_bytes(b"".join([first, b"\0\xff\n", *rest])[:-9])
    assert Outline(run).read() == expected

    rows = run.metrics / "000002-from-200.jsonl"
    rows.write_bytes(rows.read_bytes()[:300])  # a crash kept the outline, but not all the rows
    assert Outline(run).read()[-1][1][-1].last == list(surviving_rows(run))[-1]["step"]
    rows.write_bytes(b"[]\n")
    assert Outline(run).read()[-1][1] == []
    OutlineWriter(run).add({"step": 128})  # which must not stop a controller


def test_the_writer_catches_up_with_a_run_that_had_no_outline(tmp_path):
    run = RunDir(tmp_path)
    write(run, [(0, 1280)])
    writer, lines = OutlineWriter(run), []
    for _ in range(4):
        writer.add({"step": 1281})
        lines.append((run.metrics / FILE_NAME).read_text().count("\n"))
    assert lines == [4, 8, 10, 10]


def test_periods_add_up_and_put_undone_work_where_it_was_done(made_up):
    timeline = Timeline(made_up.run)
    timeline.follow()
    made_up.train(7)
    made_up.publish()
    timeline.follow()
    periods = timeline.periods(made_up.record.seconds)
    for cause, total in made_up.record.seconds.items():
        assert sum(periods["seconds"][cause]) == pytest.approx(total, abs=0.05)
        assert min(periods["seconds"][cause]) >= 0
    edges = periods["edges"]
    halfway = made_up.record.incidents[1].detected_at - 250
    period = sum(edge <= halfway for edge in edges) - 1
    assert periods["seconds"]["useful"][period] == 0
    assert periods["seconds"]["lost_work"][period] == pytest.approx(edges[1] - edges[0], rel=0.01)
    # From the checkpoint of step 600 to that of 800: 300 steps of 5 s, and a recovery.
    assert max(periods["checkpoint_age"]) == pytest.approx(1531, abs=5)
    assert timeline.generations == {0: 1, 1: 2, 2: 3}
