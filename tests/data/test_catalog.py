import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from slurmft import Config, DataLoader
from slurmft.data.corpus import fingerprint, survey
from slurmft.data.skipped_samples import describe_batches
from slurmft.errors import InputError
from slurmft.train.batches import Loader, batch_at
from tests.data import megatron
from tests.data.test_stream import everything

V1 = Path(__file__).parent / "v1"


def test_folders_and_globs_give_their_token_files_in_order(tmp_path):
    folder = tmp_path / "set [v2]"
    for token, name in enumerate(["B", "a/10", "a/9", "b", ".hidden/c"]):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        megatron.write(folder / name, [token])
    for other in ("README.txt", "meta.pkl", "._b.bin"):
        (folder / other).write_text("x")
    (folder / "a/loop").symlink_to(folder)
    assert everything(folder) == [0, 1, 2, 3]
    (folder / "a/loop").unlink()
    for pattern in ("*", "**", "**/*.bin", "**/*.idx"):
        assert everything(folder / pattern) == [0, 1, 2, 3]
    assert everything(folder / "a/?.bin", folder / "[B].*", folder / "*.txt") == [2, 0, ord("x")]

    with pytest.raises(InputError, match=r"same dataset.*b\.bin"):
        everything(folder, folder / "b")
    (folder / "b.bin").unlink()
    with pytest.raises(InputError, match=r"b\.idx has no .*b\.bin"):
        everything(folder)
    np.save(folder / "a/sample_index.npy", np.arange(9))
    with pytest.raises(InputError, match=r"several kinds.*sample_index\.npy"):
        everything(folder)


def test_a_folder_without_token_files_gives_its_text(tmp_path):
    for name in ("b.TXT", "a.txt", "README.md"):
        (tmp_path / name).write_text(name[0])
    assert bytes(everything(tmp_path)) == b"ab"
    (tmp_path / "c.jsonl").write_text("{}")
    with pytest.raises(InputError, match=r"c\.jsonl, which would be left out"):
        everything(tmp_path)


def test_ranks_read_the_files_that_the_launcher_saw_and_open_no_others(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for index in range(600):
        np.full(20, index % 256, "<u2").tofile(folder / f"{index:03}.bin")
    keys = f"run.dir={tmp_path}", "data.dtype=uint16", "data.seq_len=8", "parallel.dp=1"
    config = Config.load("demo", f"data.paths={folder}", *keys)
    mesh = SimpleNamespace(pp_rank=0, dp_rank=0)
    expected, _ = batch_at(Loader(config, mesh), 5)
    found = survey(config)
    joined = megatron.write(tmp_path / "joined", np.arange(600).repeat(20) % 256)
    same = DataLoader(joined, seq_len=8, global_batch=16, seed=config.run.seed)
    same.seek(5)
    assert torch.equal(next(same)[0], expected)
    found.save(config)

    needed = {
        Path(path) for _, path, _, _ in describe_batches(config, 5, 2)
    }  # one is fetched ahead
    for file in set(folder.iterdir()) - needed:
        file.unlink()
    np.arange(200, dtype="<u2").tofile(folder / "000 arrived later.bin")
    assert torch.equal(batch_at(Loader(config, mesh), 5)[0], expected)
    assert fingerprint(config) != found.fingerprint

    for file in needed:
        file.write_bytes(bytes(100))
    with pytest.raises(InputError, match=r"too long.*before it changed"):
        batch_at(Loader(config, mesh), 5)


def test_a_script_keeps_its_own_catalog(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    megatron.write("a", range(100))
    options = {"seq_len": 9, "global_batch": 4, "catalog": tmp_path / "files.json"}
    first = DataLoader("*.bin", **options)
    megatron.write("b", range(100, 200))
    second = DataLoader("*.bin", **options)
    monkeypatch.chdir("/")
    assert torch.equal(next(first)[0], next(second)[0])

    sound = options["catalog"].read_bytes()
    for damaged in (sound[:-9], sound.replace(b"<u2", b"<f2"), b'{"version": 3}', b"[" * 10**5):
        options["catalog"].write_bytes(damaged)
        with pytest.raises(InputError, match=r"files\.json as a catalog"):
            DataLoader(tmp_path / "a", **options)
        assert options["catalog"].read_bytes() == damaged


def test_the_first_formats_still_open(tmp_path):
    assert bytes(everything(V1 / "tokens")) == "one\0twö\0".encode()
    shutil.copy(V1 / "tokens.bin", tmp_path)
    stored = (V1 / "data-files.json").read_text().replace("/data/tokens", f"{tmp_path}/tokens")
    (tmp_path / "files.json").write_text(stored)
    loader = DataLoader("/data", seq_len=8, global_batch=1, catalog=tmp_path / "files.json")
    assert bytes(next(loader)[0][0].tolist()) == "one\0twö".encode()
