"""How fast one core can multiply and add, when nothing waits for memory."""

import ctypes
import time

import numpy as np

from nbtensor import native
from nbtensor.compiler.backends.llvm.bfloat16 import add_product
from nbtensor.compiler.backends.llvm.ir import Count, IRFunction
from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.graph.dtypes import DType, float32, uint32
from nbtensor.graph.locks import COMPILING
from nbtensor.native import Machine

_TURNS, _ROUNDS = 2**16, 10


def operations_each(factors: DType) -> int:
    """For one term of a product. A lane of pairs holds two bfloat16 numbers."""
    return 4 if factors == uint32 else 2


def measure_peak(machine: Machine, factors: DType) -> float:
    """Operations a second, in the best of a few rounds of a loop that does nothing else."""
    dtype, count = float32 if factors == uint32 else factors, machine.registers - 4
    lanes, declarations = 4 * machine.lanes // dtype.itemsize, dict[str, None]()
    function = IRFunction(machine, declarations)
    places = [function.advance("%values", 4 * machine.lanes * n) for n in range(count)]
    factor = function.load(places[0], factors, lanes)

    def turn(_: Count, totals: list[Vector]) -> list[Vector]:
        # With no fused instruction, a product that stayed the same would be computed only once.
        return [add_product(x.view(factors), factor, x) for x in totals]

    totals = function.loop(_TURNS, 1, turn, [function.load(p, dtype, lanes) for p in places])
    for total, place in zip(totals, places, strict=True):
        function.store(total, place)
    text = "\n".join([*declarations, f"define void @peak(ptr %values) nounwind {function.text()}"])
    with COMPILING:
        engine = native.load(text, machine)
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("peak"))
    values, seconds = np.zeros(count * lanes, dtype), []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        loop(values.ctypes.data)
        seconds.append(time.perf_counter() - start)
    return operations_each(factors) * lanes * count * _TURNS / min(seconds)
