"""To spare the imports, most of these do the child's work in their own process."""

import shutil
from contextlib import closing

import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint import state_dict as dsd
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from slurmft import Checkpointer, Config
from slurmft.checkpoint.ids import SnapshotId
from slurmft.checkpoint.repository import Repository
from slurmft.checkpoint.slot import Slot
from slurmft.checkpoint.snapshotter import Snapshotter
from slurmft.convert import __main__ as child
from slurmft.convert import dcp, export, hf, slabs
from slurmft.errors import InputError
from slurmft.launcher.prepare import prepare
from slurmft.train.model import Llama, Stage, rotary_table
from tests.checkpoint.test_changes import build
from tests.e2e.harness import cli
from tests.store.conftest import minio, s3_uri  # noqa: F401
from tests.support import REPO
from tests.train.llamas import load_llama, save_llama

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture
def here(monkeypatch):
    """With slabs and files so small that tensors span many."""

    def run(job, folder):
        job.folder = str(folder)
        child.write(job)

    monkeypatch.setattr(export, "_run", run)
    monkeypatch.setattr(slabs, "SLAB_BYTES", 1000)
    monkeypatch.setattr(hf, "FILE_BYTES", 40_000)
    monkeypatch.setattr(dcp, "FILE_BYTES", 40_000)


def save(uri, *states, identity=None):
    """A checkpoint of one rank for each state."""
    repository, id, parts = Repository(str(uri)), SnapshotId(1, 1), []
    repository.store.create()
    for rank, state in enumerate(states):
        with closing(Snapshotter(state, rank, len(states))) as snapshotter:
            snapshot = snapshotter.take(id, lambda size: Slot.create(size, "test"), lazy=False)
            parts.append(repository.write_shard(id, rank, snapshot.slot.view[: snapshot.wait()]))
    repository.commit(id, parts, identity)
    return uri


def exported(where, out, *options):
    status, _, err = cli("ckpt", "export", where, "--out", out, "--format", *options)
    assert status == 0, err
    return out


def weights(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def test_a_scripts_model_on_s3_loads_in_transformers(here, s3_uri, tmp_path, caplog):  # noqa: F811
    model = save_llama(tmp_path / "base")
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(258, (2, 32))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    wrapped = {f"module._orig_mod.{k}": v.clone() for k, v in model.state_dict().items()}
    save(s3_uri, {"net": nn.DataParallel(model), "optimizer": optimizer, "ema": wrapped})

    status, _, err = cli("ckpt", "export", s3_uri, "--format", "hf", "--out", tmp_path / "no")
    assert status == 2 and "--module" in err and "'ema', 'net'" in err
    out = exported(s3_uri, tmp_path / "a", "hf", "--module", "net", "--like", tmp_path / "base")
    assert len(list(out.glob("*.safetensors"))) > 3
    assert torch.equal(load_llama(out)(tokens).logits, model(tokens).logits)

    out = exported(s3_uri, tmp_path / "b", "hf", "--module", "ema", "--dtype", "bf16")
    assert "model.config.save_pretrained" in caplog.text
    rounded = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(weights(out), rounded, rtol=0, atol=0)
    model.config.save_pretrained(out)
    load_llama(out)


def test_an_average_of_weights_loads_in_transformers(here, tmp_path):
    model, tokens = save_llama(tmp_path / "base"), torch.randint(258, (2, 32))
    ema = torch.optim.swa_utils.AveragedModel(model)
    for parameter in ema.parameters():
        parameter.detach().mul_(0.5)
    save(tmp_path / "saved", {"model": model, "ema": ema})
    options = ("--module", "ema", "--like", tmp_path / "base")
    out = exported(tmp_path / "saved", tmp_path / "hf", "hf", *options)
    assert torch.equal(load_llama(out)(tokens).logits, ema(tokens).logits)


def test_a_state_that_changed_in_training_is_exported_without_its_notes(here, tmp_path):
    state, train = build("forgetful", ["groups come and go", "lists grow and shrink"])
    with Checkpointer(tmp_path / "saved", state) as checkpointer:
        train(3), checkpointer.save(3)
    dcp_to_torch_save(exported(tmp_path / "saved", tmp_path / "dcp", "dcp"), tmp_path / "all.pt")
    found = torch.load(tmp_path / "all.pt")
    assert found.keys() == state.keys()
    assert found["optimizer"]["base"]["state"]["extra.bias"]["step"] == 1


def test_odd_tensors_keep_their_bytes(here, tmp_path):
    state = {
        "a.weight": torch.randn(3, 5, 701),
        "b": torch.tensor([True, False, True]),
        "c": torch.tensor(7),
        "d": torch.empty(0, 4),
        "é": torch.randn(33).bfloat16(),
        "f": torch.randn(9, 70, dtype=torch.float64).T,
    }
    save(tmp_path / "saved", {"model": state})
    found = weights(exported(tmp_path / "saved", tmp_path / "hf", "hf"))
    torch.testing.assert_close(found, state, rtol=0, atol=0)
    found = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    torch_dcp.load(
        {"model": found}, checkpoint_id=exported(tmp_path / "saved", tmp_path / "d", "dcp")
    )
    torch.testing.assert_close(found, state, rtol=0, atol=0)


@pytest.mark.parametrize("flat", [False, True])
def test_training_goes_on_exactly_from_dcp(here, tmp_path, flat):
    def make(lr):
        model = nn.Sequential(nn.Linear(30, 40), nn.BatchNorm1d(40))
        groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "eps": lr}]
        return model, torch.optim.AdamW(groups, lr=lr)

    def step(model, optimizer):
        model(torch.arange(90.0).view(3, 30).sin()).pow(3).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    (model, optimizer), (other, its_optimizer) = make(0.1), make(0.5)
    step(model, optimizer)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    save(tmp_path / "saved", {"model": model, "optimizer": optimizer, "scaler": scaler, "n": 3})
    out = exported(tmp_path / "saved", tmp_path / "dcp", "dcp")

    options = dsd.StateDictOptions(flatten_optimizer_state_dict=flat)
    parts = dsd.get_state_dict(other, its_optimizer, options=options)
    state = {
        "model": parts[0],
        "optimizer": parts[1],
        "scaler": torch.amp.GradScaler("cpu"),
        "n": 0,
    }
    torch_dcp.load(state, checkpoint_id=out)
    loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    dsd.set_state_dict(other, its_optimizer, **loaded, options=options)
    assert (state["scaler"].get_scale(), state["n"]) == (4.0, 3)
    step(model, optimizer)
    step(other, its_optimizer)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_checkpoints_of_version_1_are_exported(here, tmp_path):
    found = {}
    for name, stored in {"run": "e2e/run-v1", "bare": "checkpoint/v1"}.items():
        where = shutil.copytree(REPO / "tests" / stored, tmp_path / name)
        dcp_to_torch_save(exported(where, tmp_path / f"{name}.dcp", "dcp"), tmp_path / "all.pt")
        found |= torch.load(tmp_path / "all.pt", weights_only=False)
    assert found["total"].tolist() == [18, 18] and found["log"] == {"best": (3, 0.25)}
    assert found["optimizer"]["state"]["bias"]["exp_avg"].tolist() == [0.5, 0.5]
    assert found["optimizer"]["param_groups"][0]["params"] == ["weight", "bias"]
    as_hf = weights(exported(tmp_path / "bare", tmp_path / "hf", "hf"))
    torch.testing.assert_close(as_hf, found["model"], rtol=0, atol=0)


