"""Offload under FSDP2 and on replicas, beside the same run without it."""

import functools
import math
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import rank_cases
import torch
import torch.distributed as dist
from optim.offload.offload_runs import (
    assert_same_weights,
    loss_of,
    new_model,
    optimizer_for,
    rounding,
    whole,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import polarmesh as pm
from polarmesh.optim.offload.host_gradient import HostGradient
from polarmesh.optim.planning import buckets


def build(world, layout, dtype=None, **options):
    # The two clip by norms that differ by rounding, which this model's flat gradients magnify.
    dtype = dtype or (torch.float64 if world.device.type == "cpu" else torch.float32)
    model, averager = new_model(world.device, dtype), None
    if layout == "fsdp":
        return fully_shard(model, mesh=world.mesh), optimizer_for(model, **options), None
    optimizer = optimizer_for(model, comm=world.comm, shard_state=layout != "replicas", **options)
    averager = pm.GradientAverager(
        model, world.comm, optimizer=optimizer if layout == "owners" else None
    )
    return model, optimizer, averager


def train(world, model, optimizer, averager, steps, clips=False):
    for step in steps:
        for part in range(1 if averager else 2):
            loss_of(model, 100 * world.rank + 10 * step + part).backward()
        if averager:
            averager.finish()
        elif clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        elif step == 1 and world.rank == 1:
            model.fused.weight.grad.to_local()[-1, 0] = math.inf
        optimizer.step()
        optimizer.zero_grad()


def tolerance(world):
    return 1e-10 if world.device.type == "cpu" else rounding(world.device)


def steps_as_without_offload(layout, offload, options, world):
    options |= {"max_grad_norm": 0.05, "track_stats": True}
    ours, theirs = (build(world, layout, offload=mode, **options) for mode in (offload, None))

    for each in ours, theirs:
        train(world, *each, range(2))
        each[1].load_state_dict(
            each[1].state_dict() if layout == "fsdp" else each[1].full_state_dict()
        )
        train(world, *each, [2])

    assert_same_weights(ours[0], theirs[0], tolerance(world))
    torch.testing.assert_close(ours[1].grad_norm, theirs[1].grad_norm, rtol=1e-3, atol=0)
    torch.testing.assert_close(ours[1].stats(), theirs[1].stats(), rtol=1e-2, atol=0)
    assert ours[1].skipped_steps() == ({"fused": 1} if layout == "fsdp" else {})
    assert ours[1].state[ours[0].experts]["momentum_buffer"].is_cpu


def narrow_state_under_fsdp2(world):
    options = {"dtype": torch.bfloat16, "state_bits": 8, "backend": "torch"}
    ours, theirs = (build(world, "fsdp", offload=mode, **options) for mode in ("all", None))

    for each in ours, theirs:
        train(world, *each, range(3))

    assert_same_weights(ours[0], theirs[0])
    states = (each[1].full_state_dict()["state"] for each in (ours, theirs))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def torchs_clipping_under_fsdp2(world):
    ours, theirs = (build(world, "fsdp", offload=mode) for mode in ("all", None))

    for each in ours, theirs:
        train(world, *each, range(2), clips=True)

    assert_same_weights(ours[0], theirs[0], tolerance(world))
    loss_of(ours[0], 0).backward()
    with mock.patch.object(HostGradient, "fetched", side_effect=AssertionError("it was fetched")):
        assert torch.nn.utils.clip_grad_norm_(ours[0].parameters(), 0.05).item() > 0
    with pytest.raises(pm.PolarmeshError, match="is in host memory"):
        dist.all_reduce(ours[0].experts.grad.to_local())


def replicas_cannot_offload_gradients(world):
    with pytest.raises(ValueError, match="use offload='state'"):
        build(world, "replicas", offload="all")


def ranks_that_differ_change_nothing(world):
    model, optimizer, _ = build(world, "fsdp", offload="state")
    train(world, model, optimizer, None, [0])
    before = whole(model.embedding.weight).clone()
    optimizer.param_groups[-1]["momentum"] = 0.5 + 0.1 * world.rank

    with pytest.raises(pm.CommunicationError, match="options differ"):
        train(world, model, optimizer, None, [2, 4])  # On NCCL it is the next step that raises.

    assert torch.equal(whole(model.embedding.weight), before)


RUNS = {
    "fsdp_state": ("fsdp", "state", {"rule": "dion2"}),
    "fsdp_all": ("fsdp", "all", {"rule": "normuon"}),
    "replicas": ("replicas", "state", {}),
    "shard_state": ("shard_state", "state", {}),
    "owners": ("owners", "state", {}),
}
OTHERS = (
    narrow_state_under_fsdp2,
    torchs_clipping_under_fsdp2,
    replicas_cannot_offload_gradients,
    ranks_that_differ_change_nothing,
)

if __name__ == "__main__":
    device = torch.device(sys.argv[1])
    if device.type == "cuda":
        torch.cuda.set_device(device)  # The ranks share one GPU.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    buckets.OFFLOADED_BUCKET_WEIGHTS = 500
    cases = {
        name: functools.partial(steps_as_without_offload, *args) for name, args in RUNS.items()
    }
    world = SimpleNamespace(
        rank=dist.get_rank(),
        device=device,
        mesh=init_device_mesh(device.type, (dist.get_world_size(),)),
        comm=pm.Communicator.from_process_group(timeout=60, device=device),
    )
    rank_cases.run_all(cases | {case.__name__: case for case in OTHERS}, world, dist.barrier)
    dist.destroy_process_group()
