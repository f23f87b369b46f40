"""One step's odd polynomial p(x) = x g(x^2): its values, its best fit to 1, and its cheap form."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev
from numpy.polynomial import polynomial as power
from numpy.typing import NDArray

Step = tuple[float, ...]
"""The coefficients of x, x^3, x^5, ..."""

Values = NDArray[np.float64]

DEGREES = (3, 5, 9, 17)
DIVERGED = 100.0


def degree_of(step: Step) -> int:
    return 2 * len(step) - 1


def evaluate(step: Step, x: Values) -> Values:
    return np.asarray(x * power.polyval(x * x, step))


def image(step: Step, low: float, high: float) -> tuple[float, float]:
    """The smallest and largest value of the polynomial on [low, high]."""
    slope = [(2 * k + 1) * coefficient for k, coefficient in enumerate(step)]
    turns = np.sqrt(np.clip(power.polyroots(slope).real, 0.0, None))
    values = evaluate(step, np.clip(np.concatenate([turns, -turns, [low, high]]), low, high))
    return float(values.min()), float(values.max())


def composed_image(steps: Sequence[Step], low: float, high: float) -> tuple[float, float]:
    """The image of [low, high] under the steps in turn, as far as it stays within `DIVERGED`."""
    for step in steps:
        if max(-low, high) >= DIVERGED:
            break
        low, high = image(step, low, high)
    return low, high


def shrink(step: Step, factor: float) -> Step:
    """p(x / factor), which is safe on inputs `factor` times larger."""
    return tuple(coefficient / factor ** (2 * k + 1) for k, coefficient in enumerate(step))


def minimax(degree: int, low: float, high: float) -> Step:
    """The odd polynomial nearest to 1 on [low, high] in the maximum norm, by Remez's exchange."""
    terms = (degree + 1) // 2
    domain = (low**2, high**2)
    centre, radius = (domain[1] + domain[0]) / 2, (domain[1] - domain[0]) / 2
    signs = (-1.0) ** np.arange(terms + 1)
    nodes = np.sqrt(centre - radius * np.cos(np.pi * np.arange(terms + 1) / terms))
    for _ in range(30):
        basis = chebyshev.chebvander((nodes**2 - centre) / radius, terms - 1) * nodes[:, None]
        solution = np.linalg.solve(np.column_stack([basis, signs]), np.ones(terms + 1))
        g = Chebyshev(solution[:-1], domain=domain)
        if abs(solution[-1]) < 1e-12:  # the ripple is lost in rounding, and its extrema with it
            break
        turns = (g + 2 * Chebyshev.identity(domain=domain) * g.deriv()).roots().real
        previous, nodes = nodes, np.concatenate([[low], np.sqrt(np.sort(turns)), [high]])
        if np.allclose(nodes, previous, rtol=1e-10, atol=0.0):
            break
    return tuple(float(coefficient) for coefficient in g.convert(kind=Polynomial).coef)


class Factorisation(NamedTuple):
    """g(R) - g(0) in few products. With U = R^2 + shift R, and c the leading coefficient, it is

    degree 9:   c U^2 + of_u U + of_r R
    degree 17:  c A B + of_a A + of_u U + of_r R, where A and B are U^2 + (u) U + (r) R for the
                two pairs (u, r) in `quartics`.
    """

    shift: float
    of_u: float
    of_r: float
    of_a: float = 0.0
    quartics: tuple[tuple[float, float], tuple[float, float]] | None = None


@functools.lru_cache(maxsize=1024)
def factorise(step: Step) -> Factorisation:
    """Factorise a step of degree 9 or 17."""
    lead = step[-1]
    monic = np.array([0.0, *step[1:]]) / lead
    shift = float(monic[-2]) / (len(step) // 2)
    u = np.array([0.0, shift, 1.0])
    u_squared = np.convolve(u, u)

    def in_u_and_r(quadratic: Values) -> tuple[float, float]:
        return float(quadratic[2]), float(quadratic[1] - quadratic[2] * shift)

    if len(step) == 5:
        return Factorisation(shift, *in_u_and_r(lead * (monic - u_squared)))
    a, b = _quartic_factors(monic)
    rest = lead * (monic - np.convolve(a, b))[:5]
    quartics = in_u_and_r(a - u_squared), in_u_and_r(b - u_squared)
    return Factorisation(shift, *in_u_and_r(rest - rest[4] * a), float(rest[4]), quartics)


def _quartic_factors(monic: Values) -> tuple[Values, Values]:
    """Quartics A and B, zero at 0, that leave `monic` - A B a multiple of A plus a quadratic.

    With S the polynomial square root of `monic`, they are S - D and S + D for a quadratic D with
    one free coefficient, which is spent on keeping the rounded terms small.
    """
    root = np.array([0.0, 0.0, 0.0, 0.0, 1.0])
    for k in (3, 2, 1, 0):
        root[k] = (monic - np.convolve(root, root))[4 + k] / 2
    cubic = (monic - np.convolve(root, root))[3]
    root[0] = 0.0
    r = np.linspace(0.0, 1.0, 65)

    def factors(free: float) -> tuple[Values, Values]:
        d = np.array([0.0, (free**2 * root[3] - cubic) / (2 * free), free, 0.0, 0.0])
        return root - d, root + d

    def rounding(pair: tuple[Values, Values]) -> float:
        a, b = power.polyval(r, pair[0]), power.polyval(r, pair[1])
        of_a = (monic - np.convolve(*pair))[4]
        return float(np.max(np.abs(a * (b + of_a)) + np.abs(a * b)))

    sizes = np.geomspace(1e-3, 1.0, 31)
    return min((factors(float(free)) for free in (*sizes, *-sizes)), key=rounding)
