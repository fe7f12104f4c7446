"""Which exporters a config asks for, and what can be refused before the run starts."""

import ipaddress
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from slurmft.config import Config
from slurmft.errors import InputError
from slurmft.history.rundir import RunDir
from slurmft.report.export import state

MAX_URL_BYTES = 8192
_PACKAGES = {"tensorboard": "tensorboard", "wandb": "wandb", "prometheus": "prometheus_client"}


def wanted(config: Config) -> list[str]:
    """Each name is a module of this package, with a function `serve(watch)`."""
    asked = {
        "alerts": config.alerts.webhook_from or config.alerts.command,
        "ping": config.alerts.ping_from,
        "tensorboard": config.export.tensorboard,
        "prometheus": config.export.prometheus_port,
        "wandb": config.export.wandb_project,
    }
    return [name for name, setting in asked.items() if setting]


def is_wanted(config: Config) -> bool:
    return bool(wanted(config))


def check(config: Config) -> None:
    """Raises InputError for what would keep an exporter from working. It contacts nobody."""
    export, alerts = config.export, config.alerts
    for name in wanted(config):
        if name in _PACKAGES and not _is_installed(_PACKAGES[name]):
            raise InputError(
                f"the export to {name} needs a package that is not installed: "
                f"pip install 'slurmft[{name}]'"
            )
        state.check_version(state.path(RunDir(config.run.dir), name))
    if not re.fullmatch(r"[^/\\#?%:]{0,128}", export.wandb_project):
        raise InputError(
            "export.wandb_project may have up to 128 characters, and none of / \\ # ? % : "
            "(the team goes in WANDB_ENTITY)"
        )
    try:
        ipaddress.ip_address(export.prometheus_address)
    except ValueError:
        raise InputError(
            f"export.prometheus_address = {export.prometheus_address!r} is not an IP address: "
            "write 127.0.0.1 for this host alone, or 0.0.0.0 for every interface"
        ) from None
    if alerts.webhook_from:
        secret_url("alerts.webhook_from", alerts.webhook_from)
    if alerts.ping_from:
        secret_url("alerts.ping_from", alerts.ping_from)
    if alerts.command and not shutil.which(alerts.command[0]):
        raise InputError(
            f"alerts.command: there is no program {alerts.command[0]!r}"
            if " " not in alerts.command[0]
            else 'alerts.command is run with no shell: write a list of words, as ["mail", "me"]'
        )


def _is_installed(package: str) -> bool:
    spec = find_spec(package)
    # A plain directory named wandb is also found, as a namespace package with no origin.
    return bool(spec and spec.origin)


def secret_url(key: str, source: str) -> str:
    """Reads the URL that `source` points to. No message quotes it."""
    if "://" in source:
        raise InputError(
            f"{key} holds a URL, but the config is saved where others can read it: give the path "
            "of a file that holds the URL, or env:NAME"
        )
    if source.lower().startswith("env:"):
        if not (url := os.environ.get(source[4:].strip(), "").strip()):
            raise InputError(f"{key}: the environment variable {source[4:].strip()} is not set")
    else:
        try:
            with Path(os.path.expanduser(source)).open("rb") as file:
                url = file.read(MAX_URL_BYTES + 1).decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise InputError(f"{key}: {source} is not UTF-8 text: save it as UTF-8") from None
        except OSError as error:
            raise InputError(f"{key}: cannot read {source}: {error.strerror}") from None
    if not _is_url(url):
        raise InputError(f"{key}: {source} must hold one http or https URL, and nothing else")
    return url


def _is_url(text: str) -> bool:
    if len(text) > MAX_URL_BYTES or " " in text or not text.isprintable():
        return False
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
