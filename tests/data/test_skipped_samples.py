import json
import subprocess
import sys

import numpy as np
import pytest

from slurmft import Config
from slurmft.data.loader import DataLoader
from slurmft.data.skipped_samples import describe_batches
from tests.data import megatron


@pytest.mark.parametrize(("seed", "held_out"), [(0, 0.0), (7, 0.2)])
def test_the_named_tokens_are_the_ones_that_the_loader_reads(tmp_path, seed, held_out):
    random = np.random.default_rng(seed)
    text = tmp_path / "some text.txt"
    text.write_bytes(b"\xef\xbb\xbf" + b"".join(b"line %d\r\n" % i for i in range(30)))
    tokens = {str(text): np.array(list(text.read_text("utf-8-sig").encode()))}
    paths = [str(text)]
    for name, size in (("a", 301), ("shorter than a sample", 5), ("b", 450)):
        tokens[f"{tmp_path / name}.bin"] = written = random.integers(256, size=size)
        paths.append(megatron.write(tmp_path / name, written))
    config = Config.load(
        "demo",
        f"data.paths={json.dumps(paths)}",
        "data.seq_len=16",
        f"data.validation_fraction={held_out}",
        f"run.seed={seed}",
    )
    loader = DataLoader(paths, seq_len=16, global_batch=16, seed=seed, validation_fraction=held_out)
    loader.seek(3)

    entries = list(describe_batches(config, 3, 9))  # more than two epochs
    assert {path for _, path, _, _ in entries} == set(tokens)
    assert {batch for batch, *_ in entries} == set(range(3, 12))
    for index in range(3, 12):
        pieces = [tokens[path][at : at + n] for batch, path, at, n in entries if batch == index]
        named = np.concatenate(pieces).reshape(16, 17)
        inputs, targets = next(loader)
        assert named[:, :-1].tolist() == inputs.tolist()
        assert named[:, 1:].tolist() == targets.tolist()

    assert not list(describe_batches(config, 3, 0))
    with pytest.raises(ValueError, match="count from 0"):
        list(describe_batches(config, -1, 2))


def test_it_needs_no_torch():
    code = "import sys, slurmft.data.skipped_samples; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
