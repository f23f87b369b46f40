"""Narrow state: its size, its accuracy, and moving between widths."""

import itertools

import pytest
import torch
from matrices import error
from optim_helpers import parameters, run
from torch.utils._python_dispatch import TorchDispatchMode

import polarmesh as pm
from polarmesh.bench.muon.links import HostLink
from polarmesh.bench.muon.network import Network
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
    assert held == optimizer.plan().state_bytes[0] == each * param.numel() + 8  # and two counters


@pytest.mark.parametrize(("bits", "distance"), [(16, 4e-3), (8, 2e-2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_narrow_run_follows_the_wide_one(path, bits, distance, dtype):
    moved = []
    for width in bits, 32:
        params = parameters((16, 40), (13, 21), (200,), device=path.device, dtype=dtype)
        optimizer = pm.Muon(params, 2e-3, backend=path.backend, state_bits=width)
        visible = run(optimizer, params, 4)
        state = optimizer.state_dict()["state"]
        moved.append(
            [
                moves.cpu() + state[k].get("residual", torch.zeros(())).cpu()
                for k, moves in enumerate(visible)
            ]
        )
    assert max(map(error, *moved)) < distance + path.rounding


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_skipped_step_changes_no_narrow_value(bits, dtype):
    params = parameters((64, 100), (5000,), dtype=dtype)
    run(optimizer := pm.Muon(params, state_bits=bits), params, 2)

    def values():
        state = optimizer.state_dict()["state"].values()
        return [
            t.clone() for t in (*params, *(t for each in state for t in each.values())) if t.ndim
        ]

    before = values()
    run(optimizer, params, 3, scale=torch.nan)
    torch.testing.assert_close(values(), before, rtol=0, atol=0)


@pytest.mark.parametrize("rule", ["adamw", "lion"])
def test_a_narrow_step_of_a_large_tensor_makes_no_wide_copy_of_it(rule):
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                self.nbytes = max(self.nbytes, result.nbytes)
            return result

    params = parameters((1024, 1024), dtype=torch.bfloat16)
    params[0].grad = params[0].detach().clone()
    optimizer = pm.Muon(params, rule=rule, state_bits=8)
    with Largest() as largest:
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step()
    assert 0 < largest.nbytes <= params[0].nbytes / 4


@pytest.mark.gpu
def test_saving_and_loading_8_bit_state_take_little_of_the_gpus_memory():
    params = parameters(*[(4096, 4096)] * 16, device="cuda", dtype=torch.bfloat16)
    run(optimizer := pm.Muon(params, state_bits=8), params, 1)
    copies = [torch.nn.Parameter(param.detach().clone()) for param in params]
    resumed, state_bytes = pm.Muon(copies), optimizer.plan().state_bytes[0]
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    saved = optimizer.state_dict()
    assert torch.cuda.max_memory_allocated() - start < state_bytes / 4
    resumed.load_state_dict(saved)
    assert torch.cuda.max_memory_allocated() - start < state_bytes
    for param, twin in zip(params, copies, strict=True):
        twin.grad = param.grad
    optimizer.step(), resumed.step()
    assert all(map(torch.equal, params, copies))


@pytest.mark.parametrize("length", [9, 18, 27, 40])
@pytest.mark.parametrize("rank", [0, 1])
def test_8_bit_state_is_never_taken_for_that_of_another_share(length, rank):
    """A share and the whole may fill as many blocks, or the share's bytes be the whole's length."""
    params = parameters((length,), dtype=torch.bfloat16)
    with Network(cpu := torch.device("cpu"), HostLink(None)).as_rank(rank, 2):
        comm = pm.Communicator.from_process_group(check=False, device=cpu)
        run(optimizer := pm.Muon(params, comm=comm, state_bits=8), params, 1)
        whole = optimizer.state_dict()["state"][0]
        optimizer.shard_state = True
        for key in "exp_avg", "exp_avg_sq", "residual":
            share = optimizer.state_dict()["state"][0][key]
            assert 0 < len(share.part) < length
            assert torch.equal(share.part, whole[key][share.start :][: len(share.part)])
        run(optimizer, params, 2)
        assert optimizer.state_dict()["state"][0]["step"] == 3


KINDS = "momentum", "relative", "signed", "squares", "residual"


def encoded(kind, bits, weights):
    """Empty. A relative one goes with squares of the weights' own sizes."""
    squares = None
    if kind == "relative":
        squares = encoded("squares", bits, weights)
        squares.encode(weights.float().abs())
    stored = encodings.zeros(kind, encodings.stored_dtype(bits, weights), weights)
    return encodings.Encoded(stored, kind, weights, squares)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bits", [16, 8])
def test_narrow_values_encode_to_themselves_in_a_step_and_from_a_checkpoint(kind, bits):
    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-36, 36, 501)[:, None]
    weights = (sizes * torch.randn(501, 32, generator=generator)).bfloat16()
    values = weights.float() * torch.randn(501, 32, generator=generator) * 2.0**-11
    values = values.abs() if kind == "squares" else values
    tensor = encoded(kind, bits, weights)
    tensor.encode(values, torch.tensor(3.0))
    once, weights_then = tensor.decoded(), weights.clone()

    tensor.encode(once.bfloat16())
    assert torch.equal(tensor.decoded(), once)
    tensor.encode(once, torch.tensor(4.0))
    assert torch.equal(tensor.decoded()[60:], once[60:])  # The first are all but subnormal.
    assert torch.equal(weights[60:], weights_then[60:])
    if kind != "residual":
        assert error((once / sizes)[60:], (values / sizes)[60:]) < (0.08 if bits == 8 else 0.005)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_errors_of_repeated_rounding_cancel(kind, bits, dtype):
    generator = torch.Generator().manual_seed(0)
    whole = torch.randn(8, 48, generator=generator)
    if kind == "residual":  # Around 1 the weights' spacing changes.
        whole[0] = 1 + torch.linspace(-0.6, 0.6, 48) * torch.finfo(dtype).eps
    values = whole - whole.to(dtype) if kind == "residual" else whole
    values, errors = values.abs() if kind == "squares" else values, []
    for count in torch.arange(144.0):
        weights = whole.to(dtype)
        (tensor := encoded(kind, bits, weights)).encode(values, count)
        errors.append(weights.double() - whole.to(dtype) + tensor.decoded() - values)
    errors = torch.stack(errors)
    # Rounding to nearest would give 1, and random rounding a twelfth.
    assert errors.mean(0).norm() < 0.04 * errors.norm() / 12


@pytest.mark.parametrize("rule", ["muon", "adamw", "lion"])
@pytest.mark.parametrize("bits", [16, 8])
def test_working_in_slices_changes_nothing(rule, bits, monkeypatch):
    ends = []
    for size in 2**17, 100:
        monkeypatch.setattr(encodings, "_SLICE_ON_CPU", size)
        params = parameters((50, 13), (333,), (), dtype=torch.bfloat16)
        run(optimizer := pm.Muon(params, rule=rule, state_bits=bits), params, 3)
        ends.append((params, optimizer.state_dict()["state"]))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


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


@pytest.mark.parametrize(("bits", "dtype"), [(16, "bfloat16"), (8, "bfloat16"), (8, "float16")])
def test_the_kernels_store_what_torch_does(kernel_device, bits, dtype):
    states, true_weights = [], []
    for backend in "triton", "torch":
        params = parameters(
            (8, 64), (300,), (70,), device=kernel_device, dtype=getattr(torch, dtype)
        )
        options = {"split": 2, "lr": 0.0}, {}, {"rule": "lion"}
        groups = [{"params": [param], **more} for param, more in zip(params, options, strict=True)]
        run(optimizer := pm.Muon(groups, backend=backend, state_bits=bits), params, 2)
        found = [{"weights": p, **optimizer.state[p]} for p in params]
        states.append(
            [t for each in found for key, t in each.items() if t.ndim and key != "residual"]
        )
        saved = optimizer.state_dict()["state"].values()
        residuals = torch.cat([state["residual"].flatten().cpu() for state in saved])
        true_weights.append(
            torch.cat([p.detach().flatten().cpu() for p in params]).double() + residuals
        )
    assert len(states[0]) == 7
    for ours, theirs in zip(*states, strict=True):
        assert (ours != theirs).float().mean() < 0.02  # fp32's own rounding can tip a code
    # A residual's last place is as few as 32 of fp32's, so a GPU's fused multiply-add tips it too.
    ours, theirs = true_weights
    last_places = theirs.abs().clamp(min=0.01) * torch.finfo(params[0].dtype).eps / 256
    assert ((ours - theirs).abs() > last_places).float().mean() < 0.02
    if kernel_device == "cpu":
        assert (ours != theirs).float().mean() < 0.02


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
