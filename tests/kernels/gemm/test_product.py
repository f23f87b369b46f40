from dataclasses import replace

import pytest
import torch
from matrices import error

import polarmesh as pm

pytest.importorskip("triton")

from polarmesh.kernels.gemm import tiling
from polarmesh.kernels.gemm.calls import Combination, product_call
from polarmesh.ortho.backends import branches, triton_path, workspace
from polarmesh.ortho.planning.planner import kernel_plan


@pytest.fixture(params=["pointers", "tma", "wide"])
def gpu(request, kernel_device, monkeypatch):
    capability = 80 if request.param == "pointers" else 90
    if capability > tiling.gpu_of(torch.device(kernel_device)).capability:
        pytest.skip("needs Hopper")
    if request.param == "wide":  # otherwise only for matrices too large to interpret
        monkeypatch.setattr(tiling, "_PAIRED", tiling._WIDE)
    torch.manual_seed(0)
    return tiling.Gpu(capability, multiprocessors=3, runs_gluon=False)


def check(out, exact):
    """As good as the library's product, which also rounds once, to within a tenth."""
    assert error(out, exact) <= 1.1 * error(exact.half(), exact)


def poisoned(*shape, device):
    return torch.full(shape, torch.nan, dtype=torch.float16, device=device)


@pytest.mark.parametrize(("side", "depth"), [(16, 48), (144, 80), (400, 64)])
@pytest.mark.parametrize("tall", [False, True])
def test_gram(gpu, kernel_device, side, depth, tall):
    x = torch.randn(2, *((depth, side) if tall else (side, depth)), device=kernel_device).half()
    left, out = x.mT if tall else x, poisoned(2, side, side, device=kernel_device)
    product_call(gpu, left, left.mT, [], [Combination(out, 0.5)], triangular=True)()
    check(out, 0.5 * left.double() @ left.double().mT)


@pytest.mark.parametrize("side", [48, 272])
def test_addends_identity_and_twin(gpu, kernel_device, side):
    a, b, c = (m + m.mT for m in torch.randn(3, 2, side, side, device=kernel_device).half())
    out, twin, third = poisoned(3, 2, side, side, device=kernel_device)
    pair = [Combination(out, 0.1, (2.0, -3.0)), Combination(twin, -0.2, (1.0, 0.5))]
    product_call(gpu, a, a.mT, [a, b], pair, triangular=True)()
    single = [Combination(third, 0.1, (1.0, 2.0, 3.0), identity=40.0)]
    product_call(gpu, a, a.mT, [a, b, c], single, triangular=True)()
    a, b, c = a.double(), b.double(), c.double()
    check(out, 0.1 * a @ a + 2 * a - 3 * b)
    check(twin, -0.2 * a @ a + a + 0.5 * b)
    check(third, 0.1 * a @ a + a + 2 * b + 3 * c + 40 * torch.eye(side, device=kernel_device))


@pytest.mark.parametrize(("rows", "cols"), [(16, 80), (144, 304), (2320, 144)])
def test_full_product(gpu, kernel_device, rows, cols):
    left = torch.randn(2, rows, 96, device=kernel_device).half()
    right = torch.randn(2, 96, cols, device=kernel_device).half()
    out = poisoned(2, rows, cols, device=kernel_device)
    product_call(gpu, left, right, [], [Combination(out, 1.0)], triangular=False)()
    check(out, left.double() @ right.double())


def test_the_tiles_for_an_idle_gpu(kernel_device):
    idle = replace(tiling.gpu_of(torch.device(kernel_device)), multiprocessors=132)
    x = torch.randn(1, 80, 528, device=kernel_device).half()
    out = poisoned(1, 80, 80, device=kernel_device)
    launch = product_call(idle, x, x.mT, [], [Combination(out, 1.0)], triangular=False)
    launch()
    assert launch.arguments["step"] == (128 if idle.roomy else 64)
    check(out, x.double() @ x.double().mT)


