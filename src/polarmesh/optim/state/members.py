"""The optimizer's parameters, each with its rule, and what one step is given."""

from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple

from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.optim import options
from polarmesh.optim.cut import Cut, recorded_cuts
from polarmesh.optim.groups import Group, rules_of
from polarmesh.optim.options import Option
from polarmesh.optim.rules.base import Rule, Settings, State

PATIENCE = 100
"""A parameter with no gradient stays in a step's plan this many steps, as experts come and go."""


class Share(NamedTuple):
    """With `shard_state`: rank r keeps the state of `parameter[bounds[r] : bounds[r + 1]]`."""

    bounds: tuple[int, ...]
    rank: int

    @property
    def own(self) -> slice:
        return slice(self.bounds[self.rank], self.bounds[self.rank + 1])

    @property
    def length(self) -> int:
        return self.bounds[self.rank + 1] - self.bounds[self.rank]


class Member(NamedTuple):
    """One parameter of the optimizer."""

    parameter: Tensor
    group: int
    position: int
    given_name: str | None
    cut: Cut | None
    """None under an elementwise rule."""
    rule: Rule
    bits: int
    share: Share | None = None

    @property
    def name(self) -> str:
        return self.given_name or f"group{self.group}.param{self.position}"


class Scaling(NamedTuple):
    """What GradScaler, clipping and the other ranks add to a step. Nobody has to wait for it."""

    scale: Tensor | None = None
    """What the gradients are divided by."""
    overflowed: Tensor | None = None
    """Not 0 to skip the whole step."""


class Options(NamedTuple):
    """The whole optimizer's options, as opposed to a group's.

    A field that is annotated with an `Option` is an argument and an attribute of `Muon`.
    """

    backend: Annotated[str, Option(options.backend_name)] = "auto"
    comm: Annotated[Communicator | None, Option(options.communicator_or_none)] = None
    buffer_mib: Annotated[float | None, Option(options.positive_or_none(finite=True))] = None
    wire_bits: Annotated[int, Option(options.wire_width)] = 16
    shard_state: Annotated[bool, Option(options.flag)] = False
    max_grad_norm: Annotated[
        float | None, Option(options.positive_or_none(finite=False), kept_if_set=True)
    ] = None
    track_stats: Annotated[bool, Option(options.flag)] = False
    fused_unscale: Annotated[bool | None, Option(options.flag_or_none)] = None
    owners_only: bool = False
    """Whether only the owners' parts of a gradient are read, as after a `GradientAverager`."""

    @property
    def wants_norms(self) -> bool:
        return self.max_grad_norm is not None or self.track_stats


OPTIMIZER_OPTIONS = options.options_of(Options)


class Request(NamedTuple):
    """All that one step is given."""

    groups: Sequence[Group]
    states: Mapping[Tensor, State]
    settings: Sequence[Settings]
    scaling: Scaling
    options: Options


def members_of(groups: Sequence[Group]) -> list[Member]:
    """Each has a name of its own: one that is taken gains the parameter's place in the groups."""
    members: dict[str, Member] = {}
    for index, group in enumerate(groups):
        for member in members_in(index, group):
            name = member.name
            if name in members:
                name += f" (group{index}.param{member.position})"
                member = member._replace(given_name=name)
            members[name] = member
    return list(members.values())


def members_in(index: int, group: Group) -> list[Member]:
    params, names = group["params"], group.get("param_names", ())
    nothing: Sequence[None] = [None] * len(params)
    on_matrices, other = rules_of(group)
    bits = options.state_width("state_bits", group["state_bits"])
    cuts = recorded_cuts(group["cuts"], params) if on_matrices else nothing
    rows = zip(params, names if len(names) == len(params) else nothing, cuts, strict=True)
    return [
        Member(param, index, k, name, cut, (cut and on_matrices) or other, bits)
        for k, (param, name, cut) in enumerate(rows)
    ]
