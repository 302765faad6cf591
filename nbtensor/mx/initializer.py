"""`mx.init`: the ways to give a parameter its first values."""

import json
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from nbtensor.arrays.random import normal, uniform
from nbtensor.core.tensor import Tensor

__all__ = [
    "Bilinear", "Constant", "InitDesc", "Initializer", "LSTMBias", "Load", "MSRAPrelu", "Mixed",
    "Normal", "One", "Orthogonal", "Uniform", "Xavier", "Zero", "alias", "create", "register",
]  # fmt: skip

ClassT = TypeVar("ClassT", bound=type)

_KINDS: dict[str, type] = {}
# Which method fills an array that has no initializer of its own, by the end of its name.
_BY_ENDING = {
    "weight": "_init_weight",
    "bias": "_init_bias",
    "gamma": "_init_gamma",
    "beta": "_init_beta",
    "moving_mean": "_init_zero",
    "moving_var": "_init_one",
    "min": "_init_zero",
    "max": "_init_one",
}


def register(klass: ClassT) -> ClassT:
    """Decorate an initializer's class, so that its name in any case can stand for it."""
    return alias(klass.__name__)(klass)


def alias(*aliases: str) -> Callable[[ClassT], ClassT]:
    """Decorate an initializer's class, so that each of these names can stand for it."""

    def note(klass: ClassT) -> ClassT:
        _KINDS.update(dict.fromkeys(map(str.lower, aliases), klass))
        return klass

    return note


def create(name: Any, *args: Any, **kwargs: Any) -> Any:
    """The initializer that `name` stands for.

    Args:
        name: An initializer, a registered name such as "xavier", or the text from `dumps()`.
        args: For its constructor, as are `kwargs`.
    """
    if not isinstance(name, str):
        if isinstance(name, type) or not callable(name):
            raise AssertionError(f"{name!r} is no initializer. Pass init.Xavier(), or 'xavier'.")
        return name
    if name.startswith("["):
        name, kwargs = json.loads(name)
    if name.lower() not in _KINDS:
        raise AssertionError(f"No initializer is called {name!r}. Choose one of {sorted(_KINDS)}.")
    return _KINDS[name.lower()](*args, **kwargs)


class InitDesc(str):
    """A parameter's name, as an initializer gets it. `attrs["__init__"]` is its own initializer."""

    attrs: dict[str, Any]
    global_init: Any

    def __new__(
        cls, name: str, attrs: dict[str, Any] | None = None, global_init: Any = None
    ) -> Self:
        described = super().__new__(cls, name)
        described.attrs, described.global_init = attrs or {}, global_init
        return described


class Initializer:
    """The base of initializers. A subclass defines `_init_weight(name, array)`, to fill `array`."""

    _verbose = False
    _print_func: Callable[[Any], str] | None = None

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs

    def set_verbosity(
        self, verbose: bool = False, print_func: Callable[[Any], str] | None = None
    ) -> Self:
        """Log each array that is filled, as `print_func` describes it: by default its RMS."""
        self._verbose, self._print_func = verbose, print_func
        return self

    def dumps(self) -> str:
        """Its name and settings as JSON, which `create` reads."""
        return json.dumps([type(self).__name__.lower(), self._kwargs], default=_as_list)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Initializer):
            return NotImplemented
        return type(self) is type(other) and self._kwargs == other._kwargs

    def __hash__(self) -> int:
        return hash(type(self))

    def __call__(self, desc: str, arr: Any) -> None:
        own = None
        if isinstance(desc, InitDesc):
            desc.global_init = desc.global_init or self
            own = desc.attrs.get("__init__")
        if own:
            create(own)._init_weight(desc, arr)
        else:
            methods = (method for end, method in _BY_ENDING.items() if desc.endswith(end))
            getattr(self, next(methods, "_init_default"))(desc, arr)
        if self._verbose:
            logging.info("Initialized %s: %s", desc, (self._print_func or _rms)(arr))

    def _init_weight(self, name: str, arr: Any) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define _init_weight(name, array).")

    def _init_zero(self, name: str, arr: Any) -> None:
        _fill(arr, 0)

    def _init_one(self, name: str, arr: Any) -> None:
        _fill(arr, 1)

    _init_bias = _init_beta = _init_zero
    _init_gamma = _init_one

    def _init_default(self, name: str, arr: Any) -> None:
        raise ValueError(
            f"The name {name!r} does not say how to initialize it. End it with 'weight', 'bias', "
            "'gamma' or 'beta', or give the parameter its own init=."
        )


def _fill(arr: Any, values: Any) -> None:
    if isinstance(values, Tensor):
        values = values.numpy()
    arr[slice(None) if arr.ndim else ()] = values


def _as_list(value: Any) -> Any:
    return (value.asnumpy() if hasattr(value, "asnumpy") else value).tolist()


def _rms(arr: Any) -> str:
    return str(np.sqrt(np.mean(np.square(arr.asnumpy()))))


def _draw(kind: str, scale: float, arr: Any, shape: tuple[int, ...] | None = None) -> Tensor:
    shape = arr.shape if shape is None else shape
    if kind == "uniform":
        return uniform(-scale, scale, shape=shape)
    if kind in ("gaussian", "normal"):
        return normal(0, scale, shape=shape)
    raise ValueError(f"The kind of random numbers is {kind!r}. Choose 'uniform' or 'gaussian'.")


@alias("zero", "zeros")
class Zero(Initializer):
    """Zeros."""

    _init_weight = Initializer._init_zero


@alias("one", "ones")
class One(Initializer):
    """Ones."""

    _init_weight = Initializer._init_one


