"""Runs training's own kinds of matrix product after every step, on operands that never change.

An audit needs its host to be there, so this test stands in for it before each snapshot, and must
see what an audit would. A fault may show in only one kernel, or only on some values. So each form
of product that training uses gets random operands of every magnitude, the same at every step and on
every host. Its answer must be what it was the first time. That first answer is vouched for twice:
the form must then also get a known answer right, and the controller compares it with other hosts'.

Forms that cost too much are cut down, which keeps their operator, types, transposes and settings.
The library may choose another kernel for those, so they also run whole, each in its turn. A fault
that shows in any large product is then seen at the next turn of any.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from slurmft.checkpoint._copy import crc32c
from slurmft.checkpoint.tensors import small_bytes
from slurmft.health.corruption import kernel_test_budget, kernel_test_period
from slurmft.worker.guards import matmul_settings
from slurmft.worker.guards.checksum import checksum, digest
from slurmft.worker.guards.magnitudes import EXPONENTS, FP16_EXPONENTS, spread
from slurmft.worker.guards.product import is_plain, span
from slurmft.worker.guards.readback import start_copy
from slurmft.worker.guards.self_test import MAX_STEPS_UNSEEN, steps_unseen

MAX_FORMS = 32  # those that take the most of a step
FLOPS_PER_BYTE = {"cpu": 8, "cuda": 250}  # what moving a byte costs, in FLOPs
TILE = 65_537  # random values, which repeat; a prime, so that no two rows are alike
ZERO_EVERY = 29  # of those values
GAP = 4096  # elements between the starts of two operands
SHORTEST_SIDE = 8
KEPT_BYTES = 4 << 20  # Larger operands are made each time, since training needs the memory.
LEARNING_STEPS = 3  # If these show no product, only audited steps are looked at.


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def resized(self, shape: tuple[int, ...]) -> Self:
        """Packed, with its dimensions in the same order, and broadcast where it was."""
        shape, strides, reach = tuple(map(min, shape, self.shape)), list(self.strides), 1
        for dim in sorted(range(len(shape)), key=self.strides.__getitem__):
            if strides[dim]:
                strides[dim], reach = reach, reach * shape[dim]
        return type(self)(shape, tuple(strides))


class Form(NamedTuple):
    """All that decides the bits of a product, but for its operands' values."""

    operator: str
    dtype: torch.dtype
    operands: tuple[Operand, ...]
    scalars: dict[str, Any]
    settings: matmul_settings.Settings

    @property
    def sides(self) -> list[int]:
        """The batch if there is one, the rows, the columns and the depth."""
        *_, left, right = self.operands
        return [*left.shape[:-1], right.shape[-1], left.shape[-1]]

    @property
    def length(self) -> int:
        """How many values its operands reach over."""
        return max(GAP * n + span(*operand) for n, operand in enumerate(self.operands))

    def cost(self, device: torch.device) -> int:
        """In FLOPs. The operands are read, and the output is written and read again."""
        moved = sum(math.prod(each.shape) for each in self.operands) + 2 * math.prod(
            self.sides[:-1]
        )
        return 2 * math.prod(self.sides) + moved * self.dtype.itemsize * FLOPS_PER_BYTE[device.type]

    def cut_to(self, limit: float, device: torch.device) -> Self:
        form = self
        while form.cost(device) > limit and max(sides := form.sides) > SHORTEST_SIDE:
            longest = sides.index(max(sides))
            sides[longest] = math.ceil(sides[longest] / 2 / SHORTEST_SIDE) * SHORTEST_SIDE
            (*batch, rows, columns, depth), (*biases, left, right) = sides, form.operands
            output = (*batch, rows, columns)
            operands = [bias.resized(output[len(output) - len(bias.shape) :]) for bias in biases]
            operands += left.resized((*batch, rows, depth)), right.resized((*batch, depth, columns))
            form = form._replace(operands=tuple(operands))
        return form

    def __str__(self) -> str:
        return f"{self.operator} of {' x '.join(map(str, self.sides))} in {self.dtype}"


class Failure(NamedTuple):
    what: str
    clean_step: int  # the last that the fault is unlikely to have touched


class Result(NamedTuple):
    failure: Failure | None
    new: list[tuple[int, int]]  # each key and checksum that the controller has yet to hear of
    clean_step: int | None  # the last on which they were due, unless they are late


class _Test(NamedTuple):
    key: int
    form: Form
    turn: int | None = None  # of a large form: its steps leave this remainder over the period
    operands: list[Tensor] | None = None
    is_known: bool = False  # It counts the wrong elements of a product whose answer is known.


