"""State that commit c2c2e43 saved, for a model that it routed otherwise.

There the head went to Muon, the gated layer was kept whole, and the pooling MLP ended in a head.
`released/` was written once, with

    PYTHONPATH=RELEASE/src python tests/optim/routing/test_saved.py
"""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import polarmesh as pm

RELEASED = Path(__file__).with_name("released")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
# With the head frozen, as under LoRA, no state is missing and so torch itself raises nothing.
FOLDERS = {"nested": (False, False), "flattened": (True, False), "frozen": (False, True)}


def build(frozen=False):
    def linear(inputs, outputs):
        return nn.Linear(inputs, outputs, bias=False)

    gated = nn.Sequential(nn.ModuleDict({"proj": linear(6, 16)}), linear(8, 6))
    parts = {
        "conv_in": nn.Conv2d(2, 6, 1),
        "blocks": nn.ModuleList([nn.ModuleDict({"ff": gated})]),
        "conv_out": nn.Conv2d(6, 2, 1, bias=False).requires_grad_(not frozen),
    }
    if not frozen:
        pooling = {"attn": linear(6, 6), "mlp": nn.Sequential(linear(6, 9), linear(9, 6))}
        parts["head"] = nn.ModuleDict(pooling)
    model = nn.ModuleDict(parts)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    return model


def advance(model, optimizer, steps):
    """Returns how far the weights moved from zero."""
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    for step in steps:
        for k, parameter in enumerate(model.parameters()):
            wave = torch.sin(torch.arange(1.0, parameter.numel() + 1).square() * (step + k + 1))
            parameter.grad = wave.view_as(parameter) if parameter.requires_grad else None
        optimizer.step()
    optimizer.zero_grad()
    return [parameter.detach().clone() for parameter in model.parameters()]


def write():
    sample = {}
    for folder, (flattened, frozen) in FOLDERS.items():
        model = build(frozen)
        optimizer = pm.Muon.for_model(model, lr=0.1, adamw_lr=0.01)
        advance(model, optimizer, range(3))
        options = StateDictOptions(flatten_optimizer_state_dict=flattened)
        state = get_optimizer_state_dict(model, optimizer, options=options)
        dcp.save({"optimizer": state}, checkpoint_id=folder)
        saved = copy.deepcopy(optimizer.state_dict())
        sample[frozen] = saved, advance(model, optimizer, range(3, 5))
    torch.save(sample, "state_dict.pt")


def stored(frozen=False):
    return torch.load(RELEASED / "state_dict.pt", weights_only=True)[frozen]


def goes_on_as_saved(model, optimizer, frozen=False):
    # Any other route moves a weight by 0.01 or more; a processor with fast bf16 by 0.002.
    moved = advance(model, optimizer, range(3, 5))
    torch.testing.assert_close(moved, stored(frozen)[1], rtol=0, atol=4e-3)


def summary(optimizer):
    return {
        row.name.removeprefix("module."): (row.algorithm, len(row.matrices))
        for row in optimizer.plan()
    }


@pytest.mark.parametrize(
    "wrap", [lambda model: model, lambda model: nn.ModuleDict({"module": model})]
)
def test_a_state_dict_brings_its_routing(wrap):
    model = wrap(build())
    optimizer = pm.Muon.for_model(model)
    before = summary(optimizer)
    advance(model, optimizer, [9])
    optimizer.load_state_dict(stored()[0])
    rows = [row for row in optimizer.plan() if row.reason == "as in the loaded state"]
    assert [row.role for row in rows] == ["mlp", "head", "mlp"]
    assert sum(before[name] != now for name, now in summary(optimizer).items()) == 3

    # And so does every later one.
    again = pm.Muon.for_model(model)
    again.load_state_dict(optimizer.state_dict())
    goes_on_as_saved(model, optimizer)
    goes_on_as_saved(model, again)


