"""Data that would quietly be other than what its owner meant."""

import gc

import numpy as np
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, models, pre_tokenizers

from slurmft import Checkpointer, Config, DataLoader
from slurmft.cli import main
from slurmft.data.catalog import Catalog
from slurmft.data.corpus import survey
from slurmft.data.mixups import check_pretrained
from slurmft.errors import InputError, MismatchError
from tests.data import megatron


def test_a_licence_beside_json_lines_is_not_taken_for_the_data(tmp_path):
    (tmp_path / "LICENSE.txt").write_text("some words " * 20)
    (tmp_path / "a.jsonl").write_text('{"text": "the data"}\n')
    with pytest.raises(InputError, match=r"also .*a\.jsonl"):
        DataLoader(tmp_path, seq_len=4, global_batch=1)
    assert next(DataLoader(tmp_path / "*.txt", seq_len=4, global_batch=1))[0].shape == (1, 4)


def test_training_data_under_another_name_is_no_validation_data(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    np.save(tmp_path / "real/a.npy", np.arange(99, dtype="u2"))
    with pytest.raises(InputError, match="is in both"):
        DataLoader(tmp_path / "real", seq_len=4, global_batch=1, validation_paths=tmp_path / "link")


def load(*paths, **options):
    return DataLoader(paths, seq_len=4, global_batch=1, **options)


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("train", "val"),
        ("web_train_000001", "web_val_000000"),
        ("shard-00", "Validation"),
        ("train/0", "test/0"),
    ],
)
def test_held_out_files_beside_the_training_files_are_refused(tmp_path, trained, held_out):
    folder = tmp_path / "test data"
    for name in (trained, held_out):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        megatron.write(folder / name, range(50))
    for path in (folder, folder / "**/*.bin"):
        with pytest.raises(InputError, match=rf"{held_out}\.bin.*data\.validation_paths"):
            load(path)
    load(folder / trained, validation_paths=folder / held_out)


def test_names_that_only_resemble_held_out_data_are_accepted(tmp_path):
    for name in ("medieval.txt", "valid-names.txt", "test.txt"):
        (tmp_path / name).write_text("some words " * 5)
    load(tmp_path)
    for name in ("values", "unit-test-code"):
        megatron.write(tmp_path / name, range(50))
    load(tmp_path)


def test_json_lines_are_refused_until_they_are_tokenized(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "the data"}\n')
    for path in ("a.jsonl", "*.jsonl"):
        with pytest.raises(InputError, match=r"slurmft tokenize .*a\.jsonl --out"):
            load(tmp_path / path)


def test_the_files_of_two_tokenizers_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    (tmp_path / "a.txt").write_text("x y " * 50)
    for name, words in {"one": "xy", "same": "xy", "other": "yx"}.items():
        tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.add_special_tokens([f"<{name}>"])
        tokenizer.save(f"{name}.json")
        options = ["--out", f"data/{name}", "--tokenizer", f"{name}.json", "--eod", "none"]
        assert main(["tokenize", "a.txt", *options]) == 0
    assert main(["tokenize", "a.txt", "--out", "bytes"]) == 0

    load("data/one", "data/same", megatron.write("unlabelled", [0, 1]))
    load("bytes", "a.txt")
    (sources,) = Catalog(dtype="").sources(["data/one"])
    check_pretrained(sources, "lab/llama", (tmp_path / "same.json").read_bytes())
    with pytest.raises(InputError, match=r"tokens of one\.json.*--tokenizer lab/llama"):
        check_pretrained(sources, "lab/llama", (tmp_path / "other.json").read_bytes())
    for paths in (
        ["data"],
        ["data/one", "data/other"],
        ["data/one", "bytes"],
        ["a.txt", "data/one"],
    ):
        with pytest.raises(InputError, match=r"(?=.*\.json\)).*different tokenizers"):
            load(*paths)
    with pytest.raises(InputError, match="different tokenizers"):
        load("data/one", validation_paths="data/other")
    megatron.write("data/other", [0, 1] * 9)  # Another tool's pair is not what the label is of.
    load("data/one", "data/other")


def test_a_run_that_has_trained_on_a_mixup_goes_on_as_it_began(tmp_path):
    tokens = np.arange(2000) % 251
    megatron.write(tmp_path / "train", tokens[:1500])
    megatron.write(tmp_path / "val", tokens[1500:])
    config = Config.load("demo", f"run.dir={tmp_path / 'run'}", f"data.paths={tmp_path}")
    named = Config.load("demo", f"data.paths=[{tmp_path / 'train'},{tmp_path / 'val'}]")
    assert survey(config, resuming=True).fingerprint == survey(named).fingerprint


def test_a_pretrained_model_is_not_trained_on_bytes(tmp_path):
    config = Config.load("demo", f"run.dir={tmp_path}", "model.vocab_size=32000")
    config = replace(config, model=replace(config.model, pretrained="lab/llama"))
    with pytest.raises(InputError, match="tokenize --tokenizer lab/llama"):
        survey(config)
    assert survey(config, resuming=True).fingerprint, "a run goes on as it began"


@pytest.mark.parametrize("made_first", [True, False])
def test_a_file_that_joins_a_folder_stops_a_resume_with_no_catalog(tmp_path, made_first):
    def resume(**options):
        def make():
            return DataLoader(tmp_path / "data", seq_len=4, global_batch=2, **options)

        loader = made_first and make()
        with Checkpointer(tmp_path / "store", {"step": 0}) as checkpointer:
            step = checkpointer.restore() or 0
            next(loader := loader or make())
            checkpointer.save(step + 1)

    (tmp_path / "data").mkdir()
    megatron.write(tmp_path / "data" / "a", range(100))
    resume()
    resume()
    megatron.write(tmp_path / "data" / "b", range(100))
    with pytest.raises(MismatchError, match=r"gave 1 files .* now gives 2 files"):
        resume()
    gc.collect()  # The refused loader is gone, as it would be in a new process.
    resume(catalog=tmp_path / "catalog.json")


def test_a_file_of_the_same_size_stops_a_resume_with_no_catalog(tmp_path):
    def resume(tokens):
        megatron.write(tmp_path / "a", tokens)
        loader = DataLoader(tmp_path / "a", seq_len=4, global_batch=2)
        with Checkpointer(tmp_path / "store", {"step": 0}) as checkpointer:
            step = checkpointer.restore() or 0
            next(loader)
            checkpointer.save(step + 1)

    resume(range(100))
    resume(range(100))
    with pytest.raises(MismatchError, match="Put the files back"):
        resume(range(1, 101))
