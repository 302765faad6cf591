"""Products in bfloat16: float32 factors are rounded to 8 significant bits, and added in float32.

The ops that multiply matrices or convolve round their operands while `BFLOAT16` is set. The
compiler does the same for a program that was traced then, so both give the same numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from nbtensor.graph.devices import Array
from nbtensor.graph.dtypes import float32, uint32

BFLOAT16: ContextVar[bool] = ContextVar("nbtensor.bfloat16", default=False)
KEPT_BITS = 0xFFFF0000  # of a float32
QUIET_BIT = 0x00400000  # is among those, and keeps a NaN from turning into an infinity


@contextmanager
def in_bfloat16(on: bool) -> Iterator[None]:
    token = BFLOAT16.set(on)
    try:
        yield
    finally:
        BFLOAT16.reset(token)


def rounded(x: Array) -> Array:
    """To the nearest bfloat16, with ties to even. Denormals count as 0, as on the processor."""
    if type(x) is not np.ndarray or x.dtype != float32 or not x.ndim:
        return x
    bits = x.view(uint32)
    nearest = bits + (0x7FFF + (bits >> 16 & 1))
    nearest = np.where(np.abs(x) < np.finfo(float32).smallest_normal, 0, nearest)
    return (np.where(np.isnan(x), bits | QUIET_BIT, nearest) & KEPT_BITS).view(float32)


def factors(a: Array, b: Array) -> tuple[Array, Array]:
    """The operands of a product, as it multiplies them."""
    return (rounded(a), rounded(b)) if BFLOAT16.get() else (a, b)
