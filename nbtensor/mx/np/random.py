"""`np.random`. Parameters may be arrays; with no `size`, their shape is the result's."""

from typing import Any

import numpy

import nbtensor as nbt
from nbtensor import random
from nbtensor.core.tensor import Tensor
from nbtensor.mx.base import dtype_of
from nbtensor.mx.context import device_of
from nbtensor.mx.lifting import lift
from nbtensor.mx.np.multiarray import on_host

__all__ = [
    "beta", "chisquare", "choice", "exponential", "gamma", "gumbel", "logistic", "lognormal",
    "multinomial", "multivariate_normal", "normal", "pareto", "power", "rand", "randint", "randn",
    "rayleigh", "shuffle", "uniform", "weibull",
]  # fmt: skip


def _shape(size: Any, *parameters: Any) -> Any:
    if size is not None:
        return size
    return nbt.broadcast_shapes(*(getattr(x, "shape", None) or numpy.shape(x) for x in parameters))


def _waits(name: str, a: Any, size: Any, ctx: Any) -> Tensor:
    """Standard exponential draws, for a distribution whose parameter `a` must be above 0."""
    if not nbt.all(nbt.asarray(a) > 0):
        raise ValueError(f"{name}: the parameter must be above 0, but got {a}.")
    return random.exponential(shape=_shape(size, a), device=device_of(ctx))


@lift
def uniform(
    low: Any = 0.0,
    high: Any = 1.0,
    size: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
) -> Tensor:
    """Numbers spread evenly from `low` up to `high`."""
    return random.uniform(low, high, size, dtype_of(dtype), device=device_of(ctx))


@lift
def normal(
    loc: Any = 0.0,
    scale: Any = 1.0,
    size: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
) -> Tensor:
    """Normal numbers with mean `loc` and standard deviation `scale`."""
    return random.normal(loc, scale, size, dtype_of(dtype), device=device_of(ctx))


def rand(*size: int, **kwargs: Any) -> Any:
    """Numbers spread evenly from 0 up to 1."""
    return uniform(size=size, **kwargs)


def randn(*size: int, **kwargs: Any) -> Any:
    """Standard normal numbers."""
    return normal(size=size, **kwargs)


@lift
def lognormal(
    mean: Any = 0.0,
    sigma: Any = 1.0,
    size: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
) -> Tensor:
    """Numbers whose logarithm is normal."""
    return nbt.exp(random.normal(mean, sigma, size, dtype_of(dtype), device=device_of(ctx)))


@lift
def randint(
    low: int,
    high: int | None = None,
    size: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
) -> Tensor:
    """Whole numbers from `low` up to, but without, `high`; int64 by default."""
    dtype = nbt.int64 if dtype is None else dtype_of(dtype)
    return random.randint(low, high, _shape(size), dtype, device=device_of(ctx))


@lift
def choice(
    a: Any, size: Any = None, replace: bool = True, p: Any = None, ctx: Any = None, out: Any = None
) -> Tensor:
    """Elements of `a`, or of `arange(a)`, picked evenly or with the chances `p`."""
    return random.choice(a, _shape(size), replace, p, device=device_of(ctx))


def shuffle(x: Any) -> None:
    """Put the rows of `x` in random order, in place."""
    x._write(random.permutation(x._tensor))


@lift
def multinomial(n: int, pvals: Any, size: Any = None, *, ctx: Any = None) -> Tensor:
    """How often each outcome comes up in `n` trials. The last takes the chance that is left."""
    chances = numpy.array(on_host(pvals), numpy.float64)
    if chances.ndim != 1 or not (chances >= 0).all() or chances[:-1].sum() > 1 + 1e-5:
        raise ValueError(f"multinomial: pvals is one row of chances with sum 1, not {chances}.")
    chances[-1] = max(0, 1 - chances[:-1].sum())
    # NumPy counts without making each trial. Its seed comes from ours, so the draw repeats.
    counter = numpy.random.default_rng(random.randint(2**31, shape=4).tolist())
    counts = counter.multinomial(n, chances / chances.sum(), size)
    return nbt.tensor(counts, nbt.int64, device=device_of(ctx))


@lift
def multivariate_normal(
    mean: Tensor, cov: Tensor, size: Any = None, check_valid: Any = None, tol: Any = None
) -> Tensor:
    """Normal vectors with this mean and covariance, or with a batch of them."""
    batch = _shape(size, mean[..., 0], cov[..., 0, 0])
    shape = (*numpy.atleast_1d(batch).tolist(), mean.shape[-1], 1)
    noise = random.normal(shape=shape, dtype=cov.dtype, device=cov.device)
    return mean + (nbt.linalg.cholesky(cov) @ noise)[..., 0]


@lift
def exponential(scale: Any = 1.0, size: Any = None, ctx: Any = None, out: Any = None) -> Tensor:
    """Waiting times with mean `scale`."""
    return random.exponential(scale, size, device=device_of(ctx))


@lift
def gamma(
    shape: Any,
    scale: Any = 1.0,
    size: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
) -> Tensor:
    """Gamma numbers with mean shape * scale."""
    return random.gamma(shape, scale, size, dtype_of(dtype), device=device_of(ctx))


@lift
def beta(a: Any, b: Any, size: Any = None, dtype: Any = None, ctx: Any = None) -> Tensor:
    """Beta numbers, from 0 to 1, with mean a / (a + b)."""
    return random.beta(a, b, size, dtype_of(dtype), device=device_of(ctx))


def chisquare(df: Any, size: Any = None, dtype: Any = None, ctx: Any = None) -> Any:
    """Sums of `df` squared normal numbers."""
    return gamma(df / 2, 2.0, size, dtype, ctx)


@lift
def gumbel(
    loc: Any = 0.0, scale: Any = 1.0, size: Any = None, ctx: Any = None, out: Any = None
) -> Tensor:
    """Gumbel numbers: the distribution of a maximum."""
    return random.gumbel(loc, scale, size, device=device_of(ctx))


@lift
def logistic(
    loc: Any = 0.0, scale: Any = 1.0, size: Any = None, ctx: Any = None, out: Any = None
) -> Tensor:
    """Numbers whose cumulative distribution is a sigmoid."""
    shape = _shape(size, loc, scale)
    first, second = (random.gumbel(shape=shape, device=device_of(ctx)) for _ in range(2))
    return (first - second) * scale + loc


@lift
def rayleigh(scale: Any = 1.0, size: Any = None, ctx: Any = None, out: Any = None) -> Tensor:
    """The lengths of normal vectors in the plane."""
    return nbt.sqrt(2 * _waits("rayleigh", scale, size, ctx)) * scale


@lift
def weibull(a: Any, size: Any = None, ctx: Any = None, out: Any = None) -> Tensor:
    """Waiting times to the power 1 / a."""
    return _waits("weibull", a, size, ctx) ** (1 / a)


@lift
def pareto(a: Any, size: Any = None, ctx: Any = None, out: Any = None) -> Tensor:
    """Numbers from 0 up, whose tail falls as the power `a`."""
    return nbt.expm1(_waits("pareto", a, size, ctx) / a)


@lift
def power(a: Any, size: Any = None, *, ctx: Any = None) -> Tensor:
    """Numbers from 0 to 1 whose density is a * x ** (a - 1)."""
    return nbt.exp(-_waits("power", a, size, ctx) / a)


def __dir__() -> list[str]:
    return list(__all__)
