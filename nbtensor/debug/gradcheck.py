"""Checking a gradient against finite differences."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.shaping import stack
from nbtensor.core.generator import preserved
from nbtensor.core.modes import pause
from nbtensor.core.nests import leaves_of, map_leaves, refilled
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import DType, complex128, float64
from nbtensor.graph.errors import DTypeError, GradientError
from nbtensor.transforms.grad import RecordedCall, differentiate, grad

_ONE_BY_ONE = 256  # a tensor with more elements is probed along a few random directions
_DIRECTIONS = 8

# A function from float64 tensors to float64 tensors.
_Flat: TypeAlias = Callable[[list[Tensor]], list[Tensor]]


def gradcheck(
    function: Callable[..., Any],
    *args: Any,
    order: int = 1,
    eps: float = 1e-6,
    rtol: float = 1e-4,
    atol: float = 1e-6,
) -> bool:
    """Check the derivatives of `function(*args)` against finite differences, in float64.

    Returns True, or raises a `GradientError` that names the worst derivative and both its values.
    Arguments and results that are not floats are passed over. Each call draws the same random
    numbers, so dropout can be checked too. A complex tensor counts as its real and imaginary
    parts, along a new first axis.

    Args:
        order: 2 checks the gradient of the gradient as well, and so on.
        eps: How far each input is moved to either side.
        rtol, atol: A derivative passes within atol + rtol * |finite difference|.
    """
    if order < 1 or not eps > 0:
        raise ValueError(f"gradcheck: order is {order} and eps is {eps}. Both must be above 0.")
    given, inputs = leaves_of(args), {}
    owners = [number for number, arg in enumerate(args) for _ in leaves_of(arg)]
    with pause():
        for place, leaf in enumerate(given):
            if _is_float(leaf):
                inputs[place] = _in_real_numbers(asarray(leaf, _widest(leaf)).detach())
                inputs[place]._storage.originals = (leaf,) if isinstance(leaf, Tensor) else ()
    if not inputs:
        raise DTypeError("gradcheck: no argument holds floats. Call gradcheck(f, x), with floats.")
    names = [_name(place, owners) for place in inputs]
    in_parts = {place for place in inputs if asarray(given[place]).dtype.kind == "c"}

    @functools.wraps(function)
    def flat(xs: list[Tensor]) -> list[Tensor]:
        moved = {
            place: x[0] + 1j * x[1] if place in in_parts else x
            for place, x in zip(inputs, xs, strict=True)
        }
        with preserved():
            result = function(*refilled(args, (moved.get(i, x) for i, x in enumerate(given))))
        return _float_results(result)

    rng = np.random.default_rng(0)
    check: _Flat = flat
    point, results = list(inputs.values()), None
    with pause():
        for reached in range(1, order + 1):
            if fault := _worst(check, point, names, results, rng, eps, rtol, atol):
                raise GradientError(
                    f"gradcheck{f', at order {reached}' if order > 1 else ''}: {fault}. Either a "
                    "gradient rule is wrong, or the function has a kink or a jump at this point, "
                    "as abs has at 0: try another point."
                )
            if reached < order:
                results = [f"(gradient of {name})" for name in names]
                check, heads = _gradient_of(check, point, rng)
                point, names = point + heads, names + ["head gradient"] * len(heads)
    return True


def _is_float(value: Any) -> bool:
    if isinstance(value, list | float | complex) or hasattr(value, "dtype"):
        return asarray(value).dtype.kind in "fc"
    return False


def _widest(value: Any) -> DType:
    return complex128 if asarray(value).dtype.kind == "c" else float64


def _in_real_numbers(x: Tensor) -> Tensor:
    """A complex tensor as its two parts along a new first axis."""
    return stack([x.real, x.imag]) if x.dtype.kind == "c" else x


def _name(place: int, owners: list[int]) -> str:
    number = owners[place]
    within = f" (its tensor {place - owners.index(number)})" if owners.count(number) > 1 else ""
    return f"argument {number}{within}"


def _float_results(result: Any) -> list[Tensor]:
    results = [_in_real_numbers(asarray(y)) for y in leaves_of(result) if _is_float(y)]
    if not results or any(y.dtype != float64 for y in results):
        found = map_leaves(lambda y: str(getattr(y, "dtype", type(y).__name__)), result)
        raise DTypeError(
            f"gradcheck: given float64, the function returned {found}. Finite differences need "
            "float64 results: keep to the dtype of the arguments."
        )
    return results


def _gradient_of(
    function: _Flat, point: list[Tensor], rng: np.random.Generator
) -> tuple[_Flat, list[Tensor]]:
    """(inputs, head gradients) -> the inputs' gradients, and some head gradients to try."""
    count = len(point)

    def weighted(xs: list[Tensor], heads: list[Tensor]) -> Any:
        pairs = zip(function([x.copy() for x in xs]), heads, strict=True)
        return sum((y * head).sum() for y, head in pairs)

    results = function([x.copy() for x in point])
    heads = [asarray(rng.normal(size=y.shape), device=y.device) for y in results]
    return lambda xs: grad(weighted)(xs[:count], xs[count:]), heads


