"""What can be checked of the Slurm launcher without a cluster."""

import shlex
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from slurmft import Config
from slurmft.agent.environment import zygote_environment
from slurmft.history.entries import HostRecord
from slurmft.launcher.bad_hosts import BadHosts
from slurmft.launcher.shrink import smaller_layouts
from slurmft.launcher.slurm.requeue import node_count, segments, start_delay
from slurmft.launcher.slurm.site import fate
from slurmft.launcher.slurm.steps import network_options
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


def test_a_requeue_asks_for_whole_segments_that_fit_inside_blocks():
    blocks = {f"n{index}": f"rack{index // 18}" for index in range(72)}
    left = {host: host not in ("n0", "n1", "n2", "n18") for host in blocks}  # 15, 17, 18 and 18
    assert node_count(left, {}, [1], 32, 72) == 68
    assert node_count(left, blocks, [16], 32, 64) == 48
    assert node_count(left, blocks, [16], 20, 32) == 32
    assert node_count(left, blocks, [16], 50, 64) == 64, "it waits for nodes to come back"
    assert node_count(left, blocks, [16], 65, 80) == 0
    given = [f"n{index}" for index in (*range(12), *range(18, 36))]
    assert (segments(given, blocks), segments(given, {})) == ([6, 3, 2, 1], [1])
    assert node_count(left, blocks, [6, 3, 2, 1], 32, 72) == 60
    assert node_count(left, blocks, [6, 3, 2, 1], 64, 72) == 66


def test_a_start_time_outlasts_the_last_cleanup_and_is_never_worse_than_slurms_own():
    assert all(n < start_delay(n) <= n + 120 for n in range(1000))
    assert start_delay(-300) == start_delay(0) < start_delay(None)


@pytest.mark.parametrize(
    ("switch", "parameters", "expected"),
    [
        ("(null)", "(null)", []),
        (
            "switch/hpe_slingshot",
            "job_vni,single_node_vni=user",
            ["--network=job_vni,single_node_vni"],
        ),
        ("switch/hpe_slingshot", "job_vni=none,single_node_vni=all", None),
        ("switch/hpe_slingshot", "vnis=1024-65535,job_vni=user", None),
    ],
)
def test_on_slingshot_steps_share_the_jobs_network_id_if_allowed(switch, parameters, expected):
    assert network_options({"SwitchType": switch, "SwitchParameters": parameters}) == expected


def test_on_slingshot_workers_use_the_jobs_network_id_and_not_their_steps(monkeypatch):
    monkeypatch.setenv("SLINGSHOT_VNIS", "4576,4530")
    launch = SimpleNamespace(config_file="config.toml", warm_start=None, one_machine=False)
    env = zygote_environment(Config.load("demo"), launch, "127.0.0.1", None)
    assert env["SLINGSHOT_VNIS"] == "4530"


@pytest.mark.parametrize(("hosts", "interface"), [(1, "lo"), (2, None)])
def test_ranks_that_share_one_host_meet_on_loopback(monkeypatch, hosts, interface):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    config = Config.load("demo", f"cluster.ranks_per_host={4 // hosts}")
    launch = SimpleNamespace(config_file="config.toml", warm_start=None)
    env = zygote_environment(config, launch, "192.0.2.1", None)  # No interface has this address.
    assert env.get("GLOO_SOCKET_IFNAME") == interface


def test_submit_fills_the_last_segment_with_spares_and_refuses_an_array(tmp_path):
    arguments = ("submit", "--dry-run", "demo", f"run.dir={tmp_path}/run")
    assert "#SBATCH --nodes=8\n" in cli(*arguments, "slurm.options=--segment=4")[1]
    for option in ("--segment=0", "--segment", "--array=0-3"):
        assert cli(*arguments, f"slurm.options={option}")[0] == 2
    script = cli(*arguments, "slurm.options=['--gpus=5', '--gres=gpu:8']")[1]
    assert "--gres=gpu:8" in script and "--gpus" not in script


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
