"""Learning rates: one tensor for several groups, and `lr_scale`."""

import copy

import pytest
import torch
from optim_helpers import parameters, run
from torch.optim import lr_scheduler

import polarmesh as pm

SCHEDULERS = {
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, min_lr=[0.0, 0.005]),
    "for each group": lambda o: lr_scheduler.LambdaLR(o, [lambda n: 0.5**n, lambda n: 1.0]),
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.5),
}


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_treats_a_tensor_as_a_number(name):
    def history(lr):
        model = torch.nn.Linear(4, 4)
        optimizer = pm.Muon.for_model(model, lr, overrides={"weight": "muon"})
        scheduler, seen = SCHEDULERS[name](optimizer), []
        for step in range(3):
            run(optimizer, list(model.parameters()), [step])
            seen += rates(optimizer)
            scheduler.step(*[1.0] * (name == "plateau"))
        return seen

    assert history(torch.tensor(0.01)) == pytest.approx(history(0.01))


@pytest.mark.parametrize("bias", [False, True])
def test_writing_to_the_tensor_steers_every_group_also_after_loading(bias):
    model, lr = torch.nn.Linear(4, 4, bias), torch.tensor(0.01)
    optimizer = pm.Muon.for_model(model, lr, overrides={"weight": "muon"})
    params = list(model.parameters())
    lr.fill_(0.5)
    saved = copy.deepcopy(optimizer.state_dict())
    lr.zero_()
    assert not any(moved.any() for moved in run(optimizer, params, 1))
    optimizer.load_state_dict(saved)
    assert all(moved.any() for moved in run(optimizer, params, 1))
    assert set(rates(optimizer)) == {0.5}
    lr.zero_()
    assert not any(moved.any() for moved in run(optimizer, params, 1))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_writing_through_one_group_steers_all_and_a_loop_over_them_counts_once(shape):
    model, lr = torch.nn.Linear(4, 4), torch.full(shape, 0.01)
    optimizer = pm.Muon.for_model(model, lr, overrides={"weight": "muon"})
    params = list(model.parameters())
    for group, value in zip(optimizer.param_groups, (0.0, 0.5), strict=True):
        group["lr"].fill_(value)
        assert [bool(moved.any()) for moved in run(optimizer, params, 1)] == [value > 0] * 2
        assert [*rates(optimizer), float(lr)] == [value] * 3
    for group in optimizer.param_groups:
        group["lr"] *= 0.5
    run(optimizer, params, 1)
    assert rates(optimizer) == [0.25] * 2


@pytest.mark.parametrize("steps_between", [0, 2])
def test_writing_the_first_value_again_acts_under_a_scheduler(steps_between):
    model, lr = torch.nn.Linear(4, 4), torch.tensor(0.25)
    optimizer = pm.Muon.for_model(model, lr, overrides={"weight": "muon"})
    scheduler, params = lr_scheduler.ExponentialLR(optimizer, 0.5), list(model.parameters())
    run(optimizer, params, 1)
    scheduler.step()
    run(optimizer, params, steps_between)
    assert rates(optimizer) == [0.125] * 2
    lr.fill_(0.25)
    run(optimizer, params, 1)
    assert rates(optimizer) == [0.25] * 2
    scheduler.step()
    run(optimizer, params, 1)
    assert rates(optimizer) == [0.125] * 2


def test_another_optimizer_with_the_same_tensor_does_not_undo_a_scheduler():
    lr, models = torch.tensor(0.25), [torch.nn.Linear(4, 4) for _ in range(2)]
    optimizers = [pm.Muon.for_model(model, lr, overrides={"weight": "muon"}) for model in models]
    schedulers = [lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]
    for _ in range(3):
        for model, optimizer, scheduler in zip(models, optimizers, schedulers, strict=True):
            run(optimizer, list(model.parameters()), 1)
            scheduler.step()
    assert [rates(optimizer) for optimizer in optimizers] == [[0.25 / 8] * 2] * 2


@pytest.mark.parametrize("as_tensor", [False, True])
def test_lr_scale_multiplies_whatever_rate_the_group_has(path, as_tensor):
    params, twins = (parameters((8, 16), (8,), device=path.device) for _ in range(2))
    lr = torch.tensor(0.25, device=path.device) if as_tensor else 0.25
    optimizer = pm.Muon(params, lr, lr_scale=0.5, backend=path.backend)
    reference = pm.Muon(twins, backend=path.backend)
    for step, (rate, scale) in enumerate([(0.25, 0.5), (0.5, 0.5), (0.5, 0.5), (0.5, 0.125)]):
        optimizer.param_groups[0].update(lr=lr.fill_(rate) if as_tensor else rate, lr_scale=scale)
        reference.param_groups[0]["lr"] = rate * scale
        run(optimizer, params, [step]), run(reference, twins, [step])
    torch.testing.assert_close(params, twins, rtol=0, atol=1e-6)


def test_the_plan_shows_each_rate_and_decay():
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, batch_first=True), 2)
    roles, overrides = {"bias": {"weight_decay": 0.0}}, {"layers.0": {"lr_scale": 0.5}}
    plan = pm.Muon.for_model(model, 0.02, adamw_lr=3e-4, roles=roles, overrides=overrides).plan()
    names = "0.linear1.weight", "0.norm1.weight", "1.linear1.weight", "1.linear1.bias"
    rows = [plan[f"layers.{name}"] for name in names]
    expected = [(0.01, 0.1), (1.5e-4, 0.1), (0.02, 0.1), (3e-4, 0.0)]
    assert [(row.lr, row.weight_decay) for row in rows] == expected
    lines = {line.split()[0]: line.split()[4:6] for line in str(plan).splitlines()}
    assert (lines["name"], lines["layers.0.norm1.weight"]) == (["lr", "decay"], ["0.00015", "0.1"])
