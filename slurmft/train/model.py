"""Llama, with Hugging Face's parameter names and rotary convention, and no parallelism in it.

`Llama` owns the parameters of any part of the model, under their global names. A `Stage` runs
consecutive layers of it. So a rank has one module to save, however many stages it runs.
"""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slurmft.config.schema import Model


def rotary_table(config: Model, seq_len: int, device: torch.device) -> Tensor:
    """Cosines and sines, [2, seq_len, 1, head width]. They stay fp32 in any compute type."""
    width = config.dim // config.heads
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, width, 2).float() / width)
    if config.rope_factor != 1:  # Llama 3.1 slows the rotations that its first context hardly saw
        turns = config.rope_original_seq_len / (math.tau / frequencies)
        low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / config.rope_factor + kept * frequencies
    angles = torch.outer(torch.arange(seq_len).float(), frequencies).repeat(1, 2)
    return torch.stack([angles.cos(), angles.sin()]).unsqueeze(2).to(device)


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return (x * rotary[0] + torch.cat([-high, low], dim=-1) * rotary[1]).type_as(x)


class Attention(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.width = config.dim // config.heads
        self.q_proj = nn.Linear(config.dim, config.dim, bias=False)
        self.k_proj = nn.Linear(config.dim, config.kv_heads * self.width, bias=False)
        self.v_proj = nn.Linear(config.dim, config.kv_heads * self.width, bias=False)
        self.o_proj = nn.Linear(config.dim, config.dim, bias=False)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        heads = (-1, self.width)  # as many as tensor parallelism leaves on this rank
        q = _rotate(self.q_proj(x).unflatten(-1, heads), rotary).transpose(1, 2)
        k = _rotate(self.k_proj(x).unflatten(-1, heads), rotary).transpose(1, 2)
        v = self.v_proj(x).unflatten(-1, heads).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.dim, config.ffn_dim, bias=False)
        self.up_proj = nn.Linear(config.dim, config.ffn_dim, bias=False)
        self.down_proj = nn.Linear(config.ffn_dim, config.dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self, config: Model) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = SwiGLU(config)
        self.input_layernorm = nn.RMSNorm(config.dim, config.norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(config.dim, config.norm_eps)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attn(self.input_layernorm(x), rotary))
        return x + self.dropout(self.mlp(self.post_attention_layernorm(x)))


class Decoder(nn.Module):
    def __init__(self, config: Model, layers: Iterable[int], first: bool, last: bool) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.dim) if first else None
        self.layers = nn.ModuleDict({str(index): Layer(config) for index in layers})
        self.norm = nn.RMSNorm(config.dim, config.norm_eps) if last else None


class Llama(nn.Module):
    """The given layers, with the embedding if `first`, and the final norm and head if `last`."""

    def __init__(self, config: Model, layers: Iterable[int], first: bool, last: bool) -> None:
        super().__init__()
        self.model = Decoder(config, layers, first, last)
        self.lm_head = nn.Linear(config.dim, config.vocab_size, bias=False) if last else None


class Stage(nn.Module):
    """Takes tokens if `first` and gives logits if `last`; otherwise the residual stream."""

    def __init__(
        self, llama: Llama, layers: range, first: bool, last: bool, rotary: Tensor
    ) -> None:
        super().__init__()
        self.embed_tokens = llama.model.embed_tokens if first else None
        self.layers = nn.ModuleList(llama.model.layers[str(index)] for index in layers)
        self.norm = llama.model.norm if last else None
        self.lm_head = llama.lm_head if last else None
        self.rotary = rotary

    def forward(self, x: Tensor) -> Tensor:
        if self.embed_tokens is not None:
            x = self.embed_tokens(x)
        for layer in self.layers:
            x = layer(x, self.rotary)
        if self.norm is not None and self.lm_head is not None:
            x = self.lm_head(self.norm(x))
        return x
