"""Real runs on a torch from which private names have been removed."""

from tests.e2e.harness import SCRIPTS
from tests.runs import TWO_RANKS


def test_guards_switch_off_with_a_note_and_nobody_is_blamed(new_run, unbroken_loop, tmp_path):
    (tmp_path / "nan-12").touch()
    gone = (
        "torch._C:_dispatch_keyset_full_after",
        "torch.utils._python_dispatch:TorchDispatchMode",
    )
    script = [SCRIPTS / "without.py", tmp_path, *gone]
    run = new_run(*TWO_RANKS, "numerics.audit_every_steps=3", script=script).start().finish()
    status = run.status()
    notes = {note["summary"].partition(" is off")[0]: note for note in status["notes"]}
    assert notes.keys() == {
        "the audit of matrix products",
        "the check for flipped bits",
        "the tracing of NaNs",
    }
    assert "_dispatch_keyset_full_after" in notes["the audit of matrix products"]["evidence"]
    assert [(i["kind"], i["hosts"], i["skipped"]) for i in status["incidents"]] == [("nan", [], [])]
    assert (run.history(), run.digest()) == (unbroken_loop.history(), unbroken_loop.digest())


def test_a_run_that_could_not_be_saved_fails_at_its_start(new_run, tmp_path):
    script = [SCRIPTS / "without.py", tmp_path, "torch:_foreach_mul_"]
    status = new_run(*TWO_RANKS, script=script).start().finish(1).status()
    assert (status["state"], status["step"], status["generation"]) == ("failed", 0, 1)
    assert "lacks torch._foreach_mul_" in status["reason"]
