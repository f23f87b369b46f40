"""Adds up the ranks' measurements, so that all reach the same decision on each matrix.

It works on the device, with one all-reduce along each axis of the meshes.
"""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.optim.cut import shape_factor
from polarmesh.optim.distributed.sharing import Shared
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.state.tensors import LossScaling
from polarmesh.ortho.schedules.program import STORED_NORM

# Far above what rounding does to a sum of squares.
_UNEQUAL = 1e-3


class Reduction:
    """It has a row for each matrix and each other tensor, and a last one for GradScaler."""

    def __init__(
        self,
        shared: Sequence[Shared],
        settings: Sequence[Settings],
        comms: Sequence[Communicator],
        device: torch.device,
    ) -> None:
        self._shared, self._device = shared, device
        owners = [index for index, one in enumerate(shared) for _ in range(one.rows)]
        self.first_rows = {index: row for row, index in reversed(list(enumerate(owners)))}
        self.rows = len(owners)
        self._owners = torch.tensor(owners, device=device)
        self._groups = torch.tensor([shared[index].group for index in owners], device=device)
        self.factors = [factor for one in shared for factor in _factors(one, settings[one.group])]
        self._factors = torch.tensor(self.factors, dtype=torch.float64, device=device)
        self.not_finite = torch.zeros(self.rows, device=device)
        """Not 0 where a gradient is missing or not finite on some rank."""

        def mask(flags: list[bool], last: bool) -> Tensor:
            return torch.tensor([*(flags[index] for index in owners), last], device=device)[:, None]

        self._axes = []
        for comm in comms:
            on_axis = [comm in one.mesh.comms for one in shared]
            copied = [comm in [one.mesh.comms[a] for a in one.sharding.copies] for one in shared]
            self._axes.append((comm, mask(on_axis, True), mask(copied, False)))
        self._replicas = [axis for axis in self._axes if axis[2].any()]

    def add_up(self, sums: Tensor, scaling: LossScaling) -> tuple[Tensor, LossScaling]:
        """`sums` has each row's sum of squares, and how many of its blocks have a gradient."""
        overflowed = sums.new_zeros(1, 2)
        if scaling.overflowed is not None:
            overflowed += scaling.overflowed.to(self._device).reshape(())
        sums = torch.cat([sums, overflowed])
        for comm, on_axis, copied in self._axes:
            # Replicas keep their own sums, and learn only of infs and NaNs, which survive the 0.
            total = comm.all_reduce(torch.where(copied, 0 * sums, sums))
            sums = torch.where(copied, sums + total, total).where(on_axis, sums)
        self.not_finite.copy_(~sums[:-1, 0].isfinite())
        return sums[:-1], scaling._replace(overflowed=sums[-1, 0].float())

    def decisions(self, sums: Tensor, settings: Sequence[Settings], overflowed: Tensor) -> Tensor:
        """For each row: whether it steps, its decay, its step size and its normaliser's root."""
        rows = [
            (0.0 if isinstance(s.lr, Tensor) else s.lr, s.weight_decay, s.eps) for s in settings
        ]
        options = torch.tensor(rows, dtype=torch.float64)
        options = (options.pin_memory() if sums.is_cuda else options).to(sums, non_blocking=True)
        for group, own in enumerate(settings):
            if isinstance(own.lr, Tensor):
                options[group, 0] = own.lr
        lr, weight_decay, eps = options[self._groups].unbind(1)
        size, fed = sums[:, 0].sqrt(), sums[:, 1] > 0
        live = size.isfinite() & (overflowed == 0)
        # With no gradient to feed the momentum, the update fades instead of staying full size.
        size = size.where(fed, torch.maximum(size, eps))
        root = (STORED_NORM / size.masked_fill(size == 0, 1.0)).sqrt()
        return torch.stack([live.double(), 1.0 - lr * weight_decay, lr * self._factors, root], 1)

    def skips(self, overflowed: Tensor) -> Tensor:
        """For each one, how many of its rows skip this step for a gradient of their own."""
        skipping = self.not_finite * (overflowed == 0)
        return skipping.new_zeros(len(self._shared)).index_add_(0, self._owners, skipping)

    def compare_replicas(self, sums: Tensor) -> None:
        """Warn, once for each plan, if ranks that should hold equal gradients do not."""
        replicas, self._replicas = self._replicas, []
        for comm, _, copied in replicas:
            sizes = sums[:, 0].nan_to_num(nan=math.inf, posinf=math.inf)
            high, low = comm.all_reduce(torch.stack([sizes, -sizes]), "max").abs()
            unequal = (high - low > _UNEQUAL * high) & copied[:-1, 0]
            if unequal.any():
                name = self._shared[int(self._owners[unequal][0])].name
                warnings.warn(
                    f"the replicas of {name} have different gradients or momentum, so the update "
                    "ignores all but its owner's; average the gradients before step(), as "
                    "GradientAverager and DistributedDataParallel do, and load the same state on "
                    "every rank",
                    RuntimeWarning,
                    stacklevel=2,
                )


def _factors(one: Shared, settings: Settings) -> list[float]:
    order = -1 if one.cut and one.cut.transposed else 1
    shapes = (task.distribution.shape[::order] for task in one.tasks)
    return [shape_factor(settings.adjust_lr_fn, *shape) for shape in shapes] or [1.0]
