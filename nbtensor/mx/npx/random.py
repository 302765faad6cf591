"""`npx.random`: the seed, and samplers that NumPy lacks."""

from typing import Any

import numpy

import nbtensor as nbt
from nbtensor import nn, random
from nbtensor.core.tensor import Tensor
from nbtensor.mx import np
from nbtensor.mx import random as nd_random
from nbtensor.mx.base import dtype_of
from nbtensor.mx.context import device_of
from nbtensor.mx.lifting import lift
from nbtensor.mx.operators.operands import as_tuple

__all__ = ["bernoulli", "normal_n", "seed", "uniform_n"]


def seed(seed: int, ctx: Any = "all") -> None:
    """Start the random numbers again from `seed`, as `mx.random.seed` does."""
    nd_random.seed(seed, ctx)


@lift
def bernoulli(
    prob: Any = None,
    logit: Any = None,
    size: Any = None,
    dtype: Any = None,
    ctx: Any = None,
    out: Any = None,
) -> Tensor:
    """1 with the chance `prob`, or sigmoid(`logit`), and otherwise 0."""
    if (prob is None) == (logit is None):
        raise ValueError("bernoulli: pass either prob or logit, and not both.")
    if prob is None:
        prob = nn.sigmoid(nbt.asarray(logit, nbt.float32, device=device_of(ctx)))
    return random.bernoulli(prob, size, dtype_of(dtype), device=device_of(ctx))


def _batched(batch_shape: Any, *parameters: Any) -> tuple[int, ...]:
    return as_tuple(batch_shape) + numpy.broadcast_shapes(*map(np.shape, parameters))


def uniform_n(
    low: Any = 0.0, high: Any = 1.0, batch_shape: Any = None, dtype: Any = None, ctx: Any = None
) -> Any:
    """`np.random.uniform`, with `batch_shape` put before the shape of the parameters."""
    return np.random.uniform(low, high, _batched(batch_shape, low, high), dtype, ctx)


def normal_n(
    loc: Any = 0.0, scale: Any = 1.0, batch_shape: Any = None, dtype: Any = None, ctx: Any = None
) -> Any:
    """`np.random.normal`, with `batch_shape` put before the shape of the parameters."""
    return np.random.normal(loc, scale, _batched(batch_shape, loc, scale), dtype, ctx)
