"""The cases of Muon across ranks. The reference is always one process with whole tensors."""

import functools
import itertools
import math
import os
import sys
from pathlib import Path

import deflating
import drift_cases  # noqa: F401
import interpreter
import models
import option_cases  # noqa: F401
import pytest
import rank_cases
import rule_cases  # noqa: F401
import steady_cases  # noqa: F401
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import traffic
from matrices import FINE, error
from models import LAYOUTS, MODELS, Split, whole
from pairs import CASES, FP16_ROUNDING, MIXED, Pair, World, case, every_placement, through_a_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import polarmesh as pm
from polarmesh.optim.ranks import consistency, participation
from polarmesh.ortho.backends import torch_path
from polarmesh.ortho.planning import precision


@functools.cache
def alone(name, dtype, device, steps=3):
    """The model as it starts, and its weights after training in one process."""
    model = models.build(name, dtype, device)
    optimizer = pm.Muon.for_model(model, 0.01)
    for step in range(steps):
        models.loss(name, model, step, dtype, device).backward()
        optimizer.step()
        optimizer.zero_grad()
    return models.build(name, dtype, device), dict(model.named_parameters()), optimizer.plan()


def train(world, name, split, optimizer, steps, dtype):
    for step in steps:
        models.loss(name, split.runner, step, dtype, world.device, split.share).backward()
        split.finish()
        optimizer.step()
        optimizer.zero_grad()


def distances(split, start, trained, plan):
    """How far each Muon parameter's movement is from the one-process run's, and all AdamW's."""
    before, moved = dict(start.named_parameters()), {"muon": [], "adamw": []}
    for name, param in split.model.named_parameters():
        pair = [(end - before[name]).flatten() for end in (whole(param), trained[name])]
        moved[plan[name].algorithm].append(torch.stack(pair))
    return [error(*pair) for pair in moved["muon"]], error(*torch.cat(moved["adamw"], 1))


def trains_as_one_process(name, layout, dtype, world):
    start, trained, plan = alone(name, dtype, world.device)
    split = Split(layout, start, world.meshes, world.comm)
    optimizer = pm.Muon.for_model(split.runner, 0.01, comm=split.comm)
    assert [row.matrices for row in optimizer.plan()] == [row.matrices for row in plan]
    train(world, name, split, optimizer, range(3), dtype)
    muon, adamw = distances(split, start, trained, plan)
    print(f"{name} {layout} {dtype}: {max(muon):.1e} {adamw:.1e}")
    allowed = FP16_ROUNDING
    if dtype == torch.float64:
        allowed = 1e-5 if name == "llama" else 1e-9  # Llama's norms are fp32, whatever the dtype
    assert max(muon) < allowed
    assert adamw < allowed
    world.check_identical(split.model.parameters())
    if split.averager:
        split.averager.close()


def model_cases(device):
    """On a CPU, float64 checks each layout exactly. On a GPU, fp32 takes the kernels."""
    kinds = list(itertools.product(LAYOUTS, [torch.float32]))
    if device.type == "cpu":
        kinds = [*itertools.product(LAYOUTS, [torch.float64]), kinds[0], kinds[-1]]
    return {
        f"model_{name}_{layout}_{dtype}": functools.partial(
            trains_as_one_process, name, layout, dtype
        )
        for name, (layout, dtype) in itertools.product(MODELS, kinds)
    }


@case
def every_cut_under_every_placement(world):
    Pair(world, list(every_placement(1))).run(range(2)).check()


@case
def every_cut_on_a_grid(world):
    specs = list(every_placement(2))  # unless there are four ranks, one axis has a single rank
    Pair(world, specs[:: 1 if world.size == 4 else 7], mesh=world.meshes.grid).run([0]).check()


@case
def in_16_bits_on_the_wire(world):
    for dtype in torch.float32, torch.bfloat16:
        pair = Pair(world, list(every_placement(1)), dtype).run([0])
        pair.give_gradients(1)
        with traffic.recorded() as calls:
            pair.step()
        pair.check(FP16_ROUNDING)
        assert {call.dtype for call in calls if call.name != "all_reduce"} == {torch.float16}


@case
def a_deflated_square_steps_alike_however_it_is_stored_and_split(world):
    specs = [((96, 96), placements) for placements in ([Shard(0)], [Shard(1)], None)]
    with deflating.on_small_matrices() as schedule:
        for transposed, count in itertools.product((False, True), (1, 3)):
            given = [(*spec, {"transposed": transposed}) for spec in specs[-count:]]
            Pair(world, given, schedule=schedule).run([0]).check()


