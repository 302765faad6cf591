"""Convolution: the same small weights, applied at every place in a signal, an image or a volume.

The ops take two axes. A signal is an image of one row, and a volume is a batch of images whose
channels hold the planes that the kernel sees. `convolve` and `convolve_transposed` do that for any
number of axes. PyTorch's functions below stand on them, as do MXNet's and ONNX's.
"""

import math
from typing import Any, ClassVar

from nbtensor.arrays.rearranging import pad
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.devices import Device
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.sizes import Shape, same_size
from nbtensor.nn.inputs import (
    Sizes,
    as_tensor_like,
    choice,
    like_input,
    sizes,
    spatial_input,
    with_batch,
)
from nbtensor.nn.layers import uniform_parameter
from nbtensor.nn.module import Configured
from nbtensor.ops import convolution
from nbtensor.ops.normalisation import by_channel
from nbtensor.ops.pooling import fold, unfold
from nbtensor.ops.windows import Window

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # as NumPy says them
_FIRST, _OTHERS = slice(1), slice(1, None)


def convolve(x: Tensor, weight: Tensor, bias: Any, window: Window, groups: int) -> Tensor:
    """(batch, inputs, *size) -> (batch, outputs, *stops)"""
    rank = x.ndim - 2
    if rank == 1:
        return convolve(x[:, :, None], weight[:, :, None], bias, window.as_row(), groups)[:, :, 0]
    (groups,) = sizes(name := f"conv{rank}d", "groups", groups, 1)
    if rank == 2:
        return _apply(convolution.conv2d, x, weight, bias, window, groups=groups)

    convolution.check_channels(name, x, None, weight.shape[1] * groups, weight.shape[0])
    batch, channels, depth, *plane = x.shape
    stops, taps = window.checked_stops(name, x.shape[2:])[0], window.kernel[0]
    columns = x.reshape(batch, channels, depth, math.prod(plane))
    seen = unfold(columns, **window.axes(_FIRST).as_column()._asdict())
    planes = seen.transpose(1, 3, 2, 0, 4).reshape(batch * stops, channels * taps, *plane)
    out = convolve(planes, _taps_as_channels(weight), bias, window.axes(_OTHERS), groups)
    return out.reshape(batch, stops, *out.shape[1:]).swapaxes(1, 2)


def convolve_transposed(
    x: Tensor, weight: Tensor, bias: Any, window: Window, groups: int, extra: Shape
) -> Tensor:
    """`convolve` backwards. The result loses the padding, and gains `extra` at its far ends."""
    (groups,) = sizes(name := f"conv_transpose{x.ndim - 2}d", "groups", groups, 1)
    axes = zip(window.covered(x.shape[2:]), window.padding, extra, strict=True)
    size = tuple(n - sum(cut) + more for n, cut, more in axes)
    if any(isinstance(n, int) and n < 1 for n in size):
        raise ShapeError(f"{name}: the padding leaves nothing of shape {x.shape}. Pad less.")
    if x.ndim > 4:
        convolution.check_channels(name, x, bias, weight.shape[0], weight.shape[1] * groups)
    stops = [more // stride for more, stride in zip(extra, window.stride, strict=True)]
    if not same_size(sum(stops), 0):  # the window fits more often than x has elements to spread
        x = pad(x, [(0, 0), (0, 0), *((0, more) for more in stops)])
    return _spread(x, weight, bias, window, groups, size)


def _spread(
    x: Tensor, weight: Tensor, bias: Any, window: Window, groups: int, size: Shape
) -> Tensor:
    if x.ndim == 3:
        x, weight = x[:, :, None], weight[:, :, None]
        return _spread(x, weight, bias, window.as_row(), groups, (1, *size))[:, :, 0]
    if x.ndim == 4:
        return _apply(
            convolution.conv_transpose2d, x, weight, bias, window, groups=groups, size=size
        )

    batch, channels, depth, *plane = x.shape
    outputs, area = weight.shape[1] * groups, math.prod(size[1:])
    planes = x.swapaxes(1, 2).reshape(batch * depth, channels, *plane)
    parts = _spread(planes, _taps_as_channels(weight), None, window.axes(_OTHERS), groups, size[1:])
    parts = parts.reshape(batch, depth, outputs, window.kernel[0], area).transpose(3, 0, 2, 1, 4)
    columns = fold(parts, size=(size[0], area), **window.axes(_FIRST).as_column()._asdict())
    out: Tensor = columns.reshape(batch, outputs, *size)
    return out if bias is None else out + by_channel(bias, out)


def _taps_as_channels(weight: Tensor) -> Tensor:
    """The kernel's first axis, joined with the channels before it."""
    first, channels, taps, *plane = weight.shape
    return weight.reshape(first, channels * taps, *plane)


def _apply(op: Any, x: Tensor, weight: Tensor, bias: Any, window: Window, **more: Any) -> Tensor:
    _, stride, padding, dilation = window
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, **more}
    out: Tensor = apply(op, (x, weight) if bias is None else (x, weight, bias), attrs)
    return out


