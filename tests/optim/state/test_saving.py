import copy
import io

import pytest
import torch
from matrices import error
from optim_helpers import parameters, run

import polarmesh as pm

SHAPES = (16, 24), (2, 8, 8), (9,), (4, 4)


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_is_the_uninterrupted_one(path, dtype):
    params = parameters(*SHAPES, device=path.device, dtype=dtype)
    schedule = pm.Schedule.named("accurate")
    optimizer = pm.Muon(params, 0.02, schedule=schedule, backend=path.backend, state_bits=32)
    run(optimizer, params[:-1], 2)  # the last one never has a gradient
    copies = [torch.nn.Parameter(param.detach().clone()) for param in params]
    resumed = pm.Muon(copies, backend=path.backend)
    run(resumed, copies[:-1], 1)  # loading must also reach an optimizer that has already stepped
    for ours, theirs in zip(copies, params, strict=True):
        ours.data.copy_(theirs)
    resumed.load_state_dict(stored(optimizer.state_dict()))
    assert {t.dtype for state in resumed.state.values() for t in state.values()} == {torch.float32}
    run(optimizer, params, [2, 3]), run(resumed, copies, [2, 3])
    assert all(map(torch.equal, params, copies))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_state_dict_loads_and_the_run_goes_on(path, dtype):
    theirs = parameters((32, 48), dtype=dtype)
    peer = torch.optim.Muon(theirs, 0.05, momentum=0.9, ns_steps=4)
    run(peer, theirs, 3)
    ours = [torch.nn.Parameter(theirs[0].detach().to(path.device, copy=True))]
    optimizer = pm.Muon(ours, backend=path.backend)
    optimizer.load_state_dict(stored(peer.state_dict()))
    rounding = 0.03 if dtype == torch.float32 else 0.1  # of the iteration, and of the weights
    assert error(run(optimizer, ours, [3])[0], run(peer, theirs, [3])[0]) < rounding


@pytest.mark.parametrize("bits", [32, 16, 8])
def test_overwritten_weights_are_saved_without_a_residual_and_get_it_back(bits):
    params = parameters((8, 16), (9,), dtype=torch.bfloat16)
    run(optimizer := pm.Muon(params, state_bits=bits), params, 2)
    before, trained = stored(optimizer.state_dict())["state"], copy.deepcopy(params)

    for param in params:
        param.data[1:] = 0
    for index, state in optimizer.state_dict()["state"].items():
        assert before[index]["residual"][1:].any()
        assert not state["residual"][1:].any()
        assert torch.equal(state["residual"][0], before[index]["residual"][0])

    for param, weights in zip(params, trained, strict=True):
        param.data.copy_(weights)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [32, 16, 8])
def test_a_rule_reads_overwritten_weights_without_their_residual(bits):
    class Reader(pm.rules.Rule):
        reads_weights = True

        def transform(self, direction, state, context):
            seen.append(context.weights.clone())
            return direction

    seen, params = [], parameters((8, 16), dtype=torch.bfloat16)
    run(optimizer := pm.Muon(params, rule=Reader(), state_bits=bits), params, 1)
    params[0].data.zero_()
    run(optimizer, params, 1)
    assert not seen[-1].any()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("bits", [16, 8])
def test_a_narrow_run_with_skipped_steps_resumes_from_a_distributed_checkpoint(bits, tmp_path):
    import torch.distributed.checkpoint as dcp

    params = parameters((8, 16), (9,), dtype=torch.bfloat16)
    run(optimizer := pm.Muon(params, state_bits=bits), params, 3)
    run(optimizer, params, 2, scale=torch.nan)
    dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    resumed = pm.Muon(copies := copy.deepcopy(params))  # It takes the saved width.
    dcp.load(state := resumed.state_dict(), checkpoint_id=tmp_path)
    resumed.load_state_dict(state)

    run(optimizer, params, 3), run(resumed, copies, 3)
    assert [*resumed.skipped_steps().values()] == [2, 2]
    ends = (each.state_dict()["state"] for each in (optimizer, resumed))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


