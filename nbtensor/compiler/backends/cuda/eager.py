"""Eager code on a GPU: one op, one node's gradients or one optimiser's update as a small program.

CuPy would launch a kernel for each step of a formula. Here the op table's own rule is traced and
fused, once for each layout of its operands, and reads and writes the arrays where they lie.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from nbtensor.capture.fingerprints import frozen_attrs
from nbtensor.capture.tracing import Trace
from nbtensor.compiler.backends.cuda.launches import Queue, Source
from nbtensor.compiler.backends.cuda.plan import GpuArena, kernels_of, lowered_for_gpu, tasks_of
from nbtensor.compiler.backends.cuda.waves import box_of, in_waves
from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.cache import LRU
from nbtensor.compiler.ir import Access, Form, Statement, buffer_of
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Number, Tensor, symbolic
from nbtensor.graph.devices import Array, Device, array_module
from nbtensor.graph.dtypes import float64, uint8
from nbtensor.graph.errors import CompileError
from nbtensor.graph.locks import COMPILING
from nbtensor.graph.node import Node
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import upstream

# Planning takes some milliseconds, which only a layout that keeps coming back repays.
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
) -> "EagerProgram | None":
    """What computes `function(*operands, **settings)`; None if that is better left to CuPy.

    Args:
        function: Takes symbolic tensors, and gives a list of them. None in place of that declines.
        operands: Arrays on `device`, which is current; numbers; and nodes, of which only the shape
            and the dtype may be read.
        settings: Built into the program.
        device: The GPU.
        written: So many of the first results are new values for the first operands.
    """
    key = (function, device.index, frozen_attrs(settings), *map(_layout, operands))
    found = _programs.get(key)
    if type(found) is EagerProgram:
        return found
    if found is _NONE:
        return None
    family, calls = (function, settings.get("op")), found or [0]
    calls[0] += 1
    if _made[family] >= _AT_ONCE and calls[0] < _PATIENCE:
        if found is None:
            _programs.put(key, calls)
        return None
    with COMPILING:
        try:
            program = EagerProgram(function, operands, settings, device, written)
        except CompileError:
            _made[family] += 1
            _programs.put(key, _NONE)
            return None
    _made[family] += program.launches
    return _programs.put(key, program)


def _layout(x: Any) -> object:
    if type(x) is Node:
        return x.shape, x.dtype
    return type(x) if isinstance(x, float | np.generic) else (x.shape, x.strides, x.dtype)


class EagerProgram:
    """A call queues its kernels, and gives the results that are not written in place.

    Attributes:
        can_fail: Whether it checks indices or labels.
        launches: How many it takes.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Any]],
        operands: Sequence[Any],
        settings: dict[str, Any],
        device: Device,
        written: int,
    ) -> None:
        self._xp = array_module(device)
        inputs, results = _traced(function, operands, settings)
        # A result that is simply an operand, as the gradient of a sum is, needs no copy.
        self._results = [inputs.index(y) if y in inputs else None for y in results[written:]]
        outputs = [y for y in results[written:] if y not in inputs]
        updates = dict(zip(inputs, results[:written], strict=False))
        used = set(upstream([*outputs, *updates.values()]))
        places = [p for p in range(written, len(inputs)) if inputs[p] in used]
        if any(type(operands[p]) is Node for p in places) or any(0 in x.shape for x in used):
            raise CompileError("it reads a value that was not kept, or an empty one")
        graph = Subgraph([*(inputs[p] for p in places), *updates], outputs, updates)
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
        self._outputs = [(y.shape, y.dtype) for y in outputs]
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
        if len(outputs) == len(self._results):
            return outputs
        fresh = iter(outputs)
        return [next(fresh) if place is None else given[place] for place in self._results]


def _traced(
    function: Callable[..., Sequence[Any]], operands: Sequence[Any], settings: dict[str, Any]
) -> tuple[list[Node], list[Node]]:
    trace = Trace()
    inputs = [trace.input(getattr(x, "shape", ()), getattr(x, "dtype", float64)) for x in operands]
    kinds = [Number if type(x) is float else Tensor for x in operands]
    for node, x in zip(inputs, operands, strict=True):
        node.attrs["nonzero"] = type(x) is float  # as for an optimiser's settings
    with Switch(trace=trace, recording=False, keep=False, probe=None):
        results = function(*map(symbolic, inputs, kinds), **settings)
        if results is None or trace.captured:
            raise CompileError("it declines")
        return inputs, [y._node() for y in results]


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
