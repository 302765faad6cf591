"""A whole program in LLVM's language: its kernels, and for each graph a loop that calls them.

The function `loop<n>_<thread>(arena, steps, rows, arrays, host)` returns how many steps
succeeded. `arrays` points to the data of each feed and then to the space for each output. `rows`
lists the rows of the data to take, batch after batch, if the feeds are batches. `host(n)` has NumPy
compute statement n. Only the first thread runs what can fail.
"""

import math
from collections.abc import Hashable, Sequence

from nbtensor.compiler.backends.llvm.blocks import BlockWriter, panel_size
from nbtensor.compiler.backends.llvm.folds import FoldWriter
from nbtensor.compiler.backends.llvm.ir import Count, IRFunction
from nbtensor.compiler.backends.llvm.kernels import (
    FLAG,
    UNFINISHED,
    KernelWriter,
    Pointer,
    TransposeWriter,
)
from nbtensor.compiler.backends.llvm.vector import Vector
from nbtensor.compiler.backends.llvm.workers import barrier
from nbtensor.compiler.ir import Access, Form, Kernel, Statement, buffer_of
from nbtensor.compiler.passes.memory import LINE, SLACK
from nbtensor.compiler.passes.threads import ParallelKernel, parallelize
from nbtensor.compiler.plan import KernelSchedule, Plan
from nbtensor.graph.dtypes import int64
from nbtensor.native import Machine

AHEAD = 8  # rows of a cache line or more are asked for this early, so `rows` must run that far on
_LONGEST = 128  # calls in one function: the time to compile it grows faster than its length
_PAGE = 4096  # bytes in the smallest page of any system
_WRITERS = {Form.FOLD: FoldWriter, Form.TRANSPOSE: TransposeWriter}


