"""What stands in for a collective's kernel when the benchmarks simulate a link between GPUs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from polarmesh.kernels.runtime.calls import KernelCall

# 1,024 threads with 16 words each take all of a multiprocessor's registers, so nothing runs beside
# a block.
_WARPS, _WORDS = 32, 16384
CLUSTER = 4
"""From Hopper on, NCCL launches its blocks in clusters of this many."""


class Copy(NamedTuple):
    """Fills the target with repeats of the source, ANDed with the mask. Sizes are 8-byte words."""

    target: int
    target_words: int
    source: int
    source_words: int
    mask: int


@triton.jit
def transfer(table, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    now = globaltimer()
    end = now + tl.load(table)
    lanes = tl.arange(0, BLOCK)
    programs = tl.num_programs(0)
    for index in range(tl.load(table + 1).to(tl.int32)):
        row = table + 2 + 5 * index
        target, target_words = tl.load(row).to(tl.pointer_type(tl.int64)), tl.load(row + 1)
        source, source_words = tl.load(row + 2).to(tl.pointer_type(tl.int64)), tl.load(row + 3)
        mask = tl.load(row + 4)
        # Each copy begins at another program, so that short ones are shared out too.
        start = ((tl.program_id(0) + index) % programs).to(tl.int64) * BLOCK
        while start < tl.minimum(source_words, target_words):
            count = tl.minimum(source_words - start, BLOCK)
            words = tl.load(source + start + lanes, lanes < count.to(tl.int32)) & mask
            place = start
            while place < target_words:
                room = tl.minimum(target_words - place, count).to(tl.int32)
                tl.store(target + place + lanes, words, lanes < room)
                place += source_words
            start += programs * BLOCK
    while now < end:
        now = globaltimer()


def transfer_table(copies: Sequence[Copy], seconds: float) -> Tensor:
    """On the host. No copy's source may be empty."""
    fields = [field for copy in copies for field in copy]
    return torch.tensor([round(seconds * 1e9), len(copies), *fields], dtype=torch.int64)


def transfer_call(table: Tensor, multiprocessors: int, cluster: int = 1) -> KernelCall:
    """Makes the table's copies, then holds its multiprocessors until the table's time is up."""
    arguments = {"table": table, "BLOCK": cluster * _WORDS}
    options = {"num_warps": _WARPS, "num_stages": 1, "num_ctas": cluster}
    return KernelCall(transfer, -(-multiprocessors // cluster), arguments, options)
