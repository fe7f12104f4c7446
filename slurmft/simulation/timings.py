"""How long each thing takes, all of it assumed or worked out from assumptions."""

from dataclasses import dataclass
from typing import Self

from slurmft.config import Config
from slurmft.health import corruption
from slurmft.plan import formulas

STOP_SHARE = 0.1  # of a restart, for ending the old workers
MIN_STEP_SECONDS = 0.001
REBOOT_SECONDS = 300.0
AUDIT_SECONDS = 10.0
# Of a step, for the kernel test and the check for flipped bits, as bench/corruption.py estimates.
TEST_SHARE = 0.0009


@dataclass(frozen=True)
class Timings:
    step_seconds: float
    stall_seconds: float
    stop_seconds: float
    start_seconds: float
    peer_seconds: float  # to copy one host's shards
    store_seconds: float  # to write or read a whole checkpoint
    audit_step_seconds: float  # that an audited step takes beyond the usual
    test_seconds: float  # that each step spends on self-tests
    test_period_steps: int  # between runs of training's products at their full size
    audit_seconds: float = AUDIT_SECONDS  # for another host to repeat the products
    reboot_seconds: float = REBOOT_SECONDS

    @classmethod
    def of(cls, config: Config, fitted: Config) -> Self:
        """`fitted` is the config after any shrink, which has the same work for fewer chips."""
        assume, state_gb = config.assume, formulas.state_bytes(fitted) / 1e9
        step_seconds = formulas.step_seconds(config) * config.parallel.dp / fitted.parallel.dp
        step_seconds = max(step_seconds, MIN_STEP_SECONDS)
        stop_seconds = min(assume.restart_seconds * STOP_SHARE, config.health.stop_seconds / 2)
        return cls(
            step_seconds,
            assume.stall_seconds,
            stop_seconds,
            assume.restart_seconds - stop_seconds,
            state_gb / formulas.hosts(fitted) / assume.peer_gb_per_second,
            state_gb / assume.store_gb_per_second,
            step_seconds * config.simulate.audit_step_fraction,
            step_seconds * TEST_SHARE * (config.numerics.audit and config.numerics.self_test),
            _test_period_steps(fitted),
        )


def _test_period_steps(config: Config) -> int:
    """The kernel test runs about as many products as one layer does for one microbatch."""
    parallel, train = config.parallel, config.train
    flops = formulas.step_flops(config) / parallel.world_size
    passes = (
        config.model.layers / parallel.pp * train.global_batch / parallel.dp / train.micro_batch
    )
    budget = corruption.kernel_test_budget(flops, "cpu" if train.device == "cpu" else "cuda")
    return corruption.kernel_test_period(flops / passes, budget)