@case
def a_schedule_too_fine_for_16_bits_travels_in_more(world):
    specs = [((20, 30), [Shard(0)]), ((20, 30), None)]
    Pair(world, specs, torch.float32, schedule=FINE).run([0]).check(2e-4)


@case
def rank_one_gradients_stay_in_range_after_rounding(world):
    """Rounding lifts their one singular value past 1, where "cans" has no margin."""
    pair = Pair(world, [((6, 4), [Shard(0)])] * 24, torch.float32, schedule="cans", weight_decay=0)
    generator = torch.Generator().manual_seed(0)
    for param in pair.params:
        gradient = torch.randn(6, 1, generator=generator) * torch.randn(4, generator=generator)
        param.grad = pair.spread(gradient.to(world.device), param.placements)
    pair.optimizer.step()
    for param, start in zip(pair.params, pair.start, strict=True):
        assert torch.linalg.matrix_norm(whole(param) - start, 2) < 1.2 * 0.05 * math.sqrt(6 / 4)


@case
def scale_does_not_matter_and_a_dead_gradient_fades(world):
    specs = [((12, 20), [Shard(0)]), ((12, 20), None)]
    for scale in 1e-30, 1e30:
        Pair(world, specs, torch.float32).run(range(2), scale).check(FP16_ROUNDING)
    Pair(world, specs).run([0], 1e-9).run([1], 0.0).check()


@case
def work_is_divided_and_the_plan_says_how(world):
    pair = Pair(world, [((16, 16), None)] * (2 * world.size) + [((16,), None)])
    *matrices, vector = pair.optimizer.plan()
    assert sorted(row.owner for row in matrices) == sorted(2 * list(range(world.size)))
    assert vector.owner is None
    pair.give_gradients(0)
    with pytest.MonkeyPatch.context() as patch:
        computed, run = [], torch_path.run
        patch.setattr(
            torch_path, "run", lambda p, x, tall: computed.append(len(x)) or run(p, x, tall)
        )
        pair.optimizer.step()
    assert sum(computed) == 2
    pair.give_gradients(1)
    with traffic.recorded() as calls:
        pair.optimizer.step()
    assert [call.name for call in calls] == ["all_reduce", "all_reduce", "all_gather"]


