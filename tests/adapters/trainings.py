"""Small trainings that use as much of each framework as they can. None of this uses slurmft.

Each returns all that a fault must not change.
"""

import hashlib
import json
import os
from pathlib import Path

import torch
from torch.utils.data import IterableDataset

VOCABULARY, LENGTH = 64, 8


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(VOCABULARY - 1, (count, LENGTH), generator=generator)
    return [{"input_ids": row, "labels": row} for row in rows]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, attention_dropout=0.1, **sizes)
    return LlamaForCausalLM(config)


def digest(tensors):
    found = hashlib.sha256()
    for tensor in tensors:
        found.update(tensor.detach().cpu().double().numpy().tobytes())
    return found.hexdigest()[:16]


def optimizer_state(optimizer):
    states = (optimizer.state[p] for group in optimizer.param_groups for p in group["params"])
    return digest(state[name] for state in states for name in sorted(state))


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def write_result(folder, result):
    """Each rank's own, as the last line of a script."""
    Path(folder, f"result-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))
