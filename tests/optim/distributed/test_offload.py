"""Runs `offload_cases.py`. It needs a GPU, since on a CPU nothing is offloaded."""

from pathlib import Path

import multirank
import pytest
import rank_cases


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp2_with_cpu_offload_on_a_group_that_has_only_nccl(ranks):
    """A single rank holds whole matrices, which must go to the GPU too."""
    command = [Path(__file__).with_name("offload_cases.py"), "cuda:0"]
    job = multirank.run(command, ranks, backend="nccl", timeout=300, env={"LOCAL_RANK": "0"})
    rank_cases.check(job, ranks)