def _probes(x: Tensor, rng: np.random.Generator) -> list[tuple[str, NDArray[Any]]]:
    """The directions in which to move an input, or to look at a result, each with its name."""
    if x.size > _ONE_BY_ONE:
        drawn = rng.normal(size=(_DIRECTIONS, *x.shape))
        return [(" along a random direction", direction) for direction in drawn]
    units = np.eye(x.size).reshape(x.size, *x.shape)
    places = [f" at {list(place)}" if place else "" for place in np.ndindex(x.shape)]
    return list(zip(places, units, strict=True))


def _worst(
    function: _Flat,
    point: list[Tensor],
    names: list[str],
    result_names: list[str] | None,
    rng: np.random.Generator,
    eps: float,
    rtol: float,
    atol: float,
) -> str | None:
    """The derivative that is furthest out of tolerance, in words; None if all are within it."""
    call = RecordedCall("gradcheck", function, 0, (point,), {})
    results: list[Tensor] = call.result
    call.refuse_originals(results)
    if result_names is None:
        several = len(results) > 1
        result_names = [f"result {i}" if several else "the result" for i in range(len(results))]
    looks = [(i, *probe) for i, y in enumerate(results) for probe in _probes(y, rng)]
    moves = [(j, *probe) for j, x in enumerate(point) for probe in _probes(x, rng)]
    if not looks or not moves:
        return None

    by_rule = np.empty((len(looks), len(moves)))
    for row, (i, _, head) in enumerate(looks):
        found = differentiate(results[i], asarray(head, device=results[i].device), call.variables)
        gradients = [gradient.numpy() for gradient in found]
        by_rule[row] = [_along(gradients[j], step) for j, _, step in moves]

    def moved(j: int, step: NDArray[Any]) -> list[NDArray[Any]]:
        xs = [x.copy() for x in point]
        xs[j] += asarray(step, device=xs[j].device)
        return [y.numpy() for y in function(xs)]

    by_steps = np.empty_like(by_rule)
    for column, (j, _, step) in enumerate(moves):
        sides = zip(moved(j, eps * step), moved(j, -eps * step), strict=True)
        slopes = [(above - below) / (2 * eps) for above, below in sides]
        by_steps[:, column] = [_along(slopes[i], head) for i, _, head in looks]

    with np.errstate(invalid="ignore"):
        excess = np.abs(by_rule - by_steps) - (atol + rtol * np.abs(by_steps))
    if (excess <= 0).all():
        return None
    worst = np.unravel_index(excess.argmax(), excess.shape)  # a NaN counts as the worst
    (i, where_result, _), (j, where_input, _) = looks[worst[0]], moves[worst[1]]
    return (
        f"the derivative of {result_names[i]}{where_result} by {names[j]}{where_input} is "
        f"{by_rule[worst]:.6g} by the backward pass, but {by_steps[worst]:.6g} by finite "
        f"differences ({np.count_nonzero(~(excess <= 0))} of {excess.size} derivatives differ)"
    )


def _along(values: NDArray[Any], direction: NDArray[Any]) -> float:
    used = direction != 0  # so that a NaN is blamed on its own element alone
    return float(values[used] @ direction[used])
