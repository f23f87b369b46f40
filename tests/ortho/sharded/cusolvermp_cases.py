"""Run on each rank by test_cusolvermp.py, with "stand-in" or "real". Reports each case."""

import os
import sys
import traceback
from functools import partial
from unittest import mock

import matrices
import pytest
import torch
import torch.distributed as dist

import polarmesh as pm
from polarmesh.comm.backends.process_group import GroupTransport
from polarmesh.doctor.cluster.muon import check_sharded
from polarmesh.native.libraries import CUSOLVERMP
from polarmesh.ortho.planning.planner import highest_allowed
from polarmesh.ortho.schedule import PUBLISHED
from polarmesh.ortho.sharded.cusolvermp import context as contexts
from polarmesh.ortho.sharded.cusolvermp.backend import orthogonalize_shards
from polarmesh.ortho.sharded.cusolvermp.steps import triples_for

DTYPES = (torch.float32, torch.bfloat16)
# It does not magnify rounding, and is far from converged, so a wrong norm shows.
GENTLE = [(1.875, -1.25, 0.375), (1.5, -0.5)]
# The bits of an fp32 that TF32 and bf16 lack.
DROPPED_BITS = {torch.float32: 13, torch.bfloat16: 16}
failures = []


def report(label, case, *args):
    try:
        detail = case(*args)
    except (Exception, pytest.fail.Exception):
        failures.append(label)
        print(f"FAILED {label}\n{traceback.format_exc()}")
    else:
        print(f"passed {label}: {detail or ''}")


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def iterate(x, triples, store=lambda x: x):
    """The plain iteration in float64, with `store` applied to each product and sum.

    Like the library, going by its times and errors, it takes three long products a step.
    """
    if x.shape[1] > x.shape[2]:
        return iterate(x.mT, triples, store).mT
    x = store(x.double() / x.double().norm(dim=(1, 2), keepdim=True))
    for a, b, c in triples:
        gram = store(x @ x.mT)
        cubic = store(gram @ x)
        x = store(store(a * x + b * cubic) + c * gram @ cubic)
    return x


def rounded(x, dropped):
    bits = x.float().contiguous().view(torch.int32) + (1 << (dropped - 1))
    return (bits & -(1 << dropped)).view(torch.float32).double()


def compare(result, whole, schedule):
    """The tolerance is twice what the plain iteration scores in that precision, or 3 roundoffs."""
    whole, dropped = whole.to(result.device), DROPPED_BITS[whole.dtype]
    triples = triples_for(schedule, whole.dtype)
    exact = iterate(whole, triples)
    twin = matrices.error(iterate(whole, triples, partial(rounded, dropped=dropped)), exact)
    error, limit = matrices.error(result, exact), max(2 * twin, 3 * 2.0 ** (dropped - 24))
    detail = f"{tuple(whole.shape)} {whole.dtype}: error {error:.1e}, twin {twin:.1e}"
    assert error <= limit, f"{detail}, norm {result.float().norm():.4g} for {exact.norm():.4g}"
    return detail


def even(length, ranks):
    return [len(part) for part in torch.arange(length).tensor_split(ranks)]


def run(comm, whole, dim=1, sizes=None, schedule=GENTLE):
    """Split `whole`, orthogonalise it, and join the result."""
    sizes = sizes or even(whole.shape[dim], comm.size)
    part = whole.to(comm.device).split(sizes, dim)[comm.rank]
    before = part.clone()
    result = orthogonalize_shards(part, comm, dim, sizes, schedule)
    assert (result.shape, result.dtype, result.device) == (part.shape, part.dtype, part.device)
    torch.testing.assert_close(part, before, rtol=0, atol=0, equal_nan=True)
    joined = torch.zeros(whole.shape, device=comm.device)
    joined.split(sizes, dim)[comm.rank].copy_(result)
    return comm.all_reduce(joined)


