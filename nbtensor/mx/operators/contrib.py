"""The small operators of `nd.contrib`."""

from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.shapes import one_axis, some_axes
from nbtensor.mx.operators.table import OPERATORS, operator


def _test(name: str) -> None:
    @operator(f"contrib.{name}")
    def function(data: Tensor) -> Any:
        return getattr(nbt, name)(data).astype(data.dtype)

    function.__doc__ = f"1 where `np.{name}` holds, and 0 elsewhere."


for _name in ("isnan", "isinf", "isfinite"):
    _test(_name)


@operator("contrib.allclose")
def allclose(
    a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = True
) -> Tensor:
    """[1] if every element of `a` is close to that of `b`, otherwise [0]."""
    close = nbt.isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
    return close.all().astype(nbt.uint8).reshape(1)


@operator("contrib.arange_like")
def arange_like(
    data: Tensor,
    start: float = 0,
    step: float = 1,
    repeat: int = 1,
    ctx: Any = None,
    axis: int | None = None,
) -> Tensor:
    """Evenly spaced numbers in the shape of `data`, or as many as one of its axes has."""
    shape = data.shape if axis is None else (data.shape[one_axis("arange_like", axis, data.shape)],)
    count = nbt.arange(data.size if axis is None else shape[0], device=data.device) // repeat
    return (start + step * count.astype(nbt.float64)).astype(data.dtype).reshape(shape)


@operator("contrib.boolean_mask")
def boolean_mask(data: Tensor, index: Tensor, axis: int = 0) -> Tensor:
    """The slices along `axis` for which `index` is not 0."""
    return data[(*[slice(None)] * one_axis("boolean_mask", axis, data.shape), index != 0)]


@operator("contrib.index_copy")
def index_copy(old_tensor: Tensor, index_vector: Tensor, new_tensor: Tensor) -> Tensor:
    """A copy of `old_tensor`, with the rows at `index_vector` replaced by `new_tensor`."""
    out = old_tensor.copy()
    out[index_vector.astype(nbt.int64)] = new_tensor
    return out


@operator("contrib.index_array")
def index_array(data: Tensor, axes: Any = None) -> Tensor:
    """(*shape, axes): each element's own coordinates."""
    grids = nbt.meshgrid(*(nbt.arange(n, device=data.device) for n in data.shape), indexing="ij")
    return nbt.stack([grids[axis] for axis in some_axes("index_array", axes, data.shape)], -1)


@operator("contrib.quadratic")
def quadratic(data: Tensor, a: float = 0, b: float = 0, c: float = 0) -> Tensor:
    """a * x**2 + b * x + c"""
    return (a * data + b) * data + c


def _with_slope(values: Tensor, x: Tensor, slope: float = 1) -> Tensor:
    return values.detach() + slope * (x - x.detach())


@operator("contrib.gradientmultiplier")
def gradientmultiplier(data: Tensor, scalar: float = 1, is_int: bool = True) -> Tensor:
    """The data, with its gradient multiplied by `scalar`."""
    return _with_slope(data, data, scalar)


@operator("contrib.round_ste")
def round_ste(data: Tensor) -> Tensor:
    """`round`, with the gradient passed straight through."""
    return _with_slope(OPERATORS["round"](data), data)


@operator("contrib.sign_ste")
def sign_ste(data: Tensor) -> Tensor:
    """`sign`, with the gradient passed straight through."""
    return _with_slope(nbt.sign(data), data)
