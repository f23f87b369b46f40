"""Learning rates that are tensors, which schedulers and users write to in place."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_, writes_to
from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim.groups import Group


class _Shared(NamedTuple):
    """A rate that several groups share."""

    tensors: list[Tensor]
    """The user's, and then the groups' copies."""
    seen: list[Tensor]
    """Their values at the last step."""

    def add(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        self.seen.append(tensor.detach().clone())
        return tensor


class SharedRates:
    """Gives groups that share one tensor a copy each, and keeps those behaving as that one tensor.

    Otherwise a scheduler would apply its factor to the one tensor once for each group.
    """

    def __init__(self) -> None:
        self._shared: list[_Shared] = []
        self._writes: dict[int, int] = {}
        """For each of the user's tensors, by its id, how often it had been written to."""

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._shared = pickled["_shared"]
        self._count_writes()

    def _count_writes(self) -> None:
        self._writes = {id(source): writes_to(source) for (source, *_), _ in self._shared}

    def separate(self, groups: Sequence[Group]) -> None:
        uses = Counter(id(group["lr"]) for group in groups)
        for group in groups:
            if not isinstance(lr := group["lr"], Tensor):
                continue
            shared = next((s for s in self._shared if any(lr is t for t in s.tensors)), None)
            if uses[id(lr)] > 1 or (shared is not None and lr is shared.tensors[0]):
                if shared is None:
                    self._shared.append(shared := _Shared([], []))
                    self._writes[id(lr)] = writes_to(shared.add(lr))
                group["lr"] = shared.add(lr.detach().clone())

    def follow(self, groups: Sequence[Group]) -> None:
        """A new value in one tensor reaches those that were left alone.

        A scheduler may hold one group's rate still. So under one, or once the groups' rates differ,
        only the user's tensor passes its value on. This compares on the device, so that it neither
        waits nor escapes a CUDA graph.
        """
        for tensors, seen in self._shared:
            # Writes through `data` are not counted, here or by an optimizer with the same tensor.
            values, source = [tensor.data for tensor in tensors], tensors[0]
            now, before = torch.stack(values), torch.stack(seen)
            is_new, is_scheduled = now != before, any("initial_lr" in group for group in groups)
            is_new[1:] &= (before[1:] == before[1]).all() & (not is_scheduled)
            # Only the count shows a write of the old value. A graph would repeat it for ever.
            if writes_to(source) != self._writes[id(source)] and not is_capturing(source.device):
                is_new[0].fill_(True)
            self._writes[id(source)] = writes_to(source)
            first = is_new.int().argmax(0, keepdim=True)
            follows = (is_new.any() & ~is_new) | is_new[0]
            foreach_copy_(values + seen, [*now.gather(0, first).where(follows, now)] * 2)

    def restore(self, before: Sequence[Group], loaded: Sequence[Group]) -> None:
        """Put the loaded rates into the tensors from before, which the user may still hold."""
        self.separate(before)
        for old, new in zip(before, loaded, strict=True):
            if isinstance(old["lr"], Tensor):
                new["lr"] = old["lr"].fill_(float(new["lr"]))
            elif isinstance(new["lr"], Tensor):
                new["lr"] = new["lr"].clone()
        for (source, *copies), seen in self._shared:
            used = (copy for copy in copies if any(copy is group["lr"] for group in loaded))
            source.copy_(next(used, source))
            foreach_copy_(seen, [source, *copies])
        self._count_writes()
