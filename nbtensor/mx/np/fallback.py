"""The functions that NumPy itself computes, on copies of the values. They have no gradient."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy

from nbtensor.arrays.creation import tensor
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.context import Context, as_context, device_of
from nbtensor.mx.gradients import is_in_graph
from nbtensor.mx.lifting import unwrap
from nbtensor.mx.np.multiarray import ndarray, on_host

NAMES = """
allclose apply_along_axis apply_over_axes argpartition argwhere array_equal array_equiv choose
compress corrcoef correlate count_nonzero cov diag_indices_from digitize divmod extract flatnonzero
float_power frexp heaviside histogram2d histogram_bin_edges histogramdd i0 interp intersect1d
isclose isin ix_ lexsort min_scalar_type modf nanargmax nanargmin nancumprod nancumsum nanmax
nanmedian nanmin nanpercentile nanprod nanquantile packbits partition piecewise poly polyadd polydiv
polyfit polyint polymul polysub promote_types ptp result_type rollaxis roots searchsorted select
setdiff1d setxor1d signbit spacing take_along_axis tril_indices_from trim_zeros triu_indices_from
union1d unpackbits unwrap vander
""".split()  # noqa: SIM905


def on_numpy(function: Callable[..., Any], name: str | None = None) -> Callable[..., Any]:
    """NumPy's `function` for `mx.np` arrays. Arrays come back as such, and scalars as NumPy's."""
    name = name or function.__name__

    def call(*args: Any, **kwargs: Any) -> Any:
        seen: list[BaseArray] = []
        if kwargs.get("out") is not None:
            raise TypeError(f"{name} runs on NumPy and has no out=. Assign instead: out[:] = ...")
        args = on_host(unwrap(args, name, True, seen))
        kwargs = {key: on_host(unwrap(x, name, True, seen)) for key, x in kwargs.items()}
        result = function(*args, **kwargs)
        if (
            MODE.get().recording
            and _has_floats(result)
            and any(is_in_graph(traced_or_self(x._tensor)) for x in seen)
        ):
            raise ValueError(
                f"{name} runs on NumPy and has no gradient. Call it outside autograd.record(), or "
                "on x.detach()."
            )
        return _arrays(result, seen[0].ctx if seen else as_context(None))

    call.__name__ = call.__qualname__ = name
    call.__doc__ = f"NumPy's `{name}`, with no gradient."
    return call


def for_numpy(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What `numpy.<function>` does with `mx.np` arrays: our function of that name, if one fits."""
    path = {"numpy": "nbtensor.mx.np", "numpy.linalg": "nbtensor.mx.np.linalg"}
    module = import_module(path[function.__module__]) if function.__module__ in path else None
    if module is not None and function.__name__ in module.__all__:
        ours = getattr(module, function.__name__)
        try:
            inspect.signature(ours).bind(*args, **options)
        except TypeError:
            pass
        else:
            return ours(*args, **options)
    return on_numpy(function)(*args, **options)


def _has_floats(result: Any) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_has_floats, result))
    return isinstance(result, numpy.ndarray | numpy.generic) and result.dtype.kind == "f"


def _arrays(result: Any, ctx: Context) -> Any:
    if isinstance(result, numpy.ndarray):
        return ndarray._wrap(tensor(result, device=device_of(ctx)), ctx)
    if isinstance(result, list | tuple):
        items = [_arrays(item, ctx) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return result


def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    return numpy.bincount(x, weights, minlength).astype((x if weights is None else weights).dtype)


def _histogram(
    a: Any,
    bins: Any = 10,
    range: Any = None,
    normed: Any = None,
    weights: Any = None,
    density: Any = None,
) -> Any:
    counts, edges = numpy.histogram(a, bins, range, density=density or normed, weights=weights)
    return [counts, edges.astype(a.dtype if a.dtype.kind == "f" else numpy.float32)]


def _in1d(ar1: Any, ar2: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    return numpy.isin(ar1, ar2, assume_unique, invert).ravel()


def _unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    found = numpy.unique(ar, return_index, return_inverse, return_counts, axis)  # type: ignore[call-overload]
    return (found[0], *map(numpy.ravel, found[1:])) if isinstance(found, tuple) else found


def _unravel_index(indices: Any, shape: Any, order: Any = "C") -> Any:
    return numpy.unravel_index(numpy.asarray(indices).astype(numpy.int64), shape, order)


# With these, MXNet differs from today's NumPy, or NumPy has dropped the name.
FUNCTIONS = {name: on_numpy(getattr(numpy, name), name) for name in NAMES} | {
    "alltrue": on_numpy(numpy.all, "alltrue"),
    "bincount": on_numpy(_bincount, "bincount"),
    "histogram": on_numpy(_histogram, "histogram"),
    "in1d": on_numpy(_in1d, "in1d"),
    "lcm": on_numpy(numpy.lcm),
    "msort": on_numpy(lambda a: numpy.sort(a, 0), "msort"),
    "trapz": on_numpy(numpy.trapezoid, "trapz"),
    "unique": on_numpy(_unique, "unique"),
    "unravel_index": on_numpy(_unravel_index, "unravel_index"),
}
