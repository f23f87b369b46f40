"""No input takes a singular value over 1.2, in any precision, by any method."""

import itertools
import math

import deflating
import pytest
import torch
from matrices import EVERY_DEFAULT_FORM, awkward, default_plan, singular_values, with_spectrum

import polarmesh as pm
from polarmesh.ortho.backends import torch_deflation, torch_path
from polarmesh.ortho.planning.planner import kernel_plan, plan
from polarmesh.ortho.planning.precision import ROUNDOFF
from polarmesh.ortho.schedule import PUBLISHED
from polarmesh.ortho.schedules.cost import TORCH, TRITON
from polarmesh.ortho.schedules.deflation import write_deflated

SIDES = [1, 16, 100, 256, 512, 768, 1024, 2048, 4096, 16384, 2**17]
SMALL_SHAPES = [(1, 1), (1, 5), (2, 2), (2, 9), (3, 3), (4, 7), (6, 6), (10, 10), (16, 40)]


def plans(name, dtype, processor):
    """A small matrix can sit in a corner of a large one, so it must survive every plan."""
    shapes = itertools.combinations_with_replacement(SIDES, 2)
    every = (plan(pm.Schedule.named(name), *shape, ROUNDOFF[dtype], processor) for shape in shapes)
    return {found.passes: found for found in every if found}.values()


def inputs(count):
    generator = torch.Generator().manual_seed(0)
    return [awkward(rows, cols, count, generator) for rows, cols in SMALL_SHAPES]


def check(x, y, ceiling, floor=0.6):
    """Nothing is too large, and no strong direction is lost or reversed."""
    x, y = x.cpu().double(), y.cpu().double()
    assert y.isfinite().all()
    assert torch.linalg.matrix_norm(y, 2).max() <= ceiling
    u, s, vh = torch.linalg.svd(x, full_matrices=False)
    along = (u.mT @ y @ vh.mT).diagonal(dim1=1, dim2=2)
    assert along[s > 0.02 * s.norm(dim=1, keepdim=True)].min() > floor


@pytest.fixture(scope="module")
def batches():
    found = inputs(100)
    assert sum(map(len, found)) > 9000
    return found


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ROUNDOFF)
def test_default_on_the_torch_path(batches, dtype, device):
    found = plans("default", dtype, TORCH)
    assert found
    for chosen, x in itertools.product(found, batches):
        check(x, torch_path.run(chosen.program, torch_path.normalise(x.to(device)).to(dtype)), 1.2)


@pytest.fixture
def mirrored(monkeypatch):
    """The kernels' arithmetic at its worst: as if every entry were in a tile of its own."""
    multiply = torch_path._multiply

    def mirroring(product, *arguments):
        results = multiply(product, *arguments)
        if product.symmetric:
            return {number: m.tril() + m.tril(-1).mT for number, m in results.items()}
        return results

    monkeypatch.setattr(torch_path, "_multiply", mirroring)


@pytest.mark.usefixtures("mirrored")
@pytest.mark.parametrize("name", ["default", "accurate", *PUBLISHED])
def test_fp16_with_mirrored_triangles(batches, name):
    schedule = pm.Schedule.named(name)
    ceiling = {"default": 1.2, "accurate": 1.01}.get(name, schedule.bounds(0)[1] + 0.04)
    for chosen, x in itertools.product(plans(name, torch.float16, TRITON), batches):
        check(x, torch_path.run(chosen.program, torch_path.normalise(x).half()), ceiling)


@pytest.mark.usefixtures("mirrored")
def test_bf16_with_mirrored_triangles(batches):
    for chosen, x in itertools.product(plans("default", torch.bfloat16, TORCH), batches):
        check(x, torch_path.run(chosen.program, torch_path.normalise(x).bfloat16()), 1.2)


