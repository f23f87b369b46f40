"""Replicas that differ are an error on every rank, unless they differ only by rounding."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import traffic
from option_cases import pair_for
from pairs import case
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import Replicate, Shard

import polarmesh as pm
from polarmesh.optim import groups
from polarmesh.optim.ranks import drift
from polarmesh.optim.tensors.dtensors import local

SHAPES = (16, 8), (3,), (8, 8)


def layouts(world):
    """Every way of holding replicas: the specs, and the optimizer's options."""
    yield [(shape, None) for shape in SHAPES], {}
    yield [(shape, None) for shape in SHAPES], {"shard_state": True}
    yield [(shape, [Replicate()]) for shape in SHAPES], {}
    if world.size == 4:  # HSDP, where the last rank's shard has one replica of the three others
        yield [(shape, [Replicate(), Shard(0)]) for shape in SHAPES], {"mesh": world.meshes.grid}


def snapshot(pair):
    states = (pair.optimizer.state.get(param, {}) for param in pair.params)
    tensors = [*pair.params, *(value for state in states for value in state.values())]
    return [local(tensor).detach().clone() for tensor in tensors]


@contextlib.contextmanager
def refused(pair, message):
    before = snapshot(pair)
    with pytest.raises(pm.CommunicationError, match=message):
        yield
    torch.testing.assert_close(snapshot(pair), before, rtol=0, atol=0, equal_nan=True)


def spoil(world, tensor, change):
    """Changes the last rank's copy, and returns what undoes that."""
    values = local(tensor).detach()
    original = values.clone()
    if world.is_last:
        values.copy_(change(original.clone()))
    return lambda: values.copy_(original)


def one_element(values):
    values.view(-1)[-1] += values.abs().max()
    return values


CHANGES = (
    torch.neg,
    lambda x: x.roll(1, 0),
    lambda x: x.roll(1, -1),
    one_element,
    lambda x: 1.01 * x,
)


@case
def replicas_that_differ_are_refused_before_the_first_step(world):
    for specs, options in layouts(world):
        pair = pair_for(world, specs, **options)
        pair.give_gradients(0)
        for change in CHANGES:
            for kind, tensor in ("weights", pair.params[2]), ("gradients", pair.params[2].grad):
                undo = spoil(world, tensor, change)
                with refused(pair, f"replicas of group2.param0 have different {kind}"):
                    pair.optimizer.step()
                undo()
        for gradient in pair.params[1].grad, pair.twins[1].grad:
            gradient *= 1e-20  # the smallest tensor by far, in both senses
        undo = spoil(world, pair.params[1].grad, torch.neg)
        with refused(pair, "group1.param0 have different gradients.*Average the gradients"):
            pair.optimizer.step()
        undo()
        pair.step()
        pair.check(world.exact[1])


@case
def replicas_that_differ_in_16_bits_or_while_frozen_or_by_a_nan(world):
    specs = [(shape, None) for shape in SHAPES]
    for dtype in torch.bfloat16, torch.float16:
        pair = pair_for(world, specs, dtype)
        pair.give_gradients(0, 1e4)  # whose squares overflow fp16
        pair.params[0].requires_grad_(False).grad = None
        for kind, tensor, change in (
            ("weights", pair.params[0], one_element),
            ("weights", pair.params[1], lambda x: x * math.nan),
            ("gradients", pair.params[2].grad, torch.t),
        ):
            undo = spoil(world, tensor, change)
            with refused(pair, f"different {kind}"):
                pair.optimizer.step()
            undo()


@case
def replicas_that_differ_in_a_transformer_whose_gradients_sum_to_zero(world):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, norm_first=True)
    model = nn.Sequential(layer, nn.LayerNorm(32)).to(world.device)
    optimizer = pm.Muon([p for p in model.parameters() if p.ndim == 2], comm=world.comm)
    generator = torch.Generator().manual_seed(world.rank)
    inputs, targets = torch.randn(2, 6, 2, 32, generator=generator).to(world.device)
    (model(inputs) - targets).square().mean().backward()
    with pytest.raises(pm.CommunicationError, match=r"different gradients.*3 more parameters"):
        optimizer.step()


@case
def replicas_that_differ_in_loaded_state(world):
    for specs, options in layouts(world):
        for bits in 32, 8:
            pair = pair_for(world, specs, state_bits=bits, **options)
            saved = pair_for(world, specs, **options).run([0]).optimizer.full_state_dict()
            if world.is_last:
                pair.optimizer.load_state_dict(saved)
            with refused(pair, "different state.*Load the same checkpoint"):
                pair.run([1])
    for specs, shard_state in ([((8, 8), None)], True), ([((8, 8), None), ((4,), None)], False):
        pair = pair_for(world, specs, shard_state=shard_state)
        saved = pair_for(world, specs).run([0]).optimizer.state_dict()
        if not shard_state:  # in mid-run, long before the periodic check
            pair.run(range(3))
        if world.is_last:
            pair.optimizer.load_state_dict(saved)
        pair.run([3] if world.defers and not shard_state else [])
        with refused(pair, "different state"):
            pair.run([4])


