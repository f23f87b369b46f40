from pathlib import Path

import multirank
import pytest
import rank_cases

from polarmesh.doctor.cluster.hardware import _distances, _judge_speeds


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


@pytest.mark.parametrize(("count", "ranks_each"), [(3, 1), (3, 2), (4, 4)])
def test_a_host_with_a_slow_network_card_is_named(count, ranks_each):
    hosts = [f"n{rank // ranks_each}" for rank in range(count * ranks_each)]
    pairs = {(a, b): 10.0 for b in range(len(hosts)) for a in range(b)}
    assert _judge_speeds(pairs, hosts)[1] == []
    slow = {(a, b): 1.0 for a, b in pairs if (hosts[a] == "n1") != (hosts[b] == "n1")}
    first, *links = _judge_speeds(pairs | slow, hosts)[1]
    assert first == f"all {len(slow)} slow links between hosts end at n1"
    assert len(links) == len(slow)
