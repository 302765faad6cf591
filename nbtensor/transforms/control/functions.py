"""`scan`, `cond` and `while_loop`.

On tensors with values they are Python's own `for`, `if` and `while`, so anything may go on inside.
In traced code each function is traced once, and becomes the body of an op.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.shaping import concat
from nbtensor.capture.guards.observer import unobserved
from nbtensor.capture.guards.snapshot import Snapshot
from nbtensor.core.modes import MODE
from nbtensor.core.recording import node_of
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import Device, copied
from nbtensor.graph.dtypes import DType, bool_
from nbtensor.graph.errors import CompileError, GradientError, ShapeError, refusal
from nbtensor.graph.op import Spec
from nbtensor.graph.sizes import Size, Symbol
from nbtensor.graph.subgraph import input_like
from nbtensor.graph.walk import ancestry
from nbtensor.ops import control
from nbtensor.transforms.control.carries import Nest, as_tensor, device_among, is_weak
from nbtensor.transforms.control.tracing import BodyTrace
from nbtensor.transforms.custom import Function
from nbtensor.transforms.grad import FOR_JVP

_CARRY = "The carry must keep its structure, shapes and dtypes from turn to turn."
_ROWS = "Every turn's y must have the same structure, shapes and dtypes."
_BRANCHES = "Both branches must return the same structure, shapes and dtypes."


def scan(
    step: Callable[[Any, Any], Sequence[Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each row `x` of `xs`. Returns (last carry, stacked ys).

    Compiled, it is one loop, however long. It can be differentiated to any order.

    Args:
        step: Returns the next carry, with the structure, shapes and dtypes of `init`, and a `y`,
            which may be None. It may use tensors and layers from outside, and draw random numbers.
        init: The first carry: a tensor or a number, or a tuple, list or dict of them.
        xs: A tensor, or a tuple, list or dict of tensors that are equally long.
        length: The number of turns. It is needed if there are no `xs`, and then `x` is None.
        reverse: Go from the last row to the first. Each `y` stays in the row of its `x`.
    """
    _check_functions("scan(step, init, xs)", step=step)
    rows = Nest("xs", xs)
    carry = _Carry("scan", "the step", init, rows.leaves)
    lines = [as_tensor(x, carry.device) for x in rows.leaves]
    count = _length(rows, lines, length)

    def turn(state: Sequence[Tensor], row: Sequence[Tensor]) -> tuple[list[Tensor], Nest]:
        result = step(carry.nest.filled(state), rows.filled(row))
        if not isinstance(result, tuple | list) or len(result) != 2:
            found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise TypeError(
                f"scan: the step must return a pair, (carry, y), but it returned {found}. If there "
                "is nothing to collect, return (carry, None)."
            )
        return carry.following(result[0]), Nest("scan: a turn's y", result[1])

    if _has_values(*carry.tensors, *lines) and isinstance(count, int) and count:
        state, first, collected = carry.tensors, None, list[list[Tensor]]()
        for t in control.turns(count, reverse):
            state, ys = turn(_own(state), _own([x[t] for x in lines]))
            carry.settle(state, eagerly=True)
            row = _own([as_tensor(y, carry.device) for y in (first or ys).leaves_in(ys, _ROWS)])
            if first is None:
                first, first_row = ys, row
            elif [y.shape for y in row] != [y.shape for y in first_row]:
                first.check(first_row, f"that of row {t}", row, _ROWS)
            collected.append([y.reshape((1, *y.shape)) for y in row])
        columns = zip(*collected[:: -1 if reverse else 1], strict=True)
        return carry.nest.filled(state), (first or ys).filled(map(concat, columns))

    size, settled = len(carry.tensors), False
    while not settled:
        specs = [Spec(x.shape[1:], x.dtype) for x in lines]
        trace = BodyTrace("scan", [*carry.tensors, *specs], carry.device)
        with _changing_nothing("scan", step=step), trace.running() as inside:
            state, ys = turn(inside[:size], inside[size:])
            trace.ends_with([*state, *(as_tensor(y, carry.device) for y in ys.leaves)])
        settled = carry.settle(state)
    settings = {"scanned": len(lines), "length": count, "reverse": bool(reverse)}
    results = trace.call_op(control.scan, [*carry.tensors, *lines], size, **settings)
    return carry.nest.filled(results[:size]), ys.filled(results[size:])


