"""A user's elementwise stages on the kernels give what they give in torch, or stay in torch."""

import contextlib
import functools
import itertools
import math

import numpy as np
import pytest
import torch
from matrices import error
from optim.rules_for_tests import Anchored, Delayed, WarmingUp, from_the_examples
from optim_helpers import give_gradients, parameters, run

import polarmesh as pm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


def elementwise(function):
    class Mine(pm.rules.Rule):
        on_matrices, decays, reads_weights = False, False, ("direction",)
        state = {"m": pm.rules.StateSpec()}  # noqa: RUF012

        def direction(self, gradient, state, context):
            return function(gradient, context.weights, state)

    return Mine()


def formulas_in(optimizer):
    (plan,) = optimizer._runtime.cache.plans.values()
    return plan.layout.placements[0].formulas


def on_both_paths(rule, device, *shapes, steps=2, dtype=torch.float32, **options):
    """How far the parameters move on the kernels and in torch, and the kernels' optimizer."""
    moved = []
    for backend in "torch", "triton":
        params = parameters(*shapes, device=device, dtype=dtype)
        optimizer = pm.Muon(params, rule=rule, backend=backend, **{"lr": 0.05} | options)
        moved.insert(0, run(optimizer, params, steps))
    return *moved, optimizer


def through_aliases(g, w, state):
    same, copy = state["m"].float().detach(), state["m"].clone()
    same += g
    same /= 2
    copy -= w
    copy *= 3
    return state["m"] + copy.to(g.dtype).type_as(w)


def assigning(g, w, state):
    old, state["m"] = state["m"], g.mul_(2)
    return old.add_(g) + torch.zeros_like(g).copy_(w) + w.zero_() + torch.ones_like(g)


def on_integers(g, w, state):
    signs, mask = 2 * (g > 0) - 1, (g > 0) * (w > 0)
    signs.float().add_(1)
    mask &= g < 1
    return signs * w + mask


EXACT = {
    "operators": lambda g, w, s: (1 - g) * -w / 3 + 2 / (4 + abs(g)) - np.float64(0.5) * w,
    "scaled": lambda g, w, s: s["m"].add_(g, alpha=0.3).sub(w, alpha=2) * torch.tensor(1.5),
    "fused": lambda g, w, s: s["m"].addcmul_(g, w, value=-2).addcdiv(g, w.abs() + 1, value=3),
    "lerp": lambda g, w, s: torch.lerp(s["m"].lerp_(g, 0.9), w, 0.25) + g.lerp(w, g.sigmoid()),
    "powers": lambda g, w, s: g**3 + w.square() + (x := g.abs() + 1) ** -0.5 + x.pow(-2) + x**1,
    "roots": lambda g, w, s: (x := g.abs() + 1).sqrt() + x.rsqrt() + x.reciprocal() + x.log(),
    "bounds": lambda g, w, s: g.clamp(-0.5, 1) + g.clip(max=w) + g.clamp_min(0).clamp_max(1).exp(),
    "extremes": lambda g, w, s: torch.max(g, w) - 2 * g.minimum(w) + (g * (g > 1)).sign(),
    "masks": lambda g, w, s: g * ((g * w >= 0) & ~(g < -1) | (w <= -0.1)) + (g != g * (g > 0)),
    "choices": lambda g, w, s: g.where(g > w, w) + torch.where(g == g.abs(), 2.0, w),
    "filling": lambda g, w, s: g.masked_fill(w > 0, 3) + (g > 0).float(),
    "aliases": through_aliases,
    "assigning": assigning,
    "integers": on_integers,
    "out": lambda g, w, s: torch.maximum(s["m"].data, g, out=s["m"]).add_(1) * s["m"],
    "constants": lambda g, w, s: torch.full_like(g, 2) * g.max(torch.tensor(0.5)) + w.fill_(3),
    "not finite": lambda g, w, s: (x := g.relu() / w.relu()).nan_to_num(2, 3) + x.isnan() * g,
    "infinite": lambda g, w, s: (x := g.log() / 0).nan_to_num() * 1e-38 + x.isfinite() * g.sgn(),
}


