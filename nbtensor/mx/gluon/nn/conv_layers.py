"""Convolution along one, two or three axes."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from nbtensor.arrays.shaping import moveaxis
from nbtensor.mx.base import MXNetError
from nbtensor.mx.gluon.base import mapping
from nbtensor.mx.gluon.nn.basic_layers import activation_of
from nbtensor.mx.gluon.nn.layer import Layer, Unsaid
from nbtensor.mx.gluon.values import computed, operated, require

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
        moved = [_moved(x, -1, 1) for x in arrays[:2]]
        return _moved(operated(operator, *moved, *arrays[2:], **settings), 1, -1)


def _moved(x: Any, source: int, destination: int) -> Any:
    return computed("transpose", lambda x: moveaxis(x, source, destination), x)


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


class ReflectionPad2D(Unsaid):
    """Pads images with their mirror images: by one number, or by eight for the four axes."""

    def __init__(self, padding: Sizes = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._padding = (
            tuple(padding) if isinstance(padding, Sequence) else (0,) * 4 + (padding,) * 4
        )
        require(len(self._padding) == 8, f"padding is {padding}. Pass one number, or eight.")

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("pad", x, mode="reflect", pad_width=self._padding)
