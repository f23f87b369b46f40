"""The run behind the files in `released/format3`: what the state's version 2 cannot hold.

They are never written again. They came from:

    PYTHONPATH=tests python tests/api/stored_format3.py NEW_FOLDER
"""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from api.stored import advance, parameters
from optim.rules_for_tests import Whitening
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import polarmesh as pm


def build():
    """The rules, options and state that format 2 lacks, and its other encoding of 8 bits."""
    groups = [
        ((6, 8), {"rule": pm.rules.Muown((0.8, 0.9), nesterov=True), "lr_scale": 0.5}),
        ((12, 8), {"rule": pm.rules.Dion3(0.5), "hyperball": True}),
        ((6, 4), {"rule": Whitening(), "share": 0.25}),
        ((4, 16), {"state_bits": 8}),
        ((32,), {"state_bits": 8}),
    ]
    model = nn.ParameterList(0.1 * torch.randn(shape) for shape, _ in groups)
    listed = [{"params": [p], **own} for p, (_, own) in zip(model, groups, strict=True)]
    return model, pm.Muon(listed, lr=0.02)


def write(folder):
    torch.manual_seed(0)
    model, optimizer = build()
    gradients = [[torch.randn_like(p) for p in parameters(optimizer)] for _ in range(4)]
    advance(optimizer, gradients[:3])
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / "distributed")
    torch.save(optimizer, folder / "pickled_optimizer.pt")
    saved = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    # Only one step follows, so another processor's rounding cannot tip a narrow value.
    expected = {"gradients": gradients[3:], "weights": advance(optimizer, gradients[3:])}
    torch.save(saved | expected, folder / "state_dict.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
