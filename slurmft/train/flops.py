"""The two terms of model FLOPs utilization: what a step needs, and what a chip can do."""

import re

from slurmft.config import Config
from slurmft.train import parameters

# NVIDIA's TFLOP/s for bf16 and fp32. Datasheets give bf16 with 2:4 sparsity, at twice these. fp32
# is without TF32, which torch leaves off. The first entry whose words are all in the name counts.
_PEAK_TERAFLOPS = {
    "A100": (312.0, 19.5),
    "H100 PCIE": (756.0, 51.0),
    "H100 NVL": (835.5, 60.0),
    "H100": (989.5, 67.0),
    "H200 NVL": (835.5, 60.0),
    "H200": (989.5, 67.0),
    "GH200": (989.5, 67.0),
    "B200": (2250.0, 75.0),
    "GB200": (2500.0, 80.0),
}


def step_flops(config: Config) -> float:
    """The matrix products of one step's forward and backward passes, on all ranks together.

    Attention counts in full although it is causal, as in PaLM's definition, so that the figure
    compares with published ones. Recomputation does not count.
    """
    model, seq_len = config.model, config.data.seq_len
    weights = parameters.in_layer_matrices(model)
    attention = 2 * seq_len * model.dim  # the scores, then the mixing of values
    per_token = model.layers * (weights + attention) + model.dim * model.vocab_size
    # A multiply and an add each; once forward, and twice backward.
    return 6.0 * per_token * seq_len * config.train.global_batch


def peak_flops(device_name: str, dtype: str) -> float | None:
    """One chip's dense FLOP/s, by `torch.cuda.get_device_name()` and `train.dtype`."""
    words = set(re.findall(r"[A-Z0-9]+", device_name.upper()))
    if "MIG" in words or dtype not in ("bf16", "fp32"):  # MIG: only a slice of the chip
        return None
    for name, (bf16, fp32) in _PEAK_TERAFLOPS.items():
        if words.issuperset(name.split()):
            return (bf16 if dtype == "bf16" else fp32) * 1e12
    return None
