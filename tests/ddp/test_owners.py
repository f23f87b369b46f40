"""Runs `owner_cases.py` on real ranks."""

import os
from pathlib import Path

import multirank
import pytest
import rank_cases

CASES = Path(__file__).with_name("owner_cases.py")


@pytest.mark.parametrize(
    ("backend", "ranks", "device", "manner", "wanted"),
    [
        ("gloo", 3, "cpu", "own", "training|16_bits|bytes|accumulate"),
        ("gloo", 2, "cpu", "as nccl", ""),
        ("mpi", 2, "cpu", "own", "training|accumulate|unused|16_bits|forward|bytes"),
        pytest.param("nccl", 2, "cuda", "own", "", marks=pytest.mark.gpu),
        pytest.param("nccl", 4, "cuda", "own", "training|unused|bytes", marks=pytest.mark.gpu),
        pytest.param("gloo", 2, "cuda", "own", "training|overflow|forward", marks=pytest.mark.gpu),
    ],
)
def test_cases(backend, ranks, device, manner, wanted):
    env = {"POLARMESH_TEST_CASES": os.environ.get("POLARMESH_TEST_CASES", wanted)}
    job = multirank.run([CASES, device, manner], ranks, backend=backend, env=env, timeout=400)
    rank_cases.check(job, ranks)
