"""Operators that slide a window over one, two or three axes.

The core slides over two. One axis is an image of one row; three are taken a plane at a time.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Op
from nbtensor.mx.operators.layers import check_count, used_bias
from nbtensor.mx.operators.operands import as_tuple, one_of, same_dtype
from nbtensor.mx.operators.table import operator
from nbtensor.nn import convolution
from nbtensor.nn.inputs import sizes
from nbtensor.ops import pooling
from nbtensor.ops.normalisation import by_channel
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


def _checked_rank(x: Tensor, weight: Tensor, kernel: Any) -> int:
    if weight.ndim != x.ndim or as_tuple(kernel) not in ((), weight.shape[2:]):
        raise ShapeError(
            f"the data has shape {x.shape}, the weight {weight.shape} and the kernel {kernel}. "
            "Data and weight need as many axes, and the weight's shape must end with the kernel."
        )
    return _rank(x)


def _conv3d(
    x: Tensor, weight: Tensor, bias: Any, stride: Sizes, pad: Sizes, dilate: Sizes, groups: int
) -> Tensor:
    x = nbt.pad(x, [(0, 0), (0, 0), (pad[0], pad[0]), (0, 0), (0, 0)]) if pad[0] else x
    reach = x.shape[2] - dilate[0] * (weight.shape[2] - 1)
    if reach < 1:
        raise ShapeError(f"a kernel of {weight.shape[2:]} is deeper than the data, {x.shape[2:]}.")
    parts = []
    for plane in range(weight.shape[2]):
        seen = x[:, :, plane * dilate[0] : plane * dilate[0] + reach : stride[0]].swapaxes(1, 2)
        images, how = seen.reshape(-1, *seen.shape[2:]), (stride[1:], pad[1:], dilate[1:], groups)
        parts.append(convolution.conv2d(images, weight[:, :, plane], None if plane else bias, *how))
    total = reduce(Tensor.__add__, parts)
    return total.reshape(x.shape[0], -1, *total.shape[1:]).swapaxes(1, 2)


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

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        rank = _checked_rank(x, weight, kernel)
        rule: Any = (convolution.conv1d, convolution.conv2d, _conv3d)[rank - 1]
        how = _each("stride", stride, rank, 1), _each("pad", pad, rank, 0)
        gaps = _each("dilate", dilate, rank, 1)
        out: Tensor = rule(x, weight, used_bias(bias, no_bias), *how, gaps, num_group)
        return out

    return _in_layout(layout, convolve, data, weight)


def _spread(x: Tensor, weight: Tensor, stride: Sizes, dilate: Sizes, groups: int) -> Tensor:
    """A transposed convolution with nothing cut off."""
    if x.ndim < 5:
        rule = convolution.conv_transpose1d if x.ndim == 3 else convolution.conv_transpose2d
        return rule(x, weight, None, stride, 0, 0, groups, dilate)
    batch, depth = x.shape[0], x.shape[2]
    images, reach = (
        x.swapaxes(1, 2).reshape(-1, x.shape[1], *x.shape[3:]),
        stride[0] * (depth - 1) + 1,
    )
    out = None
    for plane in range(weight.shape[2]):
        part = _spread(images, weight[:, :, plane], stride[1:], dilate[1:], groups)
        if out is None:
            deep = reach + dilate[0] * (weight.shape[2] - 1)
            out = nbt.zeros((batch, deep, *part.shape[1:]), x.dtype, device=x.device)
        place = slice(plane * dilate[0], plane * dilate[0] + reach, stride[0])
        out[:, place] += part.reshape(batch, depth, *part.shape[1:])
    assert out is not None
    return out.swapaxes(1, 2)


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

    def spread(x: Tensor, weight: Tensor) -> Tensor:
        rank = _checked_rank(x, weight, kernel)
        check_count("num_filter", num_filter, weight.shape[1] * num_group)
        how = _each("stride", stride, rank, 1), _each("dilate", dilate, rank, 1)
        out = _spread(x, weight, *how, num_group)
        whole, cut, more = out.shape[2:], _each("pad", pad, rank, 0), _each("adj", adj, rank, 0)
        size = tuple(n - 2 * p + a for n, p, a in zip(whole, cut, more, strict=True))
        if any(as_tuple(target_shape)):
            size = _each("target_shape", target_shape, rank, 1)
            cut = tuple((n - wanted + 1) // 2 for n, wanted in zip(whole, size, strict=True))
        if min(size) < 1 or min(cut) < 0:
            raise ShapeError(f"the data spreads to size {whole}, which cannot be cut to {size}.")
        short = [(0, max(p + wanted - n, 0)) for n, p, wanted in zip(whole, cut, size, strict=True)]
        out = nbt.pad(out, [(0, 0), (0, 0), *short]) if any(n for _, n in short) else out
        if size != whole or any(cut):
            out = out[:, :, *(slice(p, p + n) for p, n in zip(cut, size, strict=True))]
        added = used_bias(bias, no_bias)
        return out if added is None else out + by_channel(added, out)

    return _in_layout(layout, spread, data, weight)


def _slide(op: Op, x: Tensor, kernel: Sizes, stride: Sizes, padding: Any) -> Tensor:
    """Pool the last axes, one for each size of the kernel."""
    if len(kernel) == 1:
        return _slide(op, x[..., None, :], (1, *kernel), (1, *stride), [(0, 0), *padding])[
            ..., 0, :
        ]
    out: Tensor = op(x, **Window(kernel[-2:], stride[-2:], tuple(padding[-2:]), (1, 1))._asdict())  # type: ignore[arg-type]
    if len(kernel) == 2:
        return out
    deep = _slide(op, nbt.moveaxis(out, -3, -1), kernel[:1], stride[:1], padding[:1])
    return nbt.moveaxis(deep, -1, -3)


def _padding(convention: str, size: int, kernel: int, stride: int, pad: int) -> tuple[int, int]:
    """What goes before and after an axis, so that the window stops as often as MXNet's."""
    if convention == "valid":
        return pad, pad
    room = size + 2 * pad
    stops = -(-room // stride) if convention == "same" else 1 - (kernel - room) // stride
    return pad, pad + max((stops - 1) * stride + kernel - room, 0)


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

    def pool(x: Tensor) -> Tensor:
        rank = _rank(x)
        size = x.shape[2:]
        window = size if global_pool else sizes("the window", "kernel", as_tuple(kernel), rank)
        steps = _each("stride", () if global_pool else stride, rank, 1)
        asked = _each("pad", () if global_pool else pad, rank, 0)
        convention = "valid" if global_pool else pooling_convention
        padding = [
            _padding(convention, *axis) for axis in zip(size, window, steps, asked, strict=True)
        ]
        if pool_type == "max":
            return _slide(pooling.max_pool2d, x, window, steps, padding)
        terms = x**p_value if pool_type == "lp" else x
        if global_pool:
            means = terms.mean(range(2, x.ndim), keepdims=True)
        else:
            means = _slide(pooling.avg_pool2d, terms, window, steps, padding)
        if pool_type != "avg":
            total = means * math.prod(window)
            return total ** (1 / p_value) if p_value and pool_type == "lp" else total
        counted = (0,) * rank if count_include_pad is not None and not count_include_pad else asked
        rest = [
            (before - n, after - n) for (before, after), n in zip(padding, counted, strict=True)
        ]
        if not any(map(any, rest)):
            return means
        # Pooling ones in the places that count gives the share of each window that does.
        ones = nbt.ones(
            [n + 2 * p for n, p in zip(size, counted, strict=True)], x.dtype, device=x.device
        )
        return means / _slide(pooling.avg_pool2d, ones, window, steps, rest)

    return _in_layout(layout, pool, data)


def _flat_window(kernel: Any, stride: Any, dilate: Any, pad: Any) -> dict[str, Any]:
    rank = len(as_tuple(kernel))
    one_of("the kernel's number of axes", rank, 1, 2)
    given = (("kernel", kernel, 1), ("stride", stride, 1), ("pad", pad, 0), ("dilate", dilate, 1))
    k, s, p, d = ((least, *_each(name, value, rank, least))[-2:] for name, value, least in given)
    return {"kernel": k, "stride": s, "padding": tuple((n, n) for n in p), "dilation": d}


@operator()
def im2col(data: Tensor, kernel: Any, stride: Any = (), dilate: Any = (), pad: Any = ()) -> Tensor:
    """(batch, channels, ...) -> (batch, channels * window, stops): each window as a column."""
    images = data[:, :, None] if data.ndim == 3 else data
    seen: Tensor = pooling.unfold(images, **_flat_window(kernel, stride, dilate, pad))
    return nbt.moveaxis(seen, 0, 2).reshape(data.shape[0], -1, math.prod(seen.shape[3:]))


@operator()
def col2im(
    data: Tensor, output_size: Any, kernel: Any, stride: Any = (), dilate: Any = (), pad: Any = ()
) -> Tensor:
    """`im2col` backwards: each value is added where it came from."""
    window, size = _flat_window(kernel, stride, dilate, pad), (1, *as_tuple(output_size))[-2:]
    seen = data.reshape(
        data.shape[0], -1, math.prod(window["kernel"]), *Window(**window).stops(size)
    )
    out: Tensor = pooling.fold(nbt.moveaxis(seen, 2, 0), size=size, **window)
    return out.reshape(*out.shape[:2], *as_tuple(output_size))
