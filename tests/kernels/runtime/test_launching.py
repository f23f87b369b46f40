import weakref
from typing import NamedTuple

import pytest
import torch

pytest.importorskip("triton")

from polarmesh.kernels.runtime.calls import KernelCall
from polarmesh.kernels.runtime.launching import launch


class Operands(NamedTuple):
    source: torch.Tensor
    target: torch.Tensor


class Scale:
    """A stand-in for a kernel, since Triton's interpreter has no binary to launch again."""

    arg_names = ("target", "factor", "source")

    def __init__(self):
        self.dispatched = 0

    def __getitem__(self, grid):
        def run(target, factor, source):
            target.copy_(source * factor)

        def dispatch(enable_fp_fusion, **arguments):
            self.dispatched += 1
            run(**arguments)
            return {(*grid, 1, 1): run}

        return dispatch

    def calls(self, operands, factor):
        return [KernelCall(self, len(operands.source), operands._asdict() | {"factor": factor})]


def test_a_repeated_launch_takes_the_new_tensors_and_keeps_none():
    kernel, both = Scale(), torch.ones(4)
    launch(kernel.calls, Operands(both, both), 2.0)
    source, target = torch.arange(4.0), torch.zeros(4)
    launch(kernel.calls, Operands(source, target), 2.0)
    assert (both.tolist(), target.tolist(), kernel.dispatched) == ([2] * 4, [0, 2, 4, 6], 1)
    references = [weakref.ref(it) for it in (both, source, target)]
    del both, source, target
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.parametrize(
    ("source", "factor"),
    [
        (torch.ones(4), 3.0),
        (torch.ones(8), 2.0),
        (torch.ones(8)[::2], 2.0),
        (torch.ones(5)[1:], 2.0),
        (torch.ones(4).double(), 2.0),
    ],
    ids=["setting", "shape", "stride", "alignment", "dtype"],
)
def test_whatever_a_binary_or_its_arguments_rest_on_is_dispatched_anew(source, factor):
    kernel, target = Scale(), torch.zeros(source.shape)
    launch(kernel.calls, Operands(torch.ones(4), torch.zeros(4)), 2.0)
    launch(kernel.calls, Operands(source, target), factor)
    assert (kernel.dispatched, target.tolist()) == (2, [factor] * len(source))
