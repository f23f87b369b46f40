"""The norm of all gradients, which clipping needs before the first bucket has arrived."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from polarmesh.comm.control import control_device
from polarmesh.optim.offload.norms import MatrixNorms
from polarmesh.optim.offload.offloaded_gradient import OffloadedGradient
from polarmesh.optim.planning.placement import Layout
from polarmesh.optim.state.tensors import Work


def finite_squares(layout: Layout, works: Sequence[Work | None]) -> float:
    """The sum of the squares of the matrices and tensors that will not be skipped, on all ranks.

    `works` has one for each placement. Every rank must call this, and the host waits.
    """
    placements = layout.placements
    measures = [MatrixNorms.for_member(placement.member) for placement in placements]
    gradients = [work and work.gradient for work in works]
    present = {k: _norms(measures[k], g) for k, g in enumerate(gradients) if g is not None}
    on_host = dict(zip(present, _downloaded([*present.values()], layout.device), strict=True))
    squares = []
    for index, (measure, gradient) in enumerate(zip(measures, gradients, strict=True)):
        norms = measure.of_missing_gradient().flatten() if gradient is None else on_host[index]
        if gradient is not None and math.inf in norms.tolist():
            norms = norms.where(~norms.isinf(), measure.without_overflow(gradient).flatten())
        # A replica that does not count reports only an inf or a NaN, which survive the 0.
        counts = placements[index].member.share is not None or placements[index].is_first_copy
        squares.append(norms.square() * counts)
    for comm in layout.comms:
        on_axis = [k for k in range(layout.shared) if comm in placements[k].mesh.comms]
        parts = [squares[k] for k in on_axis]
        totals = comm.all_reduce(torch.cat(parts).to(control_device(comm))).cpu()
        for k, total in zip(on_axis, totals.split_with_sizes([*map(len, parts)]), strict=True):
            squares[k] = total
    return float(torch.cat(squares).nan_to_num(0.0, 0.0).sum())


def _norms(measure: MatrixNorms, gradient: Tensor) -> Tensor:
    if not isinstance(gradient, OffloadedGradient):
        return measure(gradient)
    # Its matrices may have been cut otherwise when it left.
    host = gradient.host
    return host.norms() if host.measure == measure else measure(host.fetched())


def _downloaded(norms: Sequence[Tensor], device: torch.device) -> Sequence[Tensor]:
    """In float64, with one copy."""
    if not norms:
        return []
    flat = [each.flatten().to(device) for each in norms]
    return torch.cat(flat).cpu().double().split_with_sizes([*map(len, flat)])
