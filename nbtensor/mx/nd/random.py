"""Random arrays, from nbtensor's one generator. A seed does not give MXNet's own numbers.

A distribution's parameters are numbers or arrays. With arrays, `shape` numbers are drawn for each
of their elements. Without `shape`, one is.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor.arrays import random
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.shapes import as_shape
from nbtensor.mx.base import MXNetError, dtype_of
from nbtensor.mx.context import Context
from nbtensor.mx.nd.calling import lifted
from nbtensor.mx.nd.creation import made
from nbtensor.mx.nd.ndarray import NDArray
from nbtensor.mx.operators.operands import as_tuple
from nbtensor.mx.operators.picking import pick

__all__ = [
    "exponential",
    "gamma",
    "generalized_negative_binomial",
    "multinomial",
    "negative_binomial",
    "normal",
    "poisson",
    "randint",
    "randn",
    "shuffle",
    "uniform",
]


def _drawn(
    name: str,
    rule: Callable[..., Tensor],
    given: list[Any],
    shape: Any,
    dtype: Any,
    ctx: Any,
    out: Any,
) -> NDArray:
    """rule(*parameters, shape, dtype, device=...) as an array."""
    arrays = [x for x in given if type(x) is NDArray]
    like = arrays[0] if arrays else out
    ctx = arrays[0]._ctx if arrays else ctx
    dtype = dtype_of(like.dtype if dtype is None and like is not None else dtype)

    def make(device: Device) -> Tensor:
        own = arrays[0].shape if arrays else ()
        whole = own + as_shape(as_tuple(shape))
        whole = out.shape if shape is None and out is not None else whole or (1,)
        lined_up = own + (1,) * (len(whole) - len(own))
        parameters = [
            x._tensor.detach().reshape(lined_up) if type(x) is NDArray else _plain(x) for x in given
        ]
        return rule(*parameters, whole, dtype, device=device).astype(dtype, copy=False)

    return made(name, ctx, out, make)


def _plain(number: Any) -> Any:
    return number.item() if isinstance(number, np.generic) else number


def uniform(
    low: Any = 0,
    high: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
    name: str | None = None,
) -> NDArray:
    """Numbers spread evenly from `low` up to `high`."""
    return _drawn("uniform", random.uniform, [low, high], shape, dtype, ctx, out)


def normal(
    loc: Any = 0,
    scale: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
    name: str | None = None,
) -> NDArray:
    """Numbers from a normal distribution with mean `loc` and standard deviation `scale`."""
    return _drawn("normal", random.normal, [loc, scale], shape, dtype, ctx, out)


def randn(*shape: int, loc: Any = 0, scale: Any = 1, **where: Any) -> NDArray:
    """`normal`, with the sizes as separate arguments."""
    return normal(loc, scale, shape or None, **where)


def randint(
    low: int,
    high: int,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Whole numbers from `low` up to but without `high`; int32 by default."""
    dtype = "int32" if dtype is None and out is None else dtype
    return _drawn("randint", random.randint, [low, high], shape, dtype, ctx, out)


