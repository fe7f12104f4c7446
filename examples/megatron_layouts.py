"""Saves a Megatron-Core GPT's sharded state dict, or restores it into another layout.

    torchrun --nproc-per-node 2 examples/megatron_layouts.py runs/megatron --tp 2
    torchrun --nproc-per-node 2 examples/megatron_layouts.py runs/megatron --pp 2

`slurmft ckpt digest runs/megatron` is then as before. It does not train, so it needs no GPU.
"""

import argparse

import common
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

import slurmft


def build(tp, pp):
    parallel_state.initialize_model_parallel(tp, pp)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=16,
        num_attention_heads=4,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(),
        vocab_size=64,
        max_sequence_length=8,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a folder or URI")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    args = parser.parse_args()
    device = common.join()
    torch.manual_seed(args.pp)  # Replicas must be equal, and another layout begins otherwise.
    model = build(args.tp, args.pp).to(device)

    with slurmft.Checkpointer(args.store, {"model": model.sharded_state_dict()}) as checkpointer:
        restored = checkpointer.restore()
        # Saving again shows, by `slurmft ckpt digest`, that this layout holds the same weights.
        checkpointer.save(step := (restored or 0) + 1)
    if dist.get_rank() == 0:
        print(f"restored step {restored}, and saved step {step} with tp={args.tp} and pp={args.pp}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
