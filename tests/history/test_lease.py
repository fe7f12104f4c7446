import threading

import msgspec
import pytest

from slurmft.errors import InputError
from slurmft.history import lease
from slurmft.history.rundir import RunDir
from slurmft.system.files import replace_file


def move_to_another_machine(run, renewed_at):
    holder = msgspec.structs.replace(lease.holder(run), process="far/away", renewed_at=renewed_at)
    replace_file(run.lease_file, msgspec.json.encode(holder))


def test_a_live_holder_is_respected_and_a_released_lease_is_free(tmp_path):
    first = lease.Lease(RunDir(tmp_path))
    with pytest.raises(InputError, match="in use"):
        lease.Lease(RunDir(tmp_path))
    first.release()
    assert lease.Lease(RunDir(tmp_path)).epoch == 2


def test_a_holder_on_another_machine_keeps_the_lease_by_renewing_whatever_its_clock(tmp_path):
    run, done = RunDir(tmp_path), threading.Event()
    lease.Lease(run)
    move_to_another_machine(run, 0)

    def renew():
        while not done.wait(0.05):
            move_to_another_machine(run, lease.holder(run).renewed_at + 1)

    renewer = threading.Thread(target=renew)
    renewer.start()
    try:
        with pytest.raises(InputError, match="in use"):
            lease.Lease(run)
    finally:
        done.set()
        renewer.join()


def test_a_silent_holder_is_replaced_and_can_then_write_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", 0.3)
    run = RunDir(tmp_path)
    old = lease.Lease(run)
    move_to_another_machine(run, 1e12)
    new = lease.Lease(run)
    old.release()
    assert (old.is_held(), new.is_held()) == (False, True)
    assert (lease.holder(run).epoch, lease.holder(run).released) == (2, False)
