import json
import shutil
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmft.history import entries
from slurmft.history.jobs import JobEntry, state_folder, write_entry
from slurmft.history.known_runs import remember
from slurmft.history.rundir import RunDir
from slurmft.report import logs
from slurmft.report.timeline import Timeline
from slurmft.system.output import STAMP, Stamper, older_part
from tests.e2e.harness import cli

NOON = 1_800_000_000
STORED = Path(__file__).parents[1] / "e2e" / "run-v1"


@pytest.fixture
def run(tmp_path):
    run = RunDir(shutil.copytree(STORED, tmp_path / "my run"))
    run.logs.mkdir()
    return run


@given(st.lists(st.tuples(st.text("ab\n", max_size=5), st.sampled_from([0, 0.4, 2])), max_size=12))
def test_stamps_change_no_line_and_give_each_the_second_that_it_began_in(writes):
    stamper, now, log, plain, seconds = Stamper(), NOON, b"", "", []
    for text, pause in writes:
        now += pause
        log += stamper.stamp(text.encode(), now)
        plain += text
        seconds += [int(now)] * (len(plain.splitlines()) - len(seconds))
    assert STAMP.sub(b"", log) == plain.encode()
    lines = logs.timed(log.splitlines(keepends=True))
    assert list(lines) == list(zip(seconds, plain.splitlines(), strict=True))


def test_logs_prints_both_parts_with_times_and_as_text(run):
    log = run.rank_log(3)
    older_part(log).write_bytes(b"from format 1\r\n" + Stamper().stamp(b"old\n", NOON))
    log.write_bytes(b"\x1b[31mred\x1b[0m \x1b]0;title\x07 \xff\n10%\r100%\nno newline")
    run.agent_log("a-1").write_text("2027-01-15 09:00:00 +0100 INFO joined\n")
    first, *rest = cli("logs", run.path, "--rank", 3, "--follow")[1].splitlines()
    (time,), texts = {line.split("  ")[0] for line in rest}, [line.split("  ")[1] for line in rest]
    assert first == "from format 1"
    assert texts == ["old", "red \\x1b]0;title\\x07 \ufffd", "100%", "no newline"]
    assert cli("logs", run.path, "--host", "a-1")[1] == f"{time}  INFO joined\n"
    for arguments, words in (((), "logs of rank 3"), (("--host", "../run"), "logs of a-1")):
        status, _, error = cli("logs", run.path, *arguments)
        assert status == 2 and words in error


def test_an_incidents_log_is_its_own_generations(run):
    log = run.rank_log(0)
    older_part(log).write_text("slurmft: generation 2, pid 1\ntwo\nslurmft: generation 3, pid 2\n")
    log.write_text("three\nslurmft: generation 4, pid 2, in place\nfour\n")
    ends = [logs.end_of_generation(log, generation)[-1:] for generation in (1, 2, 3, 4)]
    assert ends == [[], [(None, "two")], [(None, "three")], [(None, "four")]]


def test_list_shows_launched_and_submitted_runs_and_outlasts_bad_ones(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    assert cli("list", "--json")[1] == "[]\n"
    damaged, submitted = (shutil.copytree(STORED, tmp_path / name) for name in ("bad", "job"))
    (damaged / "journal" / "000001.jsonl").write_text("damaged\n")
    for path in (run.path, run.path, damaged, tmp_path / "deleted"):
        remember(RunDir(path))
    write_entry("7", JobEntry(run_dir=str(submitted)))
    (state_folder() / "jobs" / "8.json").write_text("{")
    stored = {"version": 1, "run_dir": str(run.path)}
    assert stored in [json.loads(file.read_text()) for file in (state_folder() / "runs").iterdir()]
    rows = json.loads(cli("list", "--json")[1])
    assert [(row["directory"], row["state"], row["step"]) for row in rows] == [
        (str(damaged), "unreadable", None),
        (str(submitted), "completed", 6),
        (str(run.path), "completed", 6),
    ]
    assert cli("list")[1].splitlines()[-1].split(None, 4) == [
        *("completed", "6", "1.2%", "-", str(run.path))
    ]

    monkeypatch.setenv("XDG_STATE_HOME", str(run.info_file))  # a home that cannot be written
    remember(run)


def test_the_timeline_passes_over_entries_that_it_does_not_know(run):
    odd = {"type": "New", "at": 1.0, "incident": 3, "generation": "x", "seconds": 5}
    with run.journal_file(1).open("ab") as journal:
        for entry in (odd, entries.PhasesSet(1.0, [])):
            journal.write(msgspec.json.encode(entry) + b"\n")
    (timeline := Timeline(run)).follow()
    assert timeline.generations == {0: 1, 1: 2}
