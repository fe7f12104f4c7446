import pytest
import torch
import torch.nn.functional as F

from slurmft import Config, DataLoader
from slurmft.train.model import Llama, Stage, rotary_table
from slurmft.train.schedule import learning_rate


def hugging_face(model, weights):
    from transformers import LlamaConfig, LlamaForCausalLM

    theirs = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=model.vocab_size,
            hidden_size=model.dim,
            intermediate_size=model.ffn_dim,
            num_hidden_layers=model.layers,
            num_attention_heads=model.heads,
            num_key_value_heads=model.kv_heads,
            rms_norm_eps=model.norm_eps,
            rope_theta=model.rope_theta,
            tie_word_embeddings=False,
            attn_implementation="eager",
        )
    )
    theirs.load_state_dict(weights, strict=True)
    return theirs


def test_logits_match_hugging_face_on_the_same_weights():
    model = Config.load("demo", "model.layers=3").model
    torch.manual_seed(0)
    ours = Llama(model, range(3), first=True, last=True)
    for parameter in ours.parameters():  # large enough for positions and gains to matter
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.2)
    stage = Stage(ours, range(3), True, True, rotary_table(model, 48, torch.device("cpu")))
    tokens = torch.randint(model.vocab_size, (2, 48))
    expected = hugging_face(model, ours.state_dict())(tokens).logits
    gap = (stage(tokens) - expected).abs().max().item()
    print(f"largest gap in logits: {gap:.1e}, of up to {expected.abs().max():.1f}")
    assert gap < 1e-4


def test_training_matches_hugging_face_under_a_plain_loop(zygote):
    config = Config.load("demo", "train.steps=8")
    job = zygote.train("train.steps=8", weights=True)
    theirs = hugging_face(config.model, job.tensors("initial"))
    groups = [
        {"params": [p for p in theirs.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in theirs.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    loader = DataLoader(config.data.paths, seq_len=64, global_batch=config.train.global_batch)
    for report, (inputs, targets) in zip(job.reports, loader, strict=False):
        loss = F.cross_entropy(theirs(inputs).logits.flatten(0, 1), targets.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        print(f"gap in loss: {abs(report['loss'] - loss.item()):.1e}")
        assert (report["loss"], report["grad_norm"]) == pytest.approx(
            (loss.item(), norm.item()), abs=1e-5
        )
        for group in optimizer.param_groups:
            group["lr"] = report["lr"]
        optimizer.step()
        optimizer.zero_grad()
    assert len(job.reports) == 8 and min(job.series("grad_norm")) > 1  # so clipping was at work


def test_initial_weights_are_independent_normals_that_follow_the_seed(zygote):
    wide = ("train.steps=1", "model.dim=256", "model.init_std=0.5")
    weights = zygote.train(*wide, weights=True).tensors("initial")
    reseeded = zygote.train(*wide, "run.seed=1", weights=True).tensors("initial")
    first, second = (f"model.layers.{i}.self_attn.q_proj.weight" for i in (0, 1))
    x = weights[first].flatten() / 0.5
    assert [x.mean(), x.std(), (x**4).mean() / 3] == pytest.approx([0, 1, 1], abs=0.04)
    for other in (x.roll(1), x.roll(256), weights[second].flatten(), reseeded[first].flatten()):
        assert abs(torch.corrcoef(torch.stack([x, other]))[0, 1]) < 0.02
    assert weights["model.norm.weight"].eq(1).all()


@pytest.mark.parametrize(("decay", "quarter"), [("cosine", 0.86820), ("linear", 0.775)])
def test_the_learning_rate_warms_up_decays_and_stays_at_its_floor(decay, quarter):
    keys = ("train.lr=1", "train.warmup_steps=10", "train.decay_steps=110", f"train.decay={decay}")
    train = Config.load("demo", *keys).train
    rates = [learning_rate(train, step) for step in (1, 10, 35, 60, 110, 500)]
    assert rates == pytest.approx([0.1, 1, quarter, 0.55, 0.1, 0.1], abs=1e-5)


def test_the_wsd_and_constant_schedules():
    def rates(*overrides):
        keys = ("train.lr=1", "train.warmup_steps=4", "train.min_lr_fraction=0", *overrides)
        train = Config.load("demo", *keys).train
        return [learning_rate(train, step) for step in (2, 50, 80, 90, 100, 200)]

    assert rates("train.decay=constant") == [0.5, 1, 1, 1, 1, 1]
    assert rates("train.decay=wsd") == [0.5, 1, 1, 0.5, 0, 0]
    assert rates("train.decay=wsd", "train.decay_start_step=60") == [0.5, 1, 0.5, 0.25, 0, 0]
