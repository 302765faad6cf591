"""Eager code on the CPU: a formula as machine code, which reads and writes arrays where they lie.

A process may have hundreds of these programs. None keeps anything from one call to the next, so
all that a thread calls take turns in one arena, and share one set of workers.
"""

import ctypes
import math
import threading
from collections.abc import Sequence
from itertools import starmap
from operator import add
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.compiler.backends.formula import Formula, with_handed_on
from nbtensor.compiler.backends.interface import Direct, ProgramSpec
from nbtensor.compiler.backends.llvm.kernels import FLAG
from nbtensor.compiler.backends.llvm.program import NO_HOST, NativeProgram
from nbtensor.compiler.backends.llvm.workers import Workers
from nbtensor.compiler.cores import cores
from nbtensor.compiler.passes import row_major
from nbtensor.compiler.passes.memory import LINE
from nbtensor.graph.dtypes import DType, uint8
from nbtensor.graph.errors import CompileError
from nbtensor.graph.locks import in_forked_child
from nbtensor.graph.sizes import Shape
from nbtensor.graph.walk import uncollected
from nbtensor.ops.reductions import sum_

_LARGEST_KEPT = 2**27  # bytes. A larger arena is given back after its call.
_thread = threading.local()


class NativeFormula:
    """A call gives the results that are not written in place, or None if a check has failed."""

    def __init__(self, formula: Formula) -> None:
        parts, read = row_major.in_parts(formula.graph, cores()), formula.read
        graph, self._parts = parts.graph, parts.number
        written, count = range(len(graph.updates)), len(graph.outputs)
        direct = (*map(Direct, range(count)), *(Direct(count + n, len(read) + n) for n in written))
        graphs = [row_major.rewritten(graph)]
        spec = ProgramSpec(graphs, len(graph.inputs), batched=False, direct=direct, eager=True)
        with uncollected():
            program = NativeProgram(spec, threads=None)
        if program.calls_back or program.plan.shared.constants:
            raise CompileError("NumPy computes a part of it, or it has an array of its own")
        # Not the whole program, whose nodes would keep their modules alive.
        self._engine, self._arena_size = program.engine, program.arena_size
        (self._functions,), self._counts = program.functions, slice(program.counts, program.clocks)
        self._read, self._written, self._handed_on = read, len(written), formula.handed_on
        (schedule,) = program.plan.schedules
        self._can_overwrite = (
            (read[:1], formula.handed_on[:1], parts.number) == ([0], [None], 1)
            and 0 not in formula.handed_on
            and formula.graph.inputs[0].shape == formula.graph.outputs[0].shape
            and row_major.can_overwrite(schedule.feeds[0], schedule.outputs[0], schedule.body)
            and (program.threads == 1 or len(schedule.body) == 1)  # no thread would wait for it
        )
        self._sums = [place for place, is_cut in enumerate(parts.outputs) if not is_cut]
        self._outputs = [
            (y.shape if is_cut else (parts.number, *y.shape), y.dtype)
            for y, is_cut in zip(formula.graph.outputs, parts.outputs, strict=True)
        ]
        # How far each address moves from one part to the next.
        moves = zip(graph.inputs + graph.results, parts.inputs + [True] * len(graph.results))  # noqa: B905
        self._steps = [math.prod(x.shape) * x.dtype.itemsize * is_cut for x, is_cut in moves]
        self._addresses = Struct(f"{len(graph.inputs) + len(graph.results)}P")

    def __call__(self, operands: Sequence[Any], spare: bool = False) -> list[NDArray[Any]] | None:
        """The operands that it writes to must be in row-major order.

        If the first is `spare`, the first result may take its memory, which is still in the cache.
        """
        inputs = [np.asarray(operands[place], order="C") for place in self._read]
        written = list(map(_address, operands[: self._written]))
        addresses = [*map(_address, inputs), *written]
        blocks = [(inputs[0].view(), addresses[0])] if spare and self._can_overwrite else []
        blocks += starmap(_aligned, self._outputs[len(blocks) :])
        addresses += [start for _, start in blocks] + written
        arena, start = _arena(self._arena_size)
        for part in range(self._parts):
            if part:
                addresses = list(map(add, addresses, self._steps))
            arguments = (start, 1, None, self._addresses.pack(*addresses), NO_HOST)
            if not self._run(arguments, arena, (operands, inputs, blocks)):
                return None
        outputs = [output for output, _ in blocks]
        for place in self._sums:
            outputs[place] = sum_(outputs[place], axes=(0,), keepdims=False)
        return with_handed_on(outputs, self._handed_on, operands)

    def _run(self, arguments: tuple[Any, ...], arena: NDArray[Any], alive: object) -> int:
        if len(self._functions) == 1:
            arena[FLAG] = 0
            return self._functions[0](*arguments)
        if not hasattr(_thread, "workers"):
            _thread.workers = Workers(cores() - 1, arena, self._counts)
        _thread.workers.move_to(arena, self._counts)
        try:
            return _thread.workers.run(self._functions, arguments, (self, arena, alive))
        except BaseException:  # after a second interrupt, they may still be busy in that arena
            _forget_thread()
            raise


@in_forked_child
def _forget_thread() -> None:
    vars(_thread).clear()


def _address(array: NDArray[Any]) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except TypeError:  # it is read-only. This way takes three times as long.
        return array.ctypes.data


def _aligned(shape: Shape, dtype: DType) -> tuple[NDArray[Any], int]:
    """An array that starts on a cache line, so that no vector touches two; and its address."""
    room = np.empty(math.prod(shape) * dtype.itemsize + LINE, uint8)
    start = _address(room)
    skipped = -start % LINE
    return np.ndarray(shape, dtype, room, skipped), start + skipped


def _arena(size: int) -> tuple[NDArray[Any], int]:
    arena = getattr(_thread, "arena", None)
    if arena is None or len(arena[0]) < size:
        arena = _aligned((size,), uint8)
        if size <= _LARGEST_KEPT:
            _thread.arena = arena
    return arena
