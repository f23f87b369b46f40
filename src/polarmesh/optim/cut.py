"""How a parameter is cut into the matrices that Muon orthogonalises."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

CUT_OPTIONS = ("stacked", "transposed", "split", "split_axis")


@dataclass(frozen=True)
class Cut:
    stacked: bool = False
    """The last two dimensions are the matrix. Otherwise all after the first are flattened."""
    transposed: bool = False
    """Stored as (inputs, outputs)."""
    split: tuple[int, ...] | None = None
    """The sizes of the fused parts."""
    split_axis: str = "out"

    @classmethod
    def from_options(cls, options: Mapping[str, Any], name: str, shape: Sequence[int]) -> Self:
        stacked = bool(options.get("stacked", len(shape) == 3))
        transposed = bool(options.get("transposed", False))
        axis, split = options.get("split_axis", "out"), options.get("split")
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


def shape_factor(adjust_lr_fn: str | None, outputs: int, inputs: int) -> float:
    """What multiplies the learning rate for a matrix of this shape."""
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(outputs, inputs))
    return math.sqrt(max(1.0, outputs / inputs))