@pytest.mark.parametrize("name", EXACT)
def test_each_operation_is_torchs(kernel_device, name):
    fused, plain, optimizer = on_both_paths(elementwise(EXACT[name]), kernel_device, (3, 67))
    assert formulas_in(optimizer).direction
    torch.testing.assert_close(fused, plain, rtol=1e-5, atol=1e-6)


def catching(g, w, state):
    with contextlib.suppress(Exception):
        return g.tanh()
    return g


KEPT, CALLS = [], itertools.count()
REFUSED = {
    "a reduction": lambda g, w, s: g / g.norm(),
    "a dimension": lambda g, w, s: g * g.max(0).values,
    "the size": lambda g, w, s: g / g.numel(),
    "the shape": lambda g, w, s: g / g.shape[-1],
    "a branch on values": lambda g, w, s: g if (g > 0).any() else w,
    "a view": lambda g, w, s: s["m"].view(-1).add_(g.flatten()).view_as(g),
    "a list": lambda g, w, s: torch.stack([g, w]).sum(0),
    "another dtype": lambda g, w, s: g.to(torch.bfloat16).float(),
    "rounding": lambda g, w, s: g.div(0.25, rounding_mode="floor"),
    "logic as arithmetic": lambda g, w, s: g * ((g > 0) + (w > 0)),
    "another power": lambda g, w, s: g.abs() ** 0.3,
    "a mask that stays one": lambda g, w, s: g * (g > 0).masked_fill(w > 0, 0.5),
    "a way around Python": lambda g, w, s: g * torch.as_tensor(g, dtype=torch.float64).max(),
    "a count of its calls": lambda g, w, s: g + 1e-30 * next(CALLS),
    "too many numbers": lambda g, w, s: sum(g / (k + 1) for k in range(30)),
    "a tensor that it keeps": lambda g, w, s: KEPT.append(g.clone()) or g,
    "an error that it catches": catching,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_formula_holds_runs_in_torch(kernel_device, name):
    with pytest.warns(UserWarning, match="Mine.direction or apply uses .* torch operations"):
        fused, plain, optimizer = on_both_paths(elementwise(REFUSED[name]), kernel_device, (3, 67))
    assert not formulas_in(optimizer).direction
    assert torch.equal(*fused, *plain)


def applying(function):
    class Mine(pm.rules.Muon):
        def __init__(self):
            self.ones, self.cache, self.log = None, {}, {"updates": []}

        def apply(self, update, state, context):
            return function(self, update, context)

    return Mine()


def keeping(rule, update, context):
    if rule.ones is None:
        rule.ones = torch.ones_like(update)
    rule.log["updates"].append(update.clone())
    return update * rule.ones * rule.cache.setdefault("twos", 2 * rule.ones)


def test_a_stand_in_leaves_nothing_in_the_rule(kernel_device):
    rule, params = applying(keeping), parameters((4, 8), device=kernel_device)
    with pytest.warns(UserWarning, match="Mine.apply uses something that it keeps"):
        run(pm.Muon(params, rule=rule, backend="triton"), params, 2)
    kept = rule.ones, *rule.cache.values(), *rule.log["updates"]
    assert [*map(type, kept)] == [torch.Tensor] * 4


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _, u, c: u * {2.0: 3.0}.get(c.factor, 1.0), "`hash`"),
        (lambda _, u, c: u * c.factor.is_integer(), "something that raises AttributeError"),
    ],
)
def test_a_factor_that_has_to_be_a_float_stays_in_torch(kernel_device, function, cause):
    with pytest.warns(UserWarning, match=f"Mine.apply uses {cause}"):
        fused, plain, _ = on_both_paths(applying(function), kernel_device, (16, 4))
    assert error(*fused, *plain) < 0.03


