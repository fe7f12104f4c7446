"""The kernel test: silent on a sound chip, and failed by a fault in any one of training's forms."""

import random
import warnings

import pytest
import torch
from torch import nn

from slurmft.health import corruption
from slurmft.worker.guards import Guards
from slurmft.worker.guards.kernel_test import MAX_FORMS, KernelTest
from slurmft.worker.guards.self_test import SelfTest
from tests.worker.test_guards import DEVICES, faulty, odd_product


def learn(work, device="cpu"):
    test, guards = KernelTest(torch.device(device)), Guards({"m": nn.LayerNorm(1, device=device)})
    guards.begin_step(1, compare=False, audit=False, observer=test.observe)
    work()
    guards.end_step()
    return test


def train():
    model = nn.Sequential(nn.Linear(40, 96), nn.Tanh(), nn.Linear(96, 24, bias=False))
    model(torch.randn(56, 40)).sum().backward()


def form_of(operands):
    return [(each.shape, each.stride()) for each in operands]


def forms_in(work):
    seen = []
    with faulty(when=lambda *operands: seen.append(form_of(operands))):
        work()
    return seen


@pytest.fixture
def small_budget(monkeypatch):
    monkeypatch.setattr(corruption, "KERNEL_TEST_FLOORS", {"cpu": 2e5, "cuda": 2e5})


@pytest.mark.parametrize("number", range(5))
def test_a_fault_in_any_one_form_fails_the_next_test_though_known_products_pass(number):
    test, struck = learn(train), forms_in(train)[number]
    first = test.run(1, 1)()
    assert (first.failure, len(first.new), first.clean_step) == (None, 5, 0)
    assert test.run(1, 2)() == (None, [], None)
    with faulty(when=lambda *operands: form_of(operands) == struck):
        assert SelfTest(torch.device("cpu")).count_wrong() == 0
        assert test.run(1, 3)().failure.clean_step == 2
    new = learn(train)
    with faulty(when=lambda *operands: [o.shape for o in operands] == [s for s, _ in struck]):
        assert new.run(2, 8)().failure.clean_step == 7, "a new process has no answer to go by"


def test_other_shapes_take_the_place_of_the_old_ones():
    test, longer = learn(train), torch.randn(112, 40)
    test.run(1, 1)()
    test.expect_change()
    assert test.wants_to_observe
    test.observe("mm", (longer, longer.T), {}, longer)
    assert len(test.run(1, 2)().new) == 1 and not test.wants_to_observe
    assert forms_in(lambda: test.run(1, 3)) == [form_of([longer, longer.T])]


def test_processes_agree_unless_one_errs_on_some_values_from_its_start():
    sound = learn(train).run(1, 1)().new
    survivor = learn(train)
    assert survivor.run(7, 31)() == (None, sound, 30)
    assert survivor.run(8, 32)() == (None, sound, None), "a new generation is told again"
    with faulty(when=lambda *operands: operands[-1].frac().any()):  # Known answers are whole.
        wrong = learn(train).run(1, 1)().new
    assert dict(wrong).keys() == dict(sound).keys() and not set(wrong) & set(sound)


def test_large_forms_are_cut_down_at_each_step_and_run_whole_in_time(small_budget):
    test, struck = learn(train), forms_in(train)[0]
    first = test.run(1, 1)()
    period, whole = test.period, forms_in(train)
    rest = [test.run(1, step)() for step in range(2, period + 1)]
    assert period > 2 and {result.clean_step for result in [first, *rest] if result.new} == {0}
    steps = range(period + 1, 2 * period + 1)
    ran = {step: forms_in(lambda step=step: test.run(1, step)()) for step in steps}
    turns = [[step for step in steps if form in ran[step]] for form in whole]
    assert {*map(len, turns)} == {1} and len({turn for (turn,) in turns}) > 1
    with faulty(when=lambda *operands: form_of(operands) == struck):
        failures = {step: test.run(1, step + period)().failure for step in steps}
    assert {step: f.clean_step for step, f in failures.items() if f} == {turns[0][0]: turns[0][0]}
    with faulty():
        assert all(test.run(1, step)().failure for step in steps)


