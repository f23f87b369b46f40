"""Moves matrices to their owners and back, by a plan. What happens to them is the caller's.

The rounds are staggered, so that transfers overlap products. Every step and every buffer's place
is fixed beforehand, so that kernels can be given their addresses once.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.comm import Communicator, Handle
from polarmesh.comm.control import control_device
from polarmesh.kernels.runtime.graphs import Action, own_stream
from polarmesh.ortho.sharded.distribution import Coordinate
from polarmesh.ortho.sharded.plan import MeshPlan
from polarmesh.ortho.sharded.rounds import Round
from polarmesh.ortho.sharded.route import Gather, Hop, Route, Shuffle, route_of
from polarmesh.ortho.sharded.transfers import transfers_for

Kind = Literal["pack", "shuffle", "hop", "level", "copy", "gather", "wait", "compute", "unpack"]


class Span(NamedTuple):
    """A buffer's place in the exchange's memory."""

    start: int
    """In bytes."""
    elements: int
    dtype: torch.dtype


class Step(NamedTuple):
    kind: Kind
    source: Span
    target: Span
    detail: Hop | Shuffle | Gather | None = None
    inbound: bool = False
    """For a shuffle: whether it copies into its order, or back."""


class Stages(Protocol):
    """What the caller does with a round, which is given by its number."""

    def pack(self, number: int, buffer: Tensor) -> None:
        """Write this rank's pieces."""

    def compute(self, number: int, source: Tensor, results: Tensor) -> None:
        """Turn the batches that this rank owns into their results, which lie alike."""

    def unpack(self, number: int, buffer: Tensor) -> None:
        """Read the results for this rank's pieces."""


class Exchange:
    def __init__(
        self, plan: MeshPlan, rank: Coordinate, scattered: Callable[[Round], bool] = lambda _: False
    ) -> None:
        """`scattered` says in which rounds the owner can work on rows wherever they arrive."""
        self.routes = [route_of(each, plan.mesh, rank, scattered(each)) for each in plan.rounds]
        self._slots = count = min(plan.in_flight, len(self.routes))
        sizes = [max(map(_slot_bytes, self.routes[k::count])) for k in range(count)]
        slots = itertools.cycle(itertools.pairwise([0, *itertools.accumulate(sizes)]))
        self.nbytes = sum(sizes)
        self.steps = [
            list(_steps(route, *slot)) for route, slot in zip(self.routes, slots, strict=False)
        ]
        self._gram_axes = [
            {axis for unit in each.units for axis in unit.task.distribution.sharing}
            if each.pattern.by_gram
            else set()
            for each in plan.rounds
        ]
        patterns = [each.pattern for each in plan.rounds]
        self._axes = set().union(*self._gram_axes, *((*p.moves, *p.copies) for p in patterns))
        # Only then can a round wait for its transfer while another's products run.
        on_streams = not any(self._gram_axes) and all(
            unit.task.method.kernels for each in plan.rounds for unit in each.units
        )
        self.order = list(self._staggered(products_last=on_streams and len(self._axes) > 1))
        """Every step, with its round's number. The collectives come in one order on all ranks."""

    def _staggered(self, products_last: bool) -> Iterator[tuple[int, Step]]:
        """Each round runs until it would wait. All ranks wait alike, to stay in order.

        Collectives run in turn, so a round's way back holds up all later ones until its products
        are done. With `products_last`, whatever else can start goes before those.
        """
        waiting = deque(enumerate(map(deque, self.steps)))
        active: list[tuple[int, deque[Step]]] = []
        while waiting or active:
            # Newest first, so that its transfer is under way while an older one computes.
            turns = [(number, _until_wait(steps)) for number, steps in active]
            early = [turn for turn in turns if products_last and not _computes(turn[1])]
            late = [turn for turn in turns if turn not in early]
            holding = [n for n, steps in active if steps or n in dict(late)]
            if waiting and (not holding or waiting[0][0] - holding[-1] < self._slots):
                number, steps = waiting.popleft()
                active.insert(0, (number, steps))
                early.append((number, _until_wait(steps)))
            yield from ((number, step) for number, steps in early + late for step in steps)
            active = [entry for entry in active if entry[1]]

    @property
    def hops(self) -> list[Hop]:
        return [step.detail for _, step in self.order if isinstance(step.detail, Hop)]

    def connect(self, comms: Sequence[Communicator]) -> None:
        """Trade a byte with every peer of the all-to-alls. Every rank of the mesh must call it.

        NCCL allocates memory for a peer at their first transfer, outside torch's allocator. In a
        step, that would come on top of the buffers.
        """
        hops = self.hops
        for axis in sorted({hop.axis for hop in hops}):
            sizes = np.array([(hop.sent, hop.received) for hop in hops if hop.axis == axis])
            sent, received = sizes.any(0).astype(int).tolist()
            device = control_device(comms[axis])
            tokens = torch.zeros(sum(sent), dtype=torch.uint8, device=device)
            comms[axis].all_to_all(tokens, sent, received)

    def __call__(
        self,
        comms: Sequence[Communicator],
        memory: Tensor,
        stages: Stages,
        launches: Mapping[int, Action] | None = None,
        streams: bool = False,
        mixed: bool = False,
    ) -> None:
        """`comms` has one communicator for each axis of the mesh, and `memory` at least `nbytes`.

        `launches` take some steps, which are given by their ids. With `mixed` they pack and unpack
        only some pieces, and the stages do the rest. With `streams`, one round's products overlap
        the others' passes over memory. The stages must then allocate nothing.
        """
        buffers = _Buffers(memory)
        overlaps = streams and memory.is_cuda and self._slots > 1
        with (
            contextlib.closing(
                transfers_for([comms[a] for a in self._axes], memory.device)
            ) as transfers,
            _Streams(memory.device, self._slots)
            if overlaps
            else contextlib.nullcontext() as queues,
        ):
            for number, step in self.order:
                if queues:
                    queues.enter(number, step)
                if step.kind == "compute" and self._gram_axes[number]:
                    transfers.make_way_for(self._gram_axes[number])
                if step.kind == "wait":
                    transfers.wait(number)
                elif isinstance(detail := step.detail, Hop | Gather):
                    start = partial(_start, step, comms[detail.axis], buffers)
                    transfers.start(number, detail.axis, start)
                    if step.kind == "level":
                        transfers.wait(number)
                elif launches and (launch := launches.get(id(step))):
                    if mixed and step.kind in ("pack", "unpack"):
                        _take(step, number, buffers, stages)
                    launch()
                else:
                    _take(step, number, buffers, stages)


