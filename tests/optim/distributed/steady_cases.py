"""Ranks that part ways after many steady steps, when on NCCL no host waits to find out."""

import warnings
from unittest import mock

import pytest
import torch
import traffic
from models import whole
from option_cases import FEW, REPLICAS, pair_for
from pairs import FP16_ROUNDING, case
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import polarmesh as pm
from polarmesh.optim.planning import buckets
from polarmesh.optim.ranks import participation
from polarmesh.optim.step import prepare, run
from polarmesh.ortho.sharded import rounds

SPECS = [FEW[0], FEW[3], FEW[5], *FEW[6:]]


def frozen(pair):
    pair.params[0].requires_grad_(False)
    return lambda: pair.params[0].requires_grad_(True)


def faster(pair):
    pair.optimizer.param_groups[1]["lr"] = 0.5
    return lambda: pair.optimizer.param_groups[1].update(lr=0.05)


def grown(pair):
    pair.optimizer.add_param_group({"params": [nn.Parameter(torch.ones_like(pair.params[1]))]})
    return pair.optimizer.param_groups.pop


CHANGES = {
    frozen: "plans differ.*{} has .*frozen",
    faster: "options differ.*{} has lr=0.5",
    grown: r"plans differ.*{} has .*\(16, 8\)",
}


@case
def a_difference_after_steady_steps_is_the_same_error_on_all_and_changes_nothing(world):
    for specs, options in (
        (SPECS, {"rule": "normuon"}),
        ([FEW[3], *REPLICAS[:4]][::-1][1:], {"shard_state": True}),
        ([((world.size, 6, 8), FEW[0][1])] * 2, {}),  # whole experts, which do not travel
    ):
        pair = pair_for(world, specs, **options).run(range(3))
        for change, message in CHANGES.items():
            message = message.format(f"rank {world.size - 1}").replace(
                "16, 8", ", ".join(map(str, pair.params[1].shape))
            )
            before = [whole(param) for param in pair.params]
            pair.give_gradients(3)
            undo = change(pair) if world.is_last else lambda: None
            if world.defers:
                pair.optimizer.step()
                if world.rank == 0:  # it asks no other rank
                    with pytest.raises(pm.CommunicationError, match=message):
                        pair.optimizer.state_dict()
            with pytest.raises(pm.CommunicationError, match=message):
                pair.optimizer.step()
            undo()
            assert all(map(torch.equal, map(whole, pair.params), before))
            pair.run([4, 5])
        pair.check(world.exact[1])
        assert not pair.optimizer.skipped_steps()


@case
def a_change_on_every_rank_takes_effect_at_once(world):
    pair = pair_for(world, SPECS).run(range(2))
    for step, thawed in (2, False), (3, True):
        pair.give_gradients(step)
        for param in pair.params[0], pair.twins[0]:
            param.grad = param.grad if param.requires_grad_(thawed).requires_grad else None
        pair.step()
    pair.check(world.exact[1])
    assert not pair.optimizer.skipped_steps()