def test_a_large_form_that_missed_its_turns_answers_for_every_step_since_it_ran(small_budget):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    test = learn(train)
    test.run(1, 1)()
    period, struck = test.period, forms_in(train)[0]
    steps = range(2, period + 2)
    (turn,) = (step for step in steps if struck in forms_in(lambda step=step: test.run(1, step)()))
    with faulty(when=out_of_memory):
        assert not test.run(1, turn + period)().failure
    with faulty(when=lambda *operands: form_of(operands) == struck):
        assert test.run(1, turn + 2 * period)().failure.clean_step == turn


def exponents(tensor):
    return set(torch.frexp(tensor[tensor != 0].float()).exponent.tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("loss_scale", [2.0**-20, 1, 2.0**10])
def test_a_fault_on_any_magnitude_that_training_has_fails_the_test_too(dtype, loss_scale):
    """An audit sees a fault on training's own values, so a lost host's test must see it as well."""

    def work():
        torch.manual_seed(0)
        layers = [nn.Linear(48, 96), nn.ReLU(), nn.Linear(96, 48, bias=False)]
        inputs = (30 * torch.randn(64, 48, dtype=dtype)).requires_grad_()
        (nn.Sequential(*layers).to(dtype)(inputs).square().mean() * loss_scale).backward()

    def magnitudes_in(work):
        """Each form's values on the left, on the right and in the product."""
        found = {}

        def note(*operands):
            left, right = (operand.detach().double().numpy() for operand in operands[-2:])
            for part, values in enumerate([left, right, left @ right]):
                found.setdefault((str(form_of(operands)), part), []).append(torch.tensor(values))

        with faulty(when=note):
            work()
        return found

    test = learn(work)
    test.run(1, 1)()
    trained, tested = magnitudes_in(work), magnitudes_in(lambda: test.run(1, 2))
    assert len(trained) >= 15
    for place, tensors in trained.items():
        for values in tensors:
            sizes = values[values != 0].abs().float()
            usual = exponents(sizes[sizes > sizes.quantile(0.01)])
            assert usual <= exponents(tested[place][0]), place
            assert place[1] == 2 or (tested[place][0] == 0).any()


def test_the_rarer_a_fault_the_further_back_it_may_have_begun():
    def steps_back(rate):
        test, chance = learn(train), random.Random(0)
        test.run(1, 1)()
        with faulty(when=lambda *_: chance.random() < rate):
            while not (failure := test.run(1, 1000)().failure):
                pass
        return 1000 - failure.clean_step

    assert 1 == steps_back(1) < steps_back(0.2) < steps_back(0.01) <= 500


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_cut", [False, True])
def test_odd_products_repeat_and_leave_the_generators_alone(device, is_cut, request):
    if is_cut:
        request.getfixturevalue("small_budget")
    chance = random.Random(0)
    products = [odd_product(chance, torch.device(device)) for _ in range(2 * MAX_FORMS)]
    test, state = learn(lambda: [product() for product in products], device), torch.get_rng_state()
    results = [test.run(1, 1)()]
    turns = sorted({large.turn + test.period for large in test._whole})
    results += [test.run(1, step)() for step in turns]
    again = [test.run(1, step + test.period)() for step in [*turns, 1]]
    assert not any(result.failure for result in results + again)
    assert sum(len(result.new) for result in results) >= MAX_FORMS
    assert not any(result.new for result in again)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_known_answers_are_exact_at_any_precision(device, precision):
    left, right = torch.randn(2, 300, 300, device=device)
    torch.set_float32_matmul_precision(precision)
    try:
        assert not learn(lambda: left @ right, device).run(1, 1)().failure
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_kernel_that_never_repeats_is_left_out():
    test, bits = learn(train), iter(range(10**6))
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        library.impl("addmm", lambda bias, a, b, **_: a @ b + (a @ b).frac() * next(bits), "CPU")
    try:
        results = [test.run(1, step)() for step in (1, 2, 3)]
    finally:
        library._destroy()
    assert [(result.failure, len(result.new)) for result in results] == [
        (None, 4),
        *[(None, 0)] * 2,
    ]
