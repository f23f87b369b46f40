"""A loaded run goes on as it was saved, or the load is refused: every option, by every way."""

import copy
import dataclasses
import inspect
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optim_helpers import run
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import polarmesh as pm
from polarmesh.optim import groups
from polarmesh.optim.options import OPTIMIZER_OPTIONS
from polarmesh.optim.state import templates

pytestmark = pytest.mark.filterwarnings("error", "ignore:torch.distributed is")

CHANGED = {
    "lr": 0.02,
    "weight_decay": 0.5,
    "momentum": 0.5,
    "nesterov": False,
    "ns_coefficients": (1.5, -0.5, 0.0),
    "eps": 1e-8,
    "ns_steps": 2,
    "adjust_lr_fn": "spectral",
    "schedule": "accurate",
    "adamw_betas": (0.5, 0.6),
    "adamw_eps": 0.1,
    "rule": pm.rules.Dion2(0.5),
    "cautious_decay": True,
    "hyperball": True,
    "state_bits": 8,
    "lr_scale": 0.25,
    "max_grad_norm": 0.01,
    "per_head": True,
}


def build(**options):
    torch.manual_seed(0)
    model = nn.MultiheadAttention(8, 2)
    return model, pm.Muon.for_model(model, **options)


def trained(**options):
    model, optimizer = build(**options)
    run(optimizer, list(model.parameters()), 2)
    return model, optimizer


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


def by_state_dict(source, target, folder):
    target[1].load_state_dict(through_a_file(source[1].state_dict()))


def by_checkpoint_of_the_optimizer(source, target, folder):
    dcp.save({"optimizer": source[1]}, checkpoint_id=folder)
    dcp.load({"optimizer": target[1]}, checkpoint_id=folder)


def by_checkpoint(source, target, folder, **options):
    options = helpers.StateDictOptions(**options)
    dcp.save(helpers.get_optimizer_state_dict(*source, options=options), checkpoint_id=folder)
    state = helpers.get_optimizer_state_dict(*target, options=options)
    dcp.load(state, checkpoint_id=folder)
    helpers.set_optimizer_state_dict(*target, state, options=options)


def by_flattened_checkpoint(source, target, folder):
    by_checkpoint(source, target, folder, flatten_optimizer_state_dict=True)


def by_file(source, target, **options):
    options = helpers.StateDictOptions(**options)
    state = through_a_file(helpers.get_optimizer_state_dict(*source, options=options))
    helpers.set_optimizer_state_dict(*target, state, options=options)


def by_full_state_dict(source, target, folder):
    by_file(source, target, full_state_dict=True)


def by_flattened_file(source, target, folder):
    by_file(source, target, flatten_optimizer_state_dict=True)


CHECKPOINTS = [by_checkpoint_of_the_optimizer, by_checkpoint, by_flattened_checkpoint]
WAYS = [by_state_dict, *CHECKPOINTS]
ALL_WAYS = [*WAYS, by_full_state_dict, by_flattened_file]


def check_goes_on_alike(source, target):
    target[0].load_state_dict(source[0].state_dict())
    for model, optimizer in source, target:
        run(optimizer, list(model.parameters()), [2, 3])
    assert all(map(torch.equal, source[0].parameters(), target[0].parameters()))


def test_every_option_is_an_argument_and_is_tried_here():
    arguments = inspect.signature(pm.Muon).parameters.keys() - {"params"}
    assert arguments == {*groups.OPTIONS, *OPTIMIZER_OPTIONS} - {"use_muon"}
    saved = {name for name, option in OPTIMIZER_OPTIONS.items() if option.kept_if_set}
    assert CHANGED.keys() >= {*groups.OPTIONS, *saved} - {"use_muon"}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CHANGED)
def test_an_option_reaches_a_default_optimizer(way, name, tmp_path):
    source, target = trained(**{name: CHANGED[name]}), build()
    way(source, target, tmp_path)
    assert target[1].state_dict()["param_groups"] == source[1].state_dict()["param_groups"]
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("was_frozen", [False, True])
@pytest.mark.parametrize("way", ALL_WAYS)
def test_a_layer_that_is_frozen_while_loading_keeps_its_state(way, was_frozen, tmp_path):
    source, target = trained(), build()
    source[0].out_proj.requires_grad_(not was_frozen)
    target[0].out_proj.requires_grad_(False)
    way(source, target, tmp_path)
    source[0].requires_grad_(), target[0].requires_grad_()
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("way", ALL_WAYS)
def test_a_layer_that_was_always_frozen_loads_without_state(way, tmp_path):
    source, target = build(), build()
    for model, _ in source, target:
        model.out_proj.requires_grad_(False)
    run(source[1], [source[0].in_proj_weight, source[0].in_proj_bias], 2)
    way(source, target, tmp_path)
    assert not target[1].state.get(target[0].out_proj.weight)


ALL_AT_ONCE = {k: v for k, v in CHANGED.items() if not k.startswith("ns_")}


