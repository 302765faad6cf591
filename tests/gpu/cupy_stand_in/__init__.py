"""A strict stand-in for CuPy, with two make-believe GPUs. NumPy does the arithmetic.

It refuses what CuPy refuses, and departs from NumPy where CuPy does. Where CuPy promises nothing,
it does what NumPy would not. It shows that code obeys CuPy's rules, not that a GPU runs it.

    machine    the current device, streams and graphs, and counts of the launches and the waits
    arrays     ndarray and the ufuncs
    functions  the modules `cupy` and `cupyx`
    kernels    RawModule: compiles CUDA source as C++, and runs it on the CPU
    cublas     the matrix product that nbtensor calls directly
    genuine    checks each call against the CuPy that is installed
"""

from cupy_stand_in.functions import cupy, cupyx
from cupy_stand_in.machine import machine

__all__ = ["cupy", "cupyx", "machine"]
