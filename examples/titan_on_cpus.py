"""Lets titan_llama.py run without GPUs, which torchtitan does not. Import it before the rest."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

from torchtitan.tools import utils


def nothing(*_):
    return None


# These kernels for mixtures of experts import Triton, which a CPU build of torch lacks.
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()
utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    set_device=nothing,
    synchronize=nothing,
    empty_cache=nothing,
    reset_peak_memory_stats=nothing,
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 30),
    memory_stats=lambda _: {},
)


def adapt(config):
    """FlexAttention has no backward pass on CPUs."""
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import ScaledDotProductAttention

    distributed.set_pg_timeouts = lambda **_: None
    for layer in config.model_spec.model.layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    config.parallelism.spmd_backend = "partial_dtensor"
    config.training.disable_cuda_graphs = True
    config.training.mixed_precision_param = "float32"
    config.activation_checkpoint = None
