"""`slurmft simulate`, and that its shortcuts change no result."""

import itertools
import json
import random
from collections import Counter
from pathlib import Path

import pytest

from slurmft import Config
from slurmft.cli import main
from slurmft.control.snapshots.intervals import durable_seconds
from slurmft.errors import InputError
from slurmft.plan import formulas
from slurmft.simulation import study
from slurmft.simulation.faults import DAY_SECONDS, Fault, read_trace, schedule
from slurmft.simulation.hosts import Fleet
from slurmft.simulation.leaps import Leaps
from slurmft.simulation.merged import MergedFleet
from slurmft.simulation.world import World
from tests.support import public_data

SIX_SECONDS = ("assume.step_seconds=6", "train.global_batch=2048", "data.seq_len=8192")  # no ramp
SMALL = ("llama3-405b", *SIX_SECONDS, "parallel.dp=2", "cluster.spares=3", "cluster.refill=false")


def play(faults, *overrides, fleet=MergedFleet, leaps=True, shows_in="training's products"):
    world = World(Config.load(*SMALL, *overrides), fleet, faults)
    world.cluster.hardware.shows_in = shows_in
    if leaps:
        Leaps(world)
    assert world.run(1e7) and world.controller.record.state == "completed"
    assert not world.cluster.states[max(world.cluster.store.committed_at)].corrupted_by
    return world.controller.record


def story(record):
    return [(i.kind, i.hosts, i.restored_from) for i in record.incidents]


def event(node, days, desc="GPU Lost", kind="fault_start"):
    cause = {"Level": "", "Class": "", "Desc": desc}
    return {"node_id": node, "event_time": days, "event_type": kind, "fault_type": cause}


@pytest.mark.parametrize("stall", [0.002, 5])
def test_leaping_over_healthy_steps_changes_neither_incidents_nor_time(stall):
    kinds = ["crash", "gpu", "dead", "hang", "link", "slow", "dead_pair", "spike", "wrong"]
    faults = [Fault(2003.0 + 5003 * n, kind, 3 * n) for n, kind in enumerate(kinds)]
    settings = ("train.steps=8000", f"assume.stall_seconds={stall}", "simulate.reboot_fraction=0")
    settings += ("cluster.spares=4",)  # The pair of dead hosts then finds none.
    leapt, played = (play(faults, *settings, leaps=leaps) for leaps in (True, False))
    assert [i.kind for i in leapt.incidents] == [
        *("worker_exit", "hardware", "host_lost", "hang", "hardware", "straggler"),
        *("host_lost", "loss_spike", "sdc"),
    ]
    assert story(leapt) == story(played)
    assert "store" in leapt.incidents[6].restored_from and leapt.seconds["queue_wait"] >= 600
    for cause in ("useful", "checkpoint_stall", "restart", "audits", "queue_wait"):
        assert leapt.seconds[cause] == pytest.approx(played.seconds[cause], rel=0.1), cause
    rest = [sum(r.seconds.values()) - r.incidents[-1].lost_seconds for r in (leapt, played)]
    assert rest[0] == pytest.approx(rest[1], rel=0.005)


@pytest.mark.parametrize(
    ("shows_in", "durable_every", "steps_apart"),
    [("audits", 50, 50), ("training's products", 0, 500)],
)
def test_leaping_leaves_the_tail_of_a_long_run(shows_in, durable_every, steps_apart):
    """Each fault comes several rotations of audits, and many checkpoints, after the last.

    The two runs' checkpoints are at other steps, so a rollback may differ by one interval.
    """
    kinds = ["wrong", "spike", "wrong"]
    faults = [Fault(27_003.0 * n, kind, 3 * n) for n, kind in enumerate(kinds, 1)]
    settings = ("train.steps=14000", f"checkpoint.durable_every_steps={durable_every}")
    leapt, played = (play(faults, *settings, leaps=x, shows_in=shows_in) for x in (True, False))
    assert [i.kind for i in leapt.incidents] == ["sdc", "loss_spike", "sdc"]
    assert story(leapt) == story(played)
    for ours, theirs in zip(leapt.incidents, played.incidents, strict=True):
        assert ours.lost_seconds == pytest.approx(theirs.lost_seconds, abs=6 * steps_apart + 1)
        assert ours.lost_seconds < 3 * 3600


