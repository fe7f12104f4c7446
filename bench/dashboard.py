"""Times `status` and the dashboard on a generated run. Needs chromium on PATH."""

import argparse
import contextlib
import math
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace
from playwright.sync_api import Browser, sync_playwright

from slurmft.checkpoint.ids import SnapshotId
from slurmft.history import entries
from slurmft.history.journal import Summary
from slurmft.history.lease import Lease
from slurmft.history.metrics import MetricsWriter
from slurmft.history.record import RunRecord
from slurmft.history.rundir import RunDir, RunInfo
from slurmft.protocol.overrides import ScheduleOverrides
from slurmft.report.outline import FILE_NAME, OutlineWriter
from slurmft.system.files import replace_file

STEP_SECONDS, STALL_SECONDS, CHECKPOINT_STEPS = 5.0, 0.004, 200
KINDS = {"host_lost": 30, "worker_exit": 22, "hardware": 18, "hang": 12, "straggler": 9}
KINDS |= {"loss_spike": 3, "nan": 2, "sdc": 2, "preemption": 2}
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Generated:
    """A made-up run, in the real formats. This process holds its lease, so it seems alive."""

    def __init__(self, path: Path, total_steps: int, hosts: int) -> None:
        self.run = RunDir(path)
        self.run.path.mkdir(parents=True, exist_ok=True)
        self.lease = Lease(self.run)
        self.run.logs.mkdir()
        self.run.info_file.write_bytes(msgspec.json.encode(RunInfo()))
        self.record = RunRecord()
        self.now = self.began_at = time.time() - 0.94 * STEP_SECONDS * total_steps
        self.outline_seconds: list[float] = []
        self._random = random.Random(0)
        self._lines: list[bytes] = []
        self._metrics = MetricsWriter(self.run)
        self._outline = OutlineWriter(self.run)
        active = hosts - max(1, hosts // 40)
        table = [
            entries.HostRecord(id=f"node-{n:04}", state="active" if n < active else "spare")
            for n in range(hosts)
        ]
        began = entries.Began(
            at=self.now,
            total_steps=total_steps,
            hosts=table,
            node_count=active,
            checkpoints=[],
            generation=0,
            overrides=ScheduleOverrides(),
            job_id="",
            progress=0.0,
            requeues_without_progress=0,
        )
        self.journal(began)
        self._progress()
        self._spend("startup", 200)
        self._resume(0)

    def train(self, steps: int, spoil: float = 0.0) -> None:
        """`spoil` is added to the last step's loss."""
        record, noise = self.record, self._random.random
        for left in range(steps, 0, -1):
            record.step += 1
            step, seconds = record.step, STEP_SECONDS * (0.99 + 0.02 * noise())
            self._spend("useful", seconds)
            self._spend("checkpoint_stall", STALL_SECONDS)
            extra = spoil if left == 1 else 0.0
            row = {
                "step": step,
                "loss": 1.6 + 9 * (1 + step / 30) ** -0.35 + 0.06 * noise() + extra,
                "grad_norm": 0.2 + 3 * step**-0.4 + 0.05 * noise() + extra,
                "lr": 8e-5
                * min(step / 2000, 0.55 + 0.45 * math.cos(3 * step / record.total_steps)),
                "tokens": 16777216.0,
                "flops": 3.3e19,
                "peak_flops": 1.62e19,
                "step_time_ms": seconds * 1e3,
                "stall_ms": STALL_SECONDS * (900 + 200 * noise()),
                "generation": record.generation,
                "time": self.now,
            }
            if step % 1000 == 0:
                row["validation_loss"] = 1.66 + 9 * (1 + step / 30) ** -0.35
                self._spend("validation", 20)
            self._metrics.append(row)
            began = time.perf_counter()
            self._outline.add(row)
            self.outline_seconds.append(time.perf_counter() - began)
            if step % CHECKPOINT_STEPS == 0:
                id = SnapshotId(record.generation, step)
                made = entries.CheckpointRecord(id=id, uri=f"s3://ckpt/{step}", created_at=self.now)
                self.journal(entries.CheckpointAdded(self.now, made))
                self.journal(
                    entries.CheckpointsDeleted(self.now, [c.id for c in record.checkpoints[:-3]])
                )
            if self.now - record.accounted_until >= 60:
                self._progress()

    def fail(self, kind: str, undone_steps: int = 0, text: str = "") -> None:
        record, hosts = self.record, list(self.record.hosts.values())
        node_rank = self._random.randrange(len(hosts))
        node_rank = (
            node_rank // 150 * 150 if self._random.random() < 0.1 else node_rank
        )  # a few are lemons
        host, blamed = hosts[node_rank], kind not in ("nan", "loss_spike", "preemption")
        text = text or f"RuntimeError: a made-up {kind}"
        with self.run.rank_log(8 * node_rank if blamed else 0).open("a") as log:
            for generation, line in enumerate((text, "all is well again"), record.generation):
                print(f"slurmft: generation {generation}, pid 1\n{line}", file=log)
        detect = {"hang": 30.0, "host_lost": 12.0}.get(kind, 0.1)
        phases = {"detect": detect, "stop": 2.0, "rendezvous": 14.0, "build": 9.0, "restore": 6.0}
        step, began = record.step - undone_steps, self.now
        spare = next((other for other in hosts if other.state == "spare"), None)
        leaves = blamed and spare and host.state == "active" and self._random.random() < 0.06
        self._spend("detection", detect)
        self._spend("restart", sum(phases.values()) - detect)
        self._spend("queue_wait", self._random.uniform(600, 5000) if kind == "preemption" else 0)
        self._spend("straggler_drag", 40 if kind == "straggler" else 0)
        record.seconds["useful"] -= undone_steps * STEP_SECONDS
        record.seconds["lost_work"] += undone_steps * STEP_SECONDS
        incident = entries.Incident(
            number=len(record.incidents),
            step=record.step,
            kind=kind,
            ranks=[8 * node_rank] if blamed else [],
            hosts=[host.id] if blamed else [],
            detected_at=began + detect,
            summary=f"{host.id}: {text}" if blamed else text,
            evidence='  File "train.py", line 1, in step\n' * 60 + text,
            outage=True,
            phases=phases,
            recovered_at=self.now,
            lost_seconds=self.now - began + undone_steps * STEP_SECONDS,
            resumed_step=step,
            restored_from=["store"] if undone_steps > 1 else ["memory", "peer"],
        )
        if leaves:
            gone = replace(host, state="cordoned", reason=incident.summary)
            for changed in (gone, replace(spare, state="active")):
                self.journal(entries.HostChanged(incident.detected_at, changed))
        for _ in range(5):  # as often as a controller amends one
            self.journal(entries.IncidentChanged(self.now, incident))
        self._resume(step)

    def fill(self, steps: int, incidents: int) -> None:
        for step in sorted(self._random.sample(range(1, steps), incidents)):
            (kind,) = self._random.choices(list(KINDS), list(KINDS.values()))
            spoil = {"nan": math.nan, "loss_spike": 3.0}.get(kind, 0.0)
            self.train(step - self.record.step, spoil)
            back = 100 + step % CHECKPOINT_STEPS if spoil or kind == "sdc" else step % 2
            self.fail(kind, min(step, back))
        self.train(steps - self.record.step)
        self.publish()

    def publish(self) -> None:
        """Writes the journal and its summary, as a controller does all the time."""
        with self.run.journal_file(1).open("ab") as file:
            file.writelines(self._lines)
            summary = Summary(1, file.tell(), self.record)
        self._lines = []
        replace_file(self.run.summary_file, summary.encode(), sync=False)

    def _resume(self, step: int) -> None:
        generation = self.record.generation + 1
        self.journal(entries.GenerationStarted(self.now, generation, step, 0, "made up"))
        self.journal(entries.Resumed(self.now, step, []))
        self.journal(entries.StateChanged(self.now, "running", f"resumed at step {step:,}"))
        self._metrics.begin(generation, step)
        self._progress()

    def _spend(self, cause: str, seconds: float) -> None:
        self.record.seconds[cause] = self.record.seconds.get(cause, 0.0) + seconds
        self.now += seconds

    def _progress(self) -> None:
        self.journal(entries.Progress(self.now, self.record.step, dict(self.record.seconds)))

    def journal(self, entry: entries.AnyEntry) -> None:
        self.record.apply(entry)
        self._lines.append(msgspec.json.encode(entry) + b"\n")


@contextlib.contextmanager
def serve(*arguments: object) -> Iterator[tuple[subprocess.Popen[str], list[str]]]:
    """`slurmft dashboard`, and the two lines that it prints. The address ends the second."""
    command = [sys.executable, "-m", "slurmft", "dashboard", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, [server.stdout.readline(), server.stdout.readline()]
        finally:
            server.terminate()


@contextlib.contextmanager
def chromium(program: Path | None = None) -> Iterator[Browser]:
    with sync_playwright() as playwright:
        path = program or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


def _megabytes(pid: int, file: str, field: str) -> float:
    return int(Path(f"/proc/{pid}/{file}").read_text().split(field)[1].split()[0]) * 1024 / 1e6


def _browser_megabytes(browser: Browser) -> float:
    """Of all its processes, with the pages that they share counted once."""
    found = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    return sum(_megabytes(process["id"], "smaps_rollup", "Pss:") for process in found)


def time_page(run: Path) -> dict[str, float]:
    """With a new server and a new browser, so that nothing is left from an earlier visit."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 2000})
        page.screenshot()  # by now the browser has finished starting
        blank = _browser_megabytes(browser)
        started = time.perf_counter()
        with serve(run) as (server, lines):
            listening = time.perf_counter()
            page.goto(lines[1].split()[-1])
            page.wait_for_selector("body[data-drawn]", timeout=120_000)
            drawn = time.perf_counter()
            return {
                "server listening (s)": listening - started,
                "then page drawn (s)": drawn - listening,
                "server's peak (MB)": _megabytes(server.pid, "status", "VmHWM:"),
                "Chromium, blank (MB)": blank,
                "Chromium, drawn (MB)": _browser_megabytes(browser),
            }


def time_status(run: Path) -> dict[str, float]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "slurmft.status", str(run)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return {"status (s)": time.perf_counter() - started}


def report(title: str, rounds: list[dict[str, float]]) -> None:
    print(title)
    for name in rounds[0]:
        values = [each[name] for each in rounds]
        print(f"  {name:<24}{statistics.median(values):8.2f}  (worst {max(values):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--incidents", type=int, default=500)
    parser.add_argument("--hosts", type=int, default=2100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", type=Path, help="keep the run here, or use the one that is here")
    options = parser.parse_args()
    if not shutil.which("chromium"):
        parser.error("chromium is not on PATH")
    with tempfile.TemporaryDirectory(prefix="slurmft-bench-") as folder:
        run = RunDir(options.dir or folder)
        if not run.exists():
            generated = Generated(run.path, options.steps * 11 // 10, options.hosts)
            generated.fill(options.steps, options.incidents)
            cost = generated.outline_seconds
            print(f"outline: {statistics.fmean(cost) * 1e6:.0f} us a step for the controller")
        print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
        rounds = range(options.rounds)
        report(
            "as a controller leaves it",
            [time_status(run.path) | time_page(run.path) for _ in rounds],
        )
        outline, aside = run.metrics / FILE_NAME, run.path / FILE_NAME
        outline.rename(aside)
        try:
            report("with the outline deleted", [time_page(run.path)])
        finally:
            aside.rename(outline)


if __name__ == "__main__":
    main()
