"""A whole program in LLVM's language: its kernels, and for each routine a loop that calls them.

The function `routine<n>(arena, steps, rows, arrays, host)` returns how many steps succeeded.
`arrays` points to the data of each feed and then to the room for each output. `rows` lists the rows
of the data to take, batch after batch. `host(n)` has NumPy compute statement n, and is 0 if it did.
"""

import math

from nbtensor.compiler.llvm.folds import FoldWriter
from nbtensor.compiler.llvm.ir import Count, Function, Vector
from nbtensor.compiler.llvm.kernels import FLAG, KernelWriter
from nbtensor.compiler.llvm.turns import TurnWriter
from nbtensor.compiler.loops import Access, Form, Kernel, Statement, buffer_of
from nbtensor.compiler.machine import Machine
from nbtensor.compiler.memory import LINE
from nbtensor.compiler.plan import Plan, Schedule
from nbtensor.graph.dtypes import int64

AHEAD = 8  # rows are asked for this much earlier than they are needed, so `rows` runs that far on
_WRITERS = {Form.FOLD: FoldWriter, Form.TURN: TurnWriter}


class Module:
    """With `clocks`, an offset in the arena, it adds up there the ticks that each kernel takes."""

    def __init__(self, plan: Plan, machine: Machine, clocks: int | None = None) -> None:
        self._machine, self._clocks = machine, clocks
        self.timed: list[Kernel] = []
        self._declarations: dict[str, None] = {}
        self._functions: dict[str, str] = {}  # the name of each, by its arguments and its body
        self.hosted: list[Statement] = []
        routines = [self._routine(n, schedule) for n, schedule in enumerate(plan.schedules)]
        kernels = [f"define internal {name}{rest}" for rest, name in self._functions.items()]
        self.text = "\n".join([*self._declarations, *kernels, *routines])

    def _define(self, result: str, name: str, arguments: str, body: str) -> str:
        text = f"({arguments}) nounwind {body}"
        return self._functions.setdefault(text, f"{result} @{name}{len(self._functions)}")

    def _routine(self, number: int, schedule: Schedule) -> str:
        function = Function(self._machine, self._declarations)
        function.lines.append(f"store i8 0, ptr {function.advance('%arena', FLAG)}")
        function.emit(f"call {self._sequence(schedule.setup)}(ptr %arena, ptr %host)")
        count = len(schedule.feeds) + len(schedule.outputs)
        arrays = [
            function.emit(f"load ptr, ptr {function.advance('%arrays', 8 * place)}")
            for place in range(count)
        ]
        body = self._sequence(schedule.body)

        def step(counter: Count) -> None:
            for feed, data in zip(schedule.feeds, arrays, strict=False):
                self._take_rows(function, feed, data, counter)
            failed = function.emit(f"call {body}(ptr %arena, ptr %host)")
            function.return_if(failed, f"i64 {counter.variables[0]}")
            for output, room in zip(schedule.outputs, arrays[len(schedule.feeds) :], strict=True):
                size = _bytes(output)
                place = function.advance(room, function.integer([counter], [size]))
                _copy(function, place, function.advance("%arena", buffer_of(output).offset), size)

        function.each("%steps", 1, step)
        arguments = "ptr %arena, i64 %steps, ptr %rows, ptr %arrays, ptr %host"
        return f"define i64 @routine{number}({arguments}) nounwind {function.text('i64 %steps')}"

    def _take_rows(self, function: Function, feed: Access, data: str, step: Count) -> None:
        batch = feed.shape[0]
        size = _bytes(feed) // batch

        def row(counter: Count, ahead: int) -> str:
            place = function.integer([step, counter], [batch, 1], ahead)
            number = function.emit(f"load i64, ptr {function.advance('%rows', place, 8)}")
            return function.advance(data, function.emit(f"mul i64 {number}, {size}"))

        def take(counter: Count) -> None:
            if size >= LINE:
                later = row(counter, AHEAD)
                for offset in range(0, min(size, 8 * LINE), LINE):
                    function.prefetch(function.advance(later, offset))
            place = function.integer([counter], [size], buffer_of(feed).offset)
            _copy(function, function.advance("%arena", place), row(counter, 0), size)

        if size:
            function.each(batch, 1, take)

    def _sequence(self, kernels: list[Kernel]) -> str:
        """A function that runs the kernels in turn, and tells whether one has failed."""
        function = Function(self._machine, self._declarations)
        unchecked = False

        def stop_if_failed() -> None:
            flag = function.emit(f"load i8, ptr {function.advance('%arena', FLAG)}")
            function.return_if(function.emit(f"icmp ne i8 {flag}, 0"), "i1 true")

        for kernel in kernels:
            hosted = kernel.head.form is Form.HOST
            if unchecked and (hosted or any(statement.commits for statement in kernel.statements)):
                stop_if_failed()
                unchecked = False
            start = self._now(function)
            if hosted:
                answer = function.emit(f"call i32 %host(i32 {len(self.hosted)})")
                function.return_if(function.emit(f"icmp ne i32 {answer}, 0"), "i1 true")
                self.hosted.append(kernel.head)
            else:
                self._call(function, kernel)
                unchecked |= any(statement.can_fail for statement in kernel.statements)
            if self._clocks is not None:
                place = function.advance("%arena", self._clocks + 8 * len(self.timed))
                ticks = function.load(place, int64, 1) + self._now(function) - start
                function.store(ticks, place)
                self.timed.append(kernel)
        if unchecked:
            stop_if_failed()
        return self._define("i1", "sequence", "ptr %arena, ptr %host", function.text("i1 false"))

    def _now(self, function: Function) -> Vector | None:
        if self._clocks is None:
            return None
        counter = "cycle" if self._machine.triple.startswith("x86") else "steady"
        return function.spread(function.call("i64", f"llvm.read{counter}counter"), int64, 1)

    def _call(self, caller: Function, kernel: Kernel) -> None:
        kind = _WRITERS.get(kernel.head.form, KernelWriter)
        writer = kind(kernel, self._machine, self._declarations)
        writer.write()
        parameters = ", ".join(f"ptr %p{place}" for place in range(len(writer.offsets)))
        name = self._define("void", "kernel", parameters, writer.function.text())
        places = [caller.emit(f"getelementptr i8, ptr %arena, i64 {n}") for n in writer.offsets]
        caller.lines.append(f"call {name}({', '.join(f'ptr {place}' for place in places)})")


def _bytes(access: Access) -> int:
    return math.prod(access.shape) * access.dtype.itemsize


def _copy(function: Function, target: str, source: str, size: int) -> None:
    name = "llvm.memcpy.inline.p0.p0.i64" if size <= 16 * LINE else "llvm.memcpy.p0.p0.i64"
    function.call("void", name, f"ptr {target}", f"ptr {source}", f"i64 {size}", "i1 false")
