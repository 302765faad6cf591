"""Tensors and autograd that you can see, inside Jupyter."""

# The lists of names are packed, so that they can be taken in at a glance.
# fmt: off
# ruff: noqa: I001
from importlib import import_module
from math import e, inf, nan, pi
from typing import TYPE_CHECKING, Any

from nbtensor.core.tensor import Tensor
from nbtensor.arrays.creation import (
    arange, asarray, empty, empty_like, eye, full, full_like, linspace, ones, ones_like, tensor,
    zeros, zeros_like,
)
from nbtensor.arrays.elementwise import (
    abs, acos, acosh, add, allclose, asin, asinh, atan, atan2, atanh, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, conj, copysign,
    cos, cosh, divide, equal, erf, exp, expm1, floor, floor_divide, greater, greater_equal, hypot,
    imag, isclose, isfinite, isinf, isnan, less, less_equal, log, log1p, log2, log10, logaddexp,
    logical_and, logical_not, logical_or, logical_xor, matmul, maximum, minimum, multiply,
    nan_to_num, negative, nextafter, not_equal, positive, pow, real, reciprocal, remainder, round,
    sign, signbit, sin, sinh, sqrt, square, subtract, tan, tanh, trunc, where,
)
from nbtensor.core.modes import is_recording, is_training, pause, record, train_mode
from nbtensor.arrays.reductions import all, any, argmax, argmin, max, mean, min, sum, topk
from nbtensor.arrays.shaping import (
    broadcast_to, concat, concat as concatenate, expand_dims, flatten, matrix_transpose, moveaxis,
    permute_dims, ravel, reshape, squeeze, stack, swapaxes, transpose,
)
from nbtensor.transforms.grad import grad, gradients, value_and_grad
from nbtensor.graph.devices import Device, cpu, gpu, gpus
from nbtensor.graph.dtypes import (
    bool_ as bool, complex64, complex128, float16, float32, float64, int8, int16, int32, int64,
    uint8, uint16, uint32, uint64,
)
from nbtensor.graph.errors import (
    ClusterError, CompileError, DataError, DeviceError, DTypeError, GradientError, GraphError,
    LabelError, ShapeError, ShapeWarning,
)
from nbtensor.graph.scopes import scope

if TYPE_CHECKING:
    from nbtensor import data, distributions, fft, linalg, nn, optim, random
    from nbtensor.debug.gradcheck import gradcheck
    from nbtensor.transforms.custom import Function
    from nbtensor.transforms.control import cond, scan, while_loop
    from nbtensor.transforms.jacobians import hessian, jacobian, jvp, vjp
    from nbtensor.transforms.vmap import vmap
    from nbtensor.arrays.interop import from_dlpack
    from nbtensor.arrays.einsum import einsum
    from nbtensor.debug.find_nan import find_nan
    from nbtensor.debug.probe.probing import probe
    from nbtensor.arrays.inspection import (
        __array_namespace_info__ as __array_namespace_info__, astype, can_cast, finfo, iinfo,
        isdtype, result_type,
    )
    from nbtensor.arrays.matrices import (
        diag, diagonal, dot, kron, outer, tensordot, trace, tril, triu, vecdot,
    )
    from nbtensor.arrays.rearranging import (
        array_split, broadcast_arrays, broadcast_shapes, flip, hstack, meshgrid, pad, repeat, roll,
        split, tile, unstack, vstack,
    )
    from nbtensor.arrays.selecting import (
        nonzero, one_hot, segment_max, segment_mean, segment_min, segment_sum, take,
        take_along_axis, argsort, isin, searchsorted, sort, unique_all, unique_counts,
        unique_inverse, unique_values,
    )
    from nbtensor.arrays.statistics import (
        count_nonzero, cumprod, cumsum, cumulative_prod, cumulative_sum, diff, logsumexp, median,
        prod, quantile, std, var,
    )
    from nbtensor.cluster.sweeps.sweeping import Sweep, sweep
    from nbtensor.compiler.explanation import explain
    from nbtensor.compiler.jit import jit
    from nbtensor.data.batching import batches
    from nbtensor.data.tables.reading import read_table
    from nbtensor.io.files import FileError
    from nbtensor.io.saving import load, save
    from nbtensor.jupyter.explorer.show import show_graph
    from nbtensor.jupyter.inspector import show
    from nbtensor.jupyter.dashboard.compare import compare
    from nbtensor.jupyter.dashboard.live import live
    from nbtensor.jupyter.playground.session import playground
    from nbtensor.pytorch.converting import from_torch
    from nbtensor.static.files import export_onnx, from_onnx
    from nbtensor.static.graph import Graph
    from nbtensor.static.session import Session
    from nbtensor.training.fitting import fit
    from nbtensor.training.predicting import Predictor
    from nbtensor.training.run import Run
    from nbtensor.training.stopping import EarlyStopping

