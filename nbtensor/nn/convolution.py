"""Convolution: the same small weights, applied at every place in a signal or an image."""

import math
from typing import Any, ClassVar

from nbtensor.arrays.rearranging import pad
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.devices import Device
from nbtensor.graph.errors import ShapeError
from nbtensor.nn.inputs import Sizes, as_images, as_tensor_like, checked, like_input, pair, sizes
from nbtensor.nn.layers import uniform_parameter
from nbtensor.nn.module import Configured
from nbtensor.ops import convolution
from nbtensor.ops.windows import NO_PADDING, Window

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # as NumPy says them


def _window(
    name: str, rank: int, kernel: Any, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> Window:
    window = Window(
        pair(name, "the kernel's size", kernel, rank),
        pair(name, "stride", stride, rank),
        NO_PADDING,
        pair(name, "dilation", dilation, rank),
    )
    if not isinstance(padding, str):
        down, across = pair(name, "padding", padding, rank, 0)
        return window._replace(padding=((down, down), (across, across)))
    if padding == "same" and window.stride == (1, 1):
        rows, columns = (((span - 1) // 2, span // 2) for span in window.span)
        return window._replace(padding=(rows, columns))
    if padding != "valid":
        raise ValueError(
            f"{name}: padding is {padding!r} and stride {stride}. Pass numbers, 'valid', or 'same' "
            "with a stride of 1."
        )
    return window


def _settings(name: str, window: Window, groups: int) -> dict[str, Any]:
    (groups,) = sizes(name, "groups", groups, 1)
    _, stride, padding, dilation = window
    return {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}


def _operands(name: str, rank: int, x: Tensor, weight: Any, bias: Any) -> list[Any]:
    weight = as_tensor_like(weight, x)
    if weight.ndim != rank + 2:
        raise ShapeError(f"{name}: the weight has shape {weight.shape}. It needs {rank + 2} axes.")
    return [as_images(x, rank), as_images(weight, rank), *([] if bias is None else [bias])]


def _convolve(rank: int, x: Any, weight: Any, bias: Any, groups: int, *sliding: Any) -> Tensor:
    name = f"conv{rank}d"
    x = checked(name, as_tensor_like(x, weight), rank)
    operands = _operands(name, rank, x, weight, bias)
    window = _window(name, rank, operands[1].shape[-rank:], *sliding)
    return like_input(apply(convolution.conv2d, operands, _settings(name, window, groups)), x, rank)


def _spread(
    rank: int, x: Any, weight: Any, bias: Any, groups: int, output_padding: Sizes, *sliding: Any
) -> Tensor:
    name = f"conv_transpose{rank}d"
    x = checked(name, as_tensor_like(x, weight), rank)
    operands = _operands(name, rank, x, weight, bias)
    window = _window(name, rank, operands[1].shape[-rank:], *sliding)
    extra = pair(name, "output_padding", output_padding, rank, 0)
    limits = tuple(map(max, window.stride, window.dilation))
    if any(more >= limit for more, limit in zip(extra, limits, strict=True)):
        raise ValueError(
            f"{name}: output_padding is {output_padding}. It must be below the stride or the "
            f"dilation, {limits[-rank:]}."
        )
    axes = zip(
        operands[0].shape[2:], window.stride, window.span, window.padding, extra, strict=True
    )
    size = tuple((n - 1) * stride + span - sum(cut) + more for n, stride, span, cut, more in axes)
    if any(isinstance(n, int) and n < 1 for n in size):
        raise ShapeError(f"{name}: the padding leaves nothing of shape {x.shape}. Pad less.")
    stops = [(0, more // stride) for more, stride in zip(extra, window.stride, strict=True)]
    if stops != [(0, 0), (0, 0)]:  # the window fits more often than x has elements to spread
        operands[0] = pad(operands[0], [(0, 0), (0, 0), *stops])
    attrs = {"size": size, **_settings(name, window, groups)}
    return like_input(apply(convolution.conv_transpose2d, operands, attrs), x, rank)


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
    return _convolve(1, x, weight, bias, groups, stride, padding, dilation)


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
    return _convolve(2, x, weight, bias, groups, stride, padding, dilation)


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
    return _spread(1, x, weight, bias, groups, output_padding, stride, padding, dilation)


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
    return _spread(2, x, weight, bias, groups, output_padding, stride, padding, dilation)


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
        if padding_mode != "zeros" and padding_mode not in _PAD_MODES:
            raise ValueError(
                f"{name}: padding_mode is {padding_mode!r}. Choose from {['zeros', *_PAD_MODES]}."
            )
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.padding_mode = padding_mode

    def forward(self, x: Any) -> Tensor:
        name, rank, padding = type(self).__name__, self.rank, self.padding
        if self.padding_mode != "zeros":
            x = checked(name, as_tensor_like(x, self.weight), rank)
            window = _window(name, rank, self.kernel_size, self.stride, padding, self.dilation)
            widths = ((0, 0),) * (x.ndim - rank) + window.padding[-rank:]
            x, padding = pad(x, widths, mode=_PAD_MODES[self.padding_mode]), 0
        sliding = (self.stride, padding, self.dilation)
        return _convolve(rank, x, self.weight, self.bias, self.groups, *sliding)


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
        return _spread(self.rank, x, self.weight, self.bias, self.groups, *sliding)


class Conv1d(_Conv):
    """(batch, in_channels, length) -> (batch, out_channels, new length). See `conv2d`."""

    rank = 1


class Conv2d(_Conv):
    """(batch, in_channels, height, width) -> (batch, out_channels, ...). See `conv2d`."""

    rank = 2


class ConvTranspose1d(_ConvTranspose):
    """A Conv1d backwards: with a stride, it lengthens. See `conv_transpose2d`."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """A Conv2d backwards: with a stride, it enlarges. See `conv_transpose2d`."""

    rank = 2
