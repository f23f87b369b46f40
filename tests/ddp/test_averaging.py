"""Runs `cases.py` on real ranks, one job for each back end and size."""

import json
from pathlib import Path

import multirank
import pytest

CASES = Path(__file__).with_name("cases.py")


@pytest.mark.parametrize(
    ("backend", "ranks", "device", "check"),
    [
        ("gloo", 1, "cpu", "check"),
        ("gloo", 2, "cpu", "check"),
        ("gloo", 3, "cpu", "trust"),
        ("mpi", 2, "cpu", "check"),
        pytest.param("nccl", 2, "cuda", "trust", marks=pytest.mark.gpu),
        pytest.param("gloo", 2, "cuda", "check", marks=pytest.mark.gpu),
    ],
)
def test_every_case(backend, ranks, device, check):
    job = multirank.run([CASES, device, check], ranks, backend=backend)
    lines = [line for line in job.stdout.splitlines() if line.startswith('{"case"')]
    outcomes = [json.loads(line) for line in lines]
    failures = ["{case} on rank {rank}:\n{failure}".format(**o) for o in outcomes if o["failure"]]
    assert not failures, "\n".join(failures)
    job.check()
    assert len(outcomes) == ranks * CASES.read_text().count("\n@case\n")
