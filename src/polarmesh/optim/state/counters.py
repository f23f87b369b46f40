"""Saves the count of steps by which narrow state is rounded, without a key of its own.

torch.distributed.checkpoint refuses a checkpoint that lacks one of the optimizer's keys. A new key
would thus shut out earlier checkpoints, and those of another width. So the count is saved as the
fraction of "skipped", which is a whole number otherwise.
"""

import torch

from polarmesh.kernels.runtime.narrow import PERIOD
from polarmesh.optim.rules.base import State

# The fraction stays under a half, so that no rounding can carry it into the whole number.
_PARTS = 2 * PERIOD


def pack(saved: State) -> None:
    if (count := saved.pop("roundings", None)) is not None:
        skipped = saved["skipped"].cpu() if saved["skipped"].is_mps else saved["skipped"]
        saved["skipped"] = skipped.double() + count.to(skipped.device) / _PARTS


def unpack(state: State) -> None:
    packed = torch.as_tensor(state["skipped"])
    state["skipped"] = packed.floor().float()
    if not packed.is_meta and packed.frac().any():
        state["roundings"] = (packed.frac() * _PARTS).float()
