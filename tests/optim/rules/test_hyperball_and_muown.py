"""What the contract does not ask of the rules that rescale by sums."""

import pytest
import torch
from matrices import error
from optim.rules_for_tests import USERS_RULES, by_hand, options_for
from optim_helpers import give_gradients, parameters, run
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import polarmesh as pm


def follow(name, param, steps, backend="auto", **options):
    """How far it has moved, and how far the paper's formula would have moved it."""
    optimizer = pm.Muon([param], 0.05, backend=backend, **options_for(name) | options)
    start, gradients = param.detach().cpu().double().clone(), []
    for step in range(steps):
        give_gradients([param], step)
        # No two rows are so alike that rounding could change which of them are selected.
        param.grad *= 1.15 ** torch.arange(len(param), device=param.device)[:, None]
        gradients.append(param.grad.cpu())
        optimizer.step()
    end = param.detach().double() + optimizer.state_dict()["state"][0].get("residual", 0.0)
    name += " on a hyperball" * options.get("hyperball", False)
    return end.cpu() - start, by_hand(name, start, gradients, 0.05) - start


@pytest.mark.parametrize("name", ["dion3", "muown", "preconditioned"])
def test_hyperball_goes_with_any_rule(path, name):
    (param,) = parameters((8, 16), device=path.device)
    radius = param.norm().item()
    assert error(*follow(name, param, 2, path.backend, hyperball=True)) < path.rounding
    assert param.norm().item() == pytest.approx(radius, rel=1e-5)


def test_muown_with_nesterov_is_its_authors_update(path):
    (param,) = params = parameters((8, 16), device=path.device)
    optimizer = pm.Muon(params, 0.05, backend=path.backend, rule=pm.rules.Muown(nesterov=True))
    start, gradients = param.detach().cpu().clone(), []
    for step in range(2):
        give_gradients(params, step)
        gradients.append(param.grad.cpu())
        optimizer.step()
    expected = by_hand("muown with nesterov", start, gradients, 0.05)
    assert error(param.detach().cpu() - start, expected - start) < path.rounding


@pytest.mark.parametrize("name", ["muown", "dion3", "muon on a hyperball"])
def test_it_is_the_papers_update_in_float64_and_at_every_width(name):
    def fresh(dtype):
        return parameters((32, 64), dtype=dtype)[0]

    assert error(*follow(name, fresh(torch.float64), 30, schedule="default")) < 1e-9
    for bits in 32, 16, 8:
        assert error(*follow(name, fresh(torch.bfloat16), 2, state_bits=bits)) < 0.03


@pytest.mark.parametrize("transposed", [False, True])
def test_muown_sums_across_tiles_with_the_residual(kernel_device, transposed):
    moved = []
    for backend in "triton", "torch":
        params = parameters((136, 24) if transposed else (6, 1032), device=kernel_device)
        params[0].data = params[0].data.bfloat16()
        groups, schedule = [{"params": params, "transposed": transposed}], [(1.5, -0.5, 0.0)]
        optimizer = pm.Muon(groups, 0.05, rule="muown", schedule=schedule, backend=backend)
        (change,) = run(optimizer, params, 2)
        moved.append(change + optimizer.state[params[0]]["residual"])
    assert error(*moved) < 1.5e-2


def test_sums_follow_weights_in_any_order_in_memory(kernel_device):
    moved = []
    for backend in "triton", "torch":
        params = parameters((1, 8), (1, 8), (4, 8), (4, 2, 2, 2), device=kernel_device)
        params[0].data, params[2].data = params[0].data.T, params[2].data.T
        params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
        options = {"rule": USERS_RULES["trusting"], "schedule": [(1.5, -0.5, 0.0)]}
        moved.append(run(pm.Muon(params, 0.05, backend=backend, **options), params, 1))
    assert max(map(error, *moved)) < 1.5e-2


def test_a_matrix_of_zeros_has_no_radius_and_steps_by_its_rule():
    params, twins = ([torch.zeros(8, 8, requires_grad=True)] for _ in range(2))
    moved = run(pm.Muon(params, 0.05, hyperball=True), params, 3)
    assert error(*moved, *run(pm.Muon(twins, 0.05, 0.0), twins, 3)) < 1e-5


def test_hyperball_is_a_groups_option_that_spares_other_tensors_and_is_saved():
    params = parameters((8, 8), (8,), (8, 8))
    optimizer = pm.Muon([{"params": params[:2], "hyperball": True}, {"params": params[2:]}], 0.1)
    assert [row.weight_decay for row in optimizer.plan()] == [0.0, 0.1, 0.1]
    norms = [param.norm().item() for param in params]
    run(optimizer, params, 1)
    resumed = pm.Muon([{"params": params[:2]}, {"params": params[2:]}])
    resumed.load_state_dict(optimizer.state_dict())
    params[0].data *= 2  # The radius is the saved one, and not the present norm.
    run(resumed, params, 1)
    is_kept = [p.norm().item() == pytest.approx(n) for p, n in zip(params, norms, strict=True)]
    assert is_kept == [True, False, False]


def test_muown_lets_a_row_of_zeros_grow_and_keeps_a_rescaling_of_the_weights():
    params = parameters((8, 16))
    params[0].data[0] = 0.0
    optimizer = pm.Muon(params, 0.01, rule="muown")
    run(optimizer, params, 3)
    assert 0.003 < params[0][0].norm() < 0.03
    params[0].data[1:] *= 0.5  # as QK-clip would
    before = params[0].norm(dim=1)
    run(optimizer, params, [3])
    assert (params[0].norm(dim=1) - before).abs().max() < 0.015


@pytest.mark.parametrize("options", [{"hyperball": True}, {"rule": pm.rules.Muown((0.0, 0.0))}])
def test_weights_that_are_loaded_after_torchs_empty_step_set_the_norms(options):
    results = []
    for asks_for_state in True, False:
        torch.manual_seed(0)
        layer = torch.nn.Linear(16, 8, bias=False)
        optimizer = pm.Muon(layer.parameters(), 0.01, **options)
        if asks_for_state:
            get_optimizer_state_dict(layer, optimizer)
        layer.load_state_dict({"weight": torch.randn(8, 16)})
        layer.weight.grad = torch.randn(8, 16)
        optimizer.step()
        results.append(layer.weight)
    torch.testing.assert_close(*results)
