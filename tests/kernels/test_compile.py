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
    "deliver_scaled",
}  # fmt: skip


@pytest.mark.parametrize(
    ("capability", "shared_kib", "instructions", "own_kernels"),
    # 99 KiB is the least that any card from 8.0 up gives a block.
    [
        (80, 99, ["mma.sync"], set()),
        (90, 227, ["wgmma", "cp.async.bulk.tensor"], {"write_commands", "chain"}),
    ],
)
def test_kernels_compile_onto_tensor_cores_and_fit(
    capability, shared_kib, instructions, own_kernels
):
    script = Path(__file__).parents[1] / "ahead_of_time.py"
    done = subprocess.run(
        [sys.executable, script, str(capability)],
        capture_output=True,
        text=True,
        timeout=550,
        env=os.environ | {"TRITON_DISABLE_LINE_INFO": "1"},
    )
    assert done.returncode == 0, done.stderr
    assert "fusion" not in done.stderr
    kernels = json.loads(done.stdout)
    assert {kernel["name"] for kernel in kernels} == KERNELS | own_kernels
    assert not any(kernel["conditional_sums"] for kernel in kernels)
    assert max(kernel["shared"] for kernel in kernels) <= shared_kib * 1024
    assert all(
        kernel["uses"] == instructions
        for kernel in kernels
        if kernel["name"] in ("product", "chain")
    )
