"""The schedule "fast": its plans, its accuracy, and one result however a matrix is stored."""

import deflating
import numpy as np
import pytest
import torch
from matrices import PEER, error, singular_values, with_spectrum
from optim_helpers import give_gradients, parameters

import polarmesh as pm
from polarmesh.ortho.backends import torch_deflation, torch_path
from polarmesh.ortho.planning.planner import kernel_plan, plan
from polarmesh.ortho.schedules import rounding
from polarmesh.ortho.schedules.cost import TORCH, flops
from polarmesh.ortho.schedules.deflation import rank_for
from polarmesh.ortho.schedules.program import Output, Sketch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter

FAST, DEFAULT = pm.Schedule.named("fast"), pm.Schedule.named("default")


@pytest.fixture
def small_fast():
    with deflating.on_small_matrices() as schedule:
        yield schedule


def power_law(count, rows, cols, exponent=1.0):
    spectrum = torch.arange(1, min(rows, cols) + 1).double() ** -exponent
    x = with_spectrum(spectrum.expand(count, -1), max(rows, cols), torch.Generator().manual_seed(0))
    return x.mT.contiguous() if rows > cols else x


@pytest.mark.parametrize(
    ("shape", "method", "most"),
    [
        ((8192, 2048), "deflation of rank 256, Gram 5+17", 0.65),
        ((2048, 2048), "deflation of rank 256, Gram 5+17", 0.67),
        ((4096, 14336), "deflation of rank 256, Gram 5+17", 0.59),
    ],
)
def test_large_matrices_take_less_arithmetic(shape, method, most):
    fast, default = kernel_plan(FAST, shape), kernel_plan(DEFAULT, shape)
    assert fast.method == method
    ours, before = (flops(each.program, *sorted(shape), mirrors=True) for each in (fast, default))
    assert ours < most * before
    for roundoff in rounding.FP32, rounding.FP64:
        assert plan(FAST, *sorted(shape), roundoff, TORCH).program == fast.program


@pytest.mark.parametrize("shape", [(1, 1), (768, 768), (3072, 768), (512, 2**17), (1024, 4096)])
def test_smaller_ones_get_the_default_plan(shape):
    assert kernel_plan(FAST, shape) == kernel_plan(DEFAULT, shape)


def test_bf16_does_not_deflate():
    fast, default = (plan(each, 2048, 8192, rounding.BF16, TORCH) for each in (FAST, DEFAULT))
    assert fast == default


def test_it_survives_json_and_refuses_steps_that_cannot_deflate():
    assert pm.Schedule.from_json(FAST.to_json()) == FAST != DEFAULT
    swapped = FAST.to_json().replace('"steps"', '"was"').replace('"basis"', '"steps"')
    with pytest.raises(ValueError, match="cannot deflate"):
        pm.Schedule.from_json(swapped.replace('"was"', '"basis"'))


@pytest.mark.parametrize("short", [1536, 2048, 4096, 8192])
def test_the_signs_are_as_good_as_random_ones(short):
    rank = rank_for(short)
    (signs,) = torch_deflation.signs(Sketch(rank, (Output(1),)), short, torch.ones(1))[1]
    values = torch.linalg.eigvalsh(signs @ signs.T).sqrt()
    assert values[0] > 0.97 * (short**0.5 - rank**0.5)
    assert values[-1] < 1.02 * (short**0.5 + rank**0.5)


def test_the_bound_holds_and_is_tighter_than_a_schatten_norm():
    generator = torch.Generator().manual_seed(0)
    exponents = 3 * torch.rand(300, 1, generator=generator) ** 3
    values = torch.rand(300, 200, generator=generator) ** (20 * exponents)
    r = torch.diag_embed(values / values.sum(1, keepdim=True))
    ratios = torch_deflation._bound(r, r @ r).flatten() / r.amax((1, 2))
    schatten = (r**4).sum((1, 2)) ** 0.25 / r.amax((1, 2))
    assert ratios.min() > 1
    assert (ratios < schatten.clamp(min=2.51)).all()
    assert ratios[schatten > 3].mean() < 0.8 * schatten[schatten > 3].mean()


@pytest.mark.parametrize("shape", [(112, 112), (100, 230), (230, 100)])
def test_every_path_computes_the_same(small_fast, path, shape):
    x = power_law(2, *shape)
    assert kernel_plan(small_fast, shape).deflation
    exact = pm.orthogonalize(x.double(), small_fast)
    assert error(exact, pm.orthogonalize(x.double())) > 0.04
    stored_across = x.mT.contiguous().mT
    for each in [x, stored_across][: 1 + (shape[0] == shape[1])]:
        result = pm.orthogonalize(each.to(path.device), small_fast, path.backend)
        assert error(result, exact) < max(path.rounding, 5e-4)