def splits(length, ranks):
    """Even; all on the last rank; one row on the first rank, and none on the second of several."""
    lopsided = [1, 0, *even(length - 1, ranks - 2)] if ranks > 2 else [1, length - 1][:ranks]
    found = [even(length, ranks), [0] * (ranks - 1) + [length], lopsided]
    return {tuple(sizes): None for sizes in found if sum(sizes) == length}


def layouts(comm):
    shapes = [(1, 13, 45), (2, 45, 13), (1, 32, 32), (3, 1, 5), (1, 3, 2)]
    for index, shape in enumerate(shapes):
        for dim in (1, 2):
            for turn, sizes in enumerate(splits(shape[dim], comm.size)):
                whole = random(*shape, dtype=DTYPES[(index + dim + turn) % 2])
                try:
                    compare(run(comm, whole, dim, sizes), whole, GENTLE)
                except AssertionError as error:
                    raise AssertionError(f"split along {dim} into {sizes}") from error


def strides(comm):
    whole = random(2, 40, 28).to(comm.device).requires_grad_()
    for view in (whole.mT, whole[:, ::2, 1::3], whole[:1].expand(3, -1, -1)):
        result = run(comm, view)
        assert not result.requires_grad
        compare(result, view.detach(), GENTLE)


def scales(comm):
    for dtype in DTYPES:
        factors = torch.tensor([1e-30, 1e-20, 1.0, 1e20, 1e30]).view(-1, 1, 1)
        whole = (random(5, 12, 20) * factors).to(dtype)
        for result, matrix in zip(run(comm, whole, 2), whole, strict=True):
            compare(result[None], matrix[None], GENTLE)


def zeros_and_non_finite_values(comm):
    for dtype in DTYPES:
        whole = random(4, 12, 20, dtype=dtype)
        whole[0], whole[1, 0, 0], whole[2, -1, -1] = 0.0, torch.inf, torch.nan
        result = run(comm, whole, 2)
        assert not result[0].any()
        assert result[1:3].isnan().all()
        compare(result[3:], whole[3:], GENTLE)


def public_entry(comm):
    whole = random(48, 16 * comm.size).to(comm.device)
    part = whole.chunk(comm.size, 1)[comm.rank]
    result = pm.orthogonalize_sharded(part, comm, dim=1, backend="cusolvermp")
    return compare(comm.all_gather(result.T).T[None], whole[None], "polar_express")


def stability(comm, rows, cols):
    hard = matrices.awkward(rows, cols, 4, torch.Generator().manual_seed(0))
    rank_one = random(16, rows, 1) * random(16, 1, cols)
    peaks = {}
    for name in PUBLISHED:
        for dtype in DTYPES:
            result = run(comm, torch.cat([hard, rank_one]).to(dtype), schedule=name)
            assert result.isfinite().all(), (name, dtype)
            peaks[name, dtype] = round(matrices.singular_values(result).max().item(), 3)
    for (name, dtype), peak in peaks.items():
        # deepseek_v4 ends nearer to 1 than a result in bf16 can show.
        allowed = max(highest_allowed(pm.Schedule.named(name)), 1 + torch.finfo(dtype).eps)
        assert 1 < peak <= allowed, peaks
    return peaks


def bad_arguments(comm):
    part, sizes = random(1, 4, 8).to(comm.device), [4] * comm.size
    elsewhere = "cpu" if comm.device.type == "cuda" else "meta"
    with pytest.raises(ValueError, match=f"not on {elsewhere}; move the shard"):
        orthogonalize_shards(part.to(elsewhere), comm, 1, sizes, "default")
    with pytest.raises(ValueError, match="degree 17"):
        orthogonalize_shards(part, comm, 1, sizes, "accurate")
    with pytest.raises(ValueError, match="float32 and bfloat16"):
        orthogonalize_shards(part.half(), comm, 1, sizes, "default")
    assert orthogonalize_shards(part[:0], comm, 1, sizes, "default").shape == (0, 4, 8)


