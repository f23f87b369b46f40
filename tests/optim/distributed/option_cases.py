"""Every rule and every way of saving memory, across ranks."""

import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
import traffic
from models import whole
from optim.rules_for_tests import RULES, Delayed, in_torch, options_for
from pairs import FP16_ROUNDING, Pair, case, every_placement, through_a_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Shard

import polarmesh as pm
from polarmesh.optim.ranks import broadcasts

# Two products are enough to show where things go, and keep Triton's interpreter quick.
SHORT = [(1.5, -0.5, 0.0)]
FEW = [
    ((16, 24), [Shard(0)]), ((24, 16), [Shard(0)]), ((3, 9), [Shard(1)]), ((16, 8), None),
    ((8, 24), [Shard(0)], {"split": (16, 8), "transposed": True}), ((4, 8, 16), [Shard(0)]),
    ((1,), [Shard(0)]), ((24,), None),
]  # fmt: skip
REPLICAS = [
    ((16, 24), None), ((24, 8), None, {"split": 3}), ((5, 8, 16), None), ((9,), None), ((), None),
    ((400, 8), None, {"use_muon": False}), ((3, 7), None),
]  # fmt: skip


def pair_for(world, specs, dtype=None, **options):
    quick = {"schedule": SHORT} if world.backend == "triton" else {}
    return Pair(world, specs, dtype or world.exact[0], **quick | options)


@case
def every_rule_under_every_placement(world):
    specs = FEW if world.defers else list(every_placement(1))
    for name in RULES:
        pair = pair_for(world, specs, **options_for(name), cautious_decay=not world.defers)
        pair.run(range(2)).check(world.exact[1])
        assert pair.optimizer.plan()[0].algorithm == name.split()[0]


@case
def every_rule_on_a_grid(world):
    specs = list(every_placement(2))[:: 17 if world.defers else 5]
    for name in ("normuon", "dion2") if world.defers else RULES:
        pair_for(world, specs, **options_for(name), mesh=world.meshes.grid).run([0]).check(
            world.exact[1]
        )


@case
def every_rule_skips_on_all_ranks_and_resumes_on_one(world):
    for name in "normuon", "dion2", "lion", "hyperball", "muown":
        pair = pair_for(world, FEW[2:], rule=RULES[name]).run([0])
        pair.give_gradients(1)
        for param, twin in zip(pair.params, pair.twins, strict=True):
            twin.grad.view(-1)[0] = math.nan
            if world.rank == 0:
                getattr(param.grad, "_local_tensor", param.grad).view(-1)[0] = math.nan
        pair.step()
        ours = through_a_file(pair.optimizer.full_state_dict())
        pair.optimizer.load_state_dict(through_a_file(pair.reference.state_dict()))
        pair.reference.load_state_dict(ours)
        pair.run([2]).check(world.exact[1])


@case
def state_for_each_column_of_a_kernel_is_saved_in_the_kernels_order(world):
    specs = [
        ((4, 2, 3, 3), [Shard(2), Shard(3)], {"split": 2, "rule": RULES["normuon by long side"]}),
        ((4, 2, 3, 3), [Shard(3), Shard(1)], {"transposed": True}),
        ((4, 2, 3, 3), None, {"transposed": True}),
    ]
    pair = pair_for(world, specs, rule="normuon", mesh=world.meshes.grid)
    pair.params[2].data = pair.params[2].data.contiguous(memory_format=torch.channels_last)
    ours = pair.run([0]).optimizer.full_state_dict()
    pair.optimizer.load_state_dict(pair.reference.state_dict())
    pair.reference.load_state_dict(ours)
    pair.run([1]).check(world.exact[1])


@case
def a_users_stages_may_work_in_place(world):
    pair_for(world, FEW[2:4], rule=Delayed()).run(range(3)).check(world.exact[1])


@case
def rules_with_and_without_kernels_share_a_step(world):
    shapes = ((16, 24), [Shard(0)]), ((24, 16), [Shard(1)]), ((16, 8), None)
    rules = "muon", RULES["hyperball"], Delayed(), in_torch(Delayed, "direction"), "normuon"
    specs = [(*spec, {"rule": rule}) for spec in shapes for rule in rules]
    pair_for(world, specs).run(range(3)).check(world.exact[1])


