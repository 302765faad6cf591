"""Loops and branches. Each op holds a `Subgraph`, its *body*, which uses nothing but its inputs.

Whatever a body needs from outside is one more operand, a *constant* of the loop. State that it
changes, such as the count of random draws, is one more part of the carry.

A rule that makes a new body has to trace, so those rules are in `transforms/control/`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nbtensor.graph.devices import Array, ArrayModule, array_module, device_of
from nbtensor.graph.dtypes import bool_, int64
from nbtensor.graph.errors import GradientError, ShapeError
from nbtensor.graph.op import Builder, Kind, Mapped, Op, Operand, Spec, Value
from nbtensor.graph.sizes import Size
from nbtensor.graph.subgraph import Subgraph
from nbtensor.ops.movement import concat

_T = TypeVar("_T")


def apart(items: Sequence[_T], carries: int, scanned: int) -> tuple[list[_T], list[_T], list[_T]]:
    """A scan's operands, or its body's inputs: the carry, what is scanned, and the constants."""
    end = carries + scanned
    return list(items[:carries]), list(items[carries:end]), list(items[end:])


def _specs(values: Sequence[Any]) -> list[Spec]:
    return [Spec(tuple(x.shape), x.dtype) for x in values]


class Control(Op):
    """An op that runs a body. It always has a tuple of results."""

    kind = Kind.MOVEMENT
    promoted = slice(0)
    complex_rule = "own"  # each op of the body has its own

    def kept(self, wrt: int, count: int) -> tuple[int, ...]:
        return tuple(range(count))

    def _match(self, what: str, found: Sequence[Any], wanted: Sequence[Any]) -> None:
        if _specs(found) != _specs(wanted):
            ours, theirs = ([f"{x.dtype} {x.shape}" for x in xs] for xs in (found, wanted))
            raise ShapeError(f"{self}: its body {what} {ours}, where {theirs} is needed.")

    def _check_loop(self, body: Subgraph, given: Sequence[Any], carries: int) -> None:
        if not 0 <= carries <= len(given) or body.updates or not body.outputs:
            raise ShapeError(f"{self}: its body cannot carry {carries} of {len(given)} operands.")
        self._match("takes", body.inputs, given)
        self._match("carries", body.outputs[:carries], given[:carries])


class Scan(Control):
    """(*carry, *xs, *constants) -> (*last carry, *ys), after `length` turns.

    The body is (*carry, *x, *constants) -> (*next carry, *y). In turn t it gets row t of each of
    the `scanned` xs, and gives row t of each of the ys. With `reverse`, t counts down.
    """

    def infer(
        self,
        *operands: Spec,
        body: Subgraph,
        carries: int,
        scanned: int,
        length: Size,
        reverse: bool,
    ) -> list[Spec]:
        carry, xs, constants = apart(operands, carries, scanned)
        if [x.shape[:1] for x in xs] != [(length,)] * scanned:
            raise ShapeError(f"{self}: shapes {[x.shape for x in xs]} do not have {length} rows.")
        rows = [Spec(x.shape[1:], x.dtype) for x in xs]
        self._check_loop(body, [*carry, *rows, *constants], carries)
        return [
            *_specs(carry),
            *(Spec((length, *y.shape), y.dtype) for y in body.outputs[carries:]),
        ]

    def compute(
        self,
        xp: ArrayModule,
        *arrays: Array,
        body: Subgraph,
        carries: int,
        scanned: int,
        length: int,
        reverse: bool,
    ) -> tuple[Array, ...]:
        carry, xs, constants = apart(list(map(xp.asarray, arrays)), carries, scanned)
        ys = [xp.empty((length, *y.shape), y.dtype) for y in body.outputs[carries:]]
        for t in turns(length, reverse):
            results = body.evaluate([*carry, *(x[t, ...] for x in xs), *constants])
            carry = results[:carries]
            for y, row in zip(ys, results[carries:], strict=True):
                y[t] = row
        return (*_fresh(xp, carry), *ys)

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        return _rules().scan_gradients(wrts, known[0], known[2:], **attrs)

    def batch(self, mapped: Mapped, *operands: Value, **attrs: Any) -> Value:
        return _rules().scan_over_rows(mapped, operands, **attrs)

    def onnx(
        self,
        builder: Builder,
        *operands: Value,
        body: Subgraph,
        carries: int,
        scanned: int,
        length: Size,
        reverse: bool,
    ) -> Value:
        (carry, xs, constants), ys = apart(operands, carries, scanned), builder.out.parts[carries:]
        if isinstance(length, int) and length == 0:
            return [*carry, *(builder.constant(0, *y) for y in ys)]
        spare = [] if xs else [builder.constant(False, (length,), bool_)]  # to count the turns by
        rows = [*body.inputs[: carries + scanned], *(Spec((), bool_) for _ in spare)]
        settings: dict[str, Any] = {"num_scan_inputs": len(xs or spare)}
        if reverse:
            settings["scan_input_directions"] = [1] * len(xs or spare)
            settings |= {"scan_output_directions": [1] * len(ys)} if ys else {}
        step = builder.inner(body, rows, range(carries + scanned), constants)
        return builder.control("Scan", *carry, *xs, *spare, body=step, **settings)


class Cond(Control):
    """(flag, *operands) -> the results of the first body if `flag` is true, else of the second."""

    def infer(self, flag: Spec, *operands: Spec, bodies: tuple[Subgraph, ...]) -> list[Spec]:
        self._match("is chosen by", [flag], [Spec((), bool_)])
        first, second = bodies
        for body in bodies:
            self._check_loop(body, operands, 0)
        self._match("gives", second.outputs, first.outputs)
        return _specs(first.outputs)

    def compute(
        self, xp: ArrayModule, flag: Array, *arrays: Array, bodies: tuple[Subgraph, ...]
    ) -> tuple[Array, ...]:
        return _fresh(xp, bodies[0 if flag else 1].evaluate(list(map(xp.asarray, arrays))))

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        return _rules().cond_gradients(wrts, known[0], known[2:], **attrs)

    def batch(self, mapped: Mapped, *operands: Value, **attrs: Any) -> Value:
        return _rules().cond_over_rows(mapped, operands, **attrs)

    def onnx(
        self, builder: Builder, flag: Value, *operands: Value, bodies: tuple[Subgraph, ...]
    ) -> Value:
        first, second = (builder.inner(body, [], (), operands) for body in bodies)
        return builder.control("If", flag, then_branch=first, else_branch=second)


class While(Control):
    """(*carry, *constants) -> the carry, once its first part, a flag, is false.

    The body is (*carry, *constants) -> the next carry. So the test is the end of the body.
    """

    def infer(self, *operands: Spec, body: Subgraph, carries: int) -> list[Spec]:
        self._check_loop(body, operands, carries)
        self._match("gives", body.outputs, [Spec((), bool_), *operands[1:carries]])
        return _specs(operands[:carries])

    def compute(
        self, xp: ArrayModule, *arrays: Array, body: Subgraph, carries: int
    ) -> tuple[Array, ...]:
        carry, _, constants = apart(list(map(xp.asarray, arrays)), carries, 0)
        while carry[0]:
            carry = body.evaluate([*carry, *constants])
        return _fresh(xp, carry)

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        return _rules().while_gradients(wrts, known[0], known[2:], **attrs)

    def batch(self, mapped: Mapped, *operands: Value, **attrs: Any) -> Value:
        return _rules().while_over_rows(mapped, operands, **attrs)

    def onnx(self, builder: Builder, *operands: Value, body: Subgraph, carries: int) -> Value:
        (flag, *carry), _, constants = apart(operands, carries, 0)
        given = [Spec((), int64), flag, *carry]  # ONNX's body is also told the number of the turn
        turn = builder.inner(body, given, range(1, 1 + carries), constants)
        last = builder.control("Loop", None, flag, *carry, body=turn, like=carry) if carry else ()
        return [builder.constant(False, (), bool_), *last]


scan = Scan("scan")
cond = Cond("cond")
while_loop = While("while_loop")


def unbounded() -> GradientError:
    return GradientError(
        "while_loop has no gradient, as there is no bound on the turns to keep for the backward "
        "pass. Give it one: nbt.scan(lambda c, _: (nbt.cond(test(c), body, lambda c: c, c), None), "
        "init, length=most_turns)[0]. nbt.jvp needs no bound. If no gradient is wanted, detach() "
        "its result."
    )


def turns(length: int, reverse: bool) -> range:
    return range(length)[:: -1 if reverse else 1]


def _fresh(xp: ArrayModule, arrays: Sequence[Array]) -> tuple[Array, ...]:
    """A body's result may be one of its inputs, or a view of one."""
    return tuple(xp.array(x, order="C") for x in arrays)


def stepped(
    step: Callable[..., tuple[Sequence[Value], Sequence[Value]]],
    carry: Sequence[Value],
    xs: Sequence[Value],
    reverse: bool = False,
) -> tuple[Sequence[Value], Sequence[Value]]:
    """`nbt.scan` for the rules of other ops, which also run on bare arrays.

    `step` is (*carry, *x) -> (next carry, y), each a tuple. There must be at least one turn.
    """
    length = xs[0].shape[0]
    if isinstance(xs[0], Operand) and not (isinstance(length, int) and length == 1):
        return _rules().scan(lambda c, x: step(*c, *x), tuple(carry), tuple(xs), reverse=reverse)
    rows: list[Any] = [None] * length
    for t in turns(length, reverse):
        carry, rows[t] = step(*carry, *[x[t] for x in xs])
    return carry, [concat(*[row[None] for row in y], axis=0) for y in zip(*rows, strict=True)]


def zeros_like(x: Value) -> Value:
    """A first carry for a rule, which may run on tensors or on bare arrays."""
    if isinstance(x, Operand):
        return _rules().zeros_like(x)
    return array_module(device_of(x)).zeros(x.shape, x.dtype)


def _rules() -> Any:
    from nbtensor.transforms import control

    return control
