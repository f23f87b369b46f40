"""One of two ranks that divide an optimizer's state, and save it in each way that users do."""

import copy
import io
import pickle
import sys
import warnings
from types import SimpleNamespace

import pytest
import rank_cases
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from api import stored_programs
from optim_helpers import parameters, run
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import polarmesh as pm

SHAPES = (24, 8), (12, 8), (6, 16), (9,)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def sharded(steps=2):
    model = nn.ParameterList(parameters(*SHAPES, dtype=torch.float64))
    optimizer = pm.Muon(model.parameters(), comm="auto", shard_state=True)
    run(optimizer, list(model), steps)
    return model, optimizer


def a_rank_that_saves_alone_is_told_and_waits_for_nobody(world):
    model, optimizer = sharded()
    if world.rank == 1:
        return
    with pytest.warns(UserWarning, match="rank 0's share.*full_state_dict"):
        through_a_file(optimizer.state_dict())
    for duplicate in pickle.dumps, copy.deepcopy:
        with pytest.raises(ValueError, match=r"this rank's share.*full_state_dict"):
            duplicate(optimizer)
    with pytest.raises(dcp.CheckpointException, match="no_dist=True would hold its share"):
        dcp.save(optimizer.state_dict(), checkpoint_id=world.folder, no_dist=True)
    for offload in False, True:
        options = helpers.StateDictOptions(full_state_dict=True, cpu_offload=offload)
        with pytest.raises(ValueError, match=r"gathers only DTensors.*full_state_dict\(\)"):
            helpers.get_optimizer_state_dict(model, optimizer, options=options)


def consolidated_state_is_whole_until_the_next_step(world):
    model, optimizer = sharded()
    optimizer.consolidate_state_dict(to=1)
    whole = optimizer.full_state_dict()["state"]
    if world.rank == 1:
        with warnings.catch_warnings(action="error"):
            saved = through_a_file(optimizer.state_dict())
        torch.testing.assert_close(saved["state"], whole, rtol=0, atol=0)
    run(optimizer, list(model), [2])
    with pytest.warns(UserWarning, match="share"):
        through_a_file(optimizer.state_dict())
    with pytest.raises(ValueError, match="a rank from 0 to 1"):
        optimizer.consolidate_state_dict(to=2)


def torchs_full_state_dict_loads_into_sharded_state(world):
    for broadcast in False, True:
        model = nn.ParameterList(parameters(*SHAPES, dtype=torch.float64))
        alone = pm.Muon(model.parameters(), schedule="accurate", state_bits=32, max_grad_norm=1.0)
        run(alone, list(model), 2)
        options = helpers.StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        saved = through_a_file(helpers.get_optimizer_state_dict(model, alone, options=options))
        twin, optimizer = sharded(steps=0)
        saved = {} if broadcast and world.rank else saved
        helpers.set_optimizer_state_dict(twin, optimizer, saved, options=options)
        twin.load_state_dict(model.state_dict())
        torch.testing.assert_close(run(optimizer, list(twin), [2]), run(alone, list(model), [2]))


def a_released_program_resumes_from_rank_0s_broadcast(world):
    for program in stored_programs.PROGRAMS:
        saved = torch.load(stored_programs.RELEASED / program / "saved.pt")
        state = saved["nested"] | ({"optimizer": {}} if world.rank else {})
        resumed = stored_programs.Run(program)
        resumed.model.layers[0].fc.weight.requires_grad_(False)  # Its state must arrive too.
        resumed.load(state, full_state_dict=True, broadcast_from_rank0=True)
        resumed.model.requires_grad_()
        resumed.check_goes_on_as(saved)


def broadcast_state_keeps_its_width_in_shards(world):
    options = helpers.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    model, twin = (nn.Linear(8, 4, bias=False, dtype=torch.bfloat16) for _ in range(2))
    run(alone := pm.Muon(model.parameters(), state_bits=32), [model.weight], 1)
    alone.param_groups[0]["state_bits"] = None  # Earlier releases saved no width.
    saved = {} if world.rank else helpers.get_optimizer_state_dict(model, alone)
    optimizer = pm.Muon(fully_shard(twin, mesh=init_device_mesh("cpu", (2,))).parameters())
    helpers.set_optimizer_state_dict(twin, optimizer, saved, options=options)
    momentum = optimizer.full_state_dict()["state"][0]["momentum_buffer"]
    torch.testing.assert_close(
        momentum, alone.state[model.weight]["momentum_buffer"], rtol=0, atol=0
    )


def zero_redundancy_optimizer_resumes_with_its_cuts_and_options(world):
    def build(kind, params, cuts, **options):
        groups = [{"params": params[:1], **cuts}, {"params": params[1:], **cuts}]
        if kind is pm.Muon:
            return pm.Muon(groups, **options)
        return ZeroRedundancyOptimizer(groups, pm.Muon, **options)

    options = {"rule": pm.rules.Dion2(0.5), "cautious_decay": True, "lr_scale": 2.0}
    for cuts in {"split": 3}, {"split": [4, 4], "transposed": True}:
        params = parameters((24, 8), (12, 8), (6, 8), (9,))
        unbroken = build(ZeroRedundancyOptimizer, params, cuts, **options)
        run(unbroken, params, 2)
        unbroken.consolidate_state_dict()
        saved = [through_a_file(unbroken.state_dict()) if world.rank == 0 else None]
        dist.broadcast_object_list(saved)
        start = copy.deepcopy(params)
        expected = run(unbroken, params, [2, 3])
        for given in options, {}:
            resumed = build(ZeroRedundancyOptimizer, twins := copy.deepcopy(start), cuts, **given)
            resumed.load_state_dict(copy.deepcopy(saved[0]))
            torch.testing.assert_close(run(resumed, twins, [2, 3]), expected, rtol=0, atol=0)
        plain = build(pm.Muon, twins := copy.deepcopy(start), {})
        plain.load_state_dict(saved[0])
        torch.testing.assert_close(run(plain, twins, [2, 3]), expected, rtol=0, atol=1e-6)


CASES = (
    a_rank_that_saves_alone_is_told_and_waits_for_nobody,
    consolidated_state_is_whole_until_the_next_step,
    torchs_full_state_dict_loads_into_sharded_state,
    a_released_program_resumes_from_rank_0s_broadcast,
    broadcast_state_keeps_its_width_in_shards,
    zero_redundancy_optimizer_resumes_with_its_cuts_and_options,
)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    cases = {case.__name__: case for case in CASES}
    world = SimpleNamespace(rank=dist.get_rank(), folder=sys.argv[1])
    rank_cases.run_all(cases, world, dist.barrier)
    dist.destroy_process_group()