def test_a_run_starts_from_a_llama_outlives_it_and_is_exported(here, new_run, tmp_path, caplog):
    base = tmp_path / "base model"
    before = save_llama(base)
    (base / "tokenizer.json").write_text("its words")
    layout = ("parallel.tp=2", "cluster.ranks_per_host=8", "cluster.spares=0")
    run = new_run(f"model.pretrained={base}", *layout, "train.global_batch=8", "data.seq_len=16")
    run.start("train.steps=2").finish()
    shutil.rmtree(base)
    alone = ("parallel.tp=1", "parallel.pp=1", "parallel.dp=1", "cluster.ranks_per_host=1")
    run.start("train.steps=3", *alone).finish()
    assert cli(*run.arguments("model.pretrained="))[0] == 2  # that would be another run

    model, tokens = Config.load(str(run.path / "config.toml")).model, torch.randint(258, (2, 96))
    ours = Llama(model, range(3), first=True, last=True)
    stage = Stage(ours, range(3), True, True, rotary_table(model, 96, torch.device("cpu")))
    with Checkpointer(tmp_path / "unused", {"model": ours}) as checkpointer:
        checkpointer.restore(warm_start=run.path / "checkpoints")
    out = exported(run.path, tmp_path / "newest", "hf")
    theirs = load_llama(out)
    torch.testing.assert_close(theirs(tokens).logits, stage(tokens), rtol=0, atol=1e-4)
    assert 0 < (theirs.lm_head.weight - before.lm_head.weight).abs().max() < 0.01
    assert theirs.config.tie_word_embeddings and "lm_head.weight" not in weights(out)
    assert theirs.config.eos_token_id == 7 and (out / "tokenizer.json").read_text() == "its words"

    # The checkpoint of eight ranks, with no run around it.
    bare = shutil.copytree(run.path / "checkpoints", tmp_path / "bare")
    for path in bare.glob("manifests/*-s*3.json"):
        path.unlink()
    with Checkpointer(tmp_path / "unused", {"model": ours}) as checkpointer:
        checkpointer.restore(warm_start=bare)
    theirs = load_llama(exported(bare, tmp_path / "older", "hf"))
    torch.testing.assert_close(theirs(tokens).logits, stage(tokens), rtol=0, atol=1e-4)
    assert f"--like {base}" in caplog.text
    out = exported(run.path, tmp_path / "dcp", "dcp", "--step", 2)
    for name, expected in ours.state_dict().items():
        assert torch.equal(resharded(out, f"model.{name}", expected.shape), expected)
    moment = resharded(out, "optimizer.state.lm_head.weight.exp_avg_sq", (258, 48))
    assert moment.min() > 0


