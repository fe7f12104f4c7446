import json
import math
import os
import subprocess
import sys
import time

import pytest

from slurmft.report.advice import advise, lost_time
from slurmft.report.figures import read_figures
from slurmft.report.locate import Target
from slurmft.report.text import render, sparkline
from tests.e2e.harness import cli


def incident(kind, hosts=(), lost=0.0, undone=0, tiers=("memory",), at=0.0, **phases):
    return {
        "detected_at": at,
        "kind": kind,
        "hosts": list(hosts),
        "lost_seconds": lost,
        "step": 1000,
        "resumed_step": 1000 - undone,
        "restored_from": list(tiers),
        "recovered_at": object(),
        "phases": phases,
    }


def test_the_screen_and_the_json_agree_with_the_run(made_up):
    status = json.loads(cli("status", made_up.run.path, "--json")[1])
    assert status["tokens_per_second"] == pytest.approx(16777216 / 5, rel=0.01)
    assert status["utilization"] == pytest.approx(3.3e19 / 5 / 1.62e19, rel=0.01)
    assert status["eta_seconds"] == pytest.approx(made_up.now - made_up.began_at - 200, rel=0.01)
    assert [row["kind"] for row in status["lost_time"]["by_kind"]] == ["loss_spike", "nan", "hang"]
    screen = cli("status", made_up.run.path)[1]
    for words in ("running: ", "step 1,000 of 2,000 (50.0%), ETA", "% model FLOPs", "lost work"):
        assert words in screen
    assert "cause of the rollbacks" in screen and "resumed at step 600 from store" in screen
    assert "\x1b" not in screen and "\\x1b[31m" in screen

    status, rows = read_figures(Target(made_up.run))
    status["snapshots"] = {"memory": {"step": 999, "created_at": time.time() - 600}, "peer": None}
    narrow = render(status, rows, columns=60, blocks=False)
    assert "step 999, 10.0 min ago, in memory" in narrow
    assert narrow.isascii() and max(map(len, narrow.splitlines())) <= 60


def test_a_controller_that_holds_its_lease_but_writes_nothing_is_quiet(made_up):
    for path in (made_up.run.summary_file, made_up.run.journal_file(1)):
        os.utime(path, (time.time() - 600,) * 2)
    screen = cli("status", made_up.run.path)[1]
    assert "quiet: the controller has written nothing for 10.0 min" in screen
    assert "running" not in screen and "ETA" not in screen
    status = json.loads(cli("status", made_up.run.path, "--json")[1])
    assert status["state"] == "recovering" and status["quiet_seconds"] >= 600


def test_watch_goes_on_past_damaged_metrics_and_ends_with_the_run(made_up, monkeypatch):
    def end(seconds):
        made_up.record.state = "completed"
        made_up.publish()

    max(made_up.run.metrics.glob("0*")).write_bytes(b"\0\0\0\n")
    monkeypatch.setattr("slurmft.cli.status.time.sleep", end)
    lines = cli("status", made_up.run.path, "--watch", "--json")[1].splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["running", "completed"]


def test_status_imports_nothing_heavy(made_up):
    command = [sys.executable, "-X", "importtime", "-m", "slurmft.status", made_up.run.path]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "msgspec" in imported and not imported & {"torch", "numpy", "aiohttp"}


def test_a_sparkline_keeps_one_bad_step_in_a_thousand():
    assert sparkline([1.0] * 500 + [9.0] + [1.0] * 498 + [math.nan]) == f"{'▁' * 16}█{'▁' * 14}!"
    assert sparkline([-1e308, 1e308, math.inf]) == "▁█!"


def test_culprits_share_an_incidents_lost_time():
    lost = lost_time([incident("host_lost", "ab", 30), incident("hang", "b", 40), incident("nan")])
    assert [tuple(row.values()) for row in lost["by_host"]] == [("b", 2, 55), ("a", 1, 15)]
    assert [row["seconds"] for row in lost["by_kind"]] == [40, 30, 0]


@pytest.mark.parametrize(
    ("seconds", "incidents", "words", "saved"),
    [
        ({"queue_wait": 900}, [incident("host_lost", "a", 900)], "Add spares", 900),
        ({"queue_wait": 900}, [incident("preemption", lost=900)], "reservation", 900),
        ({"detection": 600}, [incident("hang", detect=600)], "health.hang_seconds", 300),
        ({"restart": 100}, [incident("hang", build=80, restore=20)], "building the model", 40),
        (
            {"restart": 90},
            [incident("hardware", host, 30, at=hours * 3600) for hours, host in enumerate("aba")],
            "repeatedly: a",
            30,
        ),
        ({"lost_work": 400}, [incident("hang", undone=400, tiers=["store"])], "durable", 200),
        ({"lost_work": 400}, [incident("nan", undone=400, tiers=["store"])], "rollbacks", 400),
        ({"lost_work": 400, "checkpoint_stall": 4}, [incident("hang", undone=400)], "more", 324),
        ({"lost_work": 4, "checkpoint_stall": 400}, [incident("hang", undone=4)], "less", 320),
        ({"data_wait": 70, "validation": 100}, [], "faster storage", 70),
    ],
)
def test_the_best_change_follows_the_figures(seconds, incidents, words, saved):
    best = advise({"useful": 10_000} | seconds, incidents, 10_000)[0]
    wall = 10_000 + sum(seconds.values())
    assert words in best["change"] and best["saved_seconds"] == pytest.approx(saved, rel=0.01)
    assert best["goodput_gain"] == pytest.approx(1e4 / (wall - saved) - 1e4 / wall, rel=0.01)


def test_there_is_no_advice_without_something_to_win():
    assert advise({"useful": 0.0, "startup": 9.0}, [], 0) == []
    assert advise({"useful": 1e4, "checkpoint_stall": 1.0, "a_new_cause": 5.0}, [], 100) == []
