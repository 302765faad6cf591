"""Choosing a back end, keeping the programs that have been compiled, and calling one."""

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbtensor import native
from nbtensor.capture.fingerprints import fingerprint
from nbtensor.compiler.backends.interface import Direct, Program, ProgramSpec
from nbtensor.compiler.backends.llvm.program import NativeProgram, NativeRunner
from nbtensor.compiler.backends.numpy import NumpyProgram
from nbtensor.compiler.cache import LRU
from nbtensor.compiler.passes.threads import MOST_THREADS
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Array, array_module, using
from nbtensor.graph.errors import CompileError
from nbtensor.graph.locks import COMPILING
from nbtensor.graph.node import Node
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import uncollected

_BYTES_A_CHECK = 2**16  # can be copied in the time that it takes to check one array

_programs = LRU[Program](32)


class ProfileInput(NamedTuple):
    """Enough for `explain` to run a compiled step again, on state of its own."""

    spec: ProgramSpec
    threads: int
    feeds: Sequence[Array]
    state: Callable[[], Sequence[Array]]


def checked_threads(threads: object) -> int | None:
    if threads is None or (type(threads) is int and 1 <= threads <= MOST_THREADS):
        return threads
    raise ValueError(f"threads is {threads!r}. Choose from 1 to {MOST_THREADS}, or None.")


def program_for(
    spec: ProgramSpec, threads: int | None, traces_alike: Callable[[], bool] = lambda: True
) -> Program:
    """The program for `spec`. It is compiled only if a second trace gives the same."""
    key = (*map(fingerprint, spec.graphs), *spec[1:], threads)
    if (program := _programs.get(key)) is not None:
        return program
    # A last check, for what no guard sees: a generator that seeds itself, or an `id()`.
    if not traces_alike():
        raise CompileError("it computes something else each time it is called")
    gc.collect(0)  # what tracing has left makes room for compiling
    with COMPILING, uncollected():
        return _programs.put(key, _compile(spec, threads))


def _compile(spec: ProgramSpec, threads: int | None) -> Program:
    gpus = {node.device for graph in spec.graphs for node in graph.nodes} - {CPU}
    if len(gpus) > 1:
        raise CompileError(f"it computes on {' and '.join(sorted(map(str, gpus)))}")
    if gpus:
        from nbtensor.compiler.backends.cuda.program import CudaProgram

        return CudaProgram(spec, *gpus)
    if native.is_available():
        return NativeProgram(spec, threads=threads)
    return NumpyProgram(spec)


def buffer_for(node: Node | Tensor) -> Array:
    with using(node.device):
        return array_module(node.device).zeros(node.shape, node.dtype)


class Executable:
    """A graph compiled as a function of arrays, which keeps no state.

    `call()` reads the graph's inputs from `sources`, writes its results to `targets`, and is True.
    A call that fails writes nothing, except to the targets whose numbers are in `scratch`. An array
    may be both a source and a target, and a large one is then updated in place. After a source
    whose number is in `unchanging` has changed, `refresh()` must be called.
    """

    def __init__(
        self,
        graph: Subgraph,
        sources: Sequence[Array],
        targets: Sequence[Array],
        threads: int | None,
        traces_alike: Callable[[], bool] = lambda: True,
        bfloat16: bool = False,
        scratch: Collection[int] = (),
        unchanging: Sequence[int] = (),
    ) -> None:
        graphs = [Subgraph(graph.inputs, graph.results)]
        direct = tuple(_direct(sources, targets, scratch))
        spec = ProgramSpec(graphs, len(sources), False, bfloat16, direct, tuple(unchanging))
        self.program = program_for(spec, threads, traces_alike)
        self._runner = self.program.runner()
        self._sources, self._targets = sources, targets
        self.call = self._runner.prepare_call(sources, targets)
        self.profile_input = ProfileInput(spec, self.program.threads, sources, list)

    def refresh(self) -> None:
        if isinstance(self._runner, NativeRunner):
            self._runner.refresh()

    def pays_to_swap(self, size: int) -> bool:
        """Whether `call_on` is quicker than copying so many bytes."""
        if self.program.backend == "cuda":
            return False
        return size >= _BYTES_A_CHECK * (len(self._sources) + len(self._targets) + 8)

    def call_on(self, sources: dict[int, Array], targets: dict[int, Array]) -> bool:
        """Like `call`, with other arrays in some places. These must not overlap a target."""
        return self._runner.prepare_call(
            [sources.get(place, array) for place, array in enumerate(self._sources)],
            [targets.get(place, array) for place, array in enumerate(self._targets)],
        )()


def _direct(
    sources: Sequence[Array], targets: Sequence[Array], scratch: Collection[int]
) -> Iterator[Direct]:
    """The targets that overlap nothing, or only a source that is the very same array."""
    arrays = [*sources, *targets]
    if not all(isinstance(array, np.ndarray) for array in arrays):
        return
    starts = np.array([array.ctypes.data for array in arrays], np.uint64)
    ends = starts + np.array([array.nbytes for array in arrays], np.uint64)
    for number, target in enumerate(targets):
        own = len(sources) + number
        others = np.flatnonzero((starts < ends[own]) & (starts[own] < ends)).tolist()
        if others == [own]:
            yield Direct(number, lasting=number not in scratch)
        elif others[1:] == [own] and others[0] < len(sources) and sources[others[0]] is target:
            yield Direct(number, others[0], lasting=True)
