"""Real gloo jobs, with no agent. Each function that takes `rank` runs on every rank."""

import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from slurmft import Checkpointer, Error
from slurmft.checkpoint.store import Blob, Store
from slurmft.errors import CorruptError, MismatchError, StoreError
from tests.checkpoint.support import (
    assert_same,
    counter,
    digest,
    flip,
    restore,
    run_ranks,
    save,
    shard_file,
    steps_in,
)


def network(seed, shape=None):
    """Whole, or on a mesh of (data, tensor) parallel ranks, which cut it unevenly."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 12), nn.Tanh(), nn.Linear(12, 5))
    if shape:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        if shape[1] > 1:
            parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)}


def train(state, steps):
    losses = []
    for step in steps:
        batch = torch.randn(4, 7, generator=torch.Generator().manual_seed(step))
        loss = state["model"](batch).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def continues_in(folder, name, shape):
    unbroken = train(network(0), range(6))
    state = network(1, shape)
    assert restore(folder / "first", state) == 3
    save(folder / name, state, 3)
    assert digest(folder / name) == digest(folder / "first")
    assert train(state, range(3, 6)) == pytest.approx(unbroken[3:], abs=1e-5)


def reshard(rank, folder):
    state = network(0, (2, 2))
    with Checkpointer(folder / "first", state) as checkpointer:
        for step in range(3):
            train(state, [step])
            checkpointer.save(step + 1, lazy=True)
    continues_in(folder, "dp4", (4, 1))
    continues_in(folder, "tp4", (1, 4))
    continues_in(folder, "replicas", None)


def grow(rank, folder):
    state = network(2, (3, 1))
    assert restore(folder / "one", state) == 3
    save(folder / "dp3", state, 3)


def test_another_layout_has_the_same_digest_and_continues(tmp_path):
    run_ranks(4, reshard, tmp_path)
    continues_in(tmp_path, "one", None)
    run_ranks(3, grow, tmp_path)
    assert digest(tmp_path / "dp3") == digest(tmp_path / "first")


def read_only_what_is_needed(rank, folder):
    whole = torch.arange(4e6).view(2000, 2000)
    mesh, read, read_into = init_device_mesh("cpu", (4,)), [], Blob.read_into
    Blob.read_into = lambda blob, at, out: (read.append(out.nbytes), read_into(blob, at, out))
    for placement in (Shard(0), Shard(1), Replicate()):
        x = distribute_tensor(torch.zeros_like(whole), mesh, [placement], src_data_rank=None)
        restore(folder, {"x": x})
        expected = distribute_tensor(whole, mesh, [placement], src_data_rank=None)
        assert_same(x.to_local(), expected.to_local())
        if placement == Shard(0):
            assert whole.nbytes / 4 <= sum(read) < 1.25 * whole.nbytes / 4


def test_each_rank_reads_only_its_ranges(tmp_path):
    save(tmp_path, {"x": torch.arange(4e6).view(2000, 2000)})
    run_ranks(4, read_only_what_is_needed, tmp_path)


def stages(rank, folder):
    def stage(layers, fill):
        return {"model": {layer: torch.full((3,), fill * layer) for layer in layers}}

    save(folder, stage([[1, 2], [3, 4]][rank], 1.0))
    recut = [[1, 2, 3], [4]][rank]
    restore(folder, state := stage(recut, 0.0))
    assert_same(state, stage(recut, 1.0))
    with pytest.raises(MismatchError, match=r"model/\[2\] is extra"):
        restore(folder, state := stage([[1], [3, 4]][rank], 0.0))
    with pytest.raises(MismatchError, match=r"rank 1: .*\n.*model/\[5\] is missing"):
        restore(folder, state := stage([[1, 2], [3, 4, 5]][rank], 0.0))
    assert not any(tensor.any() for tensor in state["model"].values())


def test_stages_may_be_cut_anew_and_a_misfit_stops_every_rank(tmp_path):
    run_ranks(2, stages, tmp_path)


def damage_one_rank(rank, folder):
    torch.manual_seed(rank)
    state, draws = counter(), {}
    with Checkpointer(folder, state) as checkpointer:
        for step in (1, 2):
            state["x"].fill_(10 * step + rank)
            checkpointer.save(step).wait()
            draws[step] = torch.rand(1)
        if rank == 1:
            flip(shard_file(folder, 2, rank), 1000)
        assert checkpointer.restore() == 1
        assert state["x"].eq(10 + rank).all()
        assert_same(torch.rand(1), draws[1])

        def refuse(*_):
            raise StoreError("no space left")

        with pytest.MonkeyPatch.context() as patch:
            if rank == 1:
                patch.setattr(Store, "write_blob", refuse)
            with pytest.raises(StoreError, match="rank 1: no space left"):
                checkpointer.save(3).wait()
        if rank == 0:
            assert not list(folder.glob("shards/*/*3/*"))
        assert checkpointer.save(4).wait() == "written"


def test_a_failure_on_one_rank_has_the_same_outcome_on_all(tmp_path):
    run_ranks(2, damage_one_rank, tmp_path)
    assert steps_in(tmp_path) == [1, 4]
    with pytest.raises(MismatchError, match="x differs between the ranks"):
        restore(tmp_path, counter())


def save_every_step(rank, folder):
    jitter, local = random.Random(rank), torch.zeros(20_000)
    state = {"x": DTensor.from_local(local, init_device_mesh("cpu", (3,)), [Shard(0)])}
    store, refs = dist.distributed_c10d._get_default_store(), []
    keys_before = store.num_keys()
    with Checkpointer(folder, state, keep_last=500) as checkpointer:
        for step in range(500):
            time.sleep(jitter.random() * 0.002)
            if step < 250:  # Later the ranks drift apart.
                dist.all_reduce(torch.ones(1))
            checkpointer.fence()
            local.fill_(step)
            refs.append(checkpointer.save(step, lazy=True))
        checkpointer.wait()
        assert store.num_keys() < keys_before + 20
        assert {ref.status for ref in refs} <= {"written", "overtaken"}
        written = [ref.step for ref in refs if ref.status == "written"]
        assert written == steps_in(folder)
        assert (written[0], written[-1]) == (0, 499)
        for step in written[:: len(written) // 5 + 1]:
            checkpointer.restore(step)
            assert local.eq(step).all()


def test_500_saves_among_collectives_with_jitter(tmp_path):
    run_ranks(3, save_every_step, tmp_path)


def draw_and_save(rank, folder):
    for name, seed in {"shared": 5, "own": rank}.items():
        torch.manual_seed(seed)
        torch.rand(1)
        save(folder / name, {})


def draw_again(rank, folder):
    for name, seed in {"shared": 5, "own": rank}.items():
        first, second = torch.rand(2, generator=torch.Generator().manual_seed(seed))
        torch.manual_seed(seed)
        restore(folder / name, {})
        assert torch.rand(()) == (first if (name, rank) == ("own", 2) else second)


def test_more_ranks_neither_repeat_nor_share_random_numbers(tmp_path):
    run_ranks(2, draw_and_save, tmp_path)
    run_ranks(3, draw_again, tmp_path)


def leave_early(rank, folder):
    store = dist.distributed_c10d._get_default_store()
    if rank == 0:
        store.set("slurmft/hello/1", "from an attempt that was killed")
    dist.barrier()
    with Checkpointer(folder, counter()) as checkpointer:
        checkpointer.save(1).wait()
        if rank == 0:
            with pytest.raises(Error, match="another rank has closed"):
                checkpointer.save(2).wait()
            with pytest.raises(Error):
                checkpointer.close()


def test_a_rank_that_leaves_does_not_hang_the_others(tmp_path):
    run_ranks(2, leave_early, tmp_path)
    assert steps_in(tmp_path) == [1]


def outlive_the_process_group(rank, folder):
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(network(0)["model"])
    with Checkpointer(folder, {"model": model}) as checkpointer:
        dist.destroy_process_group()
        checkpointer.save(1)


def test_ddp_on_a_file_store_fits_one_process(tmp_path):
    run_ranks(2, outlive_the_process_group, tmp_path)
    restore(tmp_path, state := {"model": network(1)["model"]})
    assert_same(state["model"].state_dict(), network(0)["model"].state_dict())


def save_replicas(rank, folder):
    save(folder, {"x": torch.ones(100_000)})


def test_a_bad_replica_is_passed_over(tmp_path):
    run_ranks(2, save_replicas, tmp_path)
    flip(shard_file(tmp_path, 1, 0), 5)
    restore(tmp_path, state := counter(100_000))
    assert state["x"].eq(1).all()
    flip(shard_file(tmp_path, 1, 1), 5)
    with pytest.raises(CorruptError, match="fails its checksum"):
        restore(tmp_path, state)
