"""Symbolic sizes: the length of an axis that is not known yet, such as `batch` or `2*batch + 1`."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeAlias, TypeVar

from nbtensor.graph.errors import ShapeError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_BY_FORMULA = ContextVar("nbtensor.by_formula", default=False)


def comparing_formulas(function: Callable[_P, _T], on: bool = True) -> Callable[_P, _T]:
    """`function`, within which two sizes are equal only if their formulas are.

    Shape rules need that: `n` does not broadcast, although it may turn out to be 1. Anywhere else
    in a graph under construction, `n == 1` raises, as the answer would be frozen into the graph.
    """

    @wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        token = _BY_FORMULA.set(on)
        try:
            return function(*args, **kwargs)
        finally:
            _BY_FORMULA.reset(token)

    return wrapped


_same_formula = comparing_formulas(operator.eq)


def same_size(a: Any, b: Any) -> bool:
    """Whether two sizes, or two shapes, are equal whatever the free sizes turn out to be."""
    return a == b if type(a) is type(b) is int else _same_formula(a, b)


class Engine(NamedTuple):
    """What a symbol needs from the tensors whose shapes it is in. `symbol` in core/ supplies it."""

    is_building: Callable[[], bool]  # whether a static graph is under construction
    as_float: Callable[[Symbol], Any]  # the size as a number that the graph works out as it runs


@dataclass(frozen=True, repr=False)
class _Quotient:
    """A floor division that does not come out even, so it stays as it was written."""

    top: Size
    bottom: Size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Quotient) and self._formulas() == other._formulas()

    def __hash__(self) -> int:
        return hash(self._formulas())

    def _formulas(self) -> tuple[object, ...]:
        return tuple(n.terms if isinstance(n, Symbol) else n for n in (self.top, self.bottom))

    def __repr__(self) -> str:
        top, bottom = (n if str(n).isalnum() else f"({n})" for n in (self.top, self.bottom))
        return f"({top} // {bottom})"


_Product: TypeAlias = tuple[str | _Quotient, ...]


@dataclass(frozen=True, repr=False)
class Symbol:
    """A polynomial in named sizes, kept in one normal form so that equal sizes compare equal."""

    terms: frozenset[tuple[_Product, int]]
    engine: Engine

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Symbol) and self.terms == other.terms:
            return True
        if not (isinstance(other, Real | Symbol) and self._comparing_values()):
            return False
        if isinstance(other, Symbol) and isinstance(self - other, int):
            return False
        if isinstance(other, Real) and other < 0 and is_negative(-self):
            return False
        self._refuse(other)

    def __hash__(self) -> int:
        if self._comparing_values():  # `n in {1, 2}` would be False without ever reaching __eq__
            self._refuse()
        return hash(self.terms)

    def __add__(self, other: Size) -> Size:
        if isinstance(other, float):
            return self._as_float() + other
        if not isinstance(other, int | Symbol):
            return NotImplemented
        total = Counter(_terms(self))
        total.update(_terms(other))
        return _size(total, self.engine)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, float):
            return self._as_float() * other
        if not isinstance(other, int | Symbol):
            return NotImplemented
        total: Counter[_Product] = Counter()
        for left, a in self.terms:
            for right, b in _terms(other).items():
                total[tuple(sorted(left + right, key=str))] += a * b
        return _size(total, self.engine)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | float | Symbol) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other if isinstance(other, int | float) else NotImplemented

    def __floordiv__(self, other: Size) -> Size:
        return (
            _divide(self, other, self.engine) if isinstance(other, int | Symbol) else NotImplemented
        )

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self, self.engine) if isinstance(other, int) else NotImplemented

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if isinstance(other, int | Symbol) else NotImplemented

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self if isinstance(other, int) else NotImplemented

    def __truediv__(self, other: Any) -> Any:
        return (
            self._as_float() / other if isinstance(other, int | float | Symbol) else NotImplemented
        )

    def __rtruediv__(self, other: Any) -> Any:
        return other / self._as_float() if isinstance(other, int | float) else NotImplemented

    def __pow__(self, power: Any) -> Any:
        if isinstance(power, int) and power >= 0:
            return math.prod([self] * power)
        return self._as_float() ** power if isinstance(power, int | float) else self._refuse()

    def _as_float(self) -> Any:
        return self.engine.as_float(self)  # `1 / batch` is no size any more

    def _comparing_values(self) -> bool:
        return not _BY_FORMULA.get() and self.engine.is_building()

    def _refuse(self, other: object = None) -> NoReturn:
        compared = "compared" if other is None else f"compared with {other}"
        raise ShapeError(
            f"The size {self} is a symbol and has no value until it is bound, so it cannot be "
            f"counted or {compared}. Use it in shapes and arithmetic, or give that axis a fixed "
            "size."
        )

    __int__ = __index__ = __float__ = __bool__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __repr__(self) -> str:
        parts = []
        for product, factor in sorted(self.terms, key=lambda term: (-len(term[0]), str(term))):
            shown = product if abs(factor) == 1 and product else (abs(factor), *product)
            parts.append("-" * (factor < 0) + "*".join(map(str, shown)))
        return " + ".join(parts).replace("+ -", "- ")


Size: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Any, ...]  # of Size; Any spares code for eager tensors a cast at each use


def evaluate(value: Any, sizes: Mapping[str, Size]) -> Any:
    """Replace the symbols in a size, or in a nest of tuples, lists and slices, by their values."""
    if isinstance(value, tuple | list):
        items = [evaluate(item, sizes) for item in value]
        if hasattr(value, "_fields"):
            return type(value)(*items)
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, slice):
        return slice(*evaluate((value.start, value.stop, value.step), sizes))
    if isinstance(value, Symbol):
        return sum(
            factor * math.prod(_evaluate_atom(atom, sizes) for atom in product)
            for product, factor in value.terms
        )
    return value


def symbols_in(value: Any) -> set[str]:
    """The names that `evaluate` needs sizes for."""
    names, waiting = set[str](), [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, tuple | list):
            waiting += item
        elif isinstance(item, slice):
            waiting += (item.start, item.stop, item.step)
        elif isinstance(item, _Quotient):
            waiting += (item.top, item.bottom)
        elif isinstance(item, Symbol):
            atoms = [atom for product, _ in item.terms for atom in product]
            names.update(atom for atom in atoms if isinstance(atom, str))
            waiting += atoms
    return names


def is_negative(size: Size) -> bool:
    """Whether it is below 0 as it is written, like `-3` or `-(n // 2)` but unlike `3 - n`."""
    return all(factor < 0 for factor in _terms(size).values())


def may_be_equal(a: Size, b: Size) -> bool:
    """Whether the sizes are equal, or may be once bound, as `n` and `n // 2 * 2` are for even n."""
    if same_size(a, b):
        return True
    atoms = (atom for product in _terms(a - b) for atom in product)
    return any(isinstance(atom, _Quotient) for atom in atoms)


def _evaluate_atom(atom: str | _Quotient, sizes: Mapping[str, Size]) -> Size:
    if isinstance(atom, _Quotient):
        return evaluate(atom.top, sizes) // evaluate(atom.bottom, sizes)
    if atom not in sizes:
        raise ShapeError(
            f"The size {atom!r} is not bound. Give it a value, as in {{{atom!r}: 32}}."
        )
    if isinstance(size := sizes[atom], Symbol):  # one graph is being written into another
        return size
    if not isinstance(size, Integral) or size < 0:
        raise ShapeError(f"The size {atom!r} is bound to {size!r}. Give it a whole number from 0.")
    return int(size)


def _terms(size: Size) -> dict[_Product, int]:
    return dict(size.terms) if isinstance(size, Symbol) else {(): size}


def _size(terms: Mapping[_Product, int], engine: Engine) -> Size:
    kept = {product: factor for product, factor in terms.items() if factor}
    return Symbol(frozenset(kept.items()), engine) if any(kept) else kept.get((), 0)


@comparing_formulas
def _divide(top: Size, bottom: Size, engine: Engine) -> Size:
    if top == bottom:
        return 1
    if top == 0:
        return 0
    if isinstance(bottom, int):
        # (a * bottom + rest) // bottom is a + rest // bottom, so that (n + 2) // 2 is n // 2 + 1.
        split = {product: divmod(factor, bottom) for product, factor in _terms(top).items()}
        whole = _size({product: a for product, (a, _) in split.items()}, engine)
        rest = _size({product: r for product, (_, r) in split.items()}, engine)
        return whole if isinstance(rest, int) else whole + _quotient(rest, bottom)
    if len(divisor := _terms(bottom)) == 1:
        ((atoms, by),) = divisor.items()
        terms, shared = _terms(top), Counter(atoms)
        if all(factor % by == 0 and shared <= Counter(p) for p, factor in terms.items()):
            left = {tuple((Counter(p) - shared).elements()): f // by for p, f in terms.items()}
            return _size(left, engine)
    return _size({(_Quotient(top, bottom),): 1}, engine)


def _quotient(top: Symbol, bottom: int) -> Size:
    """(n // a + c) // b is (n + a*c) // (a*b), so halving again and again stays one division."""
    inner = [(p, f) for p, f in top.terms if any(isinstance(atom, _Quotient) for atom in p)]
    match inner:
        case [((_Quotient(n, int(a)),), 1)] if a > 0 and bottom > 0:
            return (n + a * (top - _size(dict(inner), top.engine))) // (a * bottom)
    return _size({(_Quotient(top, bottom),): 1}, top.engine)
