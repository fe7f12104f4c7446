import json

import numpy as np
import pytest

from slurmft import Config
from slurmft.data.corpus import fingerprint
from slurmft.errors import InputError
from tests.data import megatron


def of(*paths, overrides=()):
    return fingerprint(Config.load("demo", f"data.paths={json.dumps(paths)}", *overrides))


def test_released_fingerprints_never_change(tmp_path):
    small = megatron.write(tmp_path / "small", np.arange(2000) % 251)
    large = megatron.write(tmp_path / "large", np.arange(10**7) % 251, "uint8")
    assert of(small) == "2000 tokens, hash fa1b021f881aaa34"
    assert of(large, small) == "10002000 tokens, hash 15c94b72e6236722"


LINES = b"".join(b"line %d\n" % number for number in range(9000))


@pytest.mark.parametrize(
    ("text", "released"),
    [
        (b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n"), "88890 tokens, hash 1e30ddec272857d0"),
        (b"a\r\nb\rc\r\r\n" + LINES, "88897 tokens, hash 67d1f0ca9662c5fe"),
        (LINES + b"a\r\nb\r\n", "88896 tokens, hash c757cba2a040b3b5"),
        (LINES.replace(b"\n", b"\r"), "88890 tokens, hash ffadc6d103a262e9"),
    ],
    ids=["BOM and CRLF", "CRLF and CR", "CRLF only past the head", "CR"],
)
def test_text_gives_the_bytes_that_stored_runs_were_trained_on(tmp_path, text, released):
    (tmp_path / "a.txt").write_bytes(text)
    assert of(str(tmp_path / "a.txt")) == released


def test_moved_data_is_the_same_and_other_data_is_not(tmp_path):
    tokens = np.arange(100_000) % 251
    a, b = megatron.write(tmp_path / "a", tokens), megatron.write(tmp_path / "b", tokens[::-1])
    assert of(megatron.write(tmp_path / "moved", tokens)) == of(a)
    tokens[77_777] += 1
    edited = megatron.write(tmp_path / "edited", tokens)
    assert len({of(a), of(b), of(edited), of(a, b), of(b, a)}) == 5


def test_a_small_file_among_large_ones_counts(tmp_path):
    large = megatron.write(tmp_path / "large", np.zeros(10**7), "uint8")
    one, two = (megatron.write(tmp_path / str(token), [token]) for token in (1, 2))
    assert of(large, one, large) != of(large, two, large)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.paths=[]", "data.paths is empty"),
        ("train.validate_every_steps=5", "no data is held out"),
        ("train.validate_every_steps=5 data.validation_fraction=0.01", "validation split has 20"),
        ("train.global_batch=64", "too little data"),
        ("model.vocab_size=200", "token 200 at position 200"),
    ],
)
def test_unusable_data_is_refused_before_launch(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        of(megatron.write(tmp_path / "a", np.arange(2000) % 251), overrides=overrides.split())