def test_leaping_leaves_a_rollback_half_a_checkpoint_interval_long():
    """Crashes between the spikes keep the MTBF, and so the interval, steady."""
    rng = random.Random(1)
    times = list(itertools.accumulate(rng.uniform(3000, 9000) for _ in range(240)))
    faults = [Fault(at, "spike" if n % 2 else "crash", n) for n, at in enumerate(times)]
    settings = ("checkpoint.snapshot_every_steps=1", "checkpoint.mtbf_hours=3.2")
    steps = f"train.steps={int(times[-1] / 6 * 0.9)}"
    record = play(faults, steps, *settings, "health.max_host_crashes=99")
    undone = [i.step - i.resumed_step for i in record.incidents if i.kind == "loss_spike"]
    interval_steps = (48.7 + durable_seconds(48.7, 12_000)) / 6
    assert len(undone) > 100  # It takes ten more steps to be sure of a spike.
    assert sum(undone) / len(undone) == pytest.approx(interval_steps / 2 + 10, rel=0.15)


def test_several_seeds_give_their_mean_their_worst_and_their_worst_incident(tmp_path, capsys):
    words = (*SMALL, "train.steps=3000", "assume.chip_mtbf_hours=300", f"run.dir={tmp_path}/run")
    assert main(["simulate", *words, "run.seed=4", "--seeds", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    singly = [study.simulate(Config.load(*words, f"run.seed={seed}"), None) for seed in (4, 5)]
    goodputs = [each["goodput"]["fraction"] for each in singly]
    assert [run["seed"] for run in result["seeds"]] == [4, 5] and goodputs[0] != goodputs[1]
    assert result["mean_goodput"] == pytest.approx(sum(goodputs) / 2)
    assert result["worst_goodput"] == min(goodputs) == goodputs[result["worst_seed"] - 4]
    costs = [incident["lost_seconds"] for each in singly for incident in each["incidents"]]
    assert result["worst_incident"]["lost_seconds"] == max(costs)
    assert main(["simulate", *words, "run.seed=4", "--seeds", "1"]) == 0
    assert f"{goodputs[0]:.2%} in the mean" in capsys.readouterr().out
    assert main(["simulate", *words, "--seeds", "0"]) == 2
    assert "--seeds must be" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_hosts_played_as_one_do_what_hosts_played_singly_do():
    kinds = ["crash", "gpu", "dead", "hang", "dead_pair"]
    faults = [Fault(403.0 + 301 * n, kind, 3 * n) for n, kind in enumerate(kinds)]
    settings = ("train.steps=300", "cluster.spares=4", "simulate.reboot_fraction=0")
    alike, singly = (
        play(faults, *settings, fleet=fleet, leaps=False) for fleet in (MergedFleet, Fleet)
    )
    assert story(alike) == story(singly) and len(story(alike)) == 5
    for ours, theirs in zip(alike.incidents, singly.incidents, strict=True):
        assert ours.resumed_step == theirs.resumed_step
        assert ours.lost_seconds == pytest.approx(theirs.lost_seconds, abs=2)


@pytest.mark.parametrize(("stall", "restart"), [(5, 120), (60, 600)])
def test_under_the_formulas_assumptions_the_waste_is_the_formulas(stall, restart):
    config = Config.load(
        *SMALL,
        *(f"assume.stall_seconds={stall}", f"assume.restart_seconds={restart}"),
        *("assume.chip_mtbf_hours=781.25", "simulate.causes=crashes", "simulate.spikes_per_day=0"),
        *("numerics.audit=false", "health.max_host_crashes=100", "health.max_restarts=100"),
        "train.steps=200000",
    )
    result = study.simulate(config, None)
    expected = formulas.waste(stall, restart, formulas.job_mtbf_seconds(config))
    assert result["state"] == "completed" and result["faults"] > 100
    assert 1 - result["goodput"]["fraction"] == pytest.approx(expected, abs=0.02)


def test_a_simulation_is_a_run_that_status_and_the_dashboard_show_as_such(tmp_path, capsys):
    def slurmft(*words):
        status, output = main(list(words)), capsys.readouterr()
        return status, output.out + output.err

    run = tmp_path / "a run"
    words = (
        *SMALL,
        "train.steps=5000",
        "assume.chip_mtbf_hours=150",
        "run.seed=1",
        f"run.dir={run}",
    )
    assert "SIMULATED" in slurmft("simulate", *words)[1]
    result = json.loads(slurmft("simulate", *words, "--compare", "--json")[1])
    status = json.loads(slurmft("status", str(run), "--json")[1])
    assert status["simulated"] and status["state"] == "completed" and status["incidents"]
    assert (status["goodput"], status["incidents"]) == (result["goodput"], result["incidents"])
    assert {each["basis"] for each in result["inputs"]} == {"measured", "assumed"}
    goodput = {policy["name"]: policy["goodput"] for policy in result["policies"]}
    assert goodput["spares: 6"] > goodput["as configured"] > goodput["spares: 0"]
    assert goodput["as configured"] >= goodput["own memory, no peer"] > goodput["store only"]
    configured, *_, shrunk = result["policies"]
    assert shrunk["name"] == "shrinking, as far as dp=1" and shrunk["pace"] < configured["pace"]

    assert "SIMULATED" in slurmft("status", str(run))[1]
    assert json.loads(slurmft("metrics", str(run))[1].splitlines()[-1])["step"] == 5000
    assert slurmft("dashboard", str(run), "--html", str(tmp_path / "page.html"))[0] == 0
    assert "a run (simulated)" in (tmp_path / "page.html").read_text()
    refusal = slurmft("run", "demo", f"run.dir={run}")
    assert refusal[0] == 2 and "holds a simulation" in refusal[1]
    real = Path(__file__).parents[1] / "e2e/run-v1"
    refusal = slurmft("simulate", "demo", f"run.dir={real}")
    assert refusal[0] == 2 and "holds a real run" in refusal[1]
    refusal = slurmft("simulate", "llama3-405b", "assume.chip_mtbf_hours=1", f"run.dir={run}")
    assert refusal[0] == 2 and "past the limits" in refusal[1]


def test_a_trace_is_tiled_over_the_cluster_with_its_bursts(tmp_path):
    events = [event("a", 1), event("b", 1, "Optical Module"), event("a", 10, kind="fault_end")]
    path = tmp_path / "my trace.json"
    path.write_text(json.dumps(events, indent=1).replace("\n", "\r\n"), encoding="utf-8-sig")
    config = Config.load(*SMALL, "cluster.spares=0", "simulate.spikes_per_day=0")
    faults = schedule(config, read_trace(path, 4))
    lap = list(itertools.takewhile(lambda fault: fault.seconds <= 10 * DAY_SECONDS, faults))
    assert sorted(Counter(fault.seconds for fault in lap).values()) == [2] * 8
    assert Counter(fault.place // 4 for fault in lap) == dict.fromkeys(range(8), 2)
    assert Counter(fault.kind for fault in lap) == {"gpu": 8, "link": 8}
    for text, hosts, message in [
        (json.dumps(events), 1, "names 2 hosts"),
        (json.dumps(events[2:]), 4, "no fault_start"),
        (json.dumps([event("a", -1)]), 4, "event_time"),
        ("cause,count", 4, "not a fault trace"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            read_trace(path, hosts)


def test_the_real_trace_at_full_size_for_two_days():
    trace = read_trace(public_data("faults/fault_trace.json"), 400)
    assert len(trace.faults) == 584
    assert trace.mtbf_seconds(2048) / 3600 == pytest.approx(2.8, abs=0.05)
    config = Config.load("llama3-405b", *SIX_SECONDS, "train.steps=28800")
    result = study.simulate(config, trace)
    assert result["state"] == "completed" and result["faults"] > 10
    assert result["goodput"]["seconds"]["useful"] == pytest.approx(28800 * 6, rel=0.001)
    assert result["goodput"]["fraction"] > 0.97


def test_no_import_hides_from_the_contract_that_forbids_circles():
    """import-linter is set to skip imports under TYPE_CHECKING, for the whole project."""
    files = Path(study.__file__).parent.glob("*.py")
    assert [file.name for file in files if "TYPE_CHECKING" in file.read_text()] == []
