"""The step's number, the weights, sums, a rule's own options, and state of any shape."""

import copy

import pytest
import torch
from matrices import error
from optim.rules_for_tests import USERS_RULES, Whitening, by_hand_as_a_user
from optim_helpers import give_gradients, parameters, run

import polarmesh as pm
from polarmesh.rules import Rule, StateSpec


@pytest.mark.parametrize("name", USERS_RULES)
def test_a_users_rule_is_its_formula_and_keeps_the_kernels_that_it_can(path, name):
    tall, fused = params = parameters((16, 8), (9, 20), device=path.device)
    groups = [{"params": [tall]}, {"params": [fused], "split": (12, 8), "transposed": True}]
    optimizer = pm.Muon(groups, 0.05, 0.0, backend=path.backend, rule=USERS_RULES[name])

    def matrices(tensors):
        first, second = (tensor.detach().cpu().clone() for tensor in tensors)
        return [first, *second.T.split((12, 8))]

    starts, history = matrices(params), []
    for step in range(2):
        give_gradients(params, step)
        history.append(matrices([param.grad for param in params]))
        optimizer.step()
    for start, end, *gradients in zip(starts, matrices(params), *history, strict=True):
        expected = by_hand_as_a_user(name, start, gradients, 0.05)
        assert error(end - start, expected - start) < path.rounding
    ((_, layout),) = optimizer._runtime.cache.layouts.values()
    assert [p.fused for p in layout.placements] == [path.backend == "triton"] * 2


class Passing(pm.rules.Muon):
    state = {**pm.rules.Muon.state, "first": StateSpec(("output", "input"))}  # noqa: RUF012

    def transform(self, direction, state, context):
        state["first"] = context.orthogonalize(direction)
        return state["first"].mT if context.step == 1 else context.orthogonalize(-direction)


def test_a_transforms_results_stay_its_own_and_fade_without_a_gradient(path):
    params, twins = (parameters((8, 8), device=path.device) for _ in range(2))
    options = {"lr": 0.5, "weight_decay": 0.0, "eps": 100.0, "backend": path.backend}
    ours, muon = pm.Muon(params, rule=Passing(), **options), pm.Muon(twins, **options)
    for change, scale in (torch.t, 1.0), (torch.neg, 0.0):
        (moved,), (expected,) = run(ours, params, 1, scale), run(muon, twins, 1, scale)
        assert error(moved, change(expected)) < path.rounding
        assert error(ours.state[params[0]]["first"].view(8, 8) / -2, expected) < path.rounding


class Spy(Rule):
    options = {"beta2": 0.5}  # noqa: RUF012
    reads_weights = True

    def __init__(self, seen):
        self._seen = seen

    def direction(self, gradient, state, context):
        self._seen.append((context.step, context.options.beta2))
        return context.weights.mul_(1 / context.lr)  # It is a copy.

    def apply(self, update, state, context):
        return context.weights / 2


@pytest.mark.filterwarnings("error")
def test_each_group_has_its_options_and_its_count_through_a_checkpoint():
    def build():
        model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(2)))
        overrides = {"*": {"use_muon": True}, "1": {"beta2": 0.75}}
        return model, pm.Muon.for_model(model, rule=Spy(seen), overrides=overrides)

    seen = []
    model, optimizer = build()
    run(optimizer, [*model.parameters()], 2)
    optimizer.param_groups[0]["beta2"] = 0.25
    model, resumed = build()
    resumed.load_state_dict(optimizer.state_dict())
    run(resumed, [*model.parameters()], 1)
    assert seen == [(1, 0.5), (1, 0.75), (2, 0.5), (2, 0.75), (3, 0.25), (3, 0.75)]

    for rule in "muon", Spy(seen):
        resumed.param_groups[0]["rule"] = rule
        run(resumed, [*model.parameters()], 1)
    assert seen[-2:] == [(1, 0.25), (5, 0.75)]
    with pytest.raises(ValueError, match=r"'beta3'.*keys from.*'beta2'"):
        pm.Muon.for_model(model, rule=Spy(seen), overrides={"1": {"beta3": 0.1}})


