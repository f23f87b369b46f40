import pytest

from polarmesh.optim.offload import link, ring
from polarmesh.optim.planning import buckets


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that a small model fills several buckets, and goes round the ring."""
    monkeypatch.setattr(buckets, "OFFLOADED_BUCKET_WEIGHTS", 1000)
    monkeypatch.setattr(ring, "_BUCKETS_IN_RING", 2)
    monkeypatch.setattr(ring, "_BUCKETS_IN_BALANCED_RING", 2)
    monkeypatch.setattr(link, "_MOST_LEAVING_BYTES", 2**12)
