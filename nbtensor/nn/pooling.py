"""Pooling shrinks each channel, to the largest or the mean value of each window.

The stride defaults to the kernel's size. `ceil_mode` keeps a last window that runs over the edge.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

from nbtensor.arrays.creation import ones
from nbtensor.arrays.shaping import concat
from nbtensor.core.tensor import Tensor
from nbtensor.graph.op import Op
from nbtensor.graph.sizes import same_size
from nbtensor.nn.inputs import Sizes, as_images, checked, like_input, pair
from nbtensor.nn.module import Configured
from nbtensor.ops import pooling
from nbtensor.ops.windows import NO_PADDING, Pair, Window

OutputSize = int | Sequence[int | None]  # None keeps that axis as it is


def _window(
    name: str, rank: int, kernel: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes
) -> Window:
    down, across = pair(name, "padding", padding, rank, 0)
    window = Window(
        pair(name, "kernel_size", kernel, rank),
        pair(name, "stride", kernel if stride is None else stride, rank),
        ((down, down), (across, across)),
        pair(name, "dilation", dilation, rank),
    )
    if 2 * down > window.kernel[0] or 2 * across > window.kernel[1]:
        raise ValueError(f"{name}: padding is {padding}. Pass at most half the kernel, {kernel}.")
    return window


def _with_overhang(window: Window, images: Tensor) -> Window:
    """Pad the far edges for one more stop, if that would begin before the image ends."""

    def padding(axis: int) -> Pair:
        (before, after), stride = window.padding[axis], window.stride[axis]
        room = images.shape[2 + axis] + before + after - window.span[axis]
        extra = -room % stride
        return before, after + (extra if extra + after < window.span[axis] else 0)

    return window._replace(padding=(padding(0), padding(1)))


def _max_pool(rank: int, x: Any, ceil_mode: bool, *sliding: Any) -> Tensor:
    name = f"max_pool{rank}d"
    x, window = checked(name, x, rank), _window(name, rank, *sliding)
    images = as_images(x, rank)
    window = _with_overhang(window, images) if ceil_mode else window
    return like_input(pooling.max_pool2d(images, **window._asdict()), x, rank)


def _avg_pool(rank: int, x: Any, ceil_mode: bool, count_padding: bool, *sliding: Any) -> Tensor:
    name = f"avg_pool{rank}d"
    x, asked = checked(name, x, rank), _window(name, rank, *sliding)
    images = as_images(x, rank)
    window = _with_overhang(asked, images) if ceil_mode else asked
    out = pooling.avg_pool2d(images, **window._asdict())
    counted = asked.padding if count_padding else NO_PADDING
    if counted != window.padding:
        # Pooling ones in the places that count gives the share of each window that does.
        size = [n + sum(pad) for n, pad in zip(images.shape[2:], counted, strict=True)]
        rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(window.padding, counted, strict=True))
        settings = window._asdict() | {"padding": rest}
        out = out / pooling.avg_pool2d(ones(size, out.dtype, device=out.device), **settings)
    return like_input(out, x, rank)


def _adaptive(op: Op, rank: int, x: Any, output_size: OutputSize) -> Tensor:
    name = f"adaptive_{op.name[:3]}_pool{rank}d"
    x = checked(name, x, rank)
    images = as_images(x, rank)
    if isinstance(output_size, Sequence) and len(output_size) == rank:
        given = zip(output_size, x.shape[-rank:], strict=True)
        output_size = [size if wanted is None else wanted for wanted, size in given]
    rows, columns = pair(name, "output_size", output_size, rank)

    def pool(part: Tensor, *kernel: int) -> Tensor:
        out: Tensor = op(part, kernel=kernel, stride=kernel, padding=NO_PADDING, dilation=(1, 1))
        return out

    def windows(size: int, count: int) -> list[tuple[int, int]]:
        return [(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]

    height, width = images.shape[2:]
    if same_size((height % rows, width % columns), (0, 0)):
        return like_input(pool(images, height // rows, width // columns), x, rank)
    # Windows of unequal sizes are pooled one at a time: across first, then down.
    images = concat([pool(images[..., a:b], 1, b - a) for a, b in windows(width, columns)], 3)
    images = concat([pool(images[:, :, a:b], b - a, 1) for a, b in windows(height, rows)], 2)
    return like_input(images, x, rank)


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


def adaptive_max_pool1d(x: Any, output_size: OutputSize) -> Tensor:
    """`max_pool1d` with whatever windows give a result of this length."""
    return _adaptive(pooling.max_pool2d, 1, x, output_size)


def adaptive_max_pool2d(x: Any, output_size: OutputSize) -> Tensor:
    """`max_pool2d` with whatever windows give a result of this size."""
    return _adaptive(pooling.max_pool2d, 2, x, output_size)


def adaptive_avg_pool1d(x: Any, output_size: OutputSize) -> Tensor:
    """`avg_pool1d` with whatever windows give a result of this length."""
    return _adaptive(pooling.avg_pool2d, 1, x, output_size)


def adaptive_avg_pool2d(x: Any, output_size: OutputSize) -> Tensor:
    """`avg_pool2d` with whatever windows give a result of this size."""
    return _adaptive(pooling.avg_pool2d, 2, x, output_size)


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


class AvgPool1d(_AvgPool):
    """The mean of each window: (batch, channels, length)."""

    rank = 1


class AvgPool2d(_AvgPool):
    """The mean of each window: (batch, channels, height, width)."""

    rank = 2


class AdaptiveMaxPool1d(_AdaptivePool):
    """Max pooling from any length to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_max_pool1d(x, self.output_size)


class AdaptiveMaxPool2d(_AdaptivePool):
    """Max pooling from any height and width to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_max_pool2d(x, self.output_size)


class AdaptiveAvgPool1d(_AdaptivePool):
    """Average pooling from any length to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_avg_pool1d(x, self.output_size)


class AdaptiveAvgPool2d(_AdaptivePool):
    """Average pooling from any height and width to `output_size`."""

    def forward(self, x: Any) -> Tensor:
        return adaptive_avg_pool2d(x, self.output_size)