@pytest.mark.parametrize("way", ALL_WAYS)
def test_all_options_reach_an_optimizer_that_was_built_with_them(way, tmp_path):
    source, target = trained(**ALL_AT_ONCE), build(**ALL_AT_ONCE)
    way(source, target, tmp_path)
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda both: through_a_file(both, False)])
def test_a_pickle_or_a_copy_has_every_option(duplicate):
    others = {"backend": "torch", "buffer_mib": 8, "wire_bits": 32, "shard_state": True}
    others |= {"track_stats": True, "fused_unscale": True}
    source = trained(**ALL_AT_ONCE, **others)
    target = duplicate(source)
    assert {name: getattr(target[1], name) for name in others} == others
    assert target[1].defaults.items() >= source[1].defaults.items()
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("way", ALL_WAYS)
@pytest.mark.parametrize("schedule", ["default", None])
def test_a_run_keeps_its_iteration_whatever_the_default_is(way, schedule, tmp_path, monkeypatch):
    source = trained(schedule=schedule) if schedule else trained(ns_steps=3)
    monkeypatch.setattr(groups, "DEFAULT_SCHEDULE", "accurate")
    target = build(schedule="accurate")
    way(source, target, tmp_path)
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("way", ALL_WAYS)
@pytest.mark.parametrize("name", ["rule", "cautious_decay", "lr_scale"])
def test_an_option_that_the_run_lacked_is_not_added(way, name, tmp_path):
    source, target = trained(), build(**{name: CHANGED[name]})
    is_left_out = way is by_flattened_file and name == "cautious_decay"
    if is_left_out or (way in (by_state_dict, by_full_state_dict) and name != "rule"):
        way(source, target, tmp_path)
        check_goes_on_alike(source, target)
        return
    with pytest.raises((ValueError, KeyError, dcp.CheckpointException), match=name):
        way(source, target, tmp_path)


@pytest.mark.parametrize("way", ALL_WAYS)
@pytest.mark.parametrize("bits", [32, 8])
def test_a_width_and_a_clipping_that_were_asked_for_stay(way, bits, tmp_path):
    target = build(state_bits=16, max_grad_norm=2.0)
    way(trained(state_bits=bits, max_grad_norm=1.0), target, tmp_path)
    assert [group["state_bits"] for group in target[1].param_groups] == [16, 16]
    assert target[1].max_grad_norm == 2.0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "options",
    [
        {"rule": "normuon"},
        {"rule": "lion"},
        {"no_decay": ["out_proj.bias"]},
        {"overrides": {"out_proj": {"lr_scale": 0.1}}},
    ],
)
def test_other_state_and_other_groups_arrive_whole_or_are_refused(way, options, tmp_path):
    source, target = trained(**options), build()
    is_elementwise = options.get("rule") == "lion"
    has_more_groups = way is by_flattened_checkpoint and "rule" not in options
    if way is by_state_dict or not (is_elementwise or has_more_groups):
        way(source, target, tmp_path)
        check_goes_on_alike(source, target)
        return
    refusals = ValueError, dcp.CheckpointException
    with pytest.raises(refusals, match=r"that it was saved with|other groups|Missing key"):
        way(source, target, tmp_path)


def as_format_1_or_2(optimizer, saved):
    """Those had no key for an option at its default, and none for the width."""
    for group in saved["param_groups"]:
        for key in [key for key, value in group.items() if value == {}]:
            del group[key]
        is_second = group.keys() & {"rule", "cautious_decay"}
        group.update(schedule="default", state_format=2 if is_second else 1)


@pytest.mark.parametrize("way", [by_checkpoint_of_the_optimizer, by_checkpoint])
@pytest.mark.parametrize("name", ["rule", "cautious_decay"])
def test_format_2_is_not_read_without_its_options_if_the_checkpoint_is_not_found(
    way, name, tmp_path, monkeypatch
):
    monkeypatch.setattr(templates, "checkpoint_locals", lambda function: {})
    source = trained(**{name: CHANGED[name]})
    source[1].register_state_dict_post_hook(as_format_1_or_2)
    with pytest.raises(ValueError, match="rule and cautious_decay"):
        way(source, build(), tmp_path)


@pytest.mark.parametrize("way", ALL_WAYS)
@pytest.mark.parametrize("name", ["rule", "cautious_decay"])
def test_the_options_of_format_2_reach_an_optimizer_that_lacks_them(way, name, tmp_path):
    source = trained(**{name: CHANGED[name]}, adjust_lr_fn="spectral")
    source[1].register_state_dict_post_hook(as_format_1_or_2)
    way(source, target := build(adjust_lr_fn="spectral"), tmp_path)
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("is_flat", [False, True])
def test_format_2s_decay_is_seen_under_cpu_offload(is_flat, tmp_path):
    source = trained(cautious_decay=True, adjust_lr_fn="spectral")
    source[1].register_state_dict_post_hook(as_format_1_or_2)
    target = build(adjust_lr_fn="spectral")
    by_checkpoint(source, target, tmp_path, cpu_offload=True, flatten_optimizer_state_dict=is_flat)
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("way", ALL_WAYS)
def test_format_2_named_a_default_rule_that_was_given_as_an_object(way, tmp_path):
    def name_the_rule(optimizer, saved):
        saved["param_groups"][0].update(rule="muon", state_format=2)

    source, target = trained(rule=pm.rules.Muon()), build(rule=pm.rules.Muon())
    source[1].register_state_dict_post_hook(as_format_1_or_2)
    source[1].register_state_dict_post_hook(name_the_rule)
    way(source, target, tmp_path)
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("way", [way for way in ALL_WAYS if way is not by_flattened_checkpoint])
@pytest.mark.parametrize("now", [{"no_decay": ["out_proj.*"]}, {"per_head": True}])
def test_format_1_loads_into_more_groups_and_other_cuts(way, now, tmp_path):
    source, target = trained(overrides={"in_proj_weight": {"split": None}}), build(**now)
    source[1].register_state_dict_post_hook(as_format_1_or_2)
    way(source, target, tmp_path)
    check_goes_on_alike(source, target)


