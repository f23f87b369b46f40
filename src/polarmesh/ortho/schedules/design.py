"""The designer: the cheapest polynomials that take [lower, 1] to within a tolerance of 1.

Each step is the minimax fit to 1 on what the steps before it leave, as in Polar Express
(arXiv 2505.16932), widened by what rounding can add.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from polarmesh.ortho.schedules import rounding
from polarmesh.ortho.schedules.cost import TRITON, cost
from polarmesh.ortho.schedules.polynomial import Step, composed_image, image, minimax
from polarmesh.ortho.schedules.rounding import Reach
from polarmesh.ortho.schedules.writer import Pass, write_products

_SIDE = 4096
_MOST_PASSES = 24
# Fitting from no lower than this over the degree keeps the polynomial's troughs clear of 0.
_CUSHION = 0.1
# Fitting an interval any narrower gives huge coefficients of alternating sign.
_NARROWEST = 0.98
# In roundoffs: the error of the R that a pass forms between its steps.
_MARGIN_INSIDE_A_PASS = 16


class _Family(NamedTuple):
    """The passes, by their steps' degrees, from which to build for one shape and precision."""

    passes: tuple[tuple[int, ...], ...]
    aspect: int
    roundoff: float


_LOW = ((5,), (9,))
_DIRECT = (*_LOW, (17,))
_FAMILIES = (
    _Family(_DIRECT, 1, rounding.FP16),
    _Family((*_DIRECT, (3, 17)), 4, rounding.FP16),
    _Family(_LOW, 1, rounding.BF16),
)
_LAST_RESORTS = (_Family(_LOW, 1, rounding.FP32), _Family(_LOW, 1, rounding.FP64))


class _State(NamedTuple):
    cost: float
    spread: float
    """The largest singular value over the smallest, which a good step shrinks."""
    reach: Reach
    passes: tuple[Pass, ...]


def search_forms(lower: float, tolerance: float) -> tuple[tuple[Step, ...], ...]:
    """The cheapest sequence of steps of each family that can meet the tolerance."""
    forms = [form for family in _FAMILIES if (form := _search(family, lower, tolerance))]
    for family in _LAST_RESORTS:
        if not forms and (form := _search(family, lower, tolerance)):
            forms.append(form)
    return tuple(dict.fromkeys(forms))


def fit_form(degrees: Sequence[Sequence[int]], lower: float, roundoff: float) -> tuple[Step, ...]:
    """The steps of the given degrees, pass by pass, that bring [lower, 1] nearest to 1.

    Rounding widens only the top of each interval here: the result is safe, but rounding may leave
    a value that starts near `lower` a little short.
    """
    reach, passes = rounding.start(lower, roundoff), []
    for of_pass in degrees:
        steps, reach = _fit_pass(of_pass, reach, roundoff)
        passes.append(steps)
        reach = reach._replace(low=_exact_range(passes, lower)[0])
    low, high = _exact_range(passes, lower)
    return _flattened(passes, 2.0 / (low + high))


def _search(family: _Family, lower: float, tolerance: float) -> tuple[Step, ...] | None:
    """Cheapest first, dropping every state that a cheaper one has already beaten."""
    queue = [_State(0.0, 1.0 / lower, rounding.start(lower, family.roundoff), ())]
    best_spread = math.inf
    while queue:
        spent, spread, reach, passes = heapq.heappop(queue)
        if passes and (spread - 1.0) / (spread + 1.0) <= tolerance:
            return _flattened(passes, 2.0 / (reach.low + reach.peak))
        if spread >= best_spread or len(passes) >= _MOST_PASSES:
            continue
        best_spread = spread
        for degrees in family.passes:
            steps, after = _fit_pass(degrees, reach, family.roundoff)
            if after.low > 0.0:
                price = cost(write_products([steps]), _SIDE, family.aspect * _SIDE, TRITON)
                state = _State(spent + price, after.peak / after.low, after, (*passes, steps))
                heapq.heappush(queue, state)
    return None


def _fit_pass(degrees: Sequence[int], reach: Reach, roundoff: float) -> tuple[Pass, Reach]:
    first_top = reach.top_for(degrees[0])
    low, top, steps = reach.low, first_top, []
    for degree in degrees:
        fit = minimax(degree, min(max(low, _CUSHION / degree), _NARROWEST * top), top)
        steps.append(_scaled(fit, 1.0 / image(fit, 0.0, top)[1]))
        low, top = image(steps[-1], low, top)[0], 1.0 + _MARGIN_INSIDE_A_PASS * roundoff
    return tuple(steps), rounding.follow(tuple(steps), reach.low, first_top, roundoff)


def _exact_range(passes: Sequence[Pass], lower: float) -> tuple[float, float]:
    return composed_image([step for steps in passes for step in steps], lower, 1.0)


def _flattened(passes: Sequence[Pass], last_factor: float) -> tuple[Step, ...]:
    *early, last = (step for steps in passes for step in steps)
    return (*early, _scaled(last, last_factor))


def _scaled(step: Step, factor: float) -> Step:
    return tuple(factor * coefficient for coefficient in step)