def _window(
    name: str, rank: int, kernel: Any, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> Window:
    each = sizes(name, "padding", 0 if isinstance(padding, str) else padding, rank, 0)
    window = Window(
        sizes(name, "the kernel's size", kernel, rank),
        sizes(name, "stride", stride, rank),
        tuple(zip(each, each, strict=True)),
        sizes(name, "dilation", dilation, rank),
    )
    if not isinstance(padding, str) or padding == "valid":
        return window
    if padding != "same" or max(window.stride) > 1:
        raise ValueError(
            f"{name}: padding is {padding!r} and stride {stride}. Pass numbers, 'valid', or 'same' "
            "with a stride of 1."
        )
    return window._replace(padding=tuple(((span - 1) // 2, span // 2) for span in window.span))


def _operands(name: str, rank: int, x: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor, Any]:
    x = spatial_input(name, as_tensor_like(x, weight), rank)
    weight = as_tensor_like(weight, x)
    if weight.ndim != rank + 2:
        raise ShapeError(f"{name}: the weight has shape {weight.shape}. It needs {rank + 2} axes.")
    return x, weight, None if bias is None else as_tensor_like(bias, x)


def _conv(rank: int, x: Any, weight: Any, bias: Any, groups: int, *sliding: Any) -> Tensor:
    name = f"conv{rank}d"
    x, weight, bias = _operands(name, rank, x, weight, bias)
    window = _window(name, rank, weight.shape[2:], *sliding)
    return like_input(convolve(with_batch(x, rank), weight, bias, window, groups), x)


def _conv_transpose(
    rank: int, x: Any, weight: Any, bias: Any, groups: int, output_padding: Sizes, *sliding: Any
) -> Tensor:
    name = f"conv_transpose{rank}d"
    x, weight, bias = _operands(name, rank, x, weight, bias)
    window = _window(name, rank, weight.shape[2:], *sliding)
    extra = sizes(name, "output_padding", output_padding, rank, 0)
    limits = tuple(map(max, window.stride, window.dilation))
    if any(more >= limit for more, limit in zip(extra, limits, strict=True)):
        raise ValueError(
            f"{name}: output_padding is {output_padding}. It must be below the stride or the "
            f"dilation, {limits}."
        )
    out = convolve_transposed(with_batch(x, rank), weight, bias, window, groups, extra)
    return like_input(out, x)


def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` along one axis: (batch, inputs, length) -> (batch, outputs, new length)."""
    return _conv(1, x, weight, bias, groups, stride, padding, dilation)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """(batch, inputs, height, width) -> (batch, outputs, new height, new width)

    Args:
        x: The images. The batch axis may be left out.
        weight: (outputs, inputs / groups, kernel height, kernel width)
        bias: (outputs,)
        stride: How far the window moves from one stop to the next.
        padding: How many zeros go on each side, or "same" to keep the size, or "valid" for none.
        dilation: How far apart the elements of the window lie.
        groups: Splits the channels into this many convolutions, side by side.
    """
    return _conv(2, x, weight, bias, groups, stride, padding, dilation)


def conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` along three axes: (batch, inputs, depth, height, width) -> (batch, outputs, ...)."""
    return _conv(3, x, weight, bias, groups, stride, padding, dilation)


def conv_transpose1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`conv_transpose2d` along one axis."""
    return _conv_transpose(1, x, weight, bias, groups, output_padding, stride, padding, dilation)


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`conv2d` backwards, from the shape of its result to the shape of its input.

    The weight has shape (inputs, outputs / groups, *kernel). With a stride, several sizes convolve
    to the same one; `output_padding` says how far above the smallest of them to go.
    """
    return _conv_transpose(2, x, weight, bias, groups, output_padding, stride, padding, dilation)


def conv_transpose3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """`conv_transpose2d` along three axes."""
    return _conv_transpose(3, x, weight, bias, groups, output_padding, stride, padding, dilation)


class _Filters(Configured):
    rank: ClassVar[int]

    def _set_up(
        self, channels: tuple[int, int], kernel: Sizes, groups: int, bias: bool, *place: Any
    ) -> None:
        """`channels` is (in, out), and `place` is (dtype, device)."""
        name = type(self).__name__
        self.in_channels, self.out_channels = sizes(name, "the channels", channels, 2)
        self.kernel_size = sizes(name, "kernel_size", kernel, self.rank)
        (self.groups,) = sizes(name, "groups", groups, 1)
        if any(count % groups for count in channels):
            raise ValueError(f"{name}: groups is {groups}. It must divide both of {channels}.")
        first, second = channels if isinstance(self, _ConvTranspose) else channels[::-1]
        shape = (first, second // groups, *self.kernel_size)
        fan_in = math.prod(shape[1:])
        self.weight = uniform_parameter(shape, fan_in, *place)
        self.bias = uniform_parameter(self.out_channels, fan_in, *place) if bias else None


class _Conv(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        self._set_up((in_channels, out_channels), kernel_size, groups, bias, dtype, device)
        _window(name, self.rank, kernel_size, stride, padding, dilation)
        choice(name, "padding_mode", padding_mode, ["zeros", *_PAD_MODES])
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.padding_mode = padding_mode

    def forward(self, x: Any) -> Tensor:
        name, rank, padding = type(self).__name__, self.rank, self.padding
        if self.padding_mode != "zeros":
            x = spatial_input(name, as_tensor_like(x, self.weight), rank)
            window = _window(name, rank, self.kernel_size, self.stride, padding, self.dilation)
            widths = ((0, 0),) * (x.ndim - rank) + window.padding
            x, padding = pad(x, widths, mode=_PAD_MODES[self.padding_mode]), 0
        sliding = (self.stride, padding, self.dilation)
        return _conv(rank, x, self.weight, self.bias, self.groups, *sliding)


class _ConvTranspose(_Filters):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        device: Device | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_up((in_channels, out_channels), kernel_size, groups, bias, dtype, device)
        _window(type(self).__name__, self.rank, kernel_size, stride, padding, dilation)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.output_padding = output_padding

    def forward(self, x: Any) -> Tensor:
        sliding = (self.output_padding, self.stride, self.padding, self.dilation)
        return _conv_transpose(self.rank, x, self.weight, self.bias, self.groups, *sliding)


class Conv1d(_Conv):
    """(batch, in_channels, length) -> (batch, out_channels, new length). See `conv2d`."""

    rank = 1


class Conv2d(_Conv):
    """(batch, in_channels, height, width) -> (batch, out_channels, ...). See `conv2d`."""

    rank = 2


class Conv3d(_Conv):
    """(batch, in_channels, depth, height, width) -> (batch, out_channels, ...). See `conv2d`."""

    rank = 3


class ConvTranspose1d(_ConvTranspose):
    """A Conv1d backwards: with a stride, it lengthens. See `conv_transpose2d`."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """A Conv2d backwards: with a stride, it enlarges. See `conv_transpose2d`."""

    rank = 2


class ConvTranspose3d(_ConvTranspose):
    """A Conv3d backwards: with a stride, it enlarges. See `conv_transpose2d`."""

    rank = 3
