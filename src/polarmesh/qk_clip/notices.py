"""Warns of layers that turn out not to be clipped, without waiting for the GPU to say which."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

REASONS = (
    "QKClip has seen no logits of {}, and cannot clip what it does not see. In your own attention, "
    "call clip.observe(module, q, k). If a layer is not in use, this is harmless.",
    "QKClip does not clip {}: the queries or keys that it observed are not proportional to their "
    "projections' outputs. Either they are normalised, which undoes any scaling, or a fused "
    "projection has its rows in another order. Put the layer in `exclude`, or in `layouts`.",
)
FROZEN = "QKClip leaves {} alone while a projection of queries or keys is frozen."
MASTER_WEIGHTS = (
    "QKClip has no lasting effect on {}: the optimizer keeps fp32 master copies of these 16-bit "
    "weights, and writes them back in each step. Keep the model in fp32 and use autocast, or let "
    "polarmesh.Muon step the 16-bit weights themselves."
)


class LayerWarnings:
    """It reports on the first step, and later on those layers that it had no logits of."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._said: set[tuple[str, str]] = set()
        self._pending: tuple[Tensor, torch.Event | None] | None = None
        self.unseen = set(names)

    def wants_more(self) -> bool:
        self.deliver()
        return bool(self.unseen) and self._pending is None

    def post(self, flags: Tensor) -> None:
        """Report `flags`, which has a row for each reason and a column for each layer."""
        if flags.is_cuda:
            copy = flags.to("cpu", non_blocking=True)
            self._pending = copy, torch.cuda.current_stream(flags.device).record_event()
        else:
            self._pending = flags.cpu(), None
            self.deliver()

    def deliver(self) -> None:
        if self._pending is None or not (self._pending[1] is None or self._pending[1].query()):
            return
        flags, self._pending = self._pending[0].tolist(), None
        unseen, spared = (
            [n for n, on in zip(self._names, row, strict=True) if on] for row in flags
        )
        self.unseen.intersection_update(unseen)
        self.say(REASONS[0], [name for name in unseen if name in self.unseen], stacklevel=6)
        self.say(REASONS[1], spared, stacklevel=6)

    def say(self, reason: str, names: Sequence[str], stacklevel: int) -> None:
        """Warn of these layers, leaving out those that were already named for this reason."""
        if new := [name for name in names if (reason, name) not in self._said]:
            self._said.update((reason, name) for name in new)
            warnings.warn(reason.format(", ".join(map(repr, new))), stacklevel=stacklevel)
