"""QK-clip on four ranks, against one process with the joined batch. Run by test_ranks.py."""

import copy
import os
import warnings

import multirank
import pytest
import rank_cases
import torch
import torch.distributed as dist
from attention_models import WIDTH, Attention, watch
from optim_helpers import give_gradients
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import polarmesh as pm

CASES = {}
BACKEND = multirank.backend()
DEVICE = "cuda" if BACKEND == "nccl" else "cpu"


def case(function):
    CASES[function.__name__] = function
    return function


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def true_weights(optimizer):
    """Each stored weight plus its residual."""
    state, params = optimizer.full_state_dict()["state"], optimizer.param_groups[0]["params"]
    return [whole(p).detach().float().cpu() + state[k]["residual"] for k, p in enumerate(params)]


class TransposedAttention(nn.Module):
    """With a weight that lies as GPT-2's does."""

    def __init__(self):
        super().__init__()
        self.num_heads, self.head_dim, self.c_attn = 4, WIDTH // 4, Conv1D(3 * WIDTH, WIDTH)


class Conv1D(nn.Module):
    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.nx, self.weight = nf, nx, nn.Parameter(torch.randn(nx, nf))


def layers(*kinds, **sizes):
    torch.manual_seed(0)
    built = (
        Attention(kind, **sizes | {"kv_heads": 4} if kind == "latent" else sizes) for kind in kinds
    )
    return nn.Sequential(*built).to(DEVICE)


def split_by_head(model, mesh):
    plan = dict.fromkeys(["wq", "wk", "wv", "wkv_b", "query_key_value", "qkv"], ColwiseParallel())
    for layer in model:
        own = {name: style for name, style in plan.items() if hasattr(layer, name)}
        parallelize_module(layer, mesh, own | {"wo": RowwiseParallel()})
    return model


def compare(model, spread, share, shares, optimizer=None, **options):
    """`spread` distributes the model, after the clip is made. This rank has one of the `shares`."""
    alone, x = copy.deepcopy(model), 3 * torch.randn(4, 9, WIDTH).to(DEVICE)
    before = copy.deepcopy(model)
    reference = watch(alone, pm.QKClip(alone, 2.0, comm=False))
    alone(x)
    reference.step()
    assert not all(map(torch.equal, alone.parameters(), before.parameters()))
    clip = watch(model, pm.QKClip(model, 2.0, **options))
    spread(model)(x.chunk(shares)[share])
    if optimizer:
        optimizer.step()
    clip.step()
    torch.testing.assert_close(clip.max_logits(), reference.max_logits())
    found = {name: whole(value) for name, value in model.state_dict().items()}
    torch.testing.assert_close(found, dict(alone.state_dict()))


@case
def replicas(comm):
    for given in comm, "auto":
        compare(layers("separate", "fused"), lambda model: model, comm.rank, 4, comm=given)


@case
def replicas_that_only_the_optimizer_or_the_wrapper_knows_of(comm):
    model = layers("separate")
    compare(model, lambda model: model, comm.rank, 4, pm.Muon(model.parameters(), comm=comm))
    wrapped = nn.parallel.DistributedDataParallel(layers("separate"))
    clip = pm.QKClip(wrapped)
    clip.observe(wrapped.module[0], max_logits=torch.eye(4, device=DEVICE)[comm.rank])
    clip.step()
    assert clip.max_logits()["0"].tolist() == [1] * 4


@case
def replicas_stay_equal_when_the_scaler_skips_the_first_step(comm):
    for given in comm, "auto":
        model = layers("separate")
        optimizer = pm.Muon(model.parameters(), comm=given)
        compare(model, lambda model: model, comm.rank, 4)
        assert not optimizer.state


@case
def replicas_that_only_the_averager_knows_of(comm):
    model = layers("separate")
    with pm.GradientAverager(model, comm):
        compare(model, lambda model: model, comm.rank, 4)


@case
def replicas_that_nobody_knows_of_are_warned_of(comm):
    layer = Attention().to(DEVICE)
    clip = pm.QKClip(layer)
    clip.observe(layer, max_logits=torch.ones(4, device=DEVICE))
    with pytest.warns(UserWarning, match="1 of this job's 4 ranks") as caught:
        clip.step()
    assert caught[0].filename == __file__


@case
def a_layer_that_ran_on_one_rank_is_clipped_on_all(comm):
    layer = layers("separate")[0]
    before, clip = layer.wk.weight.clone(), pm.QKClip(layer, comm=comm)
    if comm.rank == 2:
        clip.observe(layer, max_logits=torch.full((4,), 400.0, device=DEVICE))
    clip.step()
    assert torch.equal(layer.wk.weight, before / 2)


@case
def ranks_with_different_layers_are_refused(comm):
    with pytest.raises(pm.CommunicationError, match="different attention layers"):
        pm.QKClip(Attention(heads=4 if comm.rank else 2), comm=comm)


