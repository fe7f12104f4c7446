"""transformers' Trainer, with accumulation, dropout and evaluation, protected by one line."""

import common
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments, set_seed

import slurmft

TINY = LlamaConfig(
    vocab_size=256,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    attention_dropout=0.1,
)


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--out", default="runs/trainer-output", help="for the Trainer's own files")
    parser.add_argument("--fsdp", action="store_true", help="FSDP2 in place of DDP; needs GPUs")
    args = parser.parse_args()
    on_gpu = common.join().type == "cuda"

    set_seed(0)
    data = [{"input_ids": row, "labels": row} for row in common.samples(args.text)]
    settings = TrainingArguments(
        args.out,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        max_steps=args.steps,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        disable_tqdm=True,
        **({"fsdp": True, "fsdp_config": {"version": 2}} if args.fsdp else {}),
    )
    model = AutoModelForCausalLM.from_config(TINY, dtype=torch.float32)
    trainer = Trainer(model, settings, train_dataset=data[16:], eval_dataset=data[:16])

    slurmft.protect(trainer)
    trainer.train()
    common.finish(trainer.model)


if __name__ == "__main__":
    main()
