"""A whole program in LLVM's language: its kernels, and for each graph a loop that calls them.

The function `loop<n>_<thread>(arena, steps, rows, arrays, host)` returns how many steps
succeeded. `arrays` points to the data of each feed and then to the space for each output. `rows`
lists the rows of the data to take, batch after batch, if the feeds are batches. `host(n)` has NumPy
compute statement n. Only the first thread runs what can fail.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from nbtensor.compiler.backends.llvm.blocks import BlockWriter, panel_size
from nbtensor.compiler.backends.llvm.clock import now
from nbtensor.compiler.backends.llvm.folds import FoldWriter
from nbtensor.compiler.backends.llvm.ir import Count, IRFunction
from nbtensor.compiler.backends.llvm.kernels import (
    FLAG,
    UNFINISHED,
    KernelWriter,
    Pointer,
    TransposeWriter,
)
from nbtensor.compiler.backends.llvm.winograd import WinogradWriter
from nbtensor.compiler.backends.llvm.workers import barrier
from nbtensor.compiler.ir import (
    Access,
    Form,
    Kernel,
    Statement,
    buffer_of,
    with_counts,
)
from nbtensor.compiler.passes.memory import LINE, SLACK
from nbtensor.compiler.passes.threads import ParallelKernel, parallelize
from nbtensor.compiler.passes.vectors import kernel_cycles
from nbtensor.compiler.plan import KernelSchedule, Plan
from nbtensor.graph.dtypes import int64
from nbtensor.native import Machine

AHEAD = 8  # rows of a cache line or more are asked for this early, so `rows` must run that far on
POLL = -1  # in place of a statement's number: fail if an interrupt is waiting
_CYCLES_BETWEEN_POLLS = 10**7
_LONGEST = 128  # calls in one function: the time to compile it grows faster than its length
_MINOR_SHARE, _LONG_STEP = 0.004, 10**7  # of the cycles in a step that has at least so many
_PAGE = 4096  # bytes in the smallest page of any system
_WRITERS = {Form.FOLD: FoldWriter, Form.TRANSPOSE: TransposeWriter}


class _Place(NamedTuple):
    """Where some kernels run."""

    thread: int
    depth: int  # how many counted loops lie around them
    with_others: bool  # other threads go through the same kernels
    in_step: bool = False  # and need not wait for each other before the first

    @property
    def arguments(self) -> str:
        return ", ".join(["ptr %arena, ptr %host", *(f"i64 %turn{n}" for n in range(self.depth))])


class LlvmModule:
    """After the plan's buffers: the threads' panels and counts and, if `timed`, kernels' ticks."""

    def __init__(self, plan: Plan, machine: Machine, timed: bool = False) -> None:
        self._machine, self._threads, self._batched = machine, plan.threads, plan.batched
        shared_out = [parallelize(s.body, machine, plan.threads) for s in plan.schedules]
        pieces = [kernel for s in plan.schedules for kernel in s.setup]
        pieces += [piece for parallel in shared_out for piece in _each_piece(parallel)]
        panel = max((panel_size(piece, machine) for piece in pieces), default=0)
        self._panels = [plan.arena_size + thread * panel for thread in range(plan.threads)]
        self.counts = plan.arena_size + plan.threads * panel
        self.clocks = self.counts + plan.threads * LINE
        self._timed = timed
        self._minor = _minor_kernels(plan, machine)
        self._declarations: dict[str, None] = {}
        self._functions: dict[str, str] = {}  # the name of each, by its arguments and its body
        self._kernels: dict[Hashable, str] = {}
        self.hosted: list[Statement] = []
        self.polls = False  # it calls `host(POLL)`
        self.timed: list[Kernel] = []
        parts = [barrier(machine, plan.threads, self.counts)] if plan.threads > 1 else []
        for number, (schedule, parallel) in enumerate(zip(plan.schedules, shared_out, strict=True)):
            parts += [self._loop(number, schedule, parallel, t) for t in range(plan.threads)]
        kernels = [f"define internal {name}{rest}" for rest, name in self._functions.items()]
        self.text = "\n".join([*self._declarations, *kernels, *parts])
        self.arena_size = self.clocks + 8 * len(self.timed)

    def _define(
        self, result: str, name: str, arguments: str, body: str, minor: bool = False
    ) -> str:
        text = f"({arguments}) nounwind {'noinline optnone ' * minor}{body}"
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
        spaces, overwritten = arrays[len(schedule.feeds) :], {*schedule.feeds} & {*schedule.outputs}
        body = self._step(parallel, _Place(thread, 0, self._threads > 1))

        def step(counter: Count) -> None:
            places = {
                output: function.advance(space, function.integer([counter], [_bytes(output)]))
                for output, space in zip(schedule.outputs, spaces, strict=True)
                if thread == 0
            }
            for feed, data in zip(schedule.feeds, arrays, strict=False):
                if self._batched:
                    self._take_rows(function, feed, data, counter, thread)
                elif feed in places:
                    _take_overwritten(function, feed, data, places[feed])
                elif thread == self._threads - 1 and feed not in overwritten:
                    _take_whole(function, feed, data)
            for output, place in places.items():
                if buffer_of(output).borrowed and output not in overwritten:
                    _borrow(function, output, place, _bytes(output))
            failed = function.emit(f"call {body}(ptr %arena, ptr %host)")
            function.return_if(failed, f"i64 {counter.variables[0]}")
            for output, place in places.items():
                _hand_back(function, output, place)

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
                return _borrow(function, feed, row(counter, 0), size)
            if size >= LINE:
                later = row(counter, AHEAD)
                for offset in range(0, min(size, 8 * LINE), LINE):
                    function.prefetch(function.advance(later, offset))
            place = function.integer([counter], [size], buffer_of(feed).offset)
            _copy(function, function.advance("%arena", place), row(counter, 0), size)

        if size:
            function.each(stop - start, 1, lambda counter: take(counter.plus(start)))

    def _step(self, parallel: Sequence[ParallelKernel], place: _Place) -> str:
        """A function that runs this thread's pieces in turn, and tells whether the step failed."""
        if len(parallel) <= _LONGEST:
            return self._stretch(parallel, place)
        function = IRFunction(self._machine, self._declarations)
        for start in range(0, len(parallel), _LONGEST):
            stretch = self._stretch(parallel[start : start + _LONGEST], place)
            function.return_if(function.emit(f"call {stretch}({place.arguments})"), "i1 true")
        return self._define("i1", "step", place.arguments, function.text("i1 false"))

    def _stretch(self, parallel: Sequence[ParallelKernel], place: _Place) -> str:
        function, thread = IRFunction(self._machine, self._declarations), place.thread
        flag = function.advance("%arena", FLAG)

        def stop_if_failed() -> None:
            function.return_if(function.is_set(flag), "i1 true")

        def wait() -> None:
            if place.with_others:
                function.return_if(
                    function.emit(f"call i1 @wait(ptr %arena, i64 {thread})"), "i1 true"
                )

        if not place.in_step:
            wait()
        unchecked = False
        for each in parallel:
            kernel, pieces = each.kernel, each.pieces
            is_timed = self._timed and thread == 0 and not kernel.bodies
            start = now(function) if is_timed else None
            if each.waits:
                wait()
            if thread >= len(pieces):
                continue
            hosted = kernel.head.form is Form.HOST
            if unchecked and (hosted or kernel.bodies or any(s.commits for s in kernel.statements)):
                stop_if_failed()
                unchecked = False
            if kernel.bodies:
                self._control(function, each, place)
            elif hosted:
                _call_host(function, len(self.hosted))
                self.hosted.append(kernel.head)
            else:
                self._call(function, pieces[thread], thread)
                unchecked |= any(statement.can_fail for statement in kernel.statements)
            if start is not None:
                clock = function.advance("%arena", self.clocks + 8 * len(self.timed))
                function.store(function.load(clock, int64, 1) + now(function) - start, clock)
                self.timed.append(kernel)
        if unchecked:
            stop_if_failed()
        wait()
        return self._define("i1", "step", place.arguments, function.text("i1 false"))

    def _control(self, function: IRFunction, parallel: ParallelKernel, place: _Place) -> None:
        """A loop or a branch. Each body is a function like that of a step."""
        head, is_counted = parallel.kernel.head, parallel.kernel.head.form is Form.LOOP
        # A body with a flag starts with a wait, so that all have read it before it can change.
        inner = _Place(place.thread, place.depth + is_counted, len(parallel.pieces) > 1, is_counted)
        bodies = [self._step(body, inner) for body in parallel.bodies]

        def run(body: str, *turn: str) -> None:
            arguments = ", ".join([place.arguments, *(f"i64 {number}" for number in turn)])
            function.return_if(function.emit(f"call {body}({arguments})"), "i1 true")

        if is_counted:
            return function.each(
                head.detail, 1, lambda t: run(bodies[0], function.integer([t], [1]))
            )
        flag = function.advance("%arena", buffer_of(head.operands[0]).offset)
        if head.form is Form.BRANCH:
            first, second = (body.replace("i1", "ptr", 1) for body in bodies)
            return run(
                "i1 " + function.emit(f"select i1 {function.is_set(flag)}, {first}, {second}")
            )
        cycles = sum(
            n * (kernel_cycles(k, self._machine) + 10)
            for k, n in with_counts(parallel.kernel.bodies[0])
        )
        period = 2 ** int(_CYCLES_BETWEEN_POLLS / (cycles + 10)).bit_length()

        def turn(number: str) -> None:
            run(bodies[0])
            if place.thread == 0:
                run(self._poll(period, place), number)

        function.while_(flag, turn)

    def _poll(self, period: int, place: _Place) -> str:
        """A function that now and then lets Python see Ctrl-C, as a loop may never end."""
        function, self.polls = IRFunction(self._machine, self._declarations), True
        rest = function.emit(f"and i64 %number, {period - 1}")
        function.return_if(function.emit(f"icmp ne i64 {rest}, {period - 1}"), "i1 false")
        _call_host(function, POLL)
        return self._define(
            "i1", "poll", f"{place.arguments}, i64 %number", function.text("i1 false")
        )

    def _call(self, caller: IRFunction, kernel: Kernel, thread: int) -> None:
        given = kernel, self._machine, self._declarations
        kind = _WRITERS.get(kernel.head.form, KernelWriter)
        in_panel = WinogradWriter if kernel.winograd else BlockWriter if kernel.blocks else None
        writer = in_panel(*given, self._panels[thread]) if in_panel else kind(*given)
        minor = kernel in self._minor
        if (name := self._kernels.get((writer.key, minor))) is None:
            writer.write()
            parameters = [f"ptr %p{place}" for place in range(len(writer.pointers))]
            parameters += [f"i64 %n{place}" for place in range(len(writer.numbers))]
            name = self._define(
                "void", "kernel", ", ".join(parameters), writer.function.text(), minor
            )
            self._kernels[writer.key, minor] = name
        places = [_locate(caller, pointer) for pointer in writer.pointers]
        arguments = [f"ptr {place}" for place in places] + [f"i64 {n}" for n in writer.numbers]
        caller.lines.append(f"call {name}({', '.join(arguments)})")


