import json
import math
import os
import random
import shutil
import socket
import struct
import urllib.request
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from slurmft.history.branches import surviving_rows
from slurmft.report.export import prometheus, tail, tensorboard
from slurmft.report.export.watch import Watch
from tests.export.support import free_port
from tests.support import wait_for

ODD_NAME = 'reward/"é" \\ 1'


def history(story):
    return [(row["step"], row["loss"]) for row in surviving_rows(story.run)]


def has_read(story, name, rows):
    return wait_for(lambda: story.saved(name).get("cursor", {}).get("rows") == rows, f"{rows} rows")


@pytest.mark.parametrize("seed", range(5))
def test_a_follower_ends_with_the_surviving_history(story, seed, monkeypatch):
    monkeypatch.setattr("slurmft.history.branches.READ_BYTES", 400)
    rng, step, cursor, seen, numbers = random.Random(seed), 0, tail.Cursor(), [], []
    story.launch().resume(0)

    def follow(most):
        nonlocal cursor, seen
        for _, batch in zip(range(most), tail.read(story.run, cursor), strict=False):
            if batch.undone_after is not None:
                seen = [point for point in seen if point[0] <= batch.undone_after]
            seen += [(row.step, row.scalars["loss"]) for row in batch.rows]
            numbers.extend(row.number for row in batch.rows)
            cursor = batch.cursor

    for _ in range(25):
        story.train(step + 1, step := step + rng.randint(1, 12))
        if rng.random() < 0.3:  # the controller dies in the middle of a line
            story.metrics._files[-1].add(b'{"step":')
            story.metrics.flush()
            follow(99)
            story.metrics.begin(story.generation, step)
            story.metrics.flush()
        elif rng.random() < 0.5:
            story.resume(step := rng.randint(max(0, step - 20), step))
        follow(rng.randint(0, 4))
    follow(999)
    assert seen == history(story)
    assert numbers == list(range(len(numbers)))


def test_tensorboard_shows_the_surviving_history(story):
    directory = story.run.path / "export" / "tensorboard"

    def read(reader, tag="loss"):
        events = reader.Reload().Tensors(tag)
        return [(event.step, make_ndarray(event.tensor_proto).item()) for event in events]

    def new_reader():
        return EventAccumulator(str(directory), size_guidance={"tensors": 0})

    story.launch("export.tensorboard=true").resume(0)
    story.train(1, 4)
    first = story.start_exporter()
    has_read(story, "tensorboard", 4)
    saved_early, live = story.saved("tensorboard"), new_reader()
    story.train(5, 9, validation_loss=1.0)
    story.resume(6)
    story.train(7, 8, **{ODD_NAME: math.nan})
    has_read(story, "tensorboard", 11)
    assert read(live) == history(story)

    # It is killed with events written that its state does not know of, and half of another.
    first.kill()
    first.wait()
    (directory.parent / "tensorboard.json").write_text(json.dumps(saved_early))
    with max(directory.iterdir()).open("ab") as file:
        file.write(b"\x40\0\0")
    story.start_exporter()
    has_read(story, "tensorboard", 11)
    story.train(9, 12)
    story.resume(10)
    story.end("failed")  # before any step could replace the two that were undone

    for reader in (live, new_reader()):
        assert read(reader) == history(story)
        assert read(reader)[5:] == [(6, 1006), (7, 2007), (8, 2008), (9, 2009), (10, 2010)]
        assert read(reader, "validation_loss") == [(5, 1), (6, 1)]
        assert [step for step, value in read(reader, ODD_NAME) if math.isnan(value)] == [7, 8]

    shutil.rmtree(directory)
    ended = Watch(story.run, story.config, os.getpid())
    ended.end()
    tensorboard.serve(ended)
    assert read(new_reader()) == history(story)
    assert story.log() == ""


def test_prometheus_has_few_series_however_many_hosts(story):
    port = free_port()

    def scrape():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
            return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    story.launch(f"export.prometheus_port={port}", hosts=2100).resume(0)
    story.train(1, 3, **{ODD_NAME: math.inf})
    story.checkpoint(3)
    story.train(4, 6, validation_loss=2.5)
    story.recover("host_lost", "")
    story.resume(3)
    story.train(4, 4)
    first = story.start_exporter()
    has_read(story, "prometheus", 7)
    series = scrape()
    assert series.items() >= {
        (("slurmft_step",), 4),
        (("slurmft_state", "running"), 1),
        (("slurmft_state", "failed"), 0),
        (("slurmft_hosts", "active"), 2099),
        (("slurmft_hosts", "cordoned"), 0),
        (("slurmft_checkpoint_step",), 3),
        (("slurmft_goodput_ratio",), 0.75),
        (("slurmft_wall_seconds", "restart"), 1),
        (("slurmft_incidents_total", "host_lost"), 1),
        (("slurmft_scalar", "loss"), 2004),
        (("slurmft_scalar", ODD_NAME), math.inf),
    }
    assert ("slurmft_scalar", "validation_loss") not in series and len(series) < 50
    assert story.saved("prometheus-targets")[0]["targets"] == [f"127.0.0.1:{port}"]
    with socket.create_server(("127.0.0.2", port)):  # refused if it listened on every address
        pass

    first.kill()
    first.wait()
    story.start_exporter()
    assert wait_for(scrape, "the second endpoint") == series
    for step in range(5, 605):
        story.metrics.append({"step": step, "time": 0, f"name{step}": 1})
    has_read(story, "prometheus", 607)
    names = {key[1] for key in scrape() if key[0] == "slurmft_scalar"}
    assert len(names) == prometheus.MAX_SCALARS and "name604" in names


def wandb_records(file):
    """W&B's offline file is a LevelDB log, after a header of its own."""
    from wandb.proto.wandb_internal_pb2 import Record  # once its error reporting is off

    data, at = file.read_bytes(), 7
    assert len(data) < 32768, "a record may be split between blocks"
    while at < len(data):
        (size,) = struct.unpack_from("<H", data, at + 4)
        yield Record.FromString(data[at + 7 : (at := at + 7 + size)])


def test_wandb_gets_one_run_across_launches(story, server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, server.origin)
    for name in ("HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))

    pattern = "export/wandb/offline-run-*/*.wandb"
    for resume_step, state in ((0, "requeued"), (2, "completed")):
        story.launch("export.wandb_project=trials").resume(resume_step)
        story.train(resume_step + 1, resume_step + 3, **{ODD_NAME: 0.5})
        story.start_exporter()
        wait_for(lambda: len(list(story.run.path.glob(pattern))) == story.generation, "W&B")
        story.end(state)

    records = [r for file in sorted(story.run.path.glob(pattern)) for r in wandb_records(file)]
    runs = {(r.run.run_id, r.run.project) for r in records if r.HasField("run")}
    assert runs == {(story.saved("wandb")["run_id"], "trials")}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in r.history.item}
        for r in records
        if r.HasField("history")
    ]
    assert [(row["_step"], row["step"], row["loss"], row[ODD_NAME]) for row in rows] == [
        (number, loss % 1000, loss, 0.5)
        for number, loss in enumerate([1001, 1002, 1003, 2003, 2004, 2005])
    ]
    assert not server.requests and story.log() == ""