@case
def dion2_sends_only_what_it_selected(world):
    specs = [((64, 16), [Shard(0)])] * world.size + [((16, 64), None)] * world.size
    sent = []
    for rule in "muon", "dion2":
        pair = pair_for(world, specs, rule=rule).run([0])
        with traffic.recorded() as calls:
            pair.run([1])
        sent.append(sum(call.nbytes for call in calls if call.name != "all_reduce"))
    assert sent[1] == pytest.approx(sent[0] / 4, rel=0.2)


@case
def clipping_and_statistics_cover_the_whole_parameter(world):
    for name, specs, options in (
        ("muon", FEW, {}),
        ("dion2", FEW[:4], {}),
        ("muon", REPLICAS, {"shard_state": True}),
    ):
        pair = pair_for(world, specs, rule=name, max_grad_norm=3.0, track_stats=True, **options)
        for step, scale in enumerate([1e-3, 10.0]):
            pair.run([step], scale)
            expected = torch.nn.utils.get_total_norm([twin.grad for twin in pair.twins])
            assert pair.optimizer.grad_norm.item() == pytest.approx(expected.item(), rel=1e-5)
            ours, theirs = pair.optimizer.stats(), pair.reference.stats()
            assert list(ours) == list(theirs)
            for key, own in ours.items():
                assert own == pytest.approx(theirs[key], rel=max(1e-5, world.exact[1])), key
        pair.check(world.exact[1])


@case
def statistics_have_the_weights_of_a_rank_without_the_gradient(world):
    for specs, options in (FEW[2:], {}), (REPLICAS, {"shard_state": True}):
        pair = pair_for(world, specs, track_stats=True, **options)
        pair.give_gradients(0)
        for param in pair.params if world.rank == 0 else ():
            param.grad = None
        pair.optimizer.step()
        found, weights = pair.optimizer.stats(), [*map(whole, pair.params)]
        assert len(found) >= len(specs) - 1  # a rank may hold all of a tensor of one element
        for name, stats in found.items():
            rms = weights[int(name.removeprefix("group")[0])].square().mean().sqrt().item()
            assert stats["weight_rms"] == pytest.approx(rms, rel=1e-5), name


@case
def narrow_state_on_every_layout(world):
    for bits, specs, options in (16, FEW, {}), (8, FEW, {}), (8, REPLICAS, {"shard_state": True}):
        pair = pair_for(world, specs, torch.bfloat16, state_bits=bits, **options).run(range(2))
        pair.check(2 * FP16_ROUNDING)  # blocks of 8 lie otherwise in a shard


@case
def sharded_state_steps_as_one_process(world):
    for name in ("muon", "normuon", "dion2") if world.defers else RULES:
        pair = pair_for(world, REPLICAS, **options_for(name), shard_state=True).run([0])
        pair.give_gradients(1)
        pair.twins[0].grad[0, 0], pair.twins[5].grad = math.nan, None
        if world.is_last:
            pair.params[0].grad[0, 0], pair.params[5].grad = math.nan, None
        pair.step()
        pair.run([2]).check(world.exact[1])
        assert pair.optimizer.skipped_steps() == {"group0.param0": 1, "group5.param0": 1}
        plan = pair.optimizer.plan()
        held = sum(t.nbytes for own in pair.optimizer.state.values() for t in own.values())
        assert held == plan.state_bytes[world.rank]
        assert (
            max(plan.state_bytes.values()) < 1.2 / world.size * pair.reference.plan().state_bytes[0]
        )


