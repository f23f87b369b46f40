"""The optimizer's own options, as opposed to a group's."""

import math
from numbers import Real

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.optim.state.members import Options
from polarmesh.ortho.api import check_backend


def check_options(options: Options) -> None:
    check_backend(options.backend)
    if not isinstance(options.comm, Communicator | None):
        raise TypeError(
            f"comm is {options.comm!r}; pass what polarmesh.init() returned, 'auto' or None"
        )
    for name, limit in ("buffer_mib", math.inf), ("max_grad_norm", None):
        value = getattr(options, name)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (is_number and value > 0 and value != limit):
            raise ValueError(f"{name} is {value!r}; pass a positive number, or None")
    for name in "shard_state", "track_stats":
        if not isinstance(value := getattr(options, name), bool):
            raise TypeError(f"{name} is {value!r}; pass True or False")
    if options.wire_bits not in (16, 32):
        raise ValueError(f"wire_bits is {options.wire_bits!r}; pass 16 or 32")


def default_group(parameter: Tensor | None) -> Communicator:
    """torch.distributed's, working on the parameters' GPU if they are on one."""
    device = parameter.device if parameter is not None and parameter.is_cuda else None
    return Communicator.from_process_group(
        torch.distributed.group.WORLD, timeout=None, check=False, device=device
    )
