"""Convolution and pooling along one, two or three axes.

A pool's strides default to its size. `ceil_mode` keeps a last window that runs over the edge.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from nbtensor.mx.base import MXNetError, require
from nbtensor.mx.gluon.block import mapping
from nbtensor.mx.gluon.nn.basic_layers import Layer, PrintedBare, activation_of
from nbtensor.mx.lifting import operated

Sizes = int | Sequence[int]


class Sliding(Layer):
    _rank: ClassVar[int]

    def _each_axis(self, name: str, sizes: Sizes) -> Any:
        each = [sizes] * self._rank if np.ndim(sizes) == 0 else sizes
        require(
            np.shape(each) == (self._rank,),
            f"{type(self).__name__}: {name} is {sizes}. Pass one number, or {self._rank}.",
        )
        return tuple(np.asarray(each, int).tolist())

    def _set_layout(self, layout: str | None) -> None:
        axes = "DHW"[-self._rank :]
        self._layout, choices = layout or f"NC{axes}", (f"NC{axes}", f"N{axes}C")
        require(self._layout in choices, f"The layout is {layout!r}. Choose from {choices}.")

    def _slide(self, operator: str, *arrays: Any, **settings: Any) -> Any:
        """An operator that wants the channels on axis 1 of its input and of its weight."""
        if self._layout[1] == "C":
            return operated(operator, *arrays, **settings)
        last = self._rank + 1
        moved = [operated("transpose", x, axes=(0, last, *range(1, last))) for x in arrays[:2]]
        out = operated(operator, *moved, *arrays[2:], **settings)
        return operated("transpose", out, axes=(0, *range(2, last + 1), 1))


class _Conv(Sliding):
    _operator: ClassVar[str] = "Convolution"

    def __init__(
        self,
        channels: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        layout: str | None = None,
        activation: str | None = None,
        use_bias: bool = True,
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._set_layout(layout)
        self._channels, self._in_channels = channels, in_channels
        self._kwargs = {
            "kernel": self._each_axis("kernel_size", kernel_size),
            "stride": self._each_axis("strides", strides),
            "dilate": self._each_axis("dilation", dilation),
            "pad": self._each_axis("padding", padding),
            "num_filter": channels,
            "num_group": groups,
            "no_bias": not use_bias,
        }
        self.weight = self._add("weight", self._weight_shape(in_channels), weight_initializer)
        self.bias = self._add("bias", (channels,), bias_initializer) if use_bias else None
        self.act = activation_of(self, activation)

    def _alias(self) -> str:
        return "conv"

    def _weight_shape(self, inputs: int) -> tuple[int, ...]:
        outputs, groups, kernel = self._channels, self._kwargs["num_group"], self._kwargs["kernel"]
        if groups < 1 or max(inputs, 0) % groups or outputs % groups:
            raise MXNetError(
                f"{self.name}: {inputs} and {outputs} channels do not both split into {groups} "
                "groups. Choose a number of groups that divides both."
            )
        whole, split = (outputs, inputs) if self._operator == "Convolution" else (inputs, outputs)
        if self._layout[1] == "C":
            return whole, split // groups, *kernel
        return whole, *kernel, split // groups

    def infer_shape(self, x: Any, *args: Any) -> None:
        inputs = self._size_of(x, self._layout.index("C"), self._rank + 2)
        self.weight.shape = self._weight_shape(inputs)

    def hybrid_forward(self, F: Any, x: Any, weight: Any, bias: Any = None) -> Any:
        out = self._slide(self._operator, x, weight, bias, **self._kwargs)
        return out if self.act is None else self.act(out)

    def extra_repr(self) -> str:
        given = self._kwargs
        parts = [
            mapping(*self.weight.shape[1::-1]),
            f"kernel_size={given['kernel']}, stride={given['stride']}",
            any(given["pad"]) and f"padding={given['pad']}",
            max(given["dilate"]) > 1 and f"dilation={given['dilate']}",
            given["num_group"] > 1 and f"groups={given['num_group']}",
            self.bias is None and "bias=False",
            self.act,
        ]
        return ", ".join(str(part) for part in parts if part)


class _ConvTranspose(_Conv):
    _operator = "Deconvolution"

    def __init__(
        self,
        channels: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(channels, kernel_size, strides, padding, *args, **kwargs)
        self._kwargs["adj"] = self._each_axis("output_padding", output_padding)


class Conv1D(_Conv):
    """`Conv2D` along one axis: (batch, channels, width)."""

    _rank = 1


class Conv2D(_Conv):
    """Convolution of (batch, channels, height, width).

    Args:
        channels: How many the result has.
        kernel_size: One number, or one for each axis; as are `strides`, `padding` and `dilation`.
        groups: Splits the channels into this many convolutions, side by side.
        layout: "NCHW" by default, or "NHWC".
        activation: A name that `Activation` knows, or None.
        in_channels: With 0, the first call settles it.
    """

    _rank = 2


class Conv3D(_Conv):
    """`Conv2D` along three axes: (batch, channels, depth, height, width)."""

    _rank = 3


class Conv1DTranspose(_ConvTranspose):
    """`Conv2DTranspose` along one axis."""

    _rank = 1


class Conv2DTranspose(_ConvTranspose):
    """Spreads each element over a window. The arguments are `Conv2D`'s, and `output_padding`."""

    _rank = 2


