"""Runs cases.py: borrowed groups, threads, and libraries that can do less than ours here."""

from pathlib import Path

import multirank
import pytest
import rank_cases


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
def test_every_case(backend):
    command = [Path(__file__).with_name("cases.py"), backend]
    env = {"GLOO_SOCKET_IFNAME": multirank.LOOPBACK}
    rank_cases.check(multirank.run(command, 2, backend=backend, env=env), 2)
