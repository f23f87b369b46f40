"""The chain, on a Hopper GPU or else in the stand-in for Gluon."""

import deflating
import pytest
import torch
from matrices import error
from optim_helpers import give_gradients, parameters

import polarmesh as pm

pytest.importorskip("triton")

import gluon_stand_in

from polarmesh.kernels.chain import kernel, sizes
from polarmesh.kernels.gemm import tiling
from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.update import calls
from polarmesh.ortho.backends import triton_path
from polarmesh.ortho.backends.strips import orthogonalize_strips
from polarmesh.ortho.backends.torch_path import normalise
from polarmesh.ortho.backends.torch_path import run as run_program
from polarmesh.ortho.planning.planner import kernel_plan
from polarmesh.ortho.schedule import as_schedule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter

# The shortest program with a twin, three addends and a second X.
SHORT = pm.Schedule([pm.Schedule.named("default").forms[0][-1], (1.5, -0.4, -0.1)])

# Each is compiled on its own. The stand-in treats them all alike, so a CPU runs only two.
every_binary = pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.float32, (2, 136, 200)),
        (torch.bfloat16, (2, 131, 77)),
        pytest.param(torch.float32, (2, 391, 277), marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, (2, 392, 456), marks=pytest.mark.gpu),
        pytest.param(torch.float16, (2, 456, 392), marks=pytest.mark.gpu),
        pytest.param(torch.float16, (2, 277, 391), marks=pytest.mark.gpu),
    ],
)


@pytest.fixture
def chains(kernel_device, monkeypatch):
    """Makes the chain take batches however small, and lists its launches."""
    if tiling.gpu_of(torch.device(kernel_device)).capability != 90:
        pytest.skip("needs Hopper")
    launches, launch_for_real = [], KernelCall.__call__

    def launch(self):
        if self.kernel is kernel.chain:
            launches.append(self)
            if kernel_device == "cpu":
                return gluon_stand_in.run(self, seed=len(launches))
        return launch_for_real(self)

    def scratch(x, elements, allocate=triton_path.scratch_for):
        return allocate(x, elements).fill_(-1)  # NaNs, to show any read of what was never written

    monkeypatch.setattr(KernelCall, "__call__", launch)
    monkeypatch.setattr(sizes, "suits", lambda *arguments: True)
    monkeypatch.setattr(triton_path, "scratch_for", scratch)
    torch.manual_seed(0)
    triton_path._recipe.cache_clear()
    triton_path._kept_graph.cache_clear()
    yield launches
    triton_path._recipe.cache_clear()


@pytest.mark.parametrize(
    ("shape", "schedule"),
    [
        ((3, 100, 136), "default"),
        ((1, 130, 900), "default"),
        ((2, 330, 260), SHORT),
        ((1, 448, 520), SHORT),
        ((1, 2200, 136), [(3.4445, -4.775, 2.0315)]),
    ],
)
def test_it_is_as_accurate_as_torchs_products(chains, kernel_device, shape, schedule):
    x = torch.randn(shape, device=kernel_device)
    program, normalised = kernel_plan(as_schedule(schedule), shape[1:]).program, normalise(x)
    results = pm.orthogonalize(x, schedule, "triton")
    twins, exact = (
        run_program(program, normalised.half()),
        run_program(program, normalised.double()),
    )
    assert len(chains) == 1
    for ours, twin, right in zip(results, twins, exact, strict=True):
        assert error(ours, right) < 1.2 * error(twin, right)


@pytest.mark.parametrize(
    ("shape", "grids"),
    [
        ((5, 140, 130), [(1, 5), (3, 2), (9, 1)]),
        # Products that overlap, on a wide and a tall X.
        ((1, 390, 520), [(1, 1), (5, 1, True)]),
        ((1, 520, 300), [(1, 1), (7, 1, True)]),
    ],
)
def test_the_result_does_not_depend_on_how_tiles_are_shared_out(
    chains, kernel_device, monkeypatch, shape, grids
):
    x, results = torch.randn(shape, device=kernel_device), []
    for grid in grids:
        monkeypatch.setattr(sizes, "grid_for", lambda *_, of=grid: sizes.Grid(*of))
        triton_path._kept_graph.cache_clear()
        results.append(pm.orthogonalize(x, SHORT, "triton"))
    assert all(torch.equal(result, results[0]) for result in results)
    assert error(results[0], pm.orthogonalize(x.double(), SHORT)) < 1e-2


