"""A whole run checks that it repeats itself after a restore."""

import json

from tests.e2e.harness import SCRIPTS

ONE_RANK = ("parallel.pp=1", "parallel.dp=1", "cluster.spares=0")


def test_other_data_stops_a_run_and_skipped_batches_do_not(new_run, tmp_path):
    faults = 'faults=["kill-worker:rank=0,step=8", "nan:rank=0,step=11"]'
    script = [SCRIPTS / "reads.py", tmp_path]
    run = new_run(*ONE_RANK, "checkpoint.snapshot_every_steps=4", faults, script=script)

    (tmp_path / "again-5").touch()
    run.start().finish(expect=1)
    assert "step 6 got another batch than it did before" in run.output()
    assert [incident["kind"] for incident in run.status()["incidents"]] == ["worker_exit", "data"]

    (tmp_path / "again-5").rename(tmp_path / "fetch-3")
    run.start().finish(expect=1)
    assert "batch 3 is not what it was before the save" in run.output()

    (tmp_path / "fetch-3").unlink()
    run.start().finish()
    assert run.status()["incidents"][-1]["skipped"]
    files = run.path.glob("metrics/*-from-*.jsonl")
    lines = [line for file in files for line in file.read_text().splitlines()]
    fifths = [row["batch_fingerprint"] for row in map(json.loads, lines) if row["step"] == 5]
    assert len(fifths) == 3 and len(set(fifths)) == 1


def test_the_trainer_gives_each_steps_batch_a_fingerprint(unbroken_demo):
    fingerprints = unbroken_demo.metrics("batch_fingerprint")
    assert len({fingerprint % 2**32 for (fingerprint,) in fingerprints}) == len(fingerprints)
