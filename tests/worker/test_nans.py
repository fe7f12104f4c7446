import math

import torch
from torch.profiler import profile

from slurmft.worker.guards import nans
from slurmft.worker.guards.readback import Readback
from slurmft.worker.guards.self_test import SelfTest


def not_finite(state, scalars):
    return nans.first_not_finite(*Readback(nans.suspects(state, scalars)).wait())


def test_a_nan_made_by_the_update_is_seen_and_a_scalers_overflow_is_not():
    state = {"model": torch.nn.Linear(2, 2).half()}
    torch.nn.init.constant_(state["model"].weight, 60_000)
    assert not_finite(state, {"loss": 1, "grad_norm": 1}) == ""
    assert not_finite(state, {"grad_norm": math.inf}) == "the gradient norm"
    assert not_finite(state | {"s": torch.amp.GradScaler("cpu")}, {"loss": math.inf}) == ""
    torch.nn.init.constant_(state["model"].bias, math.nan)
    assert not_finite(state, {"loss": 1, "grad_norm": 1}) == "a parameter"


def test_weights_that_torch_must_read_are_judged_exactly_and_with_no_question_to_their_device():
    weights = torch.nn.ParameterList(torch.full((2, 2), 3e38).T for _ in range(3))
    weights.append(torch.full((2, 2), 60_000.0).half().T)
    for bad in (1.0, math.nan, math.inf, -math.inf):
        weights[1].data[1, 0] = bad
        with profile() as seen:
            suspects = nans.suspects({"model": weights}, {"loss": torch.ones(())})
            SelfTest(torch.device("cpu")).count_wrong()
        assert "aten::item" not in {event.name for event in seen.events()}
        assert nans.first_not_finite(suspects) == ("" if bad == 1 else "a parameter")


def test_the_tracer_names_where_a_bad_number_is_made_and_not_where_it_passes():
    received, compiled = (
        torch.tensor([math.nan]),
        torch.compile(torch.sqrt, fullgraph=True, backend="eager"),
    )
    with torch.compiler.set_stance("force_eager"), nans.Tracer() as tracer:
        (received + 1, torch.ones(1).to(torch.float8_e4m3fn), torch.full((1,), -math.inf).exp())
        assert tracer.origin == ""
        compiled(-torch.ones(1))
    assert tracer.origin == "aten.sqrt.default"


def test_a_lower_rate_is_used_in_the_step_and_unseen_outside_it():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, weight.grad = torch.optim.SGD([weight], lr=1.0), torch.ones(1)
    undo = nans.lower_rates({"nested": {"optimizer": optimizer}}, 0.25)
    optimizer.step()
    undo()
    optimizer.step()
    assert (weight.item(), optimizer.param_groups[0]["lr"]) == (-1.25, 1.0)
