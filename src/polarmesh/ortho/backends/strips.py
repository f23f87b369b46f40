"""The Gram method on the Triton kernels: a rank's strips of matrices that others share."""

import itertools

import torch
from torch import Tensor

from polarmesh.kernels.gemm.calls import Combination, product_call, unpack_call, unpack_squares_call
from polarmesh.kernels.gemm.tiling import gpu_of
from polarmesh.kernels.runtime.graphs import Action, Branches, on_device
from polarmesh.kernels.update.calls import describe_batch, normalise_calls, tile_squares
from polarmesh.ortho.backends import chain_path, triton_path
from polarmesh.ortho.backends.torch_path import AddUp
from polarmesh.ortho.backends.workspace import aligned_elements, layout_of
from polarmesh.ortho.planning.planner import Plan
from polarmesh.ortho.schedules.program import STORED_NORM


def orthogonalize_strips(
    x: Tensor, plan: Plan, out: Tensor, tall: bool, add_up: AddUp, normalised: bool
) -> None:
    """`add_up` adds the other strips' squared norms, if needed, and their packed Gram matrices."""
    (count, *shape), gpu, program = x.shape, gpu_of(x.device), plan.program
    side = shape[tall]
    chained = chain_path.takes(program, (side, max(shape)), count, gpu)
    layout, triangle = layout_of(plan, tuple(shape), tall, chained), side * (side + 1) // 2
    used = count * layout.elements
    scratch = triton_path.scratch_for(x, used + aligned_elements(4 * count * triangle))
    entries, workspace = triton_path.divide_scratch(scratch, x)
    regions = layout.divide(workspace, count)
    packed = workspace[used:].view(torch.float32)[: count * triangle].view(count, triangle)
    grams = [index for index, product in enumerate(program) if product.kind == "gram"]

    def launches() -> list[Branches]:
        """In parts, with a sum over the ranks between each and the next."""
        norm, matrices = None if normalised else STORED_NORM, layout.matrices(regions, count)
        first = normalise_calls(entries, regions.norms, regions.x[:count], norm, strips=True)
        parts: list[list[Action]] = [[*first]] if normalised else [[first[0]], [*first[1:]]]
        unpack = unpack_squares_call if chained else unpack_call
        for start, stop in itertools.pairwise([*grams, len(program)]):
            gram, rest = program[start], program[start + 1 : stop]
            operands = gram.operands(matrices, tall)
            own = [Combination(None, gram.outputs[0].scale)]
            parts[-1].append(
                product_call(gpu, *operands, [], own, triangular=True, packed=(packed, side))
            )
            parts.append([unpack(packed, side, matrices[gram.outputs[0].target])])
            parts[-1] += triton_path.product_calls(layout, rest, entries, regions, gpu, False)
        return [[part] for part in parts]

    with on_device(x.device):
        describe_batch(scratch, x, out)
        parts = triton_path.run_parts(launches, x, scratch, layout, normalised, "strips")
        if not normalised:
            next(parts)
            add_up(squares := tile_squares(regions.norms, count, shape).sum(1))
            regions.norms.sums[:count] = squares
        for _ in grams:
            next(parts)
            add_up(packed)
        next(parts)
