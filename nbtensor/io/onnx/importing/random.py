"""Ops that draw random numbers. They come from the session's generator, so a `seed` is ignored."""

import math
from typing import Any

from nbtensor.arrays.creation import full
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import bool_, float32, float64
from nbtensor.graph.shapes import as_shape
from nbtensor.io.onnx.importing.rules import Ints, Maybe, NodeContext, cast, dtype_of, rule
from nbtensor.ops.activations import dropout
from nbtensor.ops.functions import cos, log, sqrt
from nbtensor.ops.logic import where


@rule("Dropout")
def _dropout(
    at: NodeContext,
    x: Tensor,
    share: Maybe = None,
    training: Maybe = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> tuple[Tensor, Tensor]:
    fixed = False if training is None else at.folder.peek(training)
    p: Any = ratio if share is None else at.folder.peek(share)
    if (fixed is not None and not fixed) or p == 0:
        return x, full(x.shape, True, bool_ if at.opset >= 10 else x.dtype)
    noise = at.draw(x.shape, x.dtype)
    if fixed and p is not None:
        return dropout(x, noise, p=float(p)), noise >= float(p)
    p = where(training, ratio if share is None else share, 0)  # the feed decides
    return cast(where(noise >= p, x / (1 - p), 0), x.dtype), noise >= p


@rule("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(
    at: NodeContext,
    like: Maybe = None,
    *,
    shape: Ints = None,
    dtype: int | None = None,
    **numbers: float,
) -> Tensor:
    sizes = as_shape(shape) if like is None else like.shape
    wanted = dtype_of(dtype) if dtype else float32 if like is None else like.dtype
    if "Uniform" in at.op:
        low, high = numbers.get("low", 0.0), numbers.get("high", 1.0)
        return cast(
            at.draw(sizes, wanted if wanted.kind == "f" else float32) * (high - low) + low, wanted
        )
    u, v = (at.draw(sizes, float64 if wanted == float64 else float32) for _ in range(2))
    z = sqrt(-2 * log(1 - u)) * cos(2 * math.pi * v)
    return cast(z * numbers.get("scale", 1.0) + numbers.get("mean", 0.0), wanted)


@rule("Bernoulli")
def _bernoulli(at: NodeContext, p: Tensor, *, dtype: int | None = None, seed: float = 0) -> Tensor:
    return cast(at.draw(p.shape, p.dtype) < p, dtype_of(dtype) if dtype else p.dtype)
