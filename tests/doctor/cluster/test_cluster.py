from pathlib import Path

import multirank
import pytest
import rank_cases

from polarmesh.doctor.cluster.hardware import _distances


def test_the_check_of_each_fault_names_its_rank_or_link():
    rank_cases.check(multirank.run([Path(__file__).with_name("cases.py")], 3, backend="gloo"), 3)


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_small_jobs_try_every_link_and_large_ones_every_rank(size):
    pairs = [(r, r ^ d) for d in _distances(size) for r in range(size) if r ^ d < size]
    if size <= 16:
        assert len(set(pairs)) == len(pairs) == size * (size - 1)
    else:
        assert {rank for rank, _ in pairs} == set(range(size))
        assert len(_distances(size)) <= 10
