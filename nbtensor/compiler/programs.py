"""Choosing a back end, and keeping the programs that have been compiled."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

from nbtensor import native
from nbtensor.compiler.backends.interface import Program, Routine
from nbtensor.compiler.backends.llvm.program import NativeProgram
from nbtensor.compiler.backends.numpy import ReplayProgram
from nbtensor.compiler.passes.threads import MOST_THREADS
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import CompileError
from nbtensor.graph.locks import COMPILING, fork_safe
from nbtensor.graph.walk import ancestry

_MOST_PROGRAMS = 32
_programs: OrderedDict[Hashable, Program] = OrderedDict()  # the least recently used first
_lock = fork_safe(threading.Lock())


def checked_threads(threads: object) -> int | None:
    if threads is None or (type(threads) is int and 1 <= threads <= MOST_THREADS):
        return threads
    raise ValueError(f"threads is {threads!r}. Choose from 1 to {MOST_THREADS}, or None.")


def program_for(
    routines: Sequence[Routine],
    key: Hashable,
    threads: int | None,
    traces_alike: Callable[[], bool] = lambda: True,
) -> Program:
    """The program for these routines. It is compiled only if a second trace gives the same."""
    with _lock:
        program = _programs.pop((key, threads), None)
    if program is None:
        # A last check, for what no guard sees: a generator that seeds itself, or an `id()`.
        if not traces_alike():
            raise CompileError("it computes something else each time it is called")
        with COMPILING:
            program = _compile(routines, threads)
    with _lock:
        _programs[key, threads] = program
        while len(_programs) > _MOST_PROGRAMS:
            _programs.popitem(last=False)
    return program


def _compile(routines: Sequence[Routine], threads: int | None) -> Program:
    gpus = {node.device for routine in routines for node in ancestry(routine.roots)} - {CPU}
    if len(gpus) > 1:
        raise CompileError(f"it computes on {' and '.join(sorted(map(str, gpus)))}")
    if gpus:
        from nbtensor.compiler.backends.cuda.program import CudaProgram

        return CudaProgram(routines, *gpus)
    if native.is_available():
        return NativeProgram(routines, threads=threads)
    return ReplayProgram(routines)