def _minor_kernels(plan: Plan, machine: Machine) -> set[Kernel]:
    """The smallest of a long step, up to a sliver of its time. They are compiled the quick way."""
    minor = set()
    for schedule in plan.schedules:
        kernels = with_counts(schedule.setup + schedule.body)
        cycles = {k: n * (kernel_cycles(k, machine) + 20) for k, n in kernels if not k.bodies}
        total = sum(cycles.values())
        left = _MINOR_SHARE * total / plan.threads if total >= _LONG_STEP else 0
        for kernel in sorted(cycles, key=cycles.__getitem__):
            if (left := left - cycles[kernel]) > 0:
                minor.add(kernel)
    return minor


def _each_piece(parallel: Sequence[ParallelKernel]) -> Iterator[Kernel]:
    for each in parallel:
        yield from each.pieces
        for body in each.bodies:
            yield from _each_piece(body)


def _call_host(function: IRFunction, number: int) -> None:
    """An exception leaves a callback's result undefined, so it answers in memory."""
    flag, unfinished = (function.advance("%arena", offset) for offset in (FLAG, UNFINISHED))
    function.lines += [f"store i8 1, ptr {unfinished}", f"call void %host(i32 {number})"]
    function.lines.append(f"store i8 {function.emit(f'load i8, ptr {unfinished}')}, ptr {flag}")
    function.return_if(function.is_set(flag), "i1 true")


