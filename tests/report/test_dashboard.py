"""The real command, in a real browser."""

import hmac
import http.client
import math
import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from bench.dashboard import Generated, serve
from slurmft.history import entries
from slurmft.history.jobs import state_folder
from slurmft.history.metrics import MetricsWriter
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.report.dashboard.access import Access, user_of
from tests.e2e.harness import RunView, cli
from tests.report.browser import a_browser, look, new_page, pixels, until, visit
from tests.report.conftest import MARKUP, publish_for_long
from tests.support import wait_for


@pytest.fixture(scope="module")
def browser():
    with a_browser() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser) as page:
        yield page


def save(page, folder, *runs):
    file = folder / "for a colleague.html"
    assert cli("dashboard", *runs, "--html", file)[0] == 0
    visit(page, file.as_uri())
    return file


def shown_steps(page):
    return [int(page.input_value(f"#{end}")) for end in ("first", "last")]


def hover(page, step):
    """Returns the tip of the loss at that step."""
    first, last = shown_steps(page)
    plot = page.locator("[data-scalar=loss] .u-over")
    plot.hover(
        position={"x": plot.bounding_box()["width"] * (step - first) / (last - first), "y": 60}
    )
    return page.inner_text("#tip")


def tab_to(page, part):
    for _ in range(4):
        page.keyboard.press("Tab")
        if page.locator(f"{part} button:focus").count():
            return
    raise AssertionError(f"Tab does not lead to {part}")


def explore(page, run):
    """What the live page and the saved one both do."""
    expect(page.locator("h1")).to_have_text(run.path.name)
    expect(page.locator("#hosts i")).to_have_count(60)
    expect(page.locator("#advice li").first).to_contain_text("rollbacks")
    assert all(pixels(page, "loss", colour) for colour in ("--line", "--undone", "--bad"))

    plot = page.locator("[data-scalar=loss] .u-over")
    box = plot.bounding_box()
    page.mouse.move(box["x"] + 0.2 * box["width"], box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 60, steps=3)
    page.mouse.up()
    expect(page.locator("#first")).to_have_value(re.compile(r"^(19|20)\d$"))
    expect(page.locator("#last")).to_have_value(re.compile(r"^(39|40)\d$"))
    assert pixels(page, "loss", "--line") and not pixels(page, "loss", "--bad")

    page.click("[data-scalar=grad_norm] button")
    plot.click(position={"x": box["width"] / 2, "y": 4})  # the mark of the hang at step 300
    dialog, zoomed = page.locator("dialog"), shown_steps(page)
    for _ in ("as it was opened", "after a reload"):
        expect(dialog).to_contain_text("rendezvous")
        expect(dialog.locator("pre").first).to_contain_text(MARKUP)
        log = f"slurmft: generation 1, pid 1\n{MARKUP.replace(f'{chr(27)}[31m', '')}"
        expect(dialog.locator("pre").last).to_have_text(log)
        expect(page.locator("[data-scalar=grad_norm] [aria-pressed=true]")).to_have_count(1)
        assert shown_steps(page) == zoomed
        page.reload()
    page.go_back()
    expect(dialog).to_be_hidden()

    page.click("#by-kind >> text=NaN")
    expect(page.locator("#incidents tr[data-view]")).to_have_count(1)
    page.click("#incidents tr[data-view]")
    expect(dialog).to_contain_text("Resumed at step 800 from store")
    expect(dialog.locator("pre")).to_have_count(1)  # It has no rank, and so no rank's log.
    page.keyboard.press("Escape")
    page.click("#filters button")
    expect(page.locator("#incidents tr[data-view]")).to_have_count(3)

    page.fill("#first", "690")
    page.fill("#last", "710")
    page.keyboard.press("Enter")
    both = re.compile(r"Rolled back, step 700: 5\d\.\d+\nStep 700: \d\.\d+$")
    wait_for(lambda: both.search(hover(page, 700)), "both values of step 700")
    page.click("#unzoom")
    page.click("#theme")
    expect(page.locator("#last")).to_have_value("1000")
    wait_for(lambda: pixels(page, "grad_norm", "--line"), "the curve in the other theme")
    assert not page.locator("img").count() and page.evaluate("window.pwned") is None
    assert not page.errors


