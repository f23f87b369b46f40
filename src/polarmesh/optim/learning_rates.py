"""Learning rates that are tensors, which schedulers and users write to in place."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.optim.groups import Group


class _Shared(NamedTuple):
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

    def separate(self, groups: Sequence[Group]) -> None:
        uses = Counter(id(group["lr"]) for group in groups)
        for group in groups:
            if not isinstance(lr := group["lr"], Tensor):
                continue
            shared = next((s for s in self._shared if any(lr is t for t in s.tensors)), None)
            if uses[id(lr)] > 1 or (shared is not None and lr is shared.tensors[0]):
                if shared is None:
                    self._shared.append(shared := _Shared([], []))
                    shared.add(lr)
                group["lr"] = shared.add(lr.detach().clone())

    def follow(self, groups: Sequence[Group]) -> None:
        """A new value in one tensor reaches those that were left alone.

        A scheduler may hold one group's rate still. So under one, or once the groups' rates differ,
        only the user's tensor passes its value on. This compares on the device, so that it neither
        waits nor escapes a CUDA graph.
        """
        for tensors, seen in self._shared:
            own = [tensor.detach() for tensor in tensors]
            now, before = torch.stack(own), torch.stack(seen)
            is_new, is_scheduled = now != before, any("initial_lr" in group for group in groups)
            is_new[1:] &= (before[1:] == before[1]).all() & (not is_scheduled)
            first = is_new.int().argmax(0, keepdim=True)
            follows = (is_new.any() & ~is_new) | is_new[0]
            foreach_copy_(own + seen, [*now.gather(0, first).where(follows, now)] * 2)

    def restore(self, before: Sequence[Group], loaded: Sequence[Group]) -> None:
        """Put the loaded rates into the tensors from before, which the user may still hold."""
        self.separate(before)
        for old, new in zip(before, loaded, strict=True):
            if isinstance(old["lr"], Tensor):
                new["lr"] = old["lr"].fill_(float(new["lr"]))
            elif isinstance(new["lr"], Tensor):
                new["lr"] = new["lr"].clone()
        for (source, *copies), seen in self._shared:
            used = (own for own in copies if any(own is group["lr"] for group in loaded))
            source.copy_(next(used, source))
            foreach_copy_(seen, [source, *copies])
