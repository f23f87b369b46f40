"""The order of an offloaded step: buckets pass through a ring of device memory.

While one bucket is stepped, later ones arrive and earlier ones leave.
"""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from polarmesh.optim.offload.link import Event, Link

# One bucket arrives, one is stepped and one leaves. The fourth evens out their sizes.
_BUCKETS_IN_RING = 4
# If as much leaves as arrives, neither direction has time to spare, so every wait would count.
_BUCKETS_IN_BALANCED_RING = 6


def ring_bytes(sizes: Sequence[int], is_balanced: bool) -> int:
    """Room for a few usual buckets. A far larger one, such as an embedding, counts as two."""
    count = _BUCKETS_IN_BALANCED_RING if is_balanced else _BUCKETS_IN_RING
    ordered = sorted(size for size in sizes if size) or [0]
    usual = ordered[(len(ordered) - 1) * 3 // 4]
    return min(sum(sizes), max(ordered[-1], 2 * usual) + (count - 2) * usual)


class Place(NamedTuple):
    """Where a bucket lies in the ring."""

    start: int
    stop: int
    follows: int
    """The latest bucket that must have left before this one arrives, or -1."""


def places_in_ring(sizes: Sequence[int], capacity: int) -> list[Place]:
    places: list[Place] = []
    stop = 0
    for size in sizes:
        start = stop if stop + size <= capacity else 0
        stop = start + size
        in_the_way = (
            index
            for index in reversed(range(len(places)))
            if max(start, places[index].start) < min(stop, places[index].stop)
        )
        places.append(Place(start, stop, next(in_the_way, -1)))
    return places


def turns(
    link: Link, places: Sequence[Place], fetch: Callable[[int], None], store: Callable[[int], None]
) -> Generator[int, None, None]:
    """Yields each bucket's number when the current stream may step it.

    When it ends or is closed, every copy is complete.
    """
    # Earlier work on the current stream may still be using the ring's memory.
    start = link.mark()
    arrived: list[Event] = []
    left: list[Event] = []
    try:
        for index in range(len(places)):
            while len(arrived) < len(places) and (follows := places[len(arrived)].follows) < index:
                with link.queued("in", start if follows < 0 else left[follows]):
                    fetch(len(arrived))
                    arrived.append(link.mark())
            link.wait(arrived[index])
            yield index
            with link.queued("out", link.mark()):
                store(index)
                left.append(link.mark())
    finally:
        # After this the ring may be freed, and the user may read the state.
        for direction in "in", "out":
            with link.queued(direction):
                link.mark().synchronize()
