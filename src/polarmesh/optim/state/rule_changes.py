"""Gives a parameter fresh state when its rule has changed."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from polarmesh.optim.groups import Group
from polarmesh.optim.rules.base import State
from polarmesh.optim.rules.hyperball import RADIUS
from polarmesh.optim.state.members import members_of


class StateRules:
    """Remembers the rule that made each parameter's state.

    Two rules may keep different things under one key, as Lion and AdamW do under "exp_avg".
    """

    def __init__(self, groups: Sequence[Group] = ()) -> None:
        self._rules = {member.parameter: member.rule for member in members_of(groups)}

    def fresh_states(
        self, groups: Sequence[Group], states: Mapping[Tensor, State]
    ) -> dict[Tensor, State]:
        """For each parameter with another rule by now, the state that belongs to neither rule.

        A matrix that has left its hyperball loses the radius, or it would jump back to that later.
        """
        fresh = {}
        for member in members_of(groups):
            old, new = self._rules.get(member.parameter, member.rule), member.rule
            is_same = type(old) is type(new) and old.state == new.state
            state = states.get(member.parameter, {})
            stale = set() if is_same else {*old.state, *new.state}
            if RADIUS in state and not member.hyperball:
                stale.add(RADIUS)
            if state and stale:
                fresh[member.parameter] = {k: v for k, v in state.items() if k not in stale}
        return fresh

    def update(self, groups: Sequence[Group]) -> None:
        """Parameters that have left the groups are kept in mind, since their state stays too."""
        self._rules |= StateRules(groups)._rules
