"""The planner and the exchange on meshes too large for real processes, with threads as ranks."""

import itertools
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import plans
import pytest
import torch
from matrices import error

import polarmesh as pm
from polarmesh.bench.muon import shapes
from polarmesh.optim.cut import Cut
from polarmesh.optim.tensors.dtensors import Sharding
from polarmesh.optim.tensors.geometry import geometry_of
from polarmesh.ortho.schedules.program import STORED_NORM
from polarmesh.ortho.sharded.compute import compute_batch
from polarmesh.ortho.sharded.distribution import from_runs
from polarmesh.ortho.sharded.exchange import Exchange
from polarmesh.ortho.sharded.method import method_for
from polarmesh.ortho.sharded.owners import Task
from polarmesh.ortho.sharded.plan import BudgetTooSmall, plan_mesh
from polarmesh.ortho.sharded.route import Hop

DEFAULT, CPU = pm.Schedule.named("default"), torch.device("cpu")
# The interpreter keeps a kernel's state in globals, so only collectives let another rank run.
ONE_AT_A_TIME = threading.Lock()


class Axis:
    """The collectives of one line of the mesh."""

    def __init__(self, size):
        self.size, self.barrier, self.board = size, threading.Barrier(size, timeout=120), {}

    def swap(self, rank, value):
        ONE_AT_A_TIME.release()
        try:
            self.board[rank] = value
            self.barrier.wait()
            values = [self.board[peer] for peer in range(self.size)]
            self.barrier.wait()
            return values
        finally:
            ONE_AT_A_TIME.acquire()

    def comm(self, rank):
        def all_to_all(tensor, sent, received, out, async_op=False):
            parts = [row[rank] for row in self.swap(rank, tensor.clone().split(sent))]
            assert [len(part) for part in parts] == received
            return (
                SimpleNamespace(wait=lambda: out.copy_(torch.cat(parts)))
                if async_op
                else out.copy_(torch.cat(parts))
            )

        def all_gather(tensor, out, async_op):
            parts = self.swap(rank, tensor.clone())
            return SimpleNamespace(wait=lambda: out.copy_(torch.cat(parts)))

        def all_reduce(tensor):
            tensor.copy_(sum(self.swap(rank, tensor.clone())))

        calls = {"all_to_all": all_to_all, "all_gather": all_gather, "all_reduce": all_reduce}
        return SimpleNamespace(backend="threads", **calls)


def run_on_threads(plan, tasks, inputs):
    """Each rank's (matrix, block, result) triples, and its exchange."""
    ranks, axes = list(itertools.product(*map(range, plan.mesh))), {}
    comms = {
        rank: [
            axes.setdefault((k, rank[:k], rank[k + 1 :]), Axis(size)).comm(rank[k])
            for k, size in enumerate(plan.mesh)
        ]
        for rank in ranks
    }

    def work(rank):
        exchange, results = Exchange(plan, rank), []

        def compute(number, source, target):
            for batch in (route := exchange.routes[number]).batches:
                compute_batch(route, batch, source, target, comms[rank])

        def pack(number, buffer):
            buffer.fill_(math.nan)
            for matrix, block, sent, _ in exchange.routes[number].pieces:
                if sent is not None:
                    part = inputs[matrix][block.within(tasks[matrix].distribution.whole)]
                    buffer[sent : sent + part.numel()] = part.flatten()

        def unpack(number, buffer):
            for matrix, block, _, at in exchange.routes[number].pieces:
                results.append((matrix, block, buffer[at:][: math.prod(block[2:])].clone()))

        with ONE_AT_A_TIME:
            stages = SimpleNamespace(pack=pack, compute=compute, unpack=unpack)
            exchange(comms[rank], inputs[0].new_empty(exchange.nbytes, dtype=torch.uint8), stages)
        return results, exchange

    with ThreadPoolExecutor(len(ranks)) as pool:
        return dict(zip(ranks, pool.map(work, ranks), strict=True))