def _until_wait(steps: deque[Step]) -> list[Step]:
    taken = [steps.popleft()]
    while steps and steps[0].kind != "wait":
        taken.append(steps.popleft())
    return taken


def _computes(steps: Sequence[Step]) -> bool:
    return any(step.kind == "compute" for step in steps)


class _Buffers:
    """Spans as tensors, in as few views as possible: each costs the host about a launch."""

    def __init__(self, memory: Tensor) -> None:
        self._memory, self._typed = memory, {memory.dtype: memory}

    def __getitem__(self, span: Span) -> Tensor:
        if span.dtype not in self._typed:
            self._typed[span.dtype] = self._memory.view(span.dtype)
        start = span.start // span.dtype.itemsize
        return self._typed[span.dtype][start : start + span.elements]


def _start(step: Step, comm: Communicator, buffers: _Buffers) -> Handle[Tensor]:
    source, target, hop = buffers[step.source], buffers[step.target], step.detail
    if not isinstance(hop, Hop):
        return comm.all_gather(source, out=target, async_op=True)
    out = target if step.kind == "hop" else target[: sum(hop.received)]
    return comm.all_to_all(source, hop.sent, hop.received, out=out, async_op=True)


def _take(step: Step, number: int, buffers: _Buffers, stages: Stages) -> None:
    source, target = buffers[step.source], buffers[step.target]
    if step.kind == "pack":
        stages.pack(number, target)
    elif step.kind == "shuffle":
        _shuffle(step, source, target)
    elif step.kind == "compute":
        stages.compute(number, source, target)
    elif step.kind == "copy":
        target[: len(source)] = source
    else:
        stages.unpack(number, source)


