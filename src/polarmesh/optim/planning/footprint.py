"""How much of a rank's state and gradients stays on its device, and how much goes to the host."""

from collections.abc import Sequence
from typing import NamedTuple

from polarmesh.ddp.packing import gradient_dtype
from polarmesh.optim.state.members import Member
from polarmesh.optim.state.slots import state_bytes
from polarmesh.optim.state.tensors import kept_weights
from polarmesh.optim.tensors.dtensors import local


class Footprint(NamedTuple):
    device_bytes: int
    host_bytes: int


def footprint(members: Sequence[Member], offload: str | None) -> Footprint:
    """Once every trainable parameter has a gradient and state."""
    total = on_host = 0
    for member in (member for member in members if member.parameter.requires_grad):
        parameter, held = member.parameter, kept_weights(member).shape
        gradient = local(parameter).numel() * gradient_dtype(parameter).itemsize
        total += state_bytes(member, held) + gradient
        if member.offloaded:
            on_host += state_bytes(member, held, large_only=True) + gradient * (offload == "all")
    return Footprint(total - on_host, on_host)
