import gzip
import json
import lzma
import os
import random
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zstandard
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from slurmft.cli import main
from slurmft.data import megatron
from slurmft.data.tokenizing import documents, pipeline
from tests.data.test_stream import everything
from tests.support import wait_for

TEXTS = ["one", "naïve\u2028two\r\n", "😀 three"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
JSONL = LINES.encode()
BOM = b"\xef\xbb\xbf"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


def tokenize(*arguments):
    assert main(["tokenize", *arguments, "--out", "out/a", "--overwrite"]) == 0
    return everything("out/a")


def tables():
    index = Path("out/a.idx").read_bytes()
    sequences = int.from_bytes(index[18:26], "little")
    lengths = np.frombuffer(index, "<i4", sequences, 34)
    return lengths.tolist(), np.frombuffer(index, "<i8", offset=34 + 12 * sequences).tolist()


def zstd(content):
    return zstandard.compress(content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("my a.NDJSON", BOM + JSONL.replace(b"\n", b"\r\n\r\n")[:-4]),
        ("a.jsonl", JSONL.replace(b"\n", b" \r" + BOM) + b'{"text": "", "score": NaN}\n\x1a'),
        ("a.json.gz", gzip.compress(JSONL[:9]) + gzip.compress(JSONL[9:])),
        ("a.jsonl.gz", JSONL),
        ("a.jsonl.zst", b"\x50\x2a\x4d\x18\1\0\0\0?" + zstd(JSONL[:9]) + zstd(JSONL[9:])),
    ],
    ids=["plain", "windows", "joined", "gzip members", "unpacked by a browser", "zstd frames"],
)
def test_json_lines_are_the_same_however_they_were_saved(name, content):
    Path(name).write_bytes(content)
    assert bytes(tokenize(name)) == "".join(text + "\0" for text in TEXTS).encode()
    assert tables() == ([len(text.encode()) + 1 for text in TEXTS], [0, 1, 2, 3])


