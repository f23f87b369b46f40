"""Compiles QK-clip's kernels for each kind of GPU: `python compile_attention.py [all]`."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from ahead_of_time import compile_call

from polarmesh.kernels.attention import calls, row_scaling
from polarmesh.kernels.attention.masks import Mask

LENGTH = 512
INSTRUCTIONS = ("wgmma", "mma.sync", "tcgen05.mma", "cp.async")


def cases(capability, everything):
    ranges = torch.zeros(1, LENGTH, dtype=torch.int64)
    dense = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool)
    # A wide head tries the shared memory of the GPUs that have little.
    size, dtype = (64, torch.bfloat16) if capability in (90, 100) else (192, torch.float16)
    kinds = [(size, dtype, Mask(0))]
    if everything:
        kinds += [(size, torch.bfloat16, Mask(0)) for size in (8, 64, 72, 96, 128, 192, 256)]
        kinds += [(size, torch.float32, Mask(0)) for size in (32, 64, 128)]
        masks = Mask(0, 9, ranges, ranges), Mask(dense=dense), Mask(dense=dense.bfloat16())
        kinds += [(64, torch.bfloat16, mask) for mask in masks]
    for size, dtype, mask in kinds:
        q, k = (torch.zeros(1, LENGTH, n, size, dtype=dtype).transpose(1, 2) for n in (8, 2))
        tiles = calls.tiles_for(size * dtype.itemsize, capability)
        operands = calls.operands_of(torch.zeros(8), q, k, mask)
        for call in calls.max_logit_calls(operands, 0.1, *mask.band(LENGTH, LENGTH), tiles):
            yield f"{size} {dtype}", call
    if everything:  # Triton makes constants of arguments that are 1
        q = torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16)
        mask, tiles = Mask(dense=dense[..., :1, :1]), calls.Tiles(64, 64, 64, 4, 2)
        operands = calls.operands_of(torch.zeros(1), q, q, mask)
        for call in calls.max_logit_calls(operands, 1.0, -1, 1, tiles):
            yield "ones", call
    weights = torch.zeros(64, 64, dtype=torch.bfloat16)
    operands = row_scaling.Operands(weights, torch.ones(64), weights.float())
    yield "residual", *row_scaling.calls(operands)
    if everything:
        operands = row_scaling.Operands(torch.zeros(64, 1), torch.ones(64), None)
        yield "bias", *row_scaling.calls(operands)


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled": int(stack), "shared": kernel.metadata.shared}


if __name__ == "__main__":
    for capability in 80, 89, 90, 100, 120:
        for case, call in cases(capability, everything="all" in sys.argv):
            kernel = compile_call(call, capability)
            uses = [op for op in INSTRUCTIONS if op in kernel.asm["ptx"]]
            row = {"capability": capability, "case": case, "name": kernel.name, "uses": uses}
            print(json.dumps(row | resources(kernel)))
