"""The kernel picks the very slices that torch's stable sort does."""

import math

import pytest
import torch

from polarmesh.kernels.runtime import columns
from polarmesh.optim.planning.placement import Selection
from polarmesh.optim.planning.selection import Selector


@pytest.mark.parametrize(("slices", "count"), [(1, 1), (7, 7), (7, 2), (150, 38), (150, 149)])
def test_it_is_its_twin_with_ties_zeros_and_any_scale(kernel_device, slices, count):
    from polarmesh.kernels.update.selection import select

    generator = torch.Generator().manual_seed(slices)
    values = torch.rand(6, slices, 2, dtype=torch.float64, generator=generator)
    values[1], values[2] = (3 * values[1]).floor(), 0.0
    values[3, :, 0] = 10 ** (600 * values[3, :, 0] - 300)
    values[4, :, 0] = 1 + 2.0**-50 * values[4, :, 0]
    values[5, ::3, 0], values[5, 1::5, 0] = math.inf, math.nan
    selections = dict.fromkeys(range(6, 0, -1), Selection(0, slices, count, False))
    selector = Selector(selections, values.flatten().to(kernel_device))
    ((rows, _, scores, expected),) = selector.batches
    sums, twins = scores.new_zeros(2, 7, columns.SUMS_WIDTH)
    positions = torch.full_like(expected, -7)

    selector.select(twins)
    scores[5, 1::5, 0] = -math.nan  # Its sign means nothing.

    select[(6,)](scores, positions, rows, sums, slices, count, 64)

    assert torch.equal(positions, expected)
    torch.testing.assert_close(sums, twins)
