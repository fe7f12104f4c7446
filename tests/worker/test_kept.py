"""What a survivor keeps is put back as a new process would have it, or else is refused."""

import select
import socket
import struct

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from slurmft.errors import Error
from slurmft.worker import groups
from slurmft.worker.kept import Kept


def connect():
    groups.destroy()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


@pytest.fixture
def kept():
    connect()
    yield Kept()
    groups.destroy()


def test_gradients_and_modes_are_put_back_and_a_scripts_own_buffer_is_kept(kept):
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout().eval())
    model[0].bias.grad = buffer = torch.zeros(2)
    kept.enter({"model": model})
    model(torch.ones(2)).sum().backward()
    model[0].eval(), model[1].train()
    kept.reset()
    assert model[0].weight.grad is None
    assert model[0].bias.grad is buffer and not buffer.any()
    assert [part.training for part in model] == [True, False]


def test_a_wrapper_that_would_no_longer_reduce_is_refused(kept):
    state = {"model": nn.parallel.DistributedDataParallel(nn.Linear(2, 2))}
    kept.enter(state)
    kept.reset()
    connect()
    with pytest.raises(Error, match="wrap the model in each call"):
        kept.enter(state)
    kept.enter({"model": nn.parallel.DistributedDataParallel(state["model"].module)})


def test_a_mesh_whose_groups_were_not_made_again_is_refused(kept):
    mesh = DeviceMesh.from_group(dist.new_group([0]), "cpu")
    state = {"model": fully_shard(nn.Linear(2, 2), mesh=mesh)}
    kept.enter(state)
    kept.reset()
    connect()
    with pytest.raises(Error, match="call init_device_mesh in each call"):
        kept.enter(state)
    dist.new_group([0])
    kept.enter(state)


def test_an_abort_ends_reading_and_lets_the_other_rank_send_until_the_hang_up():
    """gloo never fails a send that meets a closed connection. This socket is set up as its are."""
    with socket.create_server(("127.0.0.1", 0)) as server, select.epoll() as loop:
        other = socket.create_connection(server.getsockname(), 60)
        with other, server.accept()[0] as ours:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 60, 0))
            loop.register(ours)
            groups.abort()
            assert ours.recv(1) == b"" and ours.send(b"x") == 1
            ours.close()
            assert [other.send(b"x") for _ in range(3)] == [1] * 3 and other.recv(1) == b"x"
            groups.hang_up()
            with pytest.raises(ConnectionResetError):
                other.recv(1)
