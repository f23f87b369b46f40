"""Rules of a user's own, written as those who know torch's optimizers would write them."""

import pytest
import torch
from matrices import error
from optim.rules_for_tests import Delayed
from optim_helpers import give_gradients, parameters, run

import polarmesh as pm
from polarmesh.rules import Rule, StateSpec


class Doubled:
    def apply(self, update, state, context):
        return 2 * context.lr * update


class DoubledMuon(Doubled, pm.rules.Muon):
    pass


class DoubledNorMuon(pm.rules.NorMuon, DoubledMuon):
    pass


@pytest.mark.parametrize(("rule", "base"), [(DoubledMuon, "muon"), (DoubledNorMuon, "normuon")])
def test_a_stage_from_any_base_class_takes_the_place_of_the_fast_form(path, rule, base):
    moved = []
    for own in rule(), base:
        params = parameters((8, 8), device=path.device)
        moved += run(pm.Muon(params, 0.05, 0.0, backend=path.backend, rule=own), params, 1)
    assert error(moved[0], 2 * moved[1]) < path.rounding


@pytest.mark.parametrize("on_matrices", [False, True])
def test_stages_may_work_in_place_and_move_state_between_keys(on_matrices):
    rule = type("Own", (Delayed,), {"on_matrices": on_matrices})()
    (param,) = params = parameters((8, 8), dtype=torch.float64)
    optimizer, start = pm.Muon(params, 0.5, 0.0, rule=rule), param.detach().clone()
    gradients = []
    for step in range(3):
        give_gradients(params, step)
        gradients.append(param.grad.clone())
        optimizer.step()
        assert torch.equal(param.grad, gradients[-1])
    first = 2 * gradients[0]
    assert error(start - param, 0.5 * (pm.orthogonalize(first) if on_matrices else first)) < 1e-12


@pytest.mark.parametrize("stage", ["direction", "transform", "apply"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x, state, context: state.setdefault("m", x), r"made state\['m'\].*declare"),
        (lambda _, x, state, context: None, "was given .* returned None"),
        (lambda _, x, state, context: x[:, 0], r"was given \(1, 8, 8\) and returned \(1, 8\)"),
    ],
)
def test_a_stage_that_cannot_work_is_named(stage, function, message):
    params = parameters((8, 8))
    optimizer = pm.Muon(params, rule=type("Own", (Rule,), {stage: function})())
    with pytest.raises(ValueError, match=f"Own.{stage} {message}"):
        run(optimizer, params, 1)


class Whitened(Rule):
    state = {"v": StateSpec(squares=True), "step": StateSpec("scalar")}  # noqa: RUF012

    def direction(self, gradient, state, context):
        return gradient / (state["v"].lerp_(gradient.square(), 0.001).sqrt() + 1e-8)

    def transform(self, direction, state, context):
        return direction


@pytest.mark.parametrize(("bits", "spread"), [(16, 0.02), (8, 0.06)])
def test_a_narrow_mean_of_squares_does_not_stall_and_resumes(bits, spread):
    params = parameters((3, 8, 8))
    optimizer, variances = pm.Muon(params, rule=Whitened(), state_bits=bits), []
    for scale, steps in (30.0, 1), (0.0, 700):
        run(optimizer, params, steps, scale)
        variances.append(optimizer.state_dict()["state"][0]["v"].double())
    ratios = (variances[1] / variances[0])[variances[0] > 0.1] / 0.999**700
    assert error(ratios, torch.ones_like(ratios)) < spread  # stalled, they would be 2

    copies = [torch.nn.Parameter(params[0].detach().clone())]
    resumed = pm.Muon(copies, rule=Whitened(), state_bits=bits)
    resumed.load_state_dict(optimizer.state_dict())
    assert torch.equal(*run(optimizer, params, 3), *run(resumed, copies, 3))
