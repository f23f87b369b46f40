"""With and without offload, the same settings give the same weights."""

import copy
import gc
import io
import math

import pytest
import torch
from optim.offload.offload_runs import (
    assert_same_weights,
    build,
    loss_of,
    optimizer_for,
    rounding,
    train,
)
from optim.rules_for_tests import RULES

import polarmesh as pm
from polarmesh.optim.offload.offloaded_gradient import OffloadedGradient
from polarmesh.optim.tensors import host_memory

on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
both_modes = pytest.mark.parametrize("offload", ["state", "all"])


def spoil_one_matrix(step, model):
    if step == 1:
        model.fused.weight.grad[20, 3] = math.inf


@on_each_device
@pytest.mark.parametrize("bits", [32, 16, 8])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_and_width(rule, bits, device):
    options = {"rule": RULES[rule], "state_bits": bits, "backend": "torch"}
    runs = [build(device, torch.bfloat16, offload=mode, **options) for mode in ("all", None)]

    for model, optimizer in runs:
        train(model, optimizer, range(2))

    assert_same_weights(runs[0][0], runs[1][0])
    states = (optimizer.state_dict()["state"] for _, optimizer in runs)
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("bits", [pytest.param(16, marks=pytest.mark.gpu), 8])
def test_on_the_kernels(bits, kernel_device):
    options = {"state_bits": bits, "backend": "triton", "ns_steps": 1}
    steps = range(2 if kernel_device == "cpu" else 5)
    runs = [build(kernel_device, torch.bfloat16, offload=m, **options) for m in ("all", None)]

    for model, optimizer in runs:
        train(model, optimizer, steps)

    assert_same_weights(runs[0][0], runs[1][0])


@on_each_device
@both_modes
def test_clipping_skipping_and_statistics(offload, device):
    options = {"max_grad_norm": 0.05, "track_stats": True}
    (model, optimizer), (twin, reference) = (
        build(device, offload=m, **options) for m in (offload, None)
    )

    for step in range(4):
        train(model, optimizer, [step], before_step=spoil_one_matrix)
        train(twin, reference, [step], before_step=spoil_one_matrix)
        assert reference.grad_norm > 0.1
        torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm, rtol=1e-3, atol=0)
        torch.testing.assert_close(
            optimizer.stats(), reference.stats(), rtol=1e-2, atol=0, equal_nan=True
        )

    assert optimizer.skipped_steps() == {"fused": 1}
    assert_same_weights(model, twin, rounding(device))


@both_modes
def test_a_gradient_whose_squares_overflow_is_clipped(offload):
    runs = [build(offload=mode, max_grad_norm=1.0) for mode in (offload, None)]

    for run in runs:
        train(*run, [0], before_step=lambda _, model: model.experts.grad[0].fill_(1e25))

    torch.testing.assert_close(runs[0][1].grad_norm, torch.tensor(16e25))
    assert_same_weights(runs[0][0], runs[1][0], rounding("cpu"))


@on_each_device
@pytest.mark.parametrize("fused_unscale", [False, True])
def test_grad_scaler_with_an_overflow(fused_unscale, device):
    options = {"fused_unscale": fused_unscale, "max_grad_norm": 0.05}
    runs = [build(device, offload=mode, **options) for mode in ("all", None)]

    for model, optimizer in runs:
        scaler = torch.amp.GradScaler(device, init_scale=1024.0)
        for step in range(3):
            optimizer.zero_grad()
            for part in range(2):
                scaler.scale(
                    loss_of(model, step + part) * (math.inf if step == 1 else 1)
                ).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512

    assert_same_weights(runs[0][0], runs[1][0], rounding(device))
    torch.testing.assert_close(
        *(model.experts.grad.clone() for model, _ in runs), rtol=0, atol=1e-3
    )
    torch.testing.assert_close(*(optimizer.grad_norm for _, optimizer in runs), rtol=1e-3, atol=0)


@on_each_device
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(("first", "then"), [("all", None), (None, "state"), ("state", "all")])
def test_a_run_resumes_with_any_offload(first, then, bits, device):
    options = {"device": device, "dtype": torch.bfloat16, "backend": "torch"}
    twin, reference = build(**options, state_bits=bits)
    train(twin, reference, [0, 2, 4])
    model, optimizer = build(**options, state_bits=bits, offload=first)
    train(model, optimizer, [0, 2])
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))

    model, optimizer = build(**options, offload=then)
    optimizer.load_state_dict(state)
    model.load_state_dict(weights)
    train(model, optimizer, [4])

    assert_same_weights(model, twin)


