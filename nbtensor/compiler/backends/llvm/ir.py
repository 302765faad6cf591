"""Writing LLVM's language: a function with its loops, addresses, loads and stores."""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor.compiler.backends.llvm.vector import Vector, element_type
from nbtensor.graph.dtypes import DType, bool_, uint8
from nbtensor.native import Machine, is_llvm_15


def _literal(value: Any, dtype: DType) -> str:
    number = np.asarray(value, dtype)
    if element_type(dtype) in ("float", "double"):
        return "0x" + struct.pack(">d", float(number)).hex()
    return str(int.from_bytes(number.tobytes(), "little", signed=dtype != bool_))


class Count(NamedTuple):
    """A loop counter: the sum of some variables and a constant."""

    variables: tuple[str, ...] = ()
    offset: int = 0

    def plus(self, other: Count | int) -> Count:
        if isinstance(other, int):
            return Count(self.variables, self.offset + other)
        return Count(self.variables + other.variables, self.offset + other.offset)


class IRFunction:
    """The body of one function. Every loop runs at least once, so any earlier value may be used."""

    def __init__(self, machine: Machine, declarations: dict[str, None]) -> None:
        self.machine = machine
        self.declarations = declarations  # of the whole module
        self.lines: list[str] = []
        self._stack: list[str] = []
        self._block = "entry"
        self._prefix, self._names = "v", 0
        self._known: dict[str, str] = {}

    def text(self, result: str = "void") -> str:
        """It ends the function. The lines go now, as a writer's closures keep it for long."""
        lines, self.lines, self._known = self.lines, [], {}
        return "\n".join(["{", "entry:", *self._stack, *lines, f"ret {result}", "}"])

    def name(self) -> str:
        self._names += 1
        return f"{self._prefix}{self._names}"

    def emit(self, instruction: str) -> str:
        name = "%" + self.name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def once(self, instruction: str) -> str:
        """Emit an instruction that does not touch memory, unless it has been emitted before."""
        if instruction not in self._known:
            self._known[instruction] = self.emit(instruction)
        return self._known[instruction]

    def scratch(self, size: int) -> str:
        name = "%" + self.name()
        self._stack.append(f"{name} = alloca i8, i64 {size}, align 64")
        return name

    def call(self, result: str, function: str, *arguments: str) -> str:
        """Call an intrinsic or an outside function. Each argument is its type and its value."""
        types = ", ".join(_type_of(argument) for argument in arguments)
        self.declarations[f"declare {result} @{function}({types})"] = None
        instruction = f"call {result} @{function}({', '.join(arguments)})"
        if result != "void":
            return self.emit(instruction)
        self.lines.append(instruction)
        return ""

    def apart(self, body: Callable[[], object]) -> None:
        """Call body() in a function of its own, which like code in other kernels shares.

        It has all the registers to itself. Otherwise LLVM keeps the constants of nearby code in
        some, and a product's totals on the stack. Only pointers and integers enter; nothing leaves.
        """
        outer = dict(vars(self))
        vars(self).update(vars(IRFunction(self.machine, self.declarations)))
        self._prefix = outer["_prefix"] + "v"
        body()
        text, arguments = self.text(), dict[str, str]()
        from_outside = rf"%(?!entry|{self._prefix}\d)[\w.]+"
        kinds = {name: kind for kind, name in re.findall(rf"\b(ptr|i1) ({from_outside})", text)}
        text = re.sub(
            from_outside, lambda m: arguments.setdefault(m[0], f"%a{len(arguments)}"), text
        )
        given, taken = (
            ", ".join(f"{kinds.get(pair[0], 'i64')} {pair[side]}" for pair in arguments.items())
            for side in (0, 1)
        )
        name = "part" + hashlib.sha256(text.encode()).hexdigest()[:16]
        self.declarations[f"define internal void @{name}({taken}) nounwind {text}"] = None
        vars(self).update(outer)
        self.lines.append(f"call void @{name}({given})")

    # Control

    def loop(
        self,
        stop: int | str,
        step: int | str,
        body: Callable[[Count, list[Vector]], list[Vector] | None],
        carried: Sequence[Vector] = (),
    ) -> list[Vector]:
        """for i in range(0, stop, step): carried = body(i, carried)"""
        if isinstance(stop, int) and isinstance(step, int) and stop <= step:
            return body(Count(), list(carried)) or [] if stop > 0 else list(carried)
        label, before = self.name(), self._block
        self.lines += [f"br label %{label}", f"{label}:", ""]
        slot, self._block = len(self.lines) - 1, label
        counter = f"%{label}.i"
        inside = [x.named(f"%{label}.{place}") for place, x in enumerate(carried)]
        results = body(Count((counter,)), inside) or []
        following = self.emit(f"add nuw nsw i64 {counter}, {step}")
        again = self.emit(f"icmp ult i64 {following}, {stop}")
        phis = [f"{counter} = phi i64 [0, %{before}], [{following}, %{self._block}]"]
        for phi, first, then in zip(inside, carried, results, strict=True):
            edges = f"[{first.name}, %{before}], [{then.name}, %{self._block}]"
            phis.append(f"{phi.name} = phi {phi.type} {edges}")
        self.lines[slot] = "\n".join(phis)
        self.lines += [f"br i1 {again}, label %{label}, label %{label}.end", f"{label}.end:"]
        self._block = f"{label}.end"
        return results

    def while_(self, flag: str, body: Callable[[str], object]) -> None:
        """Call body(turn) while the byte at `flag` is set. It may not run, so nothing leaves it."""
        label, before, known = self.name(), self._block, dict(self._known)
        self.lines += [f"br label %{label}", f"{label}:", ""]
        slot, turn = len(self.lines) - 1, f"%{label}.i"
        self.lines += [f"br i1 {self.is_set(flag)}, label %{label}.turn, label %{label}.end"]
        self.lines.append(f"{label}.turn:")
        self._block = f"{label}.turn"
        body(turn)
        following = self.emit(f"add i64 {turn}, 1")
        self.lines[slot] = f"{turn} = phi i64 [0, %{before}], [{following}, %{self._block}]"
        self.lines += [f"br label %{label}", f"{label}.end:"]
        self._block, self._known = f"{label}.end", known

    def if_(self, condition: str, body: Callable[[], object]) -> None:
        """Call body() if the i1 `condition` holds. Nothing leaves it."""
        label, known = self.name(), dict(self._known)
        self.lines += [f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        self._block = label
        body()
        self.lines += [f"br label %{label}.end", f"{label}.end:"]
        self._block, self._known = f"{label}.end", known

    def unless(self, condition: str, usual: Vector, rare: Callable[[], Vector]) -> Vector:
        """`usual`, or if the condition holds `rare()`, whose code runs only then."""
        edges = [f"[{usual.name}, %{self._block}]"]
        self.if_(condition, lambda: edges.append(f"[{rare().name}, %{self._block}]"))
        return usual.named(self.emit(f"phi {usual.type} {', '.join(edges)}"))

    def is_set(self, flag: str) -> str:
        return self.emit(f"icmp ne i8 {self.emit(f'load i8, ptr {flag}')}, 0")

    def each(self, stop: int | str, step: int | str, body: Callable[[Count], object]) -> None:
        """for i in range(0, stop, step): body(i)"""

        def run(counter: Count, _: list[Vector]) -> None:
            body(counter)

        self.loop(stop, step, run)

    def tiles(self, total: int, size: int, body: Callable[[Count, int], object]) -> None:
        """body(start, length) in a loop over the whole tiles, then once for what is left."""
        whole = total - total % size
        self.each(whole, size, lambda start: body(start, size))
        if whole < total:
            body(Count((), whole), total - whole)

    def return_if(self, condition: str, result: str) -> None:
        label = self.name()
        self.lines += [f"br i1 {condition}, label %{label}.out, label %{label}", f"{label}.out:"]
        self.lines += [f"ret {result}", f"{label}:"]
        self._block = label

    # Addresses

    def total(self, counters: Sequence[Count], steps: Sequence[int]) -> tuple[str | None, int]:
        """The sum of counter * step, as its variable part and its constant part."""
        variable, constant = None, 0
        for counter, step in zip(counters, steps, strict=False):
            constant += counter.offset * step
            for name in counter.variables if step else ():
                term = name if step == 1 else self.once(f"mul nsw i64 {name}, {step}")
                variable = (
                    term if variable is None else self.once(f"add nsw i64 {variable}, {term}")
                )
        return variable, constant

    def integer(self, counters: Sequence[Count], steps: Sequence[int], offset: int = 0) -> str:
        variable, constant = self.total(counters, steps)
        if variable is None:
            return str(constant + offset)
        return (
            self.once(f"add i64 {variable}, {constant + offset}") if constant + offset else variable
        )

    def advance(self, pointer: str, by: int | str | None, itemsize: int = 1) -> str:
        if not by:
            return pointer
        return self.once(f"getelementptr i{8 * itemsize}, ptr {pointer}, i64 {by}")

    def address(
        self, pointer: str, counters: Sequence[Count], steps: Sequence[int], dtype: DType
    ) -> str:
        variable, constant = self.total(counters, steps)
        return self.advance(
            self.advance(pointer, variable, dtype.itemsize), constant, dtype.itemsize
        )

    # Vectors

    def constant(self, value: Any, dtype: DType, lanes: int) -> Vector:
        item = f"{element_type(dtype)} {_literal(value, dtype)}"
        name = f"<{', '.join([item] * lanes)}>" if is_llvm_15() else f"splat ({item})"
        return Vector(self, name, dtype, lanes, np.asarray(value, dtype)[()])

    def constants(self, values: Iterable[Any], dtype: DType) -> Vector:
        items = [f"{element_type(dtype)} {_literal(value, dtype)}" for value in values]
        return Vector(self, f"<{', '.join(items)}>", dtype, len(items))

    def spread(self, scalar: str, dtype: DType, lanes: int) -> Vector:
        """A vector with `scalar` in every lane."""
        kind = element_type(dtype)
        one = self.once(f"insertelement <1 x {kind}> poison, {kind} {scalar}, i32 0")
        return Vector(self, one, dtype, 1).shuffle([0] * lanes)

    def load(self, pointer: str, dtype: DType, lanes: int) -> Vector:
        raw = Vector(self, "", in_memory(dtype), lanes)
        return from_memory(raw.named(self.emit(f"load {raw.type}, ptr {pointer}, align 1")), dtype)

    def load_one(self, pointer: str, dtype: DType, lanes: int) -> Vector:
        """The element at `pointer`, in every lane."""
        scalar = self.emit(f"load {element_type(in_memory(dtype))}, ptr {pointer}, align 1")
        return from_memory(self.spread(scalar, in_memory(dtype), lanes), dtype)

    def prefetch(self, pointer: str) -> None:
        self.call("void", "llvm.prefetch.p0", f"ptr {pointer}", "i32 0", "i32 3", "i32 1")

    def store(self, x: Vector, pointer: str, mask: Vector | None = None) -> None:
        x = x.astype(in_memory(x.dtype))
        if mask is None:
            self.lines.append(f"store {x}, ptr {pointer}, align 1")
        else:
            name = f"llvm.masked.store.{x.suffix}.p0"
            self.call("void", name, str(x), f"ptr {pointer}", "i32 1", str(mask))

    def gather(self, pointer: str, places: Vector, dtype: DType, mask: Vector) -> Vector:
        """The elements at these places from `pointer`, in the lanes that `mask` allows."""
        raw = Vector(self, "zeroinitializer", in_memory(dtype), places.lanes)
        pointers = self._pointers(pointer, places, dtype)
        name = f"llvm.masked.gather.{raw.suffix}.v{raw.lanes}p0"
        loaded = self.call(raw.type, name, pointers, "i32 1", str(mask), str(raw))
        return from_memory(raw.named(loaded), dtype)

    def scatter(self, x: Vector, pointer: str, places: Vector, mask: Vector) -> None:
        x = x.astype(in_memory(x.dtype))
        name = f"llvm.masked.scatter.{x.suffix}.v{x.lanes}p0"
        self.call(
            "void", name, str(x), self._pointers(pointer, places, x.dtype), "i32 1", str(mask)
        )

    def _pointers(self, pointer: str, places: Vector, dtype: DType) -> str:
        name = self.once(f"getelementptr i{8 * dtype.itemsize}, ptr {pointer}, {places}")
        return f"<{places.lanes} x ptr> {name}"


def _type_of(argument: str) -> str:
    return argument[: argument.index(">") + 1] if argument[0] == "<" else argument.split()[0]


def in_memory(dtype: DType) -> DType:
    return uint8 if dtype == bool_ else dtype


def from_memory(raw: Vector, dtype: DType) -> Vector:
    return raw.ne(0) if dtype == bool_ else raw
