"""The norms of one gradient's matrices, which are measured before it leaves the device."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from polarmesh.optim.cut import Cut
from polarmesh.optim.state.encodings import wide_dtype
from polarmesh.optim.state.members import Member
from polarmesh.optim.state.slots import stack_of
from polarmesh.optim.tensors.dtensors import Box, box_of

# After this factor, the squares of any finite fp32 values add up without overflowing.
_SHRINK = 2.0**-80


class MatrixNorms(NamedTuple):
    """Measures a rank's part of one gradient matrix by matrix, since each is skipped by itself.

    A result has an entry for every matrix of the whole parameter, with 0 for those held elsewhere.
    Under an elementwise rule it has one.
    """

    cut: Cut | None
    shape: tuple[int, ...]
    box: Box
    """What this rank measures."""

    @classmethod
    def for_member(cls, member: Member) -> Self:
        box = box_of(member.name, member.parameter)
        if (share := member.share) is not None:
            box = box[0][share.rows], *box[1:]
        return cls(member.cut, tuple(member.parameter.shape), box)

    def __call__(self, gradient: Tensor) -> Tensor:
        dtype, stacked = wide_dtype(gradient), len(self._stack)
        if self._result_shape == (1,):  # The usual case takes one launch.
            whole: Tensor = torch.linalg.vector_norm(gradient, dtype=dtype)
            return whole.view(1)
        norms = gradient.new_zeros(self._result_shape, dtype=dtype)
        if not all(self.box):
            return norms
        inner = tuple(range(stacked, gradient.ndim)) or None
        for number, part in enumerate(self._parts(gradient)):
            norms[number][self._held] = torch.linalg.vector_norm(part, dim=inner, dtype=dtype)
        return norms

    def without_overflow(self, gradient: Tensor) -> Tensor:
        """On the host, for the matrices whose squares are too large for fp32."""
        return self(gradient * _SHRINK).cpu().double() / _SHRINK

    def of_missing_gradient(self, device: torch.device) -> Tensor:
        """A matrix is skipped if one of its ranks has no gradient."""
        norms = torch.zeros(self._result_shape, dtype=torch.float32, device=device)
        norms[(slice(None), *self._held)] = math.nan
        return norms

    @property
    def _stack(self) -> tuple[int, ...]:
        return stack_of(self.cut, self.shape) if self.cut else ()

    @property
    def _result_shape(self) -> tuple[int, ...]:
        return len(self.cut.split) if self.cut and self.cut.split else 1, *self._stack

    @property
    def _held(self) -> tuple[slice, ...]:
        return tuple(slice(side.start, side.stop) for side in self.box[: len(self._stack)])

    def _parts(self, gradient: Tensor) -> Sequence[Tensor]:
        """What this rank has of each fused part, which may be nothing."""
        cut = self.cut
        if cut is None or cut.split is None:
            return [gradient]
        dim = len(self._stack) + ((cut.split_axis == "in") != cut.transposed)
        ends = itertools.accumulate(cut.split[:-1])
        return gradient.tensor_split([max(0, end - self.box[dim].start) for end in ends], dim)