def test_a_compiled_stage_and_a_factor_as_alpha_run_on_the_kernels(kernel_device):
    @functools.partial(torch.compile, backend="eager")
    def scaled(rule, update, context):
        return torch.zeros_like(update).add_(update, alpha=context.lr * context.factor)

    fused, plain, optimizer = on_both_paths(applying(scaled), kernel_device, (16, 4), steps=1)
    assert formulas_in(optimizer).apply
    assert error(*fused, *plain) < 0.03


ON_MATRICES = {
    "warming up": (WarmingUp(), (True, True)),
    "adamuon": (from_the_examples("adamuon.py", "AdaMuon"), (True, True)),
    "anchored": (Anchored(), (False, True)),
    "delayed": (Delayed(), (True, True)),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ON_MATRICES),
        ("warming up", {"max_grad_norm": 3.0, "lr": torch.tensor(0.05), "hyperball": True}),
        ("adamuon", {"dtype": torch.bfloat16, "lr": 2.0, "cautious_decay": True}),
    ],
)
def test_a_rule_on_matrices_follows_torch(kernel_device, name, options):
    rule, traced = ON_MATRICES[name]
    shapes = (24, 10), (2, 16, 48)
    fused, plain, optimizer = on_both_paths(rule, kernel_device, *shapes, steps=3, **options)
    assert tuple(map(bool, formulas_in(optimizer))) == traced
    assert max(map(error, fused, plain)) < 0.03


@pytest.mark.parametrize("bits", [16, 8])
def test_narrow_state_is_stored_as_torch_stores_it(kernel_device, bits):
    class Swapped(pm.rules.Rule):
        state = {"v": pm.rules.StateSpec(squares=True), "m": pm.rules.StateSpec()}  # noqa: RUF012

        def direction(self, gradient, state, context):
            return state["m"].add_(gradient) / state["v"].addcmul_(gradient, gradient).add(1).sqrt()

    states = []
    for backend in "torch", "triton":
        params = parameters((16, 32), device=kernel_device)
        optimizer = pm.Muon(params, rule=Swapped(), backend=backend, state_bits=bits)
        run(optimizer, params, 2)
        states.append(optimizer.state_dict()["state"])
    assert formulas_in(optimizer).direction
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_direction_that_is_not_finite_skips_its_matrix_and_its_state(kernel_device):
    class Inverse(pm.rules.Muon):
        def direction(self, gradient, state, context):
            return state["momentum_buffer"].add_(1 / gradient)

    params = parameters((7, 9), (7, 9), device=kernel_device)
    optimizer = pm.Muon(params, rule=Inverse(), backend="triton")
    before = [param.detach().clone() for param in params]
    give_gradients(params, 0)
    params[0].grad[3, 4] = 0.0
    optimizer.step()
    assert [*map(torch.equal, params, before)] == [True, False]
    assert optimizer.skipped_steps() == {"group0.param0": 1}
    assert not optimizer.state[params[0]]["momentum_buffer"].any()


def test_a_stage_may_change_with_the_step_and_goes_to_torch_if_it_keeps_changing(kernel_device):
    class Alternating(pm.rules.Rule):
        on_matrices, decays = False, False

        def apply(self, update, state, context):
            update = update.sign() if context.step % 2 else update
            return update * (context.lr * math.sqrt(context.step))

    fused, plain, optimizer = on_both_paths(Alternating(), kernel_device, (5,), steps=4)
    assert formulas_in(optimizer).direction
    torch.testing.assert_close(fused, plain, rtol=1e-5, atol=1e-6)
    with pytest.warns(UserWarning, match="other operations from step to step"):
        fused, plain, optimizer = on_both_paths(Alternating(), kernel_device, (5,), steps=11)
    assert not formulas_in(optimizer).direction
    torch.testing.assert_close(fused, plain, rtol=1e-5, atol=1e-6)