def check_results(plan, tasks, dtype, device, tolerance, backend="torch"):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(t.distribution.shape, generator=generator, dtype=dtype) for t in tasks]
    inputs = [(STORED_NORM / x.norm() * x).to(device) for x in inputs]
    expected = [pm.orthogonalize(x, backend=backend) for x in inputs]
    for rank, (results, exchange) in run_on_threads(plan, tasks, inputs).items():
        assert exchange.nbytes <= plan.nbytes
        wholes = [torch.full_like(x, math.nan) for x in inputs]
        for matrix, block, values in results:
            wholes[matrix][block.within(tasks[matrix].distribution.whole)] = values.view(block[2:])
        for task, whole, right in zip(tasks, wholes, expected, strict=True):
            held = torch.zeros_like(whole, dtype=torch.bool)
            for part in task.distribution.parts_at(rank, task.distribution.whole):
                held[part.within(task.distribution.whole)] = True
            assert torch.equal(~whole.isnan(), held)
            if held.any():
                assert error(whole[held][None], right[held][None]) < tolerance


def tasks_of(shape, cut, sharding, dtype=torch.float64, device=CPU, backend="torch"):
    return [
        Task(where, method_for(DEFAULT, where.shape, dtype, device, backend, compact=True))
        for where in geometry_of(shape, cut, sharding).distributions
    ]


