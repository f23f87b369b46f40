"""Muon under FSDP1."""

import copy
from functools import partial
from unittest import mock

import probes
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from probes import DEVICE, MAX_NORM, MICRO_BATCHES, Block, Model, check_close, check_equal
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import (
    CPUOffload,
    FullOptimStateDictConfig,
    MixedPrecision,
    ShardingStrategy,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import polarmesh as pm
from polarmesh.optim.flat import _compat
from polarmesh.optim.routing.tree import without_wrappers


def wrap(model, **settings):
    settings = {"use_orig_params": True, "auto_wrap_policy": ModuleWrapPolicy([Block])} | settings
    return FSDP(model.to(DEVICE), device_id=DEVICE, **settings)


class Run:
    def __init__(self, model, settings=(), built_first=False, scales=False, **options):
        self.optimizer = probes.muon(model.to(DEVICE), **options) if built_first else None
        self.model = wrap(model, **dict(settings))
        self.optimizer = self.optimizer or probes.muon(self.model, **options)
        self.scheduler = probes.scheduled(self.optimizer)
        self.scaler = ShardedGradScaler(DEVICE.type, init_scale=16.0, enabled=scales)

    def backward(self, step, overflow_at=None):
        passes = [[part] for part in range(MICRO_BATCHES)]
        if self.model.cpu_offload.offload_params:  # FSDP1 then keeps only the last pass's gradient.
            passes = [range(MICRO_BATCHES)]
        for parts in passes:
            loss = self.model(step, parts, step == overflow_at and dist.get_rank() == 1)
            self.scaler.scale(loss / MICRO_BATCHES).backward()

    def train(self, steps, overflow_at=None):
        for step in steps:
            self.backward(step, overflow_at)
            self.scaler.unscale_(self.optimizer)
            if self.optimizer.max_grad_norm is None:
                self.model.clip_grad_norm_(MAX_NORM)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            if step != overflow_at:
                self.scheduler.step()

    def weights(self):
        with FSDP.summon_full_params(self.model):
            named = self.model.named_parameters()
            return {without_wrappers(name): p.detach().to("cpu", copy=True) for name, p in named}


def whole_state(run, saved=None):
    # On a CPU, torch's offloading makes no copy, and leaves any optimizer's tensors in one buffer.
    config = FullOptimStateDictConfig(offload_to_cpu=False, rank0_only=True)
    FSDP.set_state_dict_type(run.model, StateDictType.FULL_STATE_DICT, None, config)
    if saved is None:
        return copy.deepcopy(
            (run.model.state_dict(), FSDP.optim_state_dict(run.model, run.optimizer))
        )
    run.model.load_state_dict(saved[0])
    run.optimizer.load_state_dict(FSDP.optim_state_dict_to_load(run.model, run.optimizer, saved[1]))
    return None


def distributed_checkpoint(folder, run, saved=None):
    state = dict(zip("mo", get_state_dict(run.model, run.optimizer), strict=True))
    if saved is None:
        return dcp.save(state, checkpoint_id=folder)
    # By default torch loses the tensors of which a rank has no rows, with any optimizer.
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(True, False))
    set_state_dict(
        run.model, run.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
    )
    return None


def matches_and_resumes(name, world, frozen=(), files=False, tolerance=None, **options):
    checkpoint = partial(distributed_checkpoint, world.folder / name) if files else whole_state
    overflow_at = 1 if options.get("scales") else None
    run = Run(Model(frozen), **options)
    first = run.weights()
    run.train(range(2), overflow_at)
    saved, schedule = checkpoint(run), run.scheduler.state_dict()
    run.train(range(2, 4))
    last = run.weights()
    assert not run.optimizer.skipped_steps()
    steps = [step for step in range(4) if step != overflow_at]
    alike = {key: options[key] for key in options.keys() & {"rule", "hyperball"}}
    wanted, reference = probes.alone(first, steps, frozen, **alike)
    check_close(last, first, wanted, tolerance)
    matrices = {without_wrappers(row.name): row.matrices for row in run.optimizer.plan()}
    assert matrices == {row.name: row.matrices for row in reference.plan()}

    run = Run(probes.spoil(Model(frozen)), **options)
    checkpoint(run, saved)
    run.scheduler.load_state_dict(schedule)
    run.train(range(2, 4))
    check_equal(run.weights(), last)


