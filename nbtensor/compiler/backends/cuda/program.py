"""Running on a GPU. The host queues a whole chunk of steps, and only then waits for the answers.

So it cannot stop at a step that fails. A failed check sets a flag in the arena instead, and from
then on the kernels that would change the state do nothing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.compiler.backends.cuda.module import Launch, Module, Task
from nbtensor.compiler.backends.cuda.plan import make_plan
from nbtensor.compiler.backends.cuda.products import Product
from nbtensor.compiler.ir import Access, Dims, Number, Statement, buffer_of
from nbtensor.compiler.routine import Routine, check_feeds
from nbtensor.graph.devices import CPU, Array, Device, array_module, move, using
from nbtensor.graph.dtypes import int64, uint8
from nbtensor.graph.errors import CompileError

OPTIONS = ("--std=c++17",)
_DONE = 1  # where the arena's status counts the steps that succeeded


class CudaProgram:
    """CUDA source for some routines. It holds no state, so any number of runners can share it."""

    backend = "cuda"
    threads = 1

    def __init__(self, routines: Sequence[Routine], device: Device) -> None:
        self.routines, self.device = routines, device
        self.plan = make_plan(routines)
        self.module = Module(self.plan)

    def runner(self) -> "CudaRunner":
        with using(self.device):
            return CudaRunner(self)


class CudaRunner:
    """An arena on the GPU, and each routine as a list of calls that queue work on it."""

    def __init__(self, program: CudaProgram) -> None:
        self._program, self._device = program, program.device
        self._xp = xp = array_module(program.device)
        self._kernels = xp.RawModule(code=program.module.text, options=OPTIONS)  # CuPy caches it
        self._arena = xp.zeros(program.plan.arena_size, uint8)
        self._status = self._arena[:16].view(int64)
        shared = program.plan.shared
        self._state = {slot: self._view(access) for slot, access in shared.state.items()}
        self._torn = False  # a step was broken off, and may have changed half of the state
        for place, values in shared.constants:
            self._view(place)[...] = move(values, self._device)
        self._scripts = [
            (
                list(map(self._call, setup)),
                self._call(take),
                list(map(self._call, body)),
                self._call(give),
            )
            for setup, take, body, give in program.module.scripts
        ]

    def load(self, state: Mapping[int, Array]) -> None:
        with using(self._device):
            for slot, view in self._state.items():
                value = state[slot]
                view[...] = value if isinstance(value, float) else move(value, self._device)
        self._torn = False

    def read(self, slot: int) -> Array | None:
        return None if self._torn else self._state.get(slot)

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Array]:
        routine = self._program.routines[number]
        steps = check_feeds(routine, data, rows)
        if data and rows.size < len(data[0]):  # send only the rows that are used
            data = [array[rows.reshape(-1)] for array in data]
            rows = np.arange(rows.size)
        setup, take, body, give = self._scripts[number]
        with using(self._device):
            inputs = [move(x, self._device) for x in (np.ascontiguousarray(rows, int64), *data)]
            outputs = [self._xp.empty((steps, *y.shape), y.dtype) for y in routine.outputs]
            self._status.fill(0)
            self._torn = True
            for call in setup:
                call()
            for step in np.arange(steps, dtype=int64):
                take(step, *inputs)
                for call in body:
                    call()
                give(step, *outputs)
            done = move(self._status, CPU)[_DONE]
            self._torn = False
            return [move(output, CPU)[:done] for output in outputs]

    def bind(
        self, data: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
    ) -> Callable[[], bool]:
        raise CompileError("on a GPU only fit(compile=True) compiles")

    def _call(self, task: Task) -> Callable[..., object]:
        if isinstance(task, Launch):
            kernel, grid, block = self._kernels.get_function(task.name), task.blocks, task.threads
            fixed = (self._arena, *map(np.int64, task.offsets))
            return lambda *more: kernel((grid,), (block,), fixed + more)
        if isinstance(task, Product):
            left, right, out = (self._strided(*matrices) for matrices in task)
            return partial(self._xp.matmul, left, right, out=out)
        return self._through_cupy(task)

    def _through_cupy(self, statement: Statement) -> Callable[[], None]:
        node, xp = statement.detail, self._xp
        operands, targets = (
            [*map(self._view, xs)] for xs in (statement.operands, statement.targets)
        )

        def compute() -> None:
            result = node.op.compute(xp, *operands, **node.attrs)
            for target, value in zip(targets, result if node.parts else [result], strict=True):
                target[...] = value

        return compute

    def _view(self, access: Access) -> Array:
        if isinstance(access.source, Number):
            return self._xp.broadcast_to(self._xp.asarray(access.source.value), access.shape)
        if 0 in access.shape:
            return self._xp.empty(access.shape, access.dtype)
        return self._strided(access, access.shape, access.flat().steps)

    def _strided(self, access: Access, shape: Dims, steps: Dims) -> Array:
        size = access.dtype.itemsize
        start = self._arena.data + (buffer_of(access).offset + access.flat().offset * size)
        return self._xp.ndarray(shape, access.dtype, start, tuple(step * size for step in steps))
