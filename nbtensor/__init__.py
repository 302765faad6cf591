"""Tensors and autograd that you can see, inside Jupyter."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbtensor import nn, optim, random
from nbtensor.arrays import Tensor
from nbtensor.arrays.creation import (
    arange,
    asarray,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from nbtensor.arrays.elementwise import (
    abs,
    cos,
    erf,
    exp,
    expm1,
    isfinite,
    isnan,
    log,
    log1p,
    matmul,
    maximum,
    minimum,
    sign,
    sin,
    sqrt,
    tanh,
    where,
)
from nbtensor.arrays.gradients import grad, value_and_grad
from nbtensor.arrays.modes import is_recording, is_training, pause, record, train_mode
from nbtensor.arrays.reductions import all, any, argmax, argmin, max, mean, min, sum, topk
from nbtensor.arrays.shaping import (
    broadcast_to,
    concat,
    expand_dims,
    reshape,
    squeeze,
    stack,
    transpose,
)
from nbtensor.graph.devices import Device, cpu, gpu, gpus
from nbtensor.graph.dtypes import bool_ as bool
from nbtensor.graph.dtypes import (
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from nbtensor.graph.errors import (
    CompileError,
    DataError,
    DeviceError,
    DTypeError,
    GradientError,
    LabelError,
    ShapeError,
)
from nbtensor.graph.scopes import scope

if TYPE_CHECKING:
    from nbtensor import data
    from nbtensor.arrays.checking import gradcheck
    from nbtensor.arrays.custom import Function
    from nbtensor.arrays.jacobians import hessian, jacobian
    from nbtensor.data.batching import batches
    from nbtensor.jupyter.graph import show_graph
    from nbtensor.jupyter.live import live
    from nbtensor.training.fitting import fit
    from nbtensor.training.run import Run

__version__ = "0.1.0"

__all__ = [
    "CompileError",
    "DTypeError",
    "DataError",
    "Device",
    "DeviceError",
    "Function",
    "GradientError",
    "LabelError",
    "Run",
    "ShapeError",
    "Tensor",
    "abs",
    "all",
    "any",
    "arange",
    "argmax",
    "argmin",
    "asarray",
    "batches",
    "bool",
    "broadcast_to",
    "concat",
    "cos",
    "cpu",
    "data",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "fit",
    "float16",
    "float32",
    "float64",
    "full",
    "full_like",
    "gpu",
    "gpus",
    "grad",
    "gradcheck",
    "hessian",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_recording",
    "is_training",
    "isfinite",
    "isnan",
    "jacobian",
    "linspace",
    "live",
    "log",
    "log1p",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "nn",
    "ones",
    "ones_like",
    "optim",
    "pause",
    "random",
    "record",
    "reshape",
    "scope",
    "show_graph",
    "sign",
    "sin",
    "sqrt",
    "squeeze",
    "stack",
    "sum",
    "tanh",
    "tensor",
    "topk",
    "train_mode",
    "transpose",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "value_and_grad",
    "where",
    "zeros",
    "zeros_like",
]

# These load their modules on first use, which keeps `import nbtensor` quick.
_LAZY = {
    "Function": "arrays.custom",
    "Run": "training.run",
    "batches": "data.batching",
    "fit": "training.fitting",
    "gradcheck": "arrays.checking",
    "hessian": "arrays.jacobians",
    "jacobian": "arrays.jacobians",
    "live": "jupyter.live",
    "load_ipython_extension": "jupyter.extension",
    "show_graph": "jupyter.graph",
    "unload_ipython_extension": "jupyter.extension",
}


def __getattr__(name: str) -> Any:
    if name == "data":
        return import_module("nbtensor.data")
    if name not in _LAZY:
        raise AttributeError(f"module 'nbtensor' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"nbtensor.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
