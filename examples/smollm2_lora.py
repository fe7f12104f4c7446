"""Fine-tunes SmolLM2 with TRL and LoRA. It does not use slurmft: run it with run.attach=true."""

import builtins

import common
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl import SFTConfig, SFTTrainer


def conversations():
    """Questions about Python's built-in functions, which their docstrings answer."""
    for name, function in sorted(vars(builtins).items()):
        if name[0].islower() and function.__doc__:
            question = {"role": "user", "content": f"What does Python's {name}() do?"}
            answer = {"role": "assistant", "content": function.__doc__.split("\n\n")[0]}
            yield {"prompt": [question], "completion": [answer]}


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="runs/smollm2-lora", help="for the trained adapter")
    parser.set_defaults(steps=20)
    args = parser.parse_args()
    on_gpu = common.join().type == "cuda"

    set_seed(0)
    settings = SFTConfig(
        args.out,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        model_init_kwargs={"dtype": torch.float32},
        max_steps=args.steps,
        max_length=96,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        logging_steps=1,
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        args.model,
        settings,
        train_dataset=Dataset.from_list(list(conversations())),
        peft_config=LoraConfig(r=8, lora_dropout=0.05),
    )
    trainer.train()
    trainer.save_model()
    common.finish(trainer.model)


if __name__ == "__main__":
    main()
