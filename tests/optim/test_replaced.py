"""Wrappers and users that replace parameters behind the optimizer's back."""

import copy
import warnings

import pytest
import torch
from optim_helpers import give_gradients, parameters, run

import polarmesh as pm
from polarmesh.optim.checks.replaced import STEPS_BETWEEN_CHECKS


def small_model():
    return torch.nn.TransformerEncoderLayer(8, 2, 16)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("how", ["a new list", "in place", "one group at a time"])
@pytest.mark.parametrize("routed", [False, True])
def test_flat_parameters_are_refused_and_nothing_changes(routed, how, steps_before):
    model = small_model()
    optimizer = pm.Muon.for_model(model) if routed else pm.Muon(model.parameters())
    run(optimizer, list(model.parameters()), steps_before)
    flat = parameters((8,))  # as long as a bias
    give_gradients(flat, 0)
    if how == "in place":
        optimizer.param_groups[0]["params"][:] = flat
    else:
        for group in optimizer.param_groups * (how == "one group at a time"):
            group["params"] = []
        optimizer.param_groups[0]["params"] = flat
    for call in optimizer.step, optimizer.step, optimizer.plan:
        with pytest.raises(TypeError, match=r"ZeRO.*fully_shard"):
            call()
    assert torch.equal(flat[0], parameters((8,))[0])


def test_weights_that_are_flattened_where_they_lie_are_refused():
    params = parameters((8, 8))
    optimizer = pm.Muon(params)
    params[0].data = params[0].data.flatten()
    with pytest.raises(TypeError, match="flat tensor of 64"):
        optimizer.step()


def test_parameters_may_be_copied_leave_and_join():
    optimizer = pm.Muon(parameters((8, 8), (4, 8), (8,)))
    group = optimizer.param_groups[0]
    for change in copy.deepcopy, lambda old: old + parameters((5,)), lambda old: old[1:]:
        group["params"] = change(group["params"])
        assert all(moved.any() for moved in run(optimizer, group["params"], 1))


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_model_that_assigned_new_weights_warns_once(steps_before):
    model = small_model()
    optimizer = pm.Muon.for_model(model)
    with warnings.catch_warnings(action="error"):
        run(optimizer, list(model.parameters()), steps_before)
    optimizer.zero_grad()
    model.linear1.load_state_dict(copy.deepcopy(model.linear1.state_dict()), assign=True)
    with pytest.warns(RuntimeWarning, match="replaced 2 .*linear1.*assign=True") as caught:
        run(optimizer, list(model.parameters()), STEPS_BETWEEN_CHECKS + 1)
    assert len(caught) == 1


def test_a_step_without_any_gradient_looks_at_the_model_at_once():
    model = small_model()
    optimizer = pm.Muon.for_model(model)
    run(optimizer, list(model.parameters()), 1)
    optimizer.zero_grad()
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    with pytest.warns(RuntimeWarning, match="replaced 12 "):
        run(optimizer, list(model.parameters()), 1)
