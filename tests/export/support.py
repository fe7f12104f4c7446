"""A run directory written by the real writers, its exporter process, and a server to call."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec

from slurmft.checkpoint.ids import SnapshotId
from slurmft.config import Config
from slurmft.config.render import to_toml
from slurmft.history import entries
from slurmft.history.journal import JournalWriter, read_record
from slurmft.history.lease import Lease
from slurmft.history.metrics import MetricsWriter, row
from slurmft.history.rundir import Launch, RunDir
from slurmft.protocol.messages import StepDone
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.system.files import replace_file
from tests.support import REPO

SECRET = "s3cr3t-t0ken"


class Story:
    def __init__(self, path):
        self.run = RunDir(path)
        self.run.path.mkdir(parents=True, exist_ok=True)
        self.lease = Lease(self.run)
        self.journal = None
        self.metrics = MetricsWriter(self.run)
        self.generation = 0
        self.processes = []
        self.log_file = path.parent / "exporter.log"

    def launch(self, *overrides, begin=True, hosts=3):
        """What the supervisor, and then the controller, write first."""
        if self.journal:
            self.journal.close()
            self.lease.advance()
        self.journal = JournalWriter(self.run, self.lease.epoch)
        self.config = Config.load("demo", f"run.dir={self.run.path}", *overrides)
        replace_file(self.run.config_file, to_toml(self.config).encode())
        launch = Launch(
            secret="", script=[], cwd="", config_file="", controller_ip="", one_machine=True
        )
        replace_file(self.run.launch_file, msgspec.json.encode(launch))
        if begin:
            self.begin(hosts)
        return self

    def begin(self, hosts=3):
        states = ["active"] * (hosts - 1) + ["spare"]
        table = [entries.HostRecord(id=f"node{n}", state=state) for n, state in enumerate(states)]
        now = time.time()
        began = entries.Began(
            now, 100, table, [], self.generation, hosts - 1, ScheduleOverrides(), "", 0.0, 0
        )
        self.journal.append([began, entries.StateChanged(now, "running", "training")])

    def write(self, kind, *fields):
        self.journal.append([kind(time.time(), *fields)])

    def resume(self, step):
        self.generation += 1
        self.write(entries.GenerationStarted, self.generation, step, 0, "")
        self.write(entries.Resumed, step, ["memory"])
        self.metrics.begin(self.generation, step)
        self.metrics.flush()

    def train(self, first, last, **scalars):
        """The loss tells which generation a step came from."""
        for step in range(first, last + 1):
            values = {"loss": self.generation * 1000.0 + step, **scalars}
            done = StepDone(self.generation, step, 0, values, 0.5, 0.0)
            self.metrics.append(row(done, time.time()))
        self.write(entries.Progress, last, {"useful": 3.0, "restart": 1.0})

    def checkpoint(self, step):
        id = SnapshotId(self.generation, step)
        self.write(
            entries.CheckpointAdded, entries.CheckpointRecord(id=id, uri="", created_at=time.time())
        )

    def recover(self, kind, summary):
        number, now = len(read_record(self.run).incidents), time.time()
        self.write(entries.IncidentChanged, incident(number, kind, now, now + 1, summary))

    def summarise(self):
        replace_file(self.run.summary_file, self.journal.summary(read_record(self.run)))

    def start_exporter(self, *python_options):
        arguments = ["-m", "slurmft.report.export", self.run.path, str(os.getpid())]
        with self.log_file.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, *python_options, *arguments],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=REPO,
            )
        self.processes.append(process)
        return process

    def end(self, state=None, reason=""):
        if state:
            self.write(entries.StateChanged, state, reason)
        self.processes[-1].stdin.close()
        assert self.processes[-1].wait() == 0, self.log()

    def log(self):
        return self.log_file.read_text()

    def saved(self, name):
        file = self.run.path / "export" / f"{name}.json"
        return json.loads(file.read_bytes()) if file.exists() else {}

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
            process.stdin.close()
        self.metrics.close()
        if self.journal:
            self.journal.close()


def incident(number, kind, detected_at, recovered_at=None, summary=""):
    return entries.Incident(
        number=number,
        step=7,
        kind=kind,
        ranks=[],
        hosts=[],
        detected_at=detected_at,
        summary=summary,
        outage=True,
        recovered_at=recovered_at,
        resumed_step=6 if recovered_at else None,
        restored_from=["peer"],
        lost_seconds=12.0,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """Answers with the statuses in `refusals`, one each, and then with 200."""

    def __init__(self):
        self.refusals, self.requests, self.taken = [], [], []
        self.answering = threading.Event()
        self.answering.set()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status = server.refusals.pop(0) if server.refusals else 200
                server.requests.append((self.command, self.path))
                if not server.answering.is_set():
                    server.answering.wait()
                    return
                if status == 200 and body:
                    server.taken.append(json.loads(body))
                self.send_response(status)
                self.send_header("Location", "/elsewhere")
                self.send_header("Retry-After", "7")
                self.end_headers()

            do_GET = do_POST = do_CONNECT = answer

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.origin = f"http://127.0.0.1:{self._http.server_port}"
        self.url = f"{self.origin}/{SECRET}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def texts(self):
        return [body["text"] for body in self.taken]

    def close(self):
        self.answering.set()
        self._http.shutdown()
        self._http.server_close()
