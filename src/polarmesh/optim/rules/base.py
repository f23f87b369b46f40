"""What a rule is."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from polarmesh.kernels.runtime.formulas import Formulas
from polarmesh.optim import options
from polarmesh.optim.options import Option
from polarmesh.ortho.api import orthogonalize
from polarmesh.ortho.schedule import Schedule

State = dict[str, Tensor]
Extent = Literal["weight", "output", "input", "long_side", "scalar", "sum"]
Side = Literal["output", "input", "short_side", "long_side"]
Factors = tuple[Tensor | float, Tensor | float]
AdjustLr = str | Callable[[int, int], float] | None

READ_IN_EACH_STEP = "step", "rule_options", "formula_numbers"
"""The fields of `Settings` that only a user's stages read, and no plan."""

_DIRECTION = "direction", "accumulate", "on_matrices"
_STAGES = *_DIRECTION, "transform", "apply", "selects"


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
    hyperball: Annotated[bool, Option(options.flag, if_unsaved=False)]
    state_bits: Annotated[
        int | None, Option(options.state_width, if_unsaved=None, kept_if_set=True)
    ]
    lr_scale: Annotated[float, Option(options.not_negative, replans=False, if_unsaved=1.0)]
    rules: tuple["Rule | None", "Rule"]
    """For matrices, if they have one of their own, and for the other tensors."""
    step: int = 0
    rule_options: Mapping[str, Any] = {}
    """The group's values of what a user's rule declares in `options`. They are attributes too."""
    traced_formulas: Formulas = Formulas()
    """Those of a user's elementwise stages that the kernels can run in this step."""
    formula_numbers: tuple[float, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name not in self.rule_options:
            raise AttributeError(
                f"there is no option {name!r}; declare it in the rule's `options`, with a default"
            )
        return self.rule_options[name]


@dataclass(frozen=True)
class StateSpec:
    """One tensor of a rule's state. It starts as zeros.

    Args:
        extent: "weight" for a value for each weight. For each matrix: "output", "input" or
            "long_side" for one along that side, or "scalar" for one in all. "sum" for one beside
            each of the rule's `Sums`. Or any shape, such as ("output", "output") or (16, "input"):
            that state stays on the rank which transforms the matrix, and never travels.
        squares: whether it is a mean of squares, which `state_bits` must keep over a wide range.
    """

    extent: Extent | tuple[Side | int, ...] = "weight"
    squares: bool = False

    def __post_init__(self) -> None:
        sides = self.extent if isinstance(self.extent, tuple) else ()
        is_shape = all(s in get_args(Side) or (type(s) is int and s > 0) for s in sides)
        if not (sides and is_shape) and self.extent not in get_args(Extent):
            raise ValueError(
                f"extent is {self.extent!r}; pass one of {get_args(Extent)}, or a tuple of "
                f"positive numbers and {get_args(Side)}"
            )

    @property
    def is_for_transform(self) -> bool:
        """Whether `transform` is the stage that sees it."""
        return self.extent not in ("weight", "sum")

    @property
    def is_on_owner(self) -> bool:
        """Whether only the rank that transforms a matrix keeps it."""
        return isinstance(self.extent, tuple)

    def shape_for(self, outputs: int, inputs: int) -> tuple[int, ...]:
        """Its shape for one matrix. A named extent's broadcasts against the matrix."""
        if isinstance(extent := self.extent, tuple):
            short, long = sorted((outputs, inputs))
            sides = {"output": outputs, "input": inputs, "short_side": short, "long_side": long}
            return tuple(side if isinstance(side, int) else sides[side] for side in extent)
        if extent == "long_side":
            extent = "output" if outputs >= inputs else "input"
        shapes = {"weight": (outputs, inputs), "output": (outputs, 1), "input": (1, inputs)}
        return shapes.get(extent, (1, 1))

    def length(self, outputs: int, inputs: int) -> int:
        """The number of its values for one matrix."""
        return math.prod(self.shape_for(outputs, inputs))


class Sums(NamedTuple):
    """Sums over whole matrices, or over each output or input, wherever their parts lie.

    Each field is a vector with one entry for each sum, of any number of matrices. X is the gradient
    in `rescale_gradient`, and what `apply` returned in `rescale_update`.
    """

    squares: Tensor
    """Of X * X."""
    dot: Tensor
    """Of X * W."""
    weight_squares: Tensor
    """Of W * W."""
    size: Tensor
    """The number of weights in each sum."""


@dataclass(frozen=True)
class Context:
    """What a rule's stage is told about this step."""

    options: Settings
    """The group's, such as `momentum` and `nesterov`, and those that the rule declares."""
    lr: float | Tensor
    factor: float | Tensor = 1.0
    """The `adjust_lr_fn` of the whole matrix's shape. Beside `Sums`, there is one for each."""
    orthogonalize: Callable[[Tensor], Tensor] = orthogonalize
    """For `transform`: Newton-Schulz, with the group's schedule."""
    weights: Tensor | None = None
    """If the rule `reads_weights`: a copy of those that the stage's tensor belongs to."""
    selected: Tensor | None = None
    """For `direction`, if the rule `selects`: which entries it did, once that is known."""

    @property
    def step(self) -> int:
        """1 in the group's first step under this rule. Steps that are skipped count too."""
        if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a CUDA graph would repeat one value of context.step; call optimizer.step() "
                "outside the graph, or count the steps in the rule's state"
            )
        return self.options.step


