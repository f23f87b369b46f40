"""Buckets, the ring, and the order of the copies, on streams that report races."""

import random

import pytest
import torch
from optim.offload.offload_runs import build, train
from optim.offload.stream_stand_in import watched_streams

from polarmesh.optim.offload import link, ring


def test_the_ring_holds_a_few_usual_buckets_beside_the_largest(monkeypatch):
    monkeypatch.setattr(ring, "_BUCKETS_IN_RING", 4)
    monkeypatch.setattr(ring, "_BUCKETS_IN_BALANCED_RING", 6)

    assert ring.ring_bytes([10] * 20, False) == 40
    assert ring.ring_bytes([25, *[10] * 20, 25], False) == 45
    assert ring.ring_bytes([70, *[10] * 20, 70], False) == 90
    assert ring.ring_bytes([70, *[10] * 20, 70], True) == 110
    assert ring.ring_bytes([10, 0, 10], False) == 20
    assert ring.ring_bytes([0], False) == 0


def doubled_through_ring(sizes, capacity, streams):
    on_host = [torch.arange(size) for size in sizes]
    memory, places = torch.zeros(capacity, dtype=torch.int64), ring.places_in_ring(sizes, capacity)
    staged, order = [memory[place.start : place.stop] for place in places], []

    def fetch(k):
        order.append(f"fetch {k}")
        streams.copy(staged[k], on_host[k])

    for k in ring.turns(streams, places, fetch, lambda k: streams.copy(on_host[k], staged[k])):
        order.append(f"step {k}")
        staged[k].mul_(2)
    assert all(torch.equal(values, 2 * torch.arange(len(values))) for values in on_host)
    return order


@pytest.mark.parametrize("seed", range(8))
def test_buckets_of_any_sizes_pass_without_a_race(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, 1, 3, 4, 4, 5, 12]) for _ in range(20)]

    with watched_streams() as streams:
        doubled_through_ring(sizes, 12 + seed, streams)

    assert not streams.races
    assert streams.has_host_seen_all_copies()


def test_later_buckets_are_on_their_way_while_one_is_stepped():
    with watched_streams() as streams:
        order = doubled_through_ring([2] * 5, 6, streams)

    assert order[:6] == ["fetch 0", "fetch 1", "fetch 2", "step 0", "fetch 3", "step 1"]


def clip_and_write(step, model):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    model.experts.grad[1].neg_()


@pytest.mark.parametrize("offload", ["state", "all"])
def test_training_has_no_race(offload):
    with watched_streams() as streams:
        model, optimizer = build(dtype=torch.bfloat16, offload=offload, max_grad_norm=0.1)
        train(model, optimizer, range(3), micro_batches=3, before_step=clip_and_write)
        assert streams.has_host_seen_all_copies()

    assert not streams.races


@pytest.mark.parametrize("deaf", ["compute", "in", "out"])
def test_the_stand_in_notices_a_missing_wait(deaf):
    with watched_streams(deaf) as streams:
        train(*build(offload="all"), range(1))

    assert any("does not wait" in race for race in streams.races)


def test_the_stand_in_notices_a_gradient_that_is_freed_too_early(monkeypatch):
    monkeypatch.setattr(link.Link, "keep_until", lambda *_: None)

    with watched_streams() as streams:
        train(*build(offload="all"), range(1))

    assert any("is freed during" in race for race in streams.races)


def test_each_byte_crosses_the_link_once_even_with_clipping():
    def clip(step, model):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)

    with watched_streams() as streams:
        model, optimizer = build(offload="all", max_grad_norm=0.1)
        model.unused.requires_grad_(False)
        train(model, optimizer, [0], micro_batches=1)
        streams.copied.clear()
        train(model, optimizer, [2], micro_batches=1, before_step=clip)

    assert streams.copied == dict.fromkeys(["in", "out"], optimizer.plan().host_bytes)
