"""What the manual says of layers that are frozen while loading, and of tied weights."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optim_helpers import parameters, run
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import polarmesh as pm


def build():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    return model, pm.Muon.for_model(model, 0.02)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", ["torch.distributed.checkpoint", "load_state_dict"])
def test_a_layer_that_is_frozen_across_a_checkpoint_thaws_with_its_state(way, tmp_path):
    (model, optimizer), (twin, resumed) = build(), build()
    run(optimizer, list(model.parameters()), 2)
    optimizer.zero_grad()
    model[1].requires_grad_(False)
    run(optimizer, [param for param in model.parameters() if param.requires_grad], [2])
    twin[1].requires_grad_(False)

    if way == "load_state_dict":
        twin.load_state_dict(model.state_dict())
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    else:
        keys = "model_state_dict", "optim_state_dict"
        saved = dict(zip(keys, get_state_dict(model, optimizer), strict=True))
        dcp.save(saved, checkpoint_id=tmp_path)
        twin[1].requires_grad_(True)
        loaded = dict(zip(keys, get_state_dict(twin, resumed), strict=True))
        dcp.load(loaded, checkpoint_id=tmp_path)
        set_state_dict(twin, resumed, **loaded)
        twin[1].requires_grad_(False)

    for own, own_optimizer in (model, optimizer), (twin, resumed):
        own_optimizer.zero_grad()
        run(own_optimizer, list(own[0].parameters()), [3])
        run(own_optimizer, list(own.requires_grad_(True).parameters()), [4])
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_twice_in_a_group_is_refused_and_nothing_changes():
    first, tied = parameters((8, 8), (8, 8))
    with pytest.raises(ValueError, match=r"twice in one group; pass tied weights once"):
        pm.Muon([tied, first, tied])
    optimizer = pm.Muon([first])
    with pytest.raises(ValueError, match="twice in one group"):
        optimizer.add_param_group({"params": [tied, tied]})
    optimizer.add_param_group({"params": [tied]})
    assert len(optimizer.param_groups) == 2
