"""cuBLAS, called directly: CuPy refuses to call it while a stream is being captured."""

import sys
from ctypes import CDLL, byref, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from importlib import import_module
from typing import Any

from nbtensor.compiler.backends.cuda.products import Matrices, Product
from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.dtypes import DType, float32

WORKSPACE = 2**25  # bytes, as NVIDIA advises for its largest GPUs


@cache
def library() -> Any:
    """The very library that makes CuPy's handles. PyTorch may have loaded another version."""
    if sys.platform == "linux":  # a symbol is also looked for in what the extension is linked to
        path = import_module("cupy_backends.cuda.libs").cublas.__file__
    else:
        path = import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path
    cublas: Any = CDLL(path)
    matrix: list[type] = [c_void_p, c_int, c_longlong]
    cublas.cublasSetStream_v2.argtypes = [c_void_p, c_void_p]
    cublas.cublasSetWorkspace_v2.argtypes = [c_void_p, c_void_p, c_size_t]
    for gemm in (cublas.cublasSgemmStridedBatched, cublas.cublasDgemmStridedBatched):
        gemm.argtypes = [c_void_p, *[c_int] * 5, c_void_p, *matrix * 2, c_void_p, *matrix, c_int]
    return cublas


def handle_for(xp: ArrayModule, workspace: Array | None = None) -> int:
    """CuPy's handle, on the current stream. A CUDA graph needs a workspace of its own."""
    handle: int = xp.cuda.device.get_cublas_handle()
    _check(library().cublasSetStream_v2(handle, xp.cuda.get_current_stream().ptr))
    if workspace is not None:  # until the stream is next set
        _check(library().cublasSetWorkspace_v2(handle, workspace.data.ptr, workspace.nbytes))
    return handle


class Gemm:
    """A product, to be queued for any addresses. cuBLAS takes columns for rows: Cᵀ = Bᵀ Aᵀ."""

    def __init__(self, product: Product, dtype: DType) -> None:
        letter, number = ("S", c_float) if dtype == float32 else ("D", c_double)
        self._call = getattr(library(), f"cublas{letter}gemmStridedBatched")
        self._one, self._zero = byref(number(1)), byref(number(0))
        left, right, out = product
        self._count, rows, columns = out.shape
        self._form = (right.steps[2] != 1, left.steps[2] != 1, columns, rows, left.shape[2])
        self._left, self._right, self._out = map(_strides, product)

    def __call__(self, handle: int, left: int, right: int, out: int) -> None:
        operands = (right, *self._right, left, *self._left)
        result = (out, *self._out, self._count)
        _check(self._call(handle, *self._form, self._one, *operands, self._zero, *result))


def _strides(matrices: Matrices) -> tuple[int, int]:
    return max(matrices.steps[1:]), matrices.steps[0]


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS failed with status {status}.")
