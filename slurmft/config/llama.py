"""A Hugging Face Llama's config.json as the keys of [model], and back."""

from typing import Any

import msgspec

from slurmft.config.schema import Model
from slurmft.errors import InputError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_FIELDS = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
}
_SCALING = {
    "rope_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_seq_len": "original_max_position_embeddings",
}
SHAPE_KEYS = (*_FIELDS, *_SCALING)
"""What a pretrained model decides."""

# What transformers assumes of a field that is left out. Older Llamas leave these out.
_ASSUMED = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "rope_theta": 10000.0}
_FIXED = {"model_type": "llama", "hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def shape_of(theirs: dict[str, Any], where: str) -> dict[str, Any]:
    """A value for each of SHAPE_KEYS. Refuses a model that the trainer would get wrong."""
    given = {name: value for name, value in theirs.items() if value is not None}
    rope = given.get("rope_scaling") or given.get("rope_parameters", {})  # transformers 4, and 5
    if not isinstance(rope, dict):
        raise InputError(f"{where} has malformed rotary parameters: {rope!r}")
    kind = rope.get("rope_type", rope.get("type", "default"))
    fields = _ASSUMED | {"num_key_value_heads": given.get("num_attention_heads")} | given | rope
    supported = _FIXED | {"partial_rotary_factor": 1, "quantization_config": None}
    for name, value in ({"model_type": None} | fields).items():
        if name in supported and value != supported[name]:
            raise _unsupported(where, f"{name} = {value!r}")
    if kind not in ("default", "llama3"):
        raise _unsupported(where, f"rotary scaling of type {kind!r}")

    names = _FIELDS | (_SCALING if kind == "llama3" else {})
    if missing := [name for name in names.values() if fields.get(name) is None]:
        raise InputError(f"{where} lacks {', '.join(missing)}")
    try:
        model = msgspec.convert({key: fields[name] for key, name in names.items()}, Model)
    except msgspec.ValidationError as error:
        raise InputError(f"{where} does not describe a possible model: {error}") from None
    if fields.get("head_dim", model.dim // model.heads) != model.dim // model.heads:
        raise _unsupported(where, "a head_dim that is not hidden_size / num_attention_heads")
    return {key: getattr(model, key) for key in SHAPE_KEYS}


def _unsupported(where: str, what: str) -> InputError:
    return InputError(
        f"{where} has {what}, and the built-in trainer runs only a plain Llama: train this model "
        "in a script of your own, with slurmft.Worker"
    )


def check_agreement(ours: dict[str, Any], shape: dict[str, Any], name: str) -> None:
    conflicts = [
        f"model.{key} = {ours[key]!r} and it has {value!r}"
        for key, value in shape.items()
        if ours.get(key, value) != value
    ]
    if conflicts:
        raise InputError(
            f"the config does not fit model.pretrained = {name}: {'; '.join(conflicts)}. "
            "Remove these keys, and the model's own values are used"
        )


def describe(model: Model, seq_len: int, original: dict[str, Any]) -> dict[str, Any]:
    """A config.json that transformers 4 and 5 both read. `original` gives the special tokens."""
    scaling = None
    if model.rope_factor != 1:
        scaling = {"rope_type": "llama3"} | {n: getattr(model, key) for key, n in _SCALING.items()}
        if not original.get("max_position_embeddings"):
            seq_len = max(seq_len, int(model.rope_original_seq_len * model.rope_factor))
    return {
        "bos_token_id": None,
        "eos_token_id": None,
        **{name: value for name, value in original.items() if name.endswith("_token_id")},
        **_FIXED,
        **{name: getattr(model, key) for key, name in _FIELDS.items()},
        "architectures": ["LlamaForCausalLM"],
        "head_dim": model.dim // model.heads,
        "rope_scaling": scaling,
        "max_position_embeddings": max(seq_len, original.get("max_position_embeddings") or 0),
    }


def tensor_shapes(model: Model) -> dict[str, list[int]]:
    dim, ffn_dim, kv_dim = model.dim, model.ffn_dim, model.dim // model.heads * model.kv_heads
    layer = {
        "self_attn.q_proj": [dim, dim],
        "self_attn.k_proj": [kv_dim, dim],
        "self_attn.v_proj": [kv_dim, dim],
        "self_attn.o_proj": [dim, dim],
        "mlp.gate_proj": [ffn_dim, dim],
        "mlp.up_proj": [ffn_dim, dim],
        "mlp.down_proj": [dim, ffn_dim],
        "input_layernorm": [dim],
        "post_attention_layernorm": [dim],
    }
    return {
        EMBEDDING: [model.vocab_size, dim],
        **{f"model.layers.{i}.{n}.weight": layer[n] for i in range(model.layers) for n in layer},
        "model.norm.weight": [dim],
        HEAD: [model.vocab_size, dim],
    }