@register
class Constant(Initializer):
    """`value`: a number, or an array that broadcasts to the parameter."""

    def __init__(self, value: Any) -> None:
        super().__init__(value=value)
        self.value = value

    def _init_weight(self, name: str, arr: Any) -> None:
        _fill(arr, self.value.asnumpy() if hasattr(self.value, "asnumpy") else self.value)


@register
class Uniform(Initializer):
    """Uniform numbers within ±`scale`. This is the default."""

    def __init__(self, scale: float = 0.07) -> None:
        super().__init__(scale=scale)
        self.scale = scale

    def _init_weight(self, name: str, arr: Any) -> None:
        _fill(arr, _draw("uniform", self.scale, arr))


@register
class Normal(Initializer):
    """Normal numbers with the standard deviation `sigma`."""

    def __init__(self, sigma: float = 0.01) -> None:
        super().__init__(sigma=sigma)
        self.sigma = sigma

    def _init_weight(self, name: str, arr: Any) -> None:
        _fill(arr, _draw("normal", self.sigma, arr))


@register
class Orthogonal(Initializer):
    """Orthonormal rows or columns, times `scale`, made from "uniform" or "normal" numbers."""

    def __init__(self, scale: float = 1.414, rand_type: str = "uniform") -> None:
        super().__init__(scale=scale, rand_type=rand_type)
        self.scale, self.rand_type = scale, rand_type

    def _init_weight(self, name: str, arr: Any) -> None:
        noise = _draw(self.rand_type, 1, arr, (arr.shape[0], math.prod(arr.shape[1:]))).numpy()
        left, _, right = np.linalg.svd(noise, full_matrices=False)
        _fill(arr, self.scale * (left if left.shape == noise.shape else right).reshape(arr.shape))


@register
class Xavier(Initializer):
    """Random numbers of the scale sqrt(magnitude / fan).

    Args:
        rnd_type: "uniform" or "gaussian".
        factor_type: Which fan: "in", "out", or "avg" for their mean.
        magnitude: With "uniform", 3 gives the variance 1 / fan.
    """

    def __init__(
        self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3
    ) -> None:
        super().__init__(rnd_type=rnd_type, factor_type=factor_type, magnitude=magnitude)
        self.rnd_type, self.factor_type, self.magnitude = rnd_type, factor_type, float(magnitude)

    def _init_weight(self, name: str, arr: Any) -> None:
        if arr.ndim < 2:
            raise ValueError(
                f"Xavier needs two axes or more, but {name} has shape {arr.shape}. Give that "
                "parameter an initializer of its own."
            )
        outputs, inputs, *kernel = arr.shape
        fans = {"in": inputs, "out": outputs, "avg": (inputs + outputs) / 2}
        if self.factor_type not in fans:
            raise ValueError(f"Xavier: factor_type is {self.factor_type!r}. Choose {list(fans)}.")
        fan = fans[self.factor_type] * math.prod(kernel)
        _fill(arr, _draw(self.rnd_type, math.sqrt(self.magnitude / fan), arr))


@register
class MSRAPrelu(Xavier):
    """He's normal numbers, for a layer before a leaky ReLU with this `slope`."""

    def __init__(self, factor_type: str = "avg", slope: float = 0.25) -> None:
        super().__init__("gaussian", factor_type, 2 / (1 + slope**2))
        self._kwargs = {"factor_type": factor_type, "slope": slope}


@register
class Bilinear(Initializer):
    """Kernels with which a transposed convolution interpolates."""

    def _init_weight(self, name: str, arr: Any) -> None:
        height, width = arr.shape[2:]
        reach = (width + 1) // 2
        centre = reach - (1 + reach % 2) / 2
        down, across = (1 - abs(np.arange(n) - centre) / reach for n in (height, width))
        _fill(arr, np.broadcast_to(np.outer(down, across), arr.shape))


@register
class LSTMBias(Initializer):
    """Zeros, but `forget_bias` for an LSTM's forget gate."""

    def __init__(self, forget_bias: float = 1.0) -> None:
        super().__init__(forget_bias=forget_bias)
        self.forget_bias = forget_bias

    def _init_weight(self, name: str, arr: Any) -> None:
        _fill(arr, np.repeat([0, self.forget_bias, 0, 0], arr.shape[0] // 4))


class Load:
    """Values by name, from a dict or a file. `default_init` fills those that it lacks."""

    def __init__(
        self, param: str | Mapping[str, Any], default_init: Any = None, verbose: bool = False
    ) -> None:
        from nbtensor.mx.nd import load

        arrays: Any = param if isinstance(param, Mapping) else load(param)
        self.param = {re.sub("^(arg|aux):", "", name): x for name, x in arrays.items()}
        self.default_init, self.verbose = default_init, verbose

    def __call__(self, name: str, arr: Any) -> None:
        saved = self.param.get(name)
        if saved is None and self.default_init is not None:
            self.default_init(name, arr)
        elif saved is None:
            raise AssertionError(f"Load has no values for {name}. Pass a default_init.")
        elif saved.shape != arr.shape:
            raise AssertionError(f"Load: {name} has shape {arr.shape}, not {saved.shape}.")
        else:
            _fill(arr, saved.asnumpy())


class Mixed:
    """The first of `initializers` whose regular expression, in `patterns`, matches the name."""

    def __init__(self, patterns: Sequence[str], initializers: Sequence[Any]) -> None:
        self.map = list(zip(map(re.compile, patterns), initializers, strict=True))

    def __call__(self, name: str, arr: Any) -> None:
        for pattern, initializer in self.map:
            if pattern.match(name):
                initializer(name, arr)
                return
        raise ValueError(f"Mixed: no pattern matches {name!r}. End the patterns with '.*'.")