def test_the_live_page_zooms_opens_incidents_and_follows_the_run(page, made_up):
    with serve(made_up.run.path) as (_, lines):
        visit(page, url := lines[1].split()[-1])
        explore(page, made_up.run)

        # An update leaves the focus, the selection and the scrolling alone.
        row = page.locator("#incidents tr[data-key='0']")
        row.locator("button").focus()
        row.locator("td.text").evaluate("cell => getSelection().selectAllChildren(cell)")
        what = "[document.activeElement.dataset.view, String(getSelection()), scrollY > 0]"
        before = page.evaluate(what)
        made_up.train(234)
        made_up.fail("host_lost")
        publish_for_long(made_up)
        expect(page.locator("#tiles")).to_contain_text("1,234")
        expect(page.locator("#incidents tr[data-view]")).to_have_count(4)
        assert page.evaluate(what) == before and all(before)

        expect(page.locator("#state")).to_have_text("running")
        for path in (made_up.run.summary_file, made_up.run.journal_file(1)):
            os.utime(path, (time.time() - 600,) * 2)
        expect(page.locator("#state")).to_have_text("quiet")
        expect(page).to_have_title(re.compile("The controller is silent"))
        assert not page.errors
        assert {urlsplit(each).netloc for each in page.requested} == {urlsplit(url).netloc}
    expect(page.locator("#state")).to_have_text("unknown")


def test_a_saved_page_needs_nothing_else(page, made_up, tmp_path):
    file = save(page, tmp_path, made_up.run.path)
    assert str(tmp_path) not in file.read_text()
    explore(page, made_up.run)
    assert {url.partition("#")[0] for url in page.requested} == {file.as_uri()}


@pytest.mark.slow
def test_the_page_outlasts_its_server_and_its_run(page, made_up):
    state = page.locator("#state")
    with serve(made_up.run.path) as (server, lines):
        visit(page, (url := lines[1].split()[-1]) + "#incident=2&zoom=700-900")
        server.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator("#attention")).to_contain_text("has not answered for 8 s")
            expect(state).to_have_text("unknown")
        finally:
            server.send_signal(signal.SIGCONT)
        expect(state).to_have_text("running")
    expect(state).to_have_text("unknown")
    address, token = urlsplit(url), url.rpartition("=")[2]
    old_poll = page.requested[-1]
    with serve(made_up.run.path, "--port", address.port) as (_, lines):
        assert lines[1].split()[-1] != url and page.request.get(url).status == 200
        expect(state).to_have_text("running")
        # Whoever had the port meanwhile has seen nothing that opens the page now.
        assert not any(token in each for each in page.requested[1:])
        assert page.request.get(old_poll).status == 403

        shutil.rmtree(made_up.run.path)
        successor = Generated(made_up.run.path, 100, 2)
        successor.train(40)
        publish_for_long(successor)
        expect(page.locator("#notice")).to_contain_text("A new run took this directory's place")
        expect(page.locator("#last")).to_have_value("40")
        expect(page.locator("#incidents")).to_have_text("There has been none.")
        expect(page.locator("#curves-problem")).to_be_hidden()
        expect(state).to_have_text("running")
        assert not pixels(page, "loss", "--undone")


def test_runs_are_overlaid_and_their_marks_are_told(page, made_up, tmp_path):
    fork = Generated(tmp_path / "fork", 2000, 2)
    fork.train(600)
    parent = entries.Parent(run_dir=str(made_up.run.path), run_id="", step=100)
    phase = entries.PhaseRecord(start_step=200, values={"data.seq_len": 4096})
    change = entries.Change(key="train.lr", old=0.1, new=MARKUP, at=0.0, step=299)
    fork.record.parent, fork.record.phases, fork.record.changes = parent, [phase], [change]
    fork.record.overrides = ScheduleOverrides(skips=((349, 10), (409, 1)))
    fork.fail("nan", text="the loss was not finite in step 601")
    fork.fail("a_kind_of_the_future")
    fork.publish()
    save(page, tmp_path, fork.run.path, made_up.run.path)
    assert shown_steps(page) == [0, 1000] and pixels(page, "loss", "#e8790c")
    assert pixels(page, "loss", "--bad"), "a NaN has a mark, though it has no row of metrics"
    for step, words in {
        100: f"forked from step 100 of {made_up.run.path.name}",
        200: "a phase begins: data.seq_len = 4096",
        300: 'train.lr was 0.1 and is now "<img',
        350: "skipped batches 349 to 358",
        400: "skipped batch 409",
        601: "the loss was not finite in step 601",
    }.items():
        tip = hover(page, step)
        assert f"Step {step}: {words}" in tip and tip.count(", step ") == 2
    look(page, "overlay")
    page.click("#runs button >> nth=1")
    expect(page.locator("h1")).to_have_text(made_up.run.path.name)
    expect(page.locator("#incidents tr[data-view]")).to_have_count(3)
    assert not page.locator("img").count() and not page.errors


