"""Pooling shrinks each channel, to the largest or the mean value of each window.

The stride defaults to the kernel's size. `ceil_mode` keeps a last window that runs over the edge.

The ops take two axes, and a largest or a mean can be taken axis by axis. `max_pool` and `avg_pool`
do that for any number of axes. PyTorch's functions below stand on them, as do MXNet's and ONNX's.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from nbtensor.arrays.creation import ones
from nbtensor.arrays.shaping import concat
from nbtensor.core.tensor import Tensor
from nbtensor.graph.op import Op
from nbtensor.graph.sizes import Shape, same_size
from nbtensor.nn.inputs import Sizes, like_input, sizes, spatial_input, with_batch
from nbtensor.nn.module import Configured
from nbtensor.ops import pooling
from nbtensor.ops.windows import Padding, Window

OutputSize = int | Sequence[int | None]  # None keeps that axis as it is


def max_pool(x: Tensor, window: Window) -> Tensor:
    """The largest element of each window: (..., *size) -> (..., *stops)."""
    return _pool(pooling.max_pool2d, x, window)


def avg_pool(x: Tensor, window: Window, counted: Padding | None) -> Tensor:
    """The mean of each window. Of its padding, only the part `counted` counts, as zeros."""
    means, rank = _pool(pooling.avg_pool2d, x, window), len(window.kernel)
    counted = counted or ((0, 0),) * rank
    if same_size(counted, window.padding):
        return means
    # Pooling ones in the places that count gives the share of each window that does.
    size = [n + sum(pad) for n, pad in zip(x.shape[-rank:], counted, strict=True)]
    rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(window.padding, counted, strict=True))
    places = ones(size, means.dtype, device=means.device)
    return means / _pool(pooling.avg_pool2d, places, window._replace(padding=rest))


def sum_pool(x: Tensor, window: Window) -> Tensor:
    """The total of each window."""
    return _pool(pooling.avg_pool2d, x, window) * math.prod(window.kernel)


def with_ceil_mode(window: Window, size: Shape) -> Window:
    """Pad the far edges for one more stop, if that would begin before the image ends."""
    padding = []
    for n, (before, after), span, stride in zip(
        size, window.padding, window.span, window.stride, strict=True
    ):
        if isinstance(n, int):
            extra = -(n + before + after - span) % stride
            padding.append((before, after + extra if after + extra < span else after))
        else:  # room for such a stop at any size, but never for two
            padding.append((before, max(after, min(after + stride, span) - 1)))
    return window._replace(padding=tuple(padding))


def _pool(op: Op, x: Tensor, window: Window) -> Tensor:
    rank = len(window.kernel)
    if rank == 1:
        return _pool(op, x[..., None, :], window.as_row())[..., 0, :]
    if rank == 2:
        out: Tensor = op(x, **window._asdict())
        return out
    window.checked_stops(f"{op.name.removesuffix('2d')}{rank}d", x.shape[-rank:])
    # The last axes go first, so that a tie goes to the first in row-major order, as in PyTorch.
    x = _pool(op, x, window.axes(slice(1, None)))
    before, plane = x.shape[: 1 - rank], x.shape[1 - rank :]
    out = _pool(op, x.reshape(*before, math.prod(plane)), window.axes(slice(1)).as_column())
    return out.reshape(*out.shape[:-1], *plane)


def _window(
    name: str, rank: int, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> Window:
    each = sizes(name, "padding", padding, rank, 0)
    window = Window(
        sizes(name, "kernel_size", kernel, rank),
        sizes(name, "stride", kernel if stride is None else stride, rank),
        tuple(zip(each, each, strict=True)),
        sizes(name, "dilation", dilation, rank),
    )
    if any(2 * pad > length for pad, length in zip(each, window.kernel, strict=True)):
        raise ValueError(f"{name}: padding is {padding}. Pass at most half the kernel, {kernel}.")
    return window


def _max_pool(rank: int, x: Any, ceil_mode: bool, *sliding: Any) -> Tensor:
    name = f"max_pool{rank}d"
    x, window = spatial_input(name, x, rank), _window(name, rank, *sliding)
    window = with_ceil_mode(window, x.shape[-rank:]) if ceil_mode else window
    return like_input(max_pool(with_batch(x, rank), window), x)


def _avg_pool(rank: int, x: Any, ceil_mode: bool, count_padding: bool, *sliding: Any) -> Tensor:
    name = f"avg_pool{rank}d"
    x, asked = spatial_input(name, x, rank), _window(name, rank, *sliding)
    window = with_ceil_mode(asked, x.shape[-rank:]) if ceil_mode else asked
    counted = asked.padding if count_padding else None
    return like_input(avg_pool(with_batch(x, rank), window, counted), x)


def adaptive_pool(op: Op, x: Tensor, size: Shape) -> Tensor:
    """Pool the last axes to `size`, with whatever windows that takes."""
    rank = len(size)

    def tiled(part: Tensor, kernel: Shape) -> Tensor:
        return _pool(op, part, Window(kernel, kernel, ((0, 0),) * rank, (1,) * rank))

    axes = list(zip(x.shape[-rank:], size, strict=True))
    if all(same_size(old % new, 0) for old, new in axes):
        return tiled(x, tuple(old // new for old, new in axes))
    # Windows of unequal sizes are pooled one at a time, along one axis after another.
    for later, (old, new) in enumerate(reversed(axes)):
        parts = []
        for i in range(new):
            start, end = i * old // new, -(-(i + 1) * old // new)
            kernel = (*[1] * (rank - 1 - later), end - start, *[1] * later)
            parts.append(tiled(x[..., start:end, *[slice(None)] * later], kernel))
        x = concat(parts, -1 - later)
    return x


def _adaptive(op: Op, rank: int, x: Any, output_size: OutputSize) -> Tensor:
    name = f"adaptive_{op.name[:3]}_pool{rank}d"
    x = spatial_input(name, x, rank)
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        given = zip(output_size, x.shape[-rank:], strict=True)
        output_size = [size if wanted is None else wanted for wanted, size in given]
    size = sizes(name, "output_size", output_size, rank)
    return like_input(adaptive_pool(op, with_batch(x, rank), size), x)


def max_pool1d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window: (batch, channels, length)."""
    return _max_pool(1, x, ceil_mode, kernel_size, stride, padding, dilation)