@case
def replicas_that_differ_later_are_found_by_the_periodic_check(world):
    for specs, options in layouts(world):
        with mock.patch.object(drift, "EVERY", 2):
            pair = pair_for(world, specs, **options).run([0])
            for step in range(1, 4):
                pair.give_gradients(step)
                spoil(world, pair.params[2].grad, torch.neg)
                if step < 2 + world.defers:
                    pair.optimizer.step()
                    continue
                with refused(pair, "group2.param0 have different gradients"):
                    pair.optimizer.step()


@case
def replicas_that_differ_in_weights_written_later(world):
    with mock.patch.object(drift, "EVERY", 2):
        pair = pair_for(world, [((8, 8), None)]).run([0])
        spoil(world, pair.params[0], lambda x: 1.01 * x)
        pair.run(range(1, 2 + world.defers))
        with refused(pair, "different weights"):
            pair.run([3])
    # The owners' broadcasts would hide it from the periodic check.
    pair = pair_for(world, [((8, 8), None)] * world.size, shard_state=True).run([0])
    originals = [param.detach().clone() for param in pair.params]
    spoil(world, pair.params[0], torch.neg)
    if world.defers:
        pair.give_gradients(1)
        pair.optimizer.step()
    with refused(pair, "only some ranks wrote" if world.defers else "different weights"):
        pair.run([1])
    assert torch.equal(pair.params[-1], originals[-1])
    pair.params[0].detach().copy_(originals[0])
    pair.run([1])
    pair.params[0].detach().mul_(1)  # Every rank may write.
    pair.run([2, 3]).check(world.exact[1])


@case
def ranks_whose_lr_tensors_differ_later(world):
    pair = pair_for(world, [((8, 8), [Shard(0)])])
    rate = torch.tensor(0.01, device=pair.params[0].device)
    pair.optimizer.param_groups[0]["lr"] = rate
    with mock.patch.object(groups, "_rate", lambda lr: lr):  # as for a tensor on a GPU
        pair.run([0, 1])
        rate.mul_(1 + world.rank)
        with refused(pair, "lr tensors"):
            pair.run([2, 3])


@case
def replicas_that_differ_after_steps_that_showed_nothing(world):
    """GradScaler starts with overflows, and loading a checkpoint with a step on zeros."""
    pair = pair_for(world, [((8, 8), None)])
    for scale in math.inf, 0.0:
        pair.give_gradients(0, scale)
        pair.optimizer.step()
    pair.give_gradients(world.rank)
    with refused(pair, "different gradients"):
        pair.optimizer.step()

    pair = pair_for(world, [((8, 8), None)] * world.size, shard_state=True)
    for param in pair.params:
        spoil(world, param, torch.neg)
    before = snapshot(pair)
    get_state_dict(nn.ParameterList(pair.params), pair.optimizer)
    assert all(map(torch.equal, pair.params, before))
    with refused(pair, "different weights"):
        pair.run([0])


def rounded_otherwise(world, values, step):
    """Each element moves by one last place, up or down, in another way on each rank."""
    generator = torch.Generator().manual_seed(world.size * step + world.rank)
    moves = torch.randint(2, values.shape, generator=generator).bool().to(values.device)
    return values.where(moves, values.nextafter(2 * values))


@case
def rounding_is_not_taken_for_drift(world):
    specs = [((16, 8), None), ((64,), None), ((1,), None), ((32,), None)]
    for dtype, options in (
        (torch.float32, {}),
        (torch.float16, {"shard_state": True}),
        (torch.bfloat16, {"state_bits": 8}),
        (torch.bfloat16, {"rule": "lion", "state_bits": 16}),
    ):
        pair = pair_for(world, specs, dtype, **options)
        with torch.no_grad(), mock.patch.object(drift, "EVERY", 1):
            pair.params[0].copy_(rounded_otherwise(world, pair.params[0], 0))
            pair.params[1].zero_()  # as a bias starts
            for step in range(3 if world.backend == "triton" else 12):
                pair.give_gradients(step)
                noise = pair.params[3].grad
                for param in pair.params:
                    param.grad = rounded_otherwise(world, param.grad, step)
                pair.params[3].grad -= noise  # which should be zero, as a key bias's should
                pair.optimizer.step()
        assert not pair.optimizer.skipped_steps()
        assert pair.params[1].any()


@case
def a_check_that_finds_no_drift_sends_checksums_only(world):
    pair = pair_for(world, [((64, 64), None), ((4096,), None)])
    pair.run(range(3 if world.device.type == "cuda" else 1))  # until every graph is captured
    sent = []
    for every in 100, 1:
        pair.give_gradients(every)
        with mock.patch.object(drift, "EVERY", every), traffic.recorded() as calls:
            if world.device.type == "cuda":
                torch.cuda.synchronize()
                torch.cuda._sleep(10**9)
                (queued := torch.cuda.Event()).record()
            pair.optimizer.step()
            assert world.device.type != "cuda" or not queued.query()
        sent.append(sum(call.nbytes for call in calls))
    assert 0 < sent[1] - sent[0] < 256
