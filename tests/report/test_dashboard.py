"""The real command, in a real browser."""

import http.client
import os
import re
import shutil
import socket
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from bench.dashboard import Generated, chromium, serve
from slurmft.history.metrics import MetricsWriter
from tests.e2e.harness import cli
from tests.report.conftest import MARKUP
from tests.support import require

expect.set_options(timeout=60_000)
COUNT_PIXELS = """([canvas, name]) => {
  const colour = getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
  const wanted = colour.match(/\\w\\w/g).map((hex) => parseInt(hex, 16));
  const matches = (i) => wanted.every((value, j) => Math.abs(data[i + j] - value) < 4);
  return data.filter((_, i) => i % 4 === 0 && matches(i)).length;
}"""


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "chromium")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1300, "height": 900})
    page.errors, page.requested = [], []
    page.on("console", lambda message: page.errors.append(message.text))
    page.on("pageerror", page.errors.append)
    page.on("request", lambda request: page.requested.append(request.url))
    yield page
    page.close()


def pixels(page, scalar, colour):
    canvas = page.locator(f"[data-scalar={scalar}] canvas").element_handle()
    return page.evaluate(COUNT_PIXELS, [canvas, colour])


def explore(page, run):
    """What the live page and the saved one both do."""
    page.wait_for_selector("body[data-drawn]")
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
    expect(page.locator("#range")).to_have_text(re.compile(r"Steps (19|20)\d to (39|40)\d"))
    assert pixels(page, "loss", "--line") and not pixels(page, "loss", "--bad")

    plot.click(position={"x": box["width"] / 2, "y": 4})  # the mark of the hang at step 300
    dialog = page.locator("dialog")
    expect(dialog).to_contain_text("rendezvous")
    expect(dialog.locator("pre").first).to_contain_text(MARKUP)
    expect(dialog.locator("pre").last).to_have_text(f"slurmft: generation 1, pid 1\n{MARKUP}")
    page.click("#close")
    page.click("#by-kind >> text=NaN")
    page.click("#incidents tr[tabindex]")
    expect(dialog).to_contain_text("resumed at step 800 from store")
    page.click("#close")
    page.click("#unfilter")
    page.click("#unzoom")
    page.click("[data-scalar=grad_norm] button")
    page.click("#theme")
    expect(page.locator("#range")).to_be_empty()
    assert pixels(page, "grad_norm", "--line")
    assert not page.locator("img").count() and page.evaluate("window.pwned") is None
    assert not page.errors


def test_the_live_page_zooms_opens_incidents_and_follows_the_run(page, made_up):
    with serve(made_up.run.path) as (_, lines):
        url = lines[1].split()[-1]
        page.goto(url)
        explore(page, made_up.run)
        made_up.train(234)
        made_up.fail("host_lost")
        made_up.publish()
        expect(page.locator("#tiles")).to_contain_text("1,234")
        expect(page.locator("#incidents tr[tabindex]")).to_have_count(4)
        expect(page.locator("#state")).to_have_text("running")
        for path in (made_up.run.summary_file, made_up.run.journal_file(1)):
            os.utime(path, (time.time() - 600,) * 2)
        expect(page.locator("#state")).to_have_text("quiet")
        assert not page.errors
        assert {urlsplit(each).netloc for each in page.requested} == {urlsplit(url).netloc}
    expect(page.locator("#state")).to_have_text("unknown")


def test_a_saved_page_needs_nothing_else(page, made_up, tmp_path):
    file = tmp_path / "for a colleague.html"
    assert cli("dashboard", made_up.run.path, "--html", file)[0] == 0
    assert str(tmp_path) not in file.read_text()
    page.goto(file.as_uri())
    explore(page, made_up.run)
    assert page.requested == [file.as_uri()]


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
        assert cli("dashboard", made.run.path, "--html", tmp_path / "odd.html")[0] == 0
        page.goto((tmp_path / "odd.html").as_uri())
        page.wait_for_selector("body[data-drawn]")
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


def test_bad_input_gets_one_clear_message(made_up, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in (
            ((made_up.run.path, "--port", taken.getsockname()[1]), "cannot listen"),
            ((made_up.run.path, "--port", 70000), "from 0 to 65535"),
            ((made_up.run.path, "--html", tmp_path / "no" / "page.html"), "cannot write"),
            ((tmp_path,), "not a run directory"),
        ):
            status, _, message = cli("dashboard", *arguments)
            assert status == 2 and words in message
