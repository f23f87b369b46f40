"""Every spelling of an option means the same, and is saved as plain data."""

import collections
import copy
import enum
import io
import warnings

import numpy as np
import pytest
import torch
from optim_helpers import parameters, run
from torch import nn

import polarmesh as pm
from polarmesh.optim.rules import BUILT_IN


class ConfigList(collections.UserList):
    """A sequence that is no list, as Hydra's are."""


class Choice(enum.Enum):
    RULE = "dion2"
    SPECTRAL = "spectral"


def saved_groups(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["param_groups"]


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("where", ["optimizer", "group", "late", "overrides"])
def test_a_name_and_its_object_are_the_same_rule(name, where):
    def build(rule):
        torch.manual_seed(0)
        model = nn.MultiheadAttention(8, 2)
        group = {"params": model.parameters(), "eps": 1e-3}
        if where == "overrides":
            overrides = {"in_proj_weight": rule, "out_proj.weight": copy.copy(rule)}
            optimizer = pm.Muon.for_model(model, overrides=overrides)
        elif where == "optimizer":
            optimizer = pm.Muon([group], rule=rule)
        elif where == "group":
            optimizer = pm.Muon([group | {"rule": rule}])
        else:
            optimizer = pm.Muon(model.parameters())
            optimizer.param_groups[0].update(rule=rule, eps=1e-3)
        return run(optimizer, list(model.parameters()), 2), saved_groups(optimizer)

    (by_name, groups), (by_object, same_groups) = build(name), build(BUILT_IN[name]())
    assert all(map(torch.equal, by_name, by_object))
    assert groups == same_groups
    if where != "overrides":
        assert groups[0]["adamw_eps"] == (1e-3 if name == "adamw" else 1e-8)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("adamw_betas", ConfigList([0.8, 0.9]), (0.8, 0.9)),
        ("adamw_betas", np.array([0.8, 0.9]), [0.8, 0.9]),
        ("betas", ConfigList([0.8, np.float64(0.9)]), (0.8, 0.9)),
        ("ns_coefficients", ConfigList([1.5, -0.5, 0]), (1.5, -0.5, 0)),
        ("ns_steps", np.int64(3), 3),
        ("schedule", ConfigList([ConfigList([1.5, -0.5, 0.0])]), [(1.5, -0.5, 0.0)]),
        ("schedule", np.str_("accurate"), "accurate"),
        ("lr", np.float64(0.25), 0.25),
        ("lr_scale", np.float32(0.25), 0.25),
        ("nesterov", np.False_, False),
        ("state_bits", np.int64(16), 16),
        ("rule", Choice.RULE, "dion2"),
        ("rule", pm.rules.Lion(ConfigList([0.8, 0.9])), pm.rules.Lion((0.8, 0.9))),
        ("adjust_lr_fn", Choice.SPECTRAL, "spectral"),
        ("initial_lr", np.float64(0.5), 0.5),
        ("note", collections.UserDict(tags=ConfigList("ab")), {"tags": ("a", "b")}),
    ],
)
def test_a_config_librarys_values_are_saved_as_plain_data(name, given, meant, is_late):
    results = []
    for value in given, meant:
        params = parameters((8, 8), (8,))
        optimizer = pm.Muon([{"params": params} | ({} if is_late else {name: value})])
        optimizer.param_groups[0].update({name: value} if is_late else {})
        results.append((saved_groups(optimizer), [m.tolist() for m in run(optimizer, params, 2)]))
    assert results[0] == results[1]


def test_a_config_librarys_values_in_cuts_and_in_the_optimizers_own_options():
    group = {"params": parameters((8, 8)), "split": ConfigList([np.int64(2), 6])}
    optimizer = pm.Muon([group], max_grad_norm=np.float32(0.5), track_stats=np.True_)
    resumed = pm.Muon(parameters((8, 8)))
    resumed.load_state_dict({"state": {}, "param_groups": saved_groups(optimizer)})
    assert (resumed.plan()[0].matrices, resumed.max_grad_norm) == (((2, 8), (6, 8)), 0.5)


@pytest.mark.parametrize("key", ["betas", "adamw_betas"])
def test_either_spelling_of_the_betas_can_be_written_late(key):
    params, twins = parameters((8,)), parameters((8,))
    optimizer = pm.Muon([{"params": params, "betas": (0.1, 0.2)}])
    optimizer.param_groups[0][key] = 0.5, 0.6
    reference = pm.Muon(twins, adamw_betas=(0.5, 0.6))
    assert torch.equal(*run(optimizer, params, 2), *run(reference, twins, 2))


@pytest.mark.parametrize(
    "duplicate", [dict, dict.copy, copy.copy, lambda g: {**g}, lambda g: {k: g[k] for k in g}]
)
def test_a_copy_of_a_group_keeps_its_options(duplicate):
    options = {"state_bits": 8, "rule": "dion2", "cautious_decay": True, "lr_scale": 0.5}
    optimizer = pm.Muon.for_model(nn.MultiheadAttention(8, 2), **options)
    plan, copies = optimizer.plan(), [duplicate(group) for group in optimizer.param_groups]
    assert {name: copies[0][name] for name in options} == options
    rebuilt = pm.Muon(copies)
    assert saved_groups(rebuilt)[0] == saved_groups(optimizer)[0]
    assert [(row.name, row.state_bytes) for row in rebuilt.plan()] == [
        (row.name, row.state_bytes) for row in plan
    ]
    optimizer.param_groups[:] = copies
    assert optimizer.plan() == plan


def test_a_copy_keeps_the_options_that_are_not_the_optimizers():
    group = {"params": parameters((8, 8)), "rule": "muon", "cautious_decay": False}
    optimizer = pm.Muon([group], rule="dion2", cautious_decay=True)
    copied = {**optimizer.param_groups[0], "params": parameters((8, 8)), "split": 2}
    optimizer.add_param_group(copied)
    row, is_cautious = optimizer.plan()[1], optimizer.param_groups[1]["cautious_decay"]
    assert (row.algorithm, row.matrices, is_cautious) == ("muon", ((4, 8), (4, 8)), False)
    with pytest.raises(ValueError, match='"cuts" of another group'):
        optimizer.add_param_group({**optimizer.param_groups[1], "params": parameters((6, 8))})


def test_parameters_with_equal_names_are_all_reported():
    layers = [nn.Linear(4, 4) for _ in range(3)]
    first, second, third = ([*layer.named_parameters()] for layer in layers)
    with warnings.catch_warnings(action="error"):
        optimizer = pm.Muon([{"params": first + second}, {"params": third}], track_stats=True)
    params = [param for layer in layers for param in layer.parameters()]
    run(optimizer, params, 1, scale=torch.nan)
    run(optimizer, params, 1)
    names = [row.name for row in optimizer.plan()]
    assert names[::2] == ["weight", "weight (group0.param2)", "weight (group1.param0)"]
    assert optimizer.skipped_steps() == dict.fromkeys(names, 1)
    norms = [optimizer.stats()[name]["grad_norm"] for name in names]
    assert norms == pytest.approx([param.grad.norm().item() for param in params])
