"""torchtitan's smallest Llama, protected by choosing another checkpoint manager in its config."""

from dataclasses import dataclass

import common
import datasets
import torch

if not torch.cuda.is_available():
    import titan_on_cpus

from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.models.llama3.config_registry import llama3_debugmodel

from slurmft.adapters.torchtitan import CheckpointManager


class Bytes(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, tokens):
        return bytes(tokens).decode(errors="replace")

    def get_vocab_size(self):
        return 256


def configure(args):
    paragraphs = datasets.Dataset.from_dict({"text": args.text.read_text().split("\n\n")})
    DATASETS["text"] = DatasetConfig(str(args.text), lambda _: paragraphs, lambda row: row["text"])

    config = llama3_debugmodel()
    config.dump_folder, config.tokenizer = args.out, Bytes.Config()
    config.dataloader.dataset = config.validator.dataloader.dataset = "text"
    config.training.steps, config.training.seq_len = args.steps, 32
    config.training.local_batch_size = config.validator.steps = 2
    config.validator.enable, config.debug.seed, config.debug.deterministic = True, 0, True
    if not torch.cuda.is_available():
        titan_on_cpus.adapt(config)
    return config


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--out", default="runs/titan-output", help="for torchtitan's own files")
    config = configure(parser.parse_args())

    config.checkpoint = CheckpointManager.Config(enable=True, interval=50)
    trainer = config.build()
    trainer.train()
    trainer.close()
    common.finish(trainer.model_parts[0])


if __name__ == "__main__":
    main()