def exponential(
    scale: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Waiting times with mean `scale`."""
    return _drawn("exponential", random.exponential, [scale], shape, dtype, ctx, out)


def gamma(
    alpha: Any = 1,
    beta: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Numbers from a gamma distribution with concentration `alpha` and mean alpha * beta."""
    return _drawn("gamma", random.gamma, [alpha, beta], shape, dtype, ctx, out)


def _counts(rate: Any, shape: Any, dtype: Any, *, device: Device) -> Tensor:
    """Poisson counts. NumPy draws them, from a seed that our generator draws."""
    source = np.random.default_rng(int(random.randint(2**48, device=CPU)))
    counts = source.poisson(rate.numpy() if isinstance(rate, Tensor) else rate, shape)
    return nbt.tensor(counts, dtype, device=device)


def _mixed_counts(a: Any, scale: Any, shape: Any, dtype: Any, *, device: Device) -> Tensor:
    rates = random.gamma(a, scale, shape, nbt.float64, device=device)
    return _counts(rates, shape, dtype, device=device)


def poisson(
    lam: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Counts of events that come at the rate `lam`, as floats."""
    return _drawn("poisson", _counts, [lam], shape, dtype, ctx, out)


def negative_binomial(
    k: Any = 1,
    p: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Counts of failures before `k` successes, each of which has the chance `p`."""
    return _drawn("negative_binomial", _mixed_counts, [k, (1 - p) / p], shape, dtype, ctx, out)


def generalized_negative_binomial(
    mu: Any = 1,
    alpha: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Context | None = None,
    out: NDArray | None = None,
) -> NDArray:
    """Counts with mean `mu` and variance mu + alpha * mu**2."""
    alpha = alpha + (alpha == 0) * 1e-12  # in the limit, a Poisson distribution
    given = [1 / alpha, mu * alpha]
    return _drawn("generalized_negative_binomial", _mixed_counts, given, shape, dtype, ctx, out)


def _multinomial(data: Tensor, shape: Any, get_prob: bool, dtype: Any) -> Any:
    each, classes = as_shape(as_tuple(shape)), data.shape[-1]
    whole = data.shape[:-1] + each or (1,)
    rows = data.reshape(-1, 1, classes)
    draws = random.unit(whole, nbt.float64, data.device).reshape(len(rows), -1, 1)
    edges = nbt.cumsum(rows.detach(), -1, dtype=nbt.float64)
    chosen = (edges[..., :-1] <= draws).sum(-1)
    found = chosen.reshape(whole).astype(dtype_of(dtype))
    if not get_prob:
        return found
    chances = pick(nbt.broadcast_to(rows, (*chosen.shape, classes)), chosen)
    return [found, nbt.log(chances).reshape(whole)]


_sample_classes = lifted("multinomial", _multinomial)
_shuffled = lifted("shuffle", random.permutation)


def multinomial(
    data: NDArray, shape: Any = None, get_prob: bool = False, out: Any = None, dtype: Any = "int32"
) -> Any:
    """Class numbers, drawn with the probabilities along the last axis of `data`.

    With `get_prob`, also the logarithm of the probability of each, which has a gradient.
    """
    return _sample_classes(data, shape, get_prob, dtype, out=out)


def shuffle(data: NDArray, out: NDArray | None = None) -> Any:
    """The rows in random order."""
    return _shuffled(data, out=out)


def _like(draw: Callable[..., NDArray]) -> Callable[..., NDArray]:
    def function(data: NDArray, *args: Any, **settings: Any) -> NDArray:
        return draw(*args, shape=data.shape, dtype=data.dtype, ctx=data.ctx, **settings)

    function.__doc__ = f"`{draw.__name__}`, in the shape, dtype and context of `data`."
    return function


def _by_rate(lam: Any = 1, *args: Any, **settings: Any) -> NDArray:
    """Waiting times with mean 1 / lam."""
    return exponential(1 / lam, *args, **settings)


def _old(draw: Callable[..., NDArray], count: int) -> Callable[..., NDArray]:
    """The function as `nd.random_...` has it, with the context before the dtype."""

    def function(*args: Any, **settings: Any) -> NDArray:
        if len(args) > count + 4:
            raise MXNetError(f"{draw.__name__} takes at most {count + 4} arguments by position.")
        rest = dict(zip(("shape", "ctx", "dtype", "out"), args[count:], strict=False))
        return draw(*args[:count], **rest, **settings)

    function.__doc__ = draw.__doc__
    return function


def _sample_normal(mu: NDArray, sigma: NDArray, *args: Any, **settings: Any) -> NDArray:
    """`normal`, for arrays of means and standard deviations."""
    return normal(mu, sigma, *args, **settings)


def _sample_multinomial(
    data: NDArray, shape: Any = None, get_prob: bool = False, dtype: Any = "int32", out: Any = None
) -> Any:
    """`multinomial`."""
    return multinomial(data, shape, get_prob, out, dtype)


# What `nd` itself has from before there was `nd.random`.
OLD_NAMES: dict[str, Callable[..., Any]] = {}
for _name, _draw, _count in (
    ("uniform", uniform, 2),
    ("normal", normal, 2),
    ("gamma", gamma, 2),
    ("exponential", _by_rate, 1),
    ("poisson", poisson, 1),
    ("negative_binomial", negative_binomial, 2),
    ("generalized_negative_binomial", generalized_negative_binomial, 2),
):
    OLD_NAMES |= {f"random_{_name}": _old(_draw, _count), f"sample_{_name}": _draw}
    globals()[f"{_name}_like"] = _like(_draw)
    __all__ += [f"{_name}_like"]
OLD_NAMES |= {
    "normal": OLD_NAMES["random_normal"],
    "uniform": OLD_NAMES["random_uniform"],
    "random_randint": _old(randint, 2),
    "sample_normal": _sample_normal,
    "sample_multinomial": _sample_multinomial,
    "shuffle": shuffle,
}


def __dir__() -> list[str]:
    return __all__  # books teach `dir(nd.random)` as the way to see what there is
