"""What nbtensor calls of cuBLAS. As there, matrices are stored column by column."""

import ctypes

import numpy as np

from cupy_stand_in.machine import machine


def _matrices(address, dtype, shape, leading, stride, transposed=False):
    count, rows, columns = shape
    if transposed:
        return _matrices(address, dtype, (count, columns, rows), leading, stride).swapaxes(1, 2)
    assert leading >= rows and stride >= 0
    size = np.dtype(dtype).itemsize
    length = (count - 1) * stride + (columns - 1) * leading + rows
    memory = (ctypes.c_char * (length * size)).from_address(address)
    return np.ndarray(shape, dtype, memory, strides=(stride * size, size, leading * size))


def _gemm(dtype):
    def gemm(handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, count = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10]
        assert (handle, alpha._obj.value, beta._obj.value) == (1 + machine.current, 1, 0)
        left = _matrices(a[0], dtype, (count, m, k), *a[1:], flip_a)
        right = _matrices(b[0], dtype, (count, k, n), *b[1:], flip_b)
        out = _matrices(c[0], dtype, (count, m, n), *c[1:])
        machine.queue(lambda: np.copyto(out, left @ right))

    return gemm


cublasSgemmStridedBatched, cublasDgemmStridedBatched = _gemm(np.float32), _gemm(np.float64)


def cublasSetStream_v2(handle, stream):
    return 0


def cublasSetWorkspace_v2(handle, address, size):
    return 0