@pytest.mark.parametrize("shape", [(40, 139), (139, 40)])
def test_guessed_norms_and_bad_neighbours(chains, kernel_device, monkeypatch, shape):
    monkeypatch.setattr(calls, "_GUESS_FROM_BYTES", 0)
    x = torch.randn(4, *shape, device=kernel_device)
    x[0, :16] *= 3.0
    x[1, -1, -1], x[2] = torch.nan, 0.0
    result, exact = pm.orthogonalize(x, SHORT, "triton"), pm.orthogonalize(x.double(), SHORT)
    assert max(error(result[0], exact[0]), error(result[3], exact[3])) < 1e-2
    assert result[1].isnan().all()
    assert not result[2].any()


@pytest.mark.parametrize("shape", [(2, 136, 136), (1, 420, 260)])
def test_a_deflated_batch_takes_two_chains(chains, kernel_device, monkeypatch, shape):
    monkeypatch.setattr(calls, "_GUESS_FROM_BYTES", 0)
    x = torch.randn(shape, device=kernel_device)
    x[:, :16] *= 3.0
    with deflating.on_small_matrices() as schedule:
        result, exact = (
            pm.orthogonalize(x, schedule, "triton"),
            pm.orthogonalize(x.double(), schedule),
        )
    assert len(chains) == 2
    assert error(result, exact) < 1e-2


@every_binary
def test_every_dtype_and_alignment_is_delivered(chains, kernel_device, dtype, shape):
    x = torch.randn(shape, device=kernel_device).to(dtype)
    exact = pm.orthogonalize(x.double(), SHORT)
    assert error(pm.orthogonalize(x, SHORT, "triton"), exact) < 5e-3
    assert len(chains) == 1