__all__ = [
    "ClusterError", "CompileError", "DTypeError", "DataError", "Device", "DeviceError",
    "EarlyStopping", "FileError", "Function", "GradientError", "Graph", "GraphError", "LabelError",
    "Predictor", "Run", "Session", "ShapeError", "ShapeWarning", "Sweep", "Tensor", "abs", "acos",
    "acosh", "add", "all", "allclose", "any", "arange", "argmax", "argmin", "argsort",
    "array_split", "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "batches",
    "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "bool", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "can_cast",
    "ceil", "clip", "compare", "complex64", "complex128", "concat", "concatenate", "cond", "conj",
    "copysign", "cos", "cosh", "count_nonzero", "cpu", "cumprod", "cumsum", "cumulative_prod",
    "cumulative_sum", "data", "diag", "diagonal", "diff", "distributions", "divide", "dot", "e",
    "einsum", "empty", "empty_like", "equal", "erf", "exp", "expand_dims", "explain", "expm1",
    "export_onnx", "eye", "fft", "find_nan", "finfo", "fit", "flatten", "flip", "float16",
    "float32", "float64", "floor", "floor_divide", "from_dlpack", "from_onnx", "from_torch", "full",
    "full_like", "gpu", "gpus", "grad", "gradcheck", "gradients", "greater", "greater_equal",
    "hessian", "hstack", "hypot", "iinfo", "imag", "inf", "int8", "int16", "int32", "int64",
    "is_recording", "is_training", "isclose", "isdtype", "isfinite", "isin", "isinf", "isnan",
    "jacobian", "jit", "jvp", "kron", "less", "less_equal", "linalg", "linspace", "live", "load",
    "log", "log1p", "log2", "log10", "logaddexp", "logical_and", "logical_not", "logical_or",
    "logical_xor", "logsumexp", "matmul", "matrix_transpose", "max", "maximum", "mean", "median",
    "meshgrid", "min", "minimum", "moveaxis", "multiply", "nan", "nan_to_num", "negative",
    "newaxis", "nextafter", "nn", "nonzero", "not_equal", "one_hot", "ones", "ones_like", "optim",
    "outer", "pad", "pause", "permute_dims", "pi", "playground", "positive", "pow", "probe", "prod",
    "quantile", "random", "ravel", "read_table", "real", "reciprocal", "record", "remainder",
    "repeat", "reshape", "result_type", "roll", "round", "save", "scan", "scope", "searchsorted",
    "segment_max", "segment_mean", "segment_min", "segment_sum", "show", "show_graph", "sign",
    "signbit", "sin", "sinh", "sort", "split", "sqrt", "square", "squeeze", "stack", "std",
    "subtract", "sum", "swapaxes", "sweep", "take", "take_along_axis", "tan", "tanh", "tensor",
    "tensordot", "tile", "topk", "trace", "train_mode", "transpose", "tril", "triu", "trunc",
    "uint8", "uint16", "uint32", "uint64", "unique_all", "unique_counts", "unique_inverse",
    "unique_values", "unstack", "value_and_grad", "var", "vecdot", "vjp", "vmap", "vstack", "where",
    "while_loop", "zeros", "zeros_like",
]
# fmt: on

__version__ = "0.1.0"
__array_api_version__ = "2025.12"

newaxis = None

# These load their modules on first use, which keeps `import nbtensor` quick.
_FAMILIES = {
    "debug.gradcheck": "gradcheck",
    "transforms.custom": "Function",
    "transforms.control": "cond scan while_loop",
    "transforms.jacobians": "hessian jacobian jvp vjp",
    "transforms.vmap": "vmap",
    "arrays.interop": "from_dlpack",
    "arrays.einsum": "einsum",
    "debug.find_nan": "find_nan",
    "debug.probe.probing": "probe",
    "arrays.inspection": "__array_namespace_info__ astype can_cast finfo iinfo isdtype result_type",
    "arrays.matrices": "diag diagonal dot kron outer tensordot trace tril triu vecdot",
    "arrays.rearranging": "array_split broadcast_arrays broadcast_shapes flip hstack meshgrid pad "
    "repeat roll split tile unstack vstack",
    "arrays.selecting": "nonzero one_hot segment_max segment_mean segment_min segment_sum take "
    "take_along_axis argsort isin searchsorted sort unique_all unique_counts unique_inverse "
    "unique_values",
    "arrays.statistics": "count_nonzero cumprod cumsum cumulative_prod cumulative_sum diff "
    "logsumexp median prod quantile std var",
    "cluster.sweeps.sweeping": "Sweep sweep",
    "compiler.explanation": "explain",
    "compiler.jit": "jit",
    "data.batching": "batches",
    "data.tables.reading": "read_table",
    "io.files": "FileError",
    "io.saving": "load save",
    "jupyter.dashboard.compare": "compare",
    "jupyter.extension": "load_ipython_extension unload_ipython_extension",
    "jupyter.explorer.show": "show_graph",
    "jupyter.inspector": "show",
    "jupyter.dashboard.live": "live",
    "jupyter.playground.session": "playground",
    "pytorch.converting": "from_torch",
    "static.files": "export_onnx from_onnx",
    "static.graph": "Graph",
    "static.session": "Session",
    "training.fitting": "fit",
    "training.predicting": "Predictor",
    "training.run": "Run",
    "training.stopping": "EarlyStopping",
}
_LAZY = {name: module for module, names in _FAMILIES.items() for name in names.split()}
_SUBMODULES = ("data", "distributions", "fft", "linalg", "nn", "optim", "random")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"nbtensor.{name}")
    if name not in _LAZY:
        from nbtensor.core.name_hints import refuse

        refuse(__name__, name)
    value = globals()[name] = getattr(import_module(f"nbtensor.{_LAZY[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__array_api_version__", "__array_namespace_info__", "__version__"]
