"""The default width follows the weights, and loaded state keeps its own."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optim_helpers import parameters, run
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import polarmesh as pm


def build(**options):
    dtypes = torch.bfloat16, torch.float16, torch.float32
    model = torch.nn.ParameterList(parameters((8, 16), dtype=dtype)[0] for dtype in dtypes)
    return model, pm.Muon(model.parameters(), 0.02, **options)


def dtypes_after_a_step(optimizer):
    run(optimizer, params := optimizer.param_groups[0]["params"], [5])
    return [optimizer.state[parameter]["momentum_buffer"].dtype for parameter in params]


def test_the_default_follows_each_parameter():
    model, optimizer = build()

    assert dtypes_after_a_step(optimizer) == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert optimizer.state[model[0]]["residual"].dtype == torch.bfloat16


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("form", ["state dict", "pickle", "distributed", "flattened"])
@pytest.mark.parametrize("bits", [None, 16, 32])
def test_loaded_state_keeps_a_width_that_its_group_does_not_record(bits, form, tmp_path):
    twin, reference = build(state_bits=bits)
    run(reference, twin, 2)
    reference.param_groups[0]["state_bits"] = None  # Earlier releases saved no width.
    model, optimizer = build()

    if form == "pickle":
        optimizer = pickle.loads(pickle.dumps(reference))
    elif form == "state dict":
        optimizer.load_state_dict(reference.state_dict())
    else:
        options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
        dcp.save(get_optimizer_state_dict(twin, reference, options=options), checkpoint_id=tmp_path)
        state = get_optimizer_state_dict(model, optimizer, options=options)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, optimizer, state, options=options)
    model.load_state_dict(twin.state_dict())
    reference.param_groups[0]["state_bits"] = bits

    assert optimizer.param_groups[0]["state_bits"] == bits
    assert dtypes_after_a_step(optimizer) == dtypes_after_a_step(reference)
    states = optimizer.state_dict()["state"], reference.state_dict()["state"]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_width_that_is_given_wins():
    twin, reference = build(state_bits=32)
    run(reference, twin, 1)
    _, optimizer = build(state_bits=16)

    optimizer.load_state_dict(reference.state_dict())

    assert dtypes_after_a_step(optimizer) == [torch.bfloat16] * 3
