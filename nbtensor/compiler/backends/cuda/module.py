"""A whole program in CUDA C++, and for each routine the launches that make up a step."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from nbtensor.compiler.backends.cuda.expressions import PRELUDE, c_type
from nbtensor.compiler.backends.cuda.kernels import BLOCK, DONE, FAILED, KernelWriter, function_text
from nbtensor.compiler.backends.cuda.products import Product, as_product
from nbtensor.compiler.ir import Access, Form, Kernel, Statement, buffer_of
from nbtensor.compiler.plan import Plan


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    offsets: Sequence[int] = ()  # its arguments after the arena


Task: TypeAlias = Launch | Product | Statement  # for a kernel of ours, for cuBLAS, or for CuPy


class Script(NamedTuple):
    setup: list[Task]
    take: Launch  # (arena, step, rows, *data) copies a batch in
    body: list[Task]
    give: Launch  # (arena, step, *outputs) copies the results out, and counts the step


class Module:
    def __init__(self, plan: Plan) -> None:
        self._names: dict[str, str] = {}  # of each function, by the rest of its text
        self.scripts = [
            Script(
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
        writer = KernelWriter(kernel)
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
