"""Delivers alerts. A URL is a secret, so no error quotes it, or a library's message."""

import asyncio
import html
import os
import signal
import subprocess
import time
from contextlib import suppress

import aiohttp

from slurmft.errors import Error
from slurmft.report.export.rules import Alert
from slurmft.report.export.settings import secret_url
from slurmft.report.export.watch import Watch
from slurmft.report.text import printable

REQUEST_SECONDS = 5.0  # so that there is time for a second try when the launch has ended
COMMAND_SECONDS = 60.0


class Undelivered(Error):
    def __init__(self, why: str, wait_seconds: float = 0.0) -> None:
        super().__init__(why)
        self.wait_seconds = wait_seconds


def request(method: str, url: str, body: dict[str, object] | None = None) -> None:
    async def send() -> None:
        timeout = aiohttp.ClientTimeout(total=REQUEST_SECONDS)
        async with (
            # trust_env: on many clusters the only way out is the proxy in https_proxy.
            aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
            # A redirect would turn a POST into a GET, and its 200 would look like delivery.
            session.request(method, url, json=body, allow_redirects=False) as response,
        ):
            if response.status // 100 != 2:
                wait = response.headers.get("Retry-After", "")
                why = f"the server answered {response.status}"
                raise Undelivered(why, float(wait) if wait.isdecimal() else 0.0)

    try:
        asyncio.run(send())
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise Undelivered(f"the request failed with {type(error).__name__}") from None


def _message(watch: Watch, alert: Alert) -> str:
    """Formats an alert. The text includes its time, since it may be delivered much later."""
    at = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(alert.at))
    path = printable(str(watch.run.path)).encode(errors="replace").decode()
    return f"[{alert.level}] {os.path.basename(path)}: {alert.text}\n{at}, {path}"


def post_to_webhook(watch: Watch, alert: Alert) -> None:
    url = secret_url("alerts.webhook_from", watch.config.alerts.webhook_from)
    # Slack requires &, < and > to be escaped.
    text = html.escape(_message(watch, alert), quote=False)
    request("POST", url, {"text": text, "mrkdwn": False})


def run_command(watch: Watch, alert: Alert) -> None:
    facts = {
        "SLURMFT_ALERT_LEVEL": alert.level,
        "SLURMFT_ALERT_KIND": alert.kind,
        "SLURMFT_ALERT_RUN": str(watch.run.path),
    }
    deadline = time.monotonic() + COMMAND_SECONDS
    with subprocess.Popen(
        watch.config.alerts.command,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,  # curl, for one, would print its URL
        env=os.environ | facts,
        start_new_session=True,
    ) as process:
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(f"{_message(watch, alert)}\n".encode())
        while process.poll() is None:
            if time.monotonic() > deadline or watch.seconds_left() < 0:
                os.killpg(process.pid, signal.SIGKILL)
                raise Undelivered("it took too long, and was killed")
            time.sleep(0.02)
    if process.returncode:
        raise Undelivered(f"it ended with status {process.returncode}")
