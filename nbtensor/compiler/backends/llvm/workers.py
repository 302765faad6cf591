"""The threads that help with a step, and the barrier at which they wait for each other.

An interrupt can strike between any two lines here. It would leave the locks of `threading` and
`concurrent.futures` held for good, so the threads talk only through `SimpleQueue`, which is atomic.
"""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.compiler.backends.llvm import libm
from nbtensor.compiler.backends.llvm.crowding import Crowding
from nbtensor.compiler.backends.llvm.kernels import FLAG
from nbtensor.compiler.cores import usable_processors
from nbtensor.compiler.passes.memory import LINE
from nbtensor.native import Machine

RUNNING = 8  # the offset in the arena of the number of threads that take part in a call
_SPINS, _YIELDS, _NAP_MICROSECONDS = 500, 500, 50


class Workers:
    """They sleep between calls, and are kept off the caller's core.

    Linux likes to wake a thread on the core of the one that woke it. The two would then take turns
    there for some milliseconds, with other cores idle.
    """

    def __init__(self, count: int, arena: NDArray[np.uint8], counts: slice) -> None:
        self._inboxes: list[SimpleQueue[Any]] = []
        self.move_to(arena, counts)
        self._busy = False
        self._avoided: int | None = None
        self._elsewhere: set[int] = set()
        pins = hasattr(os, "sched_setaffinity")
        self._core = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if pins else None
        # The threads get no reference to this object, so that they end when it goes.
        weakref.finalize(self, _stop_threads, self._inboxes).atexit = False
        self._threads: list[threading.Thread] = []
        for _ in range(min(count, usable_processors() - 1)):
            self._inboxes.append(inbox := SimpleQueue[Any]())
            thread = threading.Thread(target=_serve, args=(inbox,), name="nbtensor", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # a container may limit the threads. Fewer take more pieces each.
                self._inboxes.pop()
                break
            self._threads.append(thread)
        self._crowding = Crowding([thread.native_id or 0 for thread in self._threads])

    def move_to(self, arena: NDArray[np.uint8], counts: slice) -> None:
        """Serve the program that has this arena, with the threads' counts there."""
        self._arena, self._counts = arena, counts
        self._running = arena[RUNNING : RUNNING + 8].view(np.int64)

    def run(
        self, functions: Sequence[Callable[..., int]], arguments: tuple[Any, ...], alive: object
    ) -> int:
        """Call a function on each thread that takes part, the first on this one.

        `alive` is kept until all end.
        """
        if self._busy:  # a second interrupt broke off the wait below
            self._settle()
        self._keep_away()
        self._arena[FLAG] = self._arena[self._counts] = 0
        self._running[0] = running = self._crowding.threads_for(len(functions))
        inboxes, start = self._inboxes[: running - 1], time.perf_counter()
        done: SimpleQueue[None] = SimpleQueue()
        self._busy = True
        try:
            for inbox, function in zip(inboxes, functions[1:], strict=False):
                inbox.put((done, function, arguments, alive))
            steps = functions[0](*arguments)
            self._arena[FLAG] = 1  # releases any thread that the first has left waiting
            for _ in inboxes:
                done.get()
        except BaseException:
            self._settle()
            raise
        self._busy = False
        self._crowding.note(running, time.perf_counter() - start)
        return steps

    def _settle(self) -> None:
        """Wait until no thread has work left, whichever of them were given some."""
        self._arena[FLAG] = 1
        done: SimpleQueue[None] = SimpleQueue()
        for inbox in self._inboxes:
            inbox.put((done, int, (), None))
        for _ in self._inboxes:
            done.get()
        self._busy = False

    def _keep_away(self) -> None:
        if self._core is not None and (core := self._core()) != self._avoided:
            self._avoided = core
            self._elsewhere.update(os.sched_getaffinity(0))
            self._elsewhere.discard(core)
            for thread in self._threads if self._elsewhere else ():
                with suppress(OSError):
                    os.sched_setaffinity(thread.native_id or 0, self._elsewhere)


def _serve(inbox: SimpleQueue[Any]) -> None:
    while (job := inbox.get()) is not None:
        done, function, arguments, _ = job
        function(*arguments)
        del job, function, arguments, _  # a sleeping thread keeps nothing alive
        done.put(None)


def _stop_threads(inboxes: list[SimpleQueue[Any]]) -> None:
    for inbox in inboxes:
        inbox.put(None)


def has_barrier() -> bool:
    return {"sched_yield", "usleep"} <= libm.addresses().keys()


def barrier(machine: Machine, counts: int) -> str:
    """`wait(arena, thread)`, for counts at this offset. It is true if the step has failed.

    Each thread counts its arrivals in a cache line of its own. A waiting thread spins for some
    microseconds, then offers its core to others, and after that sleeps.
    """
    x86 = machine.triple.startswith("x86")
    return f"""
declare i32 @{libm.PREFIX}sched_yield()
declare i32 @{libm.PREFIX}usleep(i32)
{"declare void @llvm.x86.sse2.pause()" if x86 else ""}
define internal i1 @wait(ptr %arena, i64 %thread) nounwind {{
entry:
  %flag = getelementptr i8, ptr %arena, i64 {FLAG}
  %counts = getelementptr i8, ptr %arena, i64 {counts}
  %place = getelementptr i8, ptr %arena, i64 {RUNNING}
  %running = load i64, ptr %place
  %own = getelementptr [{LINE} x i8], ptr %counts, i64 %thread
  %before = load atomic i64, ptr %own monotonic, align 8
  %goal = add i64 %before, 1
  store atomic i64 %goal, ptr %own release, align 8
  br label %look
look:
  %other = phi i64 [0, %entry], [%next, %arrived], [%other, %again]
  %tries = phi i64 [0, %entry], [%tries, %arrived], [%more, %again]
  %theirs = getelementptr [{LINE} x i8], ptr %counts, i64 %other
  %count = load atomic i64, ptr %theirs acquire, align 8
  %there = icmp uge i64 %count, %goal
  %state = load atomic i8, ptr %flag monotonic, align 1
  %failed = icmp ne i8 %state, 0
  br i1 %failed, label %done, label %sound
sound:
  br i1 %there, label %arrived, label %missing
arrived:
  %next = add i64 %other, 1
  %all = icmp eq i64 %next, %running
  br i1 %all, label %done, label %look
missing:
  %more = add i64 %tries, 1
  %early = icmp ult i64 %tries, {_SPINS}
  br i1 %early, label %spin, label %late
spin:
  {"call void @llvm.x86.sse2.pause()" if x86 else ""}
  br label %again
late:
  %hopeful = icmp ult i64 %tries, {_SPINS + _YIELDS}
  br i1 %hopeful, label %yield, label %nap
yield:
  %yielded = call i32 @{libm.PREFIX}sched_yield()
  br label %again
nap:
  %napped = call i32 @{libm.PREFIX}usleep(i32 {_NAP_MICROSECONDS})
  br label %again
again:
  br label %look
done:
  ret i1 %failed
}}"""