def test_a_long_sum_is_taken_in_runs(gpu, kernel_device, monkeypatch):
    monkeypatch.setattr(tiling, "LONG_SUM", 128)
    monkeypatch.setattr(tiling, "_RUN", 2)
    x = torch.randn(1, 80, 336, device=kernel_device).half()
    out = poisoned(1, 80, 80, device=kernel_device)
    product_call(gpu, x, x.mT, [], [Combination(out, 1.0)], triangular=True)()
    check(out, x.double() @ x.double().mT)


@pytest.mark.parametrize("shape", [(3, 131, 150), (3, 530, 70)])
def test_the_whole_iteration_in_several_batches(gpu, kernel_device, monkeypatch, shape):
    monkeypatch.setattr(triton_path, "gpu_of", lambda device: gpu)
    monkeypatch.setattr(branches, "_BRANCH_BYTES", 2**18)
    monkeypatch.setattr(branches, "_BRANCHES", 2)
    triton_path._recipe.cache_clear()
    triton_path._kept_graph.cache_clear()
    x = torch.randn(shape, device=kernel_device)
    assert error(pm.orthogonalize(x, backend="triton"), pm.orthogonalize(x.double())) < 1e-2


def test_offsets_past_two_to_the_31(kernel_device):
    """Three small matrices far apart. On a CPU, the pages between them are never touched."""
    x = torch.empty(2**31 + 2**20, dtype=torch.float16, device=kernel_device)
    batch = x.as_strided((3, 16, 32), (2**30 + 64, 32, 1)).normal_()
    rows = x.as_strided((3, 32), (2**30 + 64, 1))
    for view in (batch, rows):
        assert (
            error(pm.orthogonalize(view, backend="triton"), pm.orthogonalize(view.double())) < 1e-2
        )


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize(
    ("shape", "count", "lanes"),
    [((768, 768), 200, 4), ((4096, 14336), 9, 2), ((8192, 28672), 5, 1)],
)
def test_every_matrix_gets_one_lane_within_the_memory_limit(shape, count, lanes, chained):
    plan = kernel_plan(pm.Schedule.named("default"), shape)
    layout = workspace.layout_of(plan, shape, False, chained)
    found = branches.spread([(layout, count)], tiling.Gpu(90, 132))
    dealt = [b.start + k for branch in found for b in branch.batches for k in range(b.size)]
    assert sorted(dealt) == list(range(count))
    assert len(found) == (min(2, lanes) if chained else lanes)
    assert sum(branch.elements for branch in found) <= max(2**29, layout.elements)


@pytest.mark.parametrize(
    ("kinds", "mib"),
    [
        ({(1024, 1024): 96, (64, 2048): 2048}, 512),
        ({(2048, 2048): 64, (768, 3072): 1, (3072, 768): 1, (300, 500): 9, (16, 99): 5}, 512),
        ({(128, 16384): 128}, 512),
        ({(2048, 2048): 32, (512, 2048): 32, (8192, 2048): 32, (2048, 8192): 16}, 512),
        ({(4096, 14336): 32, (64, 4096): 1024, (1024, 151936): 2, (768, 768): 4}, 1024),
    ],
)
@pytest.mark.parametrize("name", ["default", "fast"])
def test_the_chain_and_the_other_lanes_share_one_limit(monkeypatch, kinds, mib, name):
    hopper, schedule = tiling.Gpu(90, 132), pm.Schedule.named(name)
    monkeypatch.setattr(triton_path, "gpu_of", lambda device: hopper)
    layouts = [
        (triton_path.layout_for(kernel_plan(schedule, shape), shape, count, hopper), count)
        for shape, count in kinds.items()
    ]
    found = branches.spread(layouts, hopper)
    dealt = [
        (b.kind, b.start + k) for branch in found for b in branch.batches for k in range(b.size)
    ]
    assert sorted(dealt) == [(i, k) for i, count in enumerate(kinds.values()) for k in range(count)]
    assert 2 * sum(branch.elements for branch in found) <= mib * 2**20
