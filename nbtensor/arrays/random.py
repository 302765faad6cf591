"""Random tensors. One seed gives the same numbers on every back end, eager or compiled."""

import math
import operator
from typing import Any, Never

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.elementwise import erf, exp, log, log1p, logaddexp, maximum, sqrt, where
from nbtensor.arrays.fusing import fused
from nbtensor.arrays.selecting import argsort, searchsorted, take
from nbtensor.arrays.shaping import broadcast_to
from nbtensor.core import generator, on_cpu
from nbtensor.core.gradients import keep_gradient
from nbtensor.core.modes import MODE
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.tensor import Tensor, apply, wrap
from nbtensor.graph.devices import CPU, Device, as_device
from nbtensor.graph.dtypes import DType, as_dtype, float16, float32, float64, int64
from nbtensor.graph.errors import DTypeError, ShapeError, refusal
from nbtensor.graph.shapes import as_shape, broadcast, one_axis
from nbtensor.graph.sizes import Shape
from nbtensor.ops import functions
from nbtensor.ops import random as ops
from nbtensor.ops.indexing import refuse


def seed(seed: int) -> None:
    """Restart the generator. Any integer will do; it is taken modulo 2**64."""
    if MODE.get().trace:
        raise refusal("it seeds the random generator")
    generator.set_state((operator.index(seed) % 2**64, 0, 0))
    on_cpu.forget_sizes()


def float_dtype(dtype: Any) -> DType:
    found = float32 if dtype is None else as_dtype(dtype)
    if found.kind != "f":
        raise DTypeError(f"These random numbers are floats, not {found}. For integers use randint.")
    return found


def unit(shape: Any, dtype: Any, device: Device | None) -> Tensor:
    """One draw of numbers in [0, 1)."""
    shape, mode = as_shape(shape), MODE.get()
    if dtype is float32 and device is CPU and mode.trace is None and not mode.keep:
        count = math.prod(shape)
        if type(count) is int and count <= generator.SMALL:
            return wrap(generator.small_draw(count).reshape(shape))
    attrs = {"shape": shape, "dtype": float_dtype(dtype)}
    numbers: Tensor = apply(ops.uniform, (generator.next_key(as_device(device)),), attrs)
    return numbers


def layout(
    name: str, shape: Any, device: Device | None, *parameters: Any
) -> tuple[Shape, Device | None, list[Any]]:
    """The shape and device to draw with (by default the parameters'), and the parameters."""
    device = device or next((x.device for x in parameters if isinstance(x, Tensor)), None)
    values = [asarray(x, device=device) if isinstance(x, list | tuple) else x for x in parameters]
    own = broadcast(name, *(getattr(x, "shape", ()) for x in values))
    shape = own if shape is None else as_shape(shape)
    if own and broadcast(name, own, shape) != shape:  # one number would be used several times
        raise ShapeError(f"{name}: parameters of shape {own} do not fit in shape {shape}.")
    return shape, device, values


