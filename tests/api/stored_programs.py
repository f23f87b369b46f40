"""Programs for 25b7c03 that save through torch's state dict options, and resume in the same way.

Today's defaults would give their parameters other rules, groups or widths. The files in
`released/25b7c03/programs` are never written again. They came from:

    PYTHONPATH=RELEASE/src python tests/api/stored_programs.py NEW_FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers

import polarmesh as pm

RELEASED = Path(__file__).with_name("released") / "25b7c03" / "programs"
FORMS = {"nested": {}, "flattened": {"flatten_optimizer_state_dict": True}}


def by_names(model):
    """The embedding gets Muon, though the last parameter has an optimizer of its own."""
    *first, (_, last) = model.named_parameters()
    return [torch.optim.AdamW([last]), pm.Muon(first, lr=0.02)]


def by_model(model):
    """The gain gets Muon, the marked bias decays, and the default rule is saved by its name."""
    return [pm.Muon.for_model(model, lr=0.02, adamw_lr=0.01, rule=pm.rules.Muon())]


PROGRAMS = {"by_names": by_names, "by_model": by_model}


class Run:
    def __init__(self, program):
        block = nn.ModuleDict({"fc": nn.Linear(4, 4, dtype=torch.bfloat16)})
        block.gamma = nn.Parameter(torch.empty(2, 4))
        block.fc.bias._no_weight_decay = True
        self.model = nn.ModuleDict({"embed": nn.Embedding(6, 4), "layers": nn.ModuleList([block])})
        self.optimizers = PROGRAMS[program](self.model)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizers[-1], lambda k: 0.9**k)

    def advance(self, steps):
        """Returns how far the weights moved from zero."""
        for parameter in (parameters := list(self.model.parameters())):
            nn.init.zeros_(parameter)
        for step in steps:
            for k, parameter in enumerate(parameters):
                wave = torch.sin(torch.arange(1.0, parameter.numel() + 1).square() * (step + k + 1))
                parameter.grad = wave.view_as(parameter).to(parameter.dtype)
            for each in *self.optimizers, self.scheduler:
                each.step()
        self.model.zero_grad()
        return [parameter.detach().clone() for parameter in parameters]

    def state(self, **options):
        options = helpers.StateDictOptions(**options)
        state = helpers.get_optimizer_state_dict(self.model, self.optimizers, options=options)
        return {"optimizer": state, "scheduler": self.scheduler.state_dict()}

    def load(self, state, **options):
        options = helpers.StateDictOptions(**options)
        helpers.set_optimizer_state_dict(
            self.model, self.optimizers, state["optimizer"], options=options
        )
        self.scheduler.load_state_dict(state["scheduler"])

    def check_goes_on_as(self, saved):
        # Another rule, rate or momentum moves a weight by 0.005 or more; bf16 products by 0.001.
        torch.testing.assert_close(self.advance([3, 4]), saved["moved"], rtol=0, atol=2e-3)
        optimizer = self.optimizers[-1]
        assert [group["weight_decay"] for group in optimizer.param_groups] == saved["decays"]
        state = optimizer.state[self.model.layers[0].fc.weight]
        assert state["momentum_buffer"].dtype == torch.float32


def write(folder, program):
    run = Run(program)
    run.advance(range(3))
    for form, options in FORMS.items():
        dcp.save(run.state(**options), checkpoint_id=folder / form)
    saved = {form: run.state(**options) for form, options in FORMS.items()}
    torch.save(saved, folder / "saved.pt")
    saved = torch.load(folder / "saved.pt")
    decays = [group["weight_decay"] for group in run.optimizers[-1].param_groups]
    torch.save(saved | {"moved": run.advance([3, 4]), "decays": decays}, folder / "saved.pt")


if __name__ == "__main__":
    for name in PROGRAMS:
        write(Path(sys.argv[1]) / name, name)
