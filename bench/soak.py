"""The trainer under random faults from outside: its workers, hosts, controller and store.

It must end with the losses and the digest of an unbroken run, and must not grow or leave anything.
"""

import argparse
import os
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from itertools import zip_longest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for the tests' MinIO

from common import at_least, at_most, print_table
from soak_faults import PATIENCE_SECONDS, Chaos, Stuck
from soak_run import ROLES, Run, Usage

from slurmft.checkpoint import keys
from tests.minio import BUCKET, Minio, find_minio

RANK_SCRIPT = str(Path(__file__).resolve().with_name("soak_rank.py"))
MODEL = ["train.global_batch=8", "data.seq_len=32", "model.dropout=0.1", "train.decay_steps=3000"]
# The deadlines are shorter than the preset's, because each frozen worker costs one of them.
UNDER_FAULTS = ["cluster.spares=3", "health.hang_seconds=10", "parallel.timeout_seconds=30"]
CONTROLLER_SHARE = 0.55  # after this share of the time one controller lives on, to show any growth
GROWTH_MEGABYTES = 4
PREFIX = "soak/"
Lives = dict[tuple[str, int], list[Usage]]


def torment(run: Run, chaos: Chaos, seconds: float) -> tuple[Lives, list[int]]:
    """Returns what each process held after each burst, and how many processes there were."""
    lives: Lives = defaultdict(list)
    counts = []
    chaos.heal()
    began_at = time.monotonic()
    while (elapsed := time.monotonic() - began_at) < seconds:
        chaos.spare_controller = elapsed > CONTROLLER_SHARE * seconds
        chaos.burst()
        counts.append(len(run.processes()))
        for process, usage in run.census().items():
            lives[process].append(usage)
    chaos.heal()
    return lives, counts


