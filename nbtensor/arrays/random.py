"""Random tensors. One seed gives the same numbers on every back end, eager or compiled."""

import math
import operator
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core import generator
from nbtensor.core.dispatch import apply
from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, Device, as_device
from nbtensor.graph.dtypes import DType, as_dtype, float16, float32, float64, int64
from nbtensor.graph.errors import CompileError, DTypeError, ShapeError
from nbtensor.graph.shapes import as_shape, broadcast
from nbtensor.graph.sizes import Shape
from nbtensor.ops import functions
from nbtensor.ops import random as ops


def seed(seed: int) -> None:
    """Restart the generator. Any integer will do; it is taken modulo 2**64."""
    if MODE.get().trace:
        raise CompileError("it seeds the random generator")
    generator.set_state((operator.index(seed) % 2**64, 0, 0))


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
) -> Tensor:
    """Numbers spread evenly from `low` up to `high`."""
    shape, device, (low, high) = layout("uniform", shape, device, low, high)
    return unit(shape, dtype, device) * (high - low) + low


def normal(
    loc: Any = 0.0,
    scale: Any = 1.0,
    shape: Any = None,
    dtype: Any = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Numbers from a normal distribution with mean `loc` and standard deviation `scale`."""
    if isinstance(scale, int | float) and not scale >= 0:
        raise ValueError(f"normal: the scale is {scale}. A standard deviation is 0 or more.")
    shape, device, (loc, scale) = layout("normal", shape, device, loc, scale)
    half = dtype is not None and as_dtype(dtype) == float16  # too coarse to draw the tails with
    u, v = (unit(shape, float32 if half else dtype, device) for _ in range(2))
    # Box and Muller: a random radius and a random angle give a normal x coordinate.
    z: Tensor = functions.sqrt(-2 * functions.log(1 - u)) * functions.cos(2 * math.pi * v)
    return (z.astype(float16) if half else z) * scale + loc


def randint(
    low: int,
    high: int | None = None,
    shape: Any = (),
    dtype: Any = int64,
    *,
    device: Device | None = None,
) -> Tensor:
    """Whole numbers from `low` up to but without `high`. One argument is `high`."""
    low, high = (0, low) if high is None else (low, high)
    dtype = int64 if dtype is None else as_dtype(dtype)
    if not 0 < (count := operator.index(high) - operator.index(low)) <= 2**48:
        raise ValueError(f"randint: got {low} to {high}. Choose a range of 1 to 2**48 numbers.")
    if dtype.kind in "ui" and not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
        raise ValueError(f"randint: {low} to {high} does not fit in {dtype}. Widen it.")
    return ((unit(shape, float64, device) * count).astype(int64) + low).astype(dtype, copy=False)
