"""A MODEL of a step on more cores than there are: python -m benchmarks.scaling [R1 ... W1 ...]

The program for N threads is compiled, and one thread runs all its pieces and times each. That
measures uneven cuts, kernels that are not cut, and whatever each piece repeats. From one barrier to
the next, N cores are then taken to need the longer of:

- the pieces of the busiest thread;
- the time for main memory to move what a cache of `--cache` MB would not hold, at `--bandwidth`.

A barrier costs what it does between two threads, for each doubling of the threads. The model leaves
out that data must pass between the cores' own caches, and that busy processors lower their clocks.
The time that `fit` spends in Python is measured. It is a fixed cost for each chunk of steps, and
chunks are cut by the clock, so its share is the same on any number of cores.

With `--threads 2` the barrier is measured, and so is a step on two threads, to check the model.
"""

import argparse
import ctypes
import math
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.typing import NDArray

import nbtensor as nbt
from benchmarks import THREADS, models
from benchmarks.real_models import REAL_MODELS
from benchmarks.workloads import WORKLOADS
from nbtensor import native
from nbtensor.compiler.backends.llvm import clock, crowding, libm, workers
from nbtensor.compiler.backends.llvm.ir import IRFunction
from nbtensor.compiler.backends.llvm.program import NativeProgram, NativeRunner
from nbtensor.compiler.ir import Form, Kernel, buffer_of
from nbtensor.compiler.passes.cuts import touched
from nbtensor.compiler.passes.memory import LINE
from nbtensor.compiler.passes.threads import ParallelKernel, parallelize
from nbtensor.compiler.programs import ProfileInput

_BLOCK = 2**16  # bytes by which the shared cache is followed
_ROUND_SECONDS = 0.003


class Hardware(NamedTuple):
    barrier: float  # seconds, between two threads
    cache: float  # bytes
    bandwidth: float  # bytes a second


class Call(NamedTuple):
    """A kernel in a step. It has no `kernel` if it stands for the barrier after a loop."""

    kernel: Kernel | None
    is_shared: bool
    waits: bool
    turns: int


class Prediction(NamedTuple):
    """The seconds of a step, by where they go."""

    even: float  # all pieces of the kernels that are shared out, divided by the threads
    uneven: float  # waiting for the busiest thread
    serial: float  # kernels that stay with the first thread
    memory: float
    barriers: float


def fitted(name: str, seconds: float) -> tuple[ProfileInput, float]:
    """The step, and the share of `fit`'s time that is spent outside it, once that is under way."""
    nbt.random.seed(0)
    if problem := WORKLOADS.get(name):
        data = tuple(part.reshape(-1, *part.shape[2:]) for part in problem.batches())
        (model, loss, optimizer), batch = models.build(problem), problem.batch
    else:
        real = REAL_MODELS[name]
        model, loss, data, batch = real.model(nbt), real.loss(nbt), real.data(), real.batch
        optimizer = nbt.optim.AdamW(model.parameters())
    calls, run_steps = [], NativeRunner.run

    def noted(runner: NativeRunner, number: int, data: Any, rows: Any) -> Any:
        start, results = time.process_time(), run_steps(runner, number, data, rows)
        calls.append((start, time.process_time(), len(rows)))
        return results

    def fit(steps: int) -> Any:
        calls.clear()
        options = {"batch_size": batch, "compile": True, "live": False, "threads": 1}
        return nbt.fit(model, data, loss=loss, optimizer=optimizer, steps=steps, **options)

    with mock.patch.object(NativeRunner, "run", noted):
        fit(2)
        start, end, steps = calls[-1]
        run = fit(max(round(seconds * steps / (end - start)), 8))
    starts, ends, _ = np.array(calls).T
    between = np.median(starts[1:] - ends[:-1])
    return run._profile_input, between / (between + (ends - starts).max())


class Timing:
    """A program, and its quietest round so far: for the step, and for each piece."""

    def __init__(self, given: ProfileInput, threads: int, timed: bool = False) -> None:
        self.program = NativeProgram(given.spec, threads=threads, timed=timed)
        self._feeds, self._runner, self._steps = given.feeds, self.program.runner(), 1
        self._runner.load(given.state())
        self._running = 1 if timed else threads
        self.seconds, self.ticks = math.inf, np.full(len(self._runner.ticks()), math.inf)

    def take_round(self) -> None:
        now = time.thread_time if self._running == 1 else time.perf_counter
        rows = np.tile(np.arange(len(self._feeds[0])), (self._steps, 1))
        with mock.patch.object(workers, "usable_processors", lambda: self._running):
            before, start = np.array(self._runner.ticks()), now()
            self._runner.run(0, self._feeds, rows)
            self.seconds = min(self.seconds, (now() - start) / self._steps)
        self.ticks = np.minimum(self.ticks, (self._runner.ticks() - before) / self._steps)
        self._steps = math.ceil(_ROUND_SECONDS / self.seconds)