class Conv3DTranspose(_ConvTranspose):
    """`Conv2DTranspose` along three axes."""

    _rank = 3


class ReflectionPad2D(PrintedBare):
    """Pads images with their mirror images: by one number, or by eight for the four axes."""

    def __init__(self, padding: Sizes = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._padding = (
            tuple(padding) if isinstance(padding, Sequence) else (0,) * 4 + (padding,) * 4
        )
        require(len(self._padding) == 8, f"padding is {padding}. Pass one number, or eight.")

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("pad", x, mode="reflect", pad_width=self._padding)


class _Pool(Sliding):
    _pool_type: ClassVar[str]

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        layout: str | None = None,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._set_layout(layout)
        self._kwargs = {
            "kernel": self._each_axis("pool_size", pool_size),
            "stride": self._each_axis("strides", pool_size if strides is None else strides),
            "pad": self._each_axis("padding", padding),
            "global_pool": False,
            "pool_type": self._pool_type,
            "pooling_convention": "full" if ceil_mode else "valid",
            "count_include_pad": count_include_pad,
        }

    def _alias(self) -> str:
        return "pool"

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self._slide("Pooling", x, **self._kwargs)

    def extra_repr(self) -> str:
        given = self._kwargs
        return "" if given["global_pool"] else f"size={given['kernel']}, stride={given['stride']}"

    def _spelled_out(self) -> str:
        given = self._kwargs
        return (
            f"size={given['kernel']}, stride={given['stride']}, padding={given['pad']}, "
            f"ceil_mode={given['pooling_convention'] == 'full'}, "
            f"global_pool={given['global_pool']}, pool_type={self._pool_type}, "
            f"layout={self._layout}"
        )


class _CeilModeFirst(_Pool):
    """Three of Gluon's pools take `ceil_mode` before `layout`."""

    def __init__(
        self,
        pool_size: Sizes = 2,
        strides: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        layout: str | None = None,
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            pool_size, strides, padding, layout, ceil_mode, count_include_pad, **kwargs
        )


class _GlobalPool(_Pool):
    def __init__(self, layout: str | None = None, **kwargs: Any) -> None:
        super().__init__(1, layout=layout, ceil_mode=True, **kwargs)
        self._kwargs["global_pool"] = True


class MaxPool1D(_Pool):
    """The largest element of each window of (batch, channels, width)."""

    _pool_type, _rank = "max", 1


class MaxPool2D(_Pool):
    """The largest element of each window of (batch, channels, height, width)."""

    _pool_type, _rank = "max", 2


class MaxPool3D(_CeilModeFirst):
    """The largest element of each window of (batch, channels, depth, height, width)."""

    _pool_type, _rank = "max", 3


class AvgPool1D(_Pool):
    """The mean of each window of (batch, channels, width)."""

    _pool_type, _rank = "avg", 1


class AvgPool2D(_CeilModeFirst):
    """The mean of each window of (batch, channels, height, width)."""

    _pool_type, _rank = "avg", 2


class AvgPool3D(_CeilModeFirst):
    """The mean of each window of (batch, channels, depth, height, width)."""

    _pool_type, _rank = "avg", 3


class GlobalMaxPool1D(_GlobalPool):
    """The largest element of each channel of (batch, channels, width)."""

    _pool_type, _rank = "max", 1


class GlobalMaxPool2D(_GlobalPool):
    """The largest element of each channel of (batch, channels, height, width)."""

    _pool_type, _rank = "max", 2


class GlobalMaxPool3D(_GlobalPool):
    """The largest element of each channel of (batch, channels, depth, height, width)."""

    _pool_type, _rank = "max", 3


class GlobalAvgPool1D(_GlobalPool):
    """The mean of each channel of (batch, channels, width)."""

    _pool_type, _rank = "avg", 1


class GlobalAvgPool2D(_GlobalPool):
    """The mean of each channel of (batch, channels, height, width)."""

    _pool_type, _rank = "avg", 2


class GlobalAvgPool3D(_GlobalPool):
    """The mean of each channel of (batch, channels, depth, height, width)."""

    _pool_type, _rank = "avg", 3
