import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

KERNELS = {
    "describe_batch", "measure", "conclude", "prepare", "product", "inspect", "advance", "update"
}  # fmt: skip


@pytest.mark.parametrize(
    ("capability", "shared_kib", "instructions"),
    # 99 KiB is the least that any card from 8.0 up gives a block.
    [(80, 99, ["mma.sync"]), (90, 227, ["wgmma", "cp.async.bulk.tensor"])],
)
def test_kernels_compile_onto_tensor_cores_and_fit(capability, shared_kib, instructions):
    script = Path(__file__).parents[1] / "ahead_of_time.py"
    done = subprocess.run(
        [sys.executable, script, str(capability)], capture_output=True, text=True, timeout=550
    )
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert {kernel["name"] for kernel in kernels} == KERNELS
    assert max(kernel["shared"] for kernel in kernels) <= shared_kib * 1024
    assert all(kernel["uses"] == instructions for kernel in kernels if kernel["name"] == "product")
