import base64
import random
import zlib
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from slurmft.errors import CorruptError, InputError
from slurmft.worker.drills.fault_injection import corrupt_products, flip_parameter
from slurmft.worker.guards import (
    MAX_EVIDENCE_BYTES,
    Guards,
    IncomparableError,
    audit,
    claimed,
    matmul_settings,
    replay,
)
from slurmft.worker.guards.checksum import LANES, checksum
from slurmft.worker.guards.evidence import decode
from slurmft.worker.guards.product import OPERATORS

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
VERSION_1 = (  # a cut addmm of small whole numbers, which every chip gets right
    "c-noDy-EW?6oqG96a~T3!p0{M(ay#MRIn4&I!<P8+`;){?p?u7i`Yum7ZA*!U{d%5lC**k;R{$=I%`lHO>vns_Z+@CFo"
    "%0b)#IK0ql7WG2)oN4Q8e2~;FF%=B2yL~&>2{b()V2*A)JF8_kD0O7lf_rzVi?`xzOQK8q-6;H4k{z;o4_>W@1~3x6O{"
    "E3lD=B71>%tJ5HM$9n83g)@%<cC<)j~o{U1S)u}aLsaC%rz)D->@u?z7r!b1S^czy7e^Fj8zc59_6fBuWN`LCa?7w}AN"
    "Qr*e<>Ygk+U%D%`)9M~-)2er=mT)Ao!|s=)JGsv_7s}~2?W6?tB{l!^(c!uiOH~`bIfWItP6(gQP-SlY3+E}@S7X82on"
    "mGvu*3*Uy2OG8RiCy*ZslGLVas#{*~U=^~(LbWbAS~PKB{bWpdt?y2{u=oRjKgU*1cv+?D=G^%F@7;-m"
)


@contextmanager
def faulty(**options):
    repair = corrupt_products(**options)
    try:
        yield
    finally:
        repair()


def audited(work, device="cpu", step=1):
    guards = Guards({"model": nn.LayerNorm(1, device=device)})
    guards.begin_step(step, compare=True, audit=True)
    try:
        work()
        return guards.end_step().evidence
    finally:
        guards.close()


def odd_tensor(chance, shape, **like):
    """Transposed, padded, misaligned or broadcast."""
    order = chance.sample(range(len(shape)), len(shape))
    padded = torch.randn([shape[dim] + chance.choice([0, 3]) for dim in order], **like)
    tensor = padded.permute([order.index(dim) for dim in range(len(shape))])
    tensor = tensor[tuple(slice(-size, None) for size in shape)]
    return tensor[:1].expand(shape) if chance.random() < 0.15 else tensor


