import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

KERNELS = {
    "describe_batch", "link", "measure", "add_up", "decide", "sample", "conclude", "prepare",
    "product", "advance", "update", "pack", "unpack", "slice_squares", "slice_scales",
    "deliver_scaled", "add_sums", "descend", "count_step", "write_signs", "rescale",
    "update_by_formula", "select",
}  # fmt: skip
# The KiB of shared memory that a block may have, the products' instructions, and further kernels.
# 99 KiB is the least that any card from 8.0 up gives.
GPUS = {
    80: (99, ["mma.sync"], set()),
    89: (99, ["mma.sync"], set()),
    90: (227, ["wgmma", "cp.async.bulk.tensor"], {"write_commands", "chain"}),
    100: (227, ["tcgen05.mma", "cp.async.bulk.tensor"], set()),
    120: (99, ["mma.sync", "cp.async.bulk.tensor"], set()),
}


def compiled(*arguments):
    """The kernels for each capability among the arguments."""
    script = Path(__file__).parents[1] / "ahead_of_time.py"
    done = subprocess.run(
        [sys.executable, script, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=550,
        env=os.environ | {"TRITON_DISABLE_LINE_INFO": "1"},
    )
    assert done.returncode == 0, done.stderr
    assert "fusion" not in done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def check(kernels, capability):
    shared_kib, instructions, own_kernels = GPUS[capability]
    assert {kernel["name"] for kernel in kernels} == KERNELS | own_kernels
    assert not any(kernel["conditional_sums"] for kernel in kernels)
    assert max(kernel["shared"] for kernel in kernels) <= shared_kib * 1024
    assert all(
        kernel["uses"] == instructions
        for kernel in kernels
        if kernel["name"] in ("product", "chain")
    )


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_onto_tensor_cores_and_fit(capability):
    check(*compiled(capability), capability)


def test_each_kernel_and_tile_compiles_for_ada_and_blackwell():
    capabilities = 89, 100, 120
    for kernels, capability in zip(compiled("sample", *capabilities), capabilities, strict=True):
        check(kernels, capability)