def while_loop(test: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Run `carry = body(carry)` for as long as `test(carry)` is true. Returns the last carry.

    Compiled, it is one loop. It has a `jvp` but no gradient; for that, give `scan` a bound on the
    turns.

    Args:
        test: Returns a tensor with one element.
        body: Returns the next carry, with the structure, shapes and dtypes of `init`.
        init: The first carry: a tensor or a number, or a tuple, list or dict of them.
    """
    _check_functions("while_loop(test, body, init)", test=test, body=body)
    carry = _Carry("while_loop", "the body", init)

    def going(state: Sequence[Tensor]) -> Tensor:
        return _flag("while_loop: the test's result", test(carry.nest.filled(state)), carry.device)

    if _has_values(*carry.tensors):
        state = _own(carry.tensors)
        while going(state):
            state = _own(carry.following(body(carry.nest.filled(state))))
            carry.settle(state, eagerly=True)
        return carry.nest.filled(_Unbounded()(x) if x.requires_grad else x for x in state)

    settled = False
    while not settled:
        trace = BodyTrace("while_loop", [Spec((), bool_), *carry.tensors], carry.device)
        with _changing_nothing("while_loop", test=test, body=body), trace.running() as (_, *inside):
            state = carry.following(body(carry.nest.filled(inside)))
            trace.ends_with([going(state), *state])
        settled = carry.settle(state)
    operands = [going(carry.tensors), *carry.tensors]
    return carry.nest.filled(trace.call_op(control.while_loop, operands, len(operands))[1:])


def cond(
    flag: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if `flag` is true, and otherwise `if_false(*operands)`.

    Only that branch is computed, also when compiled, so a NaN in the other reaches no result and
    no gradient. The other is called on tensors without values, to see that the two agree.

    Args:
        flag: A tensor with one element, or a bool.
        if_true: Returns a tensor or a number, or a tuple, list or dict of them.
        if_false: Returns the same structure, shapes and dtypes.
        operands: Tensors or numbers, or tuples, lists or dicts of them.
    """
    _check_functions("cond(flag, if_true, if_false)", if_true=if_true, if_false=if_false)
    given = Nest("operands", operands)
    device = device_among([flag, *given.leaves])
    flag, tensors = (
        _flag("cond: the flag", flag, device),
        [as_tensor(x, device) for x in given.leaves],
    )
    trace = BodyTrace("cond", tensors, device)
    names = ("cond: the result of the first branch", "that of the second")

    def branch(side: int, arguments: Sequence[Tensor]) -> Nest:
        return Nest(names[side], (if_true, if_false)[side](*given.filled(arguments)))

    def fitted(results: Sequence[Nest], side: int) -> list[Tensor]:
        """The leaves of one side. A number takes the dtype of what the other side has there."""
        pairs = zip(results[0].leaves, results[0].leaves_in(results[1], _BRANCHES), strict=True)
        return [as_tensor(pair[side], device, _dtype_of(pair[1 - side])) for pair in pairs]

    if _has_values(flag, *tensors):
        taken, began = 0 if flag else 1, input_like(flag).number
        results = [branch(taken, _own(tensors))] * 2
        # It may need values, or gradients that are not there, as to step an optimiser.
        with suppress(CompileError, GradientError), trace.running() as inside:
            results[1 - taken] = branch(1 - taken, inside)
        chosen = fitted(results, taken)
        with trace.running():
            other = [trace.stand_in(y) for y in fitted(results, 1 - taken)]
        sides = [chosen, other][:: -1 if taken else 1]
        results[0].check(sides[0], names[1], sides[1], _BRANCHES)
        chosen = _own(chosen)
        if MODE.get().recording and results[0] is not results[1]:
            pairs = zip(chosen, other, strict=True)
            chosen = [_also_from(y, trace.reads_smoothly(z, tensors), began) for y, z in pairs]
        return results[0].filled(chosen)

    results, writes, sides = [], [], []
    for side in (0, 1):
        with _changing_nothing("cond", branch=(if_true, if_false)[side]), trace.running() as inside:
            found = branch(side, inside)
            leaves = (trace.stand_in(y) if isinstance(y, Tensor) else y for y in found.leaves)
            results.append(Nest(names[side], found.filled(leaves)))
        writes.append(trace.writes)
    for side in (0, 1):
        with trace.running():
            sides.append(fitted(results, side))
            trace.ends_with(sides[side], writes[side])
    results[0].check(sides[0], names[1], sides[1], _BRANCHES)
    return results[0].filled(trace.call_op(control.cond, [flag, *tensors]))


class _Carry:
    """What a loop starts from. A number in it takes the dtype that the first turn gives it."""

    def __init__(self, name: str, function: str, init: Any, beside: Sequence[Any] = ()) -> None:
        self.nest = Nest(f"{name}: the first carry", init)
        self._returned = f"the one that {function} returns"
        everything = [*self.nest.leaves, *beside]
        self.device = device_among(everything)
        dtypes = (x.dtype for x in everything if hasattr(x, "dtype") and not is_weak(x))
        floats = next((dtype for dtype in dtypes if dtype.kind == "f"), None)
        self.tensors = [
            as_tensor(x, self.device, None if isinstance(x, int) else floats)
            for x in self.nest.leaves
        ]
        self._retries = sum(map(is_weak, self.nest.leaves))

    def following(self, result: Any) -> list[Tensor]:
        leaves = self.nest.leaves_in(Nest(self._returned, result), _CARRY)
        pairs = zip(leaves, self.tensors, strict=True)
        return [as_tensor(new, self.device, old.dtype) for new, old in pairs]

    def settle(self, state: Sequence[Tensor], eagerly: bool = False) -> bool:
        """Raise unless `state` can follow. False if a number took another dtype for that."""
        before = [x.dtype for x in self.tensors]
        if self._retries:
            self._retries -= 1
            self.tensors = [
                as_tensor(first, self.device, new.dtype) if is_weak(first) else old
                for first, old, new in zip(self.nest.leaves, self.tensors, state, strict=True)
            ]
        same = before == [x.dtype for x in self.tensors]
        if same or eagerly:
            self.nest.check(self.tensors, self._returned, state, _CARRY)
        return same


class _Unbounded(Function):
    """Refuses the gradient in eager code too, so that code does not break once it is compiled."""

    def forward(self, x: Tensor) -> Tensor:
        return x

    def backward(self, g: Tensor, *_: Tensor) -> Tensor:
        if not FOR_JVP.get():
            raise control.unbounded()
        return g


_Unbounded.__name__ = "while_loop"  # as pictures and messages call it


def _also_from(y: Tensor, unused: list[Tensor], began: int) -> Tensor:
    """Give zeros for a gradient to what only the other branch uses, as compiled code must.

    An optimiser passes over a parameter with no gradient, so the two would train differently.
    """
    used = set(ancestry([y._node()], lambda node: node.tracked and node.number > began))
    unused = [x for x in unused if x._node() not in used]
    return _NotTaken()(y, *unused) if unused else y


class _NotTaken(Function):
    def forward(self, y: Tensor, *unused: Tensor) -> Tensor:
        return y

    def backward(self, g: Tensor, out: Tensor, y: Tensor, *unused: Tensor) -> list[Tensor | None]:
        return [g, *[None] * len(unused)]


_NotTaken.__name__ = "cond"


@contextmanager
def _changing_nothing(name: str, **functions: Any) -> Iterator[None]:
    """Refuse a change to Python's objects, which would be made once, however often the body runs.

    A guard sees only objects from outside the compiled function, and not those that it makes.
    """
    before = None
    with unobserved(), suppress(CompileError):  # they refer to too much to watch
        before = Snapshot(functions)
    yield
    with unobserved():
        if before is not None and (changed := before.change()) is not None:
            before.restore()
            raise refusal(f"it changes {changed} inside {name}, whose function is traced only once")


def _check_functions(call: str, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(
                f"{call}: {name} must be a function, but it is a {type(function).__name__}. Pass "
                "the function itself, or a lambda, and not its result."
            )


def _length(rows: Nest, lines: Sequence[Tensor], length: Any) -> Size:
    lengths: dict[str, Size] = {}
    for path, x in zip(rows.paths, lines, strict=True):
        if not x.shape:
            raise ShapeError(
                f"scan: xs{path} is a scalar, so it has no rows. For n turns, pass length=n."
            )
        lengths[f"xs{path} has {x.shape[0]} rows"] = x.shape[0]
    if length is not None:
        is_count = isinstance(length, Symbol) or (
            hasattr(length, "__index__") and (length := operator.index(length)) >= 0
        )
        if not is_count:
            raise ValueError(f"scan: length is {length!r}. Pass a whole number, 0 or more.")
        lengths[f"length is {length}"] = length
    if not lengths:
        raise TypeError("scan: there are no xs to count the turns by. Pass xs, or length=n.")
    first, *others = lengths.values()
    if any(other != first for other in others):
        raise ShapeError(
            f"scan: {', '.join(lengths)}. These must be equal, as each turn takes one row of each "
            "along the first axis. Use what does not change from outside the step, not through xs."
        )
    return first


def _flag(name: str, value: Any, device: Device) -> Tensor:
    flag = as_tensor(value, device) if is_weak(value) else asarray(value)
    if any(size != 1 for size in flag.shape):
        raise ShapeError(
            f"{name} has shape {flag.shape}, but it must be one true or false. Use .any() or "
            ".all(). To choose for each element, use nbt.where."
        )
    flag = flag.reshape(()) if flag.shape else flag
    return flag if flag.dtype == bool_ else flag != 0


def _dtype_of(leaf: Any) -> DType | None:
    if is_weak(leaf):
        return None if type(leaf) is bool else as_tensor(leaf, device_among(())).dtype
    return asarray(leaf).dtype


def _has_values(*tensors: Tensor) -> bool:
    return MODE.get().trace is None and all(x._data is not None for x in tensors)


def _own(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies with the same history. As in a body, a write to one reaches nothing else."""
    mode, copies = MODE.get(), [wrap(copied(x._data)) for x in tensors]
    for x, copy in zip(tensors, copies, strict=True):
        if mode.recording and (x._storage.tracked or mode.keep):
            copy._storage.become(node_of(x, mode.keep))
    return copies