def test_a_state_that_is_refused_moves_no_parameter():
    optimizer = pm.Muon.for_model(build())
    before, saved = summary(optimizer), stored()[0]
    saved["state"][0]["momentum_buffer"] = torch.ones(1)
    with pytest.raises(ValueError, match="load the state of this model"):
        optimizer.load_state_dict(saved)
    assert summary(optimizer) == before


def test_a_state_does_not_overrule_the_user():
    optimizer = pm.Muon.for_model(build(), roles={"head": "adamw"})
    with pytest.raises(ValueError, match=r"conv_out\.weight was saved under Muon"):
        optimizer.load_state_dict(stored()[0])


def test_a_scheduler_with_a_function_for_each_of_other_groups_is_warned_of():
    optimizer = pm.Muon.for_model(build(), no_decay=["conv_in.bias"])
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 1.0 for _ in range(3)])
    with pytest.warns(UserWarning, match="2 parameter groups, .* a function for each of 3"):
        optimizer.load_state_dict(stored()[0])
    assert len(scheduler.lr_lambdas) == 3


def resume(model, optimizer, folder, flattened=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flattened)
    state = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_distributed_checkpoint_resumes_with_saved_routing(folder):
    flattened, frozen = FOLDERS[folder]
    model = build(frozen)
    optimizer = pm.Muon.for_model(model, overrides=pm.saved_routing(model, RELEASED / folder))
    resume(model, optimizer, RELEASED / folder, flattened)
    goes_on_as_saved(model, optimizer, frozen)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_distributed_checkpoint_brings_its_routing(folder):
    flattened, frozen = FOLDERS[folder]
    model = build(frozen)
    model.conv_in.bias._no_weight_decay = True
    resume(model, optimizer := pm.Muon.for_model(model), RELEASED / folder, flattened)
    goes_on_as_saved(model, optimizer, frozen)


@pytest.mark.parametrize("lost", ["options", "names"])
def test_groups_that_torch_has_mixed_up_beyond_recovery_are_refused(lost):
    optimizer = pm.Muon.for_model(model := build())
    first, second = (state := get_optimizer_state_dict(model, optimizer))["param_groups"]
    if lost == "options":
        state["param_groups"][1] = {"params": second["params"]}
    else:
        first["param_names"], second["param_names"] = second["param_names"], first["param_names"]
    with pytest.raises(ValueError, match="saved_routing"):
        optimizer.load_state_dict(state)


def test_the_folder_of_another_model_is_refused():
    with pytest.raises(ValueError, match="holds no state"):
        pm.saved_routing(nn.Linear(2, 2), RELEASED / "nested")


if __name__ == "__main__":
    with contextlib.chdir(RELEASED):
        write()


@pytest.mark.parametrize("folder", ["nested", "flattened"])
def test_a_checkpoint_that_decayed_what_the_model_marks_goes_on_so(folder):
    model = build()
    model.conv_in.bias._no_weight_decay = True
    model.no_weight_decay = lambda: {"head.attn"}
    optimizer = pm.Muon.for_model(model, overrides=pm.saved_routing(model, RELEASED / folder))
    resume(model, optimizer, RELEASED / folder, *FOLDERS[folder][:1])
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.1]
    goes_on_as_saved(model, optimizer)


def test_a_mark_makes_no_group_where_there_is_no_decay():
    model = build()
    model.conv_in.bias._no_weight_decay = True
    assert len(pm.Muon.for_model(model, weight_decay=0.0).param_groups) == 2


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize("ours", ["conv_in.bias", "conv_out.weight"])
def test_a_marked_parameter_never_takes_another_groups_decay(tmp_path, flattened, ours):
    model = build()
    optimizer = pm.Muon.for_model(model, no_decay=[ours])
    options = StateDictOptions(flatten_optimizer_state_dict=flattened)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.save({"optimizer": state}, checkpoint_id=tmp_path)
    model.no_weight_decay = lambda: {"conv_in.bias", "conv_out.weight"} - {ours}
    resumed = pm.Muon.for_model(model, no_decay=[ours])
    resume(model, resumed, tmp_path, flattened)
    assert [row.name for row in resumed.plan() if not row.weight_decay] == [ours]
