"""With `shard_state`: passes the new weights from their owners to the other replicas."""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.comm import Communicator, Handle
from polarmesh.comm.grouped import start_broadcasts
from polarmesh.ddp.arriving import Arrival
from polarmesh.optim.planning.placement import Layout
from polarmesh.optim.state.members import Member

# A tensor this large is sent from and into the weights themselves, since packing it would take
# longer on the GPU than its call does on the host.
_ALONE_BYTES = 2**17
# Where a forward pass overlaps them, it can start once the first of this many groups is there.
_GROUPS, _LEAST_GROUP_BYTES = 8, 2**22
_MOST_LARGE_A_GROUP = 512

_Copies = dict[torch.dtype, tuple[list[Tensor], list[Tensor]]]


class _Group:
    """Broadcasts that start as one call. An owner's small tensors share a buffer."""

    def __init__(self, members: Sequence[Member], comm: Communicator) -> None:
        self._parameters, self._comm = [member.parameter for member in members], comm
        self._arrivals: list[Arrival] = []
        self._tensors: list[Tensor] = []
        self._roots: list[int] = []
        self._packing: _Copies = defaultdict(lambda: ([], []))
        self._unpacking: _Copies = defaultdict(lambda: ([], []))
        small: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        for part, root in itertools.chain(*map(_parts, members)):
            if part.nbytes < _ALONE_BYTES:
                small[root, part.dtype].append(part)
            else:
                self._tensors.append(part)
                self._roots.append(root)
        for (root, dtype), parts in small.items():
            sizes = [part.numel() for part in parts]
            self._tensors.append(flat := parts[0].new_zeros(sum(sizes)))
            self._roots.append(root)
            for part, slot in zip(parts, flat.split_with_sizes(sizes), strict=True):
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

    def mark(self, wait: Callable[[], None]) -> None:
        self._arrivals = self._arrivals or [*map(Arrival, self._parameters)]
        for arrival in self._arrivals:
            arrival.mark(wait)

    def unmark(self) -> None:
        for arrival in self._arrivals:
            arrival.unmark()


def _parts(member: Member) -> list[tuple[Tensor, int]]:
    """Each part with its owner. A part may arrive after the step, so it has no version to bump."""
    assert member.share is not None
    spans = enumerate(itertools.pairwise(member.share.bounds))
    return [
        (member.parameter.data[start:stop], root) for root, (start, stop) in spans if start < stop
    ]


class WeightBroadcasts:
    """The broadcasts that take these members' weights from their owners to all replicas."""

    def __init__(
        self, comm: Communicator, members: Sequence[Member], order: Mapping[int, int]
    ) -> None:
        """`order` says, by a parameter's id, how soon it is needed. Without it, all are at once."""
        self.trainable = [member.parameter for member in members if member.parameter.requires_grad]
        self._pending: deque[tuple[_Group, Handle[None]]] = deque()
        self._on_failure: Callable[[BaseException], None] = lambda error: None
        self._device = members[0].parameter.device if members else torch.device("cpu")
        self._stream: torch.cuda.Stream | None = None
        """The stream on which the step ran, and on which the next forward pass will."""
        total = sum(member.parameter.nbytes for member in members)
        capacity = max(total / _GROUPS, _LEAST_GROUP_BYTES) if order else total
        groups: list[list[Member]] = []
        nbytes = large = 0
        for member in sorted(members, key=lambda m: order.get(id(m.parameter), len(order))):
            if not groups or nbytes >= capacity or large == _MOST_LARGE_A_GROUP:
                groups.append([])
                nbytes = large = 0
            groups[-1].append(member)
            nbytes += member.parameter.nbytes
            large += member.parameter.nbytes >= _ALONE_BYTES
        self._groups = [_Group(group, comm) for group in groups]

    def start(self, on_failure: Callable[[BaseException], None]) -> None:
        """`on_failure` hears of weights that do not arrive, whoever was waiting for them."""
        self._on_failure = on_failure
        if self._device.type == "cuda":
            self._stream = torch.cuda.current_stream(self._device)
        for group in self._groups:
            self._pending.append((group, group.start()))

    def mark_arriving(self) -> None:
        """Make whatever reads a parameter wait for its group."""
        for later, (group, _) in enumerate(reversed(self._pending)):
            group.mark(partial(self.wait, leaving=later))

    def wait(self, leaving: int = 0) -> None:
        """Wait for all but the last `leaving` groups. On NCCL, only the current stream waits."""
        while len(self._pending) > leaving:
            group, handle = self._pending[0]
            try:
                handle.wait()
            except BaseException as error:
                # The communicator is broken. The model must still be able to load a checkpoint.
                while self._pending:
                    self._pending.pop()[0].unmark()
                self._on_failure(error)
                raise
            group.unpack()
            group.unmark()
            self._pending.popleft()
            self._hold_up_the_steps_stream()

    def _hold_up_the_steps_stream(self) -> None:
        """Only the first reader of a group waits for it, and that may be on a side stream."""
        stream = self._stream
        if stream is not None and (current := torch.cuda.current_stream(self._device)) != stream:
            stream.wait_stream(current)


def broadcasts_for(
    layout: Layout, chosen: Collection[int], order: Mapping[int, int]
) -> WeightBroadcasts | None:
    members = [m for index in sorted(chosen) if (m := layout.placements[index].member).share]
    comm = layout.options.comm
    return WeightBroadcasts(comm, members, order) if comm is not None and members else None