@case
def sharded_state_passes_on_large_and_small_weights_in_one_call(world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(broadcasts, "_ALONE_BYTES", 1024)
        pair = pair_for(world, REPLICAS[:4], shard_state=True).run([0])
    with traffic.recorded() as calls:
        pair.run([1])
    sent = [call.nbytes for call in calls if call.name != "all_reduce"]
    assert sent == [sum(param.nbytes for param in pair.params)]
    pair.check(world.exact[1])


@case
def state_stays_with_its_owner_as_layers_thaw_freeze_and_join(world):
    pair = pair_for(world, REPLICAS, shard_state=True)
    late = [
        nn.Parameter(torch.ones(8, 8, device=world.device, dtype=world.exact[0])) for _ in range(2)
    ]
    owners = {}
    for step, frozen in enumerate([{0, 5}, {5}, {1}, set()]):
        pair.give_gradients(step)
        for index, both in enumerate(zip(pair.params, pair.twins, strict=True)):
            for param in both:
                param.grad = (
                    param.grad if param.requires_grad_(index not in frozen).requires_grad else None
                )
        if step == 2:
            for optimizer, side, param in zip(
                (pair.optimizer, pair.reference), (pair.params, pair.twins), late, strict=True
            ):
                optimizer.add_param_group({"params": [param]})
                side.append(param)
            pair.start.append(late[0].detach().double().clone())
        pair.step()
        for row in pair.optimizer.plan():
            assert not row.owners or owners.setdefault(row.name, row.owners) == row.owners
    pair.check(world.exact[1])
    fresh = pair_for(world, [*REPLICAS, ((8, 8), None)], shard_state=True).optimizer
    fresh.load_state_dict(through_a_file(pair.optimizer.state_dict()))
    assert {row.name: row.owners for row in fresh.plan() if row.owners} == owners


@case
def one_rank_alone_may_look_at_sharded_state_before_layers_are_frozen(world):
    pair = pair_for(world, REPLICAS, shard_state=True)
    if world.rank == 0:
        pair.optimizer.plan(), pair.optimizer.state_dict()
    pair.give_gradients(0)
    for param in pair.params[0], pair.twins[0]:
        param.requires_grad_(False).grad = None
    pair.step()
    pair.check(world.exact[1])


@case
def owners_that_would_cut_a_matrix_or_miss_rows_are_refused(world):
    spec = (400, 8), None, {"use_muon": False}
    pair = pair_for(world, [spec], shard_state=True).run([0])
    pair.optimizer.param_groups[0]["use_muon"] = True
    with pytest.raises(ValueError, match=r"divided group0.param0.*under muon.*new optimizer"):
        pair.optimizer.step()
    pair.reference.param_groups[0]["use_muon"] = True
    pair.reference.step()
    pair.params[0].data.copy_(pair.twins[0])
    pair.optimizer.load_state_dict(pair.reference.state_dict())  # which deals them anew
    pair.run([1]).check(world.exact[1])

    (param,) = (pair := pair_for(world, [spec], shard_state=True).run([0])).params
    param.data = param.new_ones(408, 8)
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match=r"does not suit \(408, 8\).*resizing"):
        pair.optimizer.step()


@case
def whole_8_bit_state_can_be_divided_later(world):
    pair = pair_for(world, REPLICAS, torch.bfloat16, state_bits=8).run([0])
    before = pair.optimizer.full_state_dict()["state"]
    pair.optimizer.shard_state = True
    torch.testing.assert_close(pair.optimizer.full_state_dict()["state"], before, rtol=0, atol=0)
    pair.run([1]).check(2 * FP16_ROUNDING)


@case
def a_16_bit_runs_state_goes_on_with_wide_weights_and_is_saved_again(world):
    saved = pair_for(world, REPLICAS, torch.bfloat16, state_bits=32).run([0]).reference.state_dict()
    pair = pair_for(world, REPLICAS, shard_state=True)
    pair.optimizer.load_state_dict(saved)
    pair.reference.load_state_dict(pair.optimizer.full_state_dict())
    pair.run([1]).check(world.exact[1])
    assert not any("residual" in own for own in pair.optimizer.state.values())


@case
def sharded_state_is_saved_in_the_background(world):
    pair = pair_for(world, REPLICAS, shard_state=True).run([0])
    place = world.folder / f"background-{world.size}"
    expected = pair.optimizer.full_state_dict()["state"]
    group = torch.distributed.new_group(backend="gloo")
    saving = dcp.async_save(pair.optimizer.state_dict(), checkpoint_id=place, process_group=group)
    pair.run([1])
    saving.result()
    dcp.load(state := pair.reference.state_dict(), checkpoint_id=place)
    torch.testing.assert_close(state["state"], expected, rtol=0, atol=0, check_device=False)


