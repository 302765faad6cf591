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

from cupy_stand_in.machine import machine

COMPILER = shutil.which("c++")
_HEADER = Path(__file__).with_name("cuda_on_cpu.h")
_KERNEL = re.compile(r'extern "C" __global__ void (\w+)\(const Table<(\d+)> table\)')


@cache
def _library(code):
    launchers = [
        f'extern "C" void launch_{name}(unsigned blocks, unsigned threads, void* table) {{ '
        f"launch({name}, blocks, threads, table); }}"
        for name, _ in _KERNEL.findall(code)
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
        self._lengths = {name: int(length) for name, length in _KERNEL.findall(code)}

    def get_function(self, name):
        launch, device = getattr(_library(self._code), f"launch_{name}"), machine.current

        def kernel(grid, block, args):
            (blocks,), (threads,), (table,) = grid, block, args
            assert machine.current == device, "a module is loaded on one device"
            assert 0 < blocks < 2**31 and 0 < threads <= 1024, (grid, block)
            # CuPy passes a NumPy array by value if it has one element, and checks nothing else.
            assert table.size == 1 and table.nbytes == 8 * self._lengths[name] <= 4096
            data = table.tobytes()
            machine.queue(lambda: launch(blocks, threads, data))

        return kernel