def test_zeros_and_nans_stay_in_their_own_matrices(small_fast, path):
    x = power_law(3, 96, 150)
    x[0], x[1, 5, 7] = 0.0, torch.inf
    result = pm.orthogonalize(x.to(path.device), small_fast, path.backend)
    assert not result[0].any()
    assert result[1].isnan().all()
    assert error(result[2], pm.orthogonalize(x[2].double(), small_fast)) < 1.5e-2


def test_a_step_on_a_square_does_not_depend_on_how_it_is_stored(small_fast, path):
    (exact,) = parameters((96, 96), dtype=torch.float64)
    start, exact.grad = exact.detach().clone(), power_law(1, 96, 96)[0].double()
    across = start.float().to(path.device).mT.contiguous().mT.requires_grad_()
    across.grad = torch.empty_like(across).copy_(exact.grad)
    pm.Muon([exact], 0.1, schedule=small_fast).step()
    pm.Muon([across], 0.1, schedule=small_fast, backend=path.backend).step()
    assert error(across.cpu() - start, exact - start) < 1.5e-2


def test_the_update_fades_with_a_momentum_that_nothing_feeds(small_fast):
    (weights,) = parameters((96, 200))
    optimizer = pm.Muon([weights], 1.0, 0.0, momentum=0.1, schedule=small_fast)
    give_gradients([weights], 0)
    for _ in range(18):
        before = weights.detach().clone()
        optimizer.step()
        weights.grad.zero_()
    assert (weights - before).norm() < 1e-3


def spectra(short):
    """Like real momenta: early in a run, late, and late with a tail that is out of reach."""
    rank = np.arange(1, short + 1)
    late = rank**-0.55 * (1.1 - rank / short)
    return torch.tensor(np.stack([rank**-1.1, late, late * (1.05 - rank / short) ** 2]))


@pytest.mark.parametrize(
    ("device", "short", "long"),
    [
        ("cpu", 1536, 2304),
        *(
            pytest.param("cuda", *shape, marks=pytest.mark.gpu)
            for shape in [(2048, 2048), (2048, 8192), (2500, 7001)]
        ),
    ],
)
def test_it_is_as_near_the_polar_factor_as_the_peer(device, short, long):
    """The singular vectors are the axes, which the signs must not depend on."""
    values = spectra(short)[(slice(1, 2) if device == "cpu" else slice(None))]
    values = values / values.norm(dim=1, keepdim=True)
    polar = torch.eye(short, long)
    results = pm.orthogonalize((values[..., None] * polar).float().to(device), "fast")
    peers = np.sqrt(np.mean((PEER(values.numpy()) - 1) ** 2, axis=1))
    excess = np.array([error(result, polar) for result in results]) - peers
    assert excess.max() < 0.03
    assert excess.mean() < 0


def test_more_large_values_than_the_rank_cost_at_most_two_thirds_of_the_gain():
    program, small = kernel_plan(FAST, (2048, 8192)).program, 1e-4
    large = torch.tensor([257, 270, 300, 400])[:, None]
    spectra = torch.where(torch.arange(512) < large, large**-0.5, small)
    results = torch_path.run(program, torch_path.normalise(torch.diag_embed(spectra)))
    for values, count in zip(singular_values(results), large, strict=True):
        assert 0.9 < values[:count].min() < values.max() < 1.1
        assert values.min() > 300 * small


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5, 2048, 2048), (9, 8192, 2048), (1, 3000, 9001)])
def test_large_batches_follow_float64_and_repeat_in_a_users_graph(shape):
    torch.manual_seed(0)
    x = torch.randn(shape, device="cuda") * torch.rand(shape[1], 1, device="cuda")
    x += 3 * x[:, :, :9] @ x[:, :9] / 9
    first, program = pm.orthogonalize(x, "fast"), kernel_plan(FAST, shape[1:]).program
    exact = pm.orthogonalize(x[:1].double(), "fast")
    twin = torch_path.run(program, torch_path.normalise(x[:1]).half())
    assert error(first[:1], exact) < 1.3 * error(twin, exact) < 0.03
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = pm.orthogonalize(x, "fast")
    for _ in range(20):
        graph.replay()
        assert torch.equal(captured, first)
        assert torch.equal(pm.orthogonalize(x, "fast"), first)
