from pathlib import Path

import multirank
import pytest
import rank_cases

ENVIRONMENTS = {
    "gloo": {"CUDA_VISIBLE_DEVICES": ""},
    # Without TF32, so that the GPU is held to the CPU's tolerances.
    "nccl": {"TRITON_F32_DEFAULT": "ieee"},
}


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_every_layout_gives_what_one_process_does(backend):
    script, env = Path(__file__).with_name("cases.py"), ENVIRONMENTS[backend]
    rank_cases.check(multirank.run([script], 4, backend=backend, timeout=240, env=env), 4)
