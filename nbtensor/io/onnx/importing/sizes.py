"""Arithmetic on the elements of a shape, of which some are symbols.

A free size is taken to be at least 1. Where that does not settle a question, `Undecided` is raised.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

from nbtensor.graph.sizes import Shape, Size, Symbol

_LONGEST = 600  # characters in the formula of one size
_MOST_ELEMENTS = 2**32  # in one tensor, not counting its free axes
_MOST_AXES = 64  # NumPy's limit


class Undecided(ValueError):
    """The answer depends on the value of a free size."""


class Ratio(NamedTuple):
    """A size that was scaled in floats, and is yet to be rounded."""

    top: Size
    bottom: Size


def checked(size: Any) -> Any:
    """The size, unless its formula has grown absurd, as squaring again and again would make it."""
    if isinstance(size, Symbol | Ratio) and len(repr(size)) > _LONGEST:
        raise ValueError(f"the formula of a size has grown beyond {_LONGEST} characters")
    return size


def check_shape(shape: Shape) -> None:
    fixed = [size for size in map(checked, shape[:_MOST_AXES]) if not isinstance(size, Symbol)]
    if len(shape) > _MOST_AXES or math.prod(filter(None, fixed)) > _MOST_ELEMENTS:
        raise ValueError(
            f"it would make a tensor of shape {shape[:_MOST_AXES]}, beyond the limit of "
            f"{_MOST_ELEMENTS:,} elements and {_MOST_AXES} axes"
        )


def least(size: Size) -> float:
    """A number that the size is never below."""
    if not isinstance(size, Symbol):
        return size
    total = 0.0
    for product, factor in size.terms:
        quotients = [atom for atom in product if not isinstance(atom, str)]
        if (product and factor < 0) or any(least(q.top) < 0 for q in quotients):
            return -math.inf
        total += 0 if quotients else factor
    return total


def is_negative(size: Size) -> bool:
    """Whether a bound counts from the end. One such as `n - 3` is taken to count from the start."""
    return least(-size) > 0


def _at_least(a: Size, b: Size) -> bool:
    if least(a - b) >= 0:
        return True
    if least(b - a) > 0:
        return False
    raise Undecided(f"whether {a} is at least {b} depends on a free size")


def _smaller(a: Size, b: Size) -> Size:
    """Such as the k of "the best 100, or all if there are fewer"."""
    if least(b - a) >= 0:
        return a
    if least(a - b) < 0 and least(a) >= 0 and least(b) >= 0 and max(least(a), least(b)) > 0:
        a, b = sorted((a, b), key=least)
        return a - (a - b) * (2 * a // (a + b))  # the quotient is 1 from a = b on, and 0 before
    return b if _at_least(a, b) else a


def _equal(a: Size, b: Size) -> bool:
    if a == b:
        return True
    # Exporters test the sizes of a shape for -1, which no size is.
    if -1 in (a, b) or least(a - b) > 0 or least(b - a) > 0:
        return False
    raise Undecided(f"whether {a} equals {b} depends on a free size")


def _ratio(x: Any) -> Ratio:
    if isinstance(x, Ratio):
        return x
    return Ratio(x, 1) if isinstance(x, Symbol) else Ratio(*Fraction(x).as_integer_ratio())


def _lowest(top: Size, bottom: Size) -> Size | Ratio:
    return top // bottom if top % bottom == 0 else Ratio(top, bottom)


def _add(a: Any, b: Any, sign: int = 1) -> Size | Ratio:
    a, b = _ratio(a), _ratio(b)
    return _lowest(a.top * b.bottom + sign * b.top * a.bottom, a.bottom * b.bottom)


def _multiply(a: Any, b: Any) -> Size | Ratio:
    a, b = _ratio(a), _ratio(b)
    return _lowest(a.top * b.top, a.bottom * b.bottom)


def _divide(a: Any, b: Any) -> Size | Ratio:
    return _multiply(a, Ratio(*_ratio(b)[::-1]))


def floor(x: Any) -> Size:
    top, bottom = _ratio(x)
    return top // bottom


def _ceil(x: Any) -> Size:
    top, bottom = _ratio(x)
    return (top + bottom - 1) // bottom


def _whole(rule: Callable[..., Any]) -> Callable[..., Any]:
    def on_whole_numbers(*numbers: Any) -> Any:
        ratios = [_ratio(number) for number in numbers]
        if any(ratio.bottom != 1 for ratio in ratios):
            raise Undecided("a fraction of a free size is used before it is rounded")
        return rule(*(ratio.top for ratio in ratios))

    return on_whole_numbers


# What the elementwise ops of these names do to single elements.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": _add,
    "subtract": lambda a, b: _add(a, b, -1),
    "negative": lambda x: _multiply(x, -1),
    "multiply": _multiply,
    "divide": _divide,
    "floor": floor,
    "trunc": floor,
    "ceil": _ceil,
    "floor_divide": _whole(lambda a, b: a // b),
    "remainder": _whole(lambda a, b: a % b),
    "abs": _whole(lambda x: x if _at_least(x, 0) else -x),
    "maximum": _whole(lambda a, b: a + b - _smaller(a, b)),
    "minimum": _whole(_smaller),
    "equal": _whole(_equal),
    "not_equal": _whole(lambda a, b: not _equal(a, b)),
    "greater_equal": _whole(_at_least),
    "less_equal": _whole(lambda a, b: _at_least(b, a)),
    "greater": _whole(lambda a, b: not _at_least(b, a)),
    "less": _whole(lambda a, b: not _at_least(a, b)),
}
