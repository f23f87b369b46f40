"""The cases of `orthogonalize_sharded`. The reference is `orthogonalize` on the whole matrix."""

import itertools
import sys
from typing import NamedTuple

import deflating
import multirank
import pytest
import rank_cases
import torch
import traffic
from matrices import FINE, error, singular_values, with_spectrum

import polarmesh as pm
from polarmesh.ortho.planning import precision
from polarmesh.ortho.sharded.method import method_for

PATHS = "gram", "gather"
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class World(NamedTuple):
    comm: pm.Communicator
    rank: int
    size: int
    device: torch.device

    @property
    def rounding(self):
        """fp32's or fp16's, as for `orthogonalize` itself."""
        return 1.5e-2 if self.device.type == "cuda" else 2e-4

    def random(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device, dtype)

    def splits(self, length):
        """As torch.chunk cuts; very unevenly; with the first rank empty; all on the last."""
        chunk = -(-length // self.size)
        inner = range(1, self.size)
        yield [min(length, chunk * k) for k in inner]
        yield [length * k**3 // self.size**3 for k in inner]
        yield [length * (k - 1) // (self.size - 1) for k in inner]
        yield [0 for _ in inner]

    def whole_result(self, x, dim, edges=None, **options):
        edges = next(self.splits(x.shape[dim])) if edges is None else edges
        shard = x.tensor_split(edges, dim)[self.rank]
        before = shard.clone()
        part = pm.orthogonalize_sharded(shard, self.comm, dim, **options)
        assert (part.shape, part.dtype, part.device) == (shard.shape, x.dtype, x.device)
        assert torch.equal(shard, before)
        whole = torch.zeros_like(x, memory_format=torch.contiguous_format)
        whole.tensor_split(edges, dim)[self.rank].copy_(part)
        return self.comm.all_reduce(whole)


@case
def any_split_gives_the_whole_matrixs_result(world):
    for shape in (18, 40), (40, 18), (24, 24), (2, 7), (1, 9), (5, 7, 13), (2, 3, 20, 6):
        x = world.random(*shape, dtype=torch.float64)
        for dim, path in itertools.product((-2, -1), PATHS):
            for edges in world.splits(shape[dim]):
                result = world.whole_result(x, dim, edges, backend=path)
                assert error(result, pm.orthogonalize(x)) < 1e-9, (shape, dim, path, edges)


@case
def in_every_precision(world):
    shapes = (3, 40, 72), (131, 17), (2, 160, 160), (2, 9)
    for shape, dtype in itertools.product(shapes, (torch.float32, torch.bfloat16, torch.float16)):
        x = world.random(*shape, dtype=dtype)
        for dim, path in itertools.product((-2, -1), (*PATHS, "auto")):
            result = world.whole_result(x, dim, backend=path)
            allowed = world.rounding + torch.finfo(dtype).eps
            assert error(result, pm.orthogonalize(x)) < allowed, (shape, dtype, dim, path)


@case
def the_polynomials_are_those_of_the_whole_shape(world):
    """ "default" has several forms, which differ by 8%. A strip's own shape must not choose."""
    shapes = [(256, 256), (256, 1024)] + [(2048, 2048), (1000, 4100)] * (
        world.device.type == "cuda"
    )
    for shape, path in itertools.product(shapes, PATHS):
        x = world.random(*shape)
        assert error(world.whole_result(x, 1, backend=path), pm.orthogonalize(x)) < world.rounding


@case
def so_are_those_of_a_cpu_that_works_in_bf16(world):
    if world.device.type != "cpu":
        return
    x = world.random(128, 512)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(precision, "cpu_has_fast_bf16", lambda: True)
        method = method_for(pm.Schedule.named("default"), x.shape, x.dtype, x.device, "auto", False)
        assert method.dtype == torch.bfloat16
        exact = pm.orthogonalize(x.double(), sum(method.plan.passes, ()))
        allowed = 1.5 * error(pm.orthogonalize(x), exact)
        for path in PATHS:
            assert error(world.whole_result(x, 0, backend=path), exact) < allowed


@case
def a_deflated_matrix_has_one_result_however_it_is_split(world):
    shapes = [(2, 96, 96), (210, 100)] + [(2048, 2048), (1536, 6200)] * (
        world.device.type == "cuda"
    )
    with deflating.on_small_matrices() as small_fast:
        for shape, dim, path in itertools.product(shapes, (-2, -1), PATHS):
            x, schedule = world.random(*shape), small_fast if shape[1] < 1000 else "fast"
            x[..., :20, :] *= 5
            first, *_, last = world.splits(shape[dim])
            for edges in first, last:
                result = world.whole_result(x, dim, edges, schedule=schedule, backend=path)
                assert error(result, pm.orthogonalize(x, schedule)) < world.rounding, (
                    shape,
                    dim,
                    path,
                )


@case
def every_schedule(world):
    x = world.random(20, 90)
    for schedule in "accurate", "jordan", "polar_express", [(1.5, -0.5, 0.0)] * 4, FINE:
        for path in PATHS:
            result = world.whole_result(x, 1, schedule=schedule, backend=path)
            assert error(result, pm.orthogonalize(x, schedule)) < world.rounding, (schedule, path)


@case
def scale_does_not_matter(world):
    x = world.random(12, 50)
    for scale, path in itertools.product((1e-30, 1e-12, 1e20, 1e30), PATHS):
        result = world.whole_result(scale * x, 1, backend=path)
        assert error(result, pm.orthogonalize(x)) < world.rounding
    huge = 1e300 * x.double()
    assert error(world.whole_result(huge, 0), pm.orthogonalize(x.double())) < 1e-9


@case
def awkward_matrices_stay_in_range(world):
    spectra = torch.tensor([[1.0] + [0.0] * 23, [1.0] + [0.03] * 23], dtype=torch.float64)
    spiked = with_spectrum(spectra, 96, torch.Generator().manual_seed(0))
    x = torch.cat([spiked, torch.ones(1, 24, 96), torch.eye(24, 96)[None]]).to(world.device)
    for schedule, path in itertools.product(("default", "cans"), PATHS):
        ceiling = 1.02 * singular_values(pm.orthogonalize(x, schedule)).max().clamp(min=1.15)
        result = world.whole_result(x, 2, schedule=schedule, backend=path)
        assert singular_values(result).max() < ceiling


@case
def zeros_give_zeros_and_one_nan_spoils_only_its_matrix(world):
    x = world.random(3, 8, 20)
    x[0], x[1, 3, -1] = 0.0, float("inf")
    for path in PATHS:
        result = world.whole_result(x, 2, backend=path)
        assert not result[0].any()
        assert result[1].isnan().all()
        assert error(result[2], pm.orthogonalize(x[2])) < world.rounding


@case
def strided_empty_and_batch_splits(world):
    x = world.random(6, 30, 22)[:, ::2].mT
    for dim in 0, 1, 2:
        assert error(world.whole_result(x, dim), pm.orthogonalize(x)) < world.rounding
    for shape in (0, 5), (5, 0), (0, 4, 4):
        assert world.whole_result(world.random(*shape), -1).shape == shape


@case
def gram_reduces_one_fp32_triangle_a_pass(world):
    shard = world.random(32, 400)
    with traffic.recorded() as calls:
        pm.orthogonalize_sharded(shard, world.comm, 1, "jordan", "gram")
    large = [call for call in calls if call.nbytes > 100]
    assert set(large) == {("all_reduce", torch.float32, 4 * 32 * 33 // 2)}
    assert len(large) < 5


@case
def bad_arguments_on_one_rank_are_an_error_on_all(world):
    x, last = world.random(4, 6), world.rank == world.size - 1
    for theirs, message in ((x.double(), "float64"), (x[:, :5], r"\(\*, 5\)")):
        with pytest.raises(pm.CommunicationError, match=f"rank {world.size - 1} passed.*{message}"):
            pm.orthogonalize_sharded(theirs if last else x, world.comm)
    with pytest.raises(ValueError if last else pm.CommunicationError, match="unknown backend"):
        pm.orthogonalize_sharded(x, world.comm, backend="ring" if last else "gram")
    with pytest.raises(ValueError, match="dim is 2"):
        pm.orthogonalize_sharded(x, world.comm, 2)
    with pytest.raises(TypeError, match="int64"):
        pm.orthogonalize_sharded(x.long(), world.comm)
    assert pm.orthogonalize_sharded(x, world.comm).isfinite().all()


if __name__ == "__main__":
    precision.cpu_has_fast_bf16 = lambda: False  # the same on every processor
    with pm.init(multirank.backend(), timeout=120.0, device=sys.argv[1]) as comm:
        rank_cases.run_all(CASES, World(comm, comm.rank, comm.size, comm.device), comm.barrier)
