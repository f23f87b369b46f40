"""With `shard_state`: passes the new weights from their owners to the other replicas."""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.comm import Communicator, Handle
from polarmesh.optim.state.members import Member

# A tensor this large is sent from and into the weights themselves. Smaller ones share a message.
_ALONE_BYTES = 2**20
_BUCKET_BYTES = 2**23


class _Message(NamedTuple):
    root: int
    tensors: list[Tensor]
    parameters: list[int]
    """Their ids."""


class WeightBroadcasts:
    def __init__(
        self, comm: Communicator, members: Sequence[Member], order: Mapping[int, int]
    ) -> None:
        """`order` says, by a parameter's id, how soon it is needed."""
        self._comm = comm
        self._messages: list[_Message] = []
        self._pending: deque[tuple[_Message, Handle[Tensor]]] = deque()
        buckets: dict[tuple[int, torch.dtype], _Message] = {}
        for member in sorted(members, key=lambda own: order.get(id(own.parameter), len(order))):
            assert member.share is not None
            for root, (start, stop) in enumerate(itertools.pairwise(member.share.bounds)):
                if start == stop:
                    continue
                # Without the parameter's version, since these arrive after the step has ended.
                part, key = member.parameter.data[start:stop], (root, member.parameter.dtype)
                message = buckets.get(key) if part.nbytes < _ALONE_BYTES else None
                if message is None or sum(t.nbytes for t in message.tensors) > _BUCKET_BYTES:
                    self._messages.append(message := _Message(root, [], []))
                    if part.nbytes < _ALONE_BYTES:
                        buckets[key] = message
                message.tensors.append(part)
                message.parameters.append(id(member.parameter))
        self._last = {key: k for k, own in enumerate(self._messages) for key in own.parameters}

    def start(self) -> None:
        for message in self._messages:
            first, *others = message.tensors
            if others and message.root == self._comm.rank:
                first = torch.cat([tensor.flatten() for tensor in message.tensors])
            elif others:
                first = first.new_empty(sum(tensor.numel() for tensor in message.tensors))
            self._pending.append(
                (message, self._comm.broadcast(first, message.root, async_op=True))
            )

    def wait(self, parameters: Sequence[Tensor] | None = None) -> None:
        """Until these have arrived, or all. On NCCL it is the current stream that waits."""
        keep = 0
        if parameters is not None:
            last = max((self._last.get(id(parameter), -1) for parameter in parameters), default=-1)
            keep = len(self._messages) - 1 - last
        while len(self._pending) > keep:
            (root, tensors, _), handle = self._pending.popleft()
            flat = handle.wait()
            if len(tensors) > 1 and root != self._comm.rank:
                parts = flat.split_with_sizes([tensor.numel() for tensor in tensors])
                foreach_copy_(
                    tensors, [p.view(t.shape) for p, t in zip(parts, tensors, strict=True)]
                )