def test_a_checkpoint_that_torch_converted_to_one_file_keeps_its_state(tmp_path):
    source, target = trained(), build()
    dcp.save({"optimizer": source[1]}, checkpoint_id=tmp_path)
    dcp_to_torch_save(tmp_path, tmp_path / "file.pt")
    target[1].load_state_dict(torch.load(tmp_path / "file.pt")["optimizer"])
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("way", ALL_WAYS)
@pytest.mark.parametrize("rule", ["muon", "dion2"])
def test_formats_1_and_2_load_into_an_optimizer_that_is_built_as_it_was(way, rule, tmp_path):
    options = {"rule": rule, "state_bits": 8, "max_grad_norm": 0.1, "no_decay": ["out_proj.bias"]}
    source, target = trained(**options), build(**options)
    source[1].register_state_dict_post_hook(as_format_1_or_2)
    way(source, target, tmp_path)
    check_goes_on_alike(source, target)


@pytest.mark.parametrize(
    ("way", "options", "message"),
    [
        (by_checkpoint, {"no_decay": ["out_proj.bias"]}, "saved group that they were not in"),
        (by_flattened_file, {"no_decay": ["out_proj.bias"]}, "saved group that they were not in"),
        (by_checkpoint, {"rule": "dion2", "adjust_lr_fn": "spectral"}, "rule and cautious_decay"),
    ],
)
def test_what_formats_1_and_2_leave_in_doubt_is_pointed_out_if_the_checkpoint_is_not_found(
    way, options, message, tmp_path, monkeypatch
):
    monkeypatch.setattr(templates, "checkpoint_locals", lambda function: {})
    source = trained(**options)
    source[1].register_state_dict_post_hook(as_format_1_or_2)
    with pytest.warns(UserWarning, match=message):
        way(source, build(), tmp_path)


def test_a_users_own_lr_scale_from_before_it_was_an_option_does_not_act():
    source, target = trained(), build()
    saved = source[1].state_dict()
    saved["param_groups"][0].update(state_format=1, lr_scale=0.5)
    with pytest.warns(UserWarning, match="lr_scale=0.5.*reset to 1"):
        target[1].load_state_dict(saved)
    check_goes_on_alike(source, target)


@dataclasses.dataclass(frozen=True)
class Scaled(pm.rules.Muon):
    gain: float = 1.0

    def apply(self, update, state, context):
        return update * context.lr * self.gain


@pytest.mark.parametrize("way", WAYS)
def test_a_users_rule_needs_its_object_and_other_options_are_pointed_out(way, tmp_path):
    source, target = trained(rule=Scaled(2.0)), build(rule=(rule := Scaled(2.0)))
    with pytest.raises(ValueError, match="'scaled', a rule of your own"):
        way(source, build(), tmp_path / "default")
    with pytest.warns(UserWarning, match=r'"gain": 2.0.*"gain": 3.0'):
        way(source, build(rule=Scaled(3.0)), tmp_path / "other")
    way(source, target, tmp_path / "same")
    assert target[1].param_groups[0]["rule"] is rule
    check_goes_on_alike(source, target)


def test_a_users_rule_does_not_load_as_the_built_in_one_of_its_name():
    namesake = type("Muon", (Scaled,), {})()
    with pytest.raises(ValueError, match="a rule of your own"):
        by_state_dict(trained(rule=namesake), build(), None)


@pytest.mark.parametrize("way", CHECKPOINTS)
def test_a_groups_betas_reach_an_optimizer_without_that_key(way, tmp_path):
    def with_groups(**options):
        model = build()[0]
        return model, pm.Muon([{"params": model.parameters(), "use_muon": False, **options}])

    source, target = with_groups(betas=(0.5, 0.6), eps=0.1), with_groups()
    run(source[1], list(source[0].parameters()), 2)
    way(source, target, tmp_path)
    check_goes_on_alike(source, target)


@pytest.mark.parametrize("way", WAYS)
def test_groups_that_were_replaced_by_plain_copies_are_saved_and_loaded(way, tmp_path):
    source, target = trained(state_bits=8), build()
    for _, optimizer in source, target:
        optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
    way(source, target, tmp_path)
    check_goes_on_alike(source, target)
