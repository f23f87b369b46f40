"""A parameter whose rule changes starts afresh under the new one."""

import copy
import itertools

import pytest
import torch
from optim_helpers import parameters, run

import polarmesh as pm

RULES = "muon", "dion2", "normuon", pm.rules.NorMuon(per="long_side"), "adamw", "lion"


def check_starts_afresh(optimizer, params, **options):
    twins = copy.deepcopy(params)
    fresh = pm.Muon([{"params": twins, **options}], backend=optimizer.backend)
    assert torch.equal(*run(optimizer, params, [3, 4]), *run(fresh, twins, [3, 4]))


@pytest.mark.parametrize(("old", "new"), [*itertools.permutations(RULES, 2)])
def test_from_any_rule_to_any_other(old, new):
    optimizer = pm.Muon(params := parameters((8, 16)), rule=old)
    run(optimizer, params, 3)
    optimizer.param_groups[0]["rule"] = new
    check_starts_afresh(optimizer, params, rule=new)


def test_lion_to_adamw_on_every_path(path):
    params = parameters((8, 16), device=path.device)
    optimizer = pm.Muon(params, rule="lion", backend=path.backend)
    run(optimizer, params, 3)
    optimizer.param_groups[0]["rule"] = "adamw"
    check_starts_afresh(optimizer, params, rule="adamw")


def test_going_back_does_not_revive_the_old_momentum():
    optimizer = pm.Muon(params := parameters((8, 16)))
    for use_muon in True, False:
        optimizer.param_groups[0]["use_muon"] = use_muon
        run(optimizer, params, 2)
    optimizer.param_groups[0]["use_muon"] = True
    check_starts_afresh(optimizer, params)


@pytest.mark.parametrize("pause", [{"hyperball": False}, {"rule": "adamw"}, {"use_muon": False}])
@pytest.mark.parametrize("is_transferred", [False, True])
def test_going_back_to_a_hyperball_keeps_the_norm_of_that_time(pause, is_transferred):
    optimizer = pm.Muon(params := parameters((8, 16)), hyperball=True)
    run(optimizer, params, 2)
    optimizer.param_groups[0].update(pause, lr=0.5, weight_decay=1.0)
    run(optimizer, params, 2)
    norm = params[0].detach().norm()
    if is_transferred:
        source, optimizer = optimizer, pm.Muon(params, hyperball=True)
        pm.transfer_state(source, optimizer)
    optimizer.param_groups[0].update(hyperball=True, rule="muon", use_muon=True)
    run(optimizer, params, 1)
    torch.testing.assert_close(params[0].detach().norm(), norm)


def test_a_parameter_that_moves_to_another_group():
    params = parameters((8, 16))
    optimizer = pm.Muon([{"params": params, "rule": "lion"}, {"params": [], "rule": "adamw"}])
    run(optimizer, params, 3)
    optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop())
    check_starts_afresh(optimizer, params, rule="adamw")


@pytest.mark.parametrize("way", ["state_dict", "copy", "after loading"])
def test_a_change_beside_a_checkpoint(way):
    optimizer = pm.Muon(params := parameters((8, 16)), rule="lion")
    run(optimizer, params, 3)
    if way == "after loading":
        saved, optimizer = optimizer.state_dict(), pm.Muon(params)
        optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["rule"] = "adamw"
    if way == "state_dict":
        saved, optimizer = optimizer.state_dict(), pm.Muon(params)
        optimizer.load_state_dict(saved)
    elif way == "copy":
        params, optimizer = copy.deepcopy((params, optimizer))
    check_starts_afresh(optimizer, params, rule="adamw")


def test_state_stays_through_a_rules_options_a_look_at_the_plan_and_a_refused_step():
    params = parameters((8, 16), dtype=torch.bfloat16)
    optimizer = pm.Muon(params, rule="dion2", state_bits=32)
    run(optimizer, params, 3)
    group, before = optimizer.param_groups[0], copy.deepcopy(optimizer.state_dict()["state"])
    group["rule"] = "muon"
    optimizer.plan()
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        optimizer.step()
    group["rule"], params[0].grad = pm.rules.Dion2(0.5), None
    optimizer.step()
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)

    group["rule"] = "lion"
    assert torch.equal(optimizer.state_dict()["state"][0]["residual"], before[0]["residual"])
