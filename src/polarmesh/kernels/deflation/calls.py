"""Turns tensors into calls of the deflation's kernels."""

from collections.abc import Sequence

from torch import Tensor

from polarmesh.kernels.deflation import bound, signs
from polarmesh.kernels.gemm.calls import Combination
from polarmesh.kernels.runtime.calls import KernelCall

SUMS_BYTES: int = 12 * bound.MOST_PARTS.value
"""The scratch memory that one matrix's bound needs."""


def signs_call(out: Tensor, size: float) -> KernelCall:
    count, rows, cols = out.shape
    arguments = {"out": out, "size": size, "rows": rows, "cols": cols, "block": 1024}
    return KernelCall(signs.write_signs, count * rows, arguments)


def rescale_calls(
    count: int,
    powers: Sequence[Tensor],
    units: tuple[float, float],
    floor: float,
    combination: Combination,
    sums: Tensor,
) -> list[KernelCall]:
    """`powers` are R and R^2 of `count` matrices, whole or as the chain's squares."""
    gram, square = powers
    blocks, side = len(gram) // count, gram.shape[1]
    tiles = blocks * -(-side // bound.TILE_ROWS.value) * -(-side // bound.TILE_COLS.value)
    parts = -(-tiles // -(-tiles // bound.MOST_PARTS.value))
    shared = {"gram": gram, "square": square, "sums": sums}
    shared_sizes = {"blocks": blocks, "side": side, "parts": parts}
    writing: dict[str, object] = {"out": combination.out, "units": units, "floor": floor}
    writing |= {"weights": combination.weights, "identity": combination.identity}
    return [
        KernelCall(kernel, count * parts, shared | shared_sizes | more, {"num_warps": 8})
        for kernel, more in ((bound.measure, {}), (bound.rescale, writing))
    ]
