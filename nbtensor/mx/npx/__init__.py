"""`npx`: the neural-network operators and the switches that go with `mx.np`."""

from importlib import import_module
from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.base import MXNetError
from nbtensor.mx.context import (
    Context,
    cpu,
    cpu_pinned,
    current_context,
    gpu,
    gpu_memory_info,
    num_gpus,
)
from nbtensor.mx.lifting import lift
from nbtensor.mx.nd import files, waitall
from nbtensor.mx.np import ndarray
from nbtensor.mx.operators.operands import as_tuple
from nbtensor.mx.operators.table import OPERATORS
from nbtensor.mx.util import is_np_array, is_np_shape, reset_np, set_np

_SAME = """batch_dot cast erf erfinv gamma gammaln gather_nd log_softmax one_hot pick relu
    reshape_like shape_array sigmoid slice smooth_l1 softmax topk"""
# By the name in `npx`, the name in `nd`.
FROM_ND = {name: name for name in _SAME.split()} | {
    "activation": "Activation",
    "arange_like": "contrib.arange_like",
    "batch_flatten": "flatten",
    "batch_norm": "BatchNorm",
    "convolution": "Convolution",
    "deconvolution": "Deconvolution",
    "dropout": "Dropout",
    "embedding": "Embedding",
    "fully_connected": "FullyConnected",
    "layer_norm": "LayerNorm",
    "leaky_relu": "LeakyReLU",
    "multibox_detection": "contrib.MultiBoxDetection",
    "multibox_prior": "contrib.MultiBoxPrior",
    "multibox_target": "contrib.MultiBoxTarget",
    "pooling": "Pooling",
    "rnn": "RNN",
    "roi_pooling": "ROIPooling",
    "sequence_mask": "SequenceMask",
}

__all__ = [
    "Context", "constraint_check", "cpu", "cpu_pinned", "current_context", "gpu",
    "gpu_memory_info", "image", "is_np_array", "is_np_shape", "load", "nonzero", "num_gpus",
    "random", "reset_np", "reshape", "save", "set_np", "waitall",
]  # fmt: skip
__all__ += FROM_ND


def _decoded(old: list[int], codes: list[int]) -> list[int]:
    new: list[int] = []
    while codes:
        code = codes.pop(0)
        if code >= -1:
            new.append(code)
            old = old[1:]
        elif code == -2:
            new.append(old.pop(0))
        elif code == -3:
            if old.pop(0) != 1:
                raise ValueError("-3 skips only an axis of size 1")
        elif code == -4:
            new, old = new + old, []
        elif code == -5:
            new.append(old.pop(0) * old.pop(0))
        elif code == -6:
            size, pair = old.pop(0), [codes.pop(0), codes.pop(0)]
            new += [size // max(pair) if n == -1 else n for n in pair]
        else:
            raise ValueError(f"there is no code {code}")
    return new


@lift
def reshape(
    a: Tensor, newshape: Any, reverse: bool = False, order: str = "C", out: Any = None
) -> Tensor:
    """Under another shape, in which negative sizes are codes.

    Args:
        a: The array.
        newshape: -1 is inferred, -2 keeps a size, -3 skips an axis of size 1, -4 keeps all the
            rest, -5 merges two axes, and -6 splits one into the two sizes that follow.
        reverse: Match the codes to the axes from the right.
        order: Only "C".
        out: An array to write the result to.
    """
    way = -1 if reverse else 1
    try:
        shape = _decoded(list(a.shape)[::way], list(as_tuple(newshape))[::way])[::way]
    except (IndexError, ValueError, ZeroDivisionError) as fault:
        why = fault if isinstance(fault, ValueError) else "they run past its axes"
        raise MXNetError(f"reshape: the codes {newshape} do not fit {a.shape}: {why}.") from None
    return nbt.reshape(a, shape)


@lift
def nonzero(x: Tensor, out: Any = None) -> Tensor:
    """The index of each element that is not zero, as a row."""
    return nbt.stack(nbt.nonzero(x if x.ndim else x[None]), 1)


@lift
def constraint_check(data: Tensor, msg: str = "Constraint violated.", out: Any = None) -> Tensor:
    """A 0-d True if all of `data` is true. Otherwise raises `ValueError(msg)`."""
    if not (holds := nbt.all(data)):
        raise ValueError(msg)
    return holds


def save(file: Any, arr: Any) -> None:
    """Write arrays to a file in MXNet's format.

    Args:
        file: The path.
        arr: An array, a list of arrays, or a dict of them by name.
    """
    several = arr.values() if isinstance(arr, dict) else arr if isinstance(arr, list) else [arr]
    if not all(isinstance(x, ndarray) for x in several):
        raise TypeError("npx.save takes an mx.np array, or a list or a dict of them.")
    files.save(file, arr)


def load(file: Any) -> Any:
    """The list, or the dict, of arrays that `save` wrote to the path `file`."""
    return files.load_as(ndarray, file)


def __getattr__(name: str) -> Any:
    if name in ("image", "random"):
        return import_module(f"{__name__}.{name}")
    if name not in FROM_ND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    function = globals()[name] = lift(OPERATORS[FROM_ND[name]], name, "npx")
    return function


def __dir__() -> list[str]:
    return list(__all__)
