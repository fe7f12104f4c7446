"""Runs a rank's numeric guards in each step, with any audit or trace that has been ordered."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from slurmft.checkpoint._copy import Engine
from slurmft.config.schema import Numerics
from slurmft.health.spikes import SHIFT
from slurmft.protocol import local
from slurmft.protocol import messages as msg
from slurmft.system.memfd import memfd_create
from slurmft.worker.guards import Guards, claimed, nans
from slurmft.worker.guards.guards import Readings
from slurmft.worker.guards.kernel_test import KernelTest, Result, kernel_test_of
from slurmft.worker.guards.matmul_settings import machine
from slurmft.worker.guards.readback import Number, Readback
from slurmft.worker.guards.self_test import SelfTest, steps_unseen
from slurmft.worker.guards.state_check import Flip, StateCheck
from slurmft.worker.guards.switch import Switch
from slurmft.worker.link import Link


class Measured(NamedTuple):
    """What the guards took from one step. Some of its numbers may still be on a GPU."""

    generation: int
    step: int
    numbers: Readback  # the script's scalars, those that must be finite, and the guards' own
    readings: Readings | None  # None if the step was never begun
    tracer: nans.Tracer | None
    audited: bool
    kernels: Callable[[], Result] | None
    flip: Callable[[], Flip | None] | None

    @property
    def may_be_judged_late(self) -> bool:
        return self.numbers.is_in_flight and not self.tracer and not self.audited


class Outcome(NamedTuple):
    """What the guards found in one step. A step with an `alarm` must not be kept."""

    alarm: msg.NotFinite | msg.Miscomputed | msg.Flipped | msg.Traced | None
    audited: bool = False
    checksums: list[tuple[int, int, int]] = []  # noqa: RUF012
    grad_norms: list[tuple[int, int, float]] = []  # noqa: RUF012


class Checks:
    """Owns the rank's guards, and whatever is in force only during the current step."""

    def __init__(
        self, link: Link, config: Numerics, state: dict[str, Any], engine: Engine | None = None
    ) -> None:
        """The engine's threads help to read a state that is on the CPU."""
        self._link = link
        self._config = config
        self._state = state
        self._guards = Guards(state if config.audit or config.compare_every_steps else {})
        self._trained = nans.Trained(engine) if config.check_finite else None
        self._during_step = ExitStack()
        self._tracer: nans.Tracer | None = None
        self._tracing = Switch("the tracing of NaNs")
        self._tests: tuple[SelfTest, KernelTest] | None = None
        replicated = self._guards.replicated() if config.compare_every_steps else set()
        self._state_check = StateCheck(state, replicated, engine) if config.check_state else None
        self._begun = self._auditing = self._last = False

    def begin_step(self, step: int, lr_factor: float, trace: bool, last: bool) -> None:
        self._drop_step()
        self._begun, self._last = True, last or step == self._link.stop_at
        every, wanted = self._config.compare_every_steps, self._link.audit_step
        asked = wanted is not None and step >= wanted
        self._auditing = self._config.audit and (asked or self._last) and not trace
        if asked:
            self._link.audit_step = None
        compare = bool(every) and (step % every == 0 or last)
        observer = None
        if (tests := self._self_tests()) and not trace:
            observer = tests[1].observe if self._auditing or tests[1].wants_to_observe else None
        self._guards.begin_step(step, compare=compare, audit=self._auditing, observer=observer)
        if self._state_check:
            self._state_check.begin_step(self._link.generation, step)
        if lr_factor != 1:
            self._during_step.callback(nans.lower_rates(self._state, lr_factor))
        self._tracer = None  # Without a tracer, the step is replayed as a plain step.
        if trace:
            with self._tracing:
                tracer = nans.Tracer()
                self._during_step.enter_context(torch.compiler.set_stance("force_eager"))
                self._tracer = self._during_step.enter_context(tracer)

    def end_step(self, step: int, scalars: dict[str, Number]) -> Measured:
        """Waits for a GPU only in a step that is audited or compared."""
        begun, self._begun = self._begun, False
        self._during_step.close()
        readings = self._guards.end_step() if begun else None
        found: dict[str, Number] = {}
        generation, tracer = self._link.generation, self._tracer if begun else None
        kernels: Callable[[], Result] | None = None

        def test() -> None:
            nonlocal kernels
            if (tests := self._self_tests()) and not tracer:
                found["wrong"], kernels = tests[0].count_wrong(), tests[1].run(generation, step)
                if SHIFT in scalars:  # A new phase may have other shapes.
                    tests[1].expect_change()

        suspects: dict[str, Number] = {}
        if self._trained:
            suspects = nans.suspects(self._state, scalars, self._trained, meanwhile=test)
        else:
            test()
        flip = self._state_check.end_step(self._last) if self._state_check else None
        numbers, audited = Readback(scalars, suspects, found), begun and self._auditing
        return Measured(generation, step, numbers, readings, tracer, audited, kernels, flip)

    def judge(self, measured: Measured) -> Outcome:
        """Waits for the numbers. If they may be judged late, the next step may have begun."""
        generation, step, rank = measured.generation, measured.step, self._link.rank
        _, suspects, found = measured.numbers.wait()
        what = nans.first_not_finite(suspects)
        if tracer := measured.tracer:
            origins = {rank: tracer.origin} if tracer.origin else {}
            return Outcome(msg.Traced(generation, not what, origins))
        kernels = measured.kernels() if measured.kernels else None
        if kernels and (failure := kernels.failure):
            return Outcome(msg.Miscomputed(generation, step, rank, *failure))
        if (wrong := found.get("wrong")) and (tests := self._tests):
            what = f"got {int(wrong)} elements wrong in a product whose answer is known"
            clean_step = max(0, step - steps_unseen(lambda: bool(tests[0].count_wrong())))
            return Outcome(msg.Miscomputed(generation, step, rank, what, clean_step))
        if measured.flip and (flip := measured.flip()):
            return Outcome(msg.Flipped(generation, step, rank, *flip))
        if what:
            return Outcome(msg.NotFinite(generation, step, what))
        if kernels and kernels.new:
            self._link.send(msg.Answered(generation, step, rank, kernels.new, kernels.clean_step))
        if (readings := measured.readings) is None:
            return Outcome(None)
        if measured.audited:
            self._send_evidence(step, readings.evidence)
        norms = [(rank, *readings.grad_norm)] if readings.grad_norm else []
        checksums = [(rank, *pair) for pair in readings.checksums]
        return Outcome(None, measured.audited, checksums, norms)

    def abandon_step(self) -> None:
        """Drops a step that the script has left by `break`, by an exception, or by a restore."""
        self._drop_step()
        if self._state_check:
            self._state_check.forget()

    def _drop_step(self) -> None:
        self._during_step.close()
        if self._begun:
            self._begun = False
            self._guards.begin_step(0, compare=False, audit=False)  # This drops its readings.

    def close(self) -> None:
        self.abandon_step()
        self._guards.close()
        if self._state_check:
            self._state_check.close()

    def _self_tests(self) -> tuple[SelfTest, KernelTest] | None:
        if not self._tests and self._config.audit and self._config.self_test:
            device = self._guards.device()
            self._tests = SelfTest(device), kernel_test_of(device)
        return self._tests

    def _send_evidence(self, step: int, evidence: Any) -> None:
        if evidence is None:  # The controller waits for a claim, even if the audit is off.
            self._link.send(local.Claim(step, self._last, "", []))
            return
        device = self._guards.device()
        with open(memfd_create("slurmft-evidence"), "wb") as file:
            file.write(evidence)
            file.flush()
            claim = local.Claim(step, self._last, machine(device), claimed(evidence))
            self._link.send(claim, file.fileno())
