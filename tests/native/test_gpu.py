"""The CUDA path on a real GPU. bench/gpu.sh builds the extension and runs these."""

import mmap
import threading

import pytest
import torch

import slurmft
from slurmft.checkpoint import _copy
from slurmft.system.memfd import memfd_create
from tests.support import require

pytestmark = pytest.mark.gpu

CHUNK_BYTES = 1 << 18
# Large ones travel by themselves, and the rest fill the staging buffers several times over.
SIZES = [0, 1, 15, 4097, (5 << 20) + 3, 300 << 20, 8 << 20, *[1_300_001] * 40, *[700] * 2000]


@pytest.fixture(autouse=True)
def needs_a_gpu():
    require(_copy.has_cuda and torch.cuda.is_available(), "a GPU and a build with nvcc")


def keep_gpu_busy():
    """Holds the current stream for a second or two. The event tells when that is over."""
    torch.cuda._sleep(3_000_000_000)
    event = torch.cuda.Event()
    event.record()
    return event


class Region:
    """Tensors on a GPU, and a slot for them."""

    def __init__(self, skew=0, device=0, pinned=True):
        torch.manual_seed(0)
        self.device = device
        self.tensors = [
            torch.randint(256, (skew + size,), dtype=torch.uint8, device=device)[skew:]
            for size in SIZES
        ]
        self.offsets, size = [], 0
        for tensor in self.tensors:
            self.offsets.append(size + -size % 64)
            size = self.offsets[-1] + len(tensor)
        pairs = zip(self.tensors, self.offsets, strict=True)
        segments = [(tensor.data_ptr(), offset, len(tensor)) for tensor, offset in pairs]
        self.plan = _copy.Plan(segments, size, CHUNK_BYTES, device)
        with open(memfd_create("slot"), "r+b") as file:
            file.truncate(size)
            self.slot = mmap.mmap(file.fileno(), size)
        self.pin = _copy.Pinned(self.slot) if pinned else None
        self.crcs = bytearray(4 * -(-size // CHUNK_BYTES))
        self.engine = _copy.Engine(1)

    def stream(self):
        return torch.cuda.current_stream(self.device).cuda_stream

    def save(self, lazy=True):
        return self.engine.save(self.plan, self.slot, self.crcs, lazy, self.stream())

    def load(self):
        return self.engine.load(self.plan, self.slot, self.crcs, self.stream())

    def train(self, change=1):
        # Only a few: thousands of launches would fill the queue and hold the host up.
        for tensor in self.tensors[3:12]:
            tensor += change % 256

    def contents(self):
        contents = bytearray(len(self.slot))
        for tensor, offset in zip(self.tensors, self.offsets, strict=True):
            contents[offset : offset + len(tensor)] = tensor.cpu().numpy().tobytes()
        return contents

    def holds(self, contents):
        return self.slot[:] == contents and self.crcs == _copy.checksums(contents, CHUNK_BYTES)


@pytest.mark.parametrize(("skew", "pinned"), [(0, True), (3, True), (0, False)])
def test_round_trip_has_the_cpus_checksums_and_finds_damage(skew, pinned):
    region = Region(skew, pinned=pinned)
    expected = region.contents()
    region.save().wait()
    assert region.holds(expected)

    for tensor in region.tensors:
        tensor.zero_()
    assert region.load() == []
    restored = region.contents() == expected
    assert restored

    damaged = [2, region.offsets[5] + (100 << 20), len(region.slot) - 1]  # a gap, large, small
    for offset in damaged:
        region.slot[offset] ^= 1
    assert region.load() == [offset // CHUNK_BYTES for offset in damaged]


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("own_stream", [True, False])
def test_a_snapshot_falls_between_two_updates_and_the_host_never_waits(lazy, own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        region = Region()
        region.save().wait()  # the first save allocates, and loads the kernel
        region.train()
        expected = region.contents()
        region.train(-1)

        busy = keep_gpu_busy()
        region.train()
        copy = region.save(lazy)
        if lazy:
            copy.fence(region.stream())
        region.train()
        sealer = threading.Thread(target=copy.wait)
        sealer.start()
        for _ in range(20):
            region.train()  # launches go on while another thread waits
        assert not busy.query() and not copy.done()
        sealer.join()
        assert region.holds(expected)


def test_a_load_comes_after_work_that_is_already_queued():
    region = Region()
    expected = region.contents()
    region.save().wait()
    keep_gpu_busy()
    region.train()
    assert region.load() == []
    restored = region.contents() == expected
    assert restored


def test_the_last_gpu_works_from_any_thread_and_the_current_one_is_kept():
    region = Region(device=torch.cuda.device_count() - 1)
    current = torch.cuda.current_device()
    sealer = threading.Thread(target=region.save().wait)
    sealer.start()
    sealer.join()
    assert region.holds(region.contents())
    assert torch.cuda.current_device() == current


def test_a_pinned_slot_can_be_closed_and_pinned_again():
    region = Region()
    assert torch.frombuffer(region.slot, dtype=torch.uint8).is_pinned()
    with pytest.raises(RuntimeError, match="pin a slot"):
        _copy.Pinned(region.slot)
    region.save().wait()  # that error does not linger
    region.pin.close()
    _copy.Pinned(region.slot).close()
    region.slot.close()


def training_state(seed):
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(2048, 2048), torch.nn.BatchNorm1d(2048), torch.nn.Dropout(0.1)]
    model = torch.nn.Sequential(*layers).cuda()
    return {
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "on_cpu": torch.rand(1000),
        "strided": torch.rand(64, 48, device="cuda", dtype=torch.bfloat16).t(),
    }


def train(state, steps):
    losses = []
    for _ in range(steps):
        loss = state["model"](torch.randn(32, 2048, device="cuda")).sin().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


@pytest.mark.parametrize("lazy", [True, False])
def test_checkpointer_resumes_mixed_cpu_and_gpu_state_exactly(tmp_path, lazy):
    state = training_state(0)
    with slurmft.Checkpointer(str(tmp_path), state) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.wait()
            keep_gpu_busy()  # so that the host is ahead of the GPU, as in real training
            train(state, 1)
            checkpointer.save(step, lazy=lazy)
        losses = train(state, 3)

    fresh = training_state(1)
    with slurmft.Checkpointer(str(tmp_path), fresh) as checkpointer:
        assert checkpointer.restore() == 3
    assert torch.equal(train(fresh, 3), losses)
    exact = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(fresh["model"].state_dict(), state["model"].state_dict(), **exact)
    for name in ("on_cpu", "strided"):
        torch.testing.assert_close(fresh[name], state[name], **exact)
