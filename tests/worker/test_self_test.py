"""The known products: exact on a sound chip whatever the settings, and wrong on a faulty one."""

import pytest
import torch

from slurmft.worker.drills.fault_injection import corrupt_products
from slurmft.worker.guards.self_test import KnownProduct, SelfTest

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_a_sound_chip_gets_the_answer_at_any_precision(device, dtype, precision):
    random_state = torch.get_rng_state()
    torch.set_float32_matmul_precision(precision)
    try:
        with torch.autocast(device):
            assert KnownProduct(dtype, torch.device(device), repeats=3).count_wrong() == 0
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("bit", "place"), [(0, 0.0), (0, 0.37), (7, 0.5), (14, 0.999)])
def test_any_wrong_bit_shows(device, bit, place):
    test = SelfTest(torch.device(device))
    repair = corrupt_products(bit, place)
    try:
        assert test.count_wrong() > 0
    finally:
        repair()
    assert test.count_wrong() == 0
