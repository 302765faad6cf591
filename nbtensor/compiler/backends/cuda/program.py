"""A step as a CUDA graph, which is captured once and then replayed.

The host queues a whole chunk of steps, and only then waits for the answers. So it cannot stop at a
step that fails. A failed check sets a flag instead, and from then on the kernels that would change
the state do nothing.

A graph's addresses and numbers are fixed. All that differs from one replay to the next is in the
*status*, an array of int64 on the GPU: that flag, the count of steps, and where the data lies.
"""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.compiler.backends.cuda import cublas
from nbtensor.compiler.backends.cuda.expressions import BLOCK, c_type
from nbtensor.compiler.backends.cuda.kernels import Address, Function
from nbtensor.compiler.backends.cuda.launches import Queue, Source, Task
from nbtensor.compiler.backends.cuda.plan import GpuArena, kernels_of, lowered_for_gpu, tasks_of
from nbtensor.compiler.backends.cuda.waves import in_waves
from nbtensor.compiler.backends.interface import ProgramSpec
from nbtensor.compiler.ir import Access, Scalar, Statement, buffer_of
from nbtensor.compiler.passes.lower import Lowered
from nbtensor.graph.devices import CPU, Array, Device, array_module, is_gpu_array, move, using
from nbtensor.graph.dtypes import int64, uint8

# The places in the status. After them come the addresses of the feeds and of the outputs.
_FAILED, _DONE, _STEP, _ROWS, _ARRAYS = range(5)
_STATUS = "long long* const status = (long long*)n[0];"
_BEGIN = f"if (!threadIdx.x) status[{_STEP}] = status[{_DONE}];"
_END = f"if (!threadIdx.x && !status[{_FAILED}]) status[{_DONE}] = status[{_STEP}] + 1;"


class Schedule(NamedTuple):
    """One graph as tasks."""

    setup: list[Task | Statement]  # once in each call
    body: list[Task | Statement]
    can_fail: bool


class CudaProgram:
    """CUDA source for some graphs. It holds no state, so any number of runners can share it."""

    backend = "cuda"
    threads = 1

    def __init__(self, spec: ProgramSpec, device: Device) -> None:
        self.spec, self.device = spec, device
        lowered, self.shared = lowered_for_gpu(spec)
        source, arena = Source(), GpuArena()
        for access in (*self.shared.state.values(), *(x for x, _ in self.shared.constants)):
            arena.keep(buffer_of(access))
        self.schedules = [self._schedule(each, source, arena) for each in lowered]
        self.text, self.arena_size = source.text, arena.size

    def _schedule(self, lowered: Lowered, source: Source, arena: GpuArena) -> Schedule:
        setup, body = map(in_waves, kernels_of(lowered))
        for output in lowered.outputs:
            arena.keep(buffer_of(output))
        arena.share_among([buffer_of(feed) for feed in lowered.feeds], setup + body)
        feeds = list(enumerate(lowered.feeds, _ARRAYS))
        outputs = enumerate(lowered.outputs, _ARRAYS + len(feeds))
        take = [_take(x, place, self.spec.batched) for place, x in feeds if 0 not in x.shape]
        give = [_give(x, place) for place, x in outputs if 0 not in x.shape]
        tasks = [
            *source.launches([*take, Function((_STATUS, _BEGIN), 1, [Address(None)])]),
            *tasks_of(body, source),
            *source.launches([*give, Function((_STATUS, _END), 1, [Address(None)])]),
        ]
        return Schedule(tasks_of(setup, source), tasks, any(s.can_fail for s in lowered.body))

    def runner(self) -> "CudaRunner":
        with using(self.device):
            return CudaRunner(self)


def _take(feed: Access, place: int, batched: bool) -> Function:
    """Copies a feed into the arena. A batch is the rows of the data that this step is to use."""
    row = f"((long long*)status[{_ROWS}])[status[{_DONE}] * n[4] + i / n[5]]"
    index = f"{row} * n[5] + i % n[5]" if batched else "i"
    rows = [feed.shape[0], math.prod(feed.shape[1:])] if batched else []
    return _copier(feed, place, f"own[i] = array[{index}];", rows)


def _give(output: Access, place: int) -> Function:
    line = f"if (!status[{_FAILED}]) array[status[{_STEP}] * n[2] + i] = own[i];"
    return _copier(output, place, line, [])


