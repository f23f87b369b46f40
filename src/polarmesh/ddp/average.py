"""Gradient averaging in one call, after backward."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.comm.agreement import fingerprint
from polarmesh.comm.control import gather_integers
from polarmesh.ddp.checks import check_communicator, check_same, check_tensor
from polarmesh.ddp.packing import apply_flat, gradient_dtype, real
from polarmesh.ddp.sparse import sparse_mean

# The form of a gradient is one of these or, for a sparse one, its number of sparse dimensions.
_ABSENT, _DENSE = -2, -1


def average_gradients(parameters: Iterable[Tensor] | Tensor, comm: Communicator) -> None:
    """Replace each parameter's gradient with its mean over the ranks, the same bits on each.

    Every rank calls this after backward, with the same parameters in the same order. A missing
    gradient counts as zero, and one that is missing on every rank stays None. Dense gradients are
    changed in place; one that is sparse wherever it exists stays sparse. The weights are left
    alone, so they must have been equal from the start.

    Raises:
        CommunicationError: on every rank, if the parameters differ in number, shape or dtype.
    """
    check_communicator(comm)
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    if not isinstance(given, Iterable):
        raise TypeError(f"parameters is a {type(given).__name__}. Pass model.parameters().")
    unique = list({id(parameter): parameter for parameter in given}.values())
    if not unique:
        raise ValueError(
            "parameters is empty. A generator is spent after one use: call model.parameters() anew."
        )
    for index, parameter in enumerate(unique):
        if not isinstance(parameter, Tensor):
            raise TypeError(
                f"parameter {index} is a {type(parameter).__name__}. Pass model.parameters()."
            )
        check_tensor(f"parameter {index}", parameter, comm)
    if comm.size > 1:
        average(unique, comm)


@torch.no_grad()
def average(parameters: Sequence[Tensor], comm: Communicator) -> None:
    dense = []
    for parameter, forms in zip(parameters, _forms_on_all_ranks(parameters, comm), strict=True):
        forms.discard(_ABSENT)
        if not forms:
            continue
        if len(forms) == 1 and _DENSE not in forms:
            parameter.grad = sparse_mean(parameter, forms.pop(), comm)
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=gradient_dtype(parameter))
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        elif parameter.grad.is_conj():
            parameter.grad = parameter.grad.resolve_conj()
        dense.append(real(parameter.grad))
    apply_flat(dense, lambda flat: comm.all_reduce(flat, op="avg"))


def _forms_on_all_ranks(parameters: Sequence[Tensor], comm: Communicator) -> list[set[int]]:
    """One exchange of two hashes shows that the ranks agree, as they nearly always do."""
    forms = [_form(parameter.grad) for parameter in parameters]
    kinds = [(tuple(p.shape), gradient_dtype(p), p.device.type) for p in parameters]
    hashes = gather_integers(comm, [fingerprint(kinds), fingerprint(forms)])
    if all(row == hashes[0] for row in hashes):
        return [{form} for form in forms]
    if any(row[0] != hashes[0][0] for row in hashes):
        line = "parameter {} of shape {}, {}, on {}"
        check_same(comm, [line.format(index, *kind) for index, kind in enumerate(kinds)])
    return [set(column) for column in zip(*gather_integers(comm, forms), strict=True)]


def _form(gradient: Tensor | None) -> int:
    if gradient is None:
        return _ABSENT
    return gradient.sparse_dim() if gradient.is_sparse else _DENSE
