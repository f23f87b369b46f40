"""Ranks, played by threads, find each other in a store that holds what dead ranks left."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import polarmesh as pm
from polarmesh.comm.bootstrap.rendezvous import StoreRendezvous, first_host


def join(store, rank, size, timeout, delay=0.0):
    time.sleep(delay)
    peers = StoreRendezvous(store, rank, size, timeout)
    peers.choose_fresh_keys()
    return peers


def attempt(store, label, delays):
    def rank_main(rank):
        return join(store, rank, len(delays), 60, delays[rank]).gather([label, rank])

    with ThreadPoolExecutor(len(delays)) as pool:
        return list(pool.map(rank_main, range(len(delays))))


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("alone", [0, 1])
def test_a_restart_never_reads_an_earlier_attempts_values(alone, late):
    store, delays = dist.HashStore(), [0.1 * (rank == late) for rank in range(3)]
    for label in ("first", "second"):
        assert attempt(store, label, delays) == [[[label, rank] for rank in range(3)]] * 3
        # Then an attempt in which only one rank got as far as init.
        missing = "rank 0" if alone else "ranks 1, 2"
        with pytest.raises(pm.CommunicationTimeoutError, match=f"^{missing} did not join"):
            join(store, alone, 3, 0.05)


def test_a_restart_may_have_fewer_ranks_or_more():
    """As when a host leaves an elastic job, and then two join it."""
    store = dist.HashStore()
    for size in 3, 2, 4:
        delays = [0.1 * (rank == 0) for rank in range(size)]
        assert attempt(store, size, delays) == [[[size, rank] for rank in range(size)]] * size


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("n1", "n1"), ("a,b", "a"), ("gpu[03-05,09],cpu1", "gpu03"), ("r[1,2]n[7-8]", "r1n7")],
)
def test_slurm_host_lists(hosts, first):
    assert first_host(hosts) == first
