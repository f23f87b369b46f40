"""FSDP2 with weights, gradients and state on the host, beside the same run without offloading."""

import functools
import sys
from types import SimpleNamespace
from unittest import mock

import rank_cases
import torch
import torch.distributed as dist
from matrices import error
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import polarmesh as pm
from polarmesh.optim.step.torch import executor

FP16_ROUNDING = 1.5e-2


def build(world, offloaded, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(48, 65), nn.Tanh(), nn.Linear(65, 48)).to(world.device)
    policy = CPUOffloadPolicy(world.device.type == "cuda") if offloaded else OffloadPolicy()
    fully_shard(model, mesh=world.mesh, offload_policy=policy)
    return model, pm.Muon(model.parameters(), 0.01, **options)


def weights(world, model):
    # On one rank, the full tensor is the parameter's own.
    return [param.detach().to(world.device).full_tensor().clone() for param in model.parameters()]


def train(world, model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(10 * step + world.rank)
        x, y = torch.randn(2, 256, 48, generator=generator).to(world.device)
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


def steps_and_resumes_as_without_offloading(options, world):
    twin, reference = build(world, False, options)
    start = weights(world, twin)
    train(world, twin, reference, range(3))

    model, optimizer = build(world, True, options)
    compute = executor._Stages.compute
    with mock.patch.object(executor._Stages, "compute", autospec=True, side_effect=compute) as spy:
        train(world, model, optimizer, range(2))
    assert {call.args[2].device for call in spy.call_args_list} == {world.device}
    for saved in optimizer.state_dict(), optimizer.full_state_dict():
        optimizer = pm.Muon(model.parameters(), 0.01, **options)
        optimizer.load_state_dict(saved)
    train(world, model, optimizer, [2])

    held = [*model.parameters(), *(t for own in optimizer.state.values() for t in own.values())]
    assert {tensor.device.type for tensor in held} == {"cpu"}
    for before, *ends in zip(start, weights(world, model), weights(world, twin), strict=True):
        assert error(*(end - before for end in ends)) < FP16_ROUNDING


OPTIONS = {
    "muon": {},
    "normuon_clipped": {"rule": "normuon", "max_grad_norm": 0.01, "track_stats": True},
    "narrow_state": {"state_bits": 16},
}

if __name__ == "__main__":
    device = torch.device(sys.argv[1])
    if device.type == "cuda":
        torch.cuda.set_device(device)  # the ranks share one GPU
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    case = steps_and_resumes_as_without_offloading
    cases = {name: functools.partial(case, options) for name, options in OPTIONS.items()}
    world = SimpleNamespace(rank=dist.get_rank(), device=device, mesh=mesh)
    rank_cases.run_all(cases, world, dist.barrier)
    dist.destroy_process_group()
