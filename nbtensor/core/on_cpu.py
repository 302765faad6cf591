"""Heavy ops in eager training on the CPU, as machine code.

A recorded op on a large float32 array runs as a small compiled program, and so do its gradients.
That rounds otherwise than NumPy. For a run to repeat bit for bit, the choice between the two never
depends on the clock, nor on what happens to have been compiled before: a program is used from the
very first call.

Only sizes that keep changing have to wait, or compiling would never end. They are counted from the
last `nbt.random.seed`, so that they too repeat.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np

from nbtensor import native
from nbtensor.core import formulas
from nbtensor.core.retention import THREAD
from nbtensor.graph.devices import CPU, Array
from nbtensor.graph.dtypes import float32
from nbtensor.graph.node import Node
from nbtensor.graph.op import Op, Value
from nbtensor.graph.precision import BFLOAT16

SWITCH = "NBTENSOR_EAGER_KERNELS"  # the environment variable that, set to 0, leaves all to NumPy

_STEPS_AT_ONCE = 5  # that may bring new sizes: the first batch, an epoch's last, a second model
_SIZES_IN_A_STEP = 64  # for one op. More are taken for a sequence that grows.
_PATIENCE = 64  # calls with any further sizes, which lose about the time that compiling takes
_MOST_COMPILED, _MOST_COUNTED = 500, 4096  # so that no program of a loop is ever pushed out

_has_compiler = cache(native.is_available)


class _Sizes(threading.local):
    """The calls that this thread has made, each known by its settings and its operands' sizes.

    A step ends with a backward pass.
    """

    def __init__(self) -> None:
        self.compiled: set[Hashable] = set()
        self.waiting = Counter[Hashable]()
        self.steps = 0  # that have brought new ones
        self.in_this_step = Counter[object]()  # the new ones, by op
        self.keep_changing = False

    def admit(self, op: object, call: Hashable) -> bool:
        """Whether a call that has not been compiled so far is to be now."""
        if not self.in_this_step:
            self.steps += 1
        self.in_this_step[op] += 1
        if self.steps > _STEPS_AT_ONCE or self.in_this_step[op] > _SIZES_IN_A_STEP:
            self.keep_changing = True
        if self.keep_changing:
            if len(self.waiting) >= _MOST_COUNTED:
                self.waiting.clear()
            self.waiting[call] += 1
            if self.waiting[call] < _PATIENCE or len(self.compiled) >= _MOST_COMPILED:
                return False
        self.compiled.add(call)
        return True


_SIZES = _Sizes()


def forget_sizes() -> None:
    """Choose from now on as a new process would. What has been compiled is kept."""
    _Sizes.__init__(_SIZES)


def _is_wanted() -> bool:
    """Only NumPy rounds an eager product's factors, and raises at an overflow."""
    if os.environ.get(SWITCH) == "0" or BFLOAT16.get() or "raise" in np.geterr().values():
        return False
    return _has_compiler()


def _admits(op: Op | None, operands: list[Any], settings: dict[str, Any]) -> bool:
    if operands[0].dtype != float32 or not _is_wanted():
        return False
    call = (op, repr(settings), *[getattr(x, "shape", None) for x in operands])
    if call in _SIZES.compiled:
        return True
    if op is not None:
        op.infer(*operands, **settings)  # a mistake is explained before anything is traced
    return _SIZES.admit(op, call)


def program_for(
    function: Callable[..., Any], operands: list[Any], settings: dict[str, Any], written: int
) -> Any:
    """As in compiler/eager.py, if a call with these sizes is to be compiled."""
    if not _admits(None, operands, settings):
        return None
    return formulas.program_for(function, operands, settings, CPU, written)


def compute(op: Op, values: list[Array], attrs: dict[str, Any]) -> tuple[Any, bool]:
    """`op` on these arrays, and whether a program has computed that."""
    if _admits(op, values, attrs) and (out := by_program(op, values, attrs)) is not None:
        return out, True
    op.infer(*values, **attrs)
    return op.compute(np, *values, **attrs), False  # which raises if a program's check has failed


def by_program(op: Op, values: list[Array], attrs: dict[str, Any]) -> Any:
    """What the program for `op` gives. None if there can be none, or one of its checks fails."""
    program = formulas.program_for(formulas.results, values, {"op": op, **attrs}, CPU)
    if program is None or (results := program(values)) is None:
        return None
    return results[0] if len(results) == 1 else tuple(results)


def shares_of(
    node: Node, wrts: list[int], known: list[Value], spare: bool
) -> tuple[list[Value], Sequence[int]]:
    """As in on_gpu.py, for a node that a program has computed. A spare `g` may be overwritten."""
    _SIZES.in_this_step.clear()
    THREAD.recent.met_float_error = True  # machine code does not tell, so the pass has to look
    found = formulas.compiled_shares(node, wrts, known, formulas.program_for, spare=spare)
    return found or (node.op.vjps(wrts, known, node.attrs), node.op.fresh_shares)
