"""Every input that a simulation's result rests on, and whether anybody has measured it."""

from typing import Literal, NamedTuple

from slurmft.config import Config
from slurmft.plan import formulas
from slurmft.simulation.faults import Trace
from slurmft.simulation.timings import Timings


class Input(NamedTuple):
    name: str
    value: str
    basis: Literal["measured", "assumed"]
    set_by: str


def mtbf_seconds(config: Config, trace: Trace | None) -> float:
    allocated = formulas.hosts(config) + config.cluster.spares
    return trace.mtbf_seconds(allocated) if trace else formulas.job_mtbf_seconds(config)


def inputs(config: Config, trace: Trace | None) -> list[Input]:
    assume, simulate, timings = config.assume, config.simulate, Timings.of(config, config)
    rate = f"one in {mtbf_seconds(config, trace) / 3600:.3g} h"
    if trace:
        faults = [
            Input("faults", f"{trace.name} on {trace.hosts:,} hosts", "measured", "--trace"),
            Input("their rate here", f"{rate}, by tiling it", "assumed", "simulate.trace_hosts"),
        ]
    else:
        llama3 = simulate.causes == "llama3"
        causes = "Llama 3's, as published" if llama3 else "workers that crash"
        pairs = f"{simulate.peer_loss_fraction:.0%} of dead hosts"
        faults = [
            Input("faults", f"Poisson, {rate}", "assumed", "assume.chip_mtbf_hours"),
            Input("causes", causes, "measured" if llama3 else "assumed", "simulate.causes"),
            Input("lost with the peer", pairs, "assumed", "simulate.peer_loss_fraction"),
        ]
    rebooting = f"{simulate.reboot_fraction:.0%} of dead hosts, after {timings.reboot_seconds:g} s"
    audit = f"{simulate.audit_step_fraction:.1%} of a step, repeated in {timings.audit_seconds:g} s"
    limit = f"{simulate.job_hours:g} h" if simulate.job_hours else "none"
    assumed = [
        ("loss spikes", f"{simulate.spikes_per_day:g} a day", "simulate.spikes_per_day"),
        ("a straggler", f"{simulate.slowdown:.0%} slower", "simulate.slowdown"),
        ("reboots", rebooting, "simulate.reboot_fraction"),
        ("a step", f"{timings.step_seconds:.3g} s", "assume.step_seconds"),
        ("a snapshot's stall", f"{timings.stall_seconds:g} s", "assume.stall_seconds"),
        ("a copy to the peer", f"{timings.peer_seconds:.3g} s", "assume.peer_gb_per_second"),
        ("a store write or read", f"{timings.store_seconds:.3g} s", "assume.store_gb_per_second"),
        ("an audit", audit, "simulate.audit_step_fraction"),
        ("self-tests", f"{timings.test_seconds / timings.step_seconds:.2%} of each step", ""),
        ("other guards", "free: norms, comparisons, auditing others", ""),
        ("a restart", f"{assume.restart_seconds:g} s", "assume.restart_seconds"),
        ("starting agents", f"{simulate.agent_start_seconds:g} s", "simulate.agent_start_seconds"),
        ("the queue", f"{config.slurm.requeue_seconds:g} s", "slurm.requeue_seconds"),
        ("the time limit", limit, "simulate.job_hours"),
    ]
    return [*faults, *(Input(name, value, "assumed", key) for name, value, key in assumed)]