def _copier(dense: Access, place: int, line: str, more: list[int]) -> Function:
    kind, count = c_type(dense.dtype), math.prod(dense.shape)
    lines = (
        _STATUS,
        f"{kind} *const own = ({kind}*)n[1], *const array = ({kind}*)status[n[3]];",
        f"const long long i = (long long)block * {BLOCK} + threadIdx.x;",
        "if (i >= n[2]) return;",
        line,
    )
    addresses = Address(None), Address.of(dense)
    return Function(lines, -(-count // BLOCK), [*addresses, count, place, *more])


class CudaRunner:
    """An arena on the GPU, and each graph as CUDA graphs, with CuPy's functions between them."""

    def __init__(self, program: CudaProgram) -> None:
        self._program, self._device = program, program.device
        self._xp = xp = array_module(program.device)
        self._arena = xp.zeros(program.arena_size, uint8)
        outputs = max(len(graph.outputs) for graph in program.spec.graphs)
        self._status = xp.zeros(_ARRAYS + program.spec.feeds + outputs, int64)
        self._workspace: Array | None = None
        self._state = {slot: self._view(access) for slot, access in program.shared.state.items()}
        for place, values in program.shared.constants:
            self._view(place)[...] = move(values, self._device)
        self._sent: dict[int, tuple[NDArray[Any], Array]] = {}  # the data since `load`, by id
        self._calls = [(self._ready(s.setup), self._ready(s.body)) for s in program.schedules]

    def load(self, state: Sequence[Array]) -> None:
        self._sent.clear()
        with using(self._device):
            for slot, view in self._state.items():
                value = state[slot]
                view[...] = value if isinstance(value, float) else move(value, self._device)

    def read(self, slot: int) -> Array | None:
        return self._state.get(slot)

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Array]:
        spec = self._program.spec
        steps = spec.check(number, data, rows)
        with using(self._device):
            inputs = self._send(data, rows)
            outputs = [
                self._xp.empty((steps, *y.shape), y.dtype) for y in spec.graphs[number].outputs
            ]
            self._queue(number, steps, [x.data.ptr for x in (*inputs, *outputs)])
            done = self._status.get()[_DONE]
            return [move(output, CPU)[:done] for output in outputs]

    def _send(self, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Array]:
        """The row numbers and the data, on the GPU. Of much data, only the rows that are used."""
        at_hand = all(id(array) in self._sent for array in data)
        if self._program.spec.batched and not at_hand and 4 * rows.size < len(data[0]):
            arrays = [np.arange(rows.size), *(array[rows.reshape(-1)] for array in data)]
            return [move(array, self._device) for array in arrays]
        if not at_hand:
            self._sent = {id(array): (array, move(array, self._device)) for array in data}
        return [move(rows, self._device), *(self._sent[id(array)][1] for array in data)]

    def _queue(self, number: int, steps: int, addresses: list[int]) -> bool:
        """False if one of CuPy's functions raised. The caller meets that again, eagerly."""
        status = np.zeros(self._status.shape, int64)
        status[_ROWS : _ROWS + len(addresses)] = addresses
        self._status.set(status)
        setup, body = self._calls[number]
        return all(call() is not False for calls in (setup, *[body] * steps) for call in calls)

    def prepare_call(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[], bool]:
        """Some of the arrays may be on the host. The call waits only for those, or for a check."""
        with using(self._device):
            given, taken = (_Staged(self._xp, arrays) for arrays in (inputs, outputs))
        can_fail = self._program.schedules[0].can_fail

        def call() -> bool:
            with using(self._device):
                given.send()
                if not self._queue(0, 1, [0, *given.addresses, *taken.addresses]):
                    return False
                if can_fail and self._status.get()[_FAILED]:
                    return False
                taken.fetch()
                return True

        return call

    def _ready(self, tasks: list[Task | Statement]) -> list[Callable[[], object]]:
        """CuPy's functions take memory and may wait, which a captured stream does not allow."""
        calls: list[Callable[[], object]] = []
        some: Any
        for for_cupy, some in groupby(tasks, lambda task: isinstance(task, Statement)):
            run = list(some)
            calls += map(self._through_cupy, run) if for_cupy else [self._captured(run)]
        return calls

    def _captured(self, tasks: list[Task]) -> Callable[[], object]:
        xp = self._xp
        queue = Queue(xp, self._program.text, tasks)
        if queue.multiplies and self._workspace is None:
            self._workspace = xp.empty(cublas.WORKSPACE, uint8)
            cublas.handle_for(xp)  # making one takes memory
        with xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                queue([self._status.data.ptr, self._arena.data.ptr], self._workspace)
            finally:
                graph = stream.end_capture()
        if queue.multiplies:
            cublas.handle_for(xp)  # CuPy's handle must not keep that stream
        return graph.launch

    def _through_cupy(self, statement: Statement) -> Callable[[], bool]:
        node, xp = statement.detail, self._xp
        operands, targets = (
            [*map(self._view, xs)] for xs in (statement.operands, statement.targets)
        )

        def compute() -> bool:
            try:
                result = node.op.compute(xp, *operands, **node.attrs)
            except Exception:
                return False
            for target, value in zip(targets, result if node.parts else [result], strict=True):
                target[...] = value
            return True

        return compute

    def _view(self, access: Access) -> Array:
        if isinstance(access.source, Scalar):
            return self._xp.broadcast_to(self._xp.asarray(access.source.value), access.shape)
        if 0 in access.shape:
            return self._xp.empty(access.shape, access.dtype)
        start = self._arena.data + (buffer_of(access).offset + Address.of(access).offset)
        strides = tuple(step * access.dtype.itemsize for step in access.flat().steps)
        return self._xp.ndarray(access.shape, access.dtype, start, strides)


class _Staged:
    """The addresses of some arrays on the GPU. Those that are on the host travel in one copy."""

    def __init__(self, xp: Any, arrays: Sequence[Array]) -> None:
        self._arrays = arrays  # so that their memory stays theirs
        sizes = [0 if is_gpu_array(x) else -(-x.nbytes // 16) * 16 for x in arrays]
        starts = np.cumsum([0, *sizes]).tolist()
        self._host, self._gpu = np.zeros(starts[-1], uint8), xp.zeros(starts[-1], uint8)
        self._pairs = [
            (x, np.ndarray(x.shape, x.dtype, self._host, start))
            for x, size, start in zip(arrays, sizes, starts, strict=False)
            if size
        ]
        self.addresses = [
            x.data.ptr if is_gpu_array(x) else self._gpu.data.ptr + start
            for x, start in zip(arrays, starts, strict=False)
        ]

    def send(self) -> None:
        if self._pairs:
            for array, place in self._pairs:
                place[...] = array
            self._gpu.set(self._host)

    def fetch(self) -> None:
        if self._pairs:
            self._host[...] = self._gpu.get()
            for array, place in self._pairs:
                array[...] = place
