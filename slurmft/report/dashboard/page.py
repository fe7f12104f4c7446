"""The page as one piece of HTML, which may load nothing and run no script but its own."""

import base64
import hashlib
import html
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

import msgspec

from slurmft.report.dashboard.source import Source

SCRIPTS = (
    *("dom.js", "format.js", "server.js", "view.js", "plots.js", "headline.js", "curves.js"),
    *("zoom.js", "bars.js", "incidents.js", "hosts.js", "main.js"),
)
SAVED_POINTS = 4000  # a saved page zooms into these, as it has no server to ask for more


def live_page(sources: Sequence[Source], challenge: str) -> str:
    return _page(sources, challenge, None)


def saved_page(sources: Sequence[Source]) -> str:
    return _page(sources, "", [_everything(source) for source in sources])


def _everything(source: Source) -> dict[str, Any]:
    overview = source.overview()
    evidence = [source.evidence(number) for number in range(len(overview["incidents"]))]
    curves = source.curves(0, None, SAVED_POINTS)
    return {"overview": overview, "curves": curves, "evidence": evidence}


def _page(sources: Sequence[Source], challenge: str, saved: list[dict[str, Any]] | None) -> str:
    titles = [source.title for source in sources]
    names = [t if titles.count(t) == 1 else f"{t} ({n})" for n, t in enumerate(titles, 1)]
    ours = "\n".join(map(_static, SCRIPTS))
    script = (
        f"/*\n{_static('vendor/uPlot.LICENSE')}\n*/\n{_static('vendor/uPlot.iife.min.js')}\n"
        f'(() => {{\n"use strict";\n{ours}}})();'
    )
    style = _static("vendor/uPlot.min.css") + _static("style.css")
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; "
        f"img-src data:; connect-src '{'none' if saved else 'self'}'; base-uri 'none'"
    )
    # With no "<" in it, no log line can close the element that holds the data.
    given = {"names": names, "challenge": challenge, "saved": saved}
    data = msgspec.json.encode(given).decode().replace("<", "\\u003c")
    return Template(_static("page.html")).substitute(
        title=html.escape(names[0]), policy=policy, style=style, data=data, script=script
    )


def _static(name: str) -> str:
    return files(__package__).joinpath(f"static/{name}").read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
