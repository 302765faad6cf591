"""A whole program in LLVM's language: its kernels, and for each graph a loop that calls them.

The function `loop<n>_<thread>(arena, steps, rows, arrays, host)` returns how many steps
succeeded. `arrays` points to the data of each feed and then to the space for each output. `rows`
lists the rows of the data to take, batch after batch, if the feeds are batches. `host(n)` has NumPy
compute statement n.

All threads run the same code, so it takes no longer to compile for many than for two. Each works
out from its own number where its pieces lie. If fewer threads run than there are pieces, they take
several each.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import product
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
from nbtensor.compiler.backends.llvm.workers import RUNNING, barrier
from nbtensor.compiler.ir import (
    Access,
    Form,
    Kernel,
    Statement,
    buffer_of,
    each_kernel,
    row_major,
    with_counts,
)
from nbtensor.compiler.passes.cuts import Cuts, count_pieces, piece
from nbtensor.compiler.passes.memory import LINE, SLACK
from nbtensor.compiler.passes.threads import ParallelKernel, needs_checks, parallelize
from nbtensor.compiler.passes.vectors import kernel_cycles
from nbtensor.compiler.plan import KernelSchedule, Plan
from nbtensor.graph.dtypes import int64
from nbtensor.native import Machine

AHEAD = 8  # rows of a cache line or more are asked for this early, so `rows` must run that far on
PREPARED = 2  # the offset of the byte that is set while the set-up need not be run again
POLL = -1  # in place of a statement's number: fail if an interrupt is waiting
_CYCLES_BETWEEN_POLLS = 10**7
_LONGEST = 128  # calls in one function: the time to compile it grows faster than its length
_MINOR_SHARE, _LONG_STEP = 0.004, 10**7  # of the cycles in a step that has at least so many
_PAGE = 4096  # bytes in the smallest page of any system
_WORTH_SHARING = 2**15  # bytes in a copy
_ARGUMENTS = "ptr %arena, i64 %steps, ptr %rows, ptr %arrays, ptr %host"
_WRITERS = {Form.FOLD: FoldWriter, Form.TRANSPOSE: TransposeWriter}


class _Place(NamedTuple):
    """Where some kernels run."""

    depth: int  # how many counted loops lie around them
    with_others: bool  # all threads go through them, and not only the first
    timed: bool

    @property
    def arguments(self) -> str:
        turns = (f"i64 %turn{n}" for n in range(self.depth))
        return ", ".join(["ptr %arena, ptr %host, i64 %thread", *turns])


class LlvmModule:
    """After the plan's buffers: the threads' panels and counts and, if `timed`, kernels' ticks.

    The ticks have a row for each piece, and a column for each kernel in `timed`.
    """

    def __init__(self, plan: Plan, machine: Machine, timed: bool = False) -> None:
        self._machine, self._threads, self._batched = machine, plan.threads, plan.batched
        self._keeps_setup = plan.keeps_setup
        shared_out = [
            [parallelize(kernels, machine, plan.threads) for kernels in (s.setup, s.body)]
            for s in plan.schedules
        ]
        pieces = (k for both in shared_out for parallel in both for k in _with_panels(parallel))
        self._panels = plan.arena_size
        self._panel_size = max((panel_size(kernel, machine) for kernel in pieces), default=0)
        self.counts = self._panels + plan.threads * self._panel_size
        self.clocks = self.counts + plan.threads * LINE
        self._row_of_ticks = 8 * timed * sum(len(each_kernel(s.body)) for s in plan.schedules)
        self.arena_size = self.clocks + plan.threads * self._row_of_ticks
        self._minor = _minor_kernels(plan, machine)
        self._declarations: dict[str, None] = {}
        self._functions: dict[str, str] = {}  # the name of each, by its arguments and its body
        self._kernels: dict[Hashable, str] = {}
        self.hosted: list[Statement] = []
        self.polls = False  # it calls `host(POLL)`
        self.timed: list[Kernel] = []
        parts = [barrier(machine, self.counts)] if plan.threads > 1 else []
        for number, (schedule, both) in enumerate(zip(plan.schedules, shared_out, strict=True)):
            parts += self._entries(number, self._loop(schedule, *both))
        kernels = [f"define internal {name}{rest}" for rest, name in self._functions.items()]
        self.text = "\n".join([*self._declarations, *kernels, *parts])

    def _define(
        self, result: str, name: str, arguments: str, body: str, minor: bool = False
    ) -> str:
        text = f"({arguments}) nounwind {'noinline optnone ' * minor}{body}"
        return self._functions.setdefault(text, f"{result} @{name}{len(self._functions)}")

    def _entries(self, number: int, loop: str) -> Iterator[str]:
        for thread in range(self._threads):
            function = IRFunction(self._machine, self._declarations)
            done = function.emit(f"call {loop}({_ARGUMENTS}, i64 {thread})")
            body = function.text(f"i64 {done}")
            yield f"define i64 @loop{number}_{thread}({_ARGUMENTS}) nounwind {body}"

    def _loop(
        self, schedule: KernelSchedule, setup: list[ParallelKernel], body: list[ParallelKernel]
    ) -> str:
        function = IRFunction(self._machine, self._declarations)
        place = _Place(0, self._threads > 1, timed=False)
        set_up = f"call {self._step(setup, place)}({place.arguments})" if setup else None
        steady = [feed for feed in schedule.feeds if buffer_of(feed).steady]
        count = len(schedule.feeds) + len(schedule.outputs)
        arrays = [
            function.emit(f"load ptr, ptr {function.advance('%arrays', 8 * n)}")
            for n in range(count)
        ]
        spaces, overwritten = arrays[len(schedule.feeds) :], {*schedule.feeds} & {*schedule.outputs}
        kernels = self._step(body, place._replace(timed=self._row_of_ticks > 0))
        prepared = function.advance("%arena", PREPARED)

        def prepare() -> None:
            for feed, data in zip(schedule.feeds, arrays, strict=False):
                if feed in steady:
                    self._take_whole(function, feed, data, None)
            if steady:
                _wait(function, place, "i64 0")
            if set_up:
                function.emit(set_up)

        if self._keeps_setup:
            function.if_(function.emit(f"xor i1 {function.is_set(prepared)}, true"), prepare)
        else:
            prepare()

        def step(counter: Count) -> None:
            stop = f"i64 {counter.variables[0]}"
            targets = {
                output: function.advance(space, function.integer([counter], [_bytes(output)]))
                for output, space in zip(schedule.outputs, spaces, strict=True)
            }
            for feed, data in zip(schedule.feeds, arrays, strict=False):
                if self._batched:
                    self._take_rows(function, feed, data, counter)
                elif feed not in steady:
                    self._take_whole(function, feed, data, targets.get(feed))
            for output, target in targets.items():
                if buffer_of(output).borrowed and output not in overwritten:
                    self._first_alone(
                        function, partial(_borrow, function, output, target, _bytes(output))
                    )
            _wait(function, place, stop)
            function.return_if(function.emit(f"call {kernels}({place.arguments})"), stop)
            _wait(function, place, stop)
            for output, target in targets.items():
                self._hand_back(function, output, target)

        function.each("%steps", 1, step)
        _wait(function, place, "i64 %steps")  # or the first thread's return would stop the others
        if self._keeps_setup:
            self._first_alone(
                function, partial(function.lines.append, f"store i8 1, ptr {prepared}")
            )
        return self._define(
            "i64", "loop", f"{_ARGUMENTS}, i64 %thread", function.text("i64 %steps")
        )

    def _first_alone(self, function: IRFunction, body: Callable[[], object]) -> None:
        if self._threads == 1:
            body()
        else:
            function.if_(function.once("icmp eq i64 %thread, 0"), body)

    def _own_part(self, function: IRFunction, total: int) -> tuple[str, str]:
        """The start and the length of this thread's part of so many things."""
        running = _running(function)
        before = function.once(f"mul i64 %thread, {total}")
        start = function.once(f"udiv i64 {before}, {running}")
        stop = function.once(f"udiv i64 {function.once(f'add i64 {before}, {total}')}, {running}")
        return start, function.once(f"sub i64 {stop}, {start}")

    def _copy(self, function: IRFunction, target: str, source: str, size: int) -> None:
        if self._threads == 1 or size < _WORTH_SHARING:
            return self._first_alone(function, partial(_copy, function, target, source, size))
        start, length = self._own_part(function, size)
        _copy(function, function.advance(target, start), function.advance(source, start), length)

    def _take_whole(
        self, function: IRFunction, feed: Access, data: str, target: str | None
    ) -> None:
        """Kernels may turn the feed into an output at `target`, which is usually the same array."""
        buffer, size = buffer_of(feed), _bytes(feed)

        def borrow() -> None:
            if target:
                _copy_if_apart(function, target, data, size)
            _borrow(function, feed, target or data, size)

        if buffer.borrowed:
            self._first_alone(function, borrow)
        elif size:
            self._copy(function, function.advance("%arena", buffer.offset), data, size)

    def _hand_back(self, function: IRFunction, output: Access, target: str) -> None:
        buffer, size = buffer_of(output), _bytes(output)
        if not buffer.borrowed:
            self._copy(function, target, function.advance("%arena", buffer.offset), size)
        elif buffer.overrun:
            source = _locate(function, Pointer(buffer, 0))
            self._first_alone(function, partial(_copy_if_apart, function, target, source, size))

    def _take_rows(self, function: IRFunction, feed: Access, data: str, step: Count) -> None:
        batch = feed.shape[0]
        size = _bytes(feed) // batch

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

        if size and self._threads == 1:
            function.each(batch, 1, take)
        elif size:
            start, length = self._own_part(function, batch)
            function.if_(
                function.once(f"icmp ne i64 {length}, 0"),
                lambda: function.each(length, 1, lambda i: take(i.plus(Count((start,))))),
            )

    def _step(self, parallel: Sequence[ParallelKernel], place: _Place) -> str:
        """A function that runs a thread's pieces in turn, and tells whether the step failed."""
        if len(parallel) <= _LONGEST:
            return self._stretch(parallel, place)
        function = IRFunction(self._machine, self._declarations)
        for start in range(0, len(parallel), _LONGEST):
            stretch = self._stretch(parallel[start : start + _LONGEST], place)
            function.return_if(function.emit(f"call {stretch}({place.arguments})"), "i1 true")
        return self._define("i1", "step", place.arguments, function.text("i1 false"))

    def _stretch(self, parallel: Sequence[ParallelKernel], place: _Place) -> str:
        function = IRFunction(self._machine, self._declarations)
        flag, unchecked = function.advance("%arena", FLAG), False
        for each in parallel:
            if each.waits:  # which also looks at the flag
                _wait(function, place)
                unchecked = False
            elif unchecked and needs_checks(each.kernel):
                function.return_if(function.is_set(flag), "i1 true")
                unchecked = False
            run = partial(self._control if each.bodies else self._call, function, each, place)
            if place.with_others and not each.is_shared:
                self._first_alone(function, run)
            elif each.thread:
                runner = function.once(f"urem i64 {each.thread}, {_running(function)}")
                function.if_(function.once(f"icmp eq i64 %thread, {runner}"), run)
            else:
                run()
            if not each.bodies:
                unchecked |= any(statement.can_fail for statement in each.kernel.statements)
        if unchecked:
            function.return_if(function.is_set(flag), "i1 true")
        return self._define("i1", "step", place.arguments, function.text("i1 false"))

    def _control(self, function: IRFunction, parallel: ParallelKernel, place: _Place) -> None:
        """A loop or a branch. Each body is a function like that of a step."""
        head, is_counted = parallel.kernel.head, parallel.kernel.head.form is Form.LOOP
        inner = _Place(place.depth + is_counted, parallel.is_shared, place.timed)
        bodies = [self._step(body, inner) for body in parallel.bodies]

        def run(body: str, *turn: str) -> None:
            arguments = ", ".join([place.arguments, *(f"i64 {number}" for number in turn)])
            function.return_if(function.emit(f"call {body}({arguments})"), "i1 true")

        def run_on_flag(body: str) -> None:
            _wait(function, inner)  # so that all have read the flag before it can change
            run(body)
            _wait(function, inner)

        if is_counted:
            function.each(head.detail, 1, lambda t: run(bodies[0], function.integer([t], [1])))
            return _wait(function, inner)
        flag = function.advance("%arena", buffer_of(head.operands[0]).offset)
        if head.form is Form.BRANCH:
            first, second = (body.replace("i1", "ptr", 1) for body in bodies)
            return run_on_flag(
                "i1 " + function.emit(f"select i1 {function.is_set(flag)}, {first}, {second}")
            )
        cycles = sum(
            n * (kernel_cycles(k, self._machine) + 10)
            for k, n in with_counts(parallel.kernel.bodies[0])
        )
        period = 2 ** int(_CYCLES_BETWEEN_POLLS / (cycles + 10)).bit_length()

        def turn(number: str) -> None:
            run_on_flag(bodies[0])
            self._first_alone(function, lambda: run(self._poll(period, place), number))

        function.while_(flag, turn)
        _wait(function, inner)

    def _poll(self, period: int, place: _Place) -> str:
        """A function that now and then lets Python see Ctrl-C, as a loop may never end."""
        function, self.polls = IRFunction(self._machine, self._declarations), True
        rest = function.emit(f"and i64 %number, {period - 1}")
        function.return_if(function.emit(f"icmp ne i64 {rest}, {period - 1}"), "i1 false")
        _call_host(function, POLL)
        return self._define(
            "i1", "poll", f"{place.arguments}, i64 %number", function.text("i1 false")
        )

    def _call(self, caller: IRFunction, parallel: ParallelKernel, place: _Place) -> None:
        kernel, clock = parallel.kernel, None
        if place.timed:
            row = self.clocks + parallel.thread * self._row_of_ticks
            clock = caller.advance("%arena", row + 8 * len(self.timed))
            self.timed.append(kernel)
        if kernel.head.form is Form.HOST:
            _timing(caller, clock, partial(_call_host, caller, len(self.hosted)))
            return self.hosted.append(kernel.head)
        writer, minor = self._writer(kernel), kernel in self._minor
        arguments = [f"ptr {_locate(caller, pointer)}" for pointer in writer.pointers]
        arguments += [f"i64 {number}" for number in writer.numbers]
        if not parallel.cuts:
            call = f"call {self._kernel(writer, minor)}({', '.join(arguments)})"
            return _timing(caller, clock, partial(caller.lines.append, call))
        key = writer.key, parallel.cuts, minor, place.timed, place.depth > 0
        if (name := self._kernels.get(key)) is None:
            name = self._kernels[key] = self._pieces(writer, parallel.cuts, minor, place)
        arguments += ["ptr %arena, i64 %thread", *([f"ptr {clock}"] if clock else [])]
        caller.lines.append(f"call {name}({', '.join(arguments)})")

    def _writer(self, kernel: Kernel) -> KernelWriter:
        given = kernel, self._machine, self._declarations
        kind = _WRITERS.get(kernel.head.form, KernelWriter)
        in_panel = WinogradWriter if kernel.winograd else BlockWriter if kernel.blocks else None
        return in_panel(*given, self._panels) if in_panel else kind(*given)

    def _kernel(self, writer: KernelWriter, minor: bool) -> str:
        if (name := self._kernels.get((writer.key, minor))) is None:
            writer.write()
            parameters = ", ".join(_parameters(writer))
            name = self._define("void", "kernel", parameters, writer.function.text(), minor)
            self._kernels[writer.key, minor] = name
        return name

    def _pieces(self, whole: KernelWriter, cuts: Cuts, minor: bool, place: _Place) -> str:
        """A function that takes the whole kernel's arguments, and runs a thread's pieces of it."""
        function = IRFunction(self._machine, self._declarations)
        parameters, strides = _parameters(whole), whole.strides()

        def one(counter: Count) -> None:
            number = function.emit(f"add i64 %thread, {counter.variables[0]}")
            indices = [
                function.emit(f"urem i64 {function.emit(f'udiv i64 {number}, {n}')}, {cut.pieces}")
                for cut, n in zip(cuts, row_major([cut.pieces for cut in cuts]), strict=True)
            ]

            def moved(parameter: str) -> str:
                kind, name = parameter.split()
                if name in strides:
                    steps = [strides[name][cut.axis] * cut.length for cut in cuts]
                    by = function.integer([Count((index,)) for index in indices], steps)
                else:  # the panel, or else the flag
                    is_panel = whole.pointers[int(name[2:])].offset == self._panels
                    by = function.integer([Count(("%thread",))], [self._panel_size * is_panel])
                if kind == "ptr":
                    return f"ptr {function.advance(name, by)}"
                return f"i64 {function.emit(f'add i64 {name}, {by}')}"

            # Only the last piece along an axis can have another length, and so other code.
            names = [
                self._kernel(self._writer(each), minor).removeprefix("void ")
                for each in _shapes(whole.kernel, cuts)
            ]
            for cut, index in reversed(list(zip(cuts, indices, strict=True))):
                if cut.last != cut.length:
                    is_last = function.emit(f"icmp eq i64 {index}, {cut.pieces - 1}")
                    names = [
                        function.emit(f"select i1 {is_last}, ptr {last}, ptr {usual}")
                        for usual, last in zip(names[::2], names[1::2], strict=True)
                    ]
            call = f"call void {names[0]}({', '.join(map(moved, parameters))})"
            clock = None
            if place.timed:
                row = function.integer([Count((number,))], [self._row_of_ticks])
                clock = function.advance("%clock", row)
            _timing(function, clock, partial(function.lines.append, call))

        left = function.emit(f"sub i64 {count_pieces(cuts)}, %thread")
        function.if_(
            function.emit(f"icmp sgt i64 {left}, 0"),
            lambda: function.each(left, _running(function), one),
        )
        arguments = [*parameters, "ptr %arena, i64 %thread", *["ptr %clock"] * place.timed]
        return self._define(
            "void", "pieces", ", ".join(arguments), function.text(), not place.depth
        )


