"""The optimizer's parameters, each with its rule."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from polarmesh.optim import options
from polarmesh.optim.cut import Cut, recorded_cuts
from polarmesh.optim.groups import Group, rules_of
from polarmesh.optim.rules import hyperball
from polarmesh.optim.rules.base import Rule, StateSpec, overrides, sum_spec
from polarmesh.optim.state.fixed_owners import FixedOwners, fixed_owners


class Share(NamedTuple):
    """A replica's division by `shard_state`: rank r has rows `bounds[r]` to `bounds[r + 1]`."""

    bounds: tuple[int, ...]
    rank: int

    @property
    def rows(self) -> slice:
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
    offloaded: bool = False
    """Whether the state that has a value for each weight rests in host memory."""
    hyperball: bool = False
    owners: FixedOwners | None = None
    """For a DTensor whose rule keeps state on the owners of its matrices."""

    @property
    def name(self) -> str:
        return self.given_name or f"group{self.group}.param{self.position}"

    @property
    def specs(self) -> Mapping[str, StateSpec]:
        """The rule's state and Hyperball's, with each extent as it lies against a matrix."""
        specs = self.rule.state.items()
        found = {key: sum_spec(self.rule) if s.extent == "sum" else s for key, s in specs}
        return found | hyperball.STATE if self.hyperball else found

    @property
    def rescales_gradient(self) -> bool:
        return overrides(self.rule, "rescale_gradient")

    @property
    def keeps_update(self) -> bool:
        """Whether the weights wait for sums over the whole update."""
        return self.hyperball or overrides(self.rule, "rescale_update")

    @property
    def takes_sums(self) -> bool:
        return self.keeps_update or self.rescales_gradient


def parameters_of(groups: Sequence[Group]) -> list[Tensor]:
    return [parameter for group in groups for parameter in group["params"]]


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
    owners = fixed_owners(index, on_matrices, params, cuts) if on_matrices else nothing
    return [
        Member(
            *(param, index, k, name, cut, (cut and on_matrices) or other),
            # With its residual, 16-bit state takes as much as AdamW's does for 16-bit weights.
            bits=bits or (16 if param.itemsize < 4 else 32),
            hyperball=bool(cut and group["hyperball"]),
            owners=owners[k],
        )
        for k, (param, name, cut) in enumerate(rows)
    ]
