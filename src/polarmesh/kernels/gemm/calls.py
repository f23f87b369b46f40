"""Turns tensors into calls of the product's kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from polarmesh.kernels.gemm import product, triangle
from polarmesh.kernels.gemm.tiling import Gpu, product_tiling
from polarmesh.kernels.runtime.calls import KernelCall


class Combination(NamedTuple):
    """scale * product + sum(weight * addend) + identity * I."""

    out: Tensor | None
    """None to give it to the epilogue."""
    scale: float
    weights: tuple[float, ...] = ()
    identity: float = 0.0


def product_call(
    gpu: Gpu,
    left: Tensor,
    right: Tensor,
    addends: Sequence[Tensor],
    combinations: Sequence[Combination],
    *,
    triangular: bool,
    epilogue: Mapping[str, Any] | None = None,
    guesses: Tensor | None = None,
    guessed_operands: int = 0,
    guessed_addend: bool = False,
    packed: tuple[Tensor, int] | None = None,
) -> KernelCall:
    """left @ right, where each is a contiguous fp16 batch or the `.mT` of one.

    `guessed_operands` of the two await their correction, or else the first addend may. `packed`
    is room for the result as triangles, and their side.
    """
    count, rows, depth = left.shape
    cols = right.shape[2]
    tiling = product_tiling(gpu, count, rows, cols, depth, triangular)
    height, width, thin = tiling.height, tiling.width, tiling.width // tiling.slices
    tiles = count * tiling.tiles(rows, cols, triangular)

    def tiled(matrix: Tensor | None, down: int, across: int) -> Any:
        if matrix is not None and matrix.stride(2) != 1:
            matrix, down, across = matrix.mT, across, down
        if matrix is None or not gpu.tma:
            return matrix
        return TensorDescriptor.from_tensor(matrix, [1, down, across])

    arguments: dict[str, Any] = dict.fromkeys(product.product.arg_names)
    arguments |= {
        "left": tiled(left, height, tiling.step),
        "right": tiled(right, tiling.step, width),
        "identity": combinations[0].identity or None,
        "rows": rows,
        "cols": cols,
        "depth": depth,
        "tiles": tiles,
        "height": height,
        "width": width,
        "step": tiling.step,
        "slices": tiling.slices,
        "left_transposed": left.stride(2) != 1,
        "right_transposed": right.stride(2) != 1,
        "triangular": triangular,
        "tma": gpu.tma,
        "persistent": tiling.persistent,
        "run": tiling.run,
    }
    arguments |= {f"addend{k}": tiled(addend, height, thin) for k, addend in enumerate(addends)}
    for name, prefix, combination in zip(
        ("out", "twin"), ("", "twin_"), combinations, strict=False
    ):
        arguments[name] = tiled(combination.out, height, thin)
        arguments[f"{name}_mirror"] = tiled(combination.out, thin, height) if triangular else None
        arguments[f"{prefix}scale"] = combination.scale
        arguments |= {f"{prefix}weight{k}": w for k, w in enumerate(combination.weights)}
    if guessed_operands or guessed_addend:
        arguments |= {"guesses": guesses, "guessed_operands": guessed_operands}
        arguments["guessed_addend"] = guessed_addend
    if packed:
        arguments["packed"], arguments["target_rows"] = packed
    arguments |= epilogue or {}
    programs = min(tiles, gpu.multiprocessors) if tiling.persistent else tiles
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    return KernelCall(product.product, programs, arguments, options)


def unpack_call(packed: Tensor, side: int, out: Tensor) -> KernelCall:
    """Fill the padded fp16 batch `out` from packed triangles."""
    count, padded, _ = out.shape
    arguments = {"packed": packed, "out": out, "side": side, "padded": padded, "tile": 64}
    return KernelCall(triangle.unpack, count * (-(-padded // 64)) ** 2, arguments)


def unpack_squares_call(packed: Tensor, side: int, out: Tensor) -> KernelCall:
    """The same for the chain's squares."""
    arguments = {"packed": packed, "out": out, "side": side, "squares": len(out) // len(packed)}
    return KernelCall(triangle.unpack_squares, 8 * len(out), arguments)
