"""What an export calls its tensors, and says of itself."""

import pytest

from slurmft.config import llama
from slurmft.config.schema import Model
from slurmft.convert import names
from slurmft.errors import InputError


def test_the_config_keeps_the_context_and_special_tokens_and_nothing_else_of_the_original():
    model = Model(rope_factor=32, rope_original_seq_len=8192)
    original = {"max_position_embeddings": 131072, "eos_token_id": 7, "quantization_config": {}}
    config = llama.describe(model, 64, original)
    assert (config["max_position_embeddings"], config["eos_token_id"]) == (131072, 7)
    assert "quantization_config" not in config


def test_a_list_of_stages_is_one_model_unless_they_share_names():
    keys = ["model/[0]/layers.0.weight", "model/[1]/layers.1.weight"]
    assert sorted(names.of_model(keys, "model")) == ["layers.0.weight", "layers.1.weight"]
    keys = ["model/[0]/0.weight", "model/[1]/0.weight"]
    with pytest.raises(InputError, match="share names"):
        names.of_model(keys, "model")
    assert names.of_model(keys, "model.[0]") == {"0.weight": keys[0]}


def test_an_average_of_weights_has_the_names_of_the_model_in_it():
    keys = ["ema/n_averaged", "ema/module.module.head.weight", "ema/module.module.norm.bias"]
    assert names.of_model(keys, "ema") == {"head.weight": keys[1], "norm.bias": keys[2]}
    keys = ["model/weight", "model/module.weight"]
    assert sorted(names.of_model(keys, "model")) == ["module.weight", "weight"]
