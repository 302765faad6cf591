"""Random arrays, from nbtensor's one generator. A seed does not give MXNet's own numbers.

A distribution's parameters are numbers or arrays. With arrays, `shape` numbers are drawn for each
of their elements. Without `shape`, one is.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import numpy as np

import nbtensor as nbt
from nbtensor.arrays import random
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.shapes import as_shape
from nbtensor.mx.base import dtype_of
from nbtensor.mx.lifting import Function, lift
from nbtensor.mx.nd.creation import create
from nbtensor.mx.nd.ndarray import NDArray
from nbtensor.mx.operators.operands import as_tuple
from nbtensor.mx.operators.picking import pick

_OPTIONS = ("shape", "dtype", "ctx", "out", "name")
_OLD_OPTIONS = ("shape", "ctx", "dtype", "out", "name")  # the order in `nd.random_...`
_REQUIRED = Parameter.empty


class _Distribution(NamedTuple):
    draw: Callable[..., Tensor]  # (*parameters, shape, dtype, device=...)
    parameters: dict[str, Any]  # with their defaults
    doc: str
    dtype: str = "float32"


def _sampler(name: str, of: _Distribution, options: tuple[str, ...] = _OPTIONS) -> Function:
    """The function that takes a distribution's parameters, and then these options."""
    defaults = of.parameters | dict.fromkeys(options)
    needed = {key for key, x in defaults.items() if x is _REQUIRED}
    signature = Signature(
        [Parameter(key, Parameter.POSITIONAL_OR_KEYWORD, default=x) for key, x in defaults.items()]
    )

    def sampler(*args: Any, **settings: Any) -> NDArray:
        given = dict(zip(defaults, args, strict=False), **settings)
        if len(given) != len(args) + len(settings) or not needed <= given.keys() <= defaults.keys():
            raise TypeError(
                f"{name} takes {signature}, but got {len(args)} by position and {list(settings)}."
            )
        given = defaults | given
        parameters = [given[key] for key in of.parameters]
        shape, dtype, ctx, out = given["shape"], given["dtype"], given["ctx"], given["out"]
        arrays = [x for x in parameters if type(x) is NDArray]
        like = arrays[0] if arrays else out
        if dtype is None:
            dtype = of.dtype if like is None else like.dtype
        dtype, own = dtype_of(dtype), arrays[0].shape if arrays else ()

        def make(device: Device) -> Tensor:
            whole = own + as_shape(as_tuple(shape))
            whole = out.shape if shape is None and out is not None else whole or (1,)
            lined_up = own + (1,) * (len(whole) - len(own))
            values = [_parameter(x, lined_up) for x in parameters]
            return of.draw(*values, whole, dtype, device=device).astype(dtype, copy=False)

        return create(name, arrays[0]._ctx if arrays else ctx, out, make)

    sampler.__name__ = sampler.__qualname__ = name
    sampler.__doc__, sampler.__signature__ = of.doc, signature  # type: ignore[attr-defined]
    return sampler


def _parameter(x: Any, shape: tuple[int, ...]) -> Any:
    if type(x) is NDArray:
        return x._tensor.detach().reshape(shape)
    return x.item() if isinstance(x, np.generic) else x


def _counts(rate: Any, shape: Any, dtype: Any, *, device: Device) -> Tensor:
    """Poisson counts. NumPy draws them, from a seed that our generator draws."""
    source = np.random.default_rng(int(random.randint(2**48, device=CPU)))
    counts = source.poisson(rate.numpy() if isinstance(rate, Tensor) else rate, shape)
    return nbt.tensor(counts, dtype, device=device)


def _failures(k: Any, p: Any, shape: Any, dtype: Any, *, device: Device) -> Tensor:
    rates = random.gamma(k, (1 - p) / p, shape, nbt.float64, device=device)
    return _counts(rates, shape, dtype, device=device)


