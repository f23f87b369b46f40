"""One of two ranks that train a tiny model under each library, and again from a checkpoint.

A library's function trains `model` for four steps, and saves under `folder` after two. It returns
the optimizer and that checkpoint's path.
"""

import os
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import accelerate
import lightning
import multirank
import peft
import pytest
import rank_cases
import torch
import torch.distributed as dist
import trainer_runs
import transformers
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from tiny_phi import tiny_phi
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from trainer_runs import ROWS

import polarmesh as pm

DEVICE = "cuda" if multirank.backend() == "nccl" else "cpu"
LR, MAX_NORM = 0.01, 0.1  # every step is clipped
OPTIONS = {"wire_bits": 32}
# Of each parameter's whole change. On a GPU, Newton-Schulz rounds to fp16.
TOLERANCE = 1e-3 if DEVICE == "cpu" else 1.5e-2


def tiny_lora():
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False
    )
    return peft.get_peft_model(tiny_phi(), config)


def muon(model, comm="auto"):
    return pm.Muon.for_model(model, LR, weight_decay=0.0, comm=comm, **OPTIONS)


def loss_of(model, rows):
    return model(input_ids=rows.to(DEVICE), labels=rows.to(DEVICE)).loss


def alone(model):
    optimizer = muon(model.to(DEVICE), comm=None)
    for _ in range(4):
        loss_of(model, ROWS).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    return model


def with_trainer(model, folder, resume, state=None):
    settings = {"learning_rate": LR, "weight_decay": 0.0, "lr_scheduler_type": "constant"}
    settings |= {"max_grad_norm": MAX_NORM, "use_cpu": DEVICE == "cpu"}
    if state:
        settings |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state}}
    args = trainer_runs.arguments(folder, ddp_backend=multirank.backend(), **settings)
    return trainer_runs.train(model, args, resume, **OPTIONS), folder / "checkpoint-2"


def with_accelerate(model, folder, resume, state=None):
    plugin = state and accelerate.FullyShardedDataParallelPlugin(2, state_dict_type=state)
    accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu", fsdp_plugin=plugin)
    model, optimizer = accelerator.prepare(model, muon(model))
    if resume:
        accelerator.load_state(resume)
    for step in range(3 if resume else 1, 5):
        accelerator.backward(loss_of(model, ROWS[dist.get_rank() :: 2]))
        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        if step == 2:
            accelerator.save_state(folder)
    return optimizer.optimizer, folder


class Module(lightning.LightningModule):
    def __init__(self, model, shard):
        super().__init__()
        self.model, self.shard = model, shard

    def configure_model(self):
        if self.shard:
            self.shard(self.model, self.device_mesh)

    def training_step(self, rows):
        return loss_of(self.model, rows)

    def configure_optimizers(self):
        return muon(self)


def fsdp(model, mesh):
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh["data_parallel"])


def with_lightning(model, folder, resume, shard=None, **strategy):
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        num_nodes=2,
        strategy=ModelParallelStrategy(**strategy) if shard else DDPStrategy(),
        plugins=LightningEnvironment(),
        max_epochs=4,
        gradient_clip_val=MAX_NORM,
        callbacks=ModelCheckpoint(folder, "{step}", every_n_epochs=2, save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(model, shard), torch.utils.data.DataLoader(ROWS, 4), ckpt_path=resume)
    model.to(DEVICE)  # fit() ends by moving it to the CPU, for which the plan is another
    return trainer.optimizers[0], folder / "step=2.ckpt"


