"""Carries out a plan on one rank, with the rounds staggered so that transfers overlap products."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.comm import Communicator
from polarmesh.ortho.sharded.distribution import Coordinate
from polarmesh.ortho.sharded.plan import MeshPlan
from polarmesh.ortho.sharded.route import Gather, Hop, Route, Shuffle, route_of

Visit = Callable[[int, Tensor], None]
"""Called with a round's number and its buffer."""
Compute = Callable[[Route, Tensor, Tensor, Sequence[Communicator]], None]
"""Reads a route's batches from the first buffer, and writes their results to the second."""
Transfer = Generator[None, None, Tensor]
"""Pauses while a collective is under way, and returns the buffer that it filled."""


class Exchange:
    def __init__(self, plan: MeshPlan, rank: Coordinate) -> None:
        self.routes = [route_of(each, plan.mesh, rank) for each in plan.rounds]
        count = min(plan.in_flight, len(self.routes))
        self.slot_bytes = [max(map(_slot_bytes, self.routes[k::count])) for k in range(count)]

    def __call__(
        self,
        comms: Sequence[Communicator],
        device: torch.device,
        pack: Visit,
        compute: Compute,
        unpack: Visit,
    ) -> None:
        """`pack` writes a round's normalised pieces, and `unpack` reads their results.

        `comms` has one communicator for each axis of the mesh.
        """
        # Reused from round to round: the allocator would not, while the host runs ahead of NCCL.
        memory = [torch.empty(size, dtype=torch.uint8, device=device) for size in self.slot_bytes]
        waiting = deque(enumerate(zip(self.routes, itertools.cycle(memory))))
        active: deque[tuple[int, Iterator[None]]] = deque()
        while waiting or active:
            if waiting and (not active or waiting[0][0] - active[-1][0] < len(memory)):
                number, (route, slot) = waiting.popleft()
                active.appendleft(
                    (number, _RoundInFlight(route, slot, comms).run(number, pack, compute, unpack))
                )
            # Newest first, so that its transfer is under way while an older one computes.
            active = deque(entry for entry in active if next(entry[1], True) is None)


class _RoundInFlight:
    """One round. Its buffers take the two ends of a slot in turn, each read as the next fills."""

    def __init__(self, route: Route, slot: Tensor, comms: Sequence[Communicator]) -> None:
        self._route, self._slot, self._comms = route, slot, comms
        self._dtype, self._at_front = route.pattern.inbound, False

    def run(self, number: int, pack: Visit, compute: Compute, unpack: Visit) -> Iterator[None]:
        route = self._route
        buffer = self._next(route.packed)
        pack(number, buffer)
        for step in route.inbound:
            if isinstance(step, Hop):
                buffer = yield from self._hop(buffer, step, sum(step.received))
            else:
                buffer = _shuffle(step, buffer, self._next(step.after), forwards=True)

        self._dtype = route.pattern.outbound
        results = self._next(route.assembled)
        compute(route, buffer, results, self._comms)
        buffer = results

        for step in reversed(route.inbound):
            if isinstance(step, Hop):
                back = Hop(step.axis, step.received, step.sent)
                buffer = yield from self._hop(buffer, back, sum(step.sent))
            else:
                buffer = _shuffle(step, self._next(step.before), buffer, forwards=False)
        for gather in route.gathers:
            buffer = yield from self._gather(buffer, gather)
        unpack(number, buffer)

    def _next(self, elements: int) -> Tensor:
        self._at_front = not self._at_front
        return self._end(elements, self._at_front)

    def _end(self, elements: int, front: bool) -> Tensor:
        slot = self._slot.view(self._dtype)
        return slot[:elements] if front else slot[len(slot) - elements :]

    def _hop(self, buffer: Tensor, hop: Hop, room: int) -> Transfer:
        target = self._next(room)
        handle = self._comms[hop.axis].all_to_all(
            buffer, hop.sent, hop.received, out=target[: sum(hop.received)], async_op=True
        )
        yield
        handle.wait()
        return target

    def _gather(self, buffer: Tensor, gather: Gather) -> Transfer:
        comm = self._comms[gather.axis]
        if gather.levelling:
            # Waited for at once: every rank must pause equally often, to keep its calls in order.
            hop, share = gather.levelling, self._next(gather.chunk)
            comm.all_to_all(buffer, hop.sent, hop.received, out=share[: sum(hop.received)])
        elif self._at_front or len(buffer) == gather.chunk:
            share = self._end(gather.chunk, self._at_front)
        else:  # the padding must follow the contents, and at this end there is no room for it
            share = self._next(gather.chunk)
            share[: len(buffer)] = buffer
        handle = comm.all_gather(share, out=self._next(gather.chunk * gather.ranks), async_op=True)
        yield
        return handle.wait()


def _shuffle(shuffle: Shuffle, before: Tensor, after: Tensor, forwards: bool) -> Tensor:
    """Copy between the two orders, and return the buffer that was written."""
    starts = int(before.storage_offset()), int(after.storage_offset())
    sides: tuple[list[Tensor], list[Tensor]] = [], []
    for rows, cols, source, target, stride in shuffle.moves:
        sides[0].append(before.as_strided((rows, cols), (cols, 1), starts[0] + source))
        sides[1].append(after.as_strided((rows, cols), (stride, 1), starts[1] + target))
    if shuffle.moves:
        foreach_copy_(sides[forwards], sides[not forwards])
    return after if forwards else before


def _slot_bytes(route: Route) -> int:
    """The most that two buffers in a row come to."""
    there = [route.packed]
    there += [sum(s.received) if isinstance(s, Hop) else s.after for s in route.inbound]
    back = there[::-1]
    for gather in route.gathers:
        back += [gather.chunk, gather.chunk * gather.ranks]
    sizes = [size * route.pattern.inbound.itemsize for size in there]
    sizes += [size * route.pattern.outbound.itemsize for size in back]
    return 64 * (max(first + second for first, second in itertools.pairwise(sizes)) // 64 + 1)
