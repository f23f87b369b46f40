"""Runs `ranks_cases.py`."""

from pathlib import Path

import multirank
import pytest
import rank_cases


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "gloo"), pytest.param("cuda:0", "nccl", marks=pytest.mark.gpu)]
)
def test_two_ranks(device, backend):
    command = [Path(__file__).with_name("ranks_cases.py"), device]
    environment = {"LOCAL_RANK": "0"} if backend == "nccl" else {}

    rank_cases.check(multirank.run(command, 2, backend=backend, timeout=120, env=environment), 2)
