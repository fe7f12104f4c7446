"""Finding the training data while the file system fails."""

import glob
import os
import random

import numpy as np

from slurmft.data.formats import files_of, open_source
from slurmft.system import lookup
from tests.sharedfs.test_parts import in_outage


def test_an_outage_is_never_taken_for_missing_data(mount, server, caplog):
    host = mount()
    for name in "abc":
        (server / name).mkdir()
        np.save(server / name / "tokens.npy", np.arange(50, dtype="<u2"))
    calls = (
        lambda: len(files_of(f"{host.path}/*/*.npy")),
        lambda: len(files_of(str(host.path))),
        lambda: len(list(lookup.matches(str(host.path), ["**", "*.npy"]))),
        lambda: open_source(f"{host.path}/a/tokens.npy").tokens,
    )
    with in_outage(host, caplog, *calls) as results:
        assert results == [3, 3, 3, 50]


def test_a_pattern_matches_what_glob_matches(tmp_path):
    draw = random.Random(0)
    for _ in range(60):
        folder = tmp_path.joinpath(*draw.choices(["a", "ab", ".a", "[a]"], k=draw.randrange(4)))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / draw.choice(["x.bin", ".x.bin", "X.BIN", "b"])).touch()
    (tmp_path / "link").symlink_to("ab")
    (tmp_path / "dangling").symlink_to("nowhere")
    choices = ["*", "**", "a", "a*", ".*", "[a]", "[[]a]", "*.bin", "?", "b", "dangling"]
    for _ in range(500):
        parts = draw.choices(choices, k=draw.randint(1, 3))
        expected = glob.glob(os.path.join(glob.escape(str(tmp_path)), *parts), recursive=True)
        expected = {os.path.normpath(path) for path in expected if os.path.lexists(path)}
        assert set(lookup.matches(str(tmp_path), parts)) == expected, parts