@case
def whole_experts_and_heads_do_not_travel(world):
    heads = (4 * 2 * world.size, 10), [Shard(0)], {"split": 2 * world.size}
    pair = Pair(world, [((world.size + 1, 6, 10), [Shard(0)]), heads]).run([0])
    pair.give_gradients(1)
    with traffic.recorded() as calls:
        pair.step()
    assert [call.name for call in calls] == ["all_reduce"]  # the header
    pair.check()
    assert pair.optimizer.plan()[1].owners == tuple(k // 2 for k in range(2 * world.size))


@case
def a_small_budget_means_more_rounds_and_then_the_gram_path(world):
    specs = [((16, 16), [Shard(0)])] * 12 + [((400, 16), [Shard(0)]), ((400, 16), [Shard(1)])]
    for dtype, tolerance in (torch.float64, 1e-9), (torch.float32, FP16_ROUNDING):
        # Whole, the long matrices need two buffers of 6,400 elements on the wire.
        mib = 0.9 * 2 * 6400 * (8 if dtype == torch.float64 else 2) / 2**20
        if dtype == torch.float32 and world.device.type == "cpu":
            specs = specs[:-2] + specs[-1:]  # strips that do not travel stay in fp32
        pair = Pair(world, specs, dtype, buffer_mib=mib)
        assert [row.owner is None for row in pair.optimizer.plan()[11:13]] == [False, True]
        pair.run(range(2)).check(tolerance)
    with pytest.raises(ValueError, match=r"group1[23]\.param0 alone needs"):
        Pair(world, specs, buffer_mib=1e-4).run([0])


@case
def a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(world):
    for dtype, tolerance in (torch.float64, 1e-9), (torch.float32, FP16_ROUNDING):
        pair = Pair(world, MIXED, dtype).run([0])
        pair.give_gradients(1)
        for param, twin in zip(pair.params[:-1], pair.twins, strict=False):
            twin.grad.view(-1)[0] = math.nan
            if world.rank == 0:
                getattr(param.grad, "_local_tensor", param.grad).view(-1)[0] = math.nan
        pair.step()
        pair.run([2]).check(tolerance)
        assert pair.optimizer.skipped_steps() == pair.reference.skipped_steps()
        assert len(pair.optimizer.skipped_steps()) == len(MIXED) - 1
        assert pair.optimizer.state[pair.params[4]]["step"] == 2


@case
def a_gradient_that_one_rank_lacks_is_skipped_on_all_and_counted(world):
    for dtype, tolerance in (torch.float64, 1e-9), (torch.float32, FP16_ROUNDING):
        pair = Pair(world, MIXED, dtype)
        for step in range(3):
            pair.give_gradients(step)
            for param, twin in zip(pair.params[:-1], pair.twins, strict=False):
                if step != 1:
                    twin.grad, param.grad = None, None if world.is_last else param.grad
            pair.step()
        pair.check(tolerance)
        assert list(pair.optimizer.skipped_steps().values()) == [2, 4, 2, 2, 2, 2]


@case
def gradients_come_and_go(world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(participation, "MAX_STEPS_WITHOUT_GRAD", 1)
        pair = Pair(world, MIXED, torch.float32)
        for step, present in enumerate([[0, 4], [], [1, 2], [1], [1], [5], range(7)]):
            pair.give_gradients(step)
            for index in set(range(7)) - set(present):
                pair.params[index].grad = pair.twins[index].grad = None
            pair.step()
    pair.check(FP16_ROUNDING)
    assert not pair.optimizer.skipped_steps()


@case
def an_overflow_that_one_ranks_scaler_finds_stops_all(world):
    pair = Pair(world, [*MIXED, ((world.size, 6, 10), [Shard(0)])], torch.float32)
    for step in range(3):
        pair.give_gradients(step)
        for param in pair.params:
            param.grad *= 8
        pair.optimizer.grad_scale = torch.tensor(8.0, device=world.device)
        pair.optimizer.found_inf = torch.tensor(float(step == 1 and world.is_last)).to(world.device)
        pair.optimizer.step()
        if step != 1:
            pair.reference.step()
    pair.check(FP16_ROUNDING)
    assert not pair.optimizer.skipped_steps()


@case
def partial_gradients_are_summed(world):
    pair = Pair(world, [((8, 8), [Replicate()]), ((8,), [Replicate()])])
    pair.give_gradients(0)
    for param, twin in zip(pair.params, pair.twins, strict=True):
        param.grad = DTensor.from_local(twin.grad * world.is_last, pair.mesh, [Partial()])
    pair.step()
    pair.check()


@case
def other_placements_are_refused_by_name(world):
    for placement, word in (Partial(), "Partial"), (_StridedShard(0, split_factor=2), "interleav"):
        weight = DTensor.from_local(torch.ones(4, 4), world.meshes.line, [placement])
        with pytest.raises(ValueError, match=f"odd.weight .*{word}"):
            pm.Muon([("odd.weight", nn.Parameter(weight))])


@case
def ranks_that_differ_all_get_the_same_error(world):
    last = world.size - 1
    for ours, theirs, message in (
        (
            [((8, 8), None)],
            [((8, 9), None)],
            rf"plans differ.*\(8, 8\).*rank {last} has .*\(8, 9\)",
        ),
        ([((8, 8), None)], [((8, 8), None)] * 2, f"has nothing more, where rank {last} has"),
        ([((8, 8), [Shard(0)])], [((8, 8), [Shard(1)])], r"Shard\(dim=0\).*Shard\(dim=1\)"),
        ([((8, 8), None)], [((8, 8), None, {"lr": 0.5})], f"options differ.*{last} has lr=0.5"),
    ):
        pair = Pair(world, theirs if world.is_last else ours)
        with pytest.raises(pm.CommunicationError, match=message):
            pair.run([0])


@case
def a_ranks_own_state_dict_loads_there_and_nowhere_else(world):
    pair = Pair(world, MIXED).run([0])
    saved = through_a_file(pair.optimizer.state_dict())
    pair.optimizer.state.clear()
    pair.optimizer.load_state_dict(saved)
    pair.run([1]).check()
    with pytest.raises(ValueError, match=r"one rank's shard.*full_state_dict"):
        pair.reference.load_state_dict(saved)
    if world.rank == 0:
        torch.save(saved, world.folder / "first-rank.pt")
    world.comm.barrier()
    if world.rank:
        with pytest.raises(ValueError, match="one rank's shard"):
            pair.optimizer.load_state_dict(torch.load(world.folder / "first-rank.pt"))


@case
def whole_state_moves_between_one_process_and_many(world):
    pair = Pair(world, MIXED, torch.bfloat16, state_bits=32).run([0])
    ours = through_a_file(pair.optimizer.full_state_dict())
    pair.optimizer.load_state_dict(through_a_file(pair.reference.state_dict()))
    pair.reference.load_state_dict(ours)
    for own in pair.optimizer.state.values():
        assert {value.dtype for value in own.values()} == {torch.float32}
    pair.run([1]).check(FP16_ROUNDING)


def resumable(name, layout, world):
    """With a scheduler, and a parameter that never has a gradient."""
    start = models.build(name, torch.float64, world.device)
    start.register_parameter("unused", nn.Parameter(start.lm_head.weight.detach()[:5].clone()))
    split = Split(layout, start, world.meshes, world.comm)
    return split, pm.Muon.for_model(split.model, 0.01, comm=split.comm)


def checkpoint(kind, name, layout, world, folder, split, optimizer, save):
    if kind == "plain":
        if save and world.rank == 0 and layout == "averager":
            torch.save([split.model.state_dict(), optimizer.state_dict()], folder)
        return None if save else torch.load(folder)
    model, state = get_state_dict(split.model, optimizer)
    if kind == "direct":
        state = optimizer.state_dict()
    contents = {"model": model, "optimizer": state}
    (dcp.save if save else dcp.load)(contents, checkpoint_id=folder)
    return contents["model"], contents["optimizer"]


SAVES = ("dcp", "fsdp", "fsdp_tp"), ("dcp", "averager", "hsdp"), ("direct", "fsdp", "averager")


@case
def checkpoints_continue_on_other_ranks_and_layouts(world):
    """Each job saves after two steps, and resumes from what the jobs before it saved."""
    name, dtype = "gpt2", torch.float64
    _, trained, plan = alone(name, dtype, world.device)
    start = models.build(name, dtype, world.device)
    for kind, saver, loader in (*SAVES, ("plain", "averager", "fsdp")):
        split, optimizer = resumable(name, saver, world)
        train(world, name, split, optimizer, range(2), dtype)
        place = world.folder / f"{kind}-{saver}-{world.size}"
        checkpoint(kind, name, saver, world, place, split, optimizer, save=True)
        world.comm.barrier()
        for place in sorted(world.folder.glob(f"{kind}-{saver}-*")):
            split, optimizer = resumable(name, loader, world)
            optimizer.param_groups[0]["lr"] = 1.0
            model, state = checkpoint(kind, name, loader, world, place, split, optimizer, False)
            if kind == "dcp":
                set_state_dict(
                    split.model, optimizer, model_state_dict=model, optim_state_dict=state
                )
            else:
                load_whole(split.model, model)
                optimizer.load_state_dict(state)
            train(world, name, split, optimizer, [2], dtype)
            del split.model.unused
            muon, adamw = distances(split, start, trained, plan)
            assert max(*muon, adamw) < 1e-7, (place, loader)


@case
def torchs_state_dict_options_continue_exactly(world):
    """With `full_state_dict`, torch rebuilds the groups with lists for their tuples."""
    name, dtype = "gpt2", torch.float64
    split, optimizer = resumable(name, "fsdp", world)
    train(world, name, split, optimizer, [0], dtype)
    every_option = (
        StateDictOptions(full_state_dict=True),
        StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True),
        StateDictOptions(flatten_optimizer_state_dict=True),
    )
    saves = [
        through_a_file(get_state_dict(split.model, optimizer, options=o)) for o in every_option
    ]
    train(world, name, split, optimizer, [1], dtype)
    for options, (model, state) in zip(every_option, saves, strict=True):
        resumed, fresh = resumable(name, "fsdp", world)
        set_model_state_dict(resumed.model, model, options=options)
        set_optimizer_state_dict(resumed.model, fresh, state, options=options)
        train(world, name, resumed, fresh, [1], dtype)
        for ours, theirs in zip(resumed.model.parameters(), split.model.parameters(), strict=True):
            torch.testing.assert_close(whole(ours), whole(theirs), rtol=0, atol=1e-12)


def load_whole(model, saved):
    for name, param in model.state_dict().items():
        value = saved[name]
        if isinstance(param, DTensor) and not isinstance(value, DTensor):
            value = distribute_tensor(value, param.device_mesh, param.placements)
        param.copy_(value)


def main():
    device, folder, backend = sys.argv[1], Path(sys.argv[2]), "auto"
    if device == "interpreter":  # the kernels, and the protocol that NCCL gets, on Gloo
        device, backend = "cpu", "triton"
        interpreter.start()
        consistency.defers = lambda layout: True
    device = torch.device(device)
    precision.cpu_has_fast_bf16 = lambda: False  # the same on every processor
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", 0))
        torch.backends.cudnn.allow_tf32 = False
        os.environ["LOCAL_RANK"] = "0"  # the ranks share one GPU
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with pm.init("nccl" if device.type == "cuda" else "gloo", timeout=120.0, device=device) as comm:
        rank_cases.run_all(
            model_cases(device) | CASES, World(comm, device, folder, backend), comm.barrier
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
