"""`grad`, `jacobian` and `hessian`: from a function to the function that gives its derivatives.

Each call records the function on variables of its own, and runs the backward pass to just those.
"""

import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray, ones_like, zeros
from nbtensor.arrays.shaping import stack
from nbtensor.core.backward import OnArrays, backpropagate
from nbtensor.core.base import traced_or_self
from nbtensor.core.higher_order import OnTensors
from nbtensor.core.modes import MODE, Switch
from nbtensor.core.nests import leaves_of, map_leaves, refilled
from nbtensor.core.tensor import Tensor, symbolic, wrap
from nbtensor.graph.devices import copied
from nbtensor.graph.errors import DTypeError, GradientError, ShapeError
from nbtensor.graph.node import TINY, Node, make_node
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import variable

MOST_ELEMENTS = 2**28  # in a Jacobian: a gigabyte of float32
_MOST_NAMED = 10_000  # objects that are searched for an original, the nearest first
_OUR_WRAPPERS = ("nbtensor.transforms", "nbtensor.debug")  # theirs hold originals, unused


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of `function` with respect to its argument `argnums`.

    That argument is a tensor, or a list, tuple or dict of tensors, and its gradient has the same
    structure. Several `argnums` give a tuple. A result that is not a scalar is summed. No `.grad`
    changes. The gradient can be differentiated again, as in `grad(grad(f))`.

    `function` is given a copy of the argument. If it uses the original instead, the call raises.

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
        unreached: list[Node] = []
        gradients = refilled(call.wanted, differentiate(y, ones_like(y), call.variables, unreached))
        if unreached:
            call.refuse_originals([y])
        value = (y, call.result[1]) if has_aux else y
        return value if MODE.get().recording else map_leaves(_without_past, value), gradients

    return both


def _without_past(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value._storage.tracked else value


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
        positions = [argnums] if isinstance(argnums, int | np.integer) else list(argnums)
        if any(not -len(args) <= position < len(args) for position in positions):
            raise TypeError(
                f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments. "
                "Pass the ones to differentiate by position."
            )
        arguments, copies = list(args), {}

        def copy_of(value: Any) -> Tensor:
            x = _variable(name, value)
            if isinstance(value, Tensor):  # a `grad` further out hands its originals on to this one
                x._storage.originals = (value, *value._storage.originals)
                if value._storage.originals:
                    value._storage.originals = ()
            copies[x._node()] = x._storage
            return x

        with Switch(recording=True):
            for position in sorted({position % len(args) for position in positions}):
                arguments[position] = map_leaves(copy_of, args[position])
            # Both are noted now, as the function may change its lists and write to its tensors.
            chosen = tuple(map_leaves(Tensor._node, arguments[position]) for position in positions)
            self.wanted = chosen[0] if isinstance(argnums, int | np.integer) else chosen
            self.variables: list[Node] = leaves_of(chosen)
            self.result = function(*arguments, **kwargs)
        self._name, self._function, self._copies = name, function, copies
        self._passed = arguments, kwargs

    def refuse_originals(self, results: Sequence[Tensor]) -> None:
        """Raise if `results` came from an original and not its copy, whose gradient would be 0."""
        first = min((node.number for node in self._copies), default=0)
        nodes = [y._node() for y in results]
        used = set(ancestry(nodes, lambda node: node.number > first and node not in self._copies))
        # Ops on a tensor with no gradient leave no node, but the function may still name it.
        named = _named_by(self._function) if used.isdisjoint(self._copies) else set()
        passed = set(map(id, leaves_of(self._passed)))
        for node in self._copies.keys() - used:
            for x in self._copies[node].originals:
                if (trace := MODE.get().trace) is not None:
                    trace.note_ignored(x)  # the original of a compiled call's argument is outside
                if id(x) not in passed and (id(x) in named or traced_or_self(x)._node() in used):
                    raise GradientError(
                        f"{self._name}: the function ignores its argument of shape {x.shape} and "
                        "uses the original tensor, so the derivative would be 0. Compute the "
                        "result from the argument. For a model's parameters, use record() and "
                        "backward(). If 0 is meant, pass x.detach()."
                    )


def _named_by(function: Callable[..., Any]) -> set[int]:
    """The ids of what a function refers to, also through the helpers and models that it names."""
    seen: dict[int, Any] = {}  # the values are kept, so that no id is used again
    waiting: deque[Any] = deque([inspect.unwrap(function)])
    while waiting and len(seen) < _MOST_NAMED:
        if id(value := waiting.popleft()) not in seen:
            seen[id(value)] = value
            waiting.extend(islice(_parts_of(value), _MOST_NAMED))
    return set(seen)


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value):
        if value.__globals__.get("__package__") in _OUR_WRAPPERS:
            return [getattr(value, "__wrapped__", None)]
        with suppress(ValueError):  # an unset name
            outside = inspect.getclosurevars(value)
            return [*outside.nonlocals.values(), *outside.globals.values()]
    is_model = callable(value) and not isinstance(value, type)
    return getattr(value, "__dict__", {}).values() if is_model else ()


