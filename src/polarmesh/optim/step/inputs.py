"""What a step is given, and what each of its buckets is given. Nothing here is changed in place."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from polarmesh.optim.groups import Group
from polarmesh.optim.options import Options
from polarmesh.optim.rules.base import Settings, State
from polarmesh.optim.state.tensors import Work


class Scaling(NamedTuple):
    """What GradScaler, clipping and the other ranks add to a step, as scalars on a device."""

    scale: Tensor | None = None
    """The gradients are divided by it."""
    overflowed: Tensor | None = None
    """If it is not zero, the whole step is skipped."""


class StepInputs(NamedTuple):
    """All that one step is given."""

    groups: Sequence[Group]
    states: Mapping[Tensor, State]
    settings: Sequence[Settings]
    scaling: Scaling
    options: Options
    weights_order: Mapping[int, int] | None
    """How soon the forward pass needs each parameter, by its id, if the step need not wait."""


class BucketInputs(NamedTuple):
    """All that the executors are given to step one bucket."""

    settings: Sequence[Settings]
    works: Sequence[Work | None] = ()
    """One for each placement. A steady step has none, as the kernels' tables know the tensors."""
    unusable: Sequence[int] = ()
    """The placements that have a gradient for which the agreed plan has no room."""
    without_gradient: Sequence[int] = ()
    """The shared placements for which only other ranks may have a gradient."""
    small_state: Sequence[tuple[Tensor, Tensor]] = ()
    """Each exchanged matrix's small state, and the buffer where its owner writes the new values."""
    states: Sequence[State] = ()
    """This rank's part of each placement's small state, which a steady step has too."""
    gradient_addresses: NDArray[np.int64] | None = None
    """In a steady step, each placement's, or 0."""
    scaling: Scaling = Scaling()
    buffers: Tensor | None = None
    """The memory for the exchanges, which a device's buckets use in turn."""