def one_matrix(comm, shape=(1, 12, 20), dtype=torch.float32, schedule=GENTLE):
    whole = random(*shape, dtype=dtype)
    return compare(run(comm, whole, schedule=schedule), whole, schedule)


COMMON = (layouts, strides, scales, zeros_and_non_finite_values, bad_arguments, public_entry)


def refusals(comm, library):
    """Before any call into the library, and with the communicator left usable."""
    with (
        mock.patch.object(library, "gpu", "GPU-shared" if comm.rank % 2 else library.gpu),
        pytest.raises(pm.BackendUnavailableError, match="ranks 1, 3 share GPU GPU-shared"),
    ):
        one_matrix(comm)
    for variable, value, words in [
        (CUSOLVERMP.variable, "/absent/libcusolverMp.so.0", "there is no such file"),
        ("NCCL_COMM_BLOCKING", "0", "NCCL_COMM_BLOCKING=0"),
    ]:
        with (
            mock.patch.dict(os.environ, {variable: value} if comm.rank == 2 else {}),
            pytest.raises(pm.BackendUnavailableError, match=f"(?s)on rank 2, .*{words}.*unset"),
        ):
            one_matrix(comm)
    with mock.patch.object(library, "capturing", True), pytest.raises(ValueError, match="graph"):
        one_matrix(comm)
    with pm.init("gloo") as gloo, pytest.raises(pm.BackendUnavailableError, match="runs on gloo"):
        one_matrix(gloo)
    assert library["calls"] == 0


def reuse(comm, library):
    one_matrix(comm, (1, 64, 96))
    one_matrix(comm)
    before = library["created"], library["last_workspace"]
    one_matrix(comm, (3, 12, 20))
    one_matrix(comm, (1, 64, 96))
    assert (library["created"], library["last_workspace"]) == before


def traffic(comm):
    """A long side that is split about evenly stays where it is."""
    for shape, dim, exchanges in [((1, 8, 65), 2, 0), ((1, 65, 8), 1, 0), ((1, 8, 65), 1, 2)]:
        with mock.patch.object(comm, "all_to_all", wraps=comm.all_to_all) as all_to_all:
            run(comm, random(*shape), dim)
        assert all_to_all.call_count == exchanges


def nothing_is_left(library):
    assert [library[f"live_{kind}"] for kind in ("handles", "grids", "descriptors")] == [0, 0, 0]


def borrowed_stand_in(library):
    """Gloo under NCCL's name. The group may end before the communicator that borrowed it."""
    dist.init_process_group("gloo")
    cpu = torch.device("cpu")
    with pm.Communicator(GroupTransport(dist.group.WORLD, "nccl", cpu, 60.0), cpu, False) as comm:
        one_matrix(comm)
        dist.destroy_process_group()
    nothing_is_left(library)


def doctor_uses_it(comm):
    found = check_sharded(comm)
    assert (found.status, list(found.data["errors"])) == ("ok", ["gram", "gather", "cusolvermp"])
    return found.detail


def failure_in_info(comm, library):
    """The call succeeds, and its work fails later, for one matrix on one rank."""
    library["next_info"] = 7 * (comm.rank == 2)
    with pytest.raises(pm.PolarmeshError, match="info 7 for matrix 0 on rank 2"):
        one_matrix(comm, (3, 12, 20))
    one_matrix(comm)


def failure_in_the_library(world, library):
    with world.split(world.rank) as comm:
        library["fail_next"] = True
        with pytest.raises(pm.PolarmeshError, match=r"NewtonSchulz returned .*EXECUTION_FAILED"):
            one_matrix(comm)
        with pytest.raises(pm.CommunicationError, match="broken"):
            one_matrix(comm)
    assert library["live_grids"] == 1  # not destroyed after its communicator
    one_matrix(world)


