"""How many parameters the built-in trainer's model has, from its config alone."""

from slurmft.config.schema import Model

SAVED_BYTES_PER_PARAMETER = 12  # an fp32 weight and AdamW's two moments


def in_layer_matrices(model: Model) -> int:
    """The parameters of one layer, without its two norms."""
    kv_dim = model.kv_heads * (model.dim // model.heads)
    return model.dim * (2 * model.dim + 2 * kv_dim + 3 * model.ffn_dim)


def held(model: Model) -> int:
    """The trainer keeps and saves two copies of tied embeddings."""
    layer = in_layer_matrices(model) + 2 * model.dim
    return model.layers * layer + 2 * model.vocab_size * model.dim + model.dim


def distinct(model: Model) -> int:
    return held(model) - model.tie_embeddings * model.vocab_size * model.dim
