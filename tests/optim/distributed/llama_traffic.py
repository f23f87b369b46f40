"""Counts the collectives of real steps on the `llama-1b` set. It needs 60 GB of GPU memory."""

import os

import pytest
import torch
import torch.distributed as dist
import traffic
from matrices import error
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import polarmesh as pm
from polarmesh.bench.muon.shapes import MODELS

SHAPES = [(rows, cols) for count, rows, cols in MODELS["llama-1b"] for _ in range(count)]


def gradient(index):
    return torch.randn(
        SHAPES[index], generator=torch.Generator("cuda").manual_seed(index), device="cuda"
    )


def count(name, spread, whole, comm, elements_sent):
    params = [torch.nn.Parameter(spread(torch.zeros(shape, device="cuda"))) for shape in SHAPES]
    for index, param in enumerate(params):
        param.grad = spread(gradient(index))
    optimizer = pm.Muon(params, 1.0, 0.0, adjust_lr_fn="match_rms_adamw", comm=comm)
    optimizer.step()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with traffic.recorded() as calls:
        optimizer.step()
    borrowed, sent = torch.cuda.max_memory_allocated() - before, sum(c.nbytes for c in calls)
    print(f"{name}: {len(calls)} collectives, {sent} bytes, {borrowed / 2**20:.0f} MiB borrowed")
    assert len(calls) <= 12
    assert sent == pytest.approx(2 * elements_sent * sum(p.numel() for p in params), rel=0.1)
    for index in 0, 63, 64, 111:
        update = pm.orthogonalize(gradient(index), "fast")  # Muon's default schedule
        expected = -2 * 0.2 * max(SHAPES[index]) ** 0.5 * update
        assert error(whole(params[index]), expected) < 1.5e-2


if __name__ == "__main__":
    os.environ["LOCAL_RANK"] = "0"  # the ranks share one GPU
    dist.init_process_group("nccl")
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    count(
        "FSDP2",
        lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None),
        lambda param: param.full_tensor(),
        None,
        2 / mesh.size(),
    )
    with pm.init("nccl", device="cuda:0") as world:
        count("replicated", lambda tensor: tensor, lambda param: param, world, 1)
    dist.destroy_process_group()
