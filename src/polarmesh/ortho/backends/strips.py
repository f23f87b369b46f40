"""The Gram method on the Triton kernels: a rank's strips of matrices that others share."""

from functools import partial

import torch
from torch import Tensor

from polarmesh.kernels.gemm.calls import Combination, product_call, unpack_call, unpack_squares_call
from polarmesh.kernels.gemm.tiling import gpu_of
from polarmesh.kernels.runtime.graphs import Action, Branches, on_device
from polarmesh.kernels.update.calls import describe_batch, normalise_calls, tile_squares
from polarmesh.ortho.backends import chain_path, triton_path
from polarmesh.ortho.backends.program_calls import program_calls
from polarmesh.ortho.backends.torch_path import AddUp
from polarmesh.ortho.backends.workspace import aligned_elements, layout_of
from polarmesh.ortho.planning.planner import Plan
from polarmesh.ortho.schedules.program import STORED_NORM, partial_elements, sums_over_strips


def orthogonalize_strips(
    x: Tensor, plan: Plan, out: Tensor, tall: bool, add_up: AddUp, normalised: bool
) -> None:
    """`add_up` adds the other strips' squared norms, if needed, and their parts of long sums."""
    (count, *shape), gpu, program = x.shape, gpu_of(x.device), plan.program
    side, summed = shape[tall], sums_over_strips(program)
    chained = chain_path.takes(program, (side, max(shape)), count, gpu)
    layout, lengths = layout_of(plan, tuple(shape), tall, chained), partial_elements(program, side)
    used = count * layout.elements
    scratch = triton_path.scratch_for(x, used + aligned_elements(4 * count * max(lengths)))
    entries, workspace = triton_path.divide_scratch(scratch, x)
    regions = layout.divide(workspace, count)
    room = workspace[used:].view(torch.float32)
    partials = [room[: count * length].view(count, length) for length in lengths]

    def launches() -> list[Branches]:
        """In parts, with a sum over the ranks between each and the next."""
        norm, matrices = None if normalised else STORED_NORM, layout.matrices(regions, count)
        first = normalise_calls(entries, regions.norms, regions.x[:count], norm, strips=True)
        parts: list[list[Action]] = [[*first]] if normalised else [[first[0]], [*first[1:]]]
        unpack, done = unpack_squares_call if chained else unpack_call, 0
        calls_for = partial(program_calls, layout, entries=entries, regions=regions, gpu=gpu)
        for product, packed in zip(summed, partials, strict=True):
            (output,), index = product.outputs, program.index(product)
            result = matrices[output.target]
            if product.symmetric:
                operands, scaled = (
                    product.operands(matrices, tall),
                    [Combination(None, output.scale)],
                )
                parts[-1] += calls_for(program[done:index], guessed=False)
                parts[-1].append(
                    product_call(gpu, *operands, [], scaled, triangular=True, packed=(packed, side))
                )
                parts.append([unpack(packed, side, result)])
            else:
                narrow, wide = result[..., :side], packed.view(count, -1, side)
                parts[-1] += calls_for(program[done : index + 1], guessed=False)
                parts[-1].append(partial(wide.copy_, narrow))
                parts.append([partial(narrow.copy_, wide)])
            done = index + 1
        parts[-1] += calls_for(program[done:], guessed=False)
        return [[part] for part in parts]

    with on_device(x.device):
        describe_batch(scratch, x, out)
        parts = triton_path.run_parts(launches, x, scratch, layout, normalised, "strips")
        if not normalised:
            next(parts)
            add_up(squares := tile_squares(regions.norms, count, shape).sum(1))
            regions.norms.sums[:count] = squares
        for packed in partials:
            next(parts)
            add_up(packed)
        next(parts)
