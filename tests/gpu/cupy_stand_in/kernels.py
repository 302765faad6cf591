"""cupy.RawModule. The source is compiled as C++ against `cuda_on_cpu.h`, and run on the CPU."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from cupy_stand_in.arrays import ndarray, values_of
from cupy_stand_in.machine import machine

COMPILER = shutil.which("c++")
_HEADER = Path(__file__).with_name("cuda_on_cpu.h")
_KERNEL = re.compile(r'extern "C" __global__ void (\w+)\((.*?)\) \{\n(.*?)\n\}', re.DOTALL)
_SCALARS = {"long long": np.int64, "int": np.int32}


@cache
def _library(code):
    launchers = [
        f'extern "C" void launch_{name}(unsigned blocks, unsigned threads, void** arguments) {{ '
        f"launch({name}, blocks, threads, {int('__syncthreads' in body)}, arguments); }}"
        for name, _, body in _KERNEL.findall(code)
    ]
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "kernels.so")
        flags = ["-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing"]
        flags += shlex.split(os.environ.get("CXXFLAGS", ""))
        command = [COMPILER, *flags, "-include", _HEADER, "-x", "c++", "-", "-o", target]
        done = subprocess.run(
            command, input="\n".join([code, *launchers]), text=True, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return ctypes.CDLL(str(target))


class RawModule:
    def __init__(self, *, code, options=()):
        self._code = code
        self._parameters = {name: text.split(", ") for name, text, _ in _KERNEL.findall(code)}

    def get_function(self, name):
        launch = getattr(_library(self._code), f"launch_{name}")
        parameters, device = self._parameters[name], machine.current

        def kernel(grid, block, args):
            (blocks,), (threads,) = grid, block
            assert machine.current == device, "a module is loaded on one device"
            assert 0 < blocks < 2**31 and 0 < threads <= 1024, (grid, block)
            held = [_argument(*pair) for pair in zip(parameters, args, strict=True)]
            launch(blocks, threads, (ctypes.c_void_p * len(held))(*(x.ctypes.data for x in held)))

        return kernel


def _argument(parameter, value):
    """CuPy checks nothing here: it passes the bytes of whatever it gets."""
    kind = parameter.rpartition(" ")[0]
    if kind.endswith("*"):
        assert isinstance(value, ndarray) and value.flags.c_contiguous, parameter
        return np.array(values_of(value).ctypes.data, np.uint64)
    assert type(value) is _SCALARS[kind], (parameter, type(value))
    return np.array(value)