def odd_product(chance, device):
    dtype = chance.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64])
    like = {"dtype": dtype, "device": device}
    name = chance.choice(OPERATORS)
    batch = [chance.choice([1, 5])] if name.startswith("b") else []
    rows, inner, columns = (chance.choice([1, 7, 48, 130]) for _ in range(3))
    shapes, options = [[*batch, rows, inner], [*batch, inner, columns]], {}
    if "add" in name:
        shapes.insert(0, chance.choice([[columns], [rows, 1], [*batch, rows, columns]]))
        options = chance.choice([{}, {"beta": 0.5, "alpha": 3}])
    if chance.random() < 0.3:
        options["out"] = torch.empty(*batch, rows, columns, **like)
    operands = [odd_tensor(chance, shape, **like) for shape in shapes]
    return lambda: getattr(torch, name)(*operands, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("product_bytes", [audit.PRODUCT_BYTES, 4096])
def test_a_replay_differs_only_if_one_side_is_faulty(product_bytes, device, monkeypatch):
    monkeypatch.setattr(audit, "PRODUCT_BYTES", product_bytes)
    device, chance, cut = torch.device(device), random.Random(0), 0
    torch.manual_seed(0)
    for step in range(80):
        work = odd_product(chance, device)
        sound = audited(work, device, step)
        assert replay(bytes(sound), device) == claimed(sound), decode(sound)[0]
        with faulty(place=chance.random()):
            unsound = audited(work, device, step)
            assert replay(sound, device) != claimed(sound)
        assert replay(unsound, device) == claimed(sound) != claimed(unsound)
        cut += decode(sound)[0].products[0].is_cut
    assert cut > 20 if product_bytes == 4096 else not cut


def test_a_cut_product_still_answers_for_what_training_got(monkeypatch):
    monkeypatch.setattr(audit, "PRODUCT_BYTES", 4096)
    left, right = torch.randn(60, 32), torch.randn(32, 50)
    (row, _), (column, _) = decode(audited(lambda: left @ right))[0].products[0].output.cuts
    once = iter([True])
    with faulty(place=(row * 50 + column + 0.5) / 3000, when=lambda *_: next(once, False)):
        evidence = audited(lambda: left @ right)
    agreed = [a == b for a, b in zip(claimed(evidence), replay(evidence, CPU), strict=True)]
    assert agreed == [False, True]


def test_numeric_settings_travel_with_the_evidence():
    left, right = torch.randn(96, 1024), torch.randn(1024, 96)
    before = matmul_settings.current("cpu")
    unusual = before | {"threads": 3, "fp32_precision": "bf16", "deterministic": True}
    with matmul_settings.applied("cpu", unusual):
        evidence = audited(lambda: left @ right)
    assert decode(evidence)[0].products[0].settings == unusual
    assert replay(evidence, CPU) == claimed(evidence)
    assert matmul_settings.current("cpu") == before

    before = matmul_settings.current("cuda")
    unusual = before | {"fp32_precision": "tf32", "bf16_reduction": [False, True]}
    unusual |= {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "sm_carveout": 8, "fp16_accumulation": True}
    with matmul_settings.applied("cuda", unusual):
        assert matmul_settings.current("cuda") == unusual
    assert matmul_settings.current("cuda") == before


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_guards_change_no_bit_and_see_both_passes(compiled, device):
    def train(guarded):
        torch.manual_seed(0)
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 4)).to(device)
        call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
        optimizer, guards = torch.optim.AdamW(model.parameters()), Guards({"model": model})
        for step in range(3):
            guards.begin_step(step, compare=guarded, audit=guarded and step != 1)
            with torch.autocast(torch.device(device).type), torch.device(device):
                checkpoint(call, torch.randn(3, 5, 8), use_reentrant=False).sum().backward()
            optimizer.step()
            checksums, norm, evidence = guards.end_step()
            assert (checksums, norm, bool(evidence)) == ([], None, guarded and step != 1)
            if evidence:
                header = decode(evidence)[0]
                assert header.observed and {p.operator for p in header.products} == {"addmm", "mm"}
                assert replay(evidence, torch.device(device)) == claimed(evidence)
        return [*model.parameters(), torch.rand(4, device=device)]

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_the_sample_is_seeded_and_bounded():
    pairs = [(torch.randn(300 + form, 600), torch.randn(600, 8)) for form in range(20)]

    def work():
        for left, right in pairs * 3:
            left @ right

    first, again, other = (audited(work, step=step) for step in (1, 1, 2))
    assert claimed(first) == claimed(again) != claimed(other)
    assert len(claimed(first)) == audit.MAX_KINDS * audit.PER_KIND
    assert MAX_EVIDENCE_BYTES / 2 < len(first) <= MAX_EVIDENCE_BYTES


def test_weights_are_multiplied_when_a_step_shows_no_product():
    guards = Guards({"model": nn.Conv2d(3, 4, 2)})
    guards.begin_step(1, compare=False, audit=True)  # never ended, as when a step restores
    guards.begin_step(1, compare=False, audit=True)
    with faulty():
        evidence = guards.end_step().evidence
    assert not decode(evidence)[0].observed and replay(evidence, CPU) != claimed(evidence)

    state = {"count": 3, "tensor": torch.ones(2, 2)}
    guards = Guards(state)
    guards.begin_step(1, compare=True, audit=True)
    torch.ones(2, 2, dtype=torch.int64) @ torch.ones(2, 2, dtype=torch.int64)
    torch.ones(0, 2) @ torch.ones(2, 2).to_sparse().to_dense()
    torch.ones(2, 2).to_sparse() @ torch.ones(2, 2)
    torch.ones(9).unfold(0, 4, 1) @ torch.ones(4, 2)
    assert guards.end_step() == ([], None, None)
    with pytest.raises(InputError, match="no parameter"):
        flip_parameter(state)


def test_version_1_is_read_and_damage_or_another_chip_is_refused(monkeypatch):
    evidence = zlib.decompress(base64.b85decode(VERSION_1))
    with pytest.raises(IncomparableError, match="some chip"):
        replay(evidence, CPU)
    monkeypatch.setattr(matmul_settings, "machine", lambda device: "some chip")
    assert replay(evidence, CPU) == claimed(evidence) and len(claimed(evidence)) == 2

    flipped = (evidence[:i] + bytes([b ^ 1]) + evidence[i + 1 :] for i, b in enumerate(evidence))
    for damaged in (b"", evidence[:-1], evidence + b"\0", *flipped):
        with pytest.raises(CorruptError):
            replay(damaged, CPU)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [1, 13, 8 * LANES, 24 * LANES + 5])
def test_a_checksum_sees_every_flip_and_not_the_address(length, device):
    chance = random.Random(length)
    data = torch.tensor(list(chance.randbytes(length + 1)), dtype=torch.uint8, device=device)[1:]
    usual = checksum(data)
    assert usual == checksum(data.clone()) == checksum(data.repeat_interleave(2)[::2])
    for place in (0, length - 1, *(chance.randrange(length) for _ in range(20))):
        for bit in range(8):
            data[place] ^= 1 << bit
            assert checksum(data) != usual
            data[place] ^= 1 << bit
    assert length == 1 or checksum(data.roll(8)) != usual