def on_the_stand_in():
    from cusolvermp_stand_in import StandIn

    library = StandIn()
    with pm.init("nccl", timeout=60) as world:
        report("refusals", refusals, world, library)
        # Groups of 4, 2 and 2, then 3 and 1, all open at once on one handle.
        with world.split(0) as four, world.split(world.rank % 2) as two:
            with world.split(world.rank // 3) as rest:
                for comm in (four, two, rest):
                    for case in COMMON:
                        report(f"{case.__name__} on {comm.size}", case, comm)
                if rest.size == 1:
                    report("stability", stability, rest, 8, 24)
            report("reuse", reuse, four, library)
            report("traffic", traffic, four)
            report("doctor", doctor_uses_it, two)
            report("info", failure_in_info, four, library)
        report("closing", nothing_is_left, library)
        report("borrowed group", borrowed_stand_in, library)
        report("failure in the library", failure_in_the_library, world, library)
    assert library["violations"] == 0


def side_stream(comm):
    """The input is late and the result is read at once, so either missing wait gives garbage."""
    whole = random(1, 2048, 4096, dtype=torch.bfloat16).cuda()
    expected = orthogonalize_shards(whole, comm, 1, [2048], "default")
    late, stream = torch.ones_like(whole), torch.cuda.Stream()
    # Twice, because the first allocation on a new stream may wait for the whole GPU.
    for _ in range(2):
        late.fill_(1.0)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            result = orthogonalize_shards(late.copy_(whole), comm, 1, [2048], "default").clone()
        stream.synchronize()
        detail = compare(result, whole, "default")
    return f"{detail}; {matrices.error(result, expected):.1e} from the default stream's"


def reuse_on_the_gpu(comm):
    def state():
        handle = contexts._handles[comm.device]
        context = contexts.context_of(comm)
        return handle, context, len(context._problems), handle.workspace(0, 0).device

    shapes = [(1, 512, 1024), (2, 64, 200)]
    for shape in shapes:
        one_matrix(comm, shape)
    before = state()
    for shape in shapes * 3:
        one_matrix(comm, shape)
    assert state() == before
    with comm.split(0) as second:
        one_matrix(second)
        assert state() == before
    one_matrix(comm)


def borrowed_nccl_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    with pm.Communicator.from_process_group() as comm:
        detail = one_matrix(comm, (1, 256, 512), schedule="default")
        dist.destroy_process_group()
    return detail


def accuracy(comm, dtype):
    shapes = [(1, 768, 3072), (1, 3072, 768), (1, 1024, 1024), (1, 333, 1001), (5, 130, 67)]
    for shape in shapes:
        print("  ", one_matrix(comm, shape, dtype, "default"))
    for name in ("jordan", "quintic", "cans"):
        print("  ", name, one_matrix(comm, (1, 256, 512), dtype, name))


def alone(case, *args):
    """On a new communicator, so that a case which breaks it does not fail the next."""
    with pm.init("nccl", timeout=60) as comm:
        detail = case(comm, *args)
    assert not contexts._contexts
    return detail


def on_the_gpu():
    from polarmesh.native.loader import load

    print(torch.__version__, torch.cuda.get_device_name(), load(CUSOLVERMP))
    for dtype in DTYPES:
        report(f"accuracy in {dtype}", alone, accuracy, dtype)
    for case in (*COMMON, side_stream, reuse_on_the_gpu, doctor_uses_it):
        report(case.__name__, alone, case)
    for shape in ((8, 24), (96, 256)):
        report(f"stability at {shape}", alone, stability, *shape)
    report("borrowed group", borrowed_nccl_group)
    assert not contexts._handles
    report("left open at exit", lambda: one_matrix(pm.init("nccl", timeout=60)))


if __name__ == "__main__":
    {"stand-in": on_the_stand_in, "real": on_the_gpu}[sys.argv[1]]()
    print("finished")
    sys.exit(f"failed: {failures}" if failures else 0)