class _Streams:
    """Packing stays on the caller's stream. Products get an urgent one, the rest its slot's.

    A round moves on from the first two at once, so waiting for a stream never waits for more than
    the round's own work.
    """

    def __init__(self, device: torch.device, slots: int) -> None:
        self._home = self._current = torch.cuda.current_stream(device)
        self._shared = {"pack": self._home, "compute": own_stream(device, "products", urgent=True)}
        self._slots = [own_stream(device, ("slot", slot)) for slot in range(slots)]
        self._last: dict[int, torch.cuda.Stream] = {}
        self._event = torch.cuda.Event()  # type: ignore[no-untyped-call]

    def __enter__(self) -> "_Streams":
        return self

    def enter(self, number: int, step: Step) -> None:
        """Go to the step's stream, behind the last step in its slot."""
        slot = number % len(self._slots)
        stream = self._shared.get(step.kind, self._slots[slot])
        if stream is not self._current:
            torch.cuda.set_stream(stream)
            self._current = stream
        self._queue_behind(stream, self._last.get(slot, stream))
        self._last[slot] = stream

    def __exit__(self, *_: object) -> None:
        torch.cuda.set_stream(self._home)
        for stream in self._last.values():
            self._queue_behind(self._home, stream)

    def _queue_behind(self, stream: torch.cuda.Stream, earlier: torch.cuda.Stream) -> None:
        if stream is not earlier:
            self._event.record(earlier)
            self._event.wait(stream)


def _steps(route: Route, start: int, stop: int) -> Iterator[Step]:
    """One round. Its buffers take the two ends of a slot in turn, each read as the next fills."""
    dtype, at_front = route.pattern.inbound, False

    def following(elements: int) -> Span:
        nonlocal at_front
        at_front = not at_front
        return Span(start if at_front else stop - elements * dtype.itemsize, elements, dtype)

    buffer = following(route.packed)
    yield Step("pack", buffer, buffer)
    for step in route.inbound:
        source = buffer
        if isinstance(step, Shuffle):
            if step.in_place:
                source = buffer = buffer._replace(elements=step.after)
            else:
                buffer = following(step.after)
            yield Step("shuffle", source, buffer, step, inbound=True)
            continue
        room = route.assembled if route.joins_rows else sum(step.received)
        buffer = following(room)._replace(elements=sum(step.received))
        yield Step("hop", source, buffer, step)
        yield Step("wait", source, buffer)

    dtype = route.pattern.outbound
    source, buffer = buffer, following(route.assembled)
    yield Step("compute", source, buffer)
    for step in reversed(route.inbound):
        if isinstance(step, Shuffle) and step.in_place:
            yield Step("shuffle", buffer, buffer, step)
            buffer = buffer._replace(elements=step.before)
            continue
        source, buffer = buffer, following(sum(step.sent) if isinstance(step, Hop) else step.before)
        if isinstance(step, Shuffle):
            yield Step("shuffle", source, buffer, step)
            continue
        yield Step("hop", source, buffer, Hop(step.axis, step.received, step.sent))
        yield Step("wait", source, buffer)
    for gather in route.gathers:
        if gather.levelling:
            source, buffer = buffer, following(gather.chunk)
            yield Step("level", source, buffer, gather.levelling)
        elif not at_front and buffer.elements != gather.chunk:  # padding has no room at this end
            source, buffer = buffer, following(gather.chunk)
            yield Step("copy", source, buffer)
        source = buffer._replace(elements=gather.chunk)
        buffer = following(gather.chunk * gather.ranks)
        yield Step("gather", source, buffer, gather)
        yield Step("wait", source, buffer)
    yield Step("unpack", buffer, buffer)


def _shuffle(step: Step, source: Tensor, target: Tensor) -> None:
    """Copy into the shuffle's order on the way in, and back on the way out."""
    assert isinstance(step.detail, Shuffle)
    forwards = step.inbound
    before, after = (source, target) if forwards else (target, source)
    starts = int(before.storage_offset()), int(after.storage_offset())
    sides: tuple[list[Tensor], list[Tensor]] = [], []
    for rows, cols, first, second, stride in step.detail.moves:
        sides[0].append(before.as_strided((rows, cols), (cols, 1), starts[0] + first))
        sides[1].append(after.as_strided((rows, cols), (stride, 1), starts[1] + second))
    if sides[0]:
        foreach_copy_(sides[forwards], sides[not forwards])


def _slot_bytes(route: Route) -> int:
    """The most that two buffers in a row come to."""
    there = [route.packed]
    there += [sum(s.received) if isinstance(s, Hop) else s.after for s in route.inbound]
    if route.joins_rows:
        del there[-2]  # What was received is the start of the last buffer.
    back = there[::-1]
    for gather in route.gathers:
        back += [gather.chunk, gather.chunk * gather.ranks]
    sizes = [size * route.pattern.inbound.itemsize for size in there]
    sizes += [size * route.pattern.outbound.itemsize for size in back]
    return 64 * (max(first + second for first, second in itertools.pairwise(sizes)) // 64 + 1)