class KernelTest:
    """Owns the forms that this process has been seen to use, their operands and first answers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seen: dict[tuple[Any, ...], tuple[Form, int]] = {}  # in this step, and how often
        self._learnt: set[tuple[Any, ...]] = set()
        self._each_step: list[_Test] = []
        self._whole: list[_Test] = []
        self._answers: dict[int, int] = {}
        self._untried: dict[int, int] = {}  # each form of the first step, with its period
        self._passed: dict[int, int] = {}  # the step of each large form's last test
        self._told: set[int] = set()
        self._generation: int | None = None
        self.period = 1  # the steps between runs of each large form
        self._runs = 0
        self._may_have_changed = False

    @property
    def wants_to_observe(self) -> bool:
        return self._may_have_changed or (not self._learnt and self._runs < LEARNING_STEPS)

    def expect_change(self) -> None:
        """Training may be about to use other shapes, so the next step is looked at."""
        self._may_have_changed = True

    def observe(
        self, name: str, operands: tuple[Tensor, ...], options: dict[str, Any], output: Tensor
    ) -> None:
        parts = tuple(Operand(tuple(each.shape), each.stride()) for each in operands)
        kind = (name, str(output.dtype), parts)
        if seen := self._seen.get(kind):
            self._seen[kind] = seen[0], seen[1] + 1
        elif all(map(is_plain, operands)):
            scalars = {key: +value for key, value in options.items() if key != "out"}
            settings = matmul_settings.current(self._device.type)
            self._seen[kind] = Form(name, output.dtype, parts, scalars, settings), 1

    def run(self, generation: int, step: int) -> Callable[[], Result]:
        """Starts this step's products. The function waits for them, and any thread may call it."""
        if self._seen:
            self._learn()
        if not self._runs:
            self._untried = {test.key: 1 for test in self._each_step}
            self._untried |= {test.key: self.period for test in self._whole}
        self._runs += 1
        tests = self._each_step + [test for test in self._whole if test.turn == step % self.period]
        # A first answer counts only if it comes twice: some kernel may not repeat on any chip.
        new = [test for test in tests if test.key not in self._answers]
        tests = [*tests, *new, *(test._replace(is_known=True) for test in new)]
        return functools.partial(self._judge, generation, step, self._compute(tests))

    def _learn(self) -> None:
        """If the step had a form that is new, its forms take the place of the old ones."""
        device, seen, self._seen = self._device, self._seen, {}
        costs = {kind: form.cost(device) * count for kind, (form, count) in seen.items()}
        kinds = sorted(seen, key=lambda kind: (-costs[kind], kind))[:MAX_FORMS]
        self._may_have_changed = False
        if self._learnt.issuperset(kinds):
            return
        self._learnt, self._each_step = set(kinds), []
        left = budget = kernel_test_budget(sum(costs.values()), device.type)
        forms: list[Form] = []
        large: dict[int, Form] = {}
        # The small forms go first, and what they leave is shared among the rest.
        for form in sorted((seen[kind][0] for kind in kinds), key=lambda form: form.cost(device)):
            cut = form.cut_to(max(left / (len(kinds) - len(forms)), budget / MAX_FORMS), device)
            left -= cut.cost(device)
            forms.append(cut)
            if cut is not form:
                large[self._key(form)] = form
        for form in sorted(forms, key=lambda form: -form.length):
            if all(test.form != form for test in self._each_step):
                is_kept = form.length * form.dtype.itemsize <= KEPT_BYTES
                operands = _operands(form, device) if is_kept else None
                self._each_step.append(_Test(self._key(form), form, None, operands))
        self.period = kernel_test_period(sum(form.cost(device) for form in large.values()), budget)
        # A form has the same turn on every rank, so that no step waits for more than its own.
        self._whole = [_Test(key, form, key % self.period) for key, form in large.items()]
        keys = {test.key for test in self._each_step + self._whole}
        self._answers = {key: answer for key, answer in self._answers.items() if key in keys}
        self._passed = {key: step for key, step in list(self._passed.items()) if key in keys}
        self._told &= keys

    def _key(self, form: Form) -> int:
        values = TILE, ZERO_EVERY, GAP, EXPONENTS, FP16_EXPONENTS
        return digest(matmul_settings.machine(self._device), *values, *form)

    def _compute(self, tests: list[_Test]) -> Callable[[], Iterator[tuple[_Test, int]]]:
        device, done, sums = self._device, [], []
        with matmul_settings.without_autocast(device.type):
            for settings, alike in groupby(tests, lambda test: test.form.settings):
                with matmul_settings.applied(device.type, settings):
                    for test in alike:
                        with suppress(torch.OutOfMemoryError):  # Training needs the memory more.
                            sums.append(self._answer(test))
                            done.append(test)
        wait = start_copy(torch.stack(sums)) if sums and device.type == "cuda" else lambda: sums
        return lambda: zip(done, map(int, wait()), strict=True)

    def _answer(self, test: _Test) -> Any:
        form = test.form
        if test.is_known:
            return _count_wrong(form, self._device)
        operands = test.operands or _operands(form, self._device)
        output = getattr(torch, form.operator)(*operands, **form.scalars)
        if output.is_cuda:
            return checksum(output)
        return crc32c(small_bytes(output) or output.reshape(-1).view(torch.uint8).numpy())

    def _judge(
        self, generation: int, step: int, wait: Callable[[], Iterator[tuple[_Test, int]]]
    ) -> Result:
        once: dict[int, int] = {}
        answers = list(wait())
        for test, answer in answers:
            if (expected := self._expected(test)) is None:
                if once.get(test.key) == answer:
                    self._answers[test.key] = answer
                once[test.key] = answer
            elif answer != expected:
                return Result(self._diagnose(test, step), [], None)
        for test, _ in answers:
            if test.turn is not None or test.key in self._passed:
                self._passed[test.key] = step
        if generation != self._generation:  # What it was told in an aborted step has been dropped.
            self._generation, self._told = generation, set()
        new = [pair for pair in self._answers.items() if pair[0] not in self._told]
        self._told.update(key for key, _ in new)
        periods = {key: self._untried.pop(key) for key in once if key in self._untried}
        if not new or any(key not in periods for key, _ in new):
            return Result(None, new, None)
        return Result(None, new, max(0, step - max(periods.values())))

    def _expected(self, test: _Test) -> int | None:
        return 0 if test.is_known else self._answers.get(test.key)

    def _diagnose(self, failed: _Test, step: int) -> Failure:
        tests = self._each_step if failed.turn is None and not failed.is_known else [failed]
        period = 1 if failed.turn is None else self.period
        # It may have missed turns for want of memory, or have had a longer period until now.
        period = max(period, step - self._passed.get(failed.key, step))
        if failed.is_known and failed.key not in self._untried:  # It may have been in use for long.
            period = max(period, MAX_STEPS_UNSEEN)

        def fails() -> bool:
            answers = self._compute(tests)()
            return any(self._expected(test) not in (None, answer) for test, answer in answers)

        got = "a wrong answer" if failed.is_known else "another answer than before"
        what = f"got {got} for one of training's forms of product ({failed.form})"
        return Failure(what, max(0, step - steps_unseen(fails, period)))


