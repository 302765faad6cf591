"""What passes between the client and the workers in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.cluster.fitting.reduction import Rule
from nbtensor.core.tensor import Tensor
from nbtensor.data.checks import Columns
from nbtensor.graph.devices import CPU, move
from nbtensor.optim.optimizer import Optimizer

Arrays = list[NDArray[Any]]


@dataclass
class Payload:
    """Dask would take a tuple or a list apart, and serialise each item by itself, slowly."""

    content: Any


class Job(NamedTuple):
    """What a worker is sent once. It is pickled as one, so that its parts still share tensors."""

    model: Any
    loss: Any
    optimizer: Optimizer
    params: list[Tensor]  # that are being trained
    buffers: list[Tensor]
    rule: Rule
    compile: bool | str
    threads: int | None


class Weights(NamedTuple):
    """The state that a step starts from, which is the same for every shard."""

    params: NDArray[Any]  # end to end
    buffers: Arrays
    draws: int  # of random numbers so far
    optimizer: dict[str, Any] | None = None  # only if the workers take steps of their own


class Shard(NamedTuple):
    """A part of a batch. Its pieces go through the model one after another."""

    seed: int
    pieces: Arrays  # the numbers of their rows
    columns: Columns | None = None  # what those number, if not the data that the worker has
    scale: float = 1.0  # on the loss of a worker's own steps
    output_grads: list[Arrays] | None = None  # for each piece, the gradients of the model's outputs

    def __reduce__(self) -> tuple[Any, ...]:  # each array would be a frame of the message
        ends = np.cumsum([len(piece) for piece in self.pieces])
        return _unpacked, (self.seed, np.concatenate(self.pieces), ends[:-1].tolist(), *self[2:])


def _unpacked(seed: int, rows: NDArray[Any], cuts: list[int], *rest: Any) -> Shard:
    return Shard(seed, np.split(rows, cuts) if cuts else [rows], *rest)


class Gradient(NamedTuple):
    """Totals over the pieces of a shard, each multiplied by its weight."""

    values: NDArray[Any]  # end to end
    reached: NDArray[np.bool_]  # which parameters have a gradient at all
    loss: float
    weights: list[float]


class ShardResult(NamedTuple):
    """The answer about one shard."""

    value: Any
    buffers: Arrays
    draws: int
    seconds: float  # without compiling
    compile_seconds: float
    backend: str
    threads: int
    fallback_reason: str | None  # for running eagerly


def on_host(tensors: Sequence[Tensor]) -> Arrays:
    return [move(x._values("is sent"), CPU) for x in tensors]


def end_to_end(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """One message costs less than many. It is float32 or wider, so that it can be summed."""
    dtype = np.result_type(np.float32, *{array.dtype for array in arrays})
    return np.concatenate([array.reshape(-1) for array in arrays], dtype=dtype)


def cut_like(values: Any, params: Sequence[Tensor]) -> list[Any]:
    """The reverse of `end_to_end`, for an array or a tensor."""
    parts, start = [], 0
    for param in params:
        parts.append(values[start : start + param.size].reshape(param.shape))
        start += param.size
    return parts


def average(arrays: Sequence[NDArray[Any]], weights: Sequence[float]) -> NDArray[Any]:
    """The weighted mean. Whatever is the same in all, or is not a float, stays exactly as it is."""
    first = arrays[0]
    if first.dtype.kind != "f":
        return first
    mean = np.array(first)
    with np.errstate(all="ignore"):
        for array, weight in zip(arrays[1:], weights[1:], strict=True):
            mean += np.where(array == first, 0, array - first) * (weight / sum(weights))
    return mean
