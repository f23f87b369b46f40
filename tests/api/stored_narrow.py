"""The runs behind the files in `released/25b7c03`: state in 16 and 8 bits, as first encoded.

They are never written again. They came from:

    PYTHONPATH=RELEASE/src:tests python tests/api/stored_narrow.py NEW_FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from api.stored import advance, parameters
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import polarmesh as pm


def build(bits):
    """Muon, AdamW and Lion on bf16 and fp32 weights. Some sizes leave a block of codes partial."""
    groups = [((4, 16), {}), ((9,), {}), ((3, 7), {"rule": "lion"})]
    model, listed = nn.ParameterList(), []
    for dtype in torch.bfloat16, torch.float32:
        for shape, options in groups:
            model.append(nn.Parameter(0.1 * torch.randn(shape).to(dtype)))
            listed.append({"params": [model[-1]], **options})
    return model, pm.Muon(listed, lr=0.02, state_bits=bits)


def write(folder, bits):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    model, optimizer = build(bits)
    gradients = [[torch.randn_like(p) for p in parameters(optimizer)] for _ in range(5)]
    advance(optimizer, gradients[:3])
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(optimizer, folder / "pickled_optimizer.pt")
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / "distributed")
    # It goes on in 32 bits, where another processor's rounding cannot tip a narrow value.
    model, optimizer = build(32)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    expected = {"gradients": gradients[3:], "weights": advance(optimizer, gradients[3:])}
    torch.save(saved | expected, folder / "state_dict.pt")


if __name__ == "__main__":
    for width in 16, 8:
        write(Path(sys.argv[1]) / f"{width}-bits", width)
