"""Learning rates that are tensors, which schedulers and users write to in place."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from polarmesh.optim.groups import Group


class _Shared(NamedTuple):
    source: Tensor
    seen: Tensor
    """The value that the source last passed on."""
    copies: list[Tensor]


class SharedRates:
    """Gives groups that share one tensor a copy each, which takes every new value of that tensor.

    Otherwise a scheduler would apply its factor to the one tensor once for each group.
    """

    def __init__(self) -> None:
        self._shared: list[_Shared] = []

    def separate(self, groups: Sequence[Group]) -> None:
        uses = Counter(id(group["lr"]) for group in groups)
        for group in groups:
            if not isinstance(lr := group["lr"], Tensor):
                continue
            known = (s for s in self._shared if any(lr is t for t in (s.source, *s.copies)))
            shared = next(known, None)
            if uses[id(lr)] > 1 or (shared is not None and lr is shared.source):
                if shared is None:
                    self._shared.append(shared := _Shared(lr, lr.detach().clone(), []))
                group["lr"] = lr.detach().clone()
                shared.copies.append(group["lr"])

    def follow(self) -> None:
        """It compares on the device, so that it neither waits nor escapes a CUDA graph."""
        for source, seen, copies in self._shared:
            is_new = source != seen
            for own in copies:
                torch.where(is_new, source.detach(), own, out=own)
            seen.copy_(source.detach())

    def restore(self, before: Sequence[Group], loaded: Sequence[Group]) -> None:
        """Put the loaded rates into the tensors from before, which the user may still hold."""
        self.separate(before)
        for old, new in zip(before, loaded, strict=True):
            if isinstance(old["lr"], Tensor):
                new["lr"] = old["lr"].fill_(float(new["lr"]))
            elif isinstance(new["lr"], Tensor):
                new["lr"] = new["lr"].clone()
        for source, seen, copies in self._shared:
            used = (own for own in copies if any(own is group["lr"] for group in loaded))
            seen.copy_(source.copy_(next(used, source)))
