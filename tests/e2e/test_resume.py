import json

from tests.e2e.harness import cli

ONE_RANK = ("parallel.pp=1", "parallel.dp=1", "cluster.spares=0")
SCRIPT = """
import sys, torch, slurmft
data, steps, lr = sys.argv[1:]
loader = slurmft.DataLoader(data, seq_len=4, global_batch=1)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=float(lr))
with slurmft.Worker({"model": model, "optimizer": optimizer}) as worker:
    for _ in worker.steps(int(steps)):
        loader.seek(worker.batch_index)
        worker.report(token=next(loader)[0][0, 0], lr=optimizer.param_groups[0]["lr"])
        worker.save(worker.step + 1)
"""


def test_a_script_resumes_as_the_same_run_and_each_difference_is_told(new_run, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    (data := tmp_path / "data").mkdir()
    (data / "b.txt").write_text("b" * 99)
    first = new_run(*ONE_RANK, "checkpoint.keep_last=100", script=[script, data, 4, 0.5])
    kept = [checkpoint["step"] for checkpoint in first.start().finish().status()["checkpoints"]]

    (data / "a.txt").write_text("a" * 9999)
    run = new_run("faults=kill-worker:rank=0,step=2", script=[script, data, 8, 0.25])
    run.path = first.path
    status = run.start().finish(1).status()
    assert run.metrics("token", "lr") == [(ord("b"), 0.5)] * 8
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]][: len(kept)] == kept
    assert [(c["step"], c["key"]) for c in status["changes"]] == [(4, "faults"), (4, "script")]
    assert cli("status", run.path)[1].count("the script was") == 1
    assert "lr = 0.25 (the run's: 0.5)" in json.dumps(status["notes"])
    assert "changed: the script was" in run.output()
    assert "step=2 never fired: this launch did not train that step" in run.output()


def test_a_drill_in_a_script_without_a_worker_fails_the_command(new_run, tmp_path):
    (script := tmp_path / "plain.py").write_text("")
    run = new_run(*ONE_RANK, "faults=kill-worker:rank=0,step=1", script=[script]).start().finish(1)
    assert "never fired: drills fire in the steps of a slurmft.Worker" in run.output()
    assert "never fired: kill-worker:rank=0,step=1" in cli("status", run.path)[1]
