"""Damaged, oversized and inconsistent stored files: a clear refusal, and nothing lost.

Flipped and cut manifests, indexes and shards are in tests/checkpoint. Here their checksums are
made right again, so that the damage reaches what lies behind.
"""

import contextlib
import copy
import functools
import json
import operator
import os
import shutil
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slurmft.checkpoint import index, keys
from slurmft.checkpoint._copy import crc32c
from slurmft.checkpoint.boxes import Box
from slurmft.checkpoint.indexed_reader import IndexedReader
from slurmft.checkpoint.reader import Reader
from slurmft.errors import CorruptError, InputError
from slurmft.history import journal
from slurmft.history.journal import JournalWriter, read_record
from slurmft.history.rundir import RunDir
from tests.checkpoint.test_formats import rewrite
from tests.checkpoint.test_index import COLUMNS, ID, write
from tests.e2e.harness import cli
from tests.e2e.test_stored_run import STORED

quick = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 60)),
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
ODD = [None, True, -1, 0, 1, 7, 2**31, 2**63, 2**64 - 1, -1e308, 1e308, "", "x", [], [0], {}]
NESTED_JSON = b'{"unknown":' + b"[" * 100_000


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def edit(data, tree):
    """Replaces, drops or repeats one part of a JSON value."""
    *path, key = data.draw(st.sampled_from(list(places(tree))))
    parent = functools.reduce(operator.getitem, path, tree)
    how = data.draw(st.sampled_from(["replace", "drop", "repeat"]))
    if how == "drop":
        del parent[key]
    elif how == "repeat" and isinstance(parent, list):
        parent[key - 1] = parent[key]
    else:
        parent[key] = copy.deepcopy(data.draw(st.sampled_from(ODD)))


def garbled(data, sound):
    at = data.draw(st.integers(0, len(sound) - 1))
    return sound[:at] + data.draw(st.binary(min_size=1, max_size=4)) + sound[at + 1 :]


@contextlib.contextmanager
def memory_below(nbytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < nbytes
    finally:
        tracemalloc.stop()


# The manifest and its index.

GRID = Box((0, 0), (2, COLUMNS))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    repository = write(folder, GRID.volume)
    files = [folder / keys.manifest(ID), folder / keys.index(ID)]
    sound = {path: path.read_bytes() for path in files}

    def afresh():
        for path, data in sound.items():
            path.write_bytes(data)
        return repository, *files

    return afresh


def assert_right_or_refused(open_reader):
    with contextlib.suppress(CorruptError, InputError), open_reader() as reader:
        found = [(group.shape, group.item_bytes) for group in reader.groups["grid"]]
        if found == [(GRID.shape, 4)]:  # or else a restore says that it does not fit
            grid = np.full((*GRID.shape, 4), 255, np.uint8)
            reader.read([("grid", GRID, grid.__setitem__)])
            assert grid.view("<i4").ravel().tolist() == list(range(GRID.volume))


def paged(data):
    pages = [data[at : at + index.PAGE_BYTES] for at in range(0, len(data), index.PAGE_BYTES)]
    return b"".join(page + struct.pack("<I", crc32c(page, n)) for n, page in enumerate(pages))


@quick
@given(st.data())
def test_an_inconsistent_manifest_is_refused_or_read_right(stored, data):
    repository, manifest, _ = stored()
    rewrite(manifest, functools.partial(edit, data))
    assert_right_or_refused(lambda: Reader(repository, ID))
    for action in ("list", "digest"):
        assert cli("ckpt", action, repository.uri)[0] in (0, 1, 2)


def test_a_piece_that_is_named_twice_does_not_hide_a_missing_one(stored):
    def repeat(body):
        pieces = body["tensors"][0]["pieces"]
        pieces[1] = pieces[0]

    repository, manifest, _ = stored()
    rewrite(manifest, repeat)
    assert cli("ckpt", "digest", repository.uri)[0] == 1


@quick
@given(st.data())
def test_an_inconsistent_index_is_passed_over_or_read_right(stored, data):
    repository, _, path = stored()
    raw, size = path.read_bytes(), index.PAGE_BYTES + 4
    whole = b"".join(raw[at : at + size][:-4] for at in range(0, len(raw), size))
    end = 16 + int.from_bytes(whole[12:16], "little")
    outline, body = json.loads(zlib.decompress(whole[16:end])), whole[end:]
    if data.draw(st.booleans()):
        edit(data, outline)
    else:
        body = garbled(data, body)
    packed = zlib.compress(json.dumps(outline).encode())
    path.write_bytes(paged(whole[:12] + struct.pack("<I", len(packed)) + packed + body))
    assert_right_or_refused(lambda: IndexedReader(repository, ID, 3))


def test_an_enormous_manifest_or_index_is_not_read(stored):
    repository, manifest, path = stored()
    path.write_bytes(paged(index.MAGIC + struct.pack("<II", 1, 1 << 30) + bytes(1024)))
    for file in (manifest, path):
        os.truncate(file, 2 << 30)
    with memory_below(4 << 20), pytest.raises(CorruptError, match="a manifest may have"):
        IndexedReader(repository, ID, 0)


# The journal and its summary.

JOURNAL = (STORED / "journal" / "000001.jsonl").read_bytes()
SUMMARY = (STORED / "summary.json").read_bytes()


@pytest.fixture
def run(tmp_path):
    run = RunDir(shutil.copytree(STORED, tmp_path / "run"))
    run.summary_file.unlink()
    return run


def write_summary(run):
    with contextlib.closing(JournalWriter(run, 1)) as writer:
        run.summary_file.write_bytes(writer.summary(read_record(run)))


def assert_shown_or_named(run, name):
    for flags in ([], ["--json"]):
        status, _, error = cli("status", run.path, *flags)
        assert status == 0 or (status == 1 and f"{name} is damaged" in error), error


@quick
@given(st.data())
def test_a_garbled_or_inconsistent_journal_is_shown_or_named(run, data):
    entries = [json.loads(line) for line in JOURNAL.splitlines()]
    edit(data, entries)
    edited = "".join(json.dumps(entry) + "\n" for entry in entries).encode()
    run.journal_file(1).write_bytes(data.draw(st.sampled_from([edited, garbled(data, JOURNAL)])))
    assert_shown_or_named(run, "000001.jsonl")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"type":"Compared","at":1,"step":1,"x":' + b"[" * 100_000, "recursion"),
        (b'{"type":"StateChanged","at":1,"state":"failed","reason":"\xff"}', "(utf|UTF)-8"),
        (b'{"type":"HostForgotten","at":1,"host":"nobody"}', "nobody has not been named"),
        (bytes(2 << 20), "longer than 1 MiB"),
    ],
    ids=["nested", "not text", "no such host", "endless"],
)
def test_a_bad_line_does_not_end_the_history_there(run, line, cause, monkeypatch):
    monkeypatch.setattr(journal, "MAX_LINE_BYTES", 1 << 20)
    first, rest = JOURNAL.split(b"\n", 1)
    run.journal_file(1).write_bytes(b"\n".join([first, line, rest]))
    with pytest.raises(CorruptError, match=f"damaged at byte {len(first) + 1}: .*{cause}"):
        read_record(run)