def calls_in(kernels: Sequence[ParallelKernel], turns: int = 1) -> Iterator[Call]:
    for each in kernels:
        if not each.bodies:
            yield Call(each.kernel, each.is_shared, each.waits, turns)
            continue
        assert each.kernel.head.form is Form.LOOP, "values decide how often it runs"
        yield Call(None, False, each.waits, turns)
        yield from calls_in(each.bodies[0], turns * each.kernel.head.detail)
        yield Call(None, False, each.is_shared, turns)


def memory_traffic(calls: Sequence[Call], room: float) -> list[float]:
    """The bytes that each call moves from and to main memory. The least recently used leave."""
    held: OrderedDict[int, None] = OrderedDict()
    moved = []
    for call in [*calls, *calls]:  # the second step starts with what the first has left
        moved.append(0.0)
        for x in touched(call.kernel) if call.kernel else ():
            buffer = buffer_of(x)
            share = min(x.nbytes * (call.turns if x.shifts else 1) / buffer.size, 1)
            for block in range(buffer.offset // _BLOCK, (buffer.offset + buffer.size) // _BLOCK):
                if held.pop(block, True):
                    moved[-1] += _BLOCK * share * (2 if buffer in call.kernel.stored else 1)
                held[block] = None
                if len(held) > room / _BLOCK:
                    held.popitem(last=False)
    return moved[len(calls) :]


def pieces(timing: Timing) -> tuple[list[Call], NDArray[Any]]:
    """The calls, and for each a row with each thread's seconds."""
    program, threads = timing.program, timing.program.threads
    ticks = timing.ticks.reshape(threads, -1)
    body = parallelize(program.plan.schedules[0].body, native.host_machine(), threads)
    calls, columns = list(calls_in(body)), dict(zip(program.timed, ticks.T, strict=False))
    rows = np.array([columns.get(call.kernel, np.zeros(threads)) for call in calls])
    turns = np.array([[call.turns] for call in calls])
    reading_the_clock = (rows / turns)[rows > 0].min()
    return calls, np.maximum(rows - reading_the_clock * turns, 0) * seconds_a_tick()


def predict(calls: Sequence[Call], seconds: NDArray[Any], hardware: Hardware) -> Prediction:
    threads = seconds.shape[1]
    starts = [0, *(place for place, call in enumerate(calls) if call.waits and place)]
    busiest = np.add.reduceat(seconds, starts).max(axis=1)
    moving = np.add.reduceat(memory_traffic(calls, hardware.cache), starts) / hardware.bandwidth
    serial = sum(row[0] for call, row in zip(calls, seconds, strict=True) if not call.is_shared)
    even = (seconds.sum() - serial) / threads
    waits = 2 + sum(call.turns for call in calls if call.waits)
    return Prediction(
        even,
        busiest.sum() - even - serial,
        serial,
        np.maximum(moving - busiest, 0).sum(),
        waits * hardware.barrier * math.log2(threads),
    )


def measure_barrier(rounds: int, turns: int = 5_000) -> float:
    machine, arena = native.host_machine(), np.zeros(4 * LINE, np.uint8)
    arena = arena[-arena.ctypes.data % LINE :]
    text = f"""{workers.barrier(machine, LINE)}
define i64 @turns(ptr %arena, i64 %thread) {{
entry:
  br label %turn
turn:
  %done = phi i64 [0, %entry], [%next, %turn]
  %failed = call i1 @wait(ptr %arena, i64 %thread)
  %next = add i64 %done, 1
  %again = icmp ult i64 %next, {turns}
  br i1 %again, label %turn, label %end
end:
  ret i64 0
}}"""
    symbols = {libm.PREFIX + name: address for name, address in libm.addresses().items()}
    engine = native.load(text, machine, symbols)
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
    function = kind(engine.get_function_address("turns"))
    both = [lambda address, thread=thread: function(address, thread) for thread in range(2)]
    seconds = []
    for _ in range(rounds):
        pool, start = workers.Workers(1, arena, slice(LINE, None)), time.perf_counter()
        pool.run(both, (arena.ctypes.data,), None)
        seconds.append((time.perf_counter() - start) / turns)
    return min(seconds)


@cache
def seconds_a_tick() -> float:
    machine, declarations = native.host_machine(), dict[str, None]()
    function = IRFunction(machine, declarations)
    body = function.text(f"i64 {clock.now(function).first()}")
    text = "\n".join([*declarations, f"define i64 @now() {body}"])
    engine = native.load(text, machine, clock.addresses(machine))
    now = ctypes.CFUNCTYPE(ctypes.c_int64)(engine.get_function_address("now"))
    start, ticks = time.perf_counter(), now()
    time.sleep(0.5)
    return (time.perf_counter() - start) / (now() - ticks)


def report(
    name: str, cores: Sequence[int], hardware: Hardware, rounds: int, list_worst: int
) -> None:
    given, outside = fitted(name, 1)
    in_pieces = [Timing(given, count, timed=True) for count in (1, *cores)]
    whole = [Timing(given, count) for count in sorted({1, THREADS})]
    for _ in range(rounds):  # in turns, as the machine's pace drifts
        for timing in (*in_pieces, *whole):
            timing.take_round()
    alone = min(whole[0].seconds, pieces(in_pieces[0])[1].sum())
    cells = [f"{alone * 1e3:.3g}", *(f"{whole[0].seconds / x.seconds:.2f}x" for x in whole[1:])]
    for count, timing in zip(cores, in_pieces[1:], strict=True):
        calls, seconds = pieces(timing)
        parts = predict(calls, seconds, hardware)
        step = sum(parts)
        cells.append(f"{alone / step:.{1 + (count < 4)}f}x")
    repeated = (parts.even * count + parts.serial - alone) / count
    losses = (repeated, parts.uneven, parts.serial, parts.memory, parts.barriers, outside * step)
    print(f"| {name} | {' | '.join([*cells, *(f'{x / step:.0%}' for x in losses)])} |", flush=True)
    lost = seconds.max(axis=1) - seconds.mean(axis=1)
    for place in np.argsort(-lost)[:list_worst]:
        if kernel := calls[place].kernel:
            head, count = kernel.head, np.count_nonzero(seconds[place])
            print(f"{lost[place] / step:6.1%} {head.op} {head.dims} {head.inner} in {count} pieces")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("models", nargs="*", help="R1 to R8 by default")
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 8, 16])
    parser.add_argument("--threads", type=int, default=THREADS, help="to measure on, as a check")
    parser.add_argument("--cache", type=float, default=32, help="MB that all cores share")
    parser.add_argument("--bandwidth", type=float, default=80, help="GB/s of main memory")
    parser.add_argument("--barrier", type=float, default=0.5, help="µs, unless it is measured")
    parser.add_argument("--rounds", type=int, default=8, help="of which the quietest counts")
    parser.add_argument("--worst", type=int, default=0, help="list the most unevenly cut kernels")
    options = parser.parse_args()
    if unknown := set(options.models) - {*REAL_MODELS, *WORKLOADS}:
        parser.error(f"no model {', '.join(sorted(unknown))}")
    crowding._CROWDED = math.inf  # what is measured on two threads must run on two
    barrier = measure_barrier(options.rounds) if THREADS > 1 else options.barrier / 1e6
    hardware = Hardware(barrier, options.cache * 2**20, options.bandwidth * 1e9)
    print(
        f"A model, not a measurement. It assumes a cache of {options.cache:g} MB, memory at "
        f"{options.bandwidth:g} GB/s and a barrier of {barrier * 1e6:.2f} µs between two threads.\n"
        f"The percentages are shares of the step on {options.cores[-1]} cores.\n"
    )
    titles = ["ms on one core", *[f"Measured on {THREADS}"] * (THREADS > 1)]
    titles += [f"Model: {count}" for count in options.cores]
    titles += ["Repeated", "Uneven", "Serial", "Memory", "Barriers", "Python"]
    print(f"| | {' | '.join(titles)} |\n|---{'|--:' * len(titles)}|")
    for name in options.models or REAL_MODELS:
        report(name, options.cores, hardware, options.rounds, options.worst)


if __name__ == "__main__":
    main()
