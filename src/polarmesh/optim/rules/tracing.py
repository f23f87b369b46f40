"""Finds the formulas of a user's elementwise stages, so that the kernels can run them.

A stage is called on symbols in every step, since it may work out its numbers in plain Python.
"""

import contextlib
import operator
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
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


class _History(NamedTuple):
    """What a group's rule has done, up to and including a step."""

    step: int = 0
    formulas: Formulas | None = None
    changes: int = 0
    refusals: Mapping[str, str] = {}
    """A stage that was refused stays in torch, so that its side effects do not happen twice."""


class Tracer:
    """It remembers what each group's rule has done, and what it has warned of."""

    def __init__(self) -> None:
        self._histories: dict[tuple[int, type[Rule]], tuple[_History, _History]] = {}
        self._warned: set[str] = set()

    def with_formulas(
        self, settings: Sequence[Settings], groups: Sequence[Mapping[str, Any]], backend: str
    ) -> list[Settings]:
        completed = list(settings)
        for index, group in enumerate(groups):
            # A built-in rule is held as text.
            if not isinstance(rule := group["rule"], Rule) or backend == "torch":
                continue
            if backend != "triton" and not any(param.is_cuda for param in group["params"][:1]):
                continue
            # Only a step's last call counts, since one rank alone may ask for the plan.
            past, latest = self._histories.get((index, type(rule)), (_History(), _History()))
            past = past if latest.step == settings[index].step else latest
            if past.changes > _MOST_CHANGES:
                continue
            latest, numbers = self._next(past, rule, settings[index])
            self._histories[index, type(rule)] = past, latest
            if latest.changes > _MOST_CHANGES:
                self._warn(type(rule).__name__, "other operations from step to step")
            elif latest.formulas:
                completed[index] = settings[index]._replace(
                    traced_formulas=latest.formulas, formula_numbers=tuple(numbers)
                )
        return completed

    def _next(self, past: _History, rule: Rule, settings: Settings) -> tuple[_History, list[float]]:
        """Traces the stages that have no Triton form. It also returns the numbers they read."""
        refusals, numbers = dict(past.refusals), list[float]()

        def trace(*stages: str) -> Formula | None:
            what, recording = f"{type(rule).__name__}.{' or '.join(stages)}", Recording([*numbers])
            try:
                if what not in refusals:
                    formula = _trace(rule, stages, settings, recording)
                    if formula not in (past.formulas or ()):
                        again = Recording([*numbers])
                        is_same = _trace(rule, stages, settings, again) == formula
                        # As text, a NaN equals itself.
                        if not is_same or str(again.numbers) != str(recording.numbers):
                            raise NoFormula("random numbers, or a count of its calls")
                    numbers[:] = recording.numbers
                    return formula
            except Exception as error:
                refusals[what] = recording.refusal or str(error)
                if not (recording.refusal or isinstance(error, NoFormula)):
                    # A real error is raised in torch, and so the next step's warning never comes.
                    refusals[what] = f"something that raises {error!r} on symbolic tensors"
                    return None
            self._warn(what, refusals[what])
            return None

        direction = apply = None
        if not (is_fused := has_triton_direction(rule)):
            direction = trace("direction") if rule.on_matrices else trace("direction", "apply")
        is_users = rule.on_matrices and rule.traits.only_direction and overrides(rule, "apply")
        if is_users and (is_fused or direction):
            apply = trace("apply")
        formulas = Formulas(direction, apply)
        changes = past.changes + (past.formulas not in (None, formulas))
        return _History(settings.step, formulas, changes, refusals), numbers

    def _warn(self, what: str, cause: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            warnings.warn(
                f"{what} uses {cause}, so it runs as torch operations, which is several times "
                "slower than on the kernels; docs/rules.md lists what those can run",
                stacklevel=2,
            )


def _trace(rule: Rule, stages: Sequence[str], settings: Settings, recording: Recording) -> Formula:
    # A compiled stage is traced as the Python that it was compiled from.
    with _unchanged(rule, recording), torch.compiler.set_stance("force_eager"):
        formula = _record(rule, stages, settings, recording)
    if recording.refusal or any(symbol() is not None for symbol in recording.symbols):
        raise NoFormula(recording.refusal or "a tensor that it keeps outside `state`")
    return formula


@contextlib.contextmanager
def _unchanged(rule: Rule, recording: Recording) -> Iterator[None]:
    """Undoes and refuses what a stage does to the rule's attributes, and their dicts and lists."""
    values = [vars(rule), *vars(rule).values(), *vars(type(rule)).values()]
    dicts = [(each, {**each}) for each in values if isinstance(each, dict)]
    values += (value for _, saved in dicts[1:] for value in saved.values())
    # A log may be long, so only its length is looked at.
    lists = [(each, len(each)) for each in values if isinstance(each, list | deque)]
    refusal = "something that it keeps outside `state`"
    try:
        yield
    finally:
        for each, saved in dicts:
            if len(each) != len(saved) or any(map(operator.is_not, each.values(), saved.values())):
                each.clear()
                each.update(saved)
                recording.refusal = recording.refusal or refusal
        for log, length in lists:
            while len(log) > length:
                log.pop()
                recording.refusal = recording.refusal or refusal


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
    if not isinstance(value, Symbol) or not value.is_tile or value.holds != torch.float32:
        raise NoFormula("a result that is not like its argument")
    return recording.place_of(value)
