"""Special functions, written in simpler ops so that they have gradients and compile."""

import math

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.operators.table import operator

_SHIFT = 10  # from here up, four terms of Stirling's series are good to 1e-12


def _log_gamma(x: Tensor) -> Tensor:
    """log |gamma(x)| of float64. The left half of the axis is reflected to the right."""
    left = x < 0.5
    right = nbt.where(left, 1 - x, x)
    z, steps = right + _SHIFT, nbt.log(right)
    for step in range(1, _SHIFT):
        steps = steps + nbt.log(right + step)
    w = 1 / (z * z)
    series = (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w / 1680))) / z
    found = (z - 0.5) * nbt.log(z) - z + math.log(2 * math.pi) / 2 + series - steps
    sine = nbt.sin(math.pi * nbt.where(left, x - nbt.round(x), 0.5))
    return nbt.where(left, math.log(math.pi) - nbt.log(abs(sine)) - found, found)


@operator()
def gammaln(data: Tensor) -> Tensor:
    """log |gamma(x)|"""
    exact = (data == 1) | (data == 2)
    found = _log_gamma(data.astype(nbt.float64))
    return (found - nbt.where(exact, found.detach(), 0)).astype(data.dtype)


@operator()
def gamma(data: Tensor) -> Tensor:
    """The gamma function: (x - 1)! for whole numbers."""
    x = data.astype(nbt.float64)
    size, whole = nbt.exp(_log_gamma(x)), x == nbt.floor(x)
    size = size + nbt.where(whole & (x > 0) & (x < 15), nbt.round(size) - size, 0).detach()
    signed = nbt.where((x < 0) & (nbt.floor(x) % 2 == 1), -size, size)
    return nbt.where((x < 0) & whole, math.nan, signed).astype(data.dtype)


@operator()
def erfinv(data: Tensor) -> Tensor:
    """The inverse of `erf`."""
    y = data.astype(nbt.float64)
    inside = abs(y) < 1
    target = nbt.where(inside, y, 0)
    # Winitzki's approximation, then Newton's method, whose last step also gives the gradient.
    log = nbt.log1p(-target * target).detach()
    middle = 2 / (math.pi * 0.147) + log / 2
    x = nbt.sign(target).detach() * nbt.sqrt(abs(nbt.sqrt(middle * middle - log / 0.147) - middle))
    for _ in range(4):
        x = x - (nbt.erf(x) - target) * nbt.exp(x * x) * (math.sqrt(math.pi) / 2)
    outside = nbt.where(abs(y) == 1, y.detach() * math.inf, math.nan)
    return nbt.where(inside, x, outside).astype(data.dtype)
