"""Reads the call stack, where a library does not tell an optimizer what it is called for."""

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any


def callers() -> Iterator[FrameType]:
    """The frames of the call stack, from the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def checkpoint_locals(function: str) -> Mapping[str, Any]:
    """The variables of that function of torch.distributed.checkpoint, if it is a caller."""
    for frame in callers():
        is_torchs = frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint")
        if is_torchs and frame.f_code.co_name == function:
            return frame.f_locals
    return {}
