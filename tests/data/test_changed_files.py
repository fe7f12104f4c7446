"""Data files that are replaced, touched or added while a run uses them."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from slurmft import Config, DataLoader
from slurmft.data import stamps
from slurmft.data.catalog import Catalog
from slurmft.data.corpus import catalog_file, survey
from slurmft.errors import InputError
from slurmft.history.rundir import RunDir
from slurmft.launcher.prepare import _clear_unused_catalogs
from slurmft.train.batches import Loader, batch_at
from tests.data import megatron

TOKENS = np.arange(3000) % 251
V1, V2 = (Path(__file__).parent / version for version in ("v1", "v2"))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    megatron.write(folder / "b", TOKENS)
    return folder


def launched(tmp_path, path):
    config = Config.load("demo", f"run.dir={tmp_path}", f"data.paths={path}", "parallel.dp=1")
    (found := survey(config)).save(config)
    return config, found.fingerprint


def rank(config):
    return Loader(config, SimpleNamespace(pp_rank=0, dp_rank=0))


def rewrite(file, content):
    """Keeps the size and the time of modification, as `rsync --inplace --times` may."""
    before = file.stat()
    with file.open("r+b") as opened:
        opened.write(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("name", ["b.bin", "lf.txt", "crlf.txt"])
def test_a_replaced_file_is_refused_by_ranks_and_by_the_next_launch(tmp_path, folder, name):
    (folder / "lf.txt").write_bytes(b"some words\n" * 300)
    (folder / "crlf.txt").write_bytes(b"some words\r\n" * 300)
    config, _ = launched(tmp_path, folder / name)
    running = rank(config)
    expected, _ = batch_at(running, 0)
    rewrite(folder / name, b"\1\0")
    message = rf"{name} has changed since the run listed it"
    with pytest.raises(InputError, match=message):
        batch_at(rank(config), 0)
    with pytest.raises(InputError, match=message):
        survey(config, resuming=True)
    if name == "crlf.txt":  # The rank has the old text in memory.
        assert torch.equal(batch_at(running, 0)[0], expected)
    else:
        with pytest.raises(InputError, match=message):
            batch_at(running, 0)


def test_an_old_file_is_not_hashed_again_until_it_changes(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(stamps, "_TICK_NS", 0)
    config, _ = launched(tmp_path, folder)
    with monkeypatch.context() as patch:
        patch.delattr(stamps, "_digest")
        batch_at(rank(config), 0)
        survey(config, resuming=True)
    listed_ns = (folder / "b.bin").stat().st_ctime_ns
    while (folder / "b.bin").stat().st_ctime_ns == listed_ns:
        rewrite(folder / "b.bin", b"\1\0")
    with pytest.raises(InputError, match="has changed"):
        batch_at(rank(config), 0)


@pytest.mark.parametrize("is_read_whole", [True, False])
def test_an_edit_of_one_token_is_seen_in_a_large_file(tmp_path, monkeypatch, is_read_whole):
    if not is_read_whole:
        monkeypatch.setattr(stamps, "_WHOLE_WINDOWS", 1)
    (file := tmp_path / "large.bin").write_bytes(bytes(64 << 20))
    os.utime(file, (1000, 1000))
    (catalog := Catalog(dtype="uint16")).sources([str(file)])
    catalog.stamp()
    os.link(file, tmp_path / "link")  # This changes no token, and only the time of change.
    catalog.stamp()
    with file.open("r+b") as opened:
        opened.seek(32 << 10)
        opened.write(b"\1")
    message = "has changed" if is_read_whole else "has been modified.*touch -m -d @1000"
    with pytest.raises(InputError, match=message):
        catalog.stamp()


def test_a_copy_of_a_file_a_new_name_or_a_longer_text_is_the_same_data(tmp_path, folder):
    config, fingerprint = launched(tmp_path, folder)
    expected, _ = batch_at(rank(config), 1)
    os.replace(shutil.copy(folder / "b.bin", tmp_path / "copy"), folder / "b.bin")
    assert torch.equal(batch_at(rank(config), 1)[0], expected)
    assert survey(config, resuming=True).fingerprint == fingerprint
    for suffix in (".bin", ".idx"):
        (folder / f"b{suffix}").rename(folder / f"c{suffix}")
    assert survey(config, resuming=True).fingerprint == fingerprint

    (text := tmp_path / "a.txt").write_text("some words\n" * 300)
    config, fingerprint = launched(tmp_path, text)
    text.write_text("some words\n" * 400)
    assert survey(config, resuming=True).fingerprint == fingerprint


def test_a_launch_goes_on_without_a_file_that_was_added(tmp_path, folder, caplog):
    config, fingerprint = launched(tmp_path, folder)
    expected, _ = batch_at(rank(config), 1)
    megatron.write(folder / "a", TOKENS[::-1])
    (found := survey(config, resuming=True)).save(config)
    assert found.fingerprint == fingerprint
    assert torch.equal(batch_at(rank(config), 1)[0], expected)
    assert "a.bin: the run goes on without them" in caplog.text


def test_a_scripts_loader_keeps_its_list_in_the_run(tmp_path, folder, monkeypatch):
    monkeypatch.setenv("SLURMFT_CATALOGS", str(catalogs := tmp_path / "catalogs"))
    catalogs.mkdir()

    def first_batch():
        return next(DataLoader(folder, seq_len=8, global_batch=4))[0]

    expected = first_batch()
    megatron.write(folder / "a", TOKENS[::-1])
    assert torch.equal(first_batch(), expected)
    megatron.write(folder / "b", TOKENS[::-1])
    with pytest.raises(InputError, match=r"b\.bin has changed"):
        first_batch()


@pytest.mark.parametrize("batches", [1, 2])
def test_a_launch_lists_a_plain_scripts_data_again_only_after_a_false_start(
    tmp_path, folder, monkeypatch, batches
):
    run = RunDir(tmp_path)
    monkeypatch.setenv("SLURMFT_CATALOGS", str(run.catalogs))

    def launch():
        _clear_unused_catalogs(run)
        loader = DataLoader(folder, seq_len=8, global_batch=4)
        return [next(loader)[0].tolist() for _ in range(batches)]

    before = launch()
    megatron.write(folder / "a", TOKENS[::-1])
    assert (launch() == before) == (batches == 2)


@pytest.mark.parametrize("stored", [V1, V2])
def test_a_stored_catalog_is_checked_or_gains_stamps(tmp_path, stored):
    shutil.copy(V1 / "tokens.bin", tmp_path)
    config = Config.load("demo", f"run.dir={tmp_path}")
    text = (stored / "data-files.json").read_text().replace("/data/tokens", f"{tmp_path}/tokens")
    catalog_file(config).write_text(text)
    (catalog := Catalog.load(catalog_file(config), "")).stamp()
    assert catalog.entries["/data"][0].stamp.digest in (V2 / "data-files.json").read_text()


def test_the_first_format_of_a_vocabulary_opens(tmp_path):
    for file in ("tokens.bin", "tokens.idx", "tokens.vocabulary.json"):
        shutil.copy((V2 if file.endswith("json") else V1) / file, tmp_path)
    ((source,),) = Catalog(dtype="").sources([str(tmp_path / "tokens")])
    assert source.vocabulary.name == "UTF-8 bytes"
