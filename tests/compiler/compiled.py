"""Running a function through the compiler, for any machine that this one can stand in for."""

import ctypes
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from op_cases import as_tuple

import nbtensor as nbt
from nbtensor import native
from nbtensor.capture.guards.guard import Guard
from nbtensor.compiler.backends.llvm import crowding, module, workers
from nbtensor.compiler.backends.llvm.kernels import FLAG
from nbtensor.compiler.backends.llvm.program import NativeProgram
from nbtensor.compiler.backends.numpy import NumpyProgram
from nbtensor.compiler.loop import TracedLoop
from nbtensor.compiler.passes import threads

HOST = native.host_machine()
MACHINES = {"host": HOST}
if HOST.triple.startswith("x86"):
    MACHINES["sse2"] = native.describe(HOST.triple, "x86-64", "+sse2")
if HOST.has("avx512f"):
    MACHINES["avx2"] = native.describe(HOST.triple, "haswell", "+avx,+avx2,+fma")

on_each_machine = pytest.mark.parametrize("target", MACHINES)
on_each_back_end = pytest.mark.parametrize("target", [*MACHINES, "threads", "numpy"])


def build(function, arrays, target="host"):
    """The program for `function(*tensors)`, and the trace that holds those tensors."""
    tensors = [nbt.tensor(array) for array in arrays]

    def step():
        return as_tuple(function(*tensors))

    found = TracedLoop(step, [[]], Guard({"step": step}))
    if target == "numpy":
        return NumpyProgram(found.spec), found, tensors
    if target == "threads":
        with mock.patch.object(threads, "_WORTH_CUTTING", 1):  # so that every kernel is cut
            return NativeProgram(found.spec, threads=3), found, tensors
    return NativeProgram(found.spec, MACHINES[target]), found, tensors


@contextmanager
def really_on(count):
    """So many threads run, however few cores there are and however busy."""
    with (
        mock.patch.object(workers, "usable_processors", lambda: count),
        mock.patch.object(crowding.Crowding, "threads_for", lambda _, pieces: min(count, pieces)),
    ):
        yield


class InTurns:
    """Runs a program's threads one at a time, each from one barrier to the next.

    Two threads that use the same memory with no barrier between them then always meet in the wrong
    order, either forwards or backwards.
    """

    def __init__(self, spec, count, machine=HOST):
        self._wait = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)(self._arrive)
        barrier = f"""
define internal i1 @wait(ptr %arena, i64 %thread) nounwind {{
  %function = inttoptr i64 {ctypes.cast(self._wait, ctypes.c_void_p).value} to ptr
  %answer = call i32 %function(i64 %thread)
  %failed = icmp ne i32 %answer, 0
  ret i1 %failed
}}"""
        with mock.patch.object(module, "barrier", lambda *_: barrier):
            self.program = NativeProgram(spec, machine, count)

    def run(self, state, data, rows, backwards):
        runner, count = self.program.runner(), self.program.threads
        runner.load(state)
        self._arena, self._turns = runner._arena, [threading.Semaphore(0) for _ in range(count)]
        self._paused, self._order = threading.Semaphore(0), range(count)[:: -1 if backwards else 1]
        self._arena[workers.RUNNING :][:8].view(np.int64)[0] = count
        with mock.patch.object(runner, "_call_threads", self._call):
            return runner.run(0, data, rows)

    def _arrive(self, thread):
        self._paused.release()
        self._turns[thread].acquire()
        return self._failed

    def _call(self, functions, arguments, _):
        steps, self._failed = {}, 0

        def work(thread):
            self._turns[thread].acquire()
            steps[thread] = functions[thread](*arguments)
            self._paused.release()

        for thread in self._order:
            threading.Thread(target=work, args=(thread,), daemon=True).start()
        while waiting := [thread for thread in self._order if thread not in steps]:
            self._failed = int(self._arena[FLAG])
            assert self._failed or not steps, "A thread has left, and the others wait for ever."
            for thread in waiting:
                self._turns[thread].release()
                self._paused.acquire()
        return steps[0]


def run_compiled(function, arrays, target="host"):
    """The results and then the arguments, after one call. None if the step failed."""
    program, found, tensors = build(function, arrays, target)
    runner = program.runner()
    runner.load(found.state())
    with np.errstate(all="ignore"), really_on(program.threads):
        outputs = runner.run(0, [], np.zeros((1, 0), int))
    after = {storage: runner.read(slot) for slot, storage in enumerate(found.storages)}
    arguments = [x.numpy() if after.get(x._storage) is None else after[x._storage] for x in tensors]
    return [output[0] for output in outputs] + arguments if len(outputs[0]) else None


def run_eagerly(function, arrays):
    tensors = [nbt.tensor(array) for array in arrays]
    with np.errstate(all="ignore"):
        return [x.numpy() for x in (*as_tuple(function(*tensors)), *tensors)]


def assert_same(function, arrays, target="host", tolerance=2e-5, scaled=True):
    """`scaled` allows each element an error in proportion to the largest, as sums cancel."""
    results = run_compiled(function, arrays, target)
    for result, expected in zip(results, run_eagerly(function, arrays), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind not in "fc":
            np.testing.assert_array_equal(result, expected)
            continue
        info = np.finfo(expected.dtype)
        relative = max(tolerance, 2 * info.eps)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        absolute = relative * largest if scaled else 2 * info.smallest_subnormal
        np.testing.assert_allclose(result, expected, relative, absolute)
