"""The plugins for axolotl and ms-swift, on the real Trainer but stand-ins for their bases."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import polarmesh as pm

PLUGINS = Path(pm.__file__).with_name("integrations")


@pytest.fixture
def trainer(monkeypatch, tmp_path):
    """Its own AdamW gives the head a quarter of the rate, and has an empty group."""
    transformers, state = map(pytest.importorskip, ("transformers", "accelerate.state"))
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    runs = runpy.run_path(str(Path(__file__).with_name("trainer_runs.py")))

    class Trainer(transformers.Trainer):
        def create_optimizer(self, model=None):
            groups = [
                {"params": self.model.model.parameters()},
                {"params": self.model.lm_head.parameters(), "lr": 0.0025, "weight_decay": 0.0},
                {"params": []},
            ]
            return torch.optim.AdamW(groups, 0.01, weight_decay=0.1)

    data = [{"input_ids": row, "labels": row} for row in runs["ROWS"]]
    yield Trainer(runs["tiny_llama"](), runs["arguments"](tmp_path, max_steps=1), None, data)
    state.AcceleratorState._reset_state(reset_partial_state=True)


def check_keeps_the_groups(optimizer):
    names = "model.embed_tokens", "model.layers.0.mlp.up_proj", "lm_head"
    rows = [optimizer.plan()[f"{name}.weight"] for name in names]
    found = [(row.algorithm, row.lr, row.weight_decay) for row in rows]
    assert found == [("adamw", 0.5, 0.1), ("normuon", 0.01, 0.1), ("adamw", 0.0025, 0.0)]


def test_axolotl(trainer, monkeypatch):
    monkeypatch.setitem(
        sys.modules, "axolotl.integrations.base", SimpleNamespace(BasePlugin=object)
    )
    monkeypatch.setitem(sys.modules, "pydantic", SimpleNamespace(BaseModel=object))
    plugin = runpy.run_path(str(PLUGINS / "axolotl.py"))["MuonPlugin"]()
    with pytest.raises(TypeError, match="no option 'rules'"):
        plugin.post_trainer_create(SimpleNamespace(polarmesh={"rules": "normuon"}), trainer)
    config = SimpleNamespace(polarmesh={"rule": "normuon", "adamw_lr": 0.5})
    plugin.post_trainer_create(config, trainer)
    check_keeps_the_groups(trainer.create_optimizer())
    before = trainer.model.lm_head.weight.detach().clone()
    trainer.train()
    assert (trainer.model.lm_head.weight - before).abs().max().item() == pytest.approx(0.0025, 1e-3)


@pytest.mark.parametrize(
    ("text", "chosen"),
    [
        ("rule=normuon, adamw_lr=5e-1,nesterov=False,state_bits=None", "default"),
        ('{"rule": "normuon", "adamw_lr": 0.5, "nesterov": false}', "lorap"),
        ("rule=normuon,adamw_lr=0.5,nesterov=false", "multimodal"),
    ],
)
def test_ms_swift(trainer, monkeypatch, text, chosen):
    class Callback:
        def __init__(self, args, trainer):
            self.args, self.trainer = args, trainer

        def create_optimizer(self, model=None):
            assert self.args.optim_args is None
            return self.trainer.create_optimizer()

    swift = SimpleNamespace(OptimizerCallback=Callback, optimizers_map={chosen: Callback})
    monkeypatch.setitem(sys.modules, "swift.optimizers", swift)
    runpy.run_path(str(PLUGINS / "ms_swift.py"))
    args = trainer.args
    args.optim_args, args.vit_lr, args.aligner_lr = text, None, None
    if chosen == "multimodal":
        args.vit_lr = 1e-5
    if chosen == "lorap":
        trainer.model.peft_config = {"default": SimpleNamespace(lorap_lr_ratio=4.0)}
    callback = swift.optimizers_map["polarmesh"](args, trainer)
    check_keeps_the_groups(optimizer := callback.create_optimizer())
    assert optimizer.defaults["nesterov"] is False
    args.optim_args = "normuon"
    with pytest.raises(ValueError, match="pass pairs such as"):
        callback.create_optimizer()
