"""Narrow state: its size, its accuracy, and moving between widths."""

import itertools

import pytest
import torch
from matrices import error
from optim_helpers import give_gradients, parameters, run

import polarmesh as pm
from polarmesh.optim.state import encodings

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


@pytest.mark.parametrize(
    ("dtype", "bits", "each"),
    [
        (torch.float32, 16, 2),
        (torch.float32, 8, 1.125),
        (torch.bfloat16, 16, 4),
        (torch.bfloat16, 8, 2.125),
    ],
)
def test_the_bytes_for_each_weight(path, dtype, bits, each):
    (param,) = params = parameters((16, 32), device=path.device, dtype=dtype)
    optimizer = pm.Muon(params, backend=path.backend, state_bits=bits)
    run(optimizer, params, 1)
    held = sum(tensor.untyped_storage().nbytes() for tensor in optimizer.state[param].values())
    assert held == optimizer.plan().state_bytes[0] == each * param.numel() + 4  # and one counter


@pytest.mark.parametrize(("bits", "distance"), [(16, 4e-3), (8, 2e-2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_narrow_run_follows_the_wide_one(path, bits, distance, dtype):
    moved = []
    for width in bits, 32:
        params = parameters((16, 40), (13, 21), (200,), device=path.device, dtype=dtype)
        optimizer = pm.Muon(params, 2e-3, backend=path.backend, state_bits=width)
        visible = run(optimizer, params, 4)
        state = optimizer.state_dict()["state"]
        moved.append([own + state[k].get("residual", 0) for k, own in enumerate(visible)])
    assert max(map(error, *moved)) < distance + path.rounding


@pytest.mark.parametrize("kind", ["signed", "squares", "residual"])
@pytest.mark.parametrize("bits", [16, 8])
def test_a_narrow_value_is_exact_in_bf16_and_encodes_to_itself(kind, bits):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-36, 36, 501)[:, None]
    weights = (sizes * torch.randn(501, 24, generator=generator)).bfloat16()
    value = weights.float() * torch.randn(501, 24, generator=generator) * 2.0**-11
    value = value.abs() if kind == "squares" else value

    def through(values):
        room = encodings.zeros(encodings.stored_dtype(kind, bits, weights), weights)
        return encodings.decode(
            encodings.encode(values, room, kind, weights, torch.tensor(3)), kind, weights
        )

    once = through(value)
    assert torch.equal(through(once), once)
    assert torch.equal(once.bfloat16().float(), once)
    assert error((once / sizes)[60:], (value / sizes)[60:]) < (0.08 if bits == 8 else 0.005)


@pytest.mark.parametrize(("bits", "spread"), [(16, 0.02), (8, 0.06)])
def test_adamws_second_moment_does_not_stall(bits, spread):
    """At 0.999 a step changes it by less than half of its last place."""
    params = parameters((256,))
    optimizer, variances = pm.Muon(params, state_bits=bits), []
    for scale, steps in (30.0, 1), (0.0, 700):
        run(optimizer, params, steps, scale)
        variances.append(optimizer.state_dict()["state"][0]["exp_avg_sq"].double())
    ratios = (variances[1] / variances[0])[variances[0] > 0.1] / 0.999**700
    assert error(ratios, torch.ones_like(ratios)) < spread  # stalled, they would be 2


def test_the_kernels_store_what_torch_does(kernel_device):
    states = []
    for backend in "triton", "torch":
        params = parameters((8, 64), (300,), device=kernel_device)
        optimizer = pm.Muon(params, backend=backend, state_bits=8)
        give_gradients(params, 0)
        optimizer.step()
        states.append(
            [own for p in params for own in optimizer.state[p].values() if own.dtype == torch.uint8]
        )
    assert len(states[0]) == 3
    for ours, theirs in zip(*states, strict=True):
        assert (ours != theirs).float().mean() < 0.02  # fp32's own rounding can tip a code


@pytest.mark.parametrize(("saver", "loader"), list(itertools.permutations([32, 16, 8], 2)))
def test_state_of_any_width_loads_as_any_other(saver, loader):
    params = parameters((16, 24), (40,), dtype=torch.bfloat16)
    first = pm.Muon(params, 0.01, state_bits=saver)
    run(first, params, 3)
    copies = [torch.nn.Parameter(param.detach().clone()) for param in params]
    second = pm.Muon(copies, state_bits=loader)
    second.load_state_dict(first.state_dict())
    assert second.param_groups[0]["state_bits"] == loader
    run(first, params, [3]), run(second, copies, [3])
    assert second.state[copies[0]]["momentum_buffer"].itemsize == loader // 8
    states = [
        [own.state_dict()["state"][k][key] for own in (first, second)]
        for k, key in enumerate(["momentum_buffer", "exp_avg"])
    ]
    assert max(error(*pair) for pair in states) < 2e-2


def test_the_width_is_a_group_option_and_can_change():
    params = parameters((8, 8), (8, 8))
    optimizer = pm.Muon(
        [{"params": params[:1], "state_bits": 8}, {"params": params[1:]}], state_bits=16
    )
    for widths in [1, 2], [4, 2]:
        run(optimizer, params, 1)
        assert [optimizer.state[p]["momentum_buffer"].itemsize for p in params] == widths
        optimizer.param_groups[0]["state_bits"] = 32
