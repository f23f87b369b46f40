"""Runs a program with the Triton kernels, in fp16 with fp32 sums."""

import contextlib
import functools
import math
import threading

import torch
from torch import Tensor

from polarmesh.kernels import table
from polarmesh.kernels.launch import Launch, Replay
from polarmesh.kernels.launchers import (
    Combination,
    Entries,
    describe_batch,
    normalise_launches,
    product_launch,
)
from polarmesh.kernels.tiling import gpu_of
from polarmesh.ortho.program import STORED_NORM, Program, last_uses

WORKSPACE_BYTES = 512 * 2**20
"""A batch that needs more scratch memory than this is split, down to single matrices."""

# Launching from Python takes longer than a batch this small runs, so its graph is kept for reuse.
_KEPT_WORKSPACE_BYTES = 32 * 2**20
_KEPT_GRAPHS = 8


class Layout:
    """Where a program keeps its matrices, for one shape. Slots are reused once they are dead."""

    def __init__(self, program: Program, shape: tuple[int, ...]) -> None:
        rows, cols = (-(-side // 16) * 16 for side in shape)
        self.program = program
        self.tall = shape[0] > shape[1]
        self.elements = 0
        self._slots: dict[int, tuple[int, tuple[int, int]]] = {}
        free: dict[tuple[int, int], list[int]] = {}

        def place(number: int, of_shape: tuple[int, int]) -> None:
            if not free.get(of_shape):
                free[of_shape] = [self.elements]
                self.elements += math.prod(of_shape)
            self._slots[number] = free[of_shape].pop(), of_shape

        place(0, (rows, cols))
        for product, finished in zip(program[:-1], last_uses(program), strict=False):
            for output in product.outputs:
                side = min(rows, cols)
                place(output.target, (rows, cols) if product.kind == "apply" else (side, side))
            for number in finished:
                offset, of_shape = self._slots[number]
                free[of_shape].append(offset)

    def batch_size(self, count: int, budget: int) -> int:
        """The even size of batch that takes `count` matrices within `budget` bytes of scratch."""
        batches = -(-count // max(1, budget // (2 * self.elements)))
        return -(-count // batches)

    def matrices(self, workspace: Tensor, count: int) -> dict[int, Tensor]:
        return {
            number: workspace.narrow(0, count * offset, count * math.prod(shape)).view(-1, *shape)
            for number, (offset, shape) in self._slots.items()
        }


layout_of = functools.lru_cache(maxsize=256)(Layout)


def batch_launches(layout: Layout, entries: Entries, workspace: Tensor) -> list[Launch]:
    """Everything from the entries' sources to their targets."""
    matrices = layout.matrices(workspace, len(entries.rows))
    verdicts = entries.new_verdicts()
    launches = normalise_launches(entries, verdicts, matrices[0], STORED_NORM)
    for product in layout.program:
        left, right = product.operands(matrices, layout.tall)
        last = product is layout.program[-1]
        launches.append(
            product_launch(
                gpu_of(workspace.device),
                left,
                right,
                [matrices[number] for number in product.addends],
                [
                    Combination(matrices.get(o.target), o.scale, o.weights, o.identity)
                    for o in product.outputs
                ],
                triangular=product.symmetric,
                entries=entries if last else None,
                verdicts=verdicts,
            )
        )
    return launches


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, whichever holds the tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def orthogonalize_batch(x: Tensor, program: Program) -> Tensor:
    """Orthogonalise a (batch, rows, cols) tensor of fp32, fp16 or bf16."""
    if x.stride(2) != 1 and x.stride(1) == 1:
        return orthogonalize_batch(x.mT, program).mT
    if x.stride(2) != 1:
        x = x.contiguous()
    out = x.new_empty(x.shape)
    layout = layout_of(program, tuple(x.shape[1:]))
    size = layout.batch_size(len(x), WORKSPACE_BYTES)
    aligned = x.data_ptr() % 16 == 0 and all(n % 8 == 0 for n in (*x.stride()[:2], x.shape[2]))
    with on_device(x.device):
        small = 2 * len(x) * layout.elements <= _KEPT_WORKSPACE_BYTES
        if small and x.is_cuda and not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream().cuda_stream
            _kept_batch(layout, x.shape, x.dtype, x.device, aligned, stream)(x, out)
        else:
            for source, target in zip(torch.split(x, size), torch.split(out, size), strict=True):
                _Batch(layout, source.shape, x.dtype, x.device, aligned)(source, target)
    return out


class _Batch:
    def __init__(
        self,
        layout: Layout,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        aligned: bool,
    ) -> None:
        count = shape[0]
        self._rows = torch.empty(count, table.ENTRY_WIDTH.value, dtype=torch.int64, device=device)
        workspace = torch.empty(count * layout.elements, dtype=torch.float16, device=device)
        entries = Entries(self._rows, tuple(shape[1:]), dtype, dtype, aligned)
        self._replay = Replay([batch_launches(layout, entries, workspace)], device)
        self._lock = threading.Lock()

    def __call__(self, source: Tensor, target: Tensor) -> None:
        with self._lock:
            describe_batch(self._rows, source, target)
            self._replay()


@functools.lru_cache(maxsize=_KEPT_GRAPHS)
def _kept_batch(
    layout: Layout,
    shape: torch.Size,
    dtype: torch.dtype,
    device: torch.device,
    aligned: bool,
    stream: int,  # part of the key: two streams must not share scratch memory
) -> _Batch:
    return _Batch(layout, shape, dtype, device, aligned)
