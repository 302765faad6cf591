"""The base of the built-in layers; and activations, dense, dropout, embedding and flattening."""

import math
from typing import Any

from nbtensor.mx import initializer
from nbtensor.mx.base import require
from nbtensor.mx.gluon.block import Described, HybridBlock, mapping
from nbtensor.mx.gluon.parameter import Parameter
from nbtensor.mx.lifting import Traced, computed, operated
from nbtensor.nn.activations import sigmoid, silu


class Layer(Described, HybridBlock):
    def _add(self, name: str, shape: tuple[int, ...], init: Any, **options: Any) -> Parameter:
        return self.params.get(name, shape=shape, init=init, allow_deferred_init=True, **options)

    def _size_of(self, x: Any, axis: int, rank: int | None = None) -> int:
        """One of the sizes of the first input, from which parameters get their shapes."""
        if not -x.ndim <= axis < x.ndim or rank not in (None, x.ndim):
            raise ValueError(
                f"Deferred initialization of {self.name} failed: its input has shape {x.shape}, "
                f"but needs {rank or f'an axis {axis}, so more'} axes. Is the batch axis missing?"
            )
        return x.shape[axis]


class PrintedBare(Layer):
    """A layer that Gluon prints without its settings, as a block with no children."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(\n\n)"


class Activation(Layer):
    """One of "relu", "sigmoid", "tanh", "softrelu" and "softsign"."""

    def __init__(self, activation: str, **kwargs: Any) -> None:
        self._act_type = activation
        super().__init__(**kwargs)

    def _alias(self) -> str:
        return self._act_type

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("Activation", x, act_type=self._act_type)

    def extra_repr(self) -> str:
        return self._act_type


class LeakyReLU(Layer):
    """x where it is positive, `alpha` * x elsewhere."""

    def __init__(self, alpha: float, **kwargs: Any) -> None:
        require(alpha >= 0, f"LeakyReLU: alpha is {alpha}. It must be 0 or more.")
        super().__init__(**kwargs)
        self._alpha = alpha

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("LeakyReLU", x, act_type="leaky", slope=self._alpha)

    def extra_repr(self) -> str:
        return str(self._alpha)


class PReLU(PrintedBare):
    """`LeakyReLU` with a slope that is learned, from 0.25: one in all, or one for each channel."""

    def __init__(self, alpha_initializer: Any = None, in_channels: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = self._add(
            "alpha", (in_channels,), alpha_initializer or initializer.Constant(0.25)
        )

    def hybrid_forward(self, F: Any, x: Any, alpha: Any) -> Any:
        return operated("LeakyReLU", x, alpha, act_type="prelu")

    def infer_shape(self, x: Any, *args: Any) -> None:
        self.alpha.shape = (self._size_of(x, 1),)


class ELU(PrintedBare):
    """x where it is positive, `alpha` * (exp(x) - 1) elsewhere."""

    def __init__(self, alpha: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._alpha = alpha

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("LeakyReLU", x, act_type="elu", slope=self._alpha)


class SELU(PrintedBare):
    """`ELU`, scaled so that a standard normal input keeps its mean and variance."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("LeakyReLU", x, act_type="selu")


class GELU(PrintedBare):
    """x times the probability that a standard normal number is below x."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("LeakyReLU", x, act_type="gelu")


class Swish(PrintedBare):
    """x * sigmoid(`beta` * x)"""

    def __init__(self, beta: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._beta = beta

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        beta = self._beta
        if isinstance(x, Traced):
            return F.multiply(x, F.sigmoid(F.multiply(x, beta)))
        return computed("Swish", lambda x: silu(x) if beta == 1 else x * sigmoid(beta * x), x)


def activation_of(layer: Layer, activation: str | None) -> Activation | None:
    """The child that a layer's `activation=` asks for."""
    with layer.name_scope():
        return None if activation is None else Activation(activation, prefix=f"{activation}_")


class Dense(Layer):
    """activation(x @ weight.T + bias)

    Args:
        units: The width of the result.
        activation: A name that `Activation` knows, or None.
        use_bias: Whether there is a bias.
        flatten: Join all axes but the first. With False, only the last axis is transformed.
        dtype: That of the parameters.
        weight_initializer: By default, the one that `initialize` is given.
        bias_initializer: By default zeros.
        in_units: The width of the input. With 0, the first call settles it.
    """

    def __init__(
        self,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
        flatten: bool = True,
        dtype: Any = "float32",
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        in_units: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._units, self._in_units, self._flatten = units, in_units, flatten
        self.weight = self._add("weight", (units, in_units), weight_initializer, dtype=dtype)
        self.bias = self._add("bias", (units,), bias_initializer, dtype=dtype) if use_bias else None
        self.act = activation_of(self, activation)

    def infer_shape(self, x: Any, *args: Any) -> None:
        width = math.prod(x.shape[1:]) if self._flatten else self._size_of(x, -1)
        self.weight.shape = (self._units, width)

    def hybrid_forward(self, F: Any, x: Any, weight: Any, bias: Any = None) -> Any:
        settings = {"num_hidden": self._units, "no_bias": bias is None, "flatten": self._flatten}
        out = operated("FullyConnected", x, weight, bias, **settings)
        return out if self.act is None else self.act(out)

    def extra_repr(self) -> str:
        return f"{mapping(*self.weight.shape[::-1])}, {self.act or 'linear'}"


class Dropout(Layer):
    """In training mode, zeros each element with probability `rate`. `axes` share one draw."""

    def __init__(self, rate: float, axes: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._rate, self._axes = rate, axes

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("Dropout", x, p=self._rate, axes=self._axes)

    def extra_repr(self) -> str:
        return f"p = {self._rate}, axes={self._axes}"


class Embedding(Layer):
    """Looks up rows of a table: (...) -> (..., output_dim). Its gradient is always dense."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        dtype: Any = "float32",
        weight_initializer: Any = None,
        sparse_grad: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._kwargs, self._dtype = {"input_dim": input_dim, "output_dim": output_dim}, dtype
        self.weight = self._add("weight", (input_dim, output_dim), weight_initializer, dtype=dtype)

    def hybrid_forward(self, F: Any, x: Any, weight: Any) -> Any:
        return operated("Embedding", x, weight, dtype=weight.dtype, **self._kwargs)

    def extra_repr(self) -> str:
        return f"{mapping(*self.weight.shape)}, {self._dtype}"


class Flatten(Layer):
    """(batch, ...) -> (batch, all the rest)"""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return operated("flatten", x)

    def __repr__(self) -> str:
        return type(self).__name__
