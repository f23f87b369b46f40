"""What a rule is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor

from polarmesh.ortho.api import orthogonalize
from polarmesh.ortho.schedule import Schedule

State = dict[str, Tensor]


class Settings(NamedTuple):
    """One group's values for one step. Schedulers change them between steps."""

    lr: float | Tensor
    weight_decay: float
    momentum: float
    nesterov: bool
    eps: float
    adamw_betas: tuple[float, float]
    adamw_eps: float
    schedule: Schedule
    adjust_lr_fn: str | None
    rules: tuple["Rule | None", "Rule"]


@dataclass(frozen=True)
class StateSpec:
    """One tensor of a rule's state. It starts as zeros."""

    extent: Literal["weight", "scalar"] = "weight"


@dataclass(frozen=True)
class Context:
    """What a stage is told about this step."""

    options: Settings
    lr: float | Tensor
    factor: float = 1.0
    """The `adjust_lr_fn` of the whole matrix's shape."""
    orthogonalize: Callable[[Tensor], Tensor] = orthogonalize
    """For `transform`: Newton-Schulz, with the group's schedule."""


class Rule:
    """The maths of an update, in three stages. Each may change `state` in place.

    Skipping, weight decay, loss scaling and the residual of 16-bit weights are not a rule's job.
    """

    name: ClassVar[str]
    on_matrices: ClassVar[bool] = True
    """False for an elementwise rule, which takes any tensor and has no `transform`."""
    state: Mapping[str, StateSpec] = {}
    kernels: ClassVar[str | None] = None
    """Its Triton form: a module of `polarmesh.kernels.rules`."""

    def __init_subclass__(cls) -> None:
        # A faster form is the twin of one class's maths, and would ignore a subclass's.
        if vars(cls).keys() & {"direction", "accumulate", "transform", "apply", "state"}:
            for name in {"kernels", "preview"} - vars(cls).keys():
                setattr(cls, name, None)

    def direction(self, gradient: Tensor, state: State, context: Context) -> Tensor:
        """Elementwise, on any part of the gradient: what to transform."""
        return gradient

    def transform(self, direction: Tensor, state: State, context: Context) -> Tensor:
        """On a (count, outputs, inputs) batch of whole matrices: the update."""
        return context.orthogonalize(direction)

    def apply(self, update: Tensor, state: State, context: Context) -> Tensor:
        """Elementwise, on any part of the update: what to subtract from the weights."""
        return update.mul_(context.lr * context.factor)

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """What the Triton form needs of the group's options."""
        return ()
