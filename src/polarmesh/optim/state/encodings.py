"""How a tensor of state is stored in 32, 16 or 8 bits. Its dtype says which.

16 bits are bf16. In 8 bits, the encoding depends on the kind of state:

    momentum   root codes, as `blocks` describes
    relative   root codes of a first moment over the root of its second, which every weight has at
               about the same scale
    signed     float codes with a sign
    squares    float codes
    residual   an int8 for each weight, which counts 256ths of its last place

Checkpoints hold narrow state in bf16, from which it encodes to the same bits again.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh._compat import has_own_memory
from polarmesh.kernels.runtime.narrow import BLOCK, HEADER_TURN, NEGLIGIBLE, TURNS, Kind
from polarmesh.optim.state import blocks, residuals, rounding

# About this many elements are worked on at a time, which bounds the temporary tensors.
_SLICE_ON_CPU, _SLICE_ON_GPU = 2**17, 2**22


def wide_dtype(weights: Tensor) -> torch.dtype:
    return torch.float64 if weights.dtype == torch.float64 else torch.float32


def stored_dtype(bits: int, weights: Tensor) -> torch.dtype:
    return wide_dtype(weights) if bits == 32 else torch.bfloat16 if bits == 16 else torch.int8


def has_blocks(kind: Kind | None, dtype: torch.dtype) -> bool:
    """Whether such a tensor is flat, instead of having the weights' shape."""
    return kind != "residual" and not dtype.is_floating_point


def stored_bytes(kind: Kind | None, dtype: torch.dtype, elements: int) -> int:
    return blocks.stored_length(elements) if has_blocks(kind, dtype) else dtype.itemsize * elements


def zeros(kind: Kind, dtype: torch.dtype, weights: Tensor) -> Tensor:
    if has_blocks(kind, dtype):
        return weights.new_zeros(blocks.stored_length(weights.numel()), dtype=dtype)
    return weights.new_empty_strided(weights.shape, weights.stride(), dtype=dtype).zero_()


def _rows_in(weights: Tensor) -> int:
    return len(weights) if weights.ndim else 1


def slices_of(weights: Tensor) -> Iterator[slice]:
    """Ranges of the first dimension, each of which starts a block."""
    if not weights.numel():
        return
    rows = _rows_in(weights)
    length, size = weights.numel() // rows, _SLICE_ON_CPU if weights.is_cpu else _SLICE_ON_GPU
    if not has_own_memory(weights):  # A slice of such weights may be a copy.
        size = weights.numel() * BLOCK
    fewest = BLOCK // math.gcd(BLOCK, length)
    step = max(1, size // (length * fewest)) * fewest
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    if not tensor.ndim:
        return tensor.unsqueeze(0)
    return tensor if rows.stop - rows.start == len(tensor) else tensor[rows]


class Encoded(NamedTuple):
    """A stored tensor, with all that it takes to read and write its values."""

    stored: Tensor
    kind: Kind
    weights: Tensor
    squares: "Encoded | None" = None
    """What a relative tensor is relative to. That must be written first."""

    @property
    def fits(self) -> bool:
        """Whether it has a value for each of the weights, and no more."""
        stored, elements = self.stored, self.weights.numel()
        if not has_blocks(self.kind, stored.dtype):
            return stored.shape == self.weights.shape or not (stored.numel() or elements)
        if stored.dtype == torch.uint8:
            return len(stored) == blocks.first_release_length(elements)
        return len(stored) == blocks.stored_length(elements)

    def decoded(
        self, dtype: torch.dtype | None = None, device: torch.device | None = None
    ) -> Tensor:
        """A copy with the weights' shape and strides. By default it is wide, and beside them."""
        weights, dtype = self.weights, dtype or wide_dtype(self.weights)
        whole = weights.new_empty_strided(
            weights.shape, weights.stride(), dtype=dtype, device=device
        )
        for rows in slices_of(weights):
            rows_of(whole, rows).copy_(self.read(rows).to(dtype))
        return whole

    def encode(self, whole: Tensor, count: Tensor | None = None) -> None:
        for rows in slices_of(self.weights):
            self.write(rows, rows_of(whole, rows), count)

    def copy_from(self, source: "Encoded") -> None:
        for rows in slices_of(self.weights):
            self.write(rows, source.read(rows))

    def read(self, rows: slice) -> Tensor:
        """A wide copy of one of the `slices_of` the weights."""
        stored, weights = self.stored, rows_of(self.weights, rows)
        if not has_blocks(self.kind, stored.dtype):
            values = rows_of(stored, rows).to(weights.device, wide_dtype(weights), copy=True)
            return values if stored.is_floating_point() else values.mul_(residuals.unit_of(weights))
        if stored.dtype == torch.uint8:
            values = blocks.decode_first_release(stored, self.kind == "squares", *self._span(rows))
        elif self.kind in ("momentum", "relative"):
            values = blocks.decode_roots(*blocks.parts(stored, *self._span(rows)))
        else:
            parts = blocks.parts(stored, *self._span(rows))
            values = blocks.decode_floats(*parts, self.kind == "signed")
        values = values.view(-1)[: weights.numel()].view(weights.shape).to(weights.device)
        if self.squares is not None and stored.dtype == torch.int8:
            values.mul_(rounding.power_of_two(self._root_exponent(rows)))
        return values.to(wide_dtype(weights))

    def write(self, rows: slice, values: Tensor, count: Tensor | None = None) -> None:
        """Round by a step's `count`, or without one, to nearest.

        With a count, a residual that rounds to half a last place may carry into its weight.
        """
        stored, weights = self.stored, rows_of(self.weights, rows)
        if stored.itemsize >= 4:
            rows_of(stored, rows).copy_(values)
            return
        values, span = values.float(), self._span(rows)
        dither = rounding.dither_for(TURNS[self.kind], values, span[1], count)
        if self.kind == "residual":
            narrow = residuals.narrowed(weights, values, stored.dtype, dither, count is not None)
            rows_of(stored, rows).copy_(narrow)
            return
        if stored.dtype == torch.bfloat16:
            rows_of(stored, rows).copy_(rounding.to_bf16(values, dither))
            return
        # What is loaded stays whole, so that a resumed run has the same bits.
        values = values if count is None else _flushed(values)
        if self.squares is not None:
            values = values * rounding.power_of_two(254 - self._root_exponent(rows))
            values = values if count is None else _flushed(values)
        given = blocks.in_blocks(values), blocks.in_blocks(dither)
        if self.kind in ("momentum", "relative"):
            header_dither = rounding.dither_for(
                HEADER_TURN, given[0][:, :1], span[1] // BLOCK, count
            )
            encoded = blocks.encode_roots(*given, header_dither)
        else:
            encoded = blocks.encode_floats(*given, self.kind == "signed")
        for part, new in zip(blocks.parts(stored, *span), encoded, strict=True):
            part.copy_(new)

    def _span(self, rows: slice) -> tuple[int, int, int]:
        """The number of elements, and where those of the rows start and stop."""
        elements = self.weights.numel()
        length = elements // _rows_in(self.weights)
        return elements, rows.start * length, rows.stop * length

    def _root_exponent(self, rows: slice) -> Tensor:
        assert self.squares is not None
        return blocks.root_exponent(self.squares.read(rows).float())


def _flushed(values: Tensor) -> Tensor:
    return values.masked_fill(values.abs() < NEGLIGIBLE, 0.0)
