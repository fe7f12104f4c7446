"""Serves the page to whoever has the token.

Each request carries its own proof, and there is no cookie, which a browser would also send to
every other user's port on the same login node.
"""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from slurmft.errors import Error
from slurmft.report.dashboard.access import Access, user_of
from slurmft.report.dashboard.page import live_page
from slurmft.report.dashboard.source import Source

MAX_POINTS = 4000
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def application(sources: Sequence[Source], access: Access, port: int) -> web.Application:
    # Curves may take seconds to read, and must not hold up the news of the run's state.
    reader, curve_reader = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
    html = live_page(sources, access.challenge)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not access.admits(port, request.query.get("token", ""), lambda: _caller(request)):
            raise web.HTTPForbidden(
                text="Open the address that `slurmft dashboard` printed last.",
                headers={"X-Challenge": access.challenge},
            )
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    def source(request: web.Request) -> Source:
        if (index := _number(request, "run") or 0) >= len(sources):
            raise web.HTTPNotFound()
        return sources[index]

    async def page(request: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html")

    async def overview(request: web.Request) -> web.Response:
        return await _answer(reader, source(request).overview)

    async def curves(request: web.Request) -> web.Response:
        points = min(_number(request, "points") or MAX_POINTS, MAX_POINTS)
        first, last = _number(request, "first") or 0, _number(request, "last")
        return await _answer(curve_reader, source(request).curves, first, last, points)

    async def evidence(request: web.Request) -> web.Response:
        return await _answer(reader, source(request).evidence, _number(request, "incident") or 0)

    app = web.Application(middlewares=[guard])
    for path, handler in (("", page), *((h.__name__, h) for h in (overview, curves, evidence))):
        app.router.add_get(f"/{path}", handler)
    # The journal and the metrics are read while the user finds a browser.
    reader.submit(sources[0].overview)
    curve_reader.submit(sources[0].curves, 0, None, 1)
    return app


def _caller(request: web.Request) -> int | None:
    client, server = map(request.get_extra_info, ("peername", "sockname"))
    return user_of(client, server) if client and server else None


async def _answer(reader: Executor, read: Callable[..., Any], *arguments: Any) -> web.Response:
    try:
        found = await asyncio.wrap_future(reader.submit(read, *arguments))
    except (Error, OSError) as error:
        raise web.HTTPServiceUnavailable(text=ascii(str(error))[1:-1]) from None
    if found is None:
        raise web.HTTPNotFound()
    return web.Response(body=msgspec.json.encode(found), content_type="application/json")


def _number(request: web.Request, name: str) -> int | None:
    if (text := request.query.get(name)) is None:
        return None
    if not text.isdecimal() or len(text) > 18:
        raise web.HTTPBadRequest(text=f"{name} must be a whole number")
    return int(text)