@pytest.mark.parametrize("bits", [16, 8])
def test_narrow_state_resumes_when_it_is_put_in_place_as_zero_does(bits):
    params = parameters((8, 16), (9,), dtype=torch.bfloat16)
    run(optimizer := pm.Muon(params, state_bits=bits), params, 3)
    resumed = pm.Muon(copies := copy.deepcopy(params), state_bits=bits)
    resumed.state.update(zip(copies, stored(optimizer.state_dict())["state"].values(), strict=True))

    run(optimizer, params, 3), run(resumed, copies, 3)
    ends = (each.state_dict()["state"] for each in (optimizer, resumed))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_format_1_loads():
    """Written out in full, so that a change of names or meaning cannot pass unseen."""
    group = {
        "lr": 0.5, "weight_decay": 0.0, "momentum": 0.5, "nesterov": False, "ns_coefficients": None,
        "eps": 1e-7, "ns_steps": None, "adjust_lr_fn": None, "use_muon": True, "state_format": 1,
        "schedule": '{"format": 1, "tolerance": null, "forms": [[[1.0, 0.0]]]}',
        "adamw_betas": (0.5, 0.5), "adamw_eps": 0.0, "params": [0, 1],
        "cuts": (((1, 2), (False, False, (1,), "out")), ((1,), None)),
    }  # fmt: skip
    one = torch.tensor(1.0)
    state = {
        0: {
            "momentum_buffer": torch.tensor([[6.0, 0.0]]),
            "residual": torch.tensor([[0.003, 0.0]]),
        },
        1: {"exp_avg": 2 * one[None], "exp_avg_sq": 8 * one[None], "step": one, "skipped": 3 * one},
    }
    matrix, vector = params = [torch.eye(1, 2, dtype=torch.bfloat16), torch.zeros(1)]
    optimizer = pm.Muon(params)
    optimizer.load_state_dict({"state": state, "param_groups": [group]})
    matrix.grad, vector.grad = torch.tensor([[0.0, 8.0]], dtype=torch.bfloat16), 4 * one[None]
    optimizer.step()
    whole = matrix + optimizer.state[matrix]["residual"]
    assert whole[0].tolist() == pytest.approx([0.703, -0.4], abs=1e-5)
    assert vector.item() == pytest.approx(-0.5)
    assert optimizer.skipped_steps() == {"group0.param1": 3}


def damage_shape(state):
    state["state"][1]["momentum_buffer"] = torch.zeros(8, 16)


def damage_kind(state):
    state["state"][2] = {"momentum_buffer": torch.zeros(9)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (damage_shape, r"param1 is \(8, 16\).*\(2, 8, 8\)"),
        (damage_kind, "param2.*AdamW needs"),
        (lambda state: state["param_groups"][0]["params"].pop(), r"\[3\] parameters.*\[4\]"),
        (lambda state: state["param_groups"][0].update(state_format=4), "upgrade polarmesh"),
        (lambda state: state.pop("state"), "not an optimizer's state"),
    ],
)
def test_a_wrong_state_is_refused_and_nothing_changes(damage, message):
    params = parameters(*SHAPES)
    optimizer = pm.Muon(params)
    run(optimizer, params, 1)
    damage(wrong := stored(optimizer.state_dict()))
    wrong["param_groups"][0]["lr"] = 7.0
    run(optimizer, params, 1)
    before = stored(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(wrong)
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)


def test_the_cuts_travel_with_the_state_and_stay_with_their_places():
    model = torch.nn.MultiheadAttention(16, 4)
    optimizer = pm.Muon.for_model(model)
    optimizer.load_state_dict(stored(pm.Muon.for_model(model, per_head=True).state_dict()))
    group = optimizer.param_groups[0]
    group["params"] = copy.deepcopy(group["params"])  # as Accelerate does
    assert optimizer.plan()["in_proj_weight"].matrices == ((4, 16),) * 12
    group["params"].reverse()
    with pytest.raises(ValueError, match="build a new optimizer"):
        optimizer.step()


@pytest.mark.parametrize(("shape", "rule"), [((9,), "muon"), ((4, 9), "adamw")])
def test_adamws_state_dict_loads_with_its_options(shape, rule):
    ours, theirs = parameters(shape), parameters(shape)
    peer, optimizer = torch.optim.AdamW(theirs, 0.1, (0.5, 0.6), eps=0.3), pm.Muon(ours, rule=rule)
    run(peer, theirs, 2)
    ours[0].data.copy_(theirs[0])
    optimizer.load_state_dict(stored(peer.state_dict()))
    assert error(run(optimizer, ours, [2])[0], run(peer, theirs, [2])[0]) < 1e-5


def test_a_deep_copy_keeps_its_routing_and_its_own_state(path):
    model = torch.nn.ModuleDict({"qkv": torch.nn.Linear(8, 24)}).to(path.device)
    optimizer = pm.Muon.for_model(model, backend=path.backend)
    run(optimizer, list(model.parameters()), 1)
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    run(optimizer, list(model.parameters()), [1]), run(twin_optimizer, list(twin.parameters()), [1])
    assert twin_optimizer.plan() == optimizer.plan()
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_distributed_checkpoints_helpers_round_trip():
    from torch.distributed.checkpoint import state_dict as helpers

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    optimizer = pm.Muon.for_model(model, 0.02)
    run(optimizer, list(model.parameters()), 2)
    twin = copy.deepcopy(model)
    twin.zero_grad()
    resumed = pm.Muon.for_model(twin)
    helpers.set_optimizer_state_dict(
        twin, resumed, helpers.get_optimizer_state_dict(model, optimizer)
    )
    run(optimizer, list(model.parameters()), [2]), run(resumed, list(twin.parameters()), [2])
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
