"""`transfer_state` keeps the moments that carry over, at the scale of their new optimizer."""

import copy

import pytest
import torch
from optim_helpers import give_gradients, parameters, run

import polarmesh as pm

pytestmark = pytest.mark.filterwarnings("error")
SHAPES = (12, 8), (8,)


def twins(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def trained(make, steps=3, **options):
    optimizer = make(params := parameters(*SHAPES, **options))
    run(optimizer, params, steps)
    return params, optimizer


def momentum(optimizer, param):
    state = optimizer.state[param]
    return state["exp_avg" if "exp_avg" in state else "momentum_buffer"]


def test_from_adamw_the_vectors_go_on_as_they_would_have():
    params, adamw = trained(lambda params: torch.optim.AdamW(params, 0.01, weight_decay=0.1))
    before = copy.deepcopy(adamw)
    pm.transfer_state(adamw, ours := pm.Muon(params, 0.01))
    assert torch.equal(momentum(ours, params[0]), momentum(adamw, params[0]))
    expected = run(before, before.param_groups[0]["params"], [3, 4])
    kept = momentum(adamw, params[1]).clone()
    torch.testing.assert_close(run(ours, params, [3, 4])[1], expected[1], rtol=1e-4, atol=1e-8)
    assert torch.equal(momentum(adamw, params[1]), kept)


def steady(optimizer, params, steps):
    give_gradients(params, 0)
    for _ in range(steps):
        optimizer.step()


def test_other_betas_get_their_own_bias():
    params = parameters((8,))
    steady(adamw := torch.optim.AdamW(params, betas=(0.5, 0.6)), params, 3)
    pm.transfer_state(adamw, ours := pm.Muon(params, 0.01, 0.0))
    torch.testing.assert_close(run(ours, params, [0])[0].float(), -0.01 * params[0].grad.sign())


@pytest.mark.parametrize("new", ["muon", "normuon", "lion", pm.rules.Dion2(1.0)])
@pytest.mark.parametrize("old", ["muon", "normuon", "adamw", pm.rules.Dion2(1.0)])
def test_under_a_steady_gradient_the_momentum_is_what_the_new_rule_would_have_had(old, new):
    params, options = parameters((12, 8)), {"momentum": 0.5, "adamw_betas": (0.5, 0.9)}
    new = pm.rules.Lion((0.5, 0.5)) if new == "lion" else new
    source, target, reference = (pm.Muon(params, rule=r, **options) for r in (old, new, new))
    steady(source, params, 20), steady(reference, params, 20)
    pm.transfer_state(source, target)
    torch.testing.assert_close(momentum(target, *params), momentum(reference, *params))


def test_the_same_rule_goes_on_exactly_in_other_groups():
    options = {"lr": 0.01, "rule": "normuon"}
    params, source = trained(lambda params: pm.Muon(params, **options), dtype=torch.bfloat16)
    reference = copy.deepcopy(source)
    target = pm.Muon([{"params": [param]} for param in reversed(params)], **options)
    pm.transfer_state(source, target)
    expected = run(reference, reference.param_groups[0]["params"], [3, 4])
    assert all(map(torch.equal, run(target, params, [3, 4]), expected))


def test_back_to_adamw_no_step_is_larger_than_a_fresh_adamws():
    params, ours = trained(lambda params: pm.Muon(params, 0.01, 0.0), steps=30)
    pm.transfer_state(ours, adamw := torch.optim.AdamW(params, 0.01, weight_decay=0.0))
    for param in params:
        assert torch.equal(momentum(adamw, param), momentum(ours, param))
    assert torch.equal(adamw.state[params[1]]["exp_avg_sq"], ours.state[params[1]]["exp_avg_sq"])
    sizes = [run(adamw, params, [step])[0].square().mean().sqrt() for step in range(30, 40)]
    assert 0.002 < min(sizes) < max(sizes) < 0.01


def foreign(params, groups, states):
    """An optimizer with the groups and state of another library."""
    groups = [{"params": [param], **group} for param, group in zip(params, groups, strict=True)]
    optimizer = torch.optim.Optimizer(groups, {})
    optimizer.state.update(zip(params, states, strict=True))
    return optimizer


DION = {"lr": 0.01, "epsilon": 1e-8, "step": 3, "mu": 0.75, "beta1": 0.9, "beta2": 0.999}


def test_dions_sums_become_means():
    params, ours = trained(lambda params: pm.Muon(params, momentum=0.75, rule="normuon"))
    matrix, vector = (ours.state[param] for param in params)
    states = [
        {"momentum": 4 * matrix["momentum_buffer"], "variance_neuron": matrix["variance"][:, None]},
        {"momentum": vector["exp_avg"], "variance": vector["exp_avg_sq"]},
    ]
    dion = foreign(params, [DION | {"algorithm": name} for name in ("normuon", "adamw")], states)
    pm.transfer_state(dion, target := pm.Muon(params, momentum=0.75, rule="normuon"))
    torch.testing.assert_close(target.state_dict()["state"], ours.state_dict()["state"])
    with pytest.raises(ValueError, match=r"dion's optimizers.*transfer_state"):
        target.load_state_dict(dion.state_dict())


def test_jordans_and_torchs_muon_keep_their_momentum():
    params = parameters(*SHAPES)
    muon, adamw = torch.optim.Muon(params[:1]), torch.optim.AdamW(params[1:])
    run(muon, params[:1], 2), run(adamw, params[1:], 2)
    groups = [
        {"lr": 0.02, "momentum": 0.95, "weight_decay": 0, "use_muon": True},
        {"lr": 3e-4, "betas": (0.9, 0.999), "eps": 1e-10, "weight_decay": 0, "use_muon": False},
    ]
    jordan = foreign(params, groups, [muon.state[params[0]], adamw.state[params[1]] | {"step": 2}])
    for source in jordan, [muon, adamw]:
        pm.transfer_state(source, target := pm.Muon(params))
        assert torch.equal(momentum(target, params[0]), momentum(muon, params[0]))
        assert torch.equal(momentum(target, params[1]), momentum(adamw, params[1]))
        assert target.state[params[1]]["step"] == 2


def test_a_source_that_has_not_stepped_leaves_the_target_fresh():
    params, target = trained(torch.optim.AdamW)
    pm.transfer_state(pm.Muon(params[1:] + params[:1], rule="adamw"), target)
    assert not target.state


def test_an_unknown_rules_state_is_not_guessed_at():
    class Sum(pm.rules.Rule):
        state = {"momentum_buffer": pm.rules.StateSpec()}  # noqa: RUF012

    params, source = trained(pm.Muon)
    with pytest.warns(UserWarning, match="start without a momentum"):
        pm.transfer_state(source, target := pm.Muon(params, rule=Sum()))
    assert not target.state_dict()["state"][0]["momentum_buffer"].any()


def test_what_cannot_be_transferred_is_named():
    params, ours = trained(pm.Muon)
    adamw = torch.optim.AdamW(params)
    for source, target, message in [
        (torch.optim.SGD(params, momentum=0.9), ours, "source is a SGD"),
        (ours, torch.optim.SGD(params), "target is a SGD"),
        (adamw.state_dict(), ours, "load it there first"),
        (adamw, adamw, "neither"),
        (torch.optim.AdamW(twins(params)), ours, "same model object"),
        (torch.optim.AdamW(params[:1]), ours, r"only the target has 1.*\(8,\)"),
        (torch.optim.AdamW(params, maximize=True), ours, "maximize"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pm.transfer_state(source, target)


def test_a_checkpoint_that_does_not_load_is_named_with_the_way_forward():
    params, adamw = trained(torch.optim.AdamW)
    for target in pm.Muon(params), pm.Muon([{"params": [param]} for param in params]):
        with pytest.raises(ValueError, match=r"state of torch\.optim\.AdamW.*transfer_state"):
            target.load_state_dict(adamw.state_dict())
    with pytest.raises(ValueError, match="transfer_state"):
        pm.Muon(params, rule="normuon").load_state_dict(pm.Muon(params).state_dict())
