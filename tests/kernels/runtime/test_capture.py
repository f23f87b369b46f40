"""Runs `capture_cases.py`, each case in a process of its own."""

from pathlib import Path

import multirank
import pytest


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["beside_a_prefetcher", "a_failed_capture_falls_back"])
def test_capture(case):
    multirank.run([Path(__file__).with_name("capture_cases.py"), case], 1, launcher="alone").check()
