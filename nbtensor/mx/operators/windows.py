"""Convolution and pooling along one, two or three axes: MXNet's settings, as `nn`'s windows."""

import math
from collections.abc import Callable
from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.mx.operators.layers import check_count, used_bias
from nbtensor.mx.operators.operands import as_tuple, one_of, same_dtype
from nbtensor.mx.operators.table import operator
from nbtensor.nn.convolution import convolve, convolve_transposed
from nbtensor.nn.inputs import sizes
from nbtensor.nn.pooling import avg_pool, max_pool, sum_pool
from nbtensor.ops import pooling
from nbtensor.ops.windows import Window

Sizes = tuple[int, ...]


def _each(name: str, value: Any, rank: int, default: int) -> Sizes:
    """A setting for each axis. The default is also the least."""
    return sizes("the window", name, as_tuple(value) or default, rank, default)


def _rank(data: Tensor) -> int:
    if not 3 <= data.ndim <= 5:
        raise ShapeError(f"got shape {data.shape}. Pass (batch, channels, ...) with 3 to 5 axes.")
    return data.ndim - 2


def _in_layout(layout: str | None, rule: Callable[..., Tensor], *arrays: Tensor) -> Tensor:
    """Run a rule for (batch, channels, ...) on arrays that may have their channels last."""
    one_of("layout", layout, None, "NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC")
    if layout is None or layout[1] == "C":
        return rule(*arrays)
    return nbt.moveaxis(rule(*(nbt.moveaxis(x, -1, 1) for x in arrays)), 1, -1)


def _window(kernel: Sizes, stride: Any, pad: Any, dilate: Any = ()) -> Window:
    rank = len(kernel)
    padding = tuple((n, n) for n in _each("pad", pad, rank, 0))
    return Window(
        kernel, _each("stride", stride, rank, 1), padding, _each("dilate", dilate, rank, 1)
    )


def _kernel(x: Tensor, weight: Tensor, kernel: Any) -> Sizes:
    if weight.ndim != x.ndim or as_tuple(kernel) not in ((), weight.shape[2:]):
        raise ShapeError(
            f"the data has shape {x.shape}, the weight {weight.shape} and the kernel {kernel}. "
            "Data and weight need as many axes, and the weight's shape must end with the kernel."
        )
    return _each("kernel", weight.shape[2:], _rank(x), 1)


@operator("Convolution", "Convolution_v1")
def Convolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    kernel: Any = None,
    stride: Any = (),
    dilate: Any = (),
    pad: Any = (),
    num_filter: int | None = None,
    num_group: int = 1,
    no_bias: bool = False,
    layout: str | None = None,
) -> Tensor:
    """(batch, inputs, ...) -> (batch, num_filter, ...), by weights (num_filter, inputs, *kernel)"""
    same_dtype(data, weight, bias)
    check_count("num_filter", num_filter, weight.shape[0])

    def rule(x: Tensor, weight: Tensor) -> Tensor:
        window = _window(_kernel(x, weight, kernel), stride, pad, dilate)
        return convolve(x, weight, used_bias(bias, no_bias), window, num_group)

    return _in_layout(layout, rule, data, weight)


