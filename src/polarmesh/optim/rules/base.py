"""What a rule is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

from torch import Tensor

from polarmesh.optim import options
from polarmesh.optim.options import Option
from polarmesh.ortho.api import orthogonalize
from polarmesh.ortho.schedule import Schedule

State = dict[str, Tensor]
Extent = Literal["weight", "output", "input", "long_side", "scalar"]
AdjustLr = str | Callable[[int, int], float] | None

_STAGES = {"direction", "accumulate", "transform", "apply", "state", "selects", "on_matrices"}


class Settings(NamedTuple):
    """One group's options for one step. Schedulers change them between steps.

    A field that is annotated with an `Option` is a group option, and an argument of `Muon`.
    """

    lr: Annotated[float | Tensor, Option(options.not_negative, replans=False)]
    """The group's, multiplied by `lr_scale` already."""
    weight_decay: Annotated[float, Option(options.not_negative, replans=False)]
    momentum: Annotated[float, Option(options.below_one, replans=False)]
    nesterov: Annotated[bool, Option(options.flag_or_bit, replans=False)]
    eps: Annotated[float, Option(options.not_negative, replans=False)]
    adamw_betas: Annotated[tuple[float, float], Option(options.two_betas, replans=False)]
    adamw_eps: Annotated[float, Option(options.not_negative, replans=False)]
    schedule: Annotated[Schedule, Option(lambda _, text: text)]
    """What `schedule`, `ns_coefficients` and `ns_steps` come to."""
    adjust_lr_fn: Annotated[AdjustLr, Option(options.adjustment)]
    cautious_decay: Annotated[bool, Option(options.flag, if_unsaved=False)]
    state_bits: Annotated[
        int | None, Option(options.state_width, if_unsaved=None, kept_if_set=True)
    ]
    lr_scale: Annotated[float, Option(options.not_negative, replans=False, if_unsaved=1.0)]
    rules: tuple["Rule | None", "Rule"]
    """For matrices, if they have one of their own, and for the other tensors."""


@dataclass(frozen=True)
class StateSpec:
    """One tensor of a rule's state. It starts as zeros.

    Args:
        extent: "weight" for a value for each weight. For each matrix: "output", "input" or
            "long_side" for one along that side, or "scalar" for one in all.
        squares: whether it is a mean of squares, which `state_bits` must keep over a wide range.
    """

    extent: Extent = "weight"
    squares: bool = False

    def __post_init__(self) -> None:
        if self.extent not in get_args(Extent):
            raise ValueError(f"extent is {self.extent!r}; pass one of {get_args(Extent)}")

    def shape_for(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Its shape for one matrix, against which it broadcasts."""
        side = self.extent
        if side == "long_side":
            side = "output" if outputs >= inputs else "input"
        shapes = {"weight": (outputs, inputs), "output": (outputs, 1), "input": (1, inputs)}
        return shapes.get(side, (1, 1))


@dataclass(frozen=True)
class Context:
    """What a rule's stage is told about this step."""

    options: Settings
    """The group's, such as `momentum` and `nesterov`."""
    lr: float | Tensor
    factor: float = 1.0
    """The `adjust_lr_fn` of the whole matrix's shape."""
    orthogonalize: Callable[[Tensor], Tensor] = orthogonalize
    """For `transform`: Newton-Schulz, with the group's schedule."""
    weights: Tensor | None = None
    """For `transform`, if the rule `reads_weights`: the whole matrices."""
    selected: Tensor | None = None
    """For `direction`, if the rule `selects`: which entries it did, once that is known."""


class Traits(NamedTuple):
    """What is known of a built-in rule, and makes it faster. The defaults are safe for any rule."""

    triton_form: str | None = None
    """Its module in `polarmesh.kernels.rules`. The torch stages are then that form's twin."""
    keeps_inputs: bool = False
    """No stage spoils `.grad` or state through its argument, so none needs a copy or a check."""
    keeps_keys: bool = False
    """No stage moves a tensor of the state to another key, so a CPU may write state in place."""
    scale_invariant: bool = False
    """`transform` begins by orthogonalising, so its input may travel normalised, in 16 bits."""
    has_moments: bool = False
    """Its state is a gradient's mean and mean square. A narrow mean is stored relative to that."""


BUILT_IN_TRAITS = Traits(keeps_inputs=True, keeps_keys=True, scale_invariant=True)


class Rule:
    """The maths of an update, in three stages. Subclass it, and override those that you need.

    A stage may change `state`, in place or by assigning to it. `direction` and `apply` see the
    state that has the weights' shape, and `transform` sees the rest. They may be called more than
    once in a step, on copies. Skipping, weight decay, loss scaling, sharding and the residual of
    16-bit weights are not a rule's job.
    """

    name: ClassVar[str] = "rule"
    """In `plan()` and in saved state. By default, the class's in lower case."""
    state: Mapping[str, StateSpec] = {}
    on_matrices: ClassVar[bool] = True
    """False for an elementwise rule, which takes any tensor and has no `transform`."""
    options: Mapping[str, Any] = {}
    """Group options of its own, with their defaults. `context.options` has the group's values."""
    reads_weights: ClassVar[bool] = False
    """Whether `transform` needs `context.weights`, which then travel with the direction."""
    decays: ClassVar[bool] = True
    """Whether `weight_decay` applies."""
    traits: ClassVar[Traits] = Traits()
    """What the executors may take for granted. A subclass that changes the maths has none."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()
        # A faster form is the twin of one class's maths. It would ignore a subclass or a mixin.
        for name, nothing in ("traits", Traits()), ("preview", None):
            twin = next((base for base in cls.__mro__ if name in vars(base)), cls)
            if any(getattr(cls, key, None) is not getattr(twin, key, None) for key in _STAGES):
                setattr(cls, name, nothing)

    def direction(self, gradient: Tensor, state: State, context: Context) -> Tensor:
        """Elementwise, on any part of the gradient: what to transform."""
        return gradient

    def transform(self, direction: Tensor, state: State, context: Context) -> Tensor:
        """On a (count, outputs, inputs) batch of whole matrices: each one's update."""
        return context.orthogonalize(direction)

    def apply(self, update: Tensor, state: State, context: Context) -> Tensor:
        """Elementwise, on any part of the update: what to subtract from the weights."""
        return update * (context.lr * context.factor)

    def selects(self, outputs: int, inputs: int) -> tuple[int, int] | None:
        """(axis, count), if only that many slices are transformed: the largest in L1 norm."""
        return None

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """What the Triton form needs of the group's options and the rule's own."""
        return ()


def has_transform(rule: Rule) -> bool:
    """Whether it does more to a whole matrix than orthogonalise it."""
    return type(rule).transform is not Rule.transform


def checked_beta(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0.0 <= float(value) < 1.0:
        raise ValueError(f"{name} is {value!r}; pass a number from 0 to below 1")
    return float(value)
