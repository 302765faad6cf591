"""Ways to give weights their first values. Each overwrites a tensor, unrecorded, and returns it."""

import math
from typing import Any

import numpy as np

from nbtensor.arrays import random
from nbtensor.arrays.creation import asarray, eye
from nbtensor.core.modes import pause
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float64
from nbtensor.graph.errors import ShapeError

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]


def constant_(tensor: Tensor, val: Any) -> Tensor:
    """The same value everywhere."""
    with pause():
        tensor[...] = val
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    """All zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """All ones."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """The identity matrix."""
    if tensor.ndim != 2:
        raise ShapeError(f"eye_: the tensor has shape {tensor.shape}. Pass a matrix.")
    return constant_(
        tensor, eye(tensor.shape[0], tensor.shape[1], dtype=tensor.dtype, device=tensor.device)
    )


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Spread evenly from `a` up to `b`."""
    return constant_(tensor, random.uniform(a, b, tensor.shape, tensor.dtype, device=tensor.device))


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Normal, with this mean and standard deviation."""
    values = random.normal(mean, std, tensor.shape, tensor.dtype, device=tensor.device)
    return constant_(tensor, values)


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """Normal, but only from `a` to `b`. Those are values, not numbers of standard deviations."""
    from statistics import NormalDist

    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_: got std={std}, a={a}, b={b}. Pass std > 0 and a < b.")
    # Floats resolve tiny probabilities, not those near 1, so an upper tail is drawn mirrored.
    scale = -std if a > mean else std
    low, high = (math.erfc((mean - end) / scale / math.sqrt(2)) / 2 for end in (a, b))
    if max(low, high) < 1e-290:
        raise ValueError(
            f"trunc_normal_: a normal with mean {mean} and std {std} never reaches {a} to {b}. "
            "Move the range nearer to the mean."
        )
    shares = low + (high - low) * random.unit(tensor.shape, float64, None).numpy().ravel()
    z = np.fromiter(map(NormalDist().inv_cdf, shares.clip(1e-308, 1 - 1e-16).tolist()), float64)
    return _from_host(tensor, (mean + scale * z).clip(a, b))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that makes up for how much this activation shrinks a signal."""
    slope = 0.01 if param is None else param
    gains = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75, "sigmoid": 1.0}
    gains |= {"leaky_relu": math.sqrt(2 / (1 + slope**2)), "linear": 1.0}
    gains |= {f"conv{kind}{rank}d": 1.0 for kind in ("", "_transpose") for rank in (1, 2)}
    if nonlinearity not in gains:
        raise ValueError(f"nonlinearity is {nonlinearity!r}. Choose from {sorted(gains)}.")
    return gains[nonlinearity]


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Glorot and Bengio's: uniform, with variance gain**2 * 2 / (fan_in + fan_out)."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor).values()))
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Glorot and Bengio's: normal, with variance gain**2 * 2 / (fan_in + fan_out)."""
    return normal_(tensor, 0, gain * math.sqrt(2 / sum(_fans(tensor).values())))


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """He's: uniform, with variance gain**2 / fan. `a` is a leaky ReLU's slope."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """He's: normal, with variance gain**2 / fan. `a` is a leaky ReLU's slope."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Random rows, or columns if those are fewer, of length `gain` and at right angles."""
    _fans(tensor)
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    q, r = np.linalg.qr(random.normal(0, 1, sorted((rows, columns))[::-1], float64).numpy())
    q = q * np.sign(np.diagonal(r))  # QR's own choice of signs is not random
    return _from_host(tensor, gain * (q.T if rows < columns else q))


def _from_host(tensor: Tensor, values: Any) -> Tensor:
    values = asarray(values.reshape(tensor.shape), tensor.dtype, device=tensor.device)
    return constant_(tensor, values)


def _fans(tensor: Tensor) -> dict[str, int]:
    """How many inputs feed each output, and how many outputs each input feeds."""
    if tensor.ndim < 2:
        raise ShapeError(
            f"A tensor of shape {tensor.shape} has no inputs and outputs to scale by. Pass a "
            "weight, of shape (outputs, inputs, ...); for a bias, use zeros_."
        )
    outputs, inputs, *kernel = tensor.shape
    size = math.prod(kernel)
    return {"fan_in": max(inputs * size, 1), "fan_out": max(outputs * size, 1)}


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(tensor)):
        raise ValueError(f"mode is {mode!r}. Choose 'fan_in' or 'fan_out'.")
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[mode])