def max_pool2d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window: (batch, channels, height, width)."""
    return _max_pool(2, x, ceil_mode, kernel_size, stride, padding, dilation)


def max_pool3d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window: (batch, channels, depth, height, width)."""
    return _max_pool(3, x, ceil_mode, kernel_size, stride, padding, dilation)


def avg_pool1d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window: (batch, channels, length)."""
    return _avg_pool(1, x, ceil_mode, count_include_pad, kernel_size, stride, padding, 1)


def avg_pool2d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window: (batch, channels, height, width)."""
    return _avg_pool(2, x, ceil_mode, count_include_pad, kernel_size, stride, padding, 1)


def avg_pool3d(
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window: (batch, channels, depth, height, width)."""
    return _avg_pool(3, x, ceil_mode, count_include_pad, kernel_size, stride, padding, 1)


def adaptive_max_pool1d(x: Any, output_size: OutputSize) -> Tensor:
    """`max_pool1d` with whatever windows give a result of this length."""
    return _adaptive(pooling.max_pool2d, 1, x, output_size)


def adaptive_max_pool2d(x: Any, output_size: OutputSize) -> Tensor:
    """`max_pool2d` with whatever windows give a result of this size."""
    return _adaptive(pooling.max_pool2d, 2, x, output_size)


def adaptive_max_pool3d(x: Any, output_size: OutputSize) -> Tensor:
    """`max_pool3d` with whatever windows give a result of this size."""
    return _adaptive(pooling.max_pool2d, 3, x, output_size)


def adaptive_avg_pool1d(x: Any, output_size: OutputSize) -> Tensor:
    """`avg_pool1d` with whatever windows give a result of this length."""
    return _adaptive(pooling.avg_pool2d, 1, x, output_size)


def adaptive_avg_pool2d(x: Any, output_size: OutputSize) -> Tensor:
    """`avg_pool2d` with whatever windows give a result of this size."""
    return _adaptive(pooling.avg_pool2d, 2, x, output_size)


def adaptive_avg_pool3d(x: Any, output_size: OutputSize) -> Tensor:
    """`avg_pool3d` with whatever windows give a result of this size."""
    return _adaptive(pooling.avg_pool2d, 3, x, output_size)


class _MaxPool(Configured):
    rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        _window(type(self).__name__, self.rank, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.ceil_mode = dilation, ceil_mode

    def forward(self, x: Any) -> Tensor:
        sliding = (self.kernel_size, self.stride, self.padding, self.dilation)
        return _max_pool(self.rank, x, self.ceil_mode, *sliding)


class _AvgPool(Configured):
    rank: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        _window(type(self).__name__, self.rank, kernel_size, stride, padding, 1)
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def forward(self, x: Any) -> Tensor:
        sliding = (self.kernel_size, self.stride, self.padding, 1)
        return _avg_pool(self.rank, x, self.ceil_mode, self.count_include_pad, *sliding)


class _AdaptivePool(Configured):
    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size


class MaxPool1d(_MaxPool):
    """The largest element of each window: (batch, channels, length)."""

    rank = 1


class MaxPool2d(_MaxPool):
    """The largest element of each window: (batch, channels, height, width)."""

    rank = 2


class MaxPool3d(_MaxPool):
    """The largest element of each window: (batch, channels, depth, height, width)."""

    rank = 3


class AvgPool1d(_AvgPool):
    """The mean of each window: (batch, channels, length)."""

    rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window: (batch, channels, height, width)."""

    rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window: (batch, channels, depth, height, width)."""

    rank = 3


class AdaptiveMaxPool1d(_AdaptivePool):
    """Max pooling from any length to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_max_pool1d(x, self.output_size)


class AdaptiveMaxPool2d(_AdaptivePool):
    """Max pooling from any height and width to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_max_pool2d(x, self.output_size)


class AdaptiveMaxPool3d(_AdaptivePool):
    """Max pooling from any depth, height and width to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_max_pool3d(x, self.output_size)


class AdaptiveAvgPool1d(_AdaptivePool):
    """Average pooling from any length to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool2d(_AdaptivePool):
    """Average pooling from any height and width to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_avg_pool2d(x, self.output_size)


class AdaptiveAvgPool3d(_AdaptivePool):
    """Average pooling from any depth, height and width to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_avg_pool3d(x, self.output_size)
