"""A real Chromium, for the tests of the dashboard.

With SCREENSHOTS=FOLDER, each page that a test looks at is saved there: wide and narrow, light and
dark.
"""

import contextlib
import itertools
import os
import shutil

from playwright.sync_api import expect

from bench.dashboard import chromium
from tests.support import require, wait_for

WAIT_MS = 120_000
WIDE, NARROW = {"width": 1300, "height": 900}, {"width": 390, "height": 800}
COUNT_PIXELS = """([canvas, name]) => {
  const colour = getComputedStyle(document.documentElement).getPropertyValue(name).trim() || name;
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
  const wanted = colour.match(/\\w\\w/g).map((hex) => parseInt(hex, 16));
  const matches = (i) => wanted.every((value, j) => Math.abs(data[i + j] - value) < 4);
  return data.filter((_, i) => i % 4 === 0 && matches(i)).length;
}"""
CUT_OFF = """[...document.querySelectorAll("html, dialog, section, .scroll")]
  .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.id || each.tagName)"""
CHARTS_FIT = """[...document.querySelectorAll(".uplot")].every((plot) =>
  plot.querySelector("canvas").clientWidth === plot.parentNode.clientWidth)"""
expect.set_options(timeout=WAIT_MS)


def a_browser(program=None):
    require(shutil.which("chromium"), "chromium")
    return chromium(program)


@contextlib.contextmanager
def new_page(browser, **options):
    page = browser.new_page(viewport=WIDE, timezone_id="Asia/Tokyo", **options)
    page.set_default_timeout(WAIT_MS)
    page.errors, page.requested = [], []
    page.on("console", lambda message: page.errors.append(message.text))
    page.on("pageerror", page.errors.append)
    page.on("request", lambda request: page.requested.append(request.url))
    with contextlib.closing(page):
        yield page


def visit(page, url):
    page.goto(url)
    page.wait_for_selector("body[data-drawn]")


def until(page, expression):
    """The page's policy bars playwright's own way to wait for an expression."""
    wait_for(lambda: page.evaluate(expression), expression, WAIT_MS / 1000, pause_seconds=0.1)


def pixels(page, scalar, colour):
    """How many pixels of a curve have this colour, which may be one of the theme's."""
    canvas = page.locator(f"[data-scalar={scalar}] canvas").element_handle()
    return page.evaluate(COUNT_PIXELS, [canvas, colour])


def look(page, name):
    """Checks that nothing is cut off on a phone or a desktop."""
    folder = os.environ.get("SCREENSHOTS")
    for size, scheme in itertools.product((NARROW, WIDE), ("dark", "light")[not folder :]):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        until(page, CHARTS_FIT)
        if folder:
            is_whole = not page.locator("dialog").is_visible()
            page.screenshot(
                path=f"{folder}/{name}-{size['width']}-{scheme}.png", full_page=is_whole
            )
        assert page.evaluate(CUT_OFF) == []
