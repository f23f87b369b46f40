"""How a parameter is cut into the matrices that Muon orthogonalises."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from polarmesh.optim.options import plain

CUT_OPTIONS = ("stacked", "transposed", "split", "split_axis")

Record = tuple[tuple[tuple[int, ...], tuple[Any, ...] | None], ...]


@dataclass(frozen=True)
class Cut:
    """How one parameter divides into matrices: as a stack, into fused parts, or not at all."""

    stacked: bool = False
    """The last two dimensions are the matrix. Otherwise all after the first are flattened."""
    transposed: bool = False
    """Stored as (inputs, outputs)."""
    split: tuple[int, ...] | None = None
    """The sizes of the fused parts."""
    split_axis: str = "out"

    @classmethod
    def from_options(cls, options: Mapping[str, Any], name: str, shape: Sequence[int]) -> Self:
        stacked = bool(options.get("stacked", _looks_stacked(shape)))
        transposed = bool(options.get("transposed", False))
        axis, split = plain(options.get("split_axis", "out")), plain(options.get("split"))
        if axis not in ("out", "in"):
            raise ValueError(f"split_axis of {name} is {axis!r}; pass 'out' or 'in'")
        if split is None:
            return cls(stacked, transposed)
        if not stacked and len(shape) > 2 and (axis == "in") != transposed:
            raise ValueError(
                f"{name} {tuple(shape)} is flattened after its first dimension, so it splits only "
                "along that one; change split_axis"
            )
        length = cls(stacked, transposed).fans(shape)[axis == "in"]
        sizes = (length // split,) * split if isinstance(split, int) and split > 0 else split
        whole = isinstance(sizes, Sequence) and all(isinstance(n, int) and n > 0 for n in sizes)
        if not whole or sum(sizes) != length:
            raise ValueError(
                f"cannot split the {length} {axis}puts of {name} {tuple(shape)} by {split!r}; pass "
                f"a number that divides {length}, or sizes that add up to it"
            )
        return cls(stacked, transposed, tuple(sizes), axis)

    def fans(self, shape: Sequence[int]) -> tuple[int, int]:
        """The outputs and inputs of one matrix, before any split."""
        rows, cols = shape[-2:] if self.stacked else (shape[0], math.prod(shape[1:]))
        return (cols, rows) if self.transposed else (rows, cols)

    def can_view(self, tensor: Tensor) -> bool:
        """Whether `matrices` works on the tensor where it lies, with no gaps in its memory."""
        if self.stacked or tensor.ndim == 2:
            return tensor.is_contiguous() or tensor.mT.is_contiguous()
        return tensor.is_contiguous() or tensor.movedim(1, -1).is_contiguous()

    def matrices(self, tensor: Tensor) -> Sequence[Tensor]:
        """Views of shape (count, outputs, inputs), one for each part."""
        if self.stacked or tensor.ndim == 2:
            stack = tensor.view(-1, *tensor.shape[-2:])
        else:
            # channels_last only permutes the columns, which commutes with orthogonalising.
            in_order = tensor if tensor.is_contiguous() else tensor.movedim(1, -1)
            stack = in_order.view(1, len(tensor), -1)
        stack = stack.mT if self.transposed else stack
        if self.split is None:
            return (stack,)
        return stack.split_with_sizes(self.split, dim=1 if self.split_axis == "out" else 2)

    def shapes(self, shape: Sequence[int]) -> list[tuple[int, int]]:
        """The (outputs, inputs) of every matrix."""
        if math.prod(shape) == 0:
            return []
        parts = self.matrices(torch.empty(shape, device="meta"))
        return [(part.shape[1], part.shape[2]) for part in parts for _ in range(len(part))]


def record_cuts(cuts: Sequence[Cut | None], shapes: Sequence[Sequence[int]]) -> Record | None:
    """A group's cuts as plain data for its state dict; None if the shapes alone give them.

    A matrix whose cut is None gets AdamW, although others of its group get Muon.
    """
    pairs = list(zip(cuts, map(tuple, shapes), strict=True))
    if not any(cuts) or all(cut == _plain_cut(shape) for cut, shape in pairs):
        return None
    return tuple((shape, astuple(cut) if cut else None) for cut, shape in pairs)


def record_from_options(
    options: Mapping[str, Any], names: Sequence[str], params: Sequence[Tensor]
) -> Record | None:
    """The record of a group whose parameters are all cut by these options."""
    shapes = [param.shape for param in params]
    cuts = [
        Cut.from_options(options, name, shape) if len(shape) >= 2 else None
        for name, shape in zip(names, shapes, strict=True)
    ]
    return record_cuts(cuts, shapes)


def restored_record(saved: Any) -> Record | None:
    """The record with its tuples back. `set_state_dict` makes lists of them, or None if empty."""
    if saved is None:
        return None
    return tuple((tuple(shape or ()), _as_tuples(fields)) for shape, fields in saved)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value


def recorded_cuts(record: Record | None, params: Sequence[Tensor]) -> Sequence[Cut | None]:
    """The cut of each of a group's parameters; None for those that are not stepped as matrices."""
    shapes = [param.shape for param in params]
    if record is None:
        return [_plain_cut(shape) for shape in shapes]
    if shapes != [shape for shape, _ in record]:
        raise ValueError(
            "a group's parameters are not of the shapes that its fused weights were cut for; "
            "build a new optimizer for this model, or load this model's state"
        )
    return [_cut_of(fields) for _, fields in record]


@functools.lru_cache(maxsize=4096)
def _cut_of(fields: tuple[Any, ...] | None) -> Cut | None:
    return Cut(*fields) if fields else None


@functools.lru_cache(maxsize=4096)
def _plain_cut(shape: tuple[int, ...]) -> Cut | None:
    return Cut(_looks_stacked(shape)) if len(shape) >= 2 else None


def _looks_stacked(shape: Sequence[int]) -> bool:
    """3-D, and not shaped like the (outputs, inputs, taps) of a 1-D convolution."""
    if len(shape) != 3:
        return False
    count, rows, cols = shape
    return not (rows == 1 or (cols in (1, 3, 5, 7) and count > cols))
