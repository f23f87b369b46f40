from dataclasses import astuple

import numpy as np
import pytest

import polarmesh as pm
from polarmesh.ortho.planning.planner import kernel_plan, plan
from polarmesh.ortho.regenerate import DESIGNERS
from polarmesh.ortho.schedule import PUBLISHED
from polarmesh.ortho.schedules import rounding
from polarmesh.ortho.schedules.cost import TORCH, flops
from polarmesh.ortho.schedules.polynomial import evaluate, minimax
from polarmesh.ortho.schedules.program import STORED_NORM, trace
from polarmesh.ortho.schedules.writer import write_program


def sampled_range(schedule, lower):
    grid = np.geomspace(lower, 1, 200_001)
    values = np.concatenate([pm.Schedule(form)(grid) for form in schedule.forms])
    return values.min(), values.max()


@pytest.mark.parametrize(
    ("name", "lower", "low", "high"),
    [("default", 1e-3, 0.73, 1.15), ("accurate", 1e-4, 0.99, 1.01)],
)
def test_shipped_schedules_keep_their_promise(name, lower, low, high):
    schedule = pm.Schedule.named(name)
    found = sampled_range(schedule, lower)
    assert low <= found[0] < found[1] <= high
    assert schedule.bounds(lower) == pytest.approx(found, abs=1e-4)


@pytest.mark.parametrize("name", DESIGNERS)
def test_the_stored_coefficients_are_what_the_command_designs(name):
    fresh, stored = DESIGNERS[name](), pm.Schedule.named(name)
    assert fresh.tolerance == stored.tolerance
    forms = [
        [*it.forms, *(astuple(it.deflation) if it.deflation else ())] for it in (fresh, stored)
    ]
    for ours, theirs in zip(*forms, strict=True):
        np.testing.assert_allclose(np.concatenate(ours), np.concatenate(theirs), rtol=1e-5)


@pytest.mark.parametrize(
    ("lower", "tolerance"),
    [(1e-3, 0.05), (1e-2, 1e-3), (0.3, 0.01), (0.999, 1e-5), (1e-6, 0.9), (1e-8, 1e-5)],
)
def test_a_design_meets_its_tolerance_and_can_run(lower, tolerance):
    schedule = pm.Schedule.design(lower=lower, tolerance=tolerance)
    low, high = sampled_range(schedule, lower)
    assert 1 - tolerance <= low <= high <= 1 + tolerance
    assert plan(schedule, 64, 64, rounding.FP64, TORCH) is not None
    assert tolerance < 1e-3 or plan(schedule, 64, 64, rounding.FP32, TORCH) is not None
    assert tolerance < 0.01 or kernel_plan(schedule, (64, 64)) is not None


@pytest.mark.parametrize(
    "arguments", [{"lower": 0}, {"lower": 1}, {"tolerance": 0}, {"tolerance": float("nan")}]
)
def test_an_impossible_design_is_refused(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} is"):
        pm.Schedule.design(**arguments)


def test_minimax_reproduces_the_first_polar_express_step():
    fit = minimax(5, 0.024073, 1.0)
    fit = np.array(fit) * 2 / evaluate(fit, np.array([1e-3, 1.0])).sum()
    np.testing.assert_allclose(fit, PUBLISHED["polar_express"][0], rtol=1e-5)


@pytest.mark.parametrize("name", ["default", "accurate", "jordan"])
def test_every_grouping_into_passes_is_the_same_polynomial(name):
    x = np.linspace(0, 1, 501)
    for form in pm.Schedule.named(name).forms:
        for size in (1, 2, 3):
            program = write_program(tuple(form[k : k + size] for k in range(0, len(form), size)))
            result = trace(program, STORED_NORM * x)[program[-1].outputs[0].target]
            np.testing.assert_allclose(result, pm.Schedule(form)(x), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "method", "units"),
    [((4096, 4096), "direct 9, 17, 17", 17), ((8192, 2048), "Gram 3+17, 3+17", 36)],
)
def test_the_method_follows_the_shape(shape, method, units):
    found = kernel_plan(pm.Schedule.named("default"), shape)
    assert found.method == method
    assert flops(found.program, *sorted(shape), mirrors=True) == units * min(shape) ** 3


def test_json_round_trip_and_a_newer_format():
    schedule = pm.Schedule.named("default")
    assert pm.Schedule.from_json(schedule.to_json()) == schedule
    with pytest.raises(ValueError, match="newer polarmesh"):
        pm.Schedule.from_json(schedule.to_json().replace('"format": 2', '"format": 3'))
