"""backward() and grad(): the backward pass, run on tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor.arrays.cell import Cell
from nbtensor.arrays.creation import asarray, full, zeros
from nbtensor.arrays.dispatch import pick_node
from nbtensor.arrays.modes import MODE, Switch, pause
from nbtensor.arrays.nests import leaves_of, map_leaves, refilled
from nbtensor.arrays.tensor import Tensor, seen_now, symbolic, wrap
from nbtensor.autodiff.backward import backpropagate
from nbtensor.graph.devices import CPU, Array, copied
from nbtensor.graph.errors import CompileError, DTypeError, GradientError, ShapeError
from nbtensor.graph.membership import nearest_member
from nbtensor.graph.node import TINY, Node, make_node
from nbtensor.graph.op import OUT, Spec
from nbtensor.ops.sources import variable


class _Arrays:
    """Runs the rules on bare arrays: fastest, but the gradient has no graph."""

    in_place = True

    def recall(self, node: Node, wrts: list[int], known: list[Any]) -> None:
        assert node.saved is not None
        for position, saved in node.saved.items():
            known[position + 2] = saved.array

    def zeros(self, spec: Spec, like: Node) -> Array:
        if like.device is CPU:
            return np.zeros(spec.shape, spec.dtype)
        return zeros(spec.shape, spec.dtype, device=like.device)._data


class _Tensors:
    """Runs the rules on tensors, so that the gradient is a graph too."""

    in_place = False

    def recall(self, node: Node, wrts: list[int], known: list[Any]) -> None:
        read = {position for wrt in wrts for position in node.op.kept(wrt, len(node.inputs))}
        for position in sorted(read):
            known[position + 2] = self._value(node, position)

    def _value(self, node: Node, position: int) -> Any:
        source = node if position == OUT else node.inputs[position]
        array = None if node.saved is None else node.saved[position].array
        if not source.parts:
            return self._tensor(source, array)
        arrays = array or [None] * len(source.parts)
        return [self._tensor(pick_node(source, part), each) for part, each in enumerate(arrays)]

    def zeros(self, spec: Spec, like: Node) -> Tensor:
        return zeros(spec.shape, spec.dtype, device=like.device)

    def _tensor(self, node: Node, array: Array | None) -> Tensor:
        if array is None:
            return symbolic(node)
        tensor = wrap(array)
        tensor._cell.become(node)
        tensor._cell.shared = True  # the array may still be lent by a tensor that is written later
        return tensor


def attach(x: Tensor) -> None:
    """Make `x` a leaf whose gradient `backward()` fills in."""
    if x.dtype.kind != "f":
        raise DTypeError(
            f"Only floats have gradients, but this tensor is {x.dtype}. Write its numbers as "
            "2.0, not 2, or convert it with .astype(nbt.float32)."
        )
    if x._data is not None and MODE.get().trace:
        raise CompileError("it attaches a gradient to a tensor from outside")
    source = x._node() if x._data is None else None
    if x._step is not None:
        # The view gets a cell of its own on the same memory. Neither sees the other's writes.
        x._cell.share()
        cell = Cell(x._data)
        cell.device, cell.shared = x.device, True
        x._cell, x._step = cell, None
    x._cell.attached = True
    x._cell.restart(source)


def set_grad(x: Tensor, value: Any) -> None:
    """x.grad = value. An optimiser takes it for a fresh gradient."""
    cell = seen_now(x)._cell
    if value is not None:
        if not cell.attached or x._step is not None:
            raise GradientError("This tensor has no gradient to set. Call attach_grad() first.")
        value = _shaped_like(x, value, "The gradient")
    cell.grad, cell.fresh = value, value is not None


def _shaped_like(x: Tensor, value: Any, what: str) -> Tensor:
    tensor = asarray(value, x.dtype, device=x.device)
    if tensor.shape != x.shape:
        raise ShapeError(
            f"{what} has shape {tensor.shape} but its tensor has shape {x.shape}. They must match."
        )
    return tensor


def backward(y: Tensor, head: Any, retain_graph: bool, accumulate: bool) -> None:
    """Leave the gradient of `y` on every attached tensor that it was computed from."""
    _deliver(gradients_of(y, head, retain_graph), accumulate)


def gradients_of(
    y: Tensor, head: Any, retain_graph: bool, *, lenient: bool = False
) -> list[tuple[Node, Tensor]]:
    """The variables behind `y`, each with its gradient. `lenient` is as for `backpropagate`."""
    y = seen_now(y)
    root = y._node()
    if y._data is None and nearest_member(root):
        raise GradientError(
            "backward() computes gradients now, but this is a node of a static graph. Add them "
            "with graph.gradients(loss, variables), or a whole step with optimizer.minimize(loss)."
        )
    if not root.tracked or root.op is variable:
        raise GradientError(
            f"backward(): this {y.dtype} tensor of shape {y.shape} was not recorded, so there is "
            "nothing to differentiate. Call x.attach_grad() on the inputs (parameters have it "
            "already), and compute the result, as floats, inside `with nbt.record():`."
        )
    if head is None and y._data is not None and y.device is CPU:
        ones = np.ones(root.shape, root.dtype) if root.shape else root.dtype.type(1)
        found = _run_back(root, ones, retain_graph, lenient)
    else:
        with pause():
            head = _ones(y) if head is None else _shaped_like(y, head, "The head gradient")
            if y._data is None:
                found = _trace_back(root, head)
                if (trace := MODE.get().trace) is not None and not retain_graph:
                    trace.spent.append(root)
            else:
                found = _run_back(root, copied(head._data), retain_graph, lenient)
    return found


def _ones(y: Tensor) -> Tensor:
    return full(y.shape, 1, y.dtype, device=y.device)


@np.errstate(divide="ignore", invalid="ignore")  # the forward pass has warned already
def _run_back(
    root: Node, head: Array, retain_graph: bool, lenient: bool = False
) -> list[tuple[Node, Tensor]]:
    notes: dict[int, Array] = {}
    free = not (retain_graph or root.keep)
    reached = backpropagate(root, head, _Arrays(), free=free, lenient=lenient, notes=notes)
    root.gradients = notes
    return [
        (x, wrap(g if owned and g.flags.c_contiguous else copied(g))) for x, g, owned in reached
    ]


def _trace_back(root: Node, head: Tensor) -> list[tuple[Node, Tensor]]:
    return [(x, g.copy()) for x, g, _ in backpropagate(root, head, _Tensors())]


def _deliver(found: list[tuple[Node, Tensor]], accumulate: bool) -> None:
    """Set `.grad` on the variables' tensors."""
    served = set()  # a tensor that was written to between two of its uses has a variable for each
    for leaf, gradient in found:
        owner = leaf.attrs["owner"]
        if owner is not None and (cell := owner()) is not None and cell.attached:
            if cell in served or (accumulate and cell.fresh and cell.grad is not None):
                with pause():
                    gradient = cell.grad + gradient
            cell.grad, cell.fresh = gradient, True
            served.add(cell)


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `function` with respect to its argument `argnums`.

    That argument is a tensor, or a list, tuple or dict of tensors, and its gradient has the same
    structure. Several `argnums` give a tuple. A result that is not a scalar is summed. No `.grad`
    changes. The gradient can be differentiated again, as in `grad(grad(f))`.

    With `has_aux`, `function` returns (result, anything else), and so does the new function:
    (gradient, anything else).
    """
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns (what `function` returned, gradient)."""
    if not callable(function):
        raise TypeError(
            f"grad takes a function, but got a {type(function).__name__}. Write grad(f)(x), or "
            "call y.backward() and read x.grad."
        )

    @functools.wraps(function)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        call = RecordedCall("grad", function, argnums, args, kwargs)
        is_pair = isinstance(call.result, tuple) and len(call.result) == 2
        if has_aux and not is_pair:
            raise TypeError(
                "grad: with has_aux=True the function must return a pair, (result, anything "
                f"else), but it returned a {type(call.result).__name__}."
            )
        y = as_result("grad", call.result[0] if has_aux else call.result)
        gradients = refilled(call.wanted, differentiate(y, _ones(y), call.variables))
        value = (y, call.result[1]) if has_aux else y
        return value if MODE.get().recording else map_leaves(_without_past, value), gradients

    return both