@pytest.mark.parametrize("on_matrices", [False, True])
def test_the_weights_that_a_stage_sees_are_a_copy_with_their_residual(on_matrices):
    (param,) = params = parameters((8, 8), dtype=torch.bfloat16)
    rule = type("Own", (Spy,), {"on_matrices": on_matrices})([])
    optimizer = pm.Muon(params, 1.0, 0.001, rule=rule, state_bits=32)
    start = param.detach().float()
    run(optimizer, params, 3)
    assert error(param + optimizer.state[param]["residual"], start * 0.499**3) < 1e-6


def test_a_selection_is_asked_of_every_part():
    class Tall(pm.rules.Dion2):
        def selects(self, outputs, inputs):
            return (1, 2) if outputs > inputs else None

    params = parameters((16, 8))
    optimizer = pm.Muon([{"params": params, "split": (4, 12)}], 0.1, 0.0, rule=Tall())
    (moved,) = run(optimizer, params, 1)
    assert [part.any(0).sum() for part in moved.split((4, 12))] == [8, 2]


def test_the_plan_counts_state_of_any_shape():
    params = parameters((3, 4, 16))
    optimizer = pm.Muon(params, rule=Whitening())
    run(optimizer, params, 1)
    assert optimizer.state[params[0]]["gram"].shape == (3, 16 * 16)
    assert optimizer.plan()[0].state_bytes == 4 * (3 * (4 * 16 + 16 * 16 + 4) + 1)
    assert StateSpec((2, "short_side", "long_side")).shape_for(7, 5) == (2, 5, 7)


STATE = {"m": StateSpec(), "row": StateSpec("output"), "total": StateSpec("sum")}


@pytest.mark.parametrize(
    ("stage", "function", "message"),
    [
        (
            "transform",
            lambda x, s, c: s["m"],
            "read state.*'weight' belongs in direction and apply",
        ),
        ("apply", lambda x, s, c: s["row"], "read state.*'output' belongs in transform"),
        ("direction", lambda x, s, c: s["total"], "belongs in rescale_gradient and rescale_update"),
        ("rescale_update", lambda x, s, c: s["m"], "or give it the extent 'sum'"),
        ("direction", lambda x, s, c: s["v"], "declare it .* with the extent 'weight'"),
        ("direction", lambda x, s, c: s.update(row=x) or x, "made state.*belongs in transform"),
        ("transform", lambda x, s, c: s.update(row=x) or x, r"needs a tensor of \(1, 4, 1\)"),
        ("transform", lambda x, s, c: s["row"].add_(x), "sees state of the extent 'output'"),
        ("apply", lambda x, s, c: x * c.weights, "set reads_weights = True"),
        ("rescale_gradient", lambda x, s, c: c.weights.norm(), "use sums.weight_squares"),
        ("apply", lambda x, s, c: c.orthogonalize(x), "whole matrices; call it in transform"),
        ("direction", lambda x, s, c: c.options.warmup, "no option 'warmup'; declare it"),
        ("rescale_update", lambda x, s, c: x.dot, "must return two factors"),
    ],
)
def test_what_is_used_in_the_wrong_stage_says_where_it_belongs(stage, function, message):
    rule = type("Own", (Rule,), {stage: staticmethod(function), "state": STATE})()
    params = parameters((4, 8))
    errors = KeyError, ValueError, TypeError, AttributeError, RuntimeError
    with pytest.raises(errors, match=message):
        run(pm.Muon(params, rule=rule), params, 1)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"options": {"momentum": 0.5}}, "'momentum', which is the optimizer's"),
        ({"sums_per": "row"}, "'row'; set 'matrix', 'output' or 'input'"),
        ({"reads_weights": "apply"}, "set True, or a tuple"),
        ({"on_matrices": False, "rescale_update": copy.copy}, "sums, which need matrices"),
        ({"on_matrices": False, "state": {"v": StateSpec((2, 2))}}, "cannot have the extent"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(declared, message):
    with pytest.raises(ValueError, match=message):
        pm.Muon(parameters((4, 8)), rule=type("Own", (Rule,), declared)())


@pytest.mark.parametrize("extent", [(), ("rows", 2), (0,), ["output", "output"]])
def test_an_extent_that_is_no_shape_is_refused(extent):
    with pytest.raises(ValueError, match="or a tuple of positive numbers"):
        StateSpec(extent)
