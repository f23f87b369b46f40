"""The norm of all gradients, which clipping needs before the first bucket has arrived."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from polarmesh.comm.control import control_device
from polarmesh.optim.offload.norms import MatrixNorms
from polarmesh.optim.offload.offloaded_gradient import OffloadedGradient
from polarmesh.optim.planning.placement import Layout
from polarmesh.optim.state.members import Member
from polarmesh.optim.tensors.dtensors import local


def finite_squares(layout: Layout, given: Mapping[int, Tensor | None] | None) -> float:
    """The sum of the squares of the matrices and tensors that will not be skipped, on all ranks.

    Unless gradients are `given`, by their placements' indices, it takes `.grad`. Every rank must
    call this, and the host waits.
    """
    placements = layout.placements
    measures = [MatrixNorms.for_member(placement.member) for placement in placements]
    gradients = [
        _kept_gradient(placement.member) if given is None else given.get(index)
        for index, placement in enumerate(placements)
    ]
    parts = [
        _norms(measure, gradient, layout.device)
        for measure, gradient in zip(measures, gradients, strict=True)
    ]
    # The link idles while this runs, so all norms come in one copy and are worked on together.
    norms = torch.cat([part.flatten().to(layout.device) for part in parts]).cpu().double()
    sizes = torch.tensor([part.numel() for part in parts], device="cpu")
    owners = torch.repeat_interleave(sizes)
    for index in set(owners[norms.isinf()].tolist()):
        rows = owners == index
        exact = measures[index].without_overflow(gradients[index]).flatten()
        norms[rows] = exact.where(norms[rows].isinf(), norms[rows])

    def by_row(flags: Iterable[bool]) -> Tensor:
        return torch.tensor([*flags], device="cpu")[owners]

    # A replica that does not count reports only an inf or a NaN, which survive the 0.
    squares = norms.square() * by_row(bool(p.member.share) or p.is_first_copy for p in placements)
    for comm in layout.comms:
        rows = by_row(comm in placement.mesh.comms for placement in placements)
        squares[rows] = comm.all_reduce(squares[rows].to(control_device(comm))).cpu()
    return float(squares.nan_to_num(0.0, 0.0).sum())


def _kept_gradient(member: Member) -> Tensor | None:
    if (gradient := member.parameter.grad) is None:
        return None
    return local(gradient) if member.share is None else gradient[member.share.rows]


def _norms(measure: MatrixNorms, gradient: Tensor | None, device: torch.device) -> Tensor:
    if gradient is None:
        return measure.of_missing_gradient(device)
    if not isinstance(gradient, OffloadedGradient):
        return measure(gradient)
    # Its matrices may have been cut otherwise when it left.
    host = gradient.host
    return host.norms() if host.measure == measure else measure(host.fetched())
