"""python -m slurmft.report.export RUN_DIR PARENT_PID: one thread for each exporter."""

import importlib
import logging
import os
import signal
import sys
import threading

from slurmft.config import Config
from slurmft.history.rundir import RunDir
from slurmft.report.export.settings import wanted
from slurmft.report.export.watch import Watch
from slurmft.system.orphans import die_with

# Slurm and the terminal send these to every process, and the last alerts come after them.
IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)
MAX_RETRY_SECONDS = 300.0
GRACE_SECONDS = 0.5
# Two threads that import one package at once may each see it half initialised.
_importing = threading.Lock()
log = logging.getLogger(__name__)


def keep_serving(name: str, watch: Watch) -> None:
    """Runs one exporter, and restarts it from its saved state when it fails."""
    wait_seconds, complaint = 1.0, None
    while True:
        last = watch.ended.is_set()
        try:
            if not watch.is_replaced():
                with _importing:
                    exporter = importlib.import_module(f"slurmft.report.export.{name}")
                exporter.serve(watch)
                return
        except Exception as error:
            if complaint != (complaint := type(error)):
                log.warning("the %s exporter failed, and training goes on: %r", name, error)
        if last:
            return
        watch.ended.wait(wait_seconds)
        wait_seconds = min(2 * wait_seconds, MAX_RETRY_SECONDS)


def main(run_dir: str, parent: int) -> None:
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, IGNORED_SIGNALS)
    die_with(parent)
    logging.basicConfig(format="slurmft: %(message)s")
    run = RunDir(run_dir)
    watch = Watch(run, Config.load(str(run.config_file)), parent)
    threads = [
        threading.Thread(target=keep_serving, args=(name, watch), name=name, daemon=True)
        for name in wanted(watch.config)
    ]
    for thread in threads:
        thread.start()
    watch.end(displacement=sys.stdin.buffer.read().decode())
    if watch.displacement:  # The directory is not this launch's, so no exporter may go by it.
        with _importing:
            from slurmft.report.export import alerts
        alerts.page(watch, f"the run has failed: {watch.displacement}")
        os._exit(0)
    for thread in threads:
        thread.join(watch.seconds_left() + GRACE_SECONDS)
        if thread.is_alive():
            log.warning("the %s exporter ran out of time; the next launch goes on", thread.name)
    os._exit(0)  # libraries' exit handlers may wait on the network for ever


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
