"""With `shard_state`: passes the new weights from their owners to the other replicas."""

import itertools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.comm import Communicator, Handle
from polarmesh.comm.grouped import start_broadcasts
from polarmesh.optim.state.members import Member

# A tensor this large is sent from and into the weights themselves, since packing it would take
# longer on the GPU than its call does on the host.
_ALONE_BYTES = 2**17
# Where a forward pass overlaps them, it can start once the first of this many groups is there.
_GROUPS, _LEAST_GROUP_BYTES = 8, 2**22
_MOST_TENSORS_A_GROUP = 512

_Copies = dict[torch.dtype, tuple[list[Tensor], list[Tensor]]]


class _Group:
    """Broadcasts that start as one call. An owner's small tensors share a buffer."""

    def __init__(self, parts: Sequence[tuple[Tensor, int]], comm: Communicator) -> None:
        self._comm = comm
        self._tensors: list[Tensor] = []
        self._roots: list[int] = []
        self._packing: _Copies = defaultdict(lambda: ([], []))
        self._unpacking: _Copies = defaultdict(lambda: ([], []))
        small: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        for part, root in parts:
            if part.nbytes < _ALONE_BYTES:
                small[root, part.dtype].append(part)
            else:
                self._tensors.append(part)
                self._roots.append(root)
        for (root, dtype), own in small.items():
            sizes = [part.numel() for part in own]
            self._tensors.append(flat := own[0].new_zeros(sum(sizes)))
            self._roots.append(root)
            for part, slot in zip(own, flat.split_with_sizes(sizes), strict=True):
                if root == comm.rank:
                    slots, weights = self._packing[dtype]
                else:
                    weights, slots = self._unpacking[dtype]
                weights.append(part)
                slots.append(slot.view(part.shape))

    def start(self) -> Handle[None]:
        for targets, sources in self._packing.values():
            foreach_copy_(targets, sources)
        return start_broadcasts(self._comm, self._tensors, self._roots)

    def unpack(self) -> None:
        for targets, sources in self._unpacking.values():
            foreach_copy_(targets, sources)


class WeightBroadcasts:
    def __init__(
        self, comm: Communicator, members: Sequence[Member], order: Mapping[int, int]
    ) -> None:
        """`order` says, by a parameter's id, how soon it is needed. Without it, all are at once."""
        self._pending: deque[tuple[_Group, Handle[None]]] = deque()
        self._last: dict[int, int] = {}
        """By a parameter's id, the group that completes it."""
        total = sum(member.parameter.nbytes for member in members)
        capacity = max(total / _GROUPS, _LEAST_GROUP_BYTES) if order else total
        groups: list[list[tuple[Tensor, int]]] = [[]]
        nbytes = alone = 0
        for member in sorted(members, key=lambda own: order.get(id(own.parameter), len(order))):
            assert member.share is not None
            if nbytes >= capacity or alone >= _MOST_TENSORS_A_GROUP:
                groups.append([])
                nbytes = alone = 0
            for root, (start, stop) in enumerate(itertools.pairwise(member.share.bounds)):
                if start < stop:
                    # Without the parameter's version, since these arrive after the step has ended.
                    groups[-1].append((part := member.parameter.data[start:stop], root))
                    nbytes, alone = nbytes + part.nbytes, alone + (part.nbytes >= _ALONE_BYTES)
                    self._last[id(member.parameter)] = len(groups) - 1
        self._groups = [_Group(parts, comm) for parts in groups if parts]

    def start(self) -> None:
        for group in self._groups:
            self._pending.append((group, group.start()))

    def wait(self, parameters: Sequence[Tensor] | None = None) -> None:
        """Until these have arrived, or all. On NCCL it is the current stream that waits."""
        keep = 0
        if parameters is not None:
            last = max((self._last.get(id(parameter), -1) for parameter in parameters), default=-1)
            keep = len(self._groups) - 1 - last
        while len(self._pending) > keep:
            group, handle = self._pending.popleft()
            handle.wait()
            group.unpack()