def allow_fsdp_on_cpus(stack):
    """Accelerate ignores an FSDP plugin unless the ranks have GPUs."""
    original = AcceleratorState.__init__

    def init(self, *arguments, fsdp_plugin=None, **options):
        original(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            self.distributed_type = PartialState().distributed_type = (
                accelerate.DistributedType.FSDP
            )
            self.fsdp_plugin = fsdp_plugin

    stack.enter_context(mock.patch.object(AcceleratorState, "__init__", init))


def weights(model):
    return {
        name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().cpu()
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def run(library, model, folder, resume=None, **layout):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        if DEVICE == "cpu":
            allow_fsdp_on_cpus(stack)
        optimizer, checkpoint = library(model, folder, resume, **layout)
    dist.barrier()
    assert any(isinstance(p, DTensor) for p in model.parameters()) == bool(layout)
    return weights(model), optimizer, checkpoint


def check(name, world, library, build=tiny_phi, **layout):
    whole, optimizer, checkpoint = run(library, build(), world.folder / name, **layout)
    matrices = [row for row in optimizer.plan() if row.matrices and "frozen" not in row.reason]
    assert {row.owner for row in matrices} == {0, 1}

    start, wanted = weights(build()), weights(alone(build()))
    errors = {n: float((whole[n] - p).norm() / (p - start[n]).norm()) for n, p in wanted.items()}
    print(f"{name}: {max(errors.values()):.1e} from one process")
    assert all(error < TOLERANCE for error in errors.values()), errors

    spoiled, folder = trainer_runs.spoiled(build()), world.folder / f"{name}, resumed"
    resumed, *_ = run(library, spoiled, folder, checkpoint, **layout)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def lightning_saves_sharded_state_whole(world):
    with mock.patch.dict(OPTIONS, shard_state=True):
        check("Lightning, shard_state", world, with_lightning)
    saved = torch.load(world.folder / "Lightning, shard_state" / "step=2.ckpt")
    states = saved["optimizer_states"][0]["state"].values()
    assert all(state.get("momentum_buffer", state.get("exp_avg")).any() for state in states)


def accelerate_and_the_trainer_refuse_sharded_state(world):
    def by_accelerate(model, optimizer):
        accelerate.Accelerator(cpu=DEVICE == "cpu").prepare(model, optimizer)

    def without_placement(model, optimizer):
        accelerator = accelerate.Accelerator(cpu=DEVICE == "cpu", device_placement=False)
        model, optimizer = accelerator.prepare(model, optimizer)
        accelerator.backward(loss_of(model, ROWS))
        optimizer.step()

    def by_trainer(model, optimizer):
        settings = {"ddp_backend": multirank.backend(), "use_cpu": DEVICE == "cpu"}
        args = trainer_runs.arguments(world.folder / "refused", **settings)
        data = [{"input_ids": row, "labels": row} for row in ROWS]
        transformers.Trainer(model, args, train_dataset=data, optimizers=(optimizer, None)).train()

    for library in by_accelerate, without_placement, by_trainer:
        optimizer = pm.Muon.for_model(model := tiny_phi().to(DEVICE), comm="auto", shard_state=True)
        with mock.patch.dict(os.environ), pytest.raises(ValueError, match="first rank's optimizer"):
            library(model, optimizer)
        AcceleratorState._reset_state(reset_partial_state=True)
        torch.testing.assert_close(weights(model), weights(tiny_phi()), rtol=0, atol=0)


def options_come_from_the_checkpoint(world):
    """Each library resumes into an optimizer that was built without them."""
    saved = {"schedule": "accurate", "rule": "dion2", "cautious_decay": True, "lr_scale": 0.5}
    saved |= {"state_bits": 16, "max_grad_norm": MAX_NORM / 2}
    for library in with_trainer, with_accelerate, with_lightning:
        folder = world.folder / f"options {library.__name__}"
        with mock.patch.dict(OPTIONS, saved):
            whole, _, checkpoint = run(library, tiny_phi(), folder)
        resumed, *_ = run(library, trainer_runs.spoiled(tiny_phi()), folder / "again", checkpoint)
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def the_trainer_goes_on_from_adamw(world):
    """With AdamW as the rule, the run must end where it would have."""
    for state in None, FULL, SHARDED:
        layout, folder = {"state": state} if state else {}, world.folder / f"AdamW, {state}"
        with mock.patch.object(pm, "for_trainer", return_value=None):
            whole, adamw, checkpoint = run(with_trainer, tiny_phi(), folder, **layout)
        assert isinstance(adamw, torch.optim.AdamW)
        model = trainer_runs.spoiled(tiny_phi())
        with mock.patch.dict(OPTIONS, rule="adamw"), pytest.warns(match="saved with AdamW"):
            resumed, *_ = run(with_trainer, model, folder / "again", checkpoint, **layout)
        torch.testing.assert_close(resumed, whole)


def state_is_transferred_as_in_one_process(world):
    def relay(model, **options):
        """From AdamW to Muon, to NorMuon and back, a step each."""
        optimizers = [torch.optim.AdamW(model.parameters(), LR)]
        for rule in "muon", "normuon":
            optimizers += [pm.MuonAdamW(model.parameters(), LR, rule=rule, **OPTIONS, **options)]
        optimizers += [torch.optim.AdamW(model.parameters(), LR)]
        for last, optimizer in zip([None, *optimizers], optimizers, strict=False):
            if last:
                pm.transfer_state(last, optimizer)
            loss_of(model, ROWS).backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    start, wanted = weights(tiny_phi()), relay(tiny_phi().to(DEVICE))
    sharded = fully_shard(tiny_phi().to(DEVICE), mesh=init_device_mesh(DEVICE, (2,)))
    for found in relay(sharded), relay(tiny_phi().to(DEVICE), comm="auto", shard_state=True):
        for name, weight in wanted.items():
            assert (found[name] - weight).norm() < TOLERANCE * (weight - start[name]).norm(), name


def jordans_momenta_reach_every_rank(world):
    params = [torch.nn.Parameter(torch.ones(4, 4, device=DEVICE)) for _ in range(2)]
    jordan = torch.optim.Optimizer(params, {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.0})
    jordan.state[params[world.rank]]["momentum_buffer"] = params[0].detach() + world.rank
    pm.transfer_state(jordan, ours := pm.Muon(params))
    assert [ours.state[param]["momentum_buffer"].mean().item() for param in params] == [1.0, 2.0]


FULL, SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"
CASES = {
    "Trainer, DDP": {"library": with_trainer},
    "Trainer, FSDP2": {"library": with_trainer, "state": FULL},
    "Trainer, FSDP2, sharded files": {"library": with_trainer, "state": SHARDED},
    "Trainer, FSDP2, LoRA": {"library": with_trainer, "build": tiny_lora, "state": FULL},
    "Accelerate, DDP": {"library": with_accelerate},
    "Accelerate, FSDP2": {"library": with_accelerate, "state": SHARDED},
    "Lightning, DDP": {"library": with_lightning},
    "Lightning, FSDP2": {"library": with_lightning, "shard": fsdp},
    "Lightning, FSDP2, one file": {
        "library": with_lightning,
        "shard": fsdp,
        "save_distributed_checkpoint": False,
    },
}

if __name__ == "__main__":
    # Each rank poses as a host of its own, so that both may use the first GPU.
    os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NODE_RANK": os.environ["RANK"]}
    dist.init_process_group(multirank.backend())
    world = SimpleNamespace(rank=dist.get_rank(), folder=Path(sys.argv[1]))
    cases = {name: partial(check, name, **case) for name, case in CASES.items()}
    for case in (
        lightning_saves_sharded_state_whole,
        accelerate_and_the_trainer_refuse_sharded_state,
        options_come_from_the_checkpoint,
        the_trainer_goes_on_from_adamw,
        state_is_transferred_as_in_one_process,
        jordans_momenta_reach_every_rank,
    ):
        cases[case.__name__] = case
    rank_cases.run_all(cases, world, dist.barrier)
    dist.destroy_process_group()
