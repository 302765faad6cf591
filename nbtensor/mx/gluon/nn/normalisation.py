"""Layers that bring values to mean 0 and variance 1, then scale by `gamma` and add `beta`.

Without `scale` or `center`, that parameter is still there, but frozen.
"""

from typing import Any

import numpy as np

from nbtensor.mx.gluon.nn.basic_layers import Layer
from nbtensor.mx.lifting import operated


class _Norm(Layer):
    _kwargs: dict[str, Any]

    def _add_affine(
        self, size: int, center: bool, scale: bool, beta_init: Any, gamma_init: Any
    ) -> None:
        self.gamma = self._add("gamma", (size,), gamma_init, grad_req="write" if scale else "null")
        self.beta = self._add("beta", (size,), beta_init, grad_req="write" if center else "null")

    def infer_shape(self, x: Any, *args: Any) -> None:
        for param in self._reg_params.values():
            param.shape = (self._size_of(x, self._kwargs["axis"]),)

    def extra_repr(self) -> str:
        return str(self.gamma.shape[0]) if self.gamma._has_shape() else ""

    def _settings(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._kwargs.items())

    def _spelled_out(self) -> str:
        return f"{self._settings()}, in_channels={self.gamma.shape[0]}"


class BatchNorm(_Norm):
    """Normalises each channel over the batch, and outside training mode by running statistics.

    Args:
        axis: That of the channels.
        momentum: The share of the old running statistics that a batch leaves.
        epsilon: Is added to the variance.
        center: Whether `beta` is learned.
        scale: Whether `gamma` is used.
        use_global_stats: Use the running statistics in training mode too, and leave them alone.
        in_channels: With 0, the first call settles it.
    """

    def __init__(
        self,
        axis: int = 1,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        use_global_stats: bool = False,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        running_mean_initializer: Any = "zeros",
        running_variance_initializer: Any = "ones",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._kwargs = {"axis": axis, "eps": epsilon, "momentum": momentum}
        self._kwargs |= {"fix_gamma": not scale, "use_global_stats": use_global_stats}
        shape = (in_channels,)
        self.gamma = self._add("gamma", shape, gamma_initializer, differentiable=scale)
        self.beta = self._add("beta", shape, beta_initializer, differentiable=center)
        self.running_mean = self._add(
            "running_mean", shape, running_mean_initializer, differentiable=False
        )
        self.running_var = self._add(
            "running_var", shape, running_variance_initializer, differentiable=False
        )

    def cast(self, dtype: Any) -> None:
        super().cast("float32" if np.dtype(dtype) == np.float16 else dtype)

    def hybrid_forward(
        self, F: Any, x: Any, gamma: Any, beta: Any, running_mean: Any, running_var: Any
    ) -> Any:
        return operated("BatchNorm", x, gamma, beta, running_mean, running_var, **self._kwargs)

    def _spelled_out(self) -> str:
        return f"{self._settings()}, in_channels={self.gamma.shape[0] or None}"


class BatchNormReLU(BatchNorm):
    """`BatchNorm`, and then relu."""

    def hybrid_forward(self, F: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        return operated("relu", super().hybrid_forward(F, x, *args, **kwargs))


class LayerNorm(_Norm):
    """Normalises each sample along `axis`."""

    def __init__(
        self,
        axis: int = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        in_channels: int = 0,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix, params)
        self._kwargs = {"eps": epsilon, "axis": axis, "center": center, "scale": scale}
        self._add_affine(in_channels, center, scale, beta_initializer, gamma_initializer)

    def hybrid_forward(self, F: Any, data: Any, gamma: Any, beta: Any) -> Any:
        axis, eps = self._kwargs["axis"], self._kwargs["eps"]
        return operated("LayerNorm", data, gamma, beta, axis=axis, eps=eps)


class InstanceNorm(_Norm):
    """Normalises each channel, on `axis`, of each sample by itself."""

    def __init__(
        self,
        axis: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = False,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._kwargs = {"eps": epsilon, "axis": axis, "center": center, "scale": scale}
        self._add_affine(in_channels, center, scale, beta_initializer, gamma_initializer)

    def hybrid_forward(self, F: Any, x: Any, gamma: Any, beta: Any) -> Any:
        axis, eps = self._kwargs["axis"], self._kwargs["eps"]
        if axis == 1:
            return operated("InstanceNorm", x, gamma, beta, eps=eps)
        return operated("InstanceNorm", x.swapaxes(1, axis), gamma, beta, eps=eps).swapaxes(1, axis)


class GroupNorm(_Norm):
    """Normalises each group of channels of each sample. A group shares its `gamma` and `beta`."""

    def __init__(
        self,
        num_groups: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix, params)
        self._kwargs = {"eps": epsilon, "num_groups": num_groups, "center": center, "scale": scale}
        self._add_affine(num_groups, center, scale, beta_initializer, gamma_initializer)

    def hybrid_forward(self, F: Any, data: Any, gamma: Any, beta: Any) -> Any:
        groups, eps = self._kwargs["num_groups"], self._kwargs["eps"]
        return operated("GroupNorm", data, gamma, beta, num_groups=groups, eps=eps)

    def _spelled_out(self) -> str:
        return self._settings()