def early_and_late(values: list[float]) -> tuple[float, float]:
    """The most in the first third, and the median of the last: uploads and audits come and go."""
    third = max(1, len(values) // 3)
    return max(values[:third]), statistics.median_low(values[-third:])


def report_growth(lives: Lives, counts: list[int]) -> None:
    rows, growth = {}, defaultdict(list)
    for role in ROLES.values():
        life = max((life for (its, _), life in lives.items() if its == role), key=len)
        early, late = zip(*map(early_and_late, zip(*life, strict=True)), strict=True)
        rows[f"{role}, {len(life)} bursts, early"], rows[f"{role}, late"] = early, late
        for name, before, after in zip(Usage._fields, early, late, strict=True):
            growth[name].append(after - before)
    print_table("The longest-lived process of each kind", Usage._fields, rows)
    early, late = early_and_late(counts)
    at_most(f"growth in processes, from {early}", late - early, 0)
    for name, grown in growth.items():
        at_most(f"growth in {name}", max(grown), GROWTH_MEGABYTES if name == "megabytes" else 0)


def report_faults(chaos: Chaos, status: dict) -> None:
    def listed(counts: Counter) -> str:
        return ", ".join(f"{count} {name}" for name, count in counts.most_common())

    incidents = status["incidents"]
    print(f"\nfaults: {listed(chaos.faults)}")
    print(f"{chaos.in_recovery} came in a recovery, and {chaos.together} with the one before")
    print(f"incidents: {listed(Counter(incident['kind'] for incident in incidents))}")
    print(f"restored from: {listed(Counter(t for i in incidents for t in i['restored_from']))}")
    print(f"{chaos.repaired} hosts came back as spares")
    print(f"{status['step']} steps in {status['generation']} generations")


def stray_objects(store: Minio, status: dict) -> list[str]:
    """Those that belong to no checkpoint that the run lists."""
    manifests = [c["uri"].removeprefix(store.uri(PREFIX)) for c in status["checkpoints"]]
    kept = {keys.parse(manifest).id for manifest in manifests}
    pages = store.client().get_paginator("list_objects_v2").paginate(Bucket=BUCKET)
    found = [one["Key"].removeprefix(PREFIX) for page in pages for one in page["Contents"]]
    # The newest claim stays, as do the marks of the last deletions.
    claim = max(key for key in found if key.startswith("claims/"))
    found = [key for key in found if key != claim and not key.endswith(".deleted")]
    return [key for key in found if not (ours := keys.parse(key)) or ours.id not in kept]


def soak(folder: Path, store: Minio, options: argparse.Namespace) -> None:
    uri = store.uri(PREFIX).rstrip("/")
    settings = [*MODEL, *UNDER_FAULTS, "train.steps=1000000000", f"checkpoint.uri={uri}"]
    script = [RANK_SCRIPT, str(options.sleep_seconds)]
    with Run(folder / "soaked", settings, script, store.environment()) as run:
        chaos = Chaos(run, store, options.seed)
        while run.process.poll() is None and not (run.path / "summary.json").exists():
            time.sleep(0.2)
        lives, counts = torment(run, chaos, 60 * options.minutes)
        run.begin("stop", str(run.path)).wait(PATIENCE_SECONDS)
        if run.process.wait(PATIENCE_SECONDS):
            raise Stuck(f"the run failed: {run.status()['reason']}")
        time.sleep(2)
        left = run.processes()
    status = run.status()
    report_faults(chaos, status)
    logs = "".join(log.read_text(errors="replace") for log in run.path.glob("logs/rank-*.log"))
    kept = logs.count(", in place\n")
    at_least("times that a rank kept its process", kept, 1)
    at_least("times that a rank was forked", logs.count("slurmft: generation") - kept, 1)
    report_growth(lives, counts)
    at_most("processes left afterwards", len(left), 0)
    strays = stray_objects(store, status)
    at_most(f"objects in the store of no checkpoint {strays[:3] or ''}".strip(), len(strays), 0)
    at_least("minutes", options.minutes, 30)
    at_least("faults", chaos.faults.total(), 100)
    unresolved = [i for i in status["incidents"] if i["recovered_at"] is None]
    at_most("incidents that the run did not get over by itself", len(unresolved), 0)

    settings = [*MODEL, f"train.steps={status['step']}", "checkpoint.durable_every_steps=1000"]
    with Run(folder / "unbroken", settings, [], {}) as unbroken:
        if unbroken.process.wait():
            raise Stuck(f"the unbroken run failed: {unbroken.status()['reason']}")
    wrong = sum(a != b for a, b in zip_longest(run.history(), unbroken.history()))
    at_most("steps whose loss or gradient norm is not the unbroken run's", wrong, 0)
    ours, theirs = run.digest(), unbroken.digest()
    print(f"{'met' if ours == theirs else 'MISSED':7}digest: {ours}, unbroken {theirs}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=30, help="of faults")
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    parser.add_argument("--sleep-seconds", type=float, default=0.4, help="in each step")
    parser.add_argument("--dir", default=tempfile.gettempdir(), help="where the runs go")
    parser.add_argument("--keep", action="store_true", help="leave the runs there")
    options = parser.parse_args()
    if not 0 < options.minutes < float("inf") or not 0 <= options.sleep_seconds <= 2:
        parser.error("--minutes must be a number above 0, and --sleep-seconds from 0 to 2")
    if not os.path.isdir(options.dir):
        parser.error(f"--dir {options.dir} is not a directory")
    if not find_minio():
        parser.error("this needs `minio` on the PATH: conda-forge has it as minio-server")
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the runs are ended

    folder = Path(tempfile.mkdtemp(prefix="slurmft-soak-", dir=options.dir)).resolve()
    print(f"seed {options.seed}, load {os.getloadavg()[0]:.1f}, writing under {folder}")
    try:
        with Minio(folder / "store") as store:
            soak(folder, store, options)
    except Stuck as error:
        raise SystemExit(f"MISSED no person is needed: {error}; see {folder}") from None
    if not options.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