def uniform(
    low: Any = 0.0,
    high: Any = 1.0,
    shape: Any = None,
    dtype: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """Numbers spread evenly from `low` up to `high`."""
    if misspelt:
        refuse_keywords(misspelt)
    shape, device, (low, high) = layout("uniform", shape, device, low, high)
    return unit(shape, dtype, device) * (high - low) + low


def normal(
    loc: Any = 0.0,
    scale: Any = 1.0,
    shape: Any = None,
    dtype: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """Numbers from a normal distribution with mean `loc` and standard deviation `scale`."""
    if misspelt:
        refuse_keywords(misspelt)
    if isinstance(scale, int | float) and not scale >= 0:
        raise ValueError(f"normal: the scale is {scale}. A standard deviation is 0 or more.")
    shape, device, (loc, scale) = layout("normal", shape, device, loc, scale)
    half = dtype is not None and as_dtype(dtype) == float16  # too coarse to draw the tails with
    u, v = (unit(shape, float32 if half else dtype, device) for _ in range(2))
    (z,) = fused(_box_muller, [u, v]) or _box_muller(u, v)
    return (z.astype(float16) if half else z) * scale + loc


def _box_muller(u: Tensor, v: Tensor) -> list[Tensor]:
    """A random radius and a random angle give a normal x coordinate."""
    return [functions.sqrt(-2 * functions.log(1 - u)) * functions.cos(2 * math.pi * v)]


def randint(
    low: int,
    high: int | None = None,
    shape: Any = (),
    dtype: Any = int64,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """Whole numbers from `low` up to but without `high`. One argument is `high`."""
    if misspelt:
        refuse_keywords(misspelt)
    low, high = (0, low) if high is None else (low, high)
    dtype = int64 if dtype is None else as_dtype(dtype)
    if not 0 < (count := operator.index(high) - operator.index(low)) <= 2**48:
        raise ValueError(f"randint: got {low} to {high}. Choose a range of 1 to 2**48 numbers.")
    if dtype.kind in "ui" and not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
        raise ValueError(f"randint: {low} to {high} does not fit in {dtype}. Widen it.")
    return ((unit(shape, float64, device) * count).astype(int64) + low).astype(dtype, copy=False)


_GAMMA_TRIES = 12  # each succeeds with a chance above 0.95, so all fail less than once in 2**51
_NEWTON_STEPS = 6  # enough for float64 at the ends of the range, where it is slowest


def _checked(name: str, value: Any, rule: str, holds: Any) -> Any:
    """`value`, unless it is a bad parameter. Traced code looks when it runs, and uses that."""
    if isinstance(holds, Tensor) and holds._data is None:
        return where(refuse(~holds.all(), message=f"{name}: {rule}."), math.nan, value)
    if not bool(holds.all()):
        raise ValueError(f"{name}: {rule}, but got {np.array2string(asarray(value).numpy())}.")
    return value


def _open_unit(shape: Any, device: Device | None) -> Tensor:
    """float64 in (0, 1), so that its logarithm is finite."""
    return maximum(unit(shape, float64, device), 2.0**-54)


def bernoulli(
    p: Any = 0.5,
    shape: Any = None,
    dtype: Any = float32,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """1 with probability `p`, otherwise 0."""
    if misspelt:
        refuse_keywords(misspelt)
    shape, device, (p,) = layout("bernoulli", shape, device, p)
    p = _checked("bernoulli", p, "p runs from 0 to 1", np.logical_and(p >= 0, p <= 1))
    return (unit(shape, float64, device) < p).astype(dtype, copy=False)


def exponential(
    scale: Any = 1.0,
    shape: Any = None,
    dtype: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """Waiting times with mean `scale`."""
    if misspelt:
        refuse_keywords(misspelt)
    shape, device, (scale,) = layout("exponential", shape, device, scale)
    scale = _checked("exponential", scale, "the scale is 0 or more", np.greater_equal(scale, 0))
    return -log1p(-unit(shape, dtype, device)) * scale


def truncated_normal(
    loc: Any = 0.0,
    scale: Any = 1.0,
    shape: Any = None,
    dtype: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """Normal numbers, but none further than two times `scale` from `loc`."""
    if misspelt:
        refuse_keywords(misspelt)
    shape, device, (loc, scale) = layout("truncated_normal", shape, device, loc, scale)
    scale = _checked(
        "truncated_normal", scale, "the scale is 0 or more", np.greater_equal(scale, 0)
    )
    # Solve erf(z) = p by Newton's method. It never overshoots from here, as erf only flattens.
    p = (2 * unit(shape, float64, device) - 1) * math.erf(math.sqrt(2))
    z = p * (math.sqrt(math.pi) / 2) * (1 + p * p * (math.pi / 12))
    for _ in range(_NEWTON_STEPS):
        z = z + (p - erf(z)) * exp(z * z) * (math.sqrt(math.pi) / 2)
    return (math.sqrt(2) * z).astype(float_dtype(dtype)) * scale + loc


def gumbel(
    loc: Any = 0.0,
    scale: Any = 1.0,
    shape: Any = None,
    dtype: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """The noise that, added to logits, makes their argmax a sample."""
    if misspelt:
        refuse_keywords(misspelt)
    shape, device, (loc, scale) = layout("gumbel", shape, device, loc, scale)
    scale = _checked("gumbel", scale, "the scale is 0 or more", np.greater_equal(scale, 0))
    return (-log(-log(_open_unit(shape, device)))).astype(float_dtype(dtype)) * scale + loc


def _log_gamma(name: str, a: Any, shape: Any, device: Device | None) -> Tensor:
    """The logarithm of a gamma variate, by Marsaglia and Tsang's method."""
    a = asarray(a, float64, device=device)
    keep_gradient(a, f"{name} has no gradient for its concentration. Pass a.detach().")
    a = _checked(name, a, "a concentration is above 0", a > 0)
    d = a + 2 / 3  # they need a concentration above 1, so draw for a + 1 and correct it below
    found = log(d)
    for _ in range(_GAMMA_TRIES):
        z = normal(shape=shape, dtype=float64, device=device)
        root = 1 + z / sqrt(9 * d)
        log_v = 3 * log(where(root > 0, root, 1))
        bound = z * z / 2 + d * (1 - exp(log_v) + log_v)
        found = where((root > 0) & (log(_open_unit(shape, device)) < bound), log(d) + log_v, found)
    return found + log(_open_unit(shape, device)) / a


def gamma(
    a: Any,
    scale: Any = 1.0,
    shape: Any = None,
    dtype: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """Numbers from a gamma distribution with concentration `a` and mean a * scale."""
    if misspelt:
        refuse_keywords(misspelt)
    shape, device, (a, scale) = layout("gamma", shape, device, a, scale)
    scale = _checked("gamma", scale, "the scale is 0 or more", np.greater_equal(scale, 0))
    return exp(_log_gamma("gamma", a, shape, device)).astype(float_dtype(dtype)) * scale


def beta(
    a: Any,
    b: Any,
    shape: Any = None,
    dtype: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """Numbers from 0 to 1 from a beta distribution, with mean a / (a + b)."""
    if misspelt:
        refuse_keywords(misspelt)
    shape, device, (a, b) = layout("beta", shape, device, a, b)
    x, y = (_log_gamma("beta", each, shape, device) for each in (a, b))
    return exp(x - logaddexp(x, y)).astype(float_dtype(dtype))


def multivariate_normal(mean: Any, cov: Any, shape: Any = (), **misspelt: Never) -> Tensor:
    """(*shape, n): normal vectors with this mean and this positive definite covariance."""
    if misspelt:
        refuse_keywords(misspelt)
    from nbtensor.arrays.linalg import cholesky

    mean, cov = asarray(mean), asarray(cov)
    if mean.ndim != 1 or cov.shape != mean.shape * 2:
        raise ShapeError(
            f"multivariate_normal: the mean has shape {mean.shape} and the covariance "
            f"{cov.shape}. Pass (n,) and (n, n)."
        )
    root = cholesky(cov)
    z = normal(shape=(*as_shape(shape), mean.size), dtype=root.dtype, device=root.device)
    return mean + z @ root.T


def categorical(logits: Any, shape: Any = None, **misspelt: Never) -> Tensor:
    """Class numbers, drawn with the probabilities softmax(logits) along the last axis."""
    if misspelt:
        refuse_keywords(misspelt)
    logits = asarray(logits).detach()
    one_axis("categorical", -1, logits.shape)
    rule = "each line needs a finite logit, and no NaN"
    logits = _checked("categorical", logits, rule, logits.max(-1) > -math.inf)
    if shape is not None:
        logits = broadcast_to(logits, (*as_shape(shape), logits.shape[-1]))
    return (logits + gumbel(shape=logits.shape, dtype=float64, device=logits.device)).argmax(-1)


def permutation(x: Any, axis: int = 0, *, device: Device | None = None) -> Tensor:
    """A copy of `x` in random order along `axis`. A number stands for `arange(x)`."""
    if isinstance(x, int | np.integer):
        return argsort(unit(x, float64, device))
    x = asarray(x, device=device)
    count = x.shape[one_axis("permutation", axis, x.shape)]
    return take(x, argsort(unit(count, float64, x.device)), axis)


def shuffle(x: Tensor, axis: int = 0) -> None:
    """Put `x` in random order along `axis`, in place."""
    if not isinstance(x, Tensor):
        raise TypeError(f"shuffle takes a tensor, not {type(x).__name__}. Use permutation.")
    x[...] = permutation(x, axis)


def choice(
    x: Any,
    shape: Any = (),
    replace: bool = True,
    p: Any = None,
    *,
    device: Device | None = None,
    **misspelt: Never,
) -> Tensor:
    """Rows of `x`, picked evenly or in proportion to `p`. A number stands for `arange(x)`."""
    if misspelt:
        refuse_keywords(misspelt)
    number = isinstance(x, int | np.integer)
    x = operator.index(x) if number else asarray(x, device=device)
    device = device or next((t.device for t in (x, p) if isinstance(t, Tensor)), None)
    count, shape = x if number else len(x), as_shape(shape)
    wanted = math.prod(shape)
    if count < (1 if replace else wanted):
        raise ValueError(f"choice: cannot pick {wanted} from {count} with replace={replace}.")
    if p is not None:
        places = _weighted(asarray(p, float64, device=device).detach(), count, wanted, replace)
    elif replace:
        places = randint(count, shape=wanted, device=device)
    else:
        places = permutation(count, device=device)[:wanted].copy()
    return places.reshape(shape) if number else x[places.reshape(shape)]


def _weighted(p: Tensor, count: int, wanted: int, replace: bool) -> Tensor:
    if p.shape != (count,):
        raise ShapeError(f"choice: p has shape {p.shape}. Pass one weight for each of {count}.")
    p = _checked("choice", p, "weights are finite, and 0 or more", (p >= 0) & (p < math.inf))
    needed = 1 if replace else wanted
    p = _checked("choice", p, f"at least {needed} weights must be above 0", (p > 0).sum() >= needed)
    if replace:
        edges = p.cumsum()
        return searchsorted(edges / edges[-1], unit(wanted, float64, p.device), "right")
    # Each runs a race at its own speed, and the first to arrive are taken.
    speeds = where(p > 0, p / -log(_open_unit(count, p.device)), -1)
    return argsort(speeds, descending=True)[:wanted].copy()
