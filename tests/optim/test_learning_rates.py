"""One tensor as the learning rate of several groups."""

import copy

import pytest
import torch
from optim_helpers import run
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