@every_binary
def test_a_step_moves_the_weights_and_skips_a_bad_matrix(chains, kernel_device, dtype, shape):
    (ours,) = parameters(shape, device=kernel_device, dtype=dtype)
    start, exact = ours.detach().clone(), ours.detach().cpu().double().requires_grad_()
    optimizer = pm.Muon([ours], 0.5, schedule=SHORT, backend="triton")
    give_gradients([ours], 0)
    ours.grad[1, 0, 0] = torch.inf
    exact.grad = ours.grad.cpu().double()
    optimizer.step()
    pm.Muon([exact], 0.5, schedule=SHORT).step()
    whole = ours.double() + optimizer.state[ours].get("residual", 0.0)
    assert len(chains) == 1
    assert error(whole - start, exact - start.cpu()) < 5e-3
    assert torch.equal(ours[1], start[1])


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bfloat16, (2, 131, 77)),
        pytest.param(torch.float32, (2, 136, 200), marks=pytest.mark.gpu),
    ],
)
def test_cautious_decay_and_statistics_beside_a_bad_matrix(chains, kernel_device, dtype, shape):
    def step(**options):
        (weights,) = parameters(shape, device=kernel_device, dtype=dtype)
        start = weights.detach().double()
        optimizer = pm.Muon([weights], 0.5, schedule=SHORT, backend="triton", **options)
        give_gradients([weights], 0)
        weights.grad[1, 0, 0] = torch.inf
        optimizer.step()
        end = weights.detach().double() + optimizer.state[weights].get("residual", 0.0)
        return start, end, optimizer

    start, undecayed, _ = step(weight_decay=0.0)
    _, end, optimizer = step(weight_decay=0.5, cautious_decay=True, track_stats=True)
    shrinks = (undecayed - start) * start < 0
    assert len(chains) == 2
    assert error(undecayed - end, 0.25 * start * shrinks) < 5e-3
    (stats,) = optimizer.stats().values()
    expected = [values.square().mean().sqrt().item() for values in (end - start, end)]
    assert [stats["update_rms"], stats["weight_rms"]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("schedule", [[(1.5, -0.5, 0.0)], [(1.875, -1.25, 0.375)] * 11])
def test_programs_that_it_cannot_run_get_the_plain_kernel(chains, kernel_device, schedule):
    x = torch.randn(16, 16, device=kernel_device)
    assert (
        error(pm.orthogonalize(x, schedule, "triton"), pm.orthogonalize(x.double(), schedule))
        < 1e-2
    )
    assert not chains


def test_it_takes_batches_that_fill_a_hopper_gpu_on_a_known_triton(monkeypatch):
    hopper = tiling.Gpu(90, 132)
    assert sizes.suits(hopper, 48, 768, 768)
    assert sizes.suits(hopper, 1, 4096, 14336)
    for gpu, *batch in [
        (hopper, 1, 768, 3072),
        (hopper, 1000, 64, 2048),
        (hopper, 1000, 128, 2**17 + 1),
        (tiling.Gpu(80, 108), 48, 768, 768),
        (tiling.Gpu(100, 148), 48, 768, 768),
    ]:
        assert not sizes.suits(gpu, *batch)
    monkeypatch.setattr("triton.__version__", "3.60.0")
    assert not sizes.suits(hopper, 48, 768, 768)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        *[(48, 768, 768), (5, 2048, 2048), (12, 3072, 768), (5, 1111, 4099), (300, 128, 704)],
        *[(1, 4096, 4096), (1, 3000, 9000), (2, 8192, 2048)],  # whose products overlap
    ],
)
def test_two_at_once_repeat_exactly(shape):
    """Each then has only some of the multiprocessors, and its tiles go in another order."""
    inputs, streams = torch.randn(2, *shape, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    expected = [pm.orthogonalize(x) for x in inputs]
    exact = pm.orthogonalize(inputs[0].double())
    twin = pm.orthogonalize(inputs[0], backend="torch")
    assert error(expected[0], exact) < 1.2 * error(twin, exact)
    differences = torch.zeros(2, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    for _ in range(100):
        for x, right, stream, count in zip(inputs, expected, streams, differences, strict=True):
            with torch.cuda.stream(stream):
                count += (pm.orthogonalize(x) != right).sum()
    torch.cuda.synchronize()
    assert not differences.any()


@pytest.mark.gpu
def test_large_steps_follow_the_torch_path_with_gradients_missing_and_in_a_users_graph():
    def train(backend):
        params = parameters(*[(768, 768)] * 16, *[(1536, 512)] * 16, device="cuda")
        start, optimizer = (
            torch.cat([p.detach().flatten() for p in params]),
            pm.Muon(params, 0.01, backend=backend),
        )
        for step, present in enumerate([params, params, params, params[::2], params]):
            optimizer.zero_grad()
            give_gradients(present, step)
            optimizer.step()
        if backend == "triton":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(2):
            graph.replay() if backend == "triton" else optimizer.step()
        return torch.cat([p.detach().flatten() for p in params]) - start

    assert error(train("triton"), train("torch")) < 5e-3


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("tall", [False, True])
def test_deflated_strips_add_up_to_the_whole(chains, kernel_device, monkeypatch, tall, chained):
    """The other rank's strip equals this one, so every sum over the two ranks is a doubling."""
    monkeypatch.setattr(sizes, "suits", lambda *arguments: chained)
    strip = torch.randn(2, 100, 150, device=kernel_device)
    strip[:, :10] *= 5
    whole, sums = torch.cat([strip, strip], 2), []
    stored = strip.mT.contiguous() if tall else strip
    out = torch.empty_like(stored)
    with deflating.on_small_matrices() as schedule:
        plan = kernel_plan(schedule, whole.shape[1:])
        exact = pm.orthogonalize(whole.double(), schedule)[..., :150]
    orthogonalize_strips(stored, plan, out, tall, lambda part: sums.append(part.mul_(2)), False)
    assert [part[0].numel() for part in sums] == [1, deflating.RANK * 100, 100 * 101 // 2]
    assert len(chains) == 2 * chained
    assert error(out.mT if tall else out, exact) < 1e-2
