"""Prints what the planner makes of large models under FSDP2. It runs no product or transfer."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from polarmesh.bench.muon.shapes import Batch
from polarmesh.optim.cut import Cut
from polarmesh.optim.tensors.dtensors import Sharding
from polarmesh.optim.tensors.geometry import geometry_of
from polarmesh.ortho.planning.planner import kernel_plan
from polarmesh.ortho.schedule import Schedule
from polarmesh.ortho.sharded.distribution import Block
from polarmesh.ortho.sharded.method import kernel_method
from polarmesh.ortho.sharded.owners import Task
from polarmesh.ortho.sharded.plan import MeshPlan, plan_mesh

MODELS: dict[str, tuple[Batch, ...]] = {
    "llama-70b": ((160, 8192, 8192), (160, 1024, 8192), (160, 28672, 8192), (80, 8192, 28672)),
    # 65 layers of width 7168, each with 256 experts of width 2048, as separate matrices.
    "256-experts": (
        (130, 7168, 7168), (130, 1024, 7168), (65, 256, 7168), (33280, 2048, 7168),
        (16640, 7168, 2048),
    ),
}  # fmt: skip


@dataclass(frozen=True)
class ModelledStep:
    model: str
    ranks: int
    matrices: int
    busiest_flops: float
    mean_flops: float
    busiest_bytes: int
    """Sent to other ranks."""
    mean_bytes: int
    buffer_bytes: int
    rounds: int
    planning_seconds: float
    """The one figure that is measured."""


def tasks_for(batches: Sequence[Batch], sharding: Sharding) -> list[Task]:
    """As the Triton kernels would run the schedule that Muon takes."""
    schedule, tasks = Schedule.named("fast"), []
    for count, rows, cols in batches:
        (where,) = geometry_of((rows, cols), Cut(), sharding).distributions
        plan = kernel_plan(schedule, where.shape)
        assert plan is not None
        tasks += [Task(where, kernel_method(schedule, min(rows, cols), plan))] * count
    return tasks


def model_step(model: str, ranks: int) -> ModelledStep:
    began = time.perf_counter()
    plan = plan_mesh(tasks_for(MODELS[model], Sharding((ranks,), ((0, 0),))))
    seconds, sent = time.perf_counter() - began, _bytes_sent(plan)
    return ModelledStep(
        model, ranks, len(plan.owners), float(plan.flops.max()), float(plan.flops.mean()),
        int(max(sent)), int(sum(sent) / ranks), plan.nbytes, len(plan.rounds), seconds,
    )  # fmt: skip


def _bytes_sent(plan: MeshPlan) -> list[float]:
    """By each rank of a mesh with one axis."""
    (ranks,) = plan.mesh
    sent = np.zeros(ranks)
    owners: dict[tuple[Task, Block, bool], list[int]] = {}
    for each in plan.rounds:
        for _, task, block, (owner,) in each.units:
            owners.setdefault((task, block, each.pattern.by_gram), []).append(owner)
    for (task, block, by_gram), of_units in owners.items():
        where, method, _ = task
        parts = (held and held.overlap(block) for held in map(where.block_at, np.ndindex(ranks)))
        held = method.wire.itemsize * np.array([p.rows * p.cols if p else 0 for p in parts])
        reduced = by_gram * len(method.plan.passes) * 4 * method.short**2 * (1 - 1 / ranks)
        sent += len(of_units) * held
        for owner, count in Counter(of_units).items():
            sent[owner] += count * (held.sum() - 2 * held[owner] + reduced)
    return list(sent)


if __name__ == "__main__":
    print(
        "| Model | Ranks | Busiest rank's TFLOP | Over the mean | Its GB sent | Over the mean |",
        end="",
    )
    print(" Buffers, MiB | Rounds | Planning, s |\n" + "|---" * 9 + "|")
    for model in MODELS:
        for ranks in 8, 64, 1024:
            step = model_step(model, ranks)
            print(
                f"| {model} | {ranks:,} | {step.busiest_flops / 1e12:,.1f} "
                f"| {step.busiest_flops / step.mean_flops:.3f} | {step.busiest_bytes / 1e9:.2f} "
                f"| {step.busiest_bytes / step.mean_bytes:.3f} | {step.buffer_bytes / 2**20:,.0f} "
                f"| {step.rounds} | {step.planning_seconds:.2f} |"
            )
