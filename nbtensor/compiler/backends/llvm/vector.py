"""A value in registers that behaves like a NumPy array: each operator writes an instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from nbtensor.graph.dtypes import DType, bool_
from nbtensor.native import power_of_two

if TYPE_CHECKING:
    from nbtensor.compiler.backends.llvm.ir import IRFunction

_FLOATS = {"<f4": "float", "<f8": "double"}


def element_type(dtype: DType) -> str:
    """Dtypes that the machine cannot compute in are carried as integers of their size."""
    return "i1" if dtype == bool_ else _FLOATS.get(dtype.str, f"i{8 * dtype.itemsize}")


def _arithmetic(**by_kind: str) -> tuple[Callable[..., Vector], Callable[..., Vector]]:
    """The methods behind `x + y` and `y + x`, from the instruction for each kind of dtype."""
    table = {kind: instruction for kinds, instruction in by_kind.items() for kind in kinds}

    def forward(x: Vector, y: Any) -> Vector:
        return x.named(x.function.once(f"{table[x.dtype.kind]} {x}, {x.like(y).name}"))

    return forward, lambda x, y: forward(x.like(y), x)


def _comparison(floats: str, signed: str, unsigned: str) -> Callable[[Vector, Any], Vector]:
    def compare(x: Vector, y: Any) -> Vector:
        how = {"f": f"fcmp {floats}", "i": f"icmp {signed}"}.get(x.dtype.kind, f"icmp {unsigned}")
        return x.named(x.function.once(f"{how} {x}, {x.like(y).name}"), bool_)

    return compare


class Vector:
    """A value in registers. Operators emit code; a Python number takes the other side's dtype."""

    __slots__ = ("dtype", "function", "known", "lanes", "name", "type")

    def __init__(
        self, function: IRFunction, name: str, dtype: DType, lanes: int, known: Any = None
    ) -> None:
        self.function, self.name, self.dtype, self.lanes = function, name, dtype, lanes
        self.known = known  # the number in every lane, if it is a constant
        self.type = f"<{lanes} x {element_type(dtype)}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def suffix(self) -> str:
        """How LLVM's intrinsics name this type."""
        kind = "f" if self.dtype.str in _FLOATS else "i"
        return f"v{self.lanes}{kind}{8 * self.dtype.itemsize}"

    def named(self, name: str, dtype: DType | None = None) -> Vector:
        return Vector(self.function, name, self.dtype if dtype is None else dtype, self.lanes)

    def like(self, value: Any) -> Vector:
        if isinstance(value, Vector):
            return value
        return self.function.constant(value, self.dtype, self.lanes)

    __add__, __radd__ = _arithmetic(f="fadd", ui="add", b="or")
    __sub__, __rsub__ = _arithmetic(f="fsub", ui="sub")
    __mul__, __rmul__ = _arithmetic(f="fmul", ui="mul", b="and")
    __truediv__, __rtruediv__ = _arithmetic(f="fdiv")
    __and__, __rand__ = _arithmetic(bui="and")
    __or__, __ror__ = _arithmetic(bui="or")
    __xor__, __rxor__ = _arithmetic(bui="xor")
    __lshift__ = _arithmetic(ui="shl")[0]
    __rshift__ = _arithmetic(u="lshr", i="ashr")[0]
    quotient = _arithmetic(u="udiv", i="sdiv")[0]
    __lt__ = _comparison("olt", "slt", "ult")
    __le__ = _comparison("ole", "sle", "ule")
    __gt__ = _comparison("ogt", "sgt", "ugt")
    __ge__ = _comparison("oge", "sge", "uge")
    eq = _comparison("oeq", "eq", "eq")
    ne = _comparison("une", "ne", "ne")

    def __neg__(self) -> Vector:
        return (
            self.named(self.function.once(f"fneg {self}")) if self.dtype.kind == "f" else 0 - self
        )

    def __invert__(self) -> Vector:
        return self ^ ~np.zeros((), self.dtype)

    def intrinsic(self, name: str, *others: Any) -> Vector:
        arguments = [str(self), *(str(self.like(other)) for other in others)]
        return self.named(self.function.call(self.type, f"llvm.{name}.{self.suffix}", *arguments))

    def times_plus(self, factor: Any, term: Any) -> Vector:
        """self * factor + term, in one instruction where the machine has one."""
        if self.dtype.kind == "f":
            return self.intrinsic("fmuladd", factor, term)
        return self * factor + term

    def select(self, a: Any, b: Any) -> Vector:
        """`a` in the lanes where this is true, `b` in the others."""
        a, b = (a, a.like(b)) if isinstance(a, Vector) else (b.like(a), b)
        return a.named(self.function.once(f"select {self}, {a}, {b}"))

    def shuffle(self, lanes: Iterable[int], other: Vector | None = None) -> Vector:
        """These lanes of this vector followed by `other`."""
        order = [f"i32 {lane}" for lane in lanes]
        second = f"{self.type} poison" if other is None else str(other)
        mask = f"<{len(order)} x i32> <{', '.join(order)}>"
        name = self.function.once(f"shufflevector {self}, {second}, {mask}")
        return Vector(self.function, name, self.dtype, len(order))

    def split(self, lanes: int) -> list[Vector]:
        if lanes == self.lanes:
            return [self]
        return [self.shuffle(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def first(self) -> str:
        return self.function.once(f"extractelement {self}, i32 0")

    def any(self) -> str:
        bits = self.function.once(f"bitcast {self} to i{self.lanes}")
        return self.function.once(f"icmp ne i{self.lanes} {bits}, 0")

    def count(self) -> str:
        """How many lanes are true, as an i32."""
        bits = self.function.once(f"bitcast {self} to i{self.lanes}")
        wide = self.function.once(f"zext i{self.lanes} {bits} to i32")
        return self.function.call("i32", "llvm.ctpop.i32", f"i32 {wide}")

    def view(self, dtype: DType) -> Vector:
        """The same bits as another dtype."""
        return self._convert("bitcast", dtype)

    def astype(self, dtype: DType) -> Vector:
        old, new = self.dtype, dtype
        if old == new:
            return self
        if new == bool_:
            return self.ne(0)
        if old.kind == "f" and new.kind != "f":
            return self._to_integer(new)
        if new.kind == "f" and old == bool_:
            return self.select(self.function.constant(1, new, self.lanes), 0)
        if new.kind == "f":
            floats = "fpext" if new.itemsize > old.itemsize else "fptrunc"
            return self._convert({"f": floats, "i": "sitofp", "u": "uitofp"}[old.kind], new)
        if old == bool_ or new.itemsize > old.itemsize:
            return self._convert("sext" if old.kind == "i" else "zext", new)
        return self._convert("trunc" if new.itemsize < old.itemsize else "bitcast", new)

    def _to_integer(self, dtype: DType) -> Vector:
        if dtype.itemsize < 4:
            return self._to_integer(np.dtype("int32")).astype(dtype)
        whole = self._convert("fptosi" if dtype.kind == "i" else "fptoui", dtype)
        # Out of range, LLVM's result would be undefined and could undo a later check of an index.
        return whole.named(self.function.once(f"freeze {whole}"))

    def _convert(self, how: str, dtype: DType) -> Vector:
        result = self.named("", dtype)
        return result.named(self.function.once(f"{how} {self} to {result.type}"))


def joined(parts: Sequence[Vector]) -> Vector:
    """One long vector, which LLVM keeps in several registers. The last part fills any rest."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.known is not None:
        return first.function.constant(
            first.known, first.dtype, first.lanes * power_of_two(len(parts))
        )
    pairs = zip_longest(parts[::2], parts[1::2], fillvalue=parts[-1])
    return joined([a.shuffle(range(2 * a.lanes), b) for a, b in pairs])