@case
def a_share_of_the_state_loads_only_where_it_belongs(world):
    pair = pair_for(world, REPLICAS, shard_state=True).run([0])
    saved = through_a_file(pair.optimizer.state_dict())
    with pytest.raises(ValueError, match=r"one rank's shard.*full_state_dict"):
        pair.reference.load_state_dict(saved)
    torch.save(saved, world.folder / f"share-{world.rank}.pt")
    world.comm.barrier()
    with pytest.raises(ValueError, match=r"one rank's shard.*full_state_dict"):
        pair.optimizer.load_state_dict(
            torch.load(world.folder / f"share-{(world.rank + 1) % world.size}.pt")
        )
    pair.optimizer.state.clear()
    pair.optimizer.load_state_dict(saved)
    pair.run([1]).check(world.exact[1])
    world.comm.barrier()


@case
def checkpoints_move_between_widths_shardings_and_jobs(world):
    """Each job saves, and loads what the jobs before it saved too."""
    shapes = [spec for spec in REPLICAS if spec[0]]
    kinds = {
        "whole": (shapes, {}),
        "shares": (shapes, {"shard_state": True, "state_bits": 8}),
        "fsdp": ([(shape, [Shard(0)], *rest) for shape, _, *rest in shapes], {"state_bits": 16}),
    }

    def build(kind):
        pair = pair_for(world, kinds[kind][0], torch.bfloat16, rule="normuon", **kinds[kind][1])
        return pair, nn.ParameterList(pair.params)

    for saver in kinds:
        pair, model = build(saver)
        pair.run([0])
        place = world.folder / f"widths-{saver}-{world.size}"
        dcp.save(get_optimizer_state_dict(model, pair.optimizer), checkpoint_id=place)
        expected = pair.optimizer.full_state_dict()["state"]
        for loader in kinds:
            for folder in sorted(
                world.folder.glob(f"widths-{saver}-*"), key=lambda own: own == place
            ):
                resumed, twin_model = build(loader)
                state = get_optimizer_state_dict(twin_model, resumed.optimizer)
                dcp.load(state, checkpoint_id=folder)
                set_optimizer_state_dict(twin_model, resumed.optimizer, state)
                for index, own in resumed.optimizer.full_state_dict()["state"].items():
                    for key, value in own.items():
                        right = expected[index][key].double()
                        # Another job's residuals are the rounding of other weights.
                        if key != "residual" or folder == place:
                            assert (value - right).norm() <= 0.04 * right.norm(), (
                                folder,
                                loader,
                                key,
                            )
            if loader == saver:
                with torch.no_grad():
                    for ours, theirs in zip(resumed.params, pair.params, strict=True):
                        ours.copy_(theirs)
                same = resumed
        pair.run([1]), same.run([1])
        assert all(
            torch.equal(whole(a), whole(b)) for a, b in zip(pair.params, same.params, strict=True)
        )


@case
def float64_gradients_of_any_size_step_as_on_one_process(world):
    for scale in 1e170, 1e-170:
        Pair(world, [((12, 20), [Shard(0)]), ((12, 20), None)]).run(range(2), scale).check()


@case
def fp32_on_the_wire_keeps_a_gradient_of_low_rank_exact(world):
    if world.defers:
        return  # the kernels compute in fp16, on one process too
    pair = Pair(world, [((64, 96), [Shard(0)])] * world.size, torch.float32, wire_bits=32)
    pair.give_gradients(0)
    for param, twin in zip(pair.params, pair.twins, strict=True):
        twin.grad = twin.grad[:, :4] @ twin.grad[:4]
        param.grad = pair.spread(twin.grad, param.placements)
    pair.step()
    pair.check(1e-3)


@case
def auto_takes_torchs_default_group(world):
    params = [nn.Parameter(torch.ones(8, 8, device=world.device)) for _ in range(world.size)]
    assert sorted(row.owner for row in pm.Muon(params, comm="auto").plan()) == list(
        range(world.size)
    )
