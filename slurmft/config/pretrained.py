"""The files of a Hugging Face model: finding them, checking them, and what a run keeps of them."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from slurmft.config import llama
from slurmft.config.schema import Model
from slurmft.errors import InputError
from slurmft.system.files import exists, read_file

KEPT_FOLDER = "pretrained"
"""The folder of a run that keeps the model's COMPANIONS, and a Source that names its weights."""

CONFIG, INDEX, SOURCE = "config.json", "model.safetensors.index.json", "source.json"
COMPANIONS = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "chat_template.jinja",
)
WEIGHTS = (INDEX, "model*.safetensors")
MAX_COMPANION_BYTES = 256 << 20


class Source(msgspec.Struct, kw_only=True):
    """Where the launcher found the weights, so that no rank asks the hub."""

    version: int = 1
    folder: str


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not os.path.exists(name)


def fetch(name: str, files: Sequence[str] = COMPANIONS) -> Path:
    """The model's folder. Of a hub's model, those of `files` that it has are downloaded."""
    if not is_hub_name(name):
        if not os.path.isdir(folder := os.path.expanduser(name)):
            raise InputError(f"{name} is neither a model's folder nor a hub name, as owner/model")
        return Path(folder)
    from huggingface_hub import snapshot_download  # slow to import

    try:
        return Path(snapshot_download(name, allow_patterns=list(files)))
    except Exception as error:  # The hub's errors and its HTTP client's have no common base.
        raise InputError(
            f"{name} is not a folder, and the Hugging Face hub did not give it (a gated model "
            f"needs HF_TOKEN): {' '.join(str(error).split())}"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(_read(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} is not a JSON object")
    return found


def read_shape(folder: Path) -> dict[str, Any]:
    return llama.shape_of(read_json(folder / CONFIG), str(folder / CONFIG))


def companions(folder: Path) -> dict[str, bytes]:
    return {name: _read(folder / name) for name in COMPANIONS if (folder / name).is_file()}


def tokenizer_size(folder: Path) -> int:
    """One more than the highest id of the folder's tokenizer, or 0 if it has none."""

    def json_of(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).is_file() else {}

    try:
        fast = json_of("tokenizer.json")
        vocab = fast.get("model", {}).get("vocab") or json_of("vocab.json")
        if not vocab and (folder / "vocab.txt").is_file():
            vocab = _read(folder / "vocab.txt").splitlines()
        elif not vocab and any(folder.glob("*.model")):  # Only SentencePiece can read its files.
            vocab = {"last": json_of(CONFIG).get("vocab_size", 0) - 1}
        ids = [
            *(vocab.values() if isinstance(vocab, dict) else range(len(vocab))),
            *(token["id"] for token in fast.get("added_tokens", [])),
            *json_of("added_tokens.json").values(),
            *json_of("tokenizer_config.json").get("added_tokens_decoder", {}),
        ]
        return max(map(int, ids), default=-1) + 1
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the tokenizer in {folder} is damaged: {error!r}") from None


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_COMPANION_BYTES:
            raise InputError(f"{path} is larger than {MAX_COMPANION_BYTES >> 20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def gather(model: Model, with_weights: bool) -> dict[str, bytes]:
    """Checks model.pretrained, and gives the files of KEPT_FOLDER."""
    shape = read_shape(folder := fetch(model.pretrained))
    llama.check_agreement(msgspec.structs.asdict(model), shape, model.pretrained)
    if with_weights:  # This comes after the cheap checks, since the download may take hours.
        _check_weights(folder := fetch(model.pretrained, COMPANIONS + WEIGHTS), model)
    return {SOURCE: msgspec.json.encode(Source(folder=str(folder)))} | companions(folder)


def weights_folder(model: Model, run_dir: str) -> Path:
    source = Path(run_dir, KEPT_FOLDER, SOURCE)
    # The file is missing if no launcher started the trainer, or the run was rebuilt from its
    # checkpoints alone.
    if not exists(source):
        return fetch(model.pretrained, WEIGHTS)
    folder = Path(msgspec.json.decode(read_file(source), type=Source).folder)
    if not folder.is_dir():
        raise InputError(
            f"this host cannot see {folder}, which model.pretrained needs until there is a "
            "checkpoint: keep the model, or HF_HOME, on a file system that all hosts share"
        )
    return folder


def weight_files(folder: Path) -> dict[str, Path]:
    """The file of each tensor."""
    if (single := folder / "model.safetensors").exists():  # first, as in transformers
        with open_weights(single, "numpy") as file:
            return dict.fromkeys(file.keys(), single)
    if not (folder / INDEX).exists():
        raise InputError(
            f"{folder} has neither {single.name} nor {INDEX}. Other formats are pickles, which "
            "slurmft does not open: load the model in transformers, and call save_pretrained"
        )
    try:
        names = msgspec.convert(read_json(folder / INDEX).get("weight_map"), dict[str, str])
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / INDEX} has no valid weight_map: {error}") from None
    return {tensor: folder / name for tensor, name in names.items()}


def open_weights(path: Path, framework: str) -> Any:
    try:
        return safe_open(path, framework)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} is missing, cut short or not safetensors: download it again ({error})"
        ) from None


def stored_name(name: str, model: Model, files: dict[str, Path]) -> str:
    """A tied model's file may have its one matrix under either name."""
    if model.tie_embeddings and name in (llama.EMBEDDING, llama.HEAD):
        return llama.HEAD if llama.EMBEDDING not in files else llama.EMBEDDING
    return name


def _check_weights(folder: Path, model: Model) -> None:
    files, expected = weight_files(folder), llama.tensor_shapes(model)
    problems = [f"{n} is missing" for n in expected if stored_name(n, model, files) not in files]
    for path in sorted(set(files.values())):
        with open_weights(path, "numpy") as file:
            held = set(file.keys())
            for name in (name for name in files if files[name] == path):
                if name not in held:
                    problems.append(f"{name} is not in {path.name}")
                elif name in expected:
                    tensor = file.get_slice(name)
                    if (shape := tensor.get_shape()) != expected[name]:
                        problems.append(f"{name} has shape {shape}, not {expected[name]}")
                    elif (dtype := tensor.get_dtype()) not in ("F32", "BF16", "F16"):
                        problems.append(f"{name} is {dtype}, not F32, BF16 or F16")
                elif not name.endswith("rotary_emb.inv_freq"):  # old files have this table
                    problems.append(f"{name} is no part of a Llama")
    both = model.tie_embeddings and {llama.EMBEDDING, llama.HEAD} <= files.keys()
    if both and not problems and not _head_is_embedding(files):
        problems.append(f"tie_word_embeddings is true, but {llama.HEAD} is not the embedding")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(
            f"the weights in {folder} do not fit its {CONFIG}: {'; '.join(problems[:5])}{more}"
        )


def _head_is_embedding(files: dict[str, Path]) -> bool:
    """Compares raw bytes, since safetensors can return bf16 only to torch."""
    import numpy as np

    def mapped(name: str) -> memoryview:
        data = np.memmap(files[name], np.uint8, "r").data
        header_end = 8 + int.from_bytes(data[:8], "little")
        start, end = json.loads(bytes(data[8:header_end]))[name]["data_offsets"]
        return data[header_end + start : header_end + end]

    return mapped(llama.EMBEDDING) == mapped(llama.HEAD)