def test_text_becomes_the_bytes_that_the_trainer_would_read_from_it(monkeypatch):
    monkeypatch.setattr(megatron, "MAX_SEQUENCE_TOKENS", 200_000)
    Path("in").mkdir()
    Path("in/a.txt").write_bytes(BOM + "naïve\r\n\r\n".encode() * 40_000)
    Path("in/b.txt.zst").write_bytes(zstd(b"end"))
    Path("in/c.pdf").write_bytes(b"\0")
    assert tokenize("in", "--eod", "none") == [*everything("in/a.txt"), *b"end"]
    assert tables() == ([200_000, 120_000, 3], [0, 2, 3])
    Path("lines").write_text('{"body": "hi"}\n')
    assert tokenize("lines", "--format=jsonl", "--field=body", "--bos=2") == [2, *b"hi", 0]


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "wordpiece"])
def test_long_documents_get_the_tokens_that_they_would_get_whole(kind, monkeypatch):
    monkeypatch.setattr(documents, "CHUNK_CHARS", 2500)
    monkeypatch.setattr(pipeline, "BATCH_CHARS", 5000)
    rng = random.Random(0)
    words = ["the", " the", " cat's", "  ", "\n\n", " 12345", "é", "。", "日本", " <eos>", " on"]
    texts = ["".join(rng.choices(words, k=count)) for count in (3, 9000, 1, 700, 4000)]
    texts.append("".join(rng.choices(["日本", "。", "é"], k=5000)))
    trainer = trainers.BpeTrainer(vocab_size=120, special_tokens=["<eos>"], show_progress=False)
    tokenizer = Tokenizer(models.BPE())
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "sentencepiece":  # as Llama 2's: no splitting, and a mark before every text
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(marks)
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(special_tokens=["<eos>", "<unk>"], show_progress=False)
    tokenizer.train_from_iterator(words, trainer)
    with_special = [token for text in texts for token in (*tokenizer.encode(text).ids, 0)]
    tokenizer.encode_special_tokens = True
    expected = [token for text in texts for token in (*tokenizer.encode(text).ids, 0)]
    assert expected.count(0) == len(texts) < with_special.count(0)

    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    Path("model").mkdir()
    tokenizer.save("model/tokenizer.json")
    Path("model/tokenizer_config.json").write_text('{"eos_token": {"content": "<eos>"}}')
    Path("a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for workers in ("1", "4"):
        assert tokenize("a.jsonl", "--tokenizer", "model", "--workers", workers) == expected
    assert tokenize("a.jsonl", "--tokenizer=model", "--special-in-text") == with_special


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.jsonl", JSONL + b'\n{"text": "cut', "b.jsonl, line 5: not JSON at column 10"),
        ("b.jsonl", JSONL + b'{"Text": "a"}', "line 4: no field 'text' (it has 'Text')"),
        ("b.jsonl", JSONL + b'{"text": null}', "line 4: 'text' is null"),
        ("b.jsonl", JSONL + b'{"text": "\\ud83d"}', "line 4: \\ud83d is half"),
        ("b.jsonl", JSONL + b'{"text": "caf\xe9"}', "line 4: byte 0xe9 is not UTF-8"),
        ("b.jsonl", JSONL + b"[" * 50_000, "line 4: nested too deeply"),
        ("b.json", b'[\n {"text": "a"}\n]', "line 1: this is indented JSON"),
        ("b.json", b'[{"text": "a"}]', "line 1: not an object"),
        ("b.jsonl", LINES.encode("utf-16"), "b.jsonl is UTF-16"),
        ("b.txt", b"line\n" * 20_000 + b"\xff", "b.txt, line 20001: byte 0xff"),
        ("b.txt", b"a\nb\0", "b.txt, line 2: a NUL byte"),
        ("b.txt", JSONL, "--format jsonl"),
        ("b.jsonl.gz", gzip.compress(JSONL)[:-5], "b.jsonl.gz is truncated or damaged"),
        ("b.txt.zst", zstd(JSONL[1:]) + zstd(JSONL)[:-5], "b.txt.zst is truncated or damaged"),
        ("b.txt.xz", lzma.compress(JSONL), "compressed with xz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_located_and_leaves_the_old_output_alone(name, content, message, capsys):
    Path("a.txt").write_text("sound")
    before = tokenize("a.txt")
    Path(name).write_bytes(content)
    assert main(["tokenize", "a.txt", name, "--out", "out/a", "--overwrite"]) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir("out")) == ["a.bin", "a.idx", "a.vocabulary.json"]
    assert everything("out/a") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.txt --out old.bin", "old.idx exists"),
        ("a.txt --out a.txt/b", "not a folder"),
        ("a.txt --out folder/", "ends in a name"),
        ("a.txt absent --out b", "absent does not exist"),
        ("*.jsonl --out b", "names no"),
        ("old.idx --out b", "no text"),
        ("a.txt --out b --eod 256", "id below 256"),
        ("a.txt --out b --workers 0", "--workers"),
        ("a.txt --out b --tokenizer a.txt", "not a Hugging Face tokenizer"),
        ("a.txt --out b --tokenizer ./absent", "no tokenizer at"),
        ("a.txt --out b --tokenizer .", "has no tokenizer.json"),
        ("a.txt --out b --tokenizer t.json", "give --eod"),
        ("a.txt --out b --tokenizer t.json --eod none", "a.txt: the tokenizer t.json cannot"),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(arguments, message, capsys):
    Path("a.txt").write_text("text")
    Path("old.idx").touch()
    Tokenizer(models.WordLevel({"a": 0}, "unknown")).save("t.json")
    assert main(["tokenize", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["a.txt", "old.idx", "t.json"]


def test_memory_does_not_grow_with_a_line(monkeypatch, capsys):
    monkeypatch.setattr(documents, "MAX_LINE_CHARS", 1 << 20)
    Path("line.gz").write_bytes(gzip.compress(b"word" * (1 << 18)) * 32)
    tracemalloc.start()
    assert main(["tokenize", "line.gz", "--out", "a", "--workers=2"]) == 0
    assert main(["tokenize", "line.gz", "--out", "b", "--format=jsonl"]) == 2
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert os.path.getsize("a.bin") == (32 << 20) + 1 and peak_bytes < 12 << 20
    assert "line 1: over 1,048,576 characters" in capsys.readouterr().err


def test_a_cancelled_job_leaves_nothing():
    Path("long.zst").write_bytes(zstd(b"word" * (1 << 20)) * 1000)
    command = [sys.executable, "-m", "slurmft", "tokenize", "long.zst", "--out", "out/a"]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: any(f.stat().st_size for f in Path().glob("out/.*/bin")), "output")
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 130 and not os.listdir("out")
