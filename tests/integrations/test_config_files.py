"""Real configs of Hydra and Lightning's CLI, and timm's registry, name `MuonAdamW`."""

import sys

import pytest
import torch
from optim_helpers import run
from timm_import import import_timm
from torch import nn

import polarmesh as pm

TOKENS = torch.randint(20, (4, 6), generator=torch.Generator().manual_seed(0))
HYDRA = """
optimizer:
  _target_: polarmesh.MuonAdamW
  lr: 0.01
  betas: [0.9, 0.95]
  no_decay: ["*.bias"]
  overrides:
    "*.linear1": {lr_scale: 0.5}
"""
LIGHTNING = """
trainer:
  accelerator: cpu
  logger: false
  enable_progress_bar: false
  enable_model_summary: false
optimizer:
  class_path: polarmesh.MuonAdamW
  init_args:
    lr: 0.01
    betas: [0.9, 0.95]
    no_decay: ["*.bias"]
    overrides:
      "*.linear1": {lr_scale: 0.5}
    momentum: 0.9
lr_scheduler:
  class_path: torch.optim.lr_scheduler.ExponentialLR
  init_args: {gamma: 0.5}
"""


def network():
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    return nn.Sequential(nn.Embedding(20, 8), block, nn.Linear(8, 20))


def loss_of(model):
    return nn.functional.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.flatten())


def train(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        loss_of(model).backward()
        optimizer.step(), optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def by_hand(model, **more):
    options = {"no_decay": ["*.bias"], "overrides": {"*.linear1": {"lr_scale": 0.5}}}
    adamws = {"weight_decay": 0.01, "adamw_betas": (0.9, 0.95)}
    return pm.Muon.for_model(model, 0.01, **options | adamws | more)


def test_a_hydra_config_trains_and_resumes(tmp_path):
    hydra = pytest.importorskip("hydra")
    (tmp_path / "config.yaml").write_text(HYDRA)
    with hydra.initialize_config_dir(config_dir=str(tmp_path), version_base=None):
        config = hydra.compose("config", ["+optimizer.rule=normuon"])
    model = network()
    first = hydra.utils.instantiate(config.optimizer, params=model.parameters())
    train(model, first, 2)
    torch.save(first.state_dict(), tmp_path / "optimizer.pt")
    second = hydra.utils.instantiate(config.optimizer, _partial_=True)(model.parameters())
    second.load_state_dict(torch.load(tmp_path / "optimizer.pt", weights_only=True))
    train(model, second, 2)

    train(expected := network(), by_hand(expected, rule="normuon"), 4)
    assert all(map(torch.equal, model.parameters(), expected.parameters()))
    assert loss_of(model) < loss_of(network())


def test_a_config_of_lightnings_cli_trains_and_resumes(tmp_path, monkeypatch):
    pytest.importorskip("jsonargparse")
    lightning, cli = map(pytest.importorskip, ("lightning.pytorch", "lightning.pytorch.cli"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "run.yaml").write_text(LIGHTNING)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, _):
            return loss_of(self.network)

        def train_dataloader(self):
            return [0]

    def fit(*more):
        args = ["fit", "--config=run.yaml", *more]
        return cli.LightningCLI(Module, args=args, save_config_kwargs={"overwrite": True})

    checkpoint = fit("--trainer.max_epochs=2").trainer.checkpoint_callback.best_model_path
    model = fit("--trainer.max_epochs=4", f"--ckpt_path={checkpoint}").model

    optimizer = by_hand(expected := network(), momentum=0.9)
    train(expected, optimizer, 4, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    assert all(map(torch.equal, model.parameters(), expected.parameters()))


def test_timms_factory_and_scheduler_apply_the_decay_by_layer_once():
    timm, optim = import_timm(), pytest.importorskip("timm.optim")
    model = timm.create_model("test_vit", depth=2)
    groups = optim.param_groups_layer_decay(model, 0.05, layer_decay=0.5)
    scales = {id(param): group["lr_scale"] for group in groups for param in group["params"]}
    registry = optim.OptimizerRegistry()
    registry.register(optim.OptimInfo("polarmesh", pm.MuonAdamW, has_betas=True))
    optimizer = registry.create_optimizer(model, "polarmesh", 1.0, 0.05, layer_decay=0.5)
    pytest.importorskip("timm.scheduler").StepLRScheduler(optimizer, 1, 0.5).step(1)
    plan, expected = optimizer.plan(), pm.Muon.for_model(model).plan()
    for name, param in model.named_parameters():
        assert (plan[name].lr, plan[name].matrices) == (
            scales[id(param)] / 2,
            expected[name].matrices,
        )
    assert all(moved.any() for moved in run(optimizer, list(model.parameters()), 1))
