"""Roles, rules, guesses and warnings."""

import copy
import sys

import pytest
import torch
from torch import nn

import polarmesh as pm
from polarmesh.optim.routing import Choices, route_model


def holding(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def mixture():
    experts = [nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16)) for _ in range(3)]
    moe = holding(choose=nn.Linear(16, 3), experts=nn.ModuleList(experts))
    block = holding(local=nn.Conv1d(16, 16, 3, groups=16), moe=moe)
    return holding(stem=nn.Conv1d(2, 16, 3), blocks=nn.ModuleList([block]), head=nn.Linear(16, 5))


def options_by_name(groups):
    return {
        name: {key: value for key, value in group.items() if key not in ("params", "cuts")}
        for group in groups
        for name, _ in group["params"]
    }


def test_roles_make_no_groups_until_they_are_reassigned():
    optimizer = pm.Muon.for_model(mixture())
    assert len(optimizer.param_groups) == 2
    roles = [row.role for row in optimizer.plan() if row.algorithm == "muon"]
    assert roles == ["input", "depthwise", "router", *["expert"] * 6]
    assert str(optimizer.plan()).split()[:4] == ["name", "shape", "algorithm", "role"]

    roles = {"router": "adamw", "depthwise": "adamw", "head": "muon", "expert": {"lr": 0.5}}
    optimizer = pm.Muon.for_model(mixture(), roles=roles, overrides={"*.local": "muon"})
    plan = optimizer.plan()
    router = plan["blocks.0.moe.choose.weight"]
    assert (router.role, router.algorithm, router.reason) == ("router", "adamw", "roles['router']")
    assert plan["head.weight"].algorithm == plan["blocks.0.local.weight"].algorithm == "muon"
    assert [(g["lr"], len(g["params"])) for g in optimizer.param_groups[:2]] == [
        (1e-3, 3),
        (0.5, 6),
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"roles": {"routers": "adamw"}}, ValueError, "no role 'routers'; the roles are.* router,"),
        ({"roles": {"router": "sgd"}}, ValueError, r"roles\['router'\] is 'sgd'; pass 'muon'"),
        ({"roles": {"bias": "muon"}}, ValueError, "under 2-D"),
        ({"roles": ["router"]}, TypeError, "pass a dict"),
        ({"overrides": {0: "adamw"}}, TypeError, "is no name"),
    ],
)
def test_a_bad_choice_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        pm.Muon.for_model(mixture(), **options)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (mixture, {"roles": {"attention": "adamw"}}, "no parameter of this model has that role"),
        (mixture, {"per_head": True}, "no attention was found"),
        (mixture, {"overrides": {"head": {"split": 5}}}, "split in the override 'head'"),
        (lambda: holding(qkv=nn.Linear(8, 24)), {"per_head": True}, "that of qkv.weight"),
        (lambda: nn.Linear(8, 8, bias=False), {"adamw_lr": 0.1}, "adamw_lr has no effect"),
    ],
)
def test_an_option_without_effect_warns(build, options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        pm.Muon.for_model(build(), **options)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_guess_is_marked_until_the_user_decides():
    model = nn.Sequential(nn.Linear(20, 64), nn.Linear(64, 64), nn.Linear(64, 10))
    plan = pm.Muon.for_model(model).plan()
    assert [(row.name, row.role) for row in plan if row.guess] == [
        ("0.weight", "input"),
        ("2.weight", "head"),
    ]
    assert "output head (a guess)" in str(plan)
    assert not pm.Muon.for_model(model, overrides={"2": "adamw"}).plan()["2.weight"].guess
    assert not any(row.guess for row in pm.Muon.for_model(mixture()).plan())


def test_roles_outlast_a_swap_of_the_parameters_and_a_copy():
    optimizer = pm.Muon.for_model(mixture())
    expected = list(optimizer.plan())
    for group in optimizer.param_groups:
        group["params"] = copy.deepcopy(group["params"])
    assert list(copy.deepcopy(optimizer).plan()) == expected


def stack(width):
    return nn.ModuleList([holding(a=nn.Linear(width, width), b=nn.Linear(width, width))])


ENDS = {
    "a transformer of patches": (
        lambda: holding(
            patchify=nn.Conv2d(4, 48, 2, stride=2),
            blocks=stack(48),
            final_layer=holding(linear=nn.Linear(48, 32), modulation=nn.Linear(48, 96)),
        ),
        ["final_layer.linear.weight"],
    ),
    "back to the input's width": (
        lambda: holding(embed=nn.Linear(6, 48), blocks=stack(48), project=nn.Linear(48, 6)),
        ["project.weight"],
    ),
    "convolutions alone": (
        lambda: nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 3, 3)),
        ["2.weight"],
    ),
    "a backbone": (
        lambda: nn.Sequential(nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 1), nn.BatchNorm2d(4)),
        [],
    ),
    "one MLP": (lambda: holding(fc_in=nn.Linear(8, 32), fc_out=nn.Linear(32, 8)), []),
    "a model in a sequence": (lambda: nn.Sequential(nn.Identity(), mixture()), ["1.head.weight"]),
}


@pytest.mark.parametrize("case", ENDS)
def test_heads_are_found_by_structure(case):
    build, expected = ENDS[case]
    assert [row.name for row in pm.Muon.for_model(build()).plan() if row.role == "head"] == expected


@pytest.mark.parametrize(
    ("rule", "choices", "expected"),
    [
        ("muon", ["normuon"], {"use_muon": True, "rule": "normuon"}),
        ("muon", ["lion"], {"use_muon": False, "rule": "lion"}),
        ("muon", [{"rule": "lion", "lr": 2}], {"use_muon": False, "rule": "lion", "lr": 2}),
        ("muon", ["lion", "adamw"], {"use_muon": False}),
        ("muon", ["lion", {"use_muon": True}], {"use_muon": True}),
        ("normuon", ["muon"], {"use_muon": True, "rule": "muon"}),
        ("normuon", ["normuon"], {"use_muon": True}),
        ("lion", ["adamw"], {"use_muon": False, "rule": "adamw"}),
    ],
)
def test_a_rule_becomes_group_options_unless_it_is_implied(rule, choices, expected):
    overrides = dict(zip(["stem", "stem.weight"], choices, strict=False))
    groups, _ = route_model(mixture(), Choices(overrides=overrides, rule=rule))
    assert options_by_name(groups)["stem.weight"] == expected


def test_the_work_grows_linearly():
    def calls(count):
        with torch.device("meta"):
            model = holding(layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(count)))
        overrides = {f"layers.{k}": {"lr": 1 / (k + 1)} for k in range(count)}
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            route_model(model, Choices(overrides=overrides))
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(400) < 4.2 * calls(100)