@case
def fsdp2_with_uneven_and_empty_shards(comm):
    for shape, names in ((4,), ("shard",)), ((2, 2), ("copy", "shard")):
        mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=names)
        model = layers("separate", "fused", heads=3, kv_heads=1).append(layers("latent")[0])
        compare(model, lambda model, mesh=mesh: fully_shard(model, mesh=mesh), comm.rank, 4)


@case
def tensor_parallelism_with_fsdp2_or_with_replicas(comm):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("data", "heads"))
    kinds, share = ("separate", "interleaved", "latent"), mesh.get_local_rank("data")

    def split(model):
        return split_by_head(model, mesh["heads"])

    compare(layers(*kinds), lambda model: fully_shard(split(model), mesh=mesh["data"]), share, 2)
    with comm.split(mesh.get_local_rank("heads")) as copies:
        compare(layers(*kinds), split, share, 2, comm=copies)

    layer = split(layers("separate"))[0]
    clip, q = pm.QKClip(layer, comm=False), torch.randn(2, 4, 8, 6).to(DEVICE)
    clip.observe(layer, *[distribute_tensor(q, mesh["heads"], [Shard(1)])] * 2)
    clip.step()
    torch.testing.assert_close(clip.max_logits()[""], q.square().sum(3).amax((0, 2)) / 6**0.5)
    with pytest.raises(ValueError, match="no rank has whole sequences"):
        clip.observe(layer, *[distribute_tensor(q, mesh["heads"], [Shard(2)])] * 2)
    layer = split(layers("fused"))[0]
    with pytest.raises(ValueError, match="cuts across"):
        pm.QKClip(layer).observe(layer, q[:, :2], q[:, :1])


@case
def sharded_residuals_are_scaled(comm):
    """`shard_state` does not concern DTensors, so it must not cost them precision."""
    mesh = init_device_mesh(DEVICE, (4,))
    for bits, options in (32, {}), (32, {"comm": comm, "shard_state": True}), (8, {}):
        layer = fully_shard(layers("separate")[0].bfloat16(), mesh=mesh)
        weight, clip = layer.wk.weight, pm.QKClip(layer, comm=False)
        optimizer = pm.Muon([weight], lr=0.01, state_bits=bits, **options)
        layer(torch.randn(2, 9, WIDTH).to(DEVICE, torch.bfloat16)).sum().backward()
        optimizer.step()
        for logit in 100.02, 130.0:
            (before,) = true_weights(optimizer)
            clip.observe(layer, max_logits=torch.full((4,), logit - 3 + comm.rank, device=DEVICE))
            clip.step()
            (after,), rounding = true_weights(optimizer), 1e-6 if bits == 32 else 2**-15
            torch.testing.assert_close(after, before * (100 / logit) ** 0.5, rtol=rounding, atol=0)


@case
def residuals_of_sharded_state_are_scaled_on_their_owners(comm):
    """Whole under Muon, and divided under AdamW, where GPT-2's rows are its inputs."""
    for kind, rule, bits in ("separate", "muon", 32), ("separate", "adamw", 8), (None, "adamw", 16):
        torch.manual_seed(0)
        layer = (Attention(kind) if kind else TransposedAttention()).to(DEVICE, torch.bfloat16)
        twin, clip = copy.deepcopy(layer).float(), pm.QKClip(layer)
        options = {"rule": rule, "state_bits": bits, "comm": comm, "shard_state": True}
        optimizer = pm.Muon(layer.parameters(), 0.01, **options)
        give_gradients(list(layer.parameters()), 0)
        optimizer.step()
        assert len(optimizer.plan()[0].owners) == (1 if rule == "muon" else 4)
        with torch.no_grad():
            for parameter, value in zip(twin.parameters(), true_weights(optimizer), strict=True):
                parameter.copy_(value)
        before, reference = copy.deepcopy(twin), pm.QKClip(twin, comm=False)
        # So near the threshold that a weight scaled by itself would round back to what it was.
        for each, module in (clip, layer), (reference, twin):
            each.observe(module, max_logits=torch.tensor([100.1, 0, 100.04, 50], device=DEVICE))
            each.step()
        expected, start, found = (
            torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])
            for tensors in (twin.parameters(), before.parameters(), true_weights(optimizer))
        )
        assert torch.equal(found[expected == start], start[expected == start])
        torch.testing.assert_close(found, expected, rtol=1e-6 if bits == 32 else 2**-14, atol=0)
        stored = torch.cat([parameter.detach().flatten() for parameter in layer.parameters()])
        assert (comm.all_gather(stored[None]) == stored).all()


if __name__ == "__main__":
    warnings.filterwarnings("error", "QKClip")
    os.environ["LOCAL_RANK"] = "0"  # on NCCL the ranks share one GPU
    dist.init_process_group(BACKEND)
    with pm.init(BACKEND, timeout=60.0, device=DEVICE) as world:
        rank_cases.run_all(CASES, world, world.barrier)
    dist.destroy_process_group()
