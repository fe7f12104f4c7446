"""What each adapter adds to a step of a Llama of 30 layers and 30M weights, under `slurmft run`.

One rank trains with the default config. The clock runs inside every call that a framework or a loop
makes into slurmft: the turn of a step with its checks, and the loader. It is the CPU time of the
whole process, so other load on the machine does not count, and slurmft's own threads do.
"""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections import Counter
from pathlib import Path

import torch
from torch.utils.data import DataLoader

REPO = Path(__file__).resolve().parent.parent
LAYERS, WIDTH, HEADS, HIDDEN, VOCABULARY, LENGTH = 30, 288, 9, 768, 8192, 256


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"num_attention_heads": HEADS, "num_key_value_heads": 3, "tie_word_embeddings": True}
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS,
        **sizes,
    )
    return LlamaForCausalLM(config)


def data():
    return [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (999, LENGTH))]


def transformers_trainer(options):
    from transformers import Trainer, TrainingArguments

    import slurmft

    sizes = {"max_steps": options.steps, "per_device_train_batch_size": options.batch}
    arguments = TrainingArguments("output", use_cpu=True, save_strategy="no", **sizes)
    slurmft.protect(Trainer(llama(), arguments, train_dataset=data())).train()


def lightning_trainer(options):
    import lightning

    import slurmft

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            self.log("loss", loss := self.model(**batch).loss, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=True)

    trainer = lightning.Trainer(max_steps=options.steps, enable_checkpointing=False)
    slurmft.protect(trainer).fit(Model(), DataLoader(data(), options.batch))


def accelerate_loop(options):
    from accelerate import Accelerator

    import slurmft

    model, accelerator = llama(), Accelerator(cpu=True)
    parts = model, torch.optim.AdamW(model.parameters(), fused=True)
    model, optimizer, loader = accelerator.prepare(*parts, DataLoader(data(), options.batch))
    batches = slurmft.Batches(loader)
    with slurmft.Worker({"model": model, "optimizer": optimizer, "batches": batches}) as worker:
        for _ in worker.steps(options.steps):
            accelerator.backward(loss := model(**batches.at(worker.batch_index)).loss)
            optimizer.step()
            optimizer.zero_grad()
            worker.report(loss=loss)


def deepspeed_engine(options):
    import deepspeed

    import slurmft

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.distributed.init_process_group("gloo")
    model, batches = llama(), slurmft.Batches(DataLoader(data(), options.batch))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    zero = {"stage": 2, "reduce_bucket_size": 1 << 25}
    config = {"train_micro_batch_size_per_gpu": options.batch, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    with slurmft.Worker({"engine": engine, "batches": batches}) as worker:
        for _ in worker.steps(options.steps):
            engine.backward(loss := engine(**batches.at(worker.batch_index)).loss)
            engine.step()
            worker.report(loss=loss)


def torchtitan_trainer(options):
    sys.path.insert(0, str(REPO / "examples"))
    import titan_llama
    from torchtitan.models import llama3

    given = Namespace(out="output", text=Path(argparse.__file__), steps=options.steps)
    config = titan_llama.configure(given)
    model = config.model_spec.model
    rope = type(model.layers[0].attention.rope)(dim=WIDTH // HEADS, max_seq_len=LENGTH)
    sizes = {"n_layers": LAYERS, "dim": WIDTH, "n_heads": HEADS, "hidden_dim": HIDDEN}
    model.layers = llama3._build_llama3_layers(rope=rope, attn_backend="flex", **sizes)
    model.dim = model.tok_embeddings.embedding_dim = WIDTH
    model.norm.normalized_shape = model.lm_head.in_features = WIDTH
    titan_llama.titan_on_cpus.adapt(config)
    config.training.seq_len, config.training.local_batch_size = LENGTH, options.batch
    config.validator.enable = False
    config.checkpoint = titan_llama.CheckpointManager.Config()
    config.build().train()


SUBJECTS = {
    "transformers": transformers_trainer,
    "lightning": lightning_trainer,
    "accelerate": accelerate_loop,
    "deepspeed": deepspeed_engine,
    "torchtitan": torchtitan_trainer,
}


def time_a_rank(options):
    from slurmft.adapters.steps import Steps
    from slurmft.checkpoint.replay.cursor import Cursor
    from slurmft.worker.session import Session
    from slurmft.worker.worker import Worker

    rows, spent, depth = [], Counter(), Counter()

    def timed(owner, name, label):
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def call(*args, **kwargs):
            if (owner, name) == (Worker, "begin_step"):
                rows.append({"at": time.process_time(), **spent})
                spent.clear()
            depth[label] += 1
            began_at = time.process_time()
            try:
                return stock(*args, **kwargs)
            finally:
                depth[label] -= 1
                spent[label] += 0 if depth[label] else time.process_time() - began_at

        setattr(owner, name, call)

    for name in ("begin_step", "end_step", "report"):
        timed(Worker, name, "all")
    for name in ("add", "end"):
        timed(Steps, name, "all")
    timed(Cursor, "next", "all")  # This includes the loader's own work.
    timed(Session, "snapshot", "snapshot")
    SUBJECTS[options.rank](options)
    Path("rows.json").write_text(json.dumps(rows))


def measure(name, options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.toml").touch()
        script = [
            Path(__file__).resolve(),
            f"--rank={name}",
            f"--steps={options.steps}",
            f"--batch={options.batch}",
        ]
        command = [sys.executable, "-m", "slurmft", "run", "run.toml", "--", *script]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stdout[-3000:] + done.stderr[-3000:])
        rows = json.loads(Path(folder, "rows.json").read_text())
    pairs = list(itertools.pairwise(rows[2:]))  # The first two steps are still cold.
    step = statistics.median(b["at"] - a["at"] - b["all"] for a, b in pairs)
    added = [row["all"] - row.get("snapshot", 0) for _, row in pairs]
    snapshots = [row["snapshot"] for _, row in pairs if "snapshot" in row]
    share, worst = (100 * pick(added) / step for pick in (statistics.mean, max))
    print(
        f"{'met' if share < 1 else 'MISSED':7}{name}: a step takes {step:.2f} s, and slurmft adds "
        f"{1e3 * statistics.mean(added):.0f} ms, or {share:.2f}% (at worst {worst:.2f}%). "
        f"{len(snapshots)} of {len(pairs)} steps also took a snapshot, for "
        f"{100 * sum(snapshots) / len(pairs) / step:.2f}% more",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subjects", nargs="*", help=f"of {', '.join(SUBJECTS)}; by default all")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--batch", type=int, default=2, help=f"sequences of {LENGTH} tokens")
    parser.add_argument("--rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        time_a_rank(options)
    for name in () if options.rank else options.subjects or SUBJECTS:
        measure(name, options)


if __name__ == "__main__":
    main()