def test_a_lost_incident_or_file_is_noticed(run):
    kept = [line for line in JOURNAL.splitlines(True) if b'"number":0' not in line]
    run.journal_file(1).write_bytes(b"".join(kept))
    with pytest.raises(CorruptError, match="incidents before number 1 are missing"):
        read_record(run)
    run.journal_file(1).write_bytes(JOURNAL)
    run.journal_file(3).touch()
    with pytest.raises(CorruptError, match=r"cannot read .*000002\.jsonl"):
        read_record(run)
    run.journal_file(3).unlink()
    write_summary(run)
    shutil.rmtree(run.journal)
    with pytest.raises(CorruptError, match=r"cannot read .*000001\.jsonl"):
        read_record(run)


@quick
@given(st.data())
def test_no_damage_to_a_summary_changes_the_tables(run, data):
    run.summary_file.unlink(missing_ok=True)
    record, entries = read_record(run), JOURNAL.splitlines()
    run.journal_file(1).unlink()
    with contextlib.closing(JournalWriter(run, 1)) as writer:
        writer.append([journal._ENTRY.decode(line) for line in entries])
        run.summary_file.write_bytes(garbled(data, writer.summary(record)))
    assert read_record(run) == record


def test_a_summary_with_no_checksum_is_rebuilt(run):
    run.summary_file.write_bytes(SUMMARY.replace(b'"step":6', b'"step":7'))
    assert read_record(run).step == 6


def test_a_summary_keeps_what_a_cut_journal_has_lost(run):
    write_summary(run)
    whole = read_record(run)
    os.truncate(run.journal_file(1), len(JOURNAL) // 2)
    assert read_record(run) == whole


@pytest.mark.parametrize(
    "content",
    [NESTED_JSON, b'{"url":"\xff","checkpoint_uri":"\xff"}', None],
    ids=["nested", "binary", "enormous"],
)
@pytest.mark.parametrize("name", ["summary.json", "run.json", "lease.json"])
def test_a_small_file_that_is_nested_binary_or_enormous(run, name, content):
    (run.path / name).write_bytes(content or b"")
    os.truncate(run.path / name, len(content) if content else 2 << 30)
    with memory_below(32 << 20):
        status, out, error = cli("status", run.path, "--json")
    if name != "run.json":
        assert json.loads(out)["step"] == 6
    else:
        assert (status, f"cannot read {run.path / name}" in error) == (2, True)
