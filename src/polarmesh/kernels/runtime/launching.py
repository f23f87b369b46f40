"""Repeats kernels' calls on other tensors, without building the calls or Triton's dispatch.

It is for work that a CUDA graph cannot hold, such as that within a user's forward pass.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.graphs import on_device


class _Launcher(NamedTuple):
    run: Callable[..., None]
    arguments: list[Any]
    """In the kernel's order. Tensors are left out, so that they can be freed."""
    places: list[tuple[int, int]]
    """Each tensor's index among the arguments, and among the operands."""


def launch(
    make_calls: Callable[..., Sequence[KernelCall]], operands: Any, *settings: Hashable
) -> None:
    """Run `make_calls(operands, *settings)` on the device of the first operand.

    `operands` is a named tuple of all the calls' tensors, under the kernels' names for them. The
    calls must depend only on the settings, and on the tensors' shapes, strides and dtypes.
    """
    # Triton also compiles for whether an address is a multiple of 16.
    layouts = [
        None if it is None else (it.shape, it.stride(), it.dtype, it.data_ptr() % 16)
        for it in operands
    ]
    device = operands[0].device
    launchers = _launchers_for(make_calls, device, settings, *layouts)
    with on_device(device):
        if not launchers:
            launchers[:] = _dispatch(make_calls(operands, *settings), operands._fields)
            return
        for run, known, places in launchers:
            arguments = known.copy()
            for place, operand in places:
                arguments[place] = operands[operand]
            run(*arguments)


@functools.lru_cache(maxsize=256)
def _launchers_for(*key: Hashable) -> list[_Launcher]:
    return []


def _dispatch(calls: Sequence[KernelCall], names: Sequence[str]) -> list[_Launcher]:
    launchers = []
    for call in calls:
        if (compiled := call()) is None:
            continue
        arguments = {name: call.arguments[name] for name in call.kernel.arg_names}
        places = [
            (place, names.index(name))
            for place, (name, value) in enumerate(arguments.items())
            if isinstance(value, Tensor)
        ]
        known = [None if isinstance(value, Tensor) else value for value in arguments.values()]
        launchers.append(_Launcher(compiled[call.programs, 1, 1], known, places))
    return launchers
