"""The texts are put together as torch 2.16's nccl2 and the older backend put them together."""

import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from slurmft.health import blame

NCCL2 = "[rank3]:[E1229 15:20:01.123456789 ProcessGroupNCCL.cpp:541] [TC][rank=3][name=0] "
DIES = """
import faulthandler, os, signal, sys, threading
faulthandler.enable()
def deep(frames, last):
    return deep(frames - 1, last) if frames else last()
for _ in range(3):
    threading.Thread(target=deep, args=[40, threading.Event().wait], daemon=True).start()
print(sys.argv[1], file=sys.stderr, flush=True)
deep(40, lambda: signal.raise_signal(signal.SIGABRT))
"""


@pytest.mark.parametrize(
    ("last_words", "victim"),
    [
        (NCCL2 + "Aborting process on rank 3 due to error - nccl hit async error: remote", True),
        (
            NCCL2 + "Aborting process on rank 3 due to timeout - collective operation timed out",
            True,
        ),
        (NCCL2 + "words that no release has used yet", True),
        ("terminate called after throwing 'c10::DistBackendError'" + "\nframe #1: x" * 25, True),
        (NCCL2 + "watchdog caught exception: CUDA error: uncorrectable ECC error", False),
        (NCCL2.replace("[E", "[W") + "a warning\nfree(): invalid pointer", False),
        ("host:1:1 [0] NCCL INFO Init COMPLETE\nfree(): invalid pointer", False),
    ],
)
def test_the_reason_for_an_abort_is_found_before_the_dump_of_stacks(last_words, victim):
    died = subprocess.run([sys.executable, "-c", DIES, last_words], capture_output=True, text=True)
    assert len(died.stderr.splitlines()) > 2 * blame.EVIDENCE_LINES
    failure = blame.describe_exit(3, died.returncode, 0.0, died.stderr)
    assert (failure.communication, failure.signalled) == (victim, True)
    assert last_words.splitlines()[-1] in failure.evidence and "<lambda>" in failure.evidence
    assert not blame.describe_exit(3, -signal.SIGKILL, 0.0, died.stderr).communication


def test_a_slow_clock_does_not_make_a_victim_the_first():
    first, behind = (blame.Failure(r, at, "", "", True) for r, at in ((0, 1000.0), (1, 700.0)))
    assert blame.culprits([first, behind]) == [first]
    own = blame.Failure(2, 1001.0, "", "")
    assert blame.culprits([first, behind, own]) == [own]


def test_an_exit_with_no_dump_shows_the_end_of_the_log():
    failure = blame.describe_exit(0, 3, 0.0, "\n".join(map(str, range(100))))
    assert failure.summary == "exited with status 3"
    assert failure.evidence.split() == [str(number) for number in range(80, 100)]


@pytest.mark.parametrize(
    ("error", "victim"),
    [
        (dist.DistBackendError("any words"), True),
        (dist.DistError("any words"), True),
        (RuntimeError("NCCL operation timed out"), True),
        (RuntimeError("NCCL Async Error: remote process exited \nNCCL Last Error: "), True),
        (RuntimeError("NCCL communicator was aborted after a previous error"), True),
        (dist.DistBackendError("CUDA error: Invalid access of peer GPU memory over nvlink"), True),
        (dist.DistBackendError("CUDA error: an illegal memory access was encountered"), False),
        (RuntimeError("shapes cannot be multiplied"), False),
    ],
)
def test_an_error_from_a_scripts_own_wait(error, victim):
    assert blame.is_from_communication(error) == victim


def test_an_error_from_inside_a_collective_needs_no_known_words():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError) as native:
            dist.all_gather([torch.ones(2)], torch.ones(1))
    finally:
        dist.destroy_process_group()
    with pytest.raises(RuntimeError) as checked:
        dist.init_process_group("mpi")
    assert not blame.is_communication_error(repr(native.value))
    assert blame.is_from_communication(native.value)
    assert not blame.is_from_communication(checked.value)
    full = torch.OutOfMemoryError("CUDA out of memory").with_traceback(native.tb)
    assert not blame.is_from_communication(full)