def _dispersed(mu: Any, alpha: Any, shape: Any, dtype: Any, *, device: Device) -> Tensor:
    alpha = alpha + (alpha == 0) * 1e-12  # in the limit, a Poisson distribution
    rates = random.gamma(1 / alpha, mu * alpha, shape, nbt.float64, device=device)
    return _counts(rates, shape, dtype, device=device)


def _by_rate(lam: Any, shape: Any, dtype: Any, *, device: Device) -> Tensor:
    return random.exponential(1 / lam, shape, dtype, device=device)


_DISTRIBUTIONS = {
    "uniform": _Distribution(
        random.uniform, {"low": 0, "high": 1}, "Numbers spread evenly from `low` up to `high`."
    ),
    "normal": _Distribution(
        random.normal, {"loc": 0, "scale": 1}, "Normal numbers of mean `loc` and deviation `scale`."
    ),
    "exponential": _Distribution(random.exponential, {"scale": 1}, "Waits with mean `scale`."),
    "gamma": _Distribution(
        random.gamma, {"alpha": 1, "beta": 1}, "Gamma numbers of shape `alpha` and scale `beta`."
    ),
    "poisson": _Distribution(_counts, {"lam": 1}, "Counts of events at the rate `lam`, as floats."),
    "negative_binomial": _Distribution(
        _failures, {"k": 1, "p": 1}, "Counts of failures before `k` successes of probability `p`."
    ),
    "generalized_negative_binomial": _Distribution(
        _dispersed, {"mu": 1, "alpha": 1}, "Counts with mean `mu` and variance mu + alpha * mu**2."
    ),
}
_RANDINT = _Distribution(
    random.randint,
    {"low": _REQUIRED, "high": _REQUIRED},
    "Whole numbers from `low` up to but without `high`; int32 by default.",
    "int32",
)
_NAMES = {name: _sampler(name, of) for name, of in _DISTRIBUTIONS.items()}
randint = _sampler("randint", _RANDINT)


def randn(*shape: int, loc: Any = 0, scale: Any = 1, **where: Any) -> Any:
    """`normal`, with the sizes as separate arguments."""
    return _NAMES["normal"](loc, scale, shape or None, **where)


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


_sample_classes = lift(_multinomial, "multinomial", "nd")
_shuffled = lift(random.permutation, "shuffle", "nd")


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


def _sample_multinomial(
    data: NDArray, shape: Any = None, get_prob: bool = False, dtype: Any = "int32", out: Any = None
) -> Any:
    """`multinomial`."""
    return multinomial(data, shape, get_prob, out, dtype)


# What `nd` itself has from before there was `nd.random`. There an exponential has a rate.
OLD_NAMES: dict[str, Function] = {}
_OLD_EXPONENTIAL = _Distribution(_by_rate, {"lam": 1}, "Waits with mean 1 / lam.")
for _name, _of in (_DISTRIBUTIONS | {"exponential": _OLD_EXPONENTIAL}).items():
    OLD_NAMES[f"random_{_name}"] = _sampler(_name, _of, _OLD_OPTIONS)
    OLD_NAMES[f"sample_{_name}"] = _sampler(_name, _of)
    _NAMES[f"{_name}_like"] = _like(OLD_NAMES[f"sample_{_name}"])
_OLD_NORMAL = _Distribution(
    random.normal, {"mu": _REQUIRED, "sigma": _REQUIRED}, "`normal`, for arrays of parameters."
)
OLD_NAMES |= {
    "normal": OLD_NAMES["random_normal"],
    "uniform": OLD_NAMES["random_uniform"],
    "random_randint": _sampler("randint", _RANDINT, _OLD_OPTIONS),
    "sample_normal": _sampler("normal", _OLD_NORMAL),
    "sample_multinomial": _sample_multinomial,
    "shuffle": shuffle,
}

globals().update(_NAMES)
__all__ = ["multinomial", "randint", "randn", "shuffle"]
__all__ += _NAMES


def __dir__() -> list[str]:
    return __all__  # books teach `dir(nd.random)` as the way to see what there is
