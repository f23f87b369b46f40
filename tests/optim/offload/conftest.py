import pytest

from polarmesh.optim.offload import host_gradient, ring
from polarmesh.optim.planning import buckets


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that a small model fills several buckets, and goes round the ring."""
    monkeypatch.setattr(buckets, "OFFLOADED_BUCKET_WEIGHTS", 1000)
    monkeypatch.setattr(ring, "_BUCKETS_IN_RING", 2)
    monkeypatch.setattr(host_gradient, "_MOST_LEAVING_BYTES", 2**12)
