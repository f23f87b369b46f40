"""Streams for a CPU, which find the races that a GPU would have.

Every operator runs at once, but is booked on the current stream. Each stream has a vector clock:
how far it knows every stream to have come. Two uses of the same bytes, one of them a write, are a
race unless the later one's stream knows of the earlier. So is freeing memory that another stream
may still use, since torch hands it out again on the stream that allocated it.
"""

import collections
import contextlib
import weakref
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from polarmesh.optim.offload import _compat, link


class Use(NamedTuple):
    start: int
    stop: int
    writes: bool
    stream: str


class Event(NamedTuple):
    streams: "Streams"
    clock: collections.Counter

    def query(self):
        """The device is as slow as it can be: nothing is done until the host has waited for it."""
        return self.clock <= self.streams.host

    def synchronize(self):
        self.streams.host |= self.clock


class Streams(link.Link):
    def __init__(self, deaf=None):
        """The stream that is `deaf` ignores its waits, to show that this is noticed."""
        super().__init__(torch.device("cpu"))
        self.current, self.host, self.deaf = "compute", collections.Counter(), deaf
        self.clocks = collections.defaultdict(collections.Counter)
        self.races = []
        self.copied = collections.Counter()
        """The bytes that each stream has moved over the link."""
        self._uses = {}

    def mark(self):
        return Event(self, self.clocks[self.current].copy())

    def wait(self, event):
        if self.current != self.deaf:
            self.clocks[self.current] |= event.clock

    @contextlib.contextmanager
    def stream(self, direction):
        before, self.current = self.current, direction
        try:
            yield
        finally:
            self.current = before

    def copy(self, target, source):
        self.copied[self.current] += source.nbytes
        target.copy_(source)

    def has_host_seen_all_copies(self):
        return all(self.clocks[name][name] <= self.host[name] for name in ("in", "out"))

    def book(self, operator, read, written):
        clock = self.clocks[self.current]
        clock |= self.host
        clock[self.current] += 1
        for tensor, writes in [*((t, False) for t in read), *((t, True) for t in written)]:
            start = tensor.storage_offset() * tensor.itemsize
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            use = Use(start, start + (last + 1) * tensor.itemsize, writes, self.current)
            uses = self._uses_of(tensor.untyped_storage())
            for other, time in uses.items():
                overlaps = max(use.start, other.start) < min(use.stop, other.stop)
                if overlaps and (writes or other.writes) and time > clock[other.stream]:
                    self.races.append(f"{operator}: {use} does not wait for {other}")
            uses[use] = clock[self.current]

    def _uses_of(self, storage):
        if id(storage) not in self._uses:
            self._uses[id(storage)] = {}
            weakref.finalize(storage, self._free, id(storage), self.current)
        return self._uses[id(storage)]

    def _free(self, key, allocated_on):
        known = self.clocks[allocated_on] | self.host
        for use, time in self._uses.pop(key).items():
            # What "in" allocates, it reuses only after waiting for the computing stream.
            is_safe = (allocated_on, use.stream) == ("in", "compute")
            if time > known[use.stream] and not is_safe:
                self.races.append(f"memory of {allocated_on} is freed during {use}")


class _Booking(TorchDispatchMode):
    def __init__(self, streams):
        super().__init__()
        self.streams = streams

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # The subclass goes first, and its operators come back here.
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            written = [] if "empty" in operator.__name__ else result
            written = _with_memory((written, _compat.written_by(operator, args, kwargs or {})))
            reads = "_like" not in operator.__name__ and "new_" not in operator.__name__
            self.streams.book(operator, _with_memory((args, kwargs)) if reads else [], written)
        return result


def _with_memory(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [tensor for tensor in tensors if tensor.numel() and not tensor.is_meta]


@contextlib.contextmanager
def watched_streams(deaf=None):
    streams = Streams(deaf)
    link.link_to.cache_clear()
    try:
        with mock.patch.object(link, "Link", return_value=streams), _Booking(streams):
            yield streams
    finally:
        link.link_to.cache_clear()
