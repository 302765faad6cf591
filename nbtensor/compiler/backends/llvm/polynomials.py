"""The transforms of Winograd's method along one axis, as in Lavin and Gray, arXiv:1509.09308.

A convolution is a product of polynomials, which follows from the products of their values at a few
points. The points are 0, some pairs such as +-2, and infinity, and a pair shares most of its work.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from nbtensor.compiler.backends.llvm.vector import Vector

# By the number of points. Roots of two round far less than the usual 1 and 2.
_PAIRS = {4: (1.0,), 6: (math.sqrt(0.5), math.sqrt(2)), 8: (0.5, 1.0, 2.0)}


def spread(inputs: list[Vector]) -> list[Vector]:
    """Neighbouring inputs, as the factor for each point."""
    pairs = _PAIRS[len(inputs)]
    ends = [_weighted(inputs[start::2], _vanishing(pairs)) for start in (0, 1)]
    middle = []
    for point in pairs:
        others = _vanishing([other for other in pairs if other != point])
        even, odd = (_weighted(inputs[start:-1:2], others) for start in (2, 1))
        middle += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    return [ends[0], *middle, ends[1]]


def evaluated(coefficients: list[Vector], points: int) -> list[Vector]:
    """The polynomial's value at each point."""
    middle = []
    for point in _PAIRS[points]:
        powers = [point ** (2 * n) for n in range(points)]
        even, odd = (_weighted(coefficients[start::2], powers) for start in (0, 1))
        middle += [odd.times_plus(point, even), odd.times_plus(-point, even)]
    return [coefficients[0], *middle, coefficients[-1]]


def combined(products: list[Vector], count: int) -> list[Vector]:
    """So many results, from the product at each point."""
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    sums, differences = [a + b for a, b in pairs], [a - b for a, b in pairs]
    results = []
    for power in range(count):
        ends = products[:1] if power == 0 else products[-1:] if power == count - 1 else []
        weights = [1.0] * len(ends) + [point**power for point in _PAIRS[len(products)]]
        results.append(_weighted(ends + (differences if power % 2 else sums), weights))
    return results


def scaled(values: list[Vector]) -> list[Vector]:
    """With Lagrange's denominators, which one of the three transforms must divide by."""
    pairs = _PAIRS[len(values)]
    middle = [2 * p**2 * math.prod(p**2 - q**2 for q in pairs if q != p) for p in pairs]
    divisors = [_vanishing(pairs)[0], *np.repeat(middle, 2), 1]
    return [_weighted([x], [1 / by]) for x, by in zip(values, divisors, strict=True)]


def _vanishing(pairs: Sequence[float]) -> list[float]:
    """The coefficients of 1, x ** 2, x ** 4, ... in the polynomial that is 0 at these pairs."""
    return list(np.atleast_1d(np.poly(np.square(pairs)))[::-1])


def _weighted(values: Sequence[Vector], weights: Iterable[float]) -> Vector:
    terms = sorted(zip(values, map(np.float32, weights), strict=False), key=lambda t: t[1] != 1)
    (total, first), *others = terms
    total = total if first == 1 else total * first
    for x, weight in others:
        total = total + x if weight == 1 else x.times_plus(weight, total)
    return total
