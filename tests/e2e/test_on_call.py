"""One bad night, as the person on call sees it in the browser and in the terminal."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

from playwright.sync_api import expect

from bench.dashboard import serve
from tests.e2e.harness import SCRIPTS, cli
from tests.report.browser import a_browser, look, new_page, pixels, visit
from tests.support import wait_for

SETTINGS = (
    *("parallel.pp=1", "parallel.dp=1", "cluster.spares=1", "checkpoint.durable_every_steps=2"),
    *("health.hang_seconds=300", "health.max_restarts=1", "numerics.audit=false"),
    "health.probation_seconds=0",
)
BUG = "ZeroDivisionError: <img src=x onerror=window.pwned=1> is a bug"


def test_a_lost_host_a_failing_store_and_a_bug(new_run, tmp_path):
    for step in (12, 16, 20):
        (tmp_path / f"hold-{step}").touch()
    run = new_run(*SETTINGS, script=[SCRIPTS / "on_call.py", tmp_path]).start()
    run.until(lambda s: s["step"] == 11 and s["state"] == "running", "step 11")
    run.until(lambda s: (s["snapshots"]["peer"] or {}).get("step", 0) >= 10, "the peer's copy")
    follow = [sys.executable, "-m", "slurmft", "logs", run.path, "--follow"]
    with (
        (followed := tmp_path / "followed").open("w") as out,
        subprocess.Popen(follow, stdout=out) as follower,
    ):
        try:
            with a_browser() as browser, new_page(browser) as page, serve(run.path) as (_, lines):
                visit(page, lines[1].split()[-1])
                for watch in (a_calm_run, a_lost_host, a_failing_store, a_bug):
                    watch(page, run, tmp_path)
                assert not page.errors and page.evaluate("window.pwned") is None
            assert follower.wait(120) == 0
        finally:
            follower.kill()
    assert followed.read_text() == cli("logs", run.path)[1]
    assert re.search(r"^\d\d \w+ [\d:]{8} \S+  step 19, line 8$", followed.read_text(), re.M)
    assert "slurmft: at" not in followed.read_text() + run.output()
    (row,) = (r for r in json.loads(cli("list", "--json")[1]) if r["directory"] == str(run.path))
    assert (row["state"], row["step"], row["job_id"]) == ("failed", 19, None)


def a_calm_run(page, run, folder):
    expect(page.locator("#attention")).to_contain_text("No action needed")
    expect(page).to_have_title("Running · my run")
    expect(page.locator("#updated")).to_contain_text("GMT+9")
    expect(page.locator("#mark-kinds")).to_contain_text("skipped batches")
    assert pixels(page, "loss", "--bad") and run.status()["attention"] == []
    look(page, "live-calm")


def a_lost_host(page, run, folder):
    (folder / "hold-0").touch()
    lost = run.host_of(0)
    (spare,) = (host["id"] for host in run.status()["hosts"] if host["state"] == "spare")
    os.kill(lost["pid"], signal.SIGKILL)
    page.click("#attention article[data-key=recovering] button")
    dialog, cost = page.locator("dialog"), page.locator("dialog tr[data-key=Cost]")
    expect(dialog.locator("li").last).to_have_text("Recovering")
    expect(cost).not_to_have_text(cost.text_content())
    look(page, "live-recovering")
    (folder / "hold-0").unlink()
    expect(dialog.locator("li").last).to_contain_text("Resumed at step")
    incident = run.status()["incidents"][-1]
    assert incident["actions"] == [
        f"cordoned {lost['id']}",
        f"the spare {spare} took over, which left no spare",
        f"resumed at step {incident['resumed_step']} from peer",
    ]
    assert f"`slurmft uncordon {shlex.quote(str(run.path))} {lost['id']}`" in incident["advice"]
    expect(dialog).to_contain_text(incident["advice"].replace("`", ""))
    expect(dialog.locator("pre time").first).to_have_text(re.compile(r"\d\d:\d\d:\d\d"))
    log = dialog.locator("pre", has_text="step 11, line 8")
    gap = (
        "pre => pre.firstChild.getBoundingClientRect().bottom - pre.getBoundingClientRect().bottom"
    )
    assert log.evaluate("pre => pre.scrollHeight > pre.clientHeight") and log.evaluate(gap) <= 0
    page.click("#close")
    expect(page).to_have_title(re.compile("No spare is left"))


def a_failing_store(page, run, folder):
    run.until(lambda s: s["step"] == 11 and s["checkpoints"][-1]["step"] >= 10, "a quiet store")
    shards = run.path / "checkpoints" / "shards"
    shards.rename(folder / "shards")
    shards.touch()
    (folder / "hold-12").unlink()
    expect(page).to_have_title(re.compile("Checkpoints are failing, No spare is left"))
    expect(page.locator("#state")).to_have_class("urgent")
    look(page, "live-problems")
    problems = run.status()["attention"]
    assert [problem["kind"] for problem in problems] == ["storage", "spares"]
    for problem in problems:
        assert problem["advice"] in cli("status", run.path)[1]
        expect(page.locator("#attention")).to_contain_text(problem["advice"].replace("`", ""))
    shards.unlink()
    (folder / "shards").rename(shards)
    (folder / "hold-16").unlink()
    wait_for(lambda: len(run.status()["attention"]) == 1, "the store to work again")
    run.until_step(19)


def a_bug(page, run, folder):
    (folder / "bug").touch()
    (folder / "hold-20").unlink()
    run.finish(expect=1)
    expect(page).to_have_title(re.compile("The run has failed"))
    expect(page.locator("#attention pre")).to_contain_text(BUG)
    expect(page.locator("#attention code")).to_contain_text("slurmft restart")
    expect(page.locator("#tiles")).to_contain_text("none in use")
    look(page, "failed")
    screen, first, later = cli("status", run.path)[1], run.status(), run.status()
    assert all(words in screen for words in ("ACT NOW", "Traceback", BUG, "`slurmft restart "))
    assert sorted(host["state"] for host in later["hosts"]) == ["cordoned", "released"]
    assert not any(word in json.dumps(later["advice"]) for word in ("Keep out", "train."))
    assert later["incidents"][-1]["lost_seconds"] > first["incidents"][-1]["lost_seconds"]
    assert later["goodput"]["seconds"]["downtime"] > first["goodput"]["seconds"]["downtime"] > 0
