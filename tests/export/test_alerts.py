import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from slurmft.history import entries
from slurmft.report.export import alerts, ping, watch
from slurmft.report.export.channels import Undelivered, request
from slurmft.report.export.rules import Alert, Memory
from slurmft.report.export.watch import Watch
from tests.export.support import SECRET, free_port
from tests.support import REPO, wait_for

HOOK = "alerts.webhook_from=env:HOOK"
RECORDER = """
import json, os, sys
with open(sys.argv[1], "a") as file:
    print(json.dumps([os.environ["SLURMFT_ALERT_KIND"], sys.stdin.read()]), file=file)
"""


@pytest.fixture(autouse=True)
def hook(monkeypatch, server):
    monkeypatch.setenv("HOOK", server.url)


def at_the_end(story, supervisor_pid=None):
    """Runs the alerts here, for a launch that has ended."""
    ended = Watch(story.run, story.config, supervisor_pid or os.getpid())
    ended.end()
    alerts.serve(ended)


def test_alerts_outlast_signals_kills_and_broken_neighbours(story, server, tmp_path):
    heard = tmp_path / "heard"
    command = json.dumps([sys.executable, "-c", RECORDER, str(heard)])
    taken_port = server.origin.rpartition(":")[2]
    story.launch(
        HOOK,
        f"alerts.command={command}",
        f"export.prometheus_port={taken_port}",
        "export.tensorboard=true",
    )
    (story.run.path / "export").mkdir()
    (story.run.path / "export" / "tensorboard").touch()
    story.recover("worker_exit", f"<!channel> & $(touch {tmp_path}/expanded)")
    server.refusals = [500] * 1000
    first = story.start_exporter()
    wait_for(lambda: server.requests and heard.exists(), "both channels to be tried")
    wait_for(lambda: not story.saved("alerts")["queues"]["command"], "the command to be done")
    first.kill()
    first.wait()

    server.refusals = []
    second = story.start_exporter("-X", "importtime")
    wait_for(server.texts, "the alert that the first process left")
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2, signal.SIGHUP):
        second.send_signal(number)
    story.end("failed", "a spike repeats")

    recovered, failed = server.texts()
    assert recovered.startswith("[info] my &lt;run&gt; $HOME: Recovered from worker_exit at step 7")
    assert "&lt;!channel&gt; &amp; $(touch" in recovered
    assert failed.startswith("[page]") and "a spike repeats" in failed
    assert server.taken[0]["mrkdwn"] is False
    (kind, text), (last_kind, _) = map(json.loads, heard.read_text().splitlines())
    assert (kind, last_kind) == ("recovered", "failed")
    assert "<!channel> & $(touch" in text and not (tmp_path / "expanded").exists()

    log = story.log()
    assert "the prometheus exporter failed" in log and "the tensorboard exporter failed" in log
    assert "the server answered 500" in log and SECRET not in log
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "aiohttp" in imported and "torch" not in imported
    files = [file for file in story.run.path.rglob("*") if file.is_file()]
    assert not any(SECRET.encode() in file.read_bytes() for file in files)


def test_a_launch_is_paged_for_its_own_end_only(story, server):
    story.launch(HOOK).write(entries.StateChanged, "failed", "the first reason")
    at_the_end(story, supervisor_pid=os.getppid())  # another supervisor holds the lease
    assert not server.requests
    at_the_end(story)
    at_the_end(story)
    assert len(server.texts()) == 1

    story.launch(HOOK, begin=False)
    assert alerts._look(story.run, last=False) is None
    at_the_end(story)  # no controller got as far as to write
    story.launch(HOOK)
    at_the_end(story)  # one wrote, but none ended the launch
    assert ["the controller could not go on" in t for t in server.texts()] == [False, True, True]

    for state in ("recovering", "requeued", "stopped", "completed"):
        story.launch(HOOK).write(entries.ExitPlanned, state, "")
        story.write(entries.StateChanged, state, "")
        at_the_end(story)
    assert len(server.texts()) == 3


def test_a_page_is_retried_though_nothing_can_be_saved(story, server, monkeypatch):
    monkeypatch.setattr(alerts, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(alerts, "MAX_RETRY_SECONDS", 0.01)
    story.launch(HOOK).write(entries.StateChanged, "failed", "the disk is full")
    (story.run.path / "export").touch()
    server.refusals = [302, 429, 503]
    at_the_end(story)
    assert server.requests == [("POST", f"/{SECRET}")] * 4
    assert len(server.texts()) == 1

    server.refusals = [429]
    with pytest.raises(Undelivered) as refused:
        request("GET", server.url)
    assert refused.value.wait_seconds == 7
    with pytest.raises(Undelivered, match=r"^the request failed with ClientConnectorError$"):
        request("GET", f"http://127.0.0.1:{free_port()}/{SECRET}")


def test_pages_go_first_and_are_the_last_to_be_dropped(story):
    page = Alert("page", "spares", "", 0)
    news = [Alert("info", "recovered", "", at) for at in range(50)]
    alerts.Outbox(story.run, ["webhook"]).add(Memory(), [*news[:9], page, *news[9:]])
    assert alerts.Outbox(story.run, ["webhook"]).first("webhook") == page
    assert [a["at"] for a in story.saved("alerts")["queues"]["webhook"]] == [0, *range(31, 50)]


def test_stuck_channels_do_not_hold_up_the_exit_and_keep_their_alert(story, server, monkeypatch):
    story.launch(HOOK, 'alerts.command=["sleep", "1000"]').write(entries.StateChanged, "failed", "")
    monkeypatch.setattr(watch, "CLOSING_SECONDS", 1.0)
    monkeypatch.setattr("slurmft.report.export.channels.REQUEST_SECONDS", 0.5)
    server.answering.clear()
    at_the_end(story)
    queues = story.saved("alerts")["queues"]
    assert [alert["kind"] for queue in queues.values() for alert in queue] == ["failed"] * 2


def test_pings_follow_the_controller(story, server):
    story.launch("alerts.ping_from=env:HOOK", "alerts.ping_every_seconds=0.01").summarise()
    looks = []

    class Counting(Watch):
        def is_replaced(self):
            looks.append(True)
            return super().is_replaced()

    def let_it_look():
        count = len(looks)
        wait_for(lambda: len(looks) > count + 3, "some rounds")

    watched = Counting(story.run, story.config, os.getpid())
    thread = threading.Thread(target=ping.serve, args=(watched,), daemon=True)
    thread.start()
    for pings in range(3):
        let_it_look()
        assert server.requests == [("GET", f"/{SECRET}")] * pings
        server.refusals = [500]
        story.summarise()
    watched.end()
    thread.join()


def test_it_dies_with_its_parent(story, server):
    story.launch(HOOK).write(entries.StateChanged, "failed", "")
    story.lease.release()
    parent = """
import os, subprocess, sys
command = [sys.executable, "-m", "slurmft.report.export", sys.argv[1], str(os.getpid())]
child = subprocess.Popen(command)
print(child.pid, flush=True)
child.wait()
"""
    # The child shares our pipe, so its stdin stays open when its parent is killed.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", parent, story.run.path], cwd=REPO, **pipes) as top:
        stat = Path(f"/proc/{int(top.stdout.readline())}/stat")
        wait_for(server.texts, "the exporter to be at work")
        top.kill()

        def is_gone():
            try:
                return ") Z " in stat.read_text()
            except OSError:
                return True

        wait_for(is_gone, "the exporter to die", seconds=30)
