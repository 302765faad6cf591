"""Pooling along one, two or three axes.

The strides default to the pool's size. `ceil_mode` keeps a last window that runs over the edge.
"""

from typing import Any, ClassVar

from nbtensor.mx.gluon.nn.conv_layers import Sizes, Sliding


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