def _locate(function: IRFunction, pointer: Pointer) -> str:
    buffer, offset, strides = pointer
    start = "%arena"
    if buffer is not None and buffer.borrowed:
        start = function.emit(f"load ptr, ptr {function.advance(start, buffer.offset)}")
    elif buffer is not None:
        offset += buffer.offset
    for depth, stride in strides:
        start = function.advance(start, function.once(f"mul i64 %turn{depth}, {stride}"))
    return function.emit(f"getelementptr i8, ptr {start}, i64 {offset}")


def _take_whole(function: IRFunction, feed: Access, data: str) -> None:
    buffer, size = buffer_of(feed), _bytes(feed)
    if buffer.borrowed:
        _borrow(function, feed, data, size)
    elif size:
        _copy(function, function.advance("%arena", buffer.offset), data, size)


def _take_overwritten(function: IRFunction, feed: Access, data: str, place: str) -> None:
    """Kernels turn this feed into the output at `place`, which is usually the same array."""
    if buffer_of(feed).borrowed:
        _copy_if_apart(function, place, data, _bytes(feed))
        data = place
    _take_whole(function, feed, data)


def _borrow(function: IRFunction, array: Access, row: str, size: int) -> None:
    """Leave the address of `row` in the array's place in the arena.

    A last vector may reach past the row. If that could be another page, the row is copied.
    """
    buffer, address = buffer_of(array), row
    if buffer.overrun:
        last = function.emit(f"ptrtoint ptr {function.advance(row, size - 1)} to i64")
        in_page = function.emit(f"and i64 {last}, {_PAGE - 1}")
        safe = function.emit(f"icmp ult i64 {in_page}, {_PAGE - SLACK}")
        space = function.advance("%arena", buffer.offset + LINE)
        address = function.emit(f"select i1 {safe}, ptr {row}, ptr {space}")
        _copy_if_apart(function, address, row, size)
    function.lines.append(f"store ptr {address}, ptr {function.advance('%arena', buffer.offset)}")


def _hand_back(function: IRFunction, output: Access, place: str) -> None:
    buffer = buffer_of(output)
    if not buffer.borrowed:
        _copy(function, place, function.advance("%arena", buffer.offset), _bytes(output))
    elif buffer.overrun:
        _copy_if_apart(function, place, _locate(function, Pointer(buffer, 0)), _bytes(output))


def _copy_if_apart(function: IRFunction, target: str, source: str, size: int) -> None:
    is_same = function.emit(f"icmp eq ptr {target}, {source}")
    _copy(function, target, source, function.emit(f"select i1 {is_same}, i64 0, i64 {size}"))


def _bytes(access: Access) -> int:
    return math.prod(access.shape) * access.dtype.itemsize


def _copy(function: IRFunction, target: str, source: str, size: int | str) -> None:
    short = isinstance(size, int) and size <= 16 * LINE
    name = "llvm.memcpy.inline.p0.p0.i64" if short else "llvm.memcpy.p0.p0.i64"
    function.call("void", name, f"ptr {target}", f"ptr {source}", f"i64 {size}", "i1 false")