def test_a_run_of_format_1_says_what_was_done(page, tmp_path):
    save(page, tmp_path, Path(__file__).parents[1] / "e2e" / "run-v1")
    page.click("#incidents >> text=host0 closed its connection")
    done = ["Cordoned host0", "The spare host1 took over, which left no spare", "Resumed at step 0"]
    expect(page.locator("dialog li")).to_have_text(done)
    expect(page.locator("dialog code").last).to_have_text("slurmft uncordon RUN host0")
    assert pixels(page, "loss", "--bad") and not page.errors


@pytest.mark.slow
def test_one_host_is_found_among_thousands_by_keyboard_and_by_touch(browser, tmp_path):
    faults = ("train.steps=1500", "assume.chip_mtbf_hours=1500", "simulate.reboot_fraction=1")
    assert cli("simulate", "llama3-405b", f"run.dir={tmp_path / 'run'}", *faults)[0] == 0
    status = RunView(tmp_path / "run").status()
    incidents, hosts = status["incidents"], status["hosts"]
    faults_of_hosts = [i for i in incidents if i["kind"] in ("hardware", "host_lost")]
    assert len(hosts) >= 2100 and faults_of_hosts and all(i["hosts"] for i in faults_of_hosts)
    host = max(hosts, key=lambda host: (sum(host["error_counts"].values()), host["id"]))
    history = [incident for incident in incidents if host["id"] in incident["hosts"]]
    assert len(history) == sum(host["error_counts"].values()) > 0

    with serve(tmp_path / "run") as (_, lines), new_page(browser, has_touch=True) as page:
        visit(page, lines[1].split()[-1])
        look(page, "simulated")
        count = len(status["lost_time"]["by_host"])
        expect(page.locator("#by-host .more")).to_contain_text(f"Showing 8 of {count}.")
        page.click("#by-host >> text=Show all")
        expect(page.locator("#by-host tr[data-view]")).to_have_count(count)
        expect(page.locator("#suspects tr[data-view]").first).to_contain_text("cordoned")

        keys, focused = page.keyboard, page.locator(":focus")
        page.focus("#find")
        keys.type(host["id"].upper())
        expect(page.locator("#suspects tr[data-view]")).to_have_count(1)
        tab_to(page, "#suspects")
        expect(focused).to_have_text(host["id"])
        keys.press("Enter")
        expect(page.locator("#incidents tr[data-view]")).to_have_count(len(history))
        tab_to(page, "#incidents")
        page.evaluate("addEventListener('keydown', (e) => (window.taken ||= e.defaultPrevented))")
        for key in ("Control+f", "x", "Space"):
            keys.press(key)
        expect(page.locator("dialog")).to_contain_text(history[-1]["summary"])
        look(page, "simulated-incident")
        keys.press("Escape")
        expect(page.locator("#incidents :focus")).to_have_count(1)
        keys.press("Tab")
        expect(page.locator("#incidents tr[data-view] >> nth=0 >> :focus")).to_have_count(0)
        assert page.evaluate("window.taken") is False
        page.get_by_label("Zoom in").press("Enter")
        expect(page.locator("#first")).to_have_value("375")
        page.get_by_label("Later").press("Enter")
        expect(page.locator("#last")).to_have_value("1500")

        page.set_viewport_size({"width": 390, "height": 800})
        (plot := page.locator("[data-scalar=loss] .u-over")).scroll_into_view_if_needed()
        until(page, "document.querySelector('[data-scalar=loss] .u-over').clientWidth < 390")
        box, touch = plot.bounding_box(), page.context.new_cdp_session(page)
        for name, shares in (("Start", [0.2]), ("Move", [0.4]), ("Move", [0.6]), ("End", [])):
            points = [{"x": box["x"] + s * box["width"], "y": box["y"] + 60} for s in shares]
            touch.send("Input.dispatchTouchEvent", {"type": f"touch{name}", "touchPoints": points})
        expect(page.locator("#last")).not_to_have_value("1500")
        assert all(map(lambda a, b: math.isclose(a, b, abs_tol=9), shown_steps(page), (900, 1200)))
        assert not page.errors