def resharded(folder, name, shape):
    """Read by torch as three ranks' columns."""
    reader, whole = torch_dcp.FileSystemReader(folder), torch.zeros(tuple(shape))
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, True)
    parts, start = [], [0] * whole.ndim
    for part in whole.chunk(3, -1):
        parts.append(ChunkStorageMetadata(torch.Size(start), part.shape))
        start[-1] += part.shape[-1]
    items = create_read_items_for_chunk_list(name, metadata.state_dict_metadata[name], parts)
    planner = torch_dcp.DefaultLoadPlanner()
    planner.lookup_tensor = lambda index: whole.chunk(3, -1)[index.index]
    reader.read_data(torch_dcp.LoadPlan(items), planner).wait()
    return whole


def test_copies_that_differ_are_never_passed_off_as_one(here, tmp_path, caplog):
    def ranks(name):
        return [{"model": {"weight": torch.ones(2), name: torch.full((2,), r)}} for r in (3, 4)]

    out = exported(save(tmp_path / "a", *ranks("running_mean")), tmp_path / "a.hf", "hf")
    assert weights(out)["running_mean"].tolist() == [3, 3] and "ranks differ" in caplog.text
    for format in ("hf", "dcp"):
        where = save(tmp_path / format, *ranks("bias"))
        status, _, err = cli("ckpt", "export", where, "--format", format, "--out", tmp_path / "no")
        assert status == 2 and "different values of model/bias" in err

    drifted = Llama(Config().model, range(4), first=True, last=True)
    identity = {"trainer": "built-in", "data.seq_len": 8, "model.tie_embeddings": True}
    where = save(tmp_path / "c", {"model": drifted}, identity=identity)
    theirs = load_llama(exported(where, tmp_path / "c.hf", "hf"))
    torch.testing.assert_close(theirs.state_dict(), drifted.state_dict(), rtol=0, atol=0)


def test_a_head_of_its_own_cannot_be_tied_by_a_warm_start(tmp_path):
    identity = {"trainer": "built-in", "model.tie_embeddings": False}
    untied = save(tmp_path / "untied", {}, identity=identity)
    keys = (f"checkpoint.warm_start={untied}", "model.tie_embeddings=true")
    with pytest.raises(InputError, match="a head of its own"):
        prepare(Config.load("demo", f"run.dir={tmp_path / 'run'}", *keys), ())


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path, request):
    saved = save(tmp_path / "saved", {"model": {"weight": torch.full((70_000,), 1e6)}})
    (full := tmp_path / "full").mkdir()
    (full / "notes").write_text("mine")
    (empty := tmp_path / "empty").mkdir()

    def fails(status, said, *arguments):
        found, _, err = cli("ckpt", "export", saved, *arguments)
        assert found == status and said in err, err
        assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "full", "saved"]
        assert not any(empty.iterdir()) and (full / "notes").read_text() == "mine"

    hf_to, new = ("--format", "hf", "--out"), tmp_path / "new"
    fails(2, "needs --format", "--out", new)
    fails(2, "holds notes", *hf_to, full)
    fails(2, "Not a directory", *hf_to, full / "notes")
    fails(2, "on a file system", *hf_to, "s3://bucket/out")
    fails(2, "no checkpoint of step 9", *hf_to, new, "--step", 9)
    fails(2, "only for export --format hf", "--format", "dcp", "--out", new, "--dtype", "bf16")
    fails(2, "too large for float16", *hf_to, new, "--dtype", "fp16")  # by the real child

    request.getfixturevalue("here")
    (shard,) = saved.glob("shards/*/*/*")
    with shard.open("r+b") as file:
        file.seek(270_000)
        file.write(b"rot")
    fails(1, "fails its checksum", *hf_to, empty)
    fails(1, "fails its checksum", "--format", "dcp", "--out", new)


@pytest.mark.parametrize("embedding", ["model.embed_tokens", "transformer.wte"])
@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("tokenizer.json", '{"model": {"vocab": {"a": 0, "b": 8}}}'),
        ("tokenizer.json", '{"model": {"vocab": [["a", 0.0]]}, "added_tokens": [{"id": 8}]}'),
        ("vocab.json", '{"a": 0, "b": 8}'),
        ("vocab.txt", "a\n" * 9),
    ],
)
def test_a_tokenizer_larger_than_the_vocabulary_is_refused(
    here, tmp_path, embedding, name, contents
):
    (like := tmp_path / "like").mkdir()
    (like / name).write_text(contents)
    for rows in (8, 9):
        where = save(tmp_path / f"{rows}", {"model": {f"{embedding}.weight": torch.ones(rows, 2)}})
        out = tmp_path / f"out-{rows}"
        status, _, err = cli("ckpt", "export", where, "--format=hf", "--out", out, "--like", like)
        assert (status, out.exists()) == ((2, False) if rows == 8 else (0, True))
        assert ("tokenizer of 9 tokens" in err) == (rows == 8)
