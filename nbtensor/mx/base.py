"""MXNet's error, and the few other names that programs take from `mxnet.base`."""

import os
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from nbtensor.graph.dtypes import DType, as_dtype, float32
from nbtensor.graph.errors import DeviceError, DTypeError, GradientError, ShapeError

__all__ = ["MXNetError", "data_dir", "integer_types", "numeric_types", "string_types"]

string_types = (str,)
integer_types = (int, np.integer)
numeric_types = (float, int, np.generic)
mx_real_t = np.float32


class MXNetError(RuntimeError):
    """What MXNet raises when an operator, a device or a file refuses."""

    _restates: Exception | None = None  # the core's error, from which a notebook draws the mistake


class MXNetValueError(MXNetError, ValueError):
    """Shapes do not fit. MXNet raises either error, by whether Python or its engine notices."""


# What the core raises where MXNet's engine would raise its one error. A `CompileError` is not
# among them: it is a message to the compiler.
ENGINE_FAULTS = (ShapeError, DTypeError, DeviceError, GradientError, IndexError, LinAlgError)
# The engine also checks an operator's settings. In `np`, MXNet's Python raises these as we do.
FAULTS = (*ENGINE_FAULTS, ValueError, TypeError, OverflowError)


def translated(fault: Exception, name: str = "", kind: type[MXNetError] = MXNetError) -> MXNetError:
    """The core's error as MXNet's, under the name of the operator that the user called."""
    message = str(fault)
    error = kind(message if message.startswith(name) else f"{name}: {message}")
    error._restates = fault
    return error


def require(holds: object, message: str) -> None:
    """Raise what MXNet raises for a bad argument, which it checks with `assert`."""
    if not holds:
        raise AssertionError(message)


def dtype_of(dtype: Any) -> DType:
    """What a `dtype=` argument means to MXNet: None is float32, and Python's `float` float64."""
    return float32 if dtype is None else as_dtype(np.dtype(dtype))


def data_dir() -> str:
    """The folder in which MXNet keeps data sets: $MXNET_HOME, or ~/.mxnet."""
    return os.environ.get("MXNET_HOME") or os.path.join(os.path.expanduser("~"), ".mxnet")
