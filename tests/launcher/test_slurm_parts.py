"""What can be checked of the Slurm launcher without a cluster."""

import shlex
import subprocess
import sys
import time

import pytest

from slurmft import Config
from slurmft.history.entries import HostRecord
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.shrink import smaller_layouts
from slurmft.launcher.slurm.site import fate
from slurmft.system import scheduler
from tests.e2e.harness import cli

JOB = """JobId=7 JobName=my job Reason=TimeLimit
   JobState={state} Reason={reason} Dependency=(null)
   Requeue=1 Restarts={restarts} BatchFlag=1
   PreemptEligibleTime=5 PreemptTime={preempted}
   Comment=slurmft:/runs/my run JobState=x 
"""  # noqa: W291


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"state": "RUNNING"}, "running"),
        ({"state": "SIGNALING"}, "running"),
        ({}, "cancelled"),
        ({"reason": "TimeLimit"}, "time limit"),
        ({"state": "RUNNING", "preempted": 99}, "preempted"),
        ({"restarts": 3}, "requeued"),
        ({"state": "CANCELLED", "restarts": 3}, "cancelled"),
    ],
)
def test_the_cause_of_a_sigterm_is_read_from_the_job_whatever_its_name(changes, expected):
    values = {"state": "COMPLETING", "reason": "None", "restarts": 2, "preempted": "None"}
    job = scheduler.fields(JOB.format(**values | changes))
    assert (fate(job, 2), job["Comment"]) == (expected, "slurmft:/runs/my run JobState=x")


def test_a_command_that_is_missing_fails_or_hangs_gives_a_clear_error(tmp_path):
    with pytest.raises(scheduler.SlurmError, match="cannot run no-such-scontrol"):
        scheduler.call("no-such-scontrol")
    with pytest.raises(scheduler.SlurmError, match=r"no answer within 0\.1 s"):
        scheduler.call("sleep", "60", tries=1, timeout_seconds=0.1)
    once = f"test -e {tmp_path}/tried && echo fine || {{ touch {tmp_path}/tried; exit 1; }}"
    assert scheduler.call("sh", "-c", once) == "fine\n"


def test_bad_hosts_are_shared_between_runs_and_expire_unless_an_operator_named_them(
    tmp_path, monkeypatch
):
    shared = (f"slurm.bad_hosts_dir={tmp_path}/bad", "slurm.bad_host_hours=1")
    first, second = (
        BadHosts(Config.load("demo", f"run.dir={tmp_path / name}", *shared), True) for name in "ab"
    )
    for host, exclusion in (("n1", "expiring"), ("n2", "lasting"), ("n3", "none")):
        first.note(HostRecord(id=host, state="cordoned", reason="died", exclusion=exclusion))
    assert second.current() == {"n1": "died", "n2": "died"}
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert list(second.current()) == ["n2"]


def test_a_shrink_keeps_the_global_batch_and_whole_hosts():
    config = Config.load("llama3-405b", "cluster.min_dp=32", "data.paths=x")
    assert [layout.parallel.dp for layout in smaller_layouts(config, builtin=True)] == [64, 32]
    assert list(smaller_layouts(Config.load("demo"), builtin=True)) == []


def test_a_dry_run_prints_a_script_in_which_the_users_text_stays_text(tmp_path):
    script = tmp_path / "my $script.py"
    script.touch()
    options = (
        "slurm.partition=gpu",
        "slurm.time=12:00:00",
        "slurm.options=['--mem=9G', '--contiguous']",
    )
    arguments = ("submit", "--dry-run", "llama3-405b", f"run.dir={tmp_path}/a b", *options)
    status, out, _ = cli(*arguments, "--", script, "; echo")
    lines = out.splitlines()
    wanted = "nodes=2100 gres=gpu:8 no-kill requeue partition=gpu time=12:00:00 mem=9G contiguous"
    assert status == 0 and {f"#SBATCH --{option}" for option in wanted.split()} <= set(lines)
    assert shlex.split(lines[-1])[-2:] == [str(script), "; echo"]
    assert not (tmp_path / "a b").exists()
    assert cli(*arguments, 'slurm.qos="a\\necho"', "--", script)[0] == 2


def test_submit_names_missing_data_before_it_calls_slurm(tmp_path):
    status, _, error = cli("submit", "llama3-405b", f"run.dir={tmp_path}/run")
    assert (status, "data.paths" in error) == (2, True)


def test_status_imports_neither_torch_nor_the_control_plane(tmp_path):
    check = (
        "import sys; from slurmft.cli import main; main(['status', sys.argv[1]]);"
        "sys.exit(bool({'torch', 'aiohttp', 'botocore'} & sys.modules.keys()))"
    )
    (tmp_path / "run.json").write_text("{}")
    assert subprocess.run([sys.executable, "-c", check, tmp_path]).returncode == 0
