"""Calls a user's stage, and explains what it has asked for that belongs in another stage."""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from polarmesh.optim.rules.base import Context, Factors, Rule, State, Sums

_EXTENTS = {
    "direction": "'weight'",
    "apply": "'weight'",
    "transform": "'output', 'input', 'scalar' or a shape such as ('output', 'input')",
    "rescale_gradient": "'sum'",
    "rescale_update": "'sum'",
}
_SEEN_BY = {"weight": "direction and apply", "sum": "rescale_gradient and rescale_update"}


def run_stage(rule: Rule, stage: str, value: Tensor, state: State, context: Context) -> Tensor:
    """Run `direction`, `transform` or `apply`. The stage may write to `value`."""
    result = _call(rule, stage, value, state, context)
    if not isinstance(result, Tensor) or result.shape != value.shape:
        found = tuple(result.shape) if isinstance(result, Tensor) else result
        raise ValueError(
            f"{type(rule).__name__}.{stage} was given {tuple(value.shape)} and returned {found}; "
            "return a tensor of the shape that it is given"
        )
    return result


def run_rescaling(rule: Rule, stage: str, sums: Sums, state: State, context: Context) -> Factors:
    result = _call(rule, stage, sums, state, context)
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not is_pair or not all(isinstance(f, Real) or _fits(f, sums.size.shape) for f in result):
        raise ValueError(
            f"{type(rule).__name__}.{stage} must return two factors, and each must be a number or "
            f"have the sums' shape, {tuple(sums.size.shape)}; for no change, return 1.0, 0.0"
        )
    return result[0], result[1]


class _StageState(dict[str, Tensor]):
    """The state that one stage sees."""

    rule: Rule
    stage: str

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(_misplaced(self.rule, self.stage, key, "read"))


def _call(rule: Rule, stage: str, argument: object, state: State, context: Context) -> Any:
    name, seen = f"{type(rule).__name__}.{stage}", _StageState(state)
    seen.rule, seen.stage = rule, stage
    if stage != "transform":
        context = replace(context, orthogonalize=partial(_refuse_orthogonalize, name))
    try:
        result = getattr(rule, stage)(argument, seen, context)
    except (TypeError, AttributeError) as error:
        if context.weights is not None or "NoneType" not in str(error):
            raise
        fix = f"set reads_weights = True in the class, or list {stage!r} there"
        if isinstance(argument, Sums):
            fix = "use sums.weight_squares and sums.dot, or read them in another stage"
        raise type(error)(f"{name}: {error}. If it needs context.weights, {fix}") from error
    except RuntimeError as error:
        if "size of tensor" in str(error) or "broadcast" in str(error):
            shapes = {key: tuple(value.shape) for key, value in state.items()}
            error.add_note(f"{name} sees state of the extent {_EXTENTS[stage]}, here as {shapes}.")
        raise
    for key, value in seen.items():
        if key not in state:
            raise ValueError(_misplaced(rule, stage, key, "made"))
        if value is not state[key] and not _fits(value, state[key].shape):
            found = tuple(value.shape) if isinstance(value, Tensor) else value
            raise ValueError(
                f"{name} set state[{key!r}] to {found}, and its extent "
                f"{rule.state[key].extent!r} needs a tensor of {tuple(state[key].shape)} here; "
                "assign that shape, or declare another extent"
            )
    state.update(seen)
    return result


def _fits(value: object, shape: torch.Size) -> bool:
    if not isinstance(value, Tensor) or value.ndim > len(shape):
        return False
    return all(n in (1, m) for n, m in zip(value.shape[::-1], shape[::-1], strict=False))


def _misplaced(rule: Rule, stage: str, key: str, verb: str) -> str:
    start = f"{type(rule).__name__}.{stage} {verb} state[{key!r}]"
    if (spec := rule.state.get(key)) is None:
        return f"{start}; declare it in the class's `state`, with the extent {_EXTENTS[stage]}"
    stages = "transform" if spec.is_for_transform else _SEEN_BY[str(spec.extent)]
    return (
        f"{start}, and state of the extent {spec.extent!r} belongs in {stages}; use it there, or "
        f"give it the extent {_EXTENTS[stage]}"
    )


def _refuse_orthogonalize(name: str, _: Tensor) -> NoReturn:
    raise ValueError(
        f"{name} called context.orthogonalize, which needs whole matrices; call it in transform"
    )
