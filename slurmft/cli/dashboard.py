"""Serves a live page of a run's problems, curves, incidents and hosts, or writes it to a file.

With several runs, it draws their curves over each other.

examples: slurmft dashboard runs/demo --port 8080
          slurmft dashboard runs/main runs/anneal --html both.html
"""

import argparse
import getpass
import socket
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from slurmft.errors import InputError
from slurmft.report.dashboard.access import Access
from slurmft.report.dashboard.page import saved_page
from slurmft.report.dashboard.server import application
from slurmft.report.dashboard.source import Source
from slurmft.report.text import printable

LOOPBACK = "127.0.0.1"
MAX_RUNS = 8  # as many as the page has colours for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="run directories, or Slurm job ids")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--port", type=int, metavar="N", help="default: the usual one, if it is free")
    how.add_argument(
        "--html", type=Path, metavar="FILE", help="write one file that needs no server"
    )


def run(args: argparse.Namespace) -> int:
    if len(args.runs) > MAX_RUNS:
        raise InputError(f"the page shows at most {MAX_RUNS} runs, not {len(args.runs)}")
    sources = [Source(name, names_path=not args.html) for name in args.runs]
    if args.html:
        page = saved_page(sources)
        try:
            args.html.expanduser().write_text(page, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {args.html}: {error.strerror}") from None
        return 0
    access = Access(args.runs)
    listener = _listen(args.port, access.usual_port)
    port = listener.getsockname()[1]
    tunnel = f"ssh -N -L {port}:{LOOPBACK}:{port} {getpass.getuser()}@{socket.gethostname()}"
    address = f"http://{LOOPBACK}:{port}/?token={access.token(port)}"
    print(printable(f"From another machine, first run:  {tunnel}"))
    print(f"Open this, and keep it private:   {address}", flush=True)
    web.run_app(application(sources, access, port), sock=listener, print=None, access_log=None)
    return 0


def _listen(port: int | None, usual_port: int) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server((LOOPBACK, usual_port))
    elif not 0 <= port <= 65535:
        raise InputError(f"--port must be from 0 to 65535, not {port}")
    try:
        return socket.create_server((LOOPBACK, port or 0))
    except OSError as error:
        raise InputError(f"cannot listen on port {port or 0}: {error.strerror}") from None
