"""The functions that have no vector code of ours: the C library computes them, lane by lane."""

import ctypes
import sys
from functools import cache

from nbtensor.compiler.backends.llvm.ir import Count
from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.graph.dtypes import float64

_SAME = "cos cosh erf exp expm1 log log10 log1p log2 sin sinh tan tanh ceil floor trunc hypot"
_NAMES = {
    **{name: name for name in _SAME.split()},
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh", "tan2")},
    "power": "pow",
}
PREFIX = "nbtensor.libm."  # so that no other user of LLVM in this process is affected


@cache
def addresses() -> dict[str, int]:
    """Where the C functions are. A call to one that is missing would end the process."""
    try:
        library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    except OSError:
        return {}
    found = {
        name: getattr(library, name, None) for name in (*_NAMES.values(), "sched_yield", "usleep")
    }
    return {
        name: ctypes.cast(function, ctypes.c_void_p).value or 0
        for name, function in found.items()
        if function is not None
    }


def has(op: str) -> bool:
    return _NAMES.get(op) in addresses()


def call(op: str, operands: list[Vector]) -> Vector:
    """In float64, whatever the dtype, so that a float32 result is correctly rounded."""
    function, lanes = operands[0].function, operands[0].lanes
    places = [function.scratch(8 * lanes) for _ in operands]
    for x, place in zip(operands, places, strict=True):
        function.store(x.astype(float64), place)

    def one(lane: Count) -> None:
        at = [function.address(place, [lane], [1], float64) for place in places]
        arguments = [f"double {function.emit(f'load double, ptr {p}')}" for p in at]
        result = function.call("double", PREFIX + _NAMES[op], *arguments)
        function.lines.append(f"store double {result}, ptr {at[0]}")

    function.each(lanes, 1, one)
    return function.load(places[0], float64, lanes).astype(operands[0].dtype)