@on_each_device
def test_options_and_parameters_change_during_a_run(device):
    runs = [build(device, torch.bfloat16, backend="torch") for _ in range(2)]

    for step, offload in enumerate(["all", "all", "state", None, "all"]):
        runs[0][1].offload = offload
        for model, optimizer in runs:
            model.experts.requires_grad_(step > 0)
            optimizer.param_groups[0]["state_bits"] = 16 if step < 1 else 8
            optimizer.param_groups[1]["rule"] = "muon" if step < 2 else "normuon"
            train(model, optimizer, [2 * step])

    assert_same_weights(runs[0][0], runs[1][0])


def test_a_copy_of_the_optimizer_offloads_too():
    model, optimizer = build(offload="all")
    train(model, optimizer, [0])

    twin, copied = copy.deepcopy((model, optimizer))
    train(model, optimizer, [1])
    train(twin, copied, [1])

    assert isinstance(twin.experts.grad, OffloadedGradient)
    assert_same_weights(model, twin)


def test_another_optimizer_can_take_over():
    model, first = build(offload="all")
    twin, reference = build()

    train(model, optimizer_for(model), range(2))
    train(twin, reference, range(2))
    assert_same_weights(model, twin, rounding("cpu"))
    del first
    gc.collect()
    model.zero_grad()
    loss_of(model, 0).backward()

    assert type(model.experts.grad) is torch.Tensor


@pytest.mark.gpu
@both_modes
def test_only_the_weights_stay_on_the_gpu(offload):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1024, 1024, bias=False) for _ in range(64)]
    model, weights = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16), 64 * 2**21
    x = torch.randn(256, 1024, device="cuda", dtype=torch.bfloat16)
    model(x).float().norm().backward()  # cuBLAS keeps a workspace from now on.
    model.zero_grad()
    before = torch.cuda.memory_allocated()
    optimizer = pm.Muon(model.parameters(), 0.02, offload=offload)

    for _ in range(3):
        optimizer.zero_grad()
        model(x).float().norm().backward()
        optimizer.step()

    assert torch.cuda.memory_allocated() - before < weights * (0.4 if offload == "all" else 1.4)
    assert optimizer.state[layers[0].weight]["momentum_buffer"].is_pinned()


@pytest.mark.gpu
def test_a_step_in_the_users_graph_is_refused():
    model, optimizer = build("cuda", offload="state")
    train(model, optimizer, [1])

    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        model.experts.grad.add_(1)
        with pytest.raises(RuntimeError, match="outside the graph, or leave offload off"):
            optimizer.step()


def test_the_plan_has_the_bytes_in_each_place():
    plans = {
        mode: build(dtype=torch.bfloat16, offload=mode)[1].plan() for mode in (None, "state", "all")
    }
    adamw, muon = 40 * 16 + 48, 3 * 48 * 16 + 35
    large, gradients = 6 * adamw + 4 * muon, 2 * (adamw + muon)

    assert [plan.host_bytes for plan in plans.values()] == [0, large, large + gradients]
    assert {plan.host_bytes + plan.device_bytes for plan in plans.values()} == {
        plans[None].state_bytes[0] + gradients
    }
    assert f"{large:,} on the host" in repr(plans["state"])


def test_too_little_host_memory_is_an_error_at_the_start(monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 3 * 2**30)
    weights = torch.nn.Parameter(torch.empty(2**15, 2**15, device="meta", dtype=torch.bfloat16))

    with pytest.raises(pm.PolarmeshError, match=r"needs 6\.0 GiB .* and 3\.0 GiB is available"):
        pm.Muon([weights], offload="all")
    pm.Muon([weights], offload="state", state_bits=8)


def test_a_cgroups_limit_counts(monkeypatch, tmp_path):
    files = {"memory.max": "9000", "memory.current": "5000"}
    for name, text in (files | {"memory.stat": "active_file 100\ninactive_file 200"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(
        host_memory, "_cgroups", lambda: [(tmp_path, host_memory._CGROUP_FILES[""])]
    )

    assert host_memory.available_bytes() == 4300


@pytest.mark.parametrize("value", [True, "gradients", "cpu"])
def test_an_unknown_offload_is_refused(value):
    with pytest.raises(ValueError, match="pass None, 'state' or 'all'"):
        build(offload=value)