class LlvmModule:
    """After the plan's buffers: the threads' panels and counts and, if `timed`, kernels' ticks."""

    def __init__(self, plan: Plan, machine: Machine, timed: bool = False) -> None:
        self._machine, self._threads, self._batched = machine, plan.threads, plan.batched
        sizes = (panel_size(k, machine) for s in plan.schedules for k in s.setup + s.body)
        panel = max(sizes, default=0)
        self._panels = [plan.arena_size + thread * panel for thread in range(plan.threads)]
        self.counts = plan.arena_size + plan.threads * panel
        self.clocks = self.counts + plan.threads * LINE
        self._timed = timed
        self._declarations: dict[str, None] = {}
        self._functions: dict[str, str] = {}  # the name of each, by its arguments and its body
        self._kernels: dict[Hashable, str] = {}
        self.hosted: list[Statement] = []
        self.timed: list[Kernel] = []
        parts = [barrier(machine, plan.threads, self.counts)] if plan.threads > 1 else []
        for number, schedule in enumerate(plan.schedules):
            parallel = parallelize(schedule.body, machine, plan.threads)
            parts += [self._loop(number, schedule, parallel, t) for t in range(plan.threads)]
        kernels = [f"define internal {name}{rest}" for rest, name in self._functions.items()]
        self.text = "\n".join([*self._declarations, *kernels, *parts])
        self.arena_size = self.clocks + 8 * len(self.timed)

    def _define(self, result: str, name: str, arguments: str, body: str) -> str:
        text = f"({arguments}) nounwind {body}"
        return self._functions.setdefault(text, f"{result} @{name}{len(self._functions)}")

    def _loop(
        self, number: int, schedule: KernelSchedule, parallel: list[ParallelKernel], thread: int
    ) -> str:
        function = IRFunction(self._machine, self._declarations)
        for kernel in schedule.setup if thread == 0 else ():
            self._call(function, kernel, thread)
        count = len(schedule.feeds) + len(schedule.outputs)
        arrays = [
            function.emit(f"load ptr, ptr {function.advance('%arrays', 8 * place)}")
            for place in range(count)
        ]
        body = self._step(parallel, thread)

        def step(counter: Count) -> None:
            for feed, data in zip(schedule.feeds, arrays, strict=False):
                if self._batched:
                    self._take_rows(function, feed, data, counter, thread)
                elif thread == self._threads - 1:
                    _take_whole(function, feed, data)
            failed = function.emit(f"call {body}(ptr %arena, ptr %host)")
            function.return_if(failed, f"i64 {counter.variables[0]}")
            outputs = zip(schedule.outputs, arrays[len(schedule.feeds) :], strict=True)
            for output, space in outputs if thread == 0 else ():
                size = _bytes(output)
                place = function.advance(space, function.integer([counter], [size]))
                _copy(function, place, function.advance("%arena", buffer_of(output).offset), size)

        function.each("%steps", 1, step)
        name = f"@loop{number}_{thread}"
        arguments = "ptr %arena, i64 %steps, ptr %rows, ptr %arrays, ptr %host"
        return f"define i64 {name}({arguments}) nounwind {function.text('i64 %steps')}"

    def _take_rows(
        self, function: IRFunction, feed: Access, data: str, step: Count, thread: int
    ) -> None:
        batch = feed.shape[0]
        size = _bytes(feed) // batch
        start, stop = (batch * t // self._threads for t in (thread, thread + 1))

        def row(counter: Count, ahead: int) -> str:
            place = function.integer([step, counter], [batch, 1], ahead)
            number = function.emit(f"load i64, ptr {function.advance('%rows', place, 8)}")
            return function.advance(data, function.emit(f"mul i64 {number}, {size}"))

        def take(counter: Count) -> None:
            if buffer_of(feed).borrowed:
                return _borrow(function, buffer_of(feed).offset, row(counter, 0), size)
            if size >= LINE:
                later = row(counter, AHEAD)
                for offset in range(0, min(size, 8 * LINE), LINE):
                    function.prefetch(function.advance(later, offset))
            place = function.integer([counter], [size], buffer_of(feed).offset)
            _copy(function, function.advance("%arena", place), row(counter, 0), size)

        if size:
            function.each(stop - start, 1, lambda counter: take(counter.plus(start)))

    def _step(self, parallel: Sequence[ParallelKernel], thread: int) -> str:
        """A function that runs this thread's pieces in turn, and tells whether the step failed."""
        if len(parallel) <= _LONGEST:
            return self._stretch(parallel, thread)
        function = IRFunction(self._machine, self._declarations)
        for start in range(0, len(parallel), _LONGEST):
            stretch = self._stretch(parallel[start : start + _LONGEST], thread)
            function.return_if(function.emit(f"call {stretch}(ptr %arena, ptr %host)"), "i1 true")
        return self._define("i1", "step", "ptr %arena, ptr %host", function.text("i1 false"))

    def _stretch(self, parallel: Sequence[ParallelKernel], thread: int) -> str:
        function = IRFunction(self._machine, self._declarations)
        flag = function.advance("%arena", FLAG)

        def stop_if(condition: str) -> None:
            function.return_if(function.emit(condition), "i1 true")

        def stop_if_failed() -> None:
            stop_if(f"icmp ne i8 {function.emit(f'load i8, ptr {flag}')}, 0")

        def wait() -> None:
            if self._threads > 1:
                stop_if(f"call i1 @wait(ptr %arena, i64 {thread})")

        wait()
        unchecked = False
        for kernel, pieces, waits in parallel:
            start = self._now(function) if self._timed and thread == 0 else None
            if waits:
                wait()
            if thread >= len(pieces):
                continue
            hosted = kernel.head.form is Form.HOST
            if unchecked and (hosted or any(statement.commits for statement in kernel.statements)):
                stop_if_failed()
                unchecked = False
            if hosted:
                # An exception leaves a callback's result undefined, so it answers in memory.
                unfinished = function.advance("%arena", UNFINISHED)
                function.lines.append(f"store i8 1, ptr {unfinished}")
                function.lines.append(f"call void %host(i32 {len(self.hosted)})")
                answer = function.emit(f"load i8, ptr {unfinished}")
                function.lines.append(f"store i8 {answer}, ptr {flag}")
                stop_if_failed()
                self.hosted.append(kernel.head)
            else:
                self._call(function, pieces[thread], thread)
                unchecked |= any(statement.can_fail for statement in kernel.statements)
            if start is not None:
                place = function.advance("%arena", self.clocks + 8 * len(self.timed))
                function.store(function.load(place, int64, 1) + self._now(function) - start, place)
                self.timed.append(kernel)
        if unchecked:
            stop_if_failed()
        wait()
        return self._define("i1", "step", "ptr %arena, ptr %host", function.text("i1 false"))

    def _now(self, function: IRFunction) -> Vector:
        counter = "cycle" if self._machine.triple.startswith("x86") else "steady"
        return function.spread(function.call("i64", f"llvm.read{counter}counter"), int64, 1)

    def _call(self, caller: IRFunction, kernel: Kernel, thread: int) -> None:
        given = kernel, self._machine, self._declarations
        kind = _WRITERS.get(kernel.head.form, KernelWriter)
        writer = BlockWriter(*given, self._panels[thread]) if kernel.blocks else kind(*given)
        if (name := self._kernels.get(writer.key)) is None:
            writer.write()
            parameters = [f"ptr %p{place}" for place in range(len(writer.pointers))]
            parameters += [f"i64 %n{place}" for place in range(len(writer.numbers))]
            name = self._define("void", "kernel", ", ".join(parameters), writer.function.text())
            self._kernels[writer.key] = name
        places = [_locate(caller, pointer) for pointer in writer.pointers]
        arguments = [f"ptr {place}" for place in places] + [f"i64 {n}" for n in writer.numbers]
        caller.lines.append(f"call {name}({', '.join(arguments)})")


def _locate(function: IRFunction, pointer: Pointer) -> str:
    buffer, offset = pointer
    start = "%arena"
    if buffer is not None and buffer.borrowed:
        start = function.emit(f"load ptr, ptr {function.advance(start, buffer.offset)}")
    elif buffer is not None:
        offset += buffer.offset
    return function.emit(f"getelementptr i8, ptr {start}, i64 {offset}")


def _take_whole(function: IRFunction, feed: Access, data: str) -> None:
    buffer, size = buffer_of(feed), _bytes(feed)
    if buffer.borrowed:
        _borrow(function, buffer.offset, data, size)
    elif size:
        _copy(function, function.advance("%arena", buffer.offset), data, size)


def _borrow(function: IRFunction, offset: int, row: str, size: int) -> None:
    """Leave the address of `row` at `offset` in the arena.

    A last vector may reach past the row. If that could be another page, the row is copied.
    """
    last = function.emit(f"ptrtoint ptr {function.advance(row, size - 1)} to i64")
    in_page = function.emit(f"and i64 {last}, {_PAGE - 1}")
    safe = function.emit(f"icmp ult i64 {in_page}, {_PAGE - SLACK}")
    space = function.advance("%arena", offset + LINE)
    _copy(function, space, row, function.emit(f"select i1 {safe}, i64 0, i64 {size}"))
    address = function.emit(f"select i1 {safe}, ptr {row}, ptr {space}")
    function.lines.append(f"store ptr {address}, ptr {function.advance('%arena', offset)}")


def _bytes(access: Access) -> int:
    return math.prod(access.shape) * access.dtype.itemsize


def _copy(function: IRFunction, target: str, source: str, size: int | str) -> None:
    short = isinstance(size, int) and size <= 16 * LINE
    name = "llvm.memcpy.inline.p0.p0.i64" if short else "llvm.memcpy.p0.p0.i64"
    function.call("void", name, f"ptr {target}", f"ptr {source}", f"i64 {size}", "i1 false")