@operator()
def Deconvolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    kernel: Any = None,
    stride: Any = (),
    dilate: Any = (),
    pad: Any = (),
    adj: Any = (),
    target_shape: Any = (),
    num_filter: int | None = None,
    num_group: int = 1,
    no_bias: bool = True,
    layout: str | None = None,
) -> Tensor:
    """`Convolution` backwards, by a weight (inputs, num_filter, *kernel).

    `pad` is cut off each side and `adj` put back at the end; or `target_shape` sets the size.
    """
    same_dtype(data, weight, bias)

    def rule(x: Tensor, weight: Tensor) -> Tensor:
        window, rank = _window(_kernel(x, weight, kernel), stride, pad, dilate), _rank(x)
        check_count("num_filter", num_filter, weight.shape[1] * num_group)
        extra = _each("adj", adj, rank, 0)
        if any(as_tuple(target_shape)):
            whole, size = window.covered(x.shape[2:]), _each("target_shape", target_shape, rank, 1)
            spare = [n - wanted for n, wanted in zip(whole, size, strict=True)]
            if min(spare) < -1:
                raise ShapeError(
                    f"the data spreads to size {whole}, which cannot be cut to {size}."
                )
            window = window._replace(padding=tuple(((n + 1) // 2, max(n // 2, 0)) for n in spare))
            extra = tuple(max(-n, 0) for n in spare)
        return convolve_transposed(x, weight, used_bias(bias, no_bias), window, num_group, extra)

    return _in_layout(layout, rule, data, weight)


def _with_convention(window: Window, size: Sizes, convention: str) -> Window:
    """Pad the far edges, so that the window stops as often as MXNet's."""
    if convention == "valid":
        return window
    padding = []
    for n, kernel, stride, (pad, _) in zip(size, *window[:3], strict=True):
        room = n + 2 * pad
        stops = -(-room // stride) if convention == "same" else 1 - (kernel - room) // stride
        padding.append((pad, pad + max((stops - 1) * stride + kernel - room, 0)))
    return window._replace(padding=tuple(padding))


@operator("Pooling", "Pooling_v1")
def Pooling(
    data: Tensor,
    kernel: Any = (),
    pool_type: str = "max",
    global_pool: bool = False,
    pooling_convention: str = "valid",
    stride: Any = (),
    pad: Any = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> Tensor:
    """The "max", "avg", "sum" or "lp" norm of each window. The stride defaults to 1.

    The convention "full" keeps a last window that runs over the edge, and "valid" does not.
    """
    one_of("pool_type", pool_type, "max", "avg", "sum", "lp")
    one_of("pooling_convention", pooling_convention, "valid", "full", "same")
    if pool_type == "lp":
        one_of("p_value", p_value, 1, 2, 3)

    def rule(x: Tensor) -> Tensor:
        rank, size = _rank(x), x.shape[2:]
        if global_pool:
            window = asked = _window(size, (), ())
        else:
            asked = _window(sizes("the window", "kernel", as_tuple(kernel), rank), stride, pad)
            window = _with_convention(asked, size, pooling_convention)
        if pool_type == "max":
            return max_pool(x, window)
        axes = range(2, x.ndim)
        if pool_type == "avg":
            counted = asked.padding if count_include_pad is None or count_include_pad else None
            return x.mean(axes, keepdims=True) if global_pool else avg_pool(x, window, counted)
        terms = x**p_value if pool_type == "lp" else x
        total = terms.sum(axes, keepdims=True) if global_pool else sum_pool(terms, window)
        return total ** (1 / p_value) if p_value and pool_type == "lp" else total

    return _in_layout(layout, rule, data)


def _flat_window(kernel: Any, stride: Any, dilate: Any, pad: Any) -> Window:
    rank = len(as_tuple(kernel))
    one_of("the kernel's number of axes", rank, 1, 2)
    window = _window(_each("kernel", kernel, rank, 1), stride, pad, dilate)
    return window.as_row() if rank == 1 else window


@operator()
def im2col(data: Tensor, kernel: Any, stride: Any = (), dilate: Any = (), pad: Any = ()) -> Tensor:
    """(batch, channels, ...) -> (batch, channels * window, stops): each window as a column."""
    images = data[:, :, None] if data.ndim == 3 else data
    seen: Tensor = pooling.unfold(images, **_flat_window(kernel, stride, dilate, pad)._asdict())
    return nbt.moveaxis(seen, 0, 2).reshape(data.shape[0], -1, math.prod(seen.shape[3:]))


@operator()
def col2im(
    data: Tensor, output_size: Any, kernel: Any, stride: Any = (), dilate: Any = (), pad: Any = ()
) -> Tensor:
    """`im2col` backwards: each value is added where it came from."""
    window, size = _flat_window(kernel, stride, dilate, pad), (1, *as_tuple(output_size))[-2:]
    seen = data.reshape(data.shape[0], -1, math.prod(window.kernel), *window.stops(size))
    out: Tensor = pooling.fold(nbt.moveaxis(seen, 2, 0), size=size, **window._asdict())
    return out.reshape(*out.shape[:2], *as_tuple(output_size))
