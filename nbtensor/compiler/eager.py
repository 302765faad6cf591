"""Small programs for eager code, which are traced from the op table's own rules and kept."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nbtensor.capture.fingerprints import frozen_attrs
from nbtensor.compiler.backends.formula import Formula
from nbtensor.compiler.cache import LRU
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.errors import CompileError
from nbtensor.graph.locks import COMPILING
from nbtensor.graph.node import Node

# For a GPU, planning takes some milliseconds, which only a layout that keeps coming back repays.
# For the CPU, core/on_cpu.py has decided that already.
_AT_ONCE = 512  # launches that are planned for one op, over all its layouts
_PATIENCE = 32  # calls with any further layout

_NONE = object()  # there can be no program
_programs = LRU[Any](2048)  # each is a program, `_NONE`, or a list that counts the calls so far
_made = Counter[Hashable]()


def program_for(
    function: Callable[..., Sequence[Any]],
    operands: Sequence[Any],
    settings: dict[str, Any],
    device: Device,
    written: int = 0,
) -> Any:
    """What computes `function(*operands, **settings)`; None if that is left to NumPy or CuPy.

    Args:
        function: Takes symbolic tensors, and gives a list of them. None in place of that declines.
        operands: Arrays on `device`, which is current; numbers; and nodes, of which only the shape
            and the dtype may be read.
        settings: Built into the program.
        device: Where it runs.
        written: So many of the first results are new values for the first operands.
    """
    key: Hashable
    if device is CPU:  # its settings are plain values, whose text is the quickest key
        key = (function, repr(settings), *map(_sizes, operands))
    else:
        key = (function, device.index, frozen_attrs(settings), *map(_layout, operands))
    found = _programs.get(key)
    if found is not None and type(found) is not list:
        return None if found is _NONE else found
    family, calls = (function, settings.get("op")), found or [0]
    calls[0] += 1
    if device is not CPU and _made[family] >= _AT_ONCE and calls[0] < _PATIENCE:
        if found is None:
            _programs.put(key, calls)
        return None
    with COMPILING:
        try:
            program = _compile(Formula(function, operands, settings, written), operands, device)
        except CompileError:
            program = None
        except Exception:
            if device is not CPU:
                raise
            program = None  # as under compile="auto": NumPy shows whether it is a mistake
    if device is not CPU:
        _made[family] += program.launches if program else 1
    _programs.put(key, program or _NONE)
    return program


def _compile(formula: Formula, operands: Sequence[Any], device: Device) -> Any:
    if device is CPU:
        from nbtensor.compiler.backends.llvm.eager import NativeFormula

        return NativeFormula(formula)
    from nbtensor.compiler.backends.cuda.eager import CudaFormula

    return CudaFormula(formula, operands, device)


def _sizes(x: Any) -> object:
    return float if type(x) is float else (type(x) is Node, x.shape, x.dtype)


def _layout(x: Any) -> object:
    if type(x) is Node:
        return x.shape, x.dtype
    return type(x) if isinstance(x, float | np.generic) else (x.shape, x.strides, x.dtype)
