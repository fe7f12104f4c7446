"""The extension as Python sees it, on the CPU."""

import mmap
import os
import random
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmft.checkpoint import _copy
from slurmft.system.memfd import memfd_create
from tests.support import REPO

CHUNK_BYTES = 1 << 18


def reference_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (crc & 1) * 0x82F63B78
    return crc ^ 0xFFFFFFFF


def one_tensor(size):
    tensor = np.frombuffer(bytearray(random.Random(0).randbytes(size)), np.uint8)
    plan = _copy.Plan([(tensor.ctypes.data, 0, size)], size, CHUNK_BYTES)
    return tensor, plan, mmap.mmap(-1, size), bytearray(4 * -(-size // CHUNK_BYTES))


def run_script(body):
    """Runs `body` in a new interpreter that has a 64 MiB tensor, its plan and an engine."""
    setup = """
        import ctypes, mmap, os, threading
        from slurmft.checkpoint import _copy
        size = 64 << 20
        tensor, region, crcs = mmap.mmap(-1, size), mmap.mmap(-1, size), bytearray(4 * 256)
        tensor[-5:] = b"hello"
        address = ctypes.addressof(ctypes.c_char.from_buffer(tensor))
        plan = _copy.Plan([(address, 0, size)], size, 1 << 18)
        engine = _copy.Engine(2)
    """
    script = textwrap.dedent(setup) + textwrap.dedent(body)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, cwd=REPO, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_crc_matches_the_examples_in_rfc_3720():
    assert _copy.crc32c(bytes(32)) == 0x8A9136AA
    assert _copy.crc32c(b"\xff" * 32) == 0x62A8AB43
    assert _copy.crc32c(bytes(range(32))) == 0x46DD794E


@given(st.binary(max_size=600), st.binary(max_size=600))
def test_crcs_chain_and_combine(first, second):
    head, whole = _copy.crc32c(first), reference_crc(first + second)
    assert _copy.crc32c(second, head) == whole
    assert _copy.crc32c_combine(head, _copy.crc32c(second), len(second)) == whole


def test_sizes_beyond_4_gib_do_not_wrap():
    size = (1 << 32) + (1 << 20)
    zeros = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)  # all one shared page
    crc, mebibyte = _copy.crc32c(b"x"), _copy.crc32c(bytes(1 << 20))
    for _ in range(size >> 20):
        crc = _copy.crc32c_combine(crc, mebibyte, 1 << 20)
    assert _copy.crc32c_combine(_copy.crc32c(b"x"), _copy.crc32c(zeros), size) == crc


@given(
    layout=st.lists(st.tuples(st.integers(0, 70), st.binary(max_size=500)), max_size=6),
    tail=st.integers(0, 70),
    chunk_bytes=st.integers(1, 700),
    lazy=st.booleans(),
)
def test_any_layout_round_trips_with_zeros_in_its_gaps(layout, tail, chunk_bytes, lazy):
    tensors = [np.frombuffer(bytearray(data), np.uint8) for _, data in layout]
    expected, segments = b"", []
    for (gap, data), tensor in zip(layout, tensors, strict=True):
        segments.append((tensor.ctypes.data, len(expected) + gap, len(data)))
        expected += bytes(gap) + data
    expected += bytes(tail)
    chunks = [expected[at : at + chunk_bytes] for at in range(0, len(expected), chunk_bytes)]
    expected_crcs = struct.pack(f"<{len(chunks)}I", *map(reference_crc, chunks))

    engine, plan = _copy.Engine(2), _copy.Plan(segments, len(expected), chunk_bytes)
    region, crcs = bytearray(b"x" * (len(expected) + 1)), bytearray(b"x" * (4 * len(chunks) + 1))
    engine.save(plan, region, crcs, lazy).fence()
    assert (region, crcs) == (expected + b"x", expected_crcs + b"x")
    assert _copy.checksums(expected, chunk_bytes) == expected_crcs

    for tensor in tensors:
        tensor += 1
    assert engine.load(plan, expected, expected_crcs) == []
    assert [tensor.tobytes() for tensor in tensors] == [data for _, data in layout]


def test_load_names_each_damaged_chunk():
    _tensor, plan, region, crcs = one_tensor(20 * CHUNK_BYTES + 1)
    engine = _copy.Engine(3)
    engine.save(plan, region, crcs)
    region[3 * CHUNK_BYTES] ^= 1
    region[-1] ^= 0x80
    crcs[4 * 7] ^= 1
    assert engine.load(plan, region, crcs) == [3, 7, 20]


def test_a_slot_cannot_be_unmapped_under_a_copy_but_can_after_it():
    tensor, plan, region, crcs = one_tensor(8 << 20)
    engine = _copy.Engine(1)
    copy = engine.save(plan, region, crcs, lazy=True)
    with pytest.raises(BufferError):
        region.close()
    copy.wait()
    assert copy.done() and region[:] == tensor.tobytes()
    region.close()


def test_dropping_a_lazy_copy_finishes_it():
    tensor, plan, region, crcs = one_tensor(8 << 20)
    engine = _copy.Engine(1)
    engine.save(plan, region, crcs, lazy=True)
    assert region[-100:] == tensor[-100:].tobytes()


def test_background_threads_leave_the_callers_core_to_it():
    cores = os.sched_getaffinity(0)
    _tensor, plan, region, crcs = one_tensor(CHUNK_BYTES)
    before = set(Path("/proc/self/task").iterdir())
    engine = _copy.Engine(1)
    engine.save(plan, region, crcs, lazy=True).wait()
    (thread,) = set(Path("/proc/self/task").iterdir()) - before
    allowed = os.sched_getaffinity(int(thread.name))
    assert allowed <= cores and len(allowed) == max(1, len(cores) - 1)
    assert os.sched_getaffinity(0) == cores


def test_a_fork_during_a_copy_neither_hangs_nor_disturbs_it():
    body = """
        for turn in range(5):
            copy = engine.save(plan, region, crcs, lazy=True)
            if os.fork() == 0:
                copy.fence()
                try:
                    copy.wait()
                except RuntimeError as error:
                    print("fork" in str(error))
                if turn % 2:
                    own = bytearray(size)
                    engine.save(plan, own, crcs, lazy=True).wait()
                    assert own[-5:] == b"hello"
                raise SystemExit  # runs every destructor
            assert os.wait()[1] == 0
            copy.wait()
            assert crcs == _copy.checksums(tensor, 1 << 18)
    """
    assert run_script(body).split() == ["True"] * 5


def test_the_interpreter_exits_cleanly_in_the_middle_of_copies():
    body = """
        def keep_busy(engine, plan, tensor, region, crcs):
            while True:
                started.set()
                engine.save(plan, region, crcs, lazy=True).wait()
                _copy.crc32c(region)

        started = threading.Event()
        arguments = (engine, plan, tensor, mmap.mmap(-1, size), bytearray(crcs))
        threading.Thread(target=keep_busy, args=arguments, daemon=True).start()
        started.wait()

        other = mmap.mmap(-1, size)  # unmapped during shutdown, before `copy` is dropped
        address = ctypes.addressof(ctypes.c_char.from_buffer(other))
        copy = engine.save(_copy.Plan([(address, 0, size)], size, 1 << 18), region, crcs, lazy=True)

        class SlowShutdown:
            def __del__(self, sleep=__import__("time").sleep):
                sleep(0.3)  # long enough for the daemon to ask for the GIL

        slow = SlowShutdown()
        print("leaving")
    """
    assert run_script(body) == "leaving\n"


@pytest.mark.parametrize("start", [0, 1])  # Only whole pages can become huge ones.
def test_populate_maps_every_page_and_keeps_its_contents(start):
    size = (21 << 20) + 123
    with open(memfd_create("slot"), "r+b") as file:
        file.truncate(size)
        memory = mmap.mmap(file.fileno(), size)
        memory[4000:4005] = b"hello"
        _copy.populate(memoryview(memory)[start:])
        assert os.fstat(file.fileno()).st_blocks * 512 >= size
        assert memory[:] == bytes(4000) + b"hello" + bytes(size - 4005)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([(64, 0, 10), (64, 9, 1)], 20, 8), "segment 1 starts before"),
        (([(64, 15, 6)], 20, 8), "segment 0 ends outside"),
        (([(64, 2**64 - 1, 2)], 20, 8), "segment 0 ends outside"),
        (([(0, 0, 1)], 20, 8), "null address"),
        (([], 20, 0), "chunk_bytes must be positive"),
        (([], 2**60, 8), "use larger ones"),
        (([], 20, 8, -2), "device must be"),
        (([], 20, 2**31, 0), "at most 1 GiB"),
    ],
)
def test_a_bad_plan_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        _copy.Plan(*arguments)


def test_unfit_buffers_are_refused():
    engine, plan = _copy.Engine(1), _copy.Plan([], 20, 8)
    with pytest.raises(ValueError, match="region has 19 bytes, but the plan needs 20"):
        engine.save(plan, bytearray(19), bytearray(12))
    with pytest.raises(ValueError, match="crcs has 8 bytes, but the plan needs 12"):
        engine.load(plan, bytes(20), bytes(8))
    with pytest.raises(BufferError):
        engine.save(plan, bytes(20), bytearray(12))
    with pytest.raises(BufferError):
        _copy.crc32c(memoryview(bytes(20))[::2])
    with pytest.raises(ValueError, match="threads must be at least 1"):
        _copy.Engine(0)


def test_asking_for_a_gpu_where_there_is_none_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    body = """
        on_gpu = _copy.Plan([(address, 0, size)], size, 1 << 18, device=0)
        for attempt in (lambda: engine.save(on_gpu, region, crcs), lambda: _copy.Pinned(region)):
            try:
                attempt()
            except RuntimeError as error:
                print(error)
        region.close()
    """
    reason = "CUDA could not find a GPU" if _copy.has_cuda else "built without CUDA"
    assert [reason in line for line in run_script(body).splitlines()] == [True, True]