def mixed(dtype):
    return {"mixed_precision": MixedPrecision(param_dtype=dtype, reduce_dtype=torch.float32)}


RUNS = {
    "FSDP1": {"frozen": ["0.out", "1.norm"]},
    "FSDP1, one unit, built first, NorMuon": {
        "settings": {"auto_wrap_policy": None},
        "built_first": True,
        "rule": "normuon",
    },
    "FSDP1, bf16, NorMuon, files": {
        "settings": mixed(torch.bfloat16),
        "files": True,
        "rule": "normuon",
    },
    "FSDP1, fp16 with an overflow": {"settings": mixed(torch.float16), "scales": True},
    "FSDP1, Muown on a hyperball": {"rule": "muown", "hyperball": True},
    "FSDP1, Dion3": {"rule": "dion3"},
    "FSDP1, Dion2, max_grad_norm": {"rule": "dion2", "max_grad_norm": MAX_NORM},
    "FSDP1, narrow state, SHARD_GRAD_OP": {
        "settings": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
        "overrides": probes.CUTS | {"*.out.*": {"state_bits": 16}, "*.conv.*": {"state_bits": 8}},
        "tolerance": 3e-2,
    },
    "FSDP1, NO_SHARD": {
        "settings": {"sharding_strategy": ShardingStrategy.NO_SHARD},
        "comm": "auto",
    },
}
if DEVICE.type == "cuda":
    RUNS["FSDP1, offload"] = {
        "settings": {"cpu_offload": CPUOffload(True)},
        "max_grad_norm": MAX_NORM,
    }
CASES = {name: partial(matches_and_resumes, name, **run) for name, run in RUNS.items()}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def fsdp1_skips_on_every_rank_a_matrix_that_is_not_finite(world):
    run = Run(Model())
    first = run.weights()
    run.backward(0, overflow_at=0)
    run.optimizer.step()
    name, last = "blocks.0.qkv.weight", run.weights()
    assert {without_wrappers(k): n for k, n in run.optimizer.skipped_steps().items()} == {name: 1}
    wanted, _ = probes.alone(first, [0], max_norm=None)
    check_equal(last[name][:5], first[name][:5])
    wanted[name][:5] = first[name][:5]
    check_close(last, first, wanted)


@case
def fsdp1_takes_bare_parameters(world):
    model, twin = wrap(Model()), Model().to(DEVICE)
    for kind in pm.Muon, pm.MuonAdamW:
        plans = [kind(each.parameters()).plan() for each in (model, twin)]
        ours, theirs = ([(row.algorithm, row.matrices) for row in plan] for plan in plans)
        assert ours == theirs
    with pytest.raises(ValueError, match="carried over under FSDP1"):
        pm.transfer_state(torch.optim.AdamW(model.parameters()), probes.muon(model))


@case
def fsdp1_refuses_what_cannot_work(world):
    with pytest.raises(TypeError, match="use_orig_params=True"):
        probes.muon(wrap(Model(), use_orig_params=False))
    with pytest.raises(TypeError, match=r"conv\.weight was not contiguous"):
        probes.muon(wrap(Model().to(memory_format=torch.channels_last)))
    optimizer = probes.muon(model := Model().to(DEVICE))
    model(0, [0]).backward()
    optimizer.step()
    optimizer.zero_grad()
    wrapped = wrap(model)
    wrapped(0, [0]).backward()
    with pytest.raises(ValueError, match="state from before"):
        optimizer.step()


@case
def fsdp1_of_an_unknown_version_changes_no_weight(world):
    """One rank reads ranges that are one element off."""
    read = _compat.fsdp_buffer

    def misread(unit):
        buffer = read(unit)
        fragments = [f._replace(offset=max(0, f.offset - 1)) for f in buffer.fragments]
        return buffer._replace(fragments=fragments) if dist.get_rank() == 0 else buffer

    run = Run(Model())
    first = run.weights()
    with (
        mock.patch.object(_compat, "fsdp_buffer", misread),
        pytest.raises(ValueError, match="does not know this version of torch"),
    ):
        run.train([0])
    check_equal(run.weights(), first)


@case
def fsdp1_on_the_kernels(world):
    """A block alone and two steps, which is as much as the interpreter has time for."""
    run = Run(Model(blocks=1), {"auto_wrap_policy": None})
    first = run.weights()
    run.train(range(2))
    check_close(run.weights(), first, probes.alone(first, range(2))[0])
