"""Reads the call stack and the live objects, where a library tells an optimizer too little."""

import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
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


def instances(is_wanted: Callable[[type], bool]) -> list[Any]:
    """The objects of this process whose classes are wanted."""
    objects = gc.get_objects()
    if gc.get_freeze_count():  # The collector does not list frozen objects, but callers may.
        objects += [value for frame in callers() for value in frame.f_locals.values()]
    kinds = set(filter(is_wanted, set(map(type, objects))))
    return list({id(each): each for each in objects if type(each) in kinds}.values())
