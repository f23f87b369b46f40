"""Muon under the real DeepSpeed."""

import contextlib
import copy
from functools import partial
from unittest import mock

import deepspeed
import probes
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from probes import MAX_NORM, MICRO_BATCHES, Model, check_close, check_equal

import polarmesh as pm
from polarmesh.optim.flat import _compat

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}}
ALL_OF_ADAMWS = "embed", "head", "norm", "bias", "tiny"


def config_for(stage, zero=(), **more):
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": MAX_NORM,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 4096,
            "stage3_param_persistence_threshold": 8,
            **dict(zero),
        },
        **more,
    }


def start(config, model=None, **options):
    model = model or Model()
    optimizer = probes.muon(model, **options)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=probes.scheduled, config=config
    )
    return engine, optimizer


def train(engine, steps, overflow_at=None):
    for step in steps:
        for part in range(MICRO_BATCHES):
            engine.backward(engine(step, [part], step == overflow_at and dist.get_rank() == 1))
            engine.step()


def weights(engine):
    """The master weights, where the model's have 16 bits."""
    found = {}
    for name, p in engine.module.named_parameters():
        with deepspeed.zero.GatheredParameters([p]):
            found[name] = p.detach().to("cpu", torch.float32, copy=True)
        if p.itemsize < 4 and p.requires_grad and engine.zero_optimization_stage():
            found[name] = safe_get_full_fp32_param(p).cpu()
    return found


def matches_and_resumes(name, world, config, frozen=(), init=False, tolerance=None, **options):
    def model():
        with deepspeed.zero.Init(config_dict_or_path=config) if init else contextlib.nullcontext():
            return Model(frozen)

    overflow_at = 1 if "fp16" in config else None
    engine, optimizer = start(config, model(), **options)
    first = weights(engine)
    train(engine, range(2), overflow_at)
    engine.save_checkpoint(world.folder / name)
    train(engine, range(2, 4))
    last = weights(engine)
    assert engine.skipped_steps == (overflow_at is not None)
    assert not optimizer.skipped_steps()
    steps = [step for step in range(4) if step != overflow_at]
    wanted, reference = probes.alone(first, steps, frozen, **options)
    check_close(last, first, wanted, tolerance)
    for row in optimizer.plan():
        assert row.matrices == reference.plan()[row.name].matrices
    engine.destroy()

    engine, _ = start(config, probes.spoil(model()))  # The options come from the checkpoint.
    engine.load_checkpoint(world.folder / name)
    train(engine, range(2, 4))
    check_equal(weights(engine), last)
    engine.destroy()


RUNS = {
    "ZeRO 1": {"config": config_for(1), "frozen": ["0.out"]},
    "ZeRO 1, bf16 with fp32 gradients": {
        "config": config_for(1, data_types={"grad_accum_dtype": "fp32"}, **BF16)
    },
    "ZeRO 2, round robin, Muown": {
        "config": config_for(2, {"round_robin_gradients": True}),
        "rule": "muown",
    },
    "ZeRO 2, fp16 with an overflow": {"config": config_for(2, **FP16)},
    "ZeRO 2, bf16, offload": {"config": config_for(2, OFFLOAD, **BF16)},
    "ZeRO 2, all of AdamW's frozen": {"config": config_for(2), "frozen": ALL_OF_ADAMWS},
    "ZeRO 2, NorMuon": {"config": config_for(2), "rule": "normuon"},
    "ZeRO 3, sub-groups": {"config": config_for(3, {"sub_group_size": 150}), "frozen": ["0.out"]},
    "ZeRO 3, bf16, zero.Init": {"config": config_for(3, **BF16), "init": True},
    "ZeRO 3, fp16 with an overflow, offload": {"config": config_for(3, OFFLOAD, **FP16)},
    "ZeRO 3, Dion2": {"config": config_for(3), "rule": "dion2"},
}
CASES = {name: partial(matches_and_resumes, name, **run) for name, run in RUNS.items()}


