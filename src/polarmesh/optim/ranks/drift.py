"""Stops replicas that do not hold the same weights, state and gradients.

The ranks compare checksums, which a GPU does without the host waiting. Only tensors whose bits
differ are then compared element by element, to tell a mistake from rounding.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polarmesh.errors import CommunicationError
from polarmesh.optim.ranks.replicas import Replicas, Replicated
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.tensors.transfers import Download

EVERY = 100
"""Steps between two checks."""

# Gradients that are zero or overflowed show nothing, so the next step is checked too. GradScaler
# needs fewer steps than this to find its scale.
_MOST_RETRIES = 32
# Tolerances are shares of a tensor's largest magnitude. A gradient of any dtype may have been
# computed in bf16, so its tolerance is at least bf16's last place.
_WEIGHTS, _GRADIENTS = 2**-10, 2**-7
_NARROW_STATE = {16: 2**-5, 8: 2**-2}
# Gradients that differ by rounding lead weights and state slowly apart. A tensor with few
# elements may pass near zero, where any gap looks large.
_AFTER_ROUNDING, _FEW_ELEMENTS = 0.5, 16
_ADVICE = {
    "weights": "Start every rank from the same weights: seed them alike, or load the checkpoint "
    "on all. If ranks are meant to hold different tensors, make those DTensors, or give them to "
    "an optimizer without comm",
    "state": "Load the same checkpoint into the optimizer on every rank",
    "gradients": "Average the gradients before step(), as GradientAverager and "
    "DistributedDataParallel do",
}


class DriftCheck:
    """Decides when to compare, and what counts as different. Every rank decides alike."""

    def __init__(self) -> None:
        self._is_due = False
        self._retries = self._unchecked_steps = 0
        self._has_stepped = False
        self._unread: Download | None = None
        self._slack: dict[Tensor, float] = {}
        """For parameters whose gradients have differed by rounding: their other tolerances."""

    def restart(self) -> None:
        """Compare the replicas before the next weight changes."""
        self._is_due, self._retries = True, _MOST_RETRIES

    def begin_step(self, replicas: Callable[[], Replicas], defers: bool) -> bool:
        """Returns whether this step must `compare`, which makes the host wait.

        If the check `defers`, a periodic one only queues the checksums, for the next step to read.
        """
        if self._unread is not None:
            unequal, self._unread = self._unread.read(), None
            self._is_due |= bool(unequal.any())
        self._unchecked_steps += 1
        if self._unchecked_steps >= EVERY and not self._is_due:
            self._unchecked_steps, self._is_due = 0, not defers
            if defers:
                self._unread = Download(replicas().unequal(with_frozen=False))
        return self._is_due

    def compare(self, replicas: Replicas, settings: Sequence[Settings]) -> bool:
        """Raise the same error on every rank if the replicas differ.

        Returns False for a step that only creates state, as torch.distributed.checkpoint takes
        before it loads the weights. Such a step is not compared, and must send no weights.
        """
        largest = replicas.largest_gradient()
        if largest == 0 and all(float(group.lr) == 0 for group in settings):
            return False
        flags = replicas.unequal(with_frozen=self._retries == _MOST_RETRIES).tolist()
        if unequal := [item for item, flag in zip(replicas.items, flags, strict=True) if flag]:
            self._judge(unequal, replicas.distances(unequal))
        self._retries = 0 if 0 < largest < math.inf else max(0, self._retries - 1)
        self._is_due, self._unchecked_steps, self._has_stepped = self._retries > 0, 0, True
        return True

    def _judge(self, items: Sequence[Replicated], distances: Sequence[Sequence[float]]) -> None:
        rows = [
            (item, gap, size) for item, (gap, size) in zip(items, distances, strict=True) if gap
        ]
        gradients = [row for row in rows if row[0].kind == "gradients"]
        # A gradient that should be zero, such as a key bias's, is nothing but rounding. It is
        # known by a gap that is no wider than the rounding of the others.
        rounded = [gap for item, gap, size in gradients if gap <= _tolerance(item) * size]
        noise = 4 * max(rounded, default=0.0)
        slack = dict(self._slack)
        for item, gap, size in gradients:
            parameter = item.member.parameter
            is_erratic = gap > _tolerance(item) * size or parameter.numel() < _FEW_ELEMENTS
            earlier = slack.get(parameter, 0.0)
            slack[parameter] = math.inf if is_erratic else max(earlier, _AFTER_ROUNDING)

        def is_wrong(item: Replicated, gap: float, size: float) -> bool:
            if item.kind == "gradients":
                return gap > max(_tolerance(item) * size, noise)
            allowed = slack.get(item.member.parameter, 0.0) if self._has_stepped else 0.0
            return gap > max(_tolerance(item), allowed) * size

        if wrong := [row for row in rows if is_wrong(*row)]:
            raise _error(wrong, self._has_stepped)
        self._slack = slack


def _tolerance(item: Replicated) -> float:
    dtype = item.member.parameter.dtype
    last_place = torch.finfo(dtype).eps if dtype.is_floating_point else 0.0
    if item.kind == "weights":
        return max(_WEIGHTS, 2 * last_place)
    encoding = _NARROW_STATE.get(item.member.bits, 0.0) if item.kind == "state" else 0.0
    return max(_GRADIENTS, 4 * last_place, encoding)


def _error(
    wrong: Sequence[tuple[Replicated, float, float]], has_stepped: bool
) -> CommunicationError:
    """It names the likeliest cause. In a run, gradients lead state apart, and state the weights."""
    kinds = {item.kind for item, _, _ in wrong}
    order = ("gradients", "state", "weights") if has_stepped else ("weights", "state", "gradients")
    kind = next(kind for kind in order if kind in kinds)
    rows = [row for row in wrong if row[0].kind == kind]
    item, gap, size = rows[0]
    others = len({row[0].number for row in rows}) - 1
    detail = f"copies of an element are {gap:.3g} apart, where the largest is {size:.3g}"
    if kind == "state":
        detail = f"in {item.key}, {detail}" if item.key else "only some ranks have any"
    more = f", and so do those of {others} more parameter{'s' * (others > 1)}" if others else ""
    return CommunicationError(
        f"the replicas of {item.member.name} have different {kind} ({detail}){more}. This step "
        f"has changed nothing. {_ADVICE[kind]}"
    )
