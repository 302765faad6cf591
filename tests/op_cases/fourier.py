import numpy as np

from nbtensor import fft
from op_cases import case, real


def both(op, function, shape, count=2):
    """`function` takes the library's fft, and a signal that is made of `count` real parts."""

    def parts(library, a, b=None):
        y = function(library, a if b is None else a + 1j * b)
        return (y.real, y.imag) if y.dtype.kind == "c" else y

    inputs = [real(*shape)] * count
    return case(op, lambda *x: parts(fft, *x), lambda *x: parts(np.fft, *x), *inputs)


CASES = [
    both("fft", lambda f, z: f.fft(z, 6, 0), (4, 3)),
    both("ifft", lambda f, z: f.ifft(z, norm="ortho"), (2, 5)),
    both("rfft", lambda f, x: f.rfft(x, 5, norm="forward"), (2, 6), count=1),
    both("rfft", lambda f, x: f.rfft(x, axis=0), (4, 3), count=1),
    both("irfft", lambda f, z: f.irfft(z, 5), (2, 3)),
    both("irfft", lambda f, z: f.irfft(z, axis=0, norm="ortho"), (3, 2)),
]
