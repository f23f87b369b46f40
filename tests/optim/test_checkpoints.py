"""State that is loaded into parameters of another order, or of other pipeline stages."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optim_helpers import run
from torch.distributed.checkpoint import state_dict as helpers

import polarmesh as pm


def attention_layers(names):
    return torch.nn.ModuleDict({name: torch.nn.MultiheadAttention(8, 2) for name in names})


@pytest.mark.parametrize(("names", "sources"), [("ba", "ba"), ("xy", "ab"), ("bx", "ab")])
def test_state_follows_the_names_or_else_the_positions(names, sources):
    model, other = attention_layers("ab"), attention_layers(names)
    optimizer = pm.Muon.for_model(model, overrides={"a.in_proj_weight": {"split": 6}})
    run(optimizer, list(model.parameters()), 1)
    resumed = pm.Muon.for_model(other)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for layer, source in zip(other.values(), sources, strict=True):
        for ours, theirs in zip(layer.parameters(), model[source].parameters(), strict=True):
            torch.testing.assert_close(resumed.state[ours], optimizer.state[theirs], rtol=0, atol=0)
    counts = [len(row.matrices) for row in resumed.plan() if row.name.endswith("in_proj_weight")]
    assert counts == [6 if source == "a" else 3 for source in sources]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("stages", [["abcd"], ["a", "b", "c", "d"], ["a", "bc", "d"]])
def test_flattened_state_resumes_on_other_pipeline_stages(stages, tmp_path):
    flat = helpers.StateDictOptions(flatten_optimizer_state_dict=True)

    def split(model, stages):
        parts = [torch.nn.ModuleDict({name: model[name] for name in stage}) for stage in stages]
        return [(part, pm.Muon.for_model(part)) for part in parts]

    def state_of(parts):
        states = [helpers.get_optimizer_state_dict(*part, options=flat) for part in parts]
        return {key: value for state in states for key, value in state.items()}

    def step(model, parts, number):
        run(parts[0][1], list(model.parameters()), [number])
        for _, optimizer in parts[1:]:
            optimizer.step()

    model = attention_layers("abcd")
    step(model, parts := split(model, ["ab", "cd"]), 0)
    dcp.save(state_of(parts), checkpoint_id=tmp_path)
    model.zero_grad()
    twin = copy.deepcopy(model)
    dcp.load(state := state_of(resumed := split(twin, stages)), checkpoint_id=tmp_path)
    for part, optimizer in resumed:
        helpers.set_optimizer_state_dict(part, optimizer, state, options=flat)
        assert {row.name for row in optimizer.plan()} == dict(part.named_parameters()).keys()
    step(model, parts, 1), step(twin, resumed, 1)
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_another_stages_cuts_without_names_give_way_to_our_own():
    model = attention_layers("ab")
    optimizer, other = pm.Muon.for_model(model), pm.Muon.for_model(attention_layers("a"))
    saved, plan = optimizer.state_dict(), optimizer.plan()
    for group, theirs in zip(saved["param_groups"], other.param_groups, strict=True):
        del group["param_names"]
        group["cuts"] = theirs["cuts"]
    optimizer.load_state_dict(saved)
    assert optimizer.plan() == plan
