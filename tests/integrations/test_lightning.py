"""Muon under Lightning's clipping and fine-tuning, in one process."""

import pytest
import torch
from torch import nn

import polarmesh as pm

INPUTS = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def lightning():
    return pytest.importorskip("lightning.pytorch")


def network():
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2))
    return nn.ModuleDict({"backbone": nn.Linear(8, 8), "head": head})


def loss_of(model):
    return 100 * model.head(model.backbone(INPUTS)).float().square().mean()


def fit(lightning, trained, epochs, **options):
    """Returns the module and its optimizer, which is built for the part called `trained`."""

    class Module(lightning.LightningModule):
        def training_step(self, _):
            return loss_of(self)

        def configure_optimizers(self):
            return pm.Muon.for_model(self.get_submodule(trained), 0.01, comm="auto")

    module = Module()
    module.backbone, module.head = network().values()
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options |= dict.fromkeys(quiet, False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **options)
    trainer.fit(module, [0])
    return module, trainer.optimizers[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_clips_in_mixed_precision(lightning, dtype):
    scaler = torch.amp.GradScaler("cpu", 1.0) if dtype == torch.float16 else None
    plugin = lightning.plugins.MixedPrecision("16-mixed" if scaler else "bf16-mixed", "cpu", scaler)
    module, _ = fit(lightning, "", 3, plugins=plugin, gradient_clip_val=1.0)

    model = network()
    optimizer = pm.Muon.for_model(model, 0.01)
    for _ in range(3):
        with torch.autocast("cpu", dtype):
            loss = loss_of(model)
        loss.backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 1
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(module.state_dict(), model.state_dict())


def test_a_thawed_backbone_joins_at_its_own_rate(lightning):
    thawing = lightning.callbacks.BackboneFinetuning(1)
    module, optimizer = fit(lightning, "head", 2, callbacks=thawing)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.01, 0.01, 0.001])
    assert [row.algorithm for row in optimizer.plan()][-2:] == ["muon", "adamw"]
    assert not torch.equal(module.backbone.weight, network().backbone.weight)
