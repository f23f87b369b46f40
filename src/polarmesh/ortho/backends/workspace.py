"""Where the kernels keep a program's matrices in scratch memory."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.kernels.chain import sizes
from polarmesh.kernels.deflation.calls import SUMS_BYTES
from polarmesh.kernels.update.calls import Norms, norms_bytes, norms_in
from polarmesh.ortho.planning.planner import Plan
from polarmesh.ortho.schedules.program import slots_of

_ALIGNMENT = 128


class Regions(NamedTuple):
    norms: Norms
    tables: Tensor
    """For the chain's commands and counters, and at other times for a bound's sums."""
    matrices: dict[str, Tensor]
    """The slots of each kind of matrix, by its sides."""

    @property
    def x(self) -> Tensor:
        return self.matrices["nm"]


class ScratchLayout:
    """The scratch memory of one matrix, in fp16 elements.

    A batch has its norms, then its slots of X, then its slots of n x n matrices. A deflation ends
    before the first of those is written, so its thin matrices take the same memory.
    """

    def __init__(
        self, plan: Plan, shape: tuple[int, ...], tall: bool, chained: bool, keeps: bool = False
    ) -> None:
        """`tall` is said of the whole matrix, if this is a strip.

        Unless it `keeps` the result for a transform, the last product delivers it.
        """
        self.plan, self.tall, self.chained = plan, tall, chained
        self.weights = math.prod(shape)
        multiple = sizes.BOX if chained else 16
        x = tuple(-(-side // multiple) * multiple for side in shape)
        self.side = side = x[tall]
        square = (sizes.squares_of(side), sizes.SIDE, sizes.SIDE) if chained else (side, side)
        thin = {"km": (plan.rank, x[not tall]), "kn": (plan.rank, side), "kk": (plan.rank,) * 2}
        self._shapes: dict[str, tuple[int, ...]] = {"nm": x, "nn": square, **thin}
        self._slots = slots_of(plan.program, len(plan.program) - 1 + keeps)
        self.slots = {
            number: slot for alike in self._slots.values() for number, slot in alike.items()
        }
        """For each matrix of the program, which slot of its kind it has."""
        self._sizes = {
            sides: (1 + max(alike.values())) * math.prod(self._shapes[sides])
            for sides, alike in self._slots.items()
        }
        self._thin = [sides for sides in thin if sides in self._sizes]
        tables = sizes.table_bytes(side, len(plan.program)) if chained else 0
        self._lengths = [
            aligned_elements(norms_bytes(shape, x)),
            aligned_elements(max(tables, SUMS_BYTES) if plan.deflation else tables),
            self._sizes["nm"],
            max(self._sizes["nn"], sum(self._sizes[sides] for sides in self._thin)),
        ]
        self.elements = sum(self._lengths)

    def place_of(self, number: int) -> tuple[str, int] | None:
        """Equal for matrices of the program that take the same memory in turn."""
        places = ((sides, alike[number]) for sides, alike in self._slots.items() if number in alike)
        return next(places, None)

    def divide(self, workspace: Tensor, count: int) -> Regions:
        lengths = [count * length for length in self._lengths]
        norms, tables, x, rest = workspace[: sum(lengths)].split_with_sizes(lengths)
        flat = {"nm": x, "nn": rest[: count * self._sizes["nn"]]}
        for sides in self._thin:
            flat[sides], rest = rest.tensor_split([count * self._sizes[sides]])
        matrices = {sides: part.view(-1, *self._shapes[sides][-2:]) for sides, part in flat.items()}
        return Regions(norms_in(norms, count), tables, matrices)

    def matrices(self, regions: Regions, count: int) -> dict[int, Tensor]:
        """Each matrix of the program as a batch. For the chain, an n x n one is its squares."""
        found: dict[int, Tensor] = {}
        for sides, alike in self._slots.items():
            slots = torch.split(
                regions.matrices[sides], count * math.prod(self._shapes[sides][:-2])
            )
            found |= {number: slots[slot] for number, slot in alike.items()}
        return found


layout_of = functools.lru_cache(maxsize=256)(ScratchLayout)


def aligned_elements(nbytes: int) -> int:
    """The fp16 elements that hold `nbytes` and leave what follows aligned."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT // 2