def case(function):
    CASES[function.__name__] = function
    return function


def check_refused(engine, message, error=ValueError):
    before = weights(engine)
    with pytest.raises(error, match=message):
        train(engine, [0])
    check_equal(weights(engine), before)
    engine.destroy()


@case
def zero_0_steps_replicas(world):
    engine, _ = start(config_for(0), comm="auto")
    first = weights(engine)
    train(engine, range(2))
    check_close(weights(engine), first, probes.alone(first, range(2))[0])


@case
def zero_refuses_qk_clip(world):
    model = torch.nn.TransformerEncoderLayer(8, 2, 16)
    with pm.QKClip(model) as clip:
        deepspeed.initialize(model=model, optimizer=pm.Muon.for_model(model), config=config_for(2))
        with pytest.raises(pm.PolarmeshError, match="ZeRO would overwrite"):
            clip.step()


@case
def zero_reports_statistics_of_whole_parameters(world):
    engine, optimizer = start(config_for(2, gradient_clipping=0.0), track_stats=True)
    first = weights(engine)
    train(engine, [0])
    _, reference = probes.alone(first, [0], max_norm=None, track_stats=True)
    torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm)
    torch.testing.assert_close(
        optimizer.stats(), reference.stats(), rtol=probes.RUN.tolerance, atol=0
    )
    for save in optimizer.full_state_dict, partial(copy.deepcopy, optimizer):
        with pytest.raises(ValueError, match="DeepSpeed's own checkpoints"):
            save()


@case
def zero_refuses_what_cannot_work(world):
    check_refused(start(config_for(2), max_grad_norm=1.0)[0], "set gradient_clipping")
    check_refused(start(config_for(2), comm="auto", shard_state=True)[0], "remove shard_state")
    check_refused(start(config_for(1, {"elastic_checkpoint": True}))[0], "elastic_checkpoint")
    own_muon = config_for(2, optimizer={"type": "Muon", "params": {"lr": 0.1}})
    with pytest.raises(ValueError, match="remove the optimizer from its config"):
        start(own_muon)
    optimizer = probes.muon(model := Model(ALL_OF_ADAMWS))
    with pytest.raises(ValueError, match="a function that makes the scheduler"):
        deepspeed.initialize(
            model=model,
            optimizer=optimizer,
            lr_scheduler=probes.scheduled(optimizer),
            config=config_for(2),
        )


@case
def zero_refuses_checkpoints_that_do_not_fit(world):
    model = Model()
    adamw = torch.optim.AdamW(
        {"params": group["params"]} for group in probes.muon(model).param_groups
    )
    theirs, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=config_for(2))
    turned, _ = start(config_for(2, {"round_robin_gradients": True}))
    for engine, message in (theirs, "another optimizer's"), (turned, "divides the parameters"):
        train(engine, [0])
        with pytest.raises(ValueError, match=message):
            start(config_for(2))[0].optimizer.load_state_dict(
                [engine.optimizer.state_dict()] * dist.get_world_size()
            )


@case
def zero_of_an_unknown_version_changes_no_weight(world):
    """One rank reads ranges that are one element off, or no rank finds what it reads."""
    read = _compat.zero_buffers

    def misread(optimizer):
        buffers = read(optimizer)
        if dist.get_rank() == 0:
            first, *others = buffers[-1].fragments
            buffers[-1] = buffers[-1]._replace(fragments=[first._replace(offset=1), *others])
        return buffers

    for stage in 2, 3:
        with mock.patch.object(_compat, "zero_buffers", misread):
            check_refused(start(config_for(stage))[0], "does not know this version of DeepSpeed")
    with mock.patch.dict(_compat._END_TO_END, DeepSpeedZeroOptimizer=("renamed",) * 3):
        check_refused(start(config_for(2))[0], "cannot read how DeepSpeed", TypeError)