def test_a_loop_may_report_anything_or_nothing(page, tmp_path):
    made = Generated(tmp_path / "run", 10, 2)
    made.publish()
    odd = {MARKUP: 1.0, "__proto__": 0.0, "nans": float("nan"), "huge": 1e308, "loss": -3.0}
    for steps, titles in ((0, []), (2, [*list(odd)[:-1], "Loss", "Step time (ms)"])):
        metrics = MetricsWriter(made.run)
        metrics.begin(1, 0)
        for step in range(1, steps + 1):
            metrics.append({"step": step, "step_time_ms": 0.0, **odd})
        metrics.close()
        save(page, tmp_path, made.run.path)
        for button in page.locator("#curves button").all():
            button.dispatch_event("click")
        shown = page.locator("#curves h3").all_text_contents()
        assert sorted(title.removesuffix("log") for title in shown) == sorted(titles)
        assert "utilization" not in page.inner_text("#tiles") and not page.errors


def test_only_the_token_opens_it(made_up):
    with serve(made_up.run.path) as (_, lines):
        url = urlsplit(lines[1].split()[-1])
        assert url.hostname == "127.0.0.1"
        assert f"ssh -N -L {url.port}:127.0.0.1:{url.port} " in lines[0]

        def status(path):
            connection = http.client.HTTPConnection(url.netloc)
            connection.request("GET", path)
            with connection.getresponse() as response:
                connection.close()
                return response.status

        for path in ("/", "/overview", "/curves", "/evidence"):
            for query in ("", "token=", "token=%C3%A9", url.query[:-1]):
                assert status(f"{path}?{query}") == 403
            assert status(f"{path}?{url.query}") == 200
        assert status(f"/curves?{url.query}&first=x") == 400
        assert status(f"/curves?{url.query}&first=9999&last=5") == 200
        assert status(f"/evidence?{url.query}&incident=99") == 404
        assert status(f"/overview?{url.query}&run=1") == 404

    # A key that others could have read is not used again.
    key = state_folder() / "dashboard.key"
    assert key.stat().st_mode & 0o777 == 0o600
    key.chmod(0o644)
    with serve(made_up.run.path, "--port", url.port):
        assert status(f"/?{url.query}") == 403


def test_a_link_that_was_caught_while_the_server_was_down_lets_no_stranger_in():
    owner, colleague, stranger = (lambda n=n: os.getuid() + n for n in range(3))
    before = Access(["shared run"])
    link = before.token(8080)
    assert before.admits(8080, link, colleague)

    after = Access(["shared run"])
    proof = link[:16] + hmac.new(link.encode(), after.challenge.encode(), "sha256").hexdigest()
    for given in (link, proof):
        assert after.admits(8080, given, owner) and after.admits(8080, given, colleague)
        assert not after.admits(8080, given, stranger)
        assert not after.admits(8080, given, lambda: None)
        assert not after.admits(8080, after.challenge + given[16:], stranger)
        assert not after.admits(8081, given, owner)
    assert not Access(["other"]).admits(8080, Access(["other"]).token(8080), colleague)


def test_the_caller_is_the_owner_of_the_connections_other_end():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            user = os.getuid() or 65534  # Root can give a socket away.
            os.fchown(client.fileno(), user, -1)
            ends = client.getsockname(), server.getsockname()
            assert user_of(*ends) == user
        assert user_of(*ends) is None


def test_bad_input_gets_one_clear_message(made_up, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in (
            ((made_up.run.path, "--port", taken.getsockname()[1]), "cannot listen"),
            ((made_up.run.path, "--port", 70000), "from 0 to 65535"),
            ((made_up.run.path, "--html", tmp_path / "no" / "page.html"), "cannot write"),
            ((made_up.run.path, tmp_path), "not a run directory"),
            ((made_up.run.path,) * 9, "at most 8 runs"),
        ):
            status, _, message = cli("dashboard", *arguments)
            assert status == 2 and words in message
