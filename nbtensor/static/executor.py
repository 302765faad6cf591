"""One kind of run, with all that can be worked out beforehand: only copying is left to do."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from nbtensor.compiler.cache import CompileCache, NewGuard
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.compiler.programs import Executable, buffer_for
from nbtensor.core.modes import Switch
from nbtensor.graph.devices import CPU, Array, copied, using
from nbtensor.graph.errors import CompileError
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node
from nbtensor.graph.source import Sources
from nbtensor.graph.subgraph import Subgraph, compute

OnError = Callable[[Exception, Node], None]

_REFUSAL = "This run cannot be compiled: {}. Pass compile='auto'."


class CompileOptions(NamedTuple):
    mode: bool | str  # the session's `compile`
    at_once: bool  # or only when the run has come up several times
    threads: int | None


class Executor(Protocol):
    backend: str
    nbytes: int  # that it keeps between calls

    def __call__(self, feeds: Sequence[Array]) -> list[Array]: ...


def name_node(error: Exception, node: Node) -> None:
    """Say in the error which node it came from, and which line defined that."""
    source = Sources().source(node.calls or ())
    where = f"It happened in {label(node)}"
    where += f", defined at {source}: {source.text}" if source and source.text else "."
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error}\n{where}",)
    else:
        error.add_note(where)


def run_eagerly(
    graph: Subgraph, inputs: Sequence[Array | None], on_error: OnError = name_node
) -> list[Array]:
    """The graph's results, op by op. They are copies, as one may be a view of a variable."""

    def reporting(node: Node, operands: list[Any]) -> Any:
        try:
            return compute(node, operands)
        except Exception as error:
            on_error(error, graph.origin(node))
            raise

    with Switch(trace=None, recording=False, keep=False), np.errstate(all="ignore"):
        return list(map(copied, graph.evaluate(inputs, reporting)))


class LocalExecutor:
    """Some fetches, for feeds of some shapes, in this process.

    Args:
        graph: What to compute.
        reads: The variables that are its last inputs. The inputs before them are fed.
        writes: The variables that take its updates.
        wanted: How many of its first outputs to return.
        options: When and how to compile it.
        on_error: Is told of an op that fails.
    """

    def __init__(
        self,
        graph: Subgraph,
        reads: Sequence[Array],
        writes: Sequence[Array],
        wanted: int,
        options: CompileOptions,
        on_error: OnError = name_node,
    ) -> None:
        self._graph, self._reads, self._writes, self._wanted = graph, reads, writes, wanted
        self._threads, self._on_error = options.threads, on_error
        mode = options.mode if graph.results else False
        self._cache = CompileCache[Executable](mode, options.at_once, _REFUSAL)
        self._executable: Executable | None = None
        self._on_cpu = all(node.device is CPU for node in graph.nodes)
        self.backend = "numpy" if self._on_cpu else "cupy"
        # Compiled code reads the feeds from these, and leaves the outputs in them.
        fed = graph.inputs[: len(graph.inputs) - len(reads)]
        self._feeds = list(map(buffer_for, fed))
        self._outputs = list(map(buffer_for, graph.outputs))
        self._results = self._outputs[:wanted]
        self.nbytes = sum(array.nbytes for array in (*self._feeds, *self._outputs))

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """The values of the wanted outputs. If it fails, no variable changes."""
        if self._executable is None and self._cache.mode:
            self._executable = self._cache.find(()) or self._cache.compile((), self._compile)
        if self._executable is not None:
            for buffer, feed in zip(self._feeds, feeds, strict=True):
                buffer[...] = feed
            if self._executable.call():
                return [result.copy() for result in self._results]
        # Native code knows only that it failed; the ops can say why.
        results = run_eagerly(self._graph, [*feeds, *self._reads], self._on_error)
        if self._writes:
            updates = zip(
                self._graph.updates, self._writes, results[len(self._outputs) :], strict=True
            )
            with interrupts_deferred():
                for node, variable, value in updates:
                    with using(node.device):
                        variable[...] = value
        return results[: self._wanted]

    def _compile(self, _: NewGuard) -> Executable:
        if not self._on_cpu:
            raise CompileError("a session compiles only for the CPU")
        sources, targets = [*self._feeds, *self._reads], [*self._outputs, *self._writes]
        with Switch(trace=None, recording=False, keep=False):
            scratch = range(len(self._outputs))
            executable = Executable(self._graph, sources, targets, self._threads, scratch=scratch)
        self.backend = executable.program.backend
        return executable
