"""Lends wide copies of narrow state, so that no caller sees how it is encoded."""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from polarmesh.kernels.runtime.narrow import PERIOD
from polarmesh.optim.rules.base import State
from polarmesh.optim.state.encodings import Encoded, rows_of, slices_of
from polarmesh.optim.state.tensors import Work, encoded_state
from polarmesh.optim.tensors.dtensors import local


def widen(work: Work) -> Work:
    """The same work with its narrow state decoded. `finish` encodes it again."""
    if work.member.bits == 32 or work.encoded is not None or work.gradient is None:
        return work
    encoded = encoded_state(work.member, work.state, work.weights)
    wide = {key: tensor.decoded() for key, tensor in encoded.items()}
    return work._replace(state=work.state | wide, encoded=encoded)


def finish(work: Work) -> None:
    """Write back what was a copy."""
    for key, tensor in (work.encoded or {}).items():
        tensor.encode(work.state[key], work.state["roundings"])
    if work.original is not None:
        work.original.copy_(work.weights)


@contextlib.contextmanager
def widened(works: Sequence[Work]) -> Iterator[list[Work]]:
    wide = [widen(work) for work in works]
    yield wide
    for before, after in zip(works, wide, strict=True):
        if after is not before:
            finish(after._replace(original=None))


def wide_slices(work: Work) -> Iterator[Work]:
    """Under an elementwise rule: parts to step in turn, so that little is wide at a time."""
    slices = [*slices_of(work.weights)]
    if work.member.bits == 32 or len(slices) < 2:
        with widened([work]) as (wide,):
            yield wide
        return
    assert work.gradient is not None
    encoded = encoded_state(work.member, work.state, work.weights)
    small = work.rule.state.keys() - encoded.keys()
    for rows in slices:
        state = work.state | {key: tensor.read(rows) for key, tensor in encoded.items()}
        if rows is not slices[-1]:  # Each part starts from the same small state, such as a count.
            state |= {key: state[key].clone() for key in small}
        weights, gradient = rows_of(work.weights, rows), rows_of(work.gradient, rows)
        yield work._replace(weights=weights, gradient=gradient, state=state)
        for key, tensor in encoded.items():
            tensor.write(rows, state[key], work.state["roundings"])


@contextlib.contextmanager
def wide_residual(state: State, weights: Tensor) -> Iterator[Tensor]:
    """The residual of these weights, to change between steps."""
    stored = local(state["residual"])
    if stored.itemsize >= 4 and stored.device == weights.device:
        yield stored
        return
    encoded = Encoded(stored, "residual", weights)
    yield (wide := encoded.decoded())
    encoded.encode(wide, state.get("roundings"))


def count_step(work: Work, stop: Tensor | None) -> None:
    """Count a step for the dither, with or without a gradient, so that all ranks count alike."""
    if (count := work.state.get("roundings")) is not None:
        count.add_(1 if stop is None else stop.reshape(()).to(count.device) == 0).fmod_(PERIOD)