def _parameters(writer: KernelWriter) -> list[str]:
    pointers = [f"ptr %p{place}" for place in range(len(writer.pointers))]
    return pointers + [f"i64 %n{place}" for place in range(len(writer.numbers))]


def _running(function: IRFunction) -> str:
    return function.once(f"load i64, ptr {function.advance('%arena', RUNNING)}")


def _wait(function: IRFunction, place: _Place, if_failed: str = "i1 true") -> None:
    if place.with_others:
        function.return_if(function.emit("call i1 @wait(ptr %arena, i64 %thread)"), if_failed)


def _timing(function: IRFunction, clock: str | None, body: Callable[[], object]) -> None:
    """Call body(), and add its ticks to those at `clock`, if there is one."""
    start = now(function) if clock else None
    body()
    if clock and start is not None:
        ticks = now(function) - start
        function.store(function.load(clock, int64, 1) + ticks, clock)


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


def _shapes(kernel: Kernel, cuts: Cuts) -> Iterator[Kernel]:
    """A piece of each shape."""
    for lengths in product(*(dict.fromkeys((cut.length, cut.last)) for cut in cuts)):
        yield piece(kernel, {cut.axis: n for cut, n in zip(cuts, lengths, strict=True)})


def _with_panels(parallel: Sequence[ParallelKernel]) -> Iterator[Kernel]:
    for each in parallel:
        if each.kernel.winograd or each.kernel.blocks:
            yield from _shapes(each.kernel, each.cuts)
        for body in each.bodies:
            yield from _with_panels(body)


def _call_host(function: IRFunction, number: int) -> None:
    """An exception leaves a callback's result undefined, so it answers in memory."""
    flag, unfinished = (function.advance("%arena", offset) for offset in (FLAG, UNFINISHED))
    function.lines += [f"store i8 1, ptr {unfinished}", f"call void %host(i32 {number})"]
    # Another thread may have set the flag meanwhile, so it is never cleared.
    function.if_(
        function.is_set(unfinished), lambda: function.lines.append(f"store i8 1, ptr {flag}")
    )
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


def _copy_if_apart(function: IRFunction, target: str, source: str, size: int) -> None:
    is_same = function.emit(f"icmp eq ptr {target}, {source}")
    _copy(function, target, source, function.emit(f"select i1 {is_same}, i64 0, i64 {size}"))


def _bytes(access: Access) -> int:
    return math.prod(access.shape) * access.dtype.itemsize


def _copy(function: IRFunction, target: str, source: str, size: int | str) -> None:
    short = isinstance(size, int) and size <= 16 * LINE
    name = "llvm.memcpy.inline.p0.p0.i64" if short else "llvm.memcpy.p0.p0.i64"
    function.call("void", name, f"ptr {target}", f"ptr {source}", f"i64 {size}", "i1 false")
