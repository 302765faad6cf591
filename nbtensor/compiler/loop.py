"""A step, compiled together with the loop that feeds it batches."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.arrays.tensor import Tensor
from nbtensor.compiler.capture import Step, capture
from nbtensor.compiler.guards import Snapshot
from nbtensor.compiler.llvm import engine
from nbtensor.compiler.llvm.program import NativeProgram
from nbtensor.compiler.replay import ReplayProgram
from nbtensor.compiler.routine import Program, Routine
from nbtensor.graph.errors import CompileError
from nbtensor.graph.op import Spec

_MOST_PROGRAMS = 32
_programs: OrderedDict[Hashable, Program] = OrderedDict()  # the least recently used first
_lock = threading.Lock()


class CompiledLoop:
    """`step`, compiled once for each list of feeds in `batches`.

    Args:
        step: Takes one tensor for each feed. It may write to the tensors that it captures.
        batches: The shapes and dtypes of the feeds. The first list should be the commonest.
        roots: By name, the objects through which `step` reaches the user's code.
        decaying: Running means, in which denormals may be flushed to zero.

    Raises `CompileError` if compiled code would not do what `step` does.
    """

    def __init__(
        self,
        step: Step,
        batches: Sequence[Sequence[Spec]],
        roots: dict[str, object],
        decaying: Iterable[Tensor] = (),
    ) -> None:
        self._snapshot = Snapshot(roots)
        arguments = (step, batches, self._snapshot, {tensor._cell for tensor in decaying})
        self._capture = found = capture(*arguments)
        with _lock:
            program = _programs.pop(found.key, None)
        if program is None:
            # The clock, a file or an iterator inside a library: no snapshot sees those.
            again = capture(*arguments)
            if (again.key, again.cells) != (found.key, found.cells):
                raise CompileError("it computes something else each time it is called")
            program = _compile(found.routines)
        with _lock:
            _programs[found.key] = program
            while len(_programs) > _MOST_PROGRAMS:
                _programs.popitem(last=False)
        self.backend = program.backend
        self._runner = program.runner()
        self._written = {n.inputs[0].attrs["slot"] for r in found.routines for n in r.assigns}

    def is_stale(self) -> bool:
        """Whether something that the trace took for granted has changed."""
        return self._snapshot.change() is not None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Inside this block the loop has the state, and `run` may be called."""
        cells = self._capture.cells
        state = {slot: cell.buffer for slot, cell in cells.items()}
        state.update({slot: float(read()) for slot, read in self._capture.settings.items()})
        self._runner.load(state)
        try:
            with np.errstate(all="ignore"):
                yield
        finally:
            for slot in self._written:
                if (value := self._runner.read(slot)) is not None:
                    cell = cells[slot]
                    cell.call_in_loans()
                    np.copyto(cell.buffer, value)  # type: ignore[arg-type]
                    cell.become(None)

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Any]:
        """A step on `data[rows[0]]`, then on `data[rows[1]]`, ...; the outputs of them all.

        A step that fails changes nothing, and the outputs end before it. Run it eagerly to see why.
        """
        return self._runner.run(number, data, rows)


def _compile(routines: Sequence[Routine]) -> Program:
    return NativeProgram(routines) if engine.is_available() else ReplayProgram(routines)