def _variable(name: str, value: Any) -> Tensor:
    """A copy of `value` to differentiate with respect to. It keeps its history."""
    if value is None or isinstance(value, str) or callable(value):
        raise TypeError(
            f"{name} differentiates by tensors, alone or in lists, tuples and dicts, but got a "
            f"{type(value).__name__}. For a model's parameters, use record() and backward()."
        )
    x = traced_or_self(asarray(value))
    if x.dtype.kind not in "fc":
        raise DTypeError(
            f"{name}: only floats have gradients, but the argument is {x.dtype}. Write 2.0, not 2."
        )
    past = (x._node(),) if x._data is None or x._storage.tracked else ()
    attrs = {"shape": x.shape, "dtype": x.dtype, "name": x._storage.name, "owner": None}
    node = make_node(variable, past, attrs, device=x.device)
    node.tracked = True
    if x._data is None:
        return symbolic(node)
    data = copied(x._data)
    node.value = data if data.size <= TINY else None
    tensor = wrap(data)
    tensor._storage.become(node)
    return tensor


def as_result(name: str, value: Any) -> Tensor:
    """What a function returned, as a tensor that can be differentiated."""
    if value is None or isinstance(value, tuple | dict):
        raise TypeError(
            f"{name}: the function must return a tensor, but it returned a {type(value).__name__}. "
            "To return more beside it, give grad has_aux=True."
        )
    with Switch(recording=True):  # a list of tensors is stacked
        y = traced_or_self(asarray(value))
    if y.dtype.kind != "f":
        raise DTypeError(
            f"{name}: the function must return real floats, but it returned {y.dtype}."
        )
    return y


@np.errstate(divide="ignore", invalid="ignore")
def differentiate(
    y: Tensor, head: Tensor, variables: list[Node], unreached: list[Node] | None = None
) -> list[Tensor]:
    """The gradient of `y` at each variable. Frees nothing.

    A variable that `y` does not depend on gets zeros, and is added to `unreached`.
    """
    as_graph = MODE.get().recording or y._data is None
    start, values = (head, OnTensors()) if as_graph else (head._data, OnArrays())
    found = {x: g for x, g, _ in backpropagate(y._node(), start, values, targets=set(variables))}
    gradients = []
    for x in variables:
        if x not in found:
            gradients.append(zeros(x.shape, x.dtype, device=x.device))
            if unreached is not None:
                unreached.append(x)
        else:
            gradients.append(found[x].copy() if as_graph else wrap(copied(found[x])))
    return gradients


def jacobian(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives every derivative of `function`, in shape (*result.shape, *x.shape).

    If the result is a list, tuple or dict, so is the Jacobian. In the place of each result it has
    what `grad` would give: a tensor, or the structure of the arguments.
    """

    @functools.wraps(function)
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        call = RecordedCall("jacobian", function, argnums, args, kwargs)
        results = map_leaves(lambda y: as_result("jacobian", y), call.result)
        call.refuse_originals(leaves_of(results))
        return map_leaves(lambda y: refilled(call.wanted, _blocks(y, call.variables)), results)

    return derivatives


def hessian(function: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The function that gives the second derivatives of `function`, in shape (*x.shape, *x.shape).

    As in `grad`, a result that is not a scalar is summed.
    """
    return jacobian(grad(function, argnums), argnums)


def _blocks(y: Tensor, variables: list[Node]) -> list[Tensor]:
    """The Jacobian of `y` at each variable."""
    columns = sum(int(np.prod(x.shape)) for x in variables)
    if y.size * columns > MOST_ELEMENTS:
        raise ShapeError(
            f"jacobian: {y.size:,} results by {columns:,} inputs make more than {MOST_ELEMENTS:,} "
            "derivatives. For their product with a vector v, take the grad of (f(x) * v).sum()."
        )
    if y.size == 0:
        return [zeros((*y.shape, *x.shape), x.dtype, device=x.device) for x in variables]
    rows = []
    for place in np.ndindex(y.shape):
        head = np.zeros(y.shape, y.dtype)
        head[place] = 1
        rows.append(differentiate(y, asarray(head, device=y.device), variables))
    return [
        stack([row[i] for row in rows]).reshape((*y.shape, *x.shape))
        for i, x in enumerate(variables)
    ]
