"""One allocation for all of a step's batches on a CPU.

The allocator hands freed matrices back to the system, and faulting their pages in again can take a
fifth of a step in bf16.
"""

import math

import torch
from torch import Tensor

from polarmesh.ortho.backends.bf16_products import SPARE, spare_elements
from polarmesh.ortho.planning.precision import Choice
from polarmesh.ortho.schedules.program import slots_of

_ALIGNMENT = 64


class Arena:
    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def lay_out(
        self, choice: Choice, count: int, dtype: torch.dtype, like: torch.Size
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """A batch of this dtype and shape, and places for a program on `count` such matrices.

        Only bf16 products write to places, so in other precisions there is one for the input alone.
        They are valid until the next call.
        """
        program, (_, *shape) = choice.plan.program, like
        (short, long), narrow = sorted(shape), choice.dtype == torch.bfloat16
        slots = slots_of(program, narrow * len(program))
        x_slots, square_slots = slots["nm"], slots["nn"]
        twin, xs, squares, spare = self._carve(
            (dtype, like),
            (choice.dtype, (len(set(x_slots.values())), count, *shape)),
            (choice.dtype, (len(set(square_slots.values())), count, short, short)),
            (choice.dtype, (count, narrow * spare_elements(short, long))),
        )
        places = {number: xs[slot] for number, slot in x_slots.items()} | {SPARE: spare}
        return twin, places | {number: squares[slot] for number, slot in square_slots.items()}

    def _carve(self, *kinds: tuple[torch.dtype, tuple[int, ...]]) -> list[Tensor]:
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in kinds]
        spans = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        if len(self._memory) < sum(spans):
            self._memory = self._memory.new_empty(0)  # so that the two are never held at once
            self._memory = self._memory.new_empty(sum(spans))
        parts = self._memory[: sum(spans)].split_with_sizes(spans)
        return [
            part[:size].view(dtype).view(shape)
            for part, size, (dtype, shape) in zip(parts, sizes, kinds, strict=True)
        ]