@case
def a_gradient_that_returns_on_one_rank_alone_is_skipped_and_counted(world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(participation, "MAX_STEPS_WITHOUT_GRAD", 1)
        pair, counts = pair_for(world, SPECS), []
        for step in range(8):
            pair.give_gradients(step)
            if 0 < step < 7:
                pair.twins[0].grad = None
                pair.params[0].grad = pair.params[0].grad if step == 5 and world.is_last else None
            with traffic.recorded() as calls:
                pair.step()
            counts.append(len(calls))
    pair.check(world.exact[1])
    assert counts[4] < counts[1]  # it had left the plan
    assert pair.optimizer.skipped_steps() == {"group0.param0": 1}


@case
def a_partial_gradient_that_one_rank_lacks_holds_nobody_up(world):
    pair = pair_for(world, [((8, 8), [Replicate()]), ((8,), [Replicate()])])
    for step in range(4):
        pair.give_gradients(step)
        for param, twin in zip(pair.params, pair.twins, strict=True):
            param.grad = DTensor.from_local(twin.grad * world.is_last, pair.mesh, [Partial()])
            if step == 2:
                twin.grad, param.grad = None, None if world.rank == 0 else param.grad
        pair.step()
    pair.check(world.exact[1])
    assert list(pair.optimizer.skipped_steps().values()) == [1, 1]


@case
def a_steady_step_returns_while_earlier_work_is_still_queued(world):
    if world.device.type != "cuda":
        return
    experts = [((2 * world.size, 64, 96), spec[1]) for spec in FEW[:1]]
    for specs, options in (
        ([*FEW, *experts], {"max_grad_norm": 1.0, "track_stats": True}),
        (FEW, {"rule": "dion2"}),
        (REPLICAS, {"shard_state": True, "rule": "normuon"}),
        (
            [((64, 64), [Replicate(), FEW[0][1][0]]), ((64, 32), FEW[0][1] + FEW[2][1])],
            {"mesh": world.meshes.grid},
        ),
    ):
        pair = pair_for(world, specs, **options).run(range(3))
        pair.give_gradients(3)
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        (queued := torch.cuda.Event()).record()
        pair.optimizer.step()
        assert not queued.query(), options
        pair.reference.step()
        pair.check(world.exact[1])


@case
def several_rounds_overlap_on_streams_and_replay(world):
    """Large enough on a GPU for the chain, with a buffer that only holds some of it."""
    side, batch = (1024, 5) if world.device.type == "cuda" else (16, 1)
    for placements in FEW[0][1], FEW[2][1], None:
        specs = [((side, 2 * side), placements)] * (4 * batch * world.size)
        matrix = 2 * side**2 * (2 if world.defers else 8)  # bytes on the wire
        slot = batch * matrix * (2 if placements else 1 + rounds.MOST_PADDING * world.size)
        with mock.patch.multiple(rounds, _SMALLEST_ROUND_FLOPS=1.0, _SMALLEST_ROUND_BYTES=1):
            pair = pair_for(world, specs, buffer_mib=3.4 * slot / 2**20).run([0])
        with traffic.recorded() as calls:
            pair.run([1])
        assert sum(call.name != "all_reduce" for call in calls) >= (8 if placements else 4), calls
        pair.run([2, 3] if side > 16 else []).check(world.exact[1])


@case
def several_buckets_step_as_one_does(world):
    measured = {"max_grad_norm": 1.0, "track_stats": True}
    for specs, options in (SPECS, {"rule": "normuon"}), (REPLICAS[:4], {"shard_state": True}):
        pair = pair_for(world, specs, **options, **measured)
        for step in range(3):
            pair.give_gradients(step)
            with mock.patch.object(buckets, "MAX_BUCKET_WEIGHTS", 200):
                pair.optimizer.step()
            pair.reference.step()
        pair.check(world.exact[1])
        assert all(len(plan.buckets) > 1 for plan in pair.optimizer._runtime.cache.plans.values())
        for name, stats in pair.reference.stats().items():
            assert pair.optimizer.stats()[name] == pytest.approx(stats, rel=FP16_ROUNDING)


@case
def saving_warns_once_a_returned_steps_collectives_are_lost(world):
    pair, lost = pair_for(world, [FEW[3]]), []
    with mock.patch.object(run, "receipt", return_value=lambda: bool(lost)):
        saved = pair.run([0]).optimizer.state_dict()
    lost.append(True)  # as NCCL's watchdog finds when a rank has died
    with pytest.warns(RuntimeWarning, match="cut short"):
        pair.optimizer.state_dict()
    pair.optimizer.load_state_dict(saved)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        pair.optimizer.state_dict()


def in_several_rounds(world, placements, **options):
    side = 1024 if world.device.type == "cuda" else 16
    specs = [((side, side), placements)] * (6 * world.size)
    with mock.patch.multiple(rounds, _SMALLEST_ROUND_FLOPS=1.0, _SMALLEST_ROUND_BYTES=1):
        return pair_for(world, specs, **options).run([0])


@case
def only_one_groups_collectives_are_in_flight_on_a_grid(world):
    if world.size != 4:
        return
    for placements in [Replicate(), Shard(0)], [Shard(0), Shard(1)]:
        pair = in_several_rounds(world, placements, mesh=world.meshes.grid)
        pair.give_gradients(1)
        with traffic.in_flight() as starts:
            pair.step()
        assert len({comm for comm, _ in starts}) == 2
        assert sum(bool(others - {comm}) for comm, others in starts) == 0
        assert len(starts) >= 10  # so there were several rounds
        pair.run([2, 3] if world.defers else []).check(world.exact[1])


@case
def peers_are_connected_before_the_buffers_are_taken(world):
    pair, send, before = pair_for(world, [FEW[0]] * world.size), prepare._send, []
    pair.give_gradients(0)

    def take_buffers(*arguments):
        before.append([call.nbytes for call in calls if call.name == "all_to_all"])
        calls.clear()
        return send(*arguments)

    with traffic.recorded() as calls, mock.patch.object(prepare, "_send", take_buffers):
        pair.optimizer.step()
        calls.clear()
        pair.optimizer.step()
    assert before == [[world.size], []]


@case
def a_step_holds_its_buffers_once_while_the_host_runs_ahead(world):
    if world.device.type != "cuda":
        return
    pair = in_several_rounds(world, None).run([1, 2])
    nbytes = pair.optimizer._runtime.cache.plans[world.device].buckets[0].plan.nbytes
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    for _ in range(5):
        activations = torch.empty(nbytes, dtype=torch.uint8, device=world.device)
        torch.cuda._sleep(10**8)
        del activations
        pair.optimizer.step()
    assert torch.cuda.memory_reserved() - reserved < 1.5 * nbytes
