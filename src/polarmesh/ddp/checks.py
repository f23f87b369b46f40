"""Checks of what the user hands over: on this rank, and that all ranks hold the same model."""

import itertools
import sys
from collections.abc import Mapping

from torch import Tensor, jit, nn, strided

from polarmesh.comm import Communicator
from polarmesh.comm.agreement import fingerprint
from polarmesh.comm.control import control_device, gather_integers, gather_json
from polarmesh.ddp.owners import Owners
from polarmesh.errors import CommunicationError


def check_communicator(comm: object) -> None:
    if not isinstance(comm, Communicator):
        raise TypeError(
            f"comm must be a polarmesh Communicator, not {type(comm).__name__}. "
            "Get one from polarmesh.init() or Communicator.from_process_group(group)."
        )


def check_tensor(name: str, tensor: Tensor, comm: Communicator) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(
            f"{name} has no values yet. Run lazy modules once, and move meta tensors to a device, "
            "before averaging."
        )
    # Importing the module takes a second, and without it there can be no DTensor.
    if isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        raise TypeError(
            f"{name} is a DTensor, whose gradient is reduced over its own mesh. "
            "Average only parameters of which every rank holds a whole copy."
        )
    if tensor.layout != strided:
        raise TypeError(f"{name} has layout {tensor.layout}. Store it densely, with to_dense().")
    if control_device(comm).type != "cpu" and tensor.device != comm.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but this rank's communicator is on {comm.device}. "
            "Move the model with model.to(comm.device)."
        )


def check_forward_can_overlap(model: nn.Module, optimizer: object) -> None:
    if optimizer is None:
        raise ValueError(
            "overlap_forward overlaps the weights that an optimizer with sharded state sends. "
            "Pass it as optimizer."
        )
    for name, module in model.named_modules():
        if isinstance(module, jit.ScriptModule) and any(True for _ in module.parameters()):
            raise ValueError(
                f"{name or 'The model'} is TorchScript, which would read its weights without "
                "waiting for them. Leave overlap_forward off."
            )


def describe_owners(tensors: Mapping[str, Tensor], owners: Owners) -> list[str]:
    return [
        f"{name} with its state divided among the ranks at rows {owners[id(tensor)]}"
        for name, tensor in tensors.items()
        if id(tensor) in owners
    ]


def describe(tensors: Mapping[str, Tensor]) -> list[str]:
    return [
        f"{name} of shape {tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device.type}"
        + (", trainable" if tensor.requires_grad else ", not trainable")
        for name, tensor in tensors.items()
    ]


def check_same(comm: Communicator, lines: list[str]) -> None:
    """Raise the same error on every rank unless all pass the same `lines`."""
    if len({row[0] for row in gather_integers(comm, [fingerprint(lines)])}) == 1:
        return
    first, *others = gather_json(comm, lines)
    for rank, other in enumerate(others, start=1):
        for ours, theirs in itertools.zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                raise CommunicationError(
                    f"The ranks' models differ: rank 0 has {ours}, where rank {rank} has {theirs}. "
                    "Build the same model, with the same options, on every rank."
                )
