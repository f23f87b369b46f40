"""A rule that claims a Triton form which cannot run it is refused."""

import pytest
import torch
from optim_helpers import give_gradients, parameters

import polarmesh as pm

MUON, SPEC = pm.rules.Muon, pm.rules.StateSpec
BREACHES = {
    "define transform_calls": {"transform": lambda rule, direction, state, context: direction},
    "keep one momentum": {"state": {**MUON.state, "second": SPEC()}},
    "at most one other": {"state": {**MUON.state, "a": SPEC("input"), "b": SPEC("output")}},
    "kernel_numbers": {"kernel_numbers": lambda rule, options: (0.5,) * 99},
}


@pytest.mark.parametrize("demand", BREACHES)
def test_a_breach_is_named_before_any_weight_changes(kernel_device, demand):
    rule = type("Mine", (MUON,), {"traits": MUON.traits, **BREACHES[demand]})()
    params = parameters((8, 16), device=kernel_device)
    before = params[0].detach().clone()
    give_gradients(params, 0)
    with pytest.raises(TypeError, match=demand):
        pm.Muon(params, rule=rule, backend="triton").step()
    assert torch.equal(params[0], before)
