"""Checks of what the user hands over, made before any rank communicates."""

import sys

from torch import Tensor, nn, strided

from polarmesh.comm import Communicator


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
    if comm.backend == "nccl" and tensor.device != comm.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but this rank's NCCL communicator is on {comm.device}. "
            "Move the model with model.to(comm.device)."
        )