kernel_test_of = functools.cache(KernelTest)  # Its answers hold for as long as the process lives.


@functools.cache
def _tile(dtype: torch.dtype, device: torch.device) -> Tensor:
    values = np.random.RandomState(0).standard_normal(TILE)  # numpy never changes this stream.
    values[::ZERO_EVERY] = 0
    return torch.from_numpy(values).to(dtype).to(device)


def _count_wrong(form: Form, device: torch.device) -> Tensor:
    """Each row on the left picks one row of small integers, which is exact at any precision."""
    *biases, left, right = form.operands
    like: dict[str, Any] = {"dtype": form.dtype, "device": device}
    integers = (_tile(form.dtype, device).abs() * 25).round().clamp(1, 127)
    rows = integers.repeat(math.ceil(span(*right) / TILE)).as_strided(*right)
    picker = torch.zeros(span(*left), **like).as_strided(*left)
    if 0 in left.strides:  # Broadcast rows could not differ.
        picker = torch.zeros(left.shape, **like)
    picks = torch.arange(left.shape[-2], device=device) * TILE % left.shape[-1]
    picker.scatter_(-1, picks.unsqueeze(1).expand(*left.shape[:-1], 1), 1)
    zeros = [torch.zeros(span(*bias), **like).as_strided(*bias) for bias in biases]
    output = getattr(torch, form.operator)(*zeros, picker, rows)
    return torch.count_nonzero(output != rows.index_select(-2, picks))


def _operands(form: Form, device: torch.device) -> list[Tensor]:
    values = _tile(form.dtype, device).repeat(math.ceil(form.length / TILE))
    return spread([values.as_strided(*each, GAP * n) for n, each in enumerate(form.operands)])