def _without_past(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value._cell.tracked else value


class RecordedCall:
    """One call of `function`, in which the arguments `argnums` were replaced by variables."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        argnums: int | Sequence[int],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        positions = [argnums] if isinstance(argnums, int) else list(argnums)
        if any(not -len(args) <= position < len(args) for position in positions):
            raise TypeError(
                f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments. "
                "Pass the ones to differentiate by position."
            )
        arguments = list(args)
        with Switch(recording=True):
            for position in sorted({position % len(args) for position in positions}):
                arguments[position] = map_leaves(lambda x: _variable(name, x), args[position])
            # Both are noted now, as the function may change its lists and write to its tensors.
            chosen = tuple(map_leaves(Tensor._node, arguments[position]) for position in positions)
            self.wanted = chosen[0] if isinstance(argnums, int) else chosen
            self.variables: list[Node] = leaves_of(chosen)
            self.result = function(*arguments, **kwargs)


def _variable(name: str, value: Any) -> Tensor:
    """A copy of `value` to differentiate with respect to. It keeps its history."""
    if value is None or isinstance(value, str) or callable(value):
        raise TypeError(
            f"{name} differentiates by tensors, alone or in lists, tuples and dicts, but got a "
            f"{type(value).__name__}. For a model's parameters, use record() and backward()."
        )
    x = seen_now(asarray(value))
    if x.dtype.kind != "f":
        raise DTypeError(
            f"{name}: only floats have gradients, but the argument is {x.dtype}. Write 2.0, not 2."
        )
    past = (x._node(),) if x._data is None or x._cell.tracked else ()
    attrs = {"shape": x.shape, "dtype": x.dtype, "name": x._cell.name, "owner": None}
    node = make_node(variable, past, attrs, device=x.device)
    node.tracked = True
    if x._data is None:
        return symbolic(node)
    data = copied(x._data)
    node.value = data if data.size <= TINY else None
    tensor = wrap(data)
    tensor._cell.become(node)
    return tensor


def as_result(name: str, value: Any) -> Tensor:
    """What a function returned, as a tensor that can be differentiated."""
    if value is None or isinstance(value, tuple | dict):
        raise TypeError(
            f"{name}: the function must return a tensor, but it returned a {type(value).__name__}. "
            "To return more beside it, give grad has_aux=True."
        )
    with Switch(recording=True):  # a list of tensors is stacked
        y = seen_now(asarray(value))
    if y.dtype.kind != "f":
        raise DTypeError(f"{name}: the function must return floats, but it returned {y.dtype}.")
    return y


@np.errstate(divide="ignore", invalid="ignore")
def differentiate(y: Tensor, head: Tensor, variables: list[Node]) -> list[Tensor]:
    """The gradient of `y` at each variable; zeros if it does not depend on one. Frees nothing."""
    as_graph = MODE.get().recording or y._data is None
    start, values = (head, _Tensors()) if as_graph else (head._data, _Arrays())
    found = {x: g for x, g, _ in backpropagate(y._node(), start, values, targets=set(variables))}
    gradients = []
    for x in variables:
        if x not in found:
            gradients.append(zeros(x.shape, x.dtype, device=x.device))
        else:
            gradients.append(found[x].copy() if as_graph else wrap(copied(found[x])))
    return gradients
