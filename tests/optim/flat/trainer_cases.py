"""Hugging Face's Trainer with a DeepSpeed config."""

import contextlib
import os
from functools import partial
from unittest import mock

import deepspeed
import peft
import probes
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, DistributedType, PartialState
from tiny_phi import tiny_phi
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import polarmesh as pm

ROWS = torch.randint(50, (12, 10), generator=torch.Generator().manual_seed(0))
LR, MAX_NORM = 0.01, 0.1
AUTO = dict.fromkeys(
    ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto"
)


def tiny_lora():
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(tiny_phi(), config)


def on_cpus_too():
    """Under DeepSpeed, Accelerate takes ranks without GPUs for one process each."""
    if probes.DEVICE.type != "cpu":
        return contextlib.nullcontext()
    backend = "gloo", DistributedType.MULTI_CPU
    return mock.patch.object(PartialState, "_prepare_backend", return_value=backend)


@contextlib.contextmanager
def arguments(folder, config):
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": LR, "weight_decay": 0.0}
    settings |= {"lr_scheduler_type": "constant", "max_grad_norm": MAX_NORM}
    settings |= {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    settings |= {"report_to": "none", "disable_tqdm": True, "remove_unused_columns": False}
    with mock.patch.dict(os.environ), on_cpus_too():
        try:
            yield transformers.TrainingArguments(str(folder), deepspeed=AUTO | config, **settings)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            unset_hf_deepspeed_config()


def weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters()}


def train(folder, zero, build, resume=None):
    with arguments(folder, {"zero_optimization": zero | {"reduce_bucket_size": 4096}}) as args:
        model = build()
        first = weights(model)
        trainer = transformers.Trainer(
            model,
            args,
            train_dataset=[{"input_ids": row, "labels": row} for row in ROWS],
            optimizer_cls_and_kwargs=pm.for_trainer(args, wire_bits=32),
        )
        trainer.train(resume_from_checkpoint=resume)
        assert trainer.model_wrapped.zero_optimization_stage() == zero["stage"]
        return first, weights(model)


def alone(model, first):
    model.to(probes.DEVICE).load_state_dict(first)
    optimizer, rows = pm.Muon.for_model(model, LR, weight_decay=0.0), ROWS.to(probes.DEVICE)
    for _ in range(4):
        model(input_ids=rows, labels=rows).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def matches_and_resumes(name, world, zero, build):
    folder = world.folder / name
    first, last = train(folder, zero, build)
    probes.check_close(last, first, alone(build(), first), max(1e-3, probes.RUN.tolerance))
    spoiled = build if zero["stage"] == 3 else lambda: probes.spoil(build())
    _, resumed = train(folder / "again", zero, spoiled, str(folder / "checkpoint-2"))
    probes.check_equal(resumed, last)


def trainer_refuses_configs_that_would_replace_muon(world):
    for key, value in ("optimizer", {"type": "AdamW"}), ("zero_force_ds_cpu_optimizer", True):
        config = {key: value, "zero_optimization": {"stage": 2}}
        with arguments(world.folder, config) as args, pytest.raises(ValueError, match=key):
            pm.for_trainer(args)


RUNS = {
    "Trainer, ZeRO 2, LoRA, offload": {
        "zero": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "build": tiny_lora,
    },
    "Trainer, ZeRO 3": {"zero": {"stage": 3}, "build": tiny_phi},
}
CASES = {name: partial(matches_and_resumes, name, **run) for name, run in RUNS.items()}
CASES["Trainer refuses"] = trainer_refuses_configs_that_would_replace_muon
