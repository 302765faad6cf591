"""Running compiled code. No data reaches it before its shapes, dtypes and rows are checked."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor import native
from nbtensor.compiler.backends.interface import ProgramSpec, check_arrays
from nbtensor.compiler.backends.llvm import clock, libm
from nbtensor.compiler.backends.llvm.elementwise import has_op
from nbtensor.compiler.backends.llvm.kernels import FLAG, UNFINISHED
from nbtensor.compiler.backends.llvm.module import AHEAD, POLL, PREPARED, LlvmModule
from nbtensor.compiler.backends.llvm.workers import Workers, has_barrier
from nbtensor.compiler.interrupts import interrupt_is_waiting, interrupts_deferred
from nbtensor.compiler.ir import Access, Scalar, buffer_of
from nbtensor.compiler.passes.memory import LINE
from nbtensor.compiler.plan import make_plan
from nbtensor.graph.devices import Array
from nbtensor.graph.subgraph import compute
from nbtensor.native import Machine

_OWN_MAPPING = 2**25  # bytes, from which on glibc never reuses freed memory for a block
_HOST = ctypes.CFUNCTYPE(None, ctypes.c_int32)
NO_HOST = _HOST()  # for a program that never calls back
_POINTER = ctypes.c_void_p
_LOOP = ctypes.CFUNCTYPE(ctypes.c_int64, _POINTER, ctypes.c_int64, _POINTER, _POINTER, _HOST)
_UNCHECKED = ctypes.CFUNCTYPE(ctypes.c_int64)  # it passes C values on as they are


class NativeProgram:
    """Machine code for some graphs. It holds no state, so any number of runners can share it."""

    backend = "llvm"

    def __init__(
        self,
        spec: ProgramSpec,
        machine: Machine | None = None,
        threads: int | None = 1,
        timed: bool = False,
    ) -> None:
        machine = machine or native.host_machine()
        self.spec = spec
        self.plan = make_plan(spec, machine, has_op, threads if has_barrier() else 1)
        self.threads = self.plan.threads
        module = LlvmModule(self.plan, machine, timed)
        self.hosted, self.timed = module.hosted, module.timed
        self.calls_back = module.polls or bool(module.hosted)
        self.counts, self.clocks, self.arena_size = module.counts, module.clocks, module.arena_size
        symbols = {libm.PREFIX + name: address for name, address in libm.addresses().items()}
        symbols |= clock.addresses(machine) if timed else {}
        self.engine = native.load(module.text, machine, symbols)
        self.functions = [
            [
                _LOOP(self.engine.get_function_address(f"loop{number}_{thread}"))
                for thread in range(self.threads)
            ]
            for number in range(len(spec.graphs))
        ]

    def runner(self) -> "NativeRunner":
        return NativeRunner(self)


class NativeRunner:
    """An arena for a program, with the state in the layouts that its kernels like."""

    def __init__(self, program: NativeProgram) -> None:
        self._program = program
        if program.arena_size >= _OWN_MAPPING:
            native.return_freed_memory()
        memory = np.zeros(program.arena_size + LINE, np.uint8)
        self._arena = memory[-memory.ctypes.data % LINE :]
        self._address = self._arena.ctypes.data
        shared = program.plan.shared
        self._state = {slot: _view(self._arena, access) for slot, access in shared.state.items()}
        for place, values in shared.constants:
            _view(self._arena, place)[...] = values
        self._pools: dict[int, Workers] = {}  # by process: a fork takes no threads
        self._host = _HOST(_Host(program, self._arena))

    def load(self, state: Sequence[Array]) -> None:
        for slot, view in self._state.items():
            view[...] = state[slot]
            self.refresh()

    def refresh(self) -> None:
        """Have the next call compute again what comes from the state and the unchanging feeds."""
        self._arena[PREPARED] = 0

    def ticks(self) -> list[int]:
        """For a program that is timed, how long each kernel has taken so far."""
        return self._arena[self._program.clocks : self._program.arena_size].view(np.int64).tolist()

    def read(self, slot: int) -> Array:
        return self._state.get(slot)

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Array]:
        spec = self._program.spec
        steps = spec.check(number, data, rows)
        outputs = spec.empty_outputs(number, steps)
        order = np.ascontiguousarray(rows).reshape(-1)
        if spec.batched and any(
            array[:1].nbytes >= LINE for array in data
        ):  # these are fetched ahead
            order = np.concatenate([order, np.zeros(AHEAD, np.int64)])
        arrays = np.array([array.ctypes.data for array in (*data, *outputs)], np.uint64)
        arguments = (self._address, steps, order.ctypes.data, arrays.ctypes.data, self._host)
        alive = (order, arrays, data, outputs)
        done = steps and self._call(self._program.functions[number], arguments, alive)
        return [output[:done] for output in outputs]

    def prepare_call(
        self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
    ) -> Callable[[], bool]:
        (graph,), (functions,) = self._program.spec.graphs, self._program.functions
        check_arrays(graph.inputs, inputs)
        check_arrays(graph.outputs, outputs, write=True)
        arrays = np.array([array.ctypes.data for array in (*inputs, *outputs)], np.uint64)
        arguments = (self._address, 1, 0, arrays.ctypes.data, self._host)
        alive = (arrays, *inputs, *outputs)  # native code has only their addresses
        if self._program.calls_back or len(functions) > 1:
            return lambda: self._call(functions, arguments, alive) == 1
        # A small step takes little longer than ctypes does to convert arguments: do that once.
        function = _UNCHECKED(ctypes.cast(functions[0], _POINTER).value or 0)
        flags = self._arena.data
        step = partial(function, *map(_POINTER, arguments[:-1]), None)

        def call() -> bool:
            flags[FLAG] = 0
            return step() == 1

        vars(call)["keeps"] = self, alive  # the code and the arrays
        return call

    def _call(self, functions: list[Any], arguments: tuple[Any, ...], alive: object) -> int:
        """`alive` holds the arrays that `arguments` point to."""
        if not self._program.calls_back:
            return self._call_threads(functions, arguments, alive)
        with interrupts_deferred():  # one that struck inside a callback would be lost
            return self._call_threads(functions, arguments, alive)

    def _call_threads(self, functions: list[Any], arguments: tuple[Any, ...], alive: object) -> int:
        if len(functions) == 1:
            self._arena[FLAG] = 0
            return functions[0](*arguments)
        if (pool := self._pools.get(os.getpid())) is None:
            counts = slice(self._program.counts, self._program.clocks)
            pool = self._pools[os.getpid()] = Workers(len(functions) - 1, self._arena, counts)
        return pool.run(functions, arguments, (self, alive))


class _Host:
    """Computes the statements that have no native code, on NumPy views of the arena."""

    def __init__(self, program: NativeProgram, arena: NDArray[Any]) -> None:
        self._arena = arena
        self._work = [
            (s.detail, [_view(arena, x) for x in s.operands], [_view(arena, x) for x in s.targets])
            for s in program.hosted
        ]
        for _, operands, _ in self._work:
            for operand in operands:
                operand.flags.writeable = False

    def __call__(self, number: int) -> None:
        if number == POLL:
            self._arena[UNFINISHED] = interrupt_is_waiting()
            return
        node, operands, targets = self._work[number]
        try:
            with np.errstate(all="ignore"):  # as silent as native code
                result = compute(node, operands)
            for target, value in zip(targets, result if node.parts else [result], strict=True):
                target[...] = value
        except BaseException:  # it cannot cross native code; the caller meets it again, eagerly
            return
        self._arena[UNFINISHED] = 0


def _view(arena: NDArray[Any], access: Access) -> NDArray[Any]:
    if isinstance(access.source, Scalar):
        return np.broadcast_to(access.source.value, access.shape)
    if 0 in access.shape:
        return np.empty(access.shape, access.dtype)
    (offset, steps), size = access.flat(), access.dtype.itemsize
    start = buffer_of(access).offset + offset * size
    return np.ndarray(access.shape, access.dtype, arena, start, [step * size for step in steps])
