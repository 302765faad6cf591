"""Where one session's variables live."""

from collections.abc import Iterable, Mapping

import numpy as np

from nbtensor.core import generator
from nbtensor.core.modes import Switch
from nbtensor.core.tensor import Tensor, wrap
from nbtensor.graph.devices import CPU, Array, move, using
from nbtensor.graph.dtypes import uint64
from nbtensor.graph.node import Node
from nbtensor.graph.subgraph import Subgraph
from nbtensor.static.contents import Contents
from nbtensor.static.executor import CompileOptions, Executor, LocalExecutor, run_eagerly
from nbtensor.static.plans import RunPlan


class VariableStore:
    """A buffer for each variable, on its device. It never moves, so native code can use it."""

    def __init__(self, contents: Contents, seed: int | None) -> None:
        self._contents, self._seed = contents, seed
        self.buffers: dict[Node, Array] = {}
        self._count = 0  # of the graph's variables, oldest first, that have had their first values

    def initialize(self) -> None:
        """Give their first values to the variables that have none yet."""
        if self._count == len(self._contents.variables):
            return
        fresh: dict[Node, Array] = {}
        computed: dict[Node, Node] = {}
        written: dict[Node, Array] = {}
        for node, variable in list(self._contents.variables.items())[self._count :]:
            if isinstance(variable.initial, Node):
                computed[node] = variable.initial
            elif variable.role in ("seed", "draws"):
                fresh[node] = np.array(self._new_seed() if variable.role == "seed" else 0, uint64)
            else:
                fresh[node] = move(np.array(variable.initial, node.dtype, order="C"), node.device)
        if computed:
            plan = RunPlan(self._contents, list(computed), (), computed)
            known = self.read(n for n in plan.reads if n not in fresh and n not in computed) | fresh
            values, written = _evaluate(plan, known)
            for node, value in zip(computed, values, strict=True):
                fresh[node] = move(value, node.device)
        self._add(fresh)
        self._count += len(fresh)
        self.write(written)

    def read(self, nodes: Iterable[Node]) -> dict[Node, Array]:
        """The present values. Copy them to keep them."""
        return {node: self.buffers[node] for node in nodes}

    def write(self, values: Mapping[Node, Array]) -> None:
        for node, value in values.items():
            with using(node.device):
                self.buffers[node][...] = move(value, node.device)

    def prepare(self, plan: RunPlan, graph: Subgraph, options: CompileOptions) -> Executor:
        """A run that reads and writes these variables."""
        reads, writes = ([self.buffers[n] for n in nodes] for nodes in (plan.reads, plan.writes))
        return LocalExecutor(graph, reads, writes, len(plan.results), options)

    def close(self) -> None:
        self.buffers = {}

    def _add(self, fresh: Mapping[Node, Array]) -> None:
        self.buffers |= fresh

    def _new_seed(self) -> int:
        if self._seed is not None:
            return self._seed % 2**64
        with Switch(trace=None, recording=False):
            return int(generator.next_key(CPU))


def value_now(contents: Contents, node: Node) -> Tensor:
    """What `node` would be in a new session, with nothing fed."""
    contents.adopt(node)
    plan, store = RunPlan(contents, [node], ()), VariableStore(contents, None)
    if plan.reads:
        store.initialize()
    return wrap(_evaluate(plan, store.buffers)[0][0])


def _evaluate(plan: RunPlan, known: Mapping[Node, Array]) -> tuple[list[Array], dict[Node, Array]]:
    """The results of a plan that is fed nothing, and what it would write."""
    graph = plan.graph({})
    values = run_eagerly(graph, list(map(known.get, plan.reads)))
    written = dict(zip(plan.writes, values[len(graph.outputs) :], strict=True))
    return values[: len(plan.results)], written