@pytest.mark.parametrize("seed", range(40))
def test_any_mesh_and_budget_gives_each_rank_its_part(seed):
    dice = random.Random(seed)
    mesh = dice.choice([(5,), (8,), (2, 3), (3, 1), (2, 2, 2), (2, 2, 3)])
    tasks = []
    for _ in range(dice.randint(1, 6)):
        stack = dice.choice([(), (), (3,), (2, 2)])
        shape = (*stack, dice.choice([2, 6, 18, 48]), dice.choice([1, 7, 18, 80]))
        cutting = [axis for axis in dice.sample(range(len(mesh)), len(mesh)) if dice.random() < 0.7]
        sharding = Sharding(mesh, tuple((axis, dice.randrange(len(shape))) for axis in cutting))
        split = dice.choice([None, (shape[-2] // 2,) * 2])
        tasks += tasks_of(shape, Cut(bool(stack), split=split), sharding) * dice.randint(1, 4)
    budget, path = dice.choice([None, 0, 0]), dice.choice(["auto", "auto", "gram", "gather"])
    while True:
        try:
            plan = plan_mesh(tasks, budget, path)
            break
        except BudgetTooSmall as refusal:
            budget = refusal.nbytes * dice.choice([1, 4])
    assert budget is None or plan.nbytes <= budget
    check_results(plan, tasks, torch.float64, CPU, 1e-7)


@pytest.mark.parametrize("seed", range(12))
def test_ranges_that_begin_inside_a_row_or_are_empty(seed):
    dice, tasks = random.Random(seed), []
    for shape in (1, 7), (6, 18), (48, 7), (18, 18):
        elements = math.prod(shape)
        bounds = [0, *sorted(dice.choices([0, *range(elements), elements], k=4)), elements]
        where = from_runs(shape, bounds)
        for rank, run in enumerate(itertools.pairwise(bounds)):
            numbers = torch.arange(elements).view(shape)
            parts = (numbers[p.within(where.whole)] for p in where.parts_at((rank,), where.whole))
            assert [n for part in parts for n in part.flatten().tolist()] == [*range(*run)]
        method = method_for(DEFAULT, shape, torch.float64, CPU, "torch", compact=True)
        tasks += [Task(where, method)] * 2
    plan = plan_mesh(tasks, path=["auto", "gram", "gather"][seed % 3])
    check_results(plan, tasks, torch.float64, CPU, 1e-7)


def test_an_owner_joins_only_the_split_rows_and_local_rounds_go_last():
    method = method_for(DEFAULT, (6, 16), torch.float64, CPU, "torch", compact=True)
    ranges = [0, 96, 96, 96], [0, 20, 24, 96], [0, 0, 40, 96]
    plan = plan_mesh([Task(from_runs((6, 16), each), method) for each in ranges], path="gather")
    assert [each.pattern.is_local for each in plan.rounds] == [False, True]
    exchanges = [Exchange(plan, (rank,), lambda _: True) for rank in range(3)]
    assert all(exchange.nbytes <= plan.nbytes for exchange in exchanges)
    steps = (step for exchange in exchanges for step in exchange.routes[0].inbound)
    moves = [move for step in steps if not isinstance(step, Hop) for move in step.moves]
    assert sorted(move.rows * move.cols for move in moves) == [4, 4, 8, 8, 8]


@pytest.mark.parametrize("path", ["gram", "gather"])
def test_on_the_kernels(kernel_device, path):
    device, tasks = torch.device(kernel_device), []
    for shape, dim in ((20, 75), 1), ((70, 18), 1), ((2, 5), 1):
        sharding = Sharding((2,), ((0, dim),))
        tasks += tasks_of(shape, Cut(), sharding, torch.float32, device, "triton")
    check_results(plan_mesh(tasks, path=path), tasks, torch.float32, device, 1.5e-2)


def test_an_18_row_matrix_on_8_ranks():
    tasks = tasks_of((18, 12), Cut(), Sharding((8,), ((0, 0),)))
    assert len(tasks[0].distribution.blocks) == 6
    for path in "gram", "gather":
        check_results(plan_mesh(tasks, path=path), tasks, torch.float64, CPU, 1e-9)


def test_a_matrix_too_costly_or_too_large_for_one_owner_takes_the_gram_path():
    fsdp = Sharding((8,), ((0, 0),))
    layers = plans.tasks_for([(64, 4096, 4096)], fsdp)
    assert None not in plan_mesh(layers).owners
    owners = plan_mesh(layers + plans.tasks_for([(1, 2**18, 4096)], fsdp), 2**40).owners
    assert [owner is None for owner in owners] == [False] * 64 + [True]
    assert set(plan_mesh(layers, 32 * 2**20).owners) == {None}


LAYOUTS = {
    "replicated": (Sharding((4,)), 1.0),
    "FSDP2": (Sharding((4,), ((0, 0),)), 2 / 4),
    "tensor parallel": (Sharding((4,), ((0, 1),)), 2 / 4),
    # Half of each matrix comes back by all-gather, and one hop brings half of them in and out.
    "HSDP": (Sharding((2, 2), ((1, 0),)), 1 / 2 + 2 / 4),
    "FSDP2 and tensor parallel": (Sharding((2, 2), ((1, 0), (0, 0))), 2 * 2 / 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_llama_1b_on_4_ranks_needs_few_collectives_and_the_formulas_bytes(layout):
    sharding, share = LAYOUTS[layout]
    batches = shapes.MODELS["llama-1b"]
    plan = plan_mesh(plans.tasks_for(batches, sharding))
    for rank in itertools.product(*map(range, sharding.mesh)):
        sizes = []
        for route in Exchange(plan, rank).routes:
            assert route.pattern.inbound.itemsize == route.pattern.outbound.itemsize == 2
            hops = [step for step in route.inbound if isinstance(step, Hop)]
            sizes += [sum(side) for hop in hops for side in (hop.sent, hop.received)]
            sizes += [sum(gather.levelling.sent) for gather in route.gathers if gather.levelling]
            sizes += [gather.chunk * gather.ranks for gather in route.gathers]
        # A step also has a check of consistency and a sum of norms along each axis.
        assert len(sizes) + 2 * len(sharding.mesh) <= 12
        assert sum(sizes) == pytest.approx(share * sum(map(math.prod, batches)), rel=0.1)


def test_under_hsdp_a_product_holds_up_no_earlier_rounds_transfer():
    """The collectives run in turn, and each round's way back waits for its products."""
    plan = plan_mesh(plans.tasks_for(shapes.MODELS["llama-8b"], Sharding((2, 4), ((1, 0),))))
    orders = set()
    for rank in itertools.product(range(2), range(4)):
        order = [(number, step.kind) for number, step in Exchange(plan, rank).order]
        orders.add(tuple(entry for entry in order if entry[1] in ("hop", "gather")))
        for number in range(len(plan.rounds) - 1):
            assert order.index((number, "gather")) < order.index((number + 1, "compute"))
            assert order.index((number + 1, "hop")) < order.index((number, "compute"))
    assert len(orders) == 1
    assert len(plan.rounds) > 3


@pytest.mark.parametrize("model", plans.MODELS)
@pytest.mark.parametrize("ranks", [8, 64])
def test_large_models_are_balanced(model, ranks):
    row = plans.model_step(model, ranks)
    assert row.busiest_flops < 1.1 * row.mean_flops
    assert row.buffer_bytes <= 2**31
