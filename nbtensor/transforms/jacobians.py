"""The Jacobian of a function: its product with a vector on either side, and all of it.

All come from the backward pass. `vjp` is that pass. It is linear in the gradient that it starts
from, so its own backward pass is `jvp`, and no op needs a second rule. `jacobian` maps it over the
rows of an identity matrix.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor.arrays.creation import arange, asarray, ones_like, zeros
from nbtensor.arrays.shaping import concat
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import Switch
from nbtensor.core.nests import leaves_of, map_leaves, refilled
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import positions
from nbtensor.transforms.grad import (
    RecordedCall,
    as_result,
    as_variable,
    differentiate,
    grad,
    handed_back,
    pull_back,
)
from nbtensor.transforms.vmap import vmap

MOST_ELEMENTS = 2**28  # in a Jacobian: a gigabyte of float32
_MOST_AT_ONCE = 2**23  # elements in one gradient on the way, for all the rows that go together


class _Linearised:
    """A recorded call of a function of `primals`, whose results may be a nest of any tensors."""

    def __init__(
        self, name: str, function: Callable[..., Any], primals: Sequence[Any], has_aux: bool
    ) -> None:
        if not callable(function):
            raise TypeError(f"{name} takes a function first, but got a {type(function).__name__}.")
        call = RecordedCall(name, function, range(len(primals)), primals, {}, has_aux)
        self.arguments, self.variables = call.wanted, call.variables
        self.aux = (handed_back(call.result[1]),) if has_aux else ()
        with Switch(recording=True):
            returned = call.result[0] if has_aux else call.result
            self.result = map_leaves(functools.partial(_as_tensor, name), returned)
        self.outputs: list[Tensor] = leaves_of(self.result)
        call.refuse_originals(self.outputs)
        self.roots = [y._node() for y in self.outputs]  # now, as the caller may write to them


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)`, and the function that takes a gradient of that back to the primals.

        y, back = nbt.vjp(f, x)
        (gradient,) = back(v)  # v @ Jacobian

    `v` has the structure and the shapes of `y`, and `back` returns a tuple with an entry for each
    primal. It can be called any number of times. With `has_aux`, `function` returns (result,
    anything else), and that is handed on as a third item.
    """
    call = _Linearised("vjp", function, primals, has_aux)
    like = refilled(call.result, call.roots)

    def back(cotangent: Any) -> Any:
        heads = _matched("vjp", "the vector", cotangent, "the result", like)
        return refilled(call.arguments, pull_back(call.roots, heads, call.variables))

    return handed_back(call.result), back, *call.aux


def jvp(
    function: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """`function(*primals)`, and how fast that changes as the primals move along `tangents`.

        y, slope = nbt.jvp(f, (x,), (v,))  # Jacobian @ v

    The tangents have the structure and the shapes of the primals, and the slope those of `y`. With
    `has_aux`, `function` returns (result, anything else), and that is handed on as a third item.
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            f"jvp takes the primals and the tangents as tuples, but got a {type(primals).__name__} "
            f"and a {type(tangents).__name__}. Write jvp(f, (x,), (v,))."
        )
    call = _Linearised("jvp", function, primals, has_aux)
    directions = _matched("jvp", "tangents", tuple(tangents), "primals", call.arguments)
    moving = [y for y in call.outputs if y._storage.tracked]
    with Switch(recording=True):
        # Their values drop out, but they must not be 0: a rule may check where a gradient arrives.
        heads = [as_variable("jvp", ones_like(y)) for y in moving]
        head_nodes = [head._node() for head in heads]
        gradients = pull_back([y._node() for y in moving], heads, call.variables, for_jvp=True)
    roots = [traced_or_self(g)._node() for g in gradients]
    found = iter(pull_back(roots, directions, head_nodes))
    slopes = [
        next(found) if y._storage.tracked else zeros(y.shape, y.dtype, device=y.device)
        for y in call.outputs
    ]
    return handed_back(call.result), refilled(call.result, slopes), *call.aux


def _as_tensor(name: str, value: Any) -> Tensor:
    if not (isinstance(value, int | float | complex | list) or hasattr(value, "shape")):
        raise TypeError(
            f"{name}: the function must return tensors, but it returned a {type(value).__name__}. "
            "To return more beside them, pass has_aux=True."
        )
    return traced_or_self(asarray(value))


def _matched(caller: str, name: str, nest: Any, other: str, like: Any) -> list[Tensor]:
    """A tensor from `nest` for each node in `like`, which has the same structure."""

    def parts(given: Any, wanted: Any, path: str) -> list[Tensor]:
        if isinstance(wanted, Node) and not isinstance(given, dict | tuple | None):
            x = asarray(given, wanted.dtype, device=wanted.device)
            if x.shape == wanted.shape:
                return [x]
            given = x
        elif isinstance(wanted, dict):
            if isinstance(given, dict) and given.keys() == wanted.keys():
                return [x for k in wanted for x in parts(given[k], wanted[k], f"{path}[{k!r}]")]
        elif isinstance(wanted, tuple | list) and _length(given) == len(wanted):
            return [x for i, w in enumerate(wanted) for x in parts(given[i], w, f"{path}[{i}]")]
        shapes = [map_leaves(lambda x: getattr(x, "shape", x), each) for each in (given, wanted)]
        raise ShapeError(
            f"{caller}: {name}{path} has shape {shapes[0]}, but {other}{path} has shape "
            f"{shapes[1]}. Give it the same shapes, in the same lists and dicts."
        )

    return parts(nest, like, "")


def _length(nest: Any) -> int | None:
    return len(nest) if isinstance(nest, tuple | list) else None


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
            "derivatives. For their product with a vector, use nbt.vjp or nbt.jvp."
        )
    if y.size == 0 or not variables:
        return [zeros((*y.shape, *x.shape), x.dtype, device=x.device) for x in variables]

    def row(place: Tensor) -> list[Tensor]:
        head = (positions(place, shape=y.shape) == place).astype(y.dtype)
        return differentiate(y, head, variables)

    # Each row has its own gradient at every node, so a large Jacobian goes in parts.
    first = min(x.number for x in variables)
    nodes = ancestry([y._node()], lambda node: node.number > first)
    widest = max([y.size, *(math.prod(node.shape) for node in nodes if node.tracked)])
    step = max(1, _MOST_AT_ONCE // widest)
    places = arange(y.size, device=y.device)
    parts = [vmap(row)(places[start : start + step]) for start in range(0, y.size, step)]
    return [
        (concat(block) if len(block) > 1 else block[0]).reshape((*y.shape, *x.shape))
        for block, x in zip(zip(*parts, strict=True), variables, strict=True)
    ]
