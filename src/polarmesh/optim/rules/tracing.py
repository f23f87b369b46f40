"""Finds the formulas of a user's elementwise stages, so that the kernels can run them.

A stage is called on symbols in every step, since it may work out its numbers in plain Python.
"""

import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from polarmesh.kernels.runtime.formulas import MAX_NUMBERS, MAX_STATES, Formula, Formulas
from polarmesh.optim.rules.base import (
    Context,
    Rule,
    Settings,
    has_triton_direction,
    overrides,
    reads_weights,
)
from polarmesh.optim.rules.symbols import NoFormula, Recording, Symbol

# Each new formula is planned and compiled, so a stage that keeps changing is faster in torch.
_MOST_CHANGES = 8


class Tracer:
    """It remembers how often each group's formulas have changed, and what it has warned of."""

    def __init__(self) -> None:
        self._last: dict[tuple[int, type[Rule]], Formulas] = {}
        self._changes: Counter[tuple[int, type[Rule]]] = Counter()
        self._warned: set[str] = set()

    def with_formulas(
        self, settings: Sequence[Settings], groups: Sequence[Mapping[str, Any]], backend: str
    ) -> list[Settings]:
        completed = list(settings)
        for index, group in enumerate(groups):
            # A built-in rule is held as text.
            if not isinstance(rule := group["rule"], Rule) or backend == "torch":
                continue
            key, numbers = (index, type(rule)), list[float]()
            may_fuse = backend == "triton" or any(param.is_cuda for param in group["params"][:1])
            if not may_fuse or self._changes[key] > _MOST_CHANGES:
                continue
            formulas = self._formulas(rule, settings[index], numbers)
            self._changes[key] += self._last.get(key, formulas) != formulas
            self._last[key] = formulas
            if self._changes[key] > _MOST_CHANGES:
                self._warn(type(rule).__name__, "other operations from step to step")
                continue
            completed[index] = settings[index]._replace(
                traced_formulas=formulas, formula_numbers=tuple(numbers)
            )
        return completed

    def _formulas(self, rule: Rule, settings: Settings, numbers: list[float]) -> Formulas:
        """Those of the stages that have no Triton form. What they read is added to `numbers`."""
        direction = apply = None
        if not has_triton_direction(rule):
            stages = ["direction"] if rule.on_matrices else ["direction", "apply"]
            if (direction := self._trace(rule, stages, settings, numbers)) is None:
                return Formulas()
        if rule.on_matrices and rule.traits.only_direction and overrides(rule, "apply"):
            apply = self._trace(rule, ["apply"], settings, numbers)
        return Formulas(direction, apply)

    def _trace(
        self, rule: Rule, stages: Sequence[str], settings: Settings, numbers: list[float]
    ) -> Formula | None:
        recording, formula = Recording([*numbers]), None
        try:
            formula = _record(rule, stages, settings, recording)
        except NoFormula as error:
            recording.refusal = recording.refusal or str(error)
        except Exception:
            pass  # The stage will run in torch, where a real error is raised and explained.
        if formula and any(symbol() is not None for symbol in recording.symbols):
            recording.refusal = recording.refusal or "a tensor that it keeps outside `state`"
        if recording.refusal:
            self._warn(f"{type(rule).__name__}.{' or '.join(stages)}", recording.refusal)
            return None
        if formula:
            numbers[:] = recording.numbers
        return formula

    def _warn(self, what: str, cause: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            warnings.warn(
                f"{what} uses {cause}, so it runs as torch operations, which is several times "
                "slower than on the kernels; docs/rules.md lists what those can run",
                stacklevel=2,
            )


def _record(rule: Rule, stages: Sequence[str], settings: Settings, recording: Recording) -> Formula:
    keys = [key for key, spec in rule.state.items() if spec.extent == "weight"]
    if len(keys) > MAX_STATES:
        raise NoFormula(f"more than {MAX_STATES} tensors of 'weight' state")
    if not rule.on_matrices and len(keys) < len(rule.state):
        raise NoFormula("'scalar' state")
    if "direction" in stages and overrides(rule, "selects"):
        raise NoFormula("a selection of slices")
    loads = {key: recording("state", slot) for slot, key in enumerate(keys)}
    state: dict[str, Tensor] = {key: recording.symbol(place) for key, place in loads.items()}
    lr, factor = settings.lr, recording.symbol(recording("factor"), is_tile=False)
    if isinstance(lr, Tensor):
        lr = recording.symbol(recording("lr"), is_tile=False)
    place = recording("argument")
    for stage in stages:
        weights = recording.symbol(recording("weights")) if reads_weights(rule, stage) else None
        context = Context(settings, lr, factor if rule.on_matrices else 1.0, weights=weights)
        place = _place_of(getattr(rule, stage)(recording.symbol(place), state, context), recording)
    if state.keys() != loads.keys():
        raise NoFormula("state that it has not declared")
    if len(recording.numbers) > MAX_NUMBERS:
        raise NoFormula(f"more than {MAX_NUMBERS} numbers")
    places = [_place_of(state[key], recording) for key in keys]
    stores = ((slot, new) for slot, new in enumerate(places) if new != loads[keys[slot]])
    return Formula(tuple(recording.operations), place, tuple(stores))


def _place_of(value: object, recording: Recording) -> int:
    if not isinstance(value, Symbol) or not value.is_tile or value.is_mask:
        raise NoFormula("a result that is not like its argument")
    return recording.place_of(value)
