"""The run behind the files in `released/format2`: what the formats' version 1 cannot hold.

They are never written again. They came from:

    PYTHONPATH=tests python tests/api/stored_format2.py NEW_FOLDER
"""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from api.stored import advance, parameters, write_checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import polarmesh as pm
from polarmesh.bench.muon.links import HostLink
from polarmesh.bench.muon.network import Network


class Own(pm.rules.Rule):
    state = {"v": pm.rules.StateSpec(squares=True)}  # noqa: RUF012

    def direction(self, gradient, state, context):
        return gradient / (state["v"].lerp_(gradient.square(), 0.1).sqrt() + 0.1)


def build(**options):
    """Every rule that format 1 lacks, on a stack, a fused projection and bf16 weights."""
    groups = [
        ((2, 4, 8), {"rule": pm.rules.NorMuon(0.9, "long_side"), "cautious_decay": True}),
        ((12, 8), {"rule": pm.rules.Dion2(0.5), "split": 3, "adjust_lr_fn": "spectral"}),
        ((6, 8), {"rule": Own(), "adjust_lr_fn": lambda rows, cols: rows / cols}),
        ((9,), {"rule": pm.rules.Lion((0.8, 0.9))}),
    ]
    model = nn.ParameterList(0.1 * torch.randn(shape) for shape, _ in groups)
    model[0] = nn.Parameter(model[0].detach().bfloat16())
    listed = [{"params": [p], **own} for p, (_, own) in zip(model, groups, strict=True)]
    return model, pm.Muon(listed, lr=0.02, **options)


@contextlib.contextmanager
def second_of_two_ranks():
    """An optimizer with `shard_state`. Saving and loading its share involve no other rank."""
    with Network(cpu := torch.device("cpu"), HostLink(None)).as_rank(1, 2):
        comm = pm.Communicator.from_process_group(check=False, device=cpu)
        yield build(comm=comm, shard_state=True, state_bits=8)[1]


def write_training(folder):
    options = "--rule", "normuon", "--cautious-decay", "--qk-clip", "100"
    torch.save(write_checkpoint(folder, *options), folder / "expected.pt")


def write(folder):
    write_training(folder)
    torch.manual_seed(0)
    model, optimizer = build(state_bits=8)
    gradients = [[torch.randn_like(p) for p in parameters(optimizer)] for _ in range(5)]
    advance(optimizer, gradients[:3])
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder / "distributed")
    with second_of_two_ranks() as sharded:
        sharded.load_state_dict(saved["optimizer"])
        saved["share"] = sharded.state_dict()
    # It goes on in 32 bits, where another processor's rounding cannot tip a narrow value.
    model, optimizer = build()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    expected = {"gradients": gradients[3:], "weights": advance(optimizer, gradients[3:])}
    torch.save(saved | expected, folder / "state_dict.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