class Traits(NamedTuple):
    """What is known of a built-in rule, and makes it faster. The defaults are safe for any rule."""

    triton_form: str | None = None
    """Its module in `polarmesh.kernels.rules`. The torch stages are then that form's twin."""
    only_direction: bool = False
    """A subclass has changed a stage, so the form, if any, is the twin of `direction` alone."""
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

    Two further stages rescale the gradient before all three, and the update after them, by `Sums`.
    They see the state of the extent "sum".
    """

    name: ClassVar[str] = "rule"
    """In `plan()` and in saved state. By default, the class's in lower case."""
    state: Mapping[str, StateSpec] = {}
    on_matrices: ClassVar[bool] = True
    """False for an elementwise rule, which takes any tensor and has no `transform`."""
    options: Mapping[str, Any] = {}
    """Group options of its own, with their defaults. `context.options` has the group's values."""
    reads_weights: ClassVar[bool | Collection[str]] = False
    """Whether its stages get `context.weights`, or which do. To `transform` they have to travel."""
    sums_per: ClassVar[Literal["matrix", "output", "input"]] = "matrix"
    """What the rescaling stages get `Sums` for."""
    decays: ClassVar[bool] = True
    """Whether `weight_decay` applies."""
    traits: ClassVar[Traits] = Traits("gradient", only_direction=True)
    """What the executors may take for granted. A subclass loses what its changes make untrue."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()
        # A faster form is the twin of one class's maths. It would ignore a subclass or a mixin.
        if not _has_same_maths(cls, _declaring(cls, "preview")):
            setattr(cls, "preview", None)  # noqa: B010
        if not _has_same_maths(cls, twin := _declaring(cls, "traits")):
            is_kept = _has_same(cls, twin, _DIRECTION)
            cls.traits = Traits(twin.traits.triton_form if is_kept else None, True)

    def direction(self, gradient: Tensor, state: State, context: Context) -> Tensor:
        """Elementwise, on any part of the gradient: what to transform."""
        return gradient

    def transform(self, direction: Tensor, state: State, context: Context) -> Tensor:
        """On a (count, outputs, inputs) batch of whole matrices: each one's update."""
        return context.orthogonalize(direction)

    def apply(self, update: Tensor, state: State, context: Context) -> Tensor:
        """Elementwise, on any part of the update: what to subtract from the weights."""
        return update * (context.lr * context.factor)

    def rescale_gradient(self, sums: Sums, state: State, context: Context) -> Factors:
        """Elementwise, on sums of G: (a, b), for `direction` to get a * G + b * W."""
        return 1.0, 0.0

    def rescale_update(self, sums: Sums, state: State, context: Context) -> Factors:
        """Elementwise, on sums of what `apply` gave, U: (a, b), to subtract a * U + b * W."""
        return 1.0, 0.0

    def selects(self, outputs: int, inputs: int) -> tuple[int, int] | None:
        """(axis, count), if only that many slices are transformed: the largest in L1 norm."""
        return None

    def kernel_numbers(self, options: Settings) -> tuple[float, ...]:
        """What the Triton form needs of the group's options and the rule's own."""
        return ()


def _declaring(cls: type[Rule], name: str) -> type[Rule]:
    return next((base for base in cls.__mro__ if name in vars(base)), cls)


def _has_same(cls: type[Rule], twin: type[Rule], names: Collection[str]) -> bool:
    return all(getattr(cls, name, None) is getattr(twin, name, None) for name in names)


def _has_same_maths(cls: type[Rule], twin: type[Rule]) -> bool:
    """The rescaling stages and their state do not count, since every form runs between them."""
    states = [
        [item for item in state.items() if getattr(item[1], "extent", None) != "sum"]
        if isinstance(state, Mapping)
        else state
        for state in (cls.state, twin.state)
    ]
    return states[0] == states[1] and _has_same(cls, twin, _STAGES)


def overrides(rule: Rule, stage: str) -> bool:
    return getattr(type(rule), stage) is not getattr(Rule, stage)


def has_transform(rule: Rule) -> bool:
    """Whether it does more to a whole matrix than orthogonalise it."""
    return overrides(rule, "transform")


def reads_weights(rule: Rule, stage: str) -> bool:
    stages = rule.reads_weights
    is_wanted = stage in stages if isinstance(stages, Collection) else bool(stages)
    return is_wanted and overrides(rule, stage)


def has_triton_direction(rule: Rule) -> bool:
    """Whether the kernels can run its direction, or all of an elementwise rule."""
    if rule.traits.triton_form in (None, "gradient"):
        return rule.traits.triton_form is not None
    # The kernels take the first tensor for the momentum. Beside squares, it has another encoding.
    large = [(key, spec) for key, spec in rule.state.items() if spec.extent == "weight"]
    has_momentum = rule.on_matrices and bool(large) and large[0][0] == "momentum_buffer"
    return not rule.traits.only_direction or (has_momentum and not any(s.squares for _, s in large))


def sum_spec(rule: Rule) -> StateSpec:
    """What the extent "sum" comes to."""
    return StateSpec("scalar" if rule.sums_per == "matrix" else rule.sums_per)


def checked_beta(name: str, value: object) -> float:
    if not isinstance(value, Real) or not 0.0 <= float(value) < 1.0:
        raise ValueError(f"{name} is {value!r}; pass a number from 0 to below 1")
    return float(value)
