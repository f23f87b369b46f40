"""What a step must not do: wait, plan again, or keep memory."""

import gc

import pytest
import torch
from matrices import error
from optim_helpers import give_gradients, parameters, run

import polarmesh as pm
from polarmesh.ortho.planning import planner

SHAPES = (64, 64), (64, 256), (256, 64), (2, 32, 48), (64,)


@pytest.fixture
def graphs(kernel_device, monkeypatch):
    """The members of each graph that the fused step has built."""
    from polarmesh.optim.step.fused import local

    built, build = [], local.FusedLocal.arrange

    def recording(step, members, *others):
        built.append(len(members))
        return build(step, members, *others)

    monkeypatch.setattr(local.FusedLocal, "arrange", recording)
    monkeypatch.setattr(local, "MAX_STEPS_WITHOUT_GRAD", 2)
    return built


def test_the_graph_is_rebuilt_only_when_its_parameters_change(kernel_device, graphs):
    params = parameters((16, 16), (16, 16), (8,), device=kernel_device)
    optimizer = pm.Muon(params, backend="triton")
    for step, count in enumerate([2, 3, 1, 3, 1, 1, 1, 1]):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9
        run(optimizer, params[:count], [step])
    assert graphs == [2, 3, 1]


def test_thousands_of_steps_keep_nothing_and_plan_nothing():
    params = parameters((8, 12), (5,))
    optimizer = pm.Muon(params)

    def count():
        gc.collect()
        return sum(
            type(o) is torch.Tensor for o in gc.get_objects()
        ), planner.plan.cache_info().misses

    run(optimizer, params, 3)
    before = count()
    run(optimizer, params, 2000)
    assert count() == before


@pytest.mark.gpu
def test_thousands_of_steps_on_the_gpu(graphs):
    params = parameters(*SHAPES, device="cuda")
    optimizer = pm.Muon(params)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=3001)
    for step in range(3000):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
        scheduler.step()
        if step == 10:
            allocated = torch.cuda.memory_allocated()
    assert torch.cuda.memory_allocated() <= allocated
    assert graphs == [len(SHAPES)]
    assert all(param.isfinite().all() for param in params)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_step_never_waits_and_the_host_may_run_ahead(backend):
    # The driver queues about 1,000 launches, and the torch path makes over 100 for each shape.
    shapes = SHAPES if backend == "triton" else SHAPES[2:]

    def train(hold_up):
        params = parameters(*shapes, device="cuda")
        optimizer, scaler = (
            pm.Muon(params, backend=backend, fused_unscale=True),
            torch.amp.GradScaler(),
        )
        scaler.scale(params[0])
        gradients = []
        for step in range(6):
            give_gradients(params, step)
            gradients.append([param.grad for param in params])
        for step, of_step in enumerate(gradients):
            if step == 3 and hold_up:
                torch.cuda._sleep(2 * 10**9)
                (held := torch.cuda.Event()).record()
            for param, gradient in zip(params, of_step, strict=True):
                param.grad = gradient
            optimizer.param_groups[0]["lr"] = 0.01 * (step + 1)
            if step % 2:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            if step == 4 and hold_up:
                assert not held.query()
        return params

    torch.cuda.synchronize()
    expected = train(hold_up=False)
    assert all(map(torch.equal, train(hold_up=True), expected))


@pytest.mark.gpu
def test_many_large_matrices_agree_with_the_torch_path():
    shapes = [(768, 768)] * 9 + [(3072, 768), (768, 3072), (1000, 1500), (2048, 2048), (5000,)] * 2
    ours, twins = (parameters(*shapes, device="cuda") for _ in range(2))
    moved = run(pm.Muon(ours, 0.1), ours, 4), run(pm.Muon(twins, 0.1, backend="torch"), twins, 4)
    assert max(map(error, *moved)) < 1e-2


@pytest.mark.gpu
def test_inside_a_users_cuda_graph_it_is_the_same_step():
    params, twins = (parameters(*SHAPES, device="cuda") for _ in range(2))
    lr, twin_lr = (torch.tensor(0.1, device="cuda") for _ in range(2))
    optimizer, reference = pm.Muon(params, lr, backend="triton"), pm.Muon(twins, twin_lr)
    run(optimizer, params, 2), run(reference, twins, 2)
    captured = [param.grad for param in params]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for step in range(2, 6):
        lr.mul_(0.5), twin_lr.mul_(0.5)
        run(reference, twins, [step])
        if step == 3:  # an ordinary step in between, on other gradients, disturbs nothing
            run(optimizer, params, [step])
            continue
        torch._foreach_copy_(captured, [twin.grad for twin in twins])
        graph.replay()
    assert all(map(torch.equal, params, twins))


@pytest.mark.gpu
def test_a_first_step_is_not_captured():
    params = parameters(*SHAPES, device="cuda")
    give_gradients(params, 0)
    optimizer = pm.Muon(params)
    with (
        pytest.raises(RuntimeError, match="take a step before"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        params[0].grad.mul_(1.0), optimizer.step()
