"""Eager code on a GPU: one op, one node's gradients or one optimiser's update as a small program.

CuPy would launch a kernel for each step of a formula. Here the op table's own rule is traced and
fused, once for each layout of its operands, and reads and writes the arrays where they lie.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from nbtensor.compiler.backends.cuda.launches import Queue, Source
from nbtensor.compiler.backends.cuda.plan import GpuArena, kernels_of, lowered_for_gpu, tasks_of
from nbtensor.compiler.backends.cuda.waves import box_of, in_waves
from nbtensor.compiler.backends.formula import Formula, with_handed_on
from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.ir import Access, Form, Statement, buffer_of
from nbtensor.graph.devices import Array, Device, array_module
from nbtensor.graph.dtypes import uint8
from nbtensor.graph.errors import CompileError


class CudaFormula:
    """A call queues its kernels, and gives the results that are not written in place.

    Attributes:
        can_fail: Whether it checks indices or labels.
        launches: How many it takes.
    """

    def __init__(self, formula: Formula, operands: Sequence[Any], device: Device) -> None:
        self._xp, self._handed_on = array_module(device), formula.handed_on
        graph, places, written = formula.graph, formula.read, len(formula.graph.updates)
        (lowered,), shared = lowered_for_gpu(ProgramSpec([graph], len(places), batched=False))

        given = dict(zip(places, lowered.feeds, strict=True)) | shared.state
        self._numbers = [p for p in given if isinstance(operands[p], float | np.generic)]
        self._arrays = [p for p in given if p not in self._numbers]
        self._copied = [p for p in self._arrays if not _adopts(given[p], operands[p])]
        wide = any(given[p].dtype.itemsize > 8 for p in self._numbers)
        if shared.constants or wide or any(p < written for p in self._copied):
            raise CompileError("it has an operand that cannot be passed as it is")
        outside = [*(given[p] for p in (*self._numbers, *self._arrays)), *lowered.outputs]
        buffers = {buffer_of(access): number for number, access in enumerate(outside)}
        for buffer in buffers:
            buffer.offset = 0  # so the arena leaves it out

        lowered.setup = [new for old in lowered.setup for new in _borders(old, lowered.body)]
        setup, body = kernels_of(lowered)
        waves, arena, source = in_waves(setup + body), GpuArena(), Source()
        arena.share_among([], waves)
        tasks = tasks_of(waves, source, {buffer_of(given[p]) for p in self._numbers})
        native = [task for task in tasks if not isinstance(task, Statement)]
        if len(native) < len(tasks):
            raise CompileError("CuPy computes a part of it")
        self._queue, self._arena_size = Queue(self._xp, source.text, native, buffers), arena.size
        self._outputs = [(y.shape, y.dtype) for y in graph.outputs]
        self.launches = len(tasks)
        self.can_fail = any(statement.can_fail for statement in lowered.body)

    def __call__(self, operands: Sequence[Any], flag: Array | None = None) -> list[Array]:
        """A check that fails sets `flag`, an int64 on the GPU."""
        empty, given = self._xp.empty, operands
        if self._copied:
            operands = [x.copy() if p in self._copied else x for p, x in enumerate(operands)]
        outputs = [empty(shape, dtype) for shape, dtype in self._outputs]
        arena = empty(self._arena_size, uint8) if self._queue.uses_arena else None
        start = 0 if arena is None else arena.data.ptr
        addresses = [start if flag is None else flag.data.ptr, start]
        addresses += [_bits(operands[p]) for p in self._numbers]
        addresses += [operands[p].data.ptr for p in self._arrays]
        self._queue(addresses + [y.data.ptr for y in outputs])
        return with_handed_on(outputs, self._handed_on, given)


def _adopts(whole: Access, array: Array) -> bool:
    """Give a buffer the strides of `array`, unless it is read in a way that these do not allow."""
    buffer = buffer_of(whole)
    steps = zip(array.strides, array.shape, strict=True)
    strides = tuple(step // array.itemsize for step, size in steps if size != 1)
    for run in buffer.glued:
        if any(strides[a] != strides[b] * buffer.dims[b] for a, b in pairwise(run)):
            return False
    buffer.strides = strides
    return True


def _borders(fill: Statement, body: list[Statement]) -> list[Statement]:
    """Padding is filled anew at each call. If the inside is left out, both take one launch."""
    canvas = buffer_of(fill.target)
    insides = [box_of(s.target) for s in body if s.form is Form.MAP and s.target.source is canvas]
    if canvas.steady or not canvas.lasting or len(insides) != 1 or insides[0] is None:
        return [fill]
    strips, key = [], [slice(None)] * len(canvas.dims)
    for axis, (low, high) in enumerate(insides[0]):
        for key[axis] in (slice(low), slice(high + 1, None)):
            if 0 not in (strip := fill.target.sliced(key)).shape:
                number = fill.operands[0].sliced(key)
                strips.append(Statement(Form.MAP, "copy", strip.shape, [number], [strip]))
        key[axis] = slice(low, high + 1)
    return strips


def _bits(number: Any) -> int:
    number = np.float64(number) if type(number) is float else number
    return int.from_bytes(number.tobytes(), "little", signed=True)
