"""Running on a GPU. The host queues a whole chunk of steps, and only then waits for the answers.

So it cannot stop at a step that fails. A failed check sets a flag in the arena instead, and from
then on the kernels that would change the state do nothing.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nbtensor.compiler.backends.cuda.expressions import PRELUDE, c_type
from nbtensor.compiler.backends.cuda.kernels import (
    BLOCK,
    DONE,
    FAILED,
    CudaKernelWriter,
    function_text,
)
from nbtensor.compiler.backends.cuda.plan import make_plan
from nbtensor.compiler.backends.cuda.products import Product, as_product
from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.ir import Access, Dims, Form, Kernel, Scalar, Statement, buffer_of
from nbtensor.compiler.plan import Plan
from nbtensor.graph.devices import CPU, Array, Device, array_module, move, using
from nbtensor.graph.dtypes import int64, uint8
from nbtensor.graph.errors import CompileError

OPTIONS = ("--std=c++17",)
_DONE = 1  # where the arena's status counts the steps that succeeded


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    offsets: Sequence[int] = ()  # its arguments after the arena


Task: TypeAlias = Launch | Product | Statement  # for a kernel of ours, for cuBLAS, or for CuPy


class Launches(NamedTuple):
    setup: list[Task]
    take: Launch  # (arena, step, rows, *data) copies a batch in
    body: list[Task]
    give: Launch  # (arena, step, *outputs) copies the results out, and counts the step


class CudaModule:
    def __init__(self, plan: Plan) -> None:
        self._names: dict[str, str] = {}  # of each function, by the rest of its text
        self.launches = [
            Launches(
                list(map(self._task, schedule.setup)),
                self._take(schedule.feeds),
                list(map(self._task, schedule.body)),
                self._give(schedule.outputs),
            )
            for schedule in plan.schedules
        ]
        functions = [f'extern "C" __global__ void {n}{rest}' for rest, n in self._names.items()]
        self.text = "\n\n".join([PRELUDE, *functions]) + "\n"

    def _define(self, text: str) -> str:
        return self._names.setdefault(text, f"kernel{len(self._names)}")

    def _task(self, kernel: Kernel) -> Task:
        if kernel.head.form is Form.HOST:
            return kernel.head
        if product := as_product(kernel.head):
            return product
        writer = CudaKernelWriter(kernel)
        return Launch(self._define(writer.text()), writer.blocks, writer.threads, writer.offsets)

    def _take(self, feeds: list[Access]) -> Launch:
        lines = []
        for number, feed in enumerate(feeds):
            if count := math.prod(feed.shape):
                batch, width = feed.shape[0], count // feed.shape[0]
                source = (
                    f"array{number}[rows[step * {batch} + i / {width}] * {width} + i % {width}]"
                )
                lines.append(f"if (i < {count}) {_element(feed)} = {source};")
        return self._copier(feeds, ["const long long* rows"], lines)

    def _give(self, outputs: list[Access]) -> Launch:
        lines = [f"if ({FAILED}) return;", f"if (i == 0) {DONE} = step + 1;"]
        for number, output in enumerate(outputs):
            if count := math.prod(output.shape):
                lines.append(
                    f"if (i < {count}) array{number}[step * {count} + i] = {_element(output)};"
                )
        return self._copier(outputs, [], lines)

    def _copier(self, places: list[Access], more: list[str], lines: list[str]) -> Launch:
        arrays = [f"{c_type(x.dtype)}* array{number}" for number, x in enumerate(places)]
        start = f"const long long i = (long long)blockIdx.x * {BLOCK} + threadIdx.x;"
        text = function_text(["char* arena", "long long step", *more, *arrays], [start, *lines])
        longest = max([1, *(math.prod(x.shape) for x in places)])
        return Launch(self._define(text), -(-longest // BLOCK), BLOCK)


def _element(dense: Access) -> str:
    return f"(({c_type(dense.dtype)}*)(arena + {buffer_of(dense).offset}))[i]"


class CudaProgram:
    """CUDA source for some graphs. It holds no state, so any number of runners can share it."""

    backend = "cuda"
    threads = 1

    def __init__(self, spec: ProgramSpec, device: Device) -> None:
        self.spec, self.device = spec, device
        self.plan = make_plan(spec)
        self.module = CudaModule(self.plan)

    def runner(self) -> "CudaRunner":
        with using(self.device):
            return CudaRunner(self)


class CudaRunner:
    """An arena on the GPU, and each graph as a list of calls that queue work on it."""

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
        self._launches = [
            (
                list(map(self._call, setup)),
                self._call(take),
                list(map(self._call, body)),
                self._call(give),
            )
            for setup, take, body, give in program.module.launches
        ]

    def load(self, state: Sequence[Array]) -> None:
        with using(self._device):
            for slot, view in self._state.items():
                value = state[slot]
                view[...] = value if isinstance(value, float) else move(value, self._device)
        self._torn = False

    def read(self, slot: int) -> Array | None:
        return None if self._torn else self._state.get(slot)

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Array]:
        graph = self._program.spec.graphs[number]
        steps = self._program.spec.check(number, data, rows)
        if data and rows.size < len(data[0]):  # send only the rows that are used
            data = [array[rows.reshape(-1)] for array in data]
            rows = np.arange(rows.size)
        setup, take, body, give = self._launches[number]
        with using(self._device):
            inputs = [move(x, self._device) for x in (np.ascontiguousarray(rows, int64), *data)]
            outputs = [self._xp.empty((steps, *y.shape), y.dtype) for y in graph.outputs]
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

    def prepare_call(
        self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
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
        if isinstance(access.source, Scalar):
            return self._xp.broadcast_to(self._xp.asarray(access.source.value), access.shape)
        if 0 in access.shape:
            return self._xp.empty(access.shape, access.dtype)
        return self._strided(access, access.shape, access.flat().steps)

    def _strided(self, access: Access, shape: Dims, steps: Dims) -> Array:
        size = access.dtype.itemsize
        start = self._arena.data + (buffer_of(access).offset + access.flat().offset * size)
        return self._xp.ndarray(shape, access.dtype, start, tuple(step * size for step in steps))