def search(program, dtype, side, count, floor=0.6):
    """Mutates the inputs with the largest results, and checks every generation."""
    generator = torch.Generator().manual_seed(1)
    x = awkward(side, side, count, generator)
    for _ in range(6):
        y = torch_path.run(program, torch_path.normalise(x).to(dtype))
        check(x, y, 1.2, floor)
        largest = torch.linalg.matrix_norm(y.float(), 2).topk(count // 10).indices
        worst = x[largest].repeat(100, 1, 1)
        sizes = 10 ** (-1 - 3 * torch.rand(len(worst), 1, 1, generator=generator))
        x = worst + sizes * torch.randn(worst.shape, generator=generator) @ worst


@pytest.mark.usefixtures("mirrored")
@pytest.mark.parametrize(("shape", "dtype"), EVERY_DEFAULT_FORM)
def test_a_search_for_bad_inputs_finds_none(shape, dtype):
    search(default_plan(shape, dtype).program, dtype, 3, 400)


def deflated_program(rank):
    return write_deflated(pm.Schedule.named("fast").deflation, rank)


@pytest.mark.usefixtures("mirrored")
def test_a_deflation_whose_rank_takes_in_all_the_large_values(batches):
    for x in batches:
        check(x, torch_path.run(deflated_program(32), torch_path.normalise(x).half()), 1.2)
    search(deflated_program(32), torch.float16, 3, 100)


@pytest.mark.parametrize("mirrors", [False, True])
@pytest.mark.parametrize("side", [2, 3, 6])
def test_a_deflation_that_misses_large_values_loses_only_accuracy(request, side, mirrors):
    """With a rank of 1, the pass that follows has to stand on its own bound."""
    if mirrors:
        request.getfixturevalue("mirrored")
    search(deflated_program(1), torch.float16, side, 600 // side, floor=-math.inf)


def more_large_values_than_the_rank(side):
    """Small awkward blocks down a diagonal, where rounding errors do not average out."""
    generator = torch.Generator().manual_seed(0)
    blocks, place = awkward(4, 4, 2, generator), torch.arange(side // 4)[:, None, None]
    for block, (share, lower) in zip(blocks, itertools.cycle([(0.53, 0.7), (0.6, 0), (0.05, 0.7)])):
        yield torch.block_diag(*(block * torch.where(place < share * len(place), 1.0, lower)))


@pytest.mark.usefixtures("mirrored")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_more_large_values_than_the_rank_stay_in_range(device):
    x = torch.stack([*more_large_values_than_the_rank(128 if device == "cpu" else 2048)])
    if device == "cpu":
        y = torch_path.run(deflated_program(16), torch_path.normalise(x).half())
    else:
        y = pm.orthogonalize(x.cuda(), "fast", "triton")
    assert torch.linalg.eigvalsh(y.float() @ y.float().mT).max() <= 1.2**2


@pytest.mark.parametrize("long", [96, 200])
def test_inputs_that_lie_along_the_signs_or_across_them(long):
    generator = torch.Generator().manual_seed(0)
    with deflating.on_small_matrices() as schedule:
        program = kernel_plan(schedule, (96, long)).program
    (signs,) = torch_deflation.signs(program[0], 96, torch.ones(1))[1]
    directions = torch.linalg.svd(signs)[2]
    x = torch.stack([directions[k : k + 3].T for k in (0, 14, 16)])
    x = x @ torch.randn(len(x), 3, long, generator=generator)
    y = torch_path.run(program, torch_path.normalise(x).half())
    check(x[::2], y[::2], 1.2)
    # A direction that the signs miss sets the bound, and leaves the deflated ones short.
    check(x, y, 1.2, floor=0.1)


@pytest.mark.gpu
def test_fast_on_the_kernels(batches):
    from polarmesh.ortho.backends import triton_path

    chosen = kernel_plan(pm.Schedule.named("fast"), (2048, 8192))
    for x in batches:
        check(x, triton_path.orthogonalize_batch(x.cuda(), chosen), 1.2)


@pytest.mark.gpu
def test_default_on_the_kernels(batches):
    from polarmesh.ortho.backends import triton_path

    for chosen, x in itertools.product(plans("default", torch.float16, TRITON), batches):
        check(x, triton_path.orthogonalize_batch(x.cuda(), chosen), 1.2)
        if x.shape[1] in (2, 3, 4):
            # One row to a tile, so that the entries between them are mirrored.
            spread = x.new_zeros(len(x), 128 * x.shape[1], 512, device="cuda")
            spread[:, ::128, : x.shape[2]] = x
            y = triton_path.orthogonalize_batch(spread, chosen)
            check(x, y[:, ::128, : x.shape[2]], 1.2)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1000, 1000), (4096, 4096), (3000, 12000), (2, 2**24 + 5)])
@pytest.mark.parametrize("name", ["default", "fast"])
def test_large_structured_matrices_on_the_kernels(shape, name):
    """In a constant matrix every rounding error points the same way."""
    torch.manual_seed(0)
    ones = torch.ones(shape, device="cuda")
    outlier = torch.randn_like(ones).index_fill_(0, torch.tensor([0, shape[0] - 1]).cuda(), 300.0)
    for x in (ones, ones + 0.03 * torch.randn_like(ones), ones.tril(), outlier):
        y = pm.orthogonalize(x, name, "triton").double()
        assert 0.73 < torch.linalg.eigvalsh(y @ y.mT)[-1].sqrt() <= 1.2


@pytest.mark.parametrize("name", ["default", "accurate", *PUBLISHED])
@pytest.mark.parametrize("shape", [(1000, 3), (30_000, 3), (8, 2**17), (1, 2_000_000)])
@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("torch", "cpu"),
        pytest.param("torch", "cuda", marks=pytest.mark.gpu),
        pytest.param("triton", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_long_sums_of_like_terms_do_not_drift(name, shape, backend, device):
    low, high = pm.Schedule.named(name).bounds()
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    for x in (torch.ones(shape), 1 + 0.01 * noise):
        y = pm.orthogonalize(x.to(device), name, backend)
        slack = 0.005 if name == "accurate" else 0.03
        assert low - slack < singular_values(y)[0] < high + slack


@pytest.mark.parametrize("long", [256, 1024])
def test_bf16_keeps_the_floor_of_the_range(long):
    spectrum = torch.full((256,), 1e-3, dtype=torch.float64)
    spectrum[0] = 1
    x = with_spectrum(spectrum.expand(4, -1), 256, torch.Generator().manual_seed(0))
    program = default_plan((256, long), torch.bfloat16).program
    assert singular_values(torch_path.run(program, torch_path.normalise(x).bfloat16())).min() > 0.73
