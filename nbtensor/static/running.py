"""Two ways to do the work of a run. Both read `sources` and, if all goes well, fill `targets`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtensor.compiler.bound import Bound, routine_between
from nbtensor.compiler.interrupts import interrupts_deferred
from nbtensor.core.modes import Switch
from nbtensor.graph.devices import CPU, Array, array_module, copied, using
from nbtensor.graph.membership import label
from nbtensor.graph.node import Node
from nbtensor.graph.source import Sources
from nbtensor.graph.walk import ancestry
from nbtensor.ops.movement import to_device
from nbtensor.ops.sources import constant
from nbtensor.static.plans import Work

Blame = Callable[[Exception, Node], None]


class Stepwise:
    """Calls each op's own kernel in turn, with NumPy or CuPy. An error names its node."""

    def __init__(self, work: Work, on_error: Blame | None = None) -> None:
        self._work, self._on_error = work, on_error or blame
        given = set(work.inputs)
        nodes = [node for node in ancestry(work.outputs) if node not in given]
        self.on_cpu = all(node.device is CPU for node in (*given, *nodes))
        self.backend = "numpy" if self.on_cpu else "cupy"
        last_use = {source: node for node in nodes for source in node.inputs}
        for output in work.outputs:
            last_use.pop(output, None)
        self.steps = [(n, {x for x in n.inputs if last_use.get(x) is n}) for n in nodes]

    def compute(self, sources: Sequence[Array]) -> list[Array]:
        """The outputs. They may share memory with the sources."""
        values = dict(zip(self._work.inputs, sources, strict=True))
        with Switch(trace=None, recording=False, keep=False), np.errstate(all="ignore"):
            for node, spent in self.steps:
                try:
                    values[node] = _compute(node, [values[source] for source in node.inputs])
                except Exception as error:
                    self._on_error(error, self._work.origin[node])
                    raise
                for source in spent:
                    del values[source]
        return [values[node] for node in self._work.outputs]

    def run(self, sources: Sequence[Array], targets: Sequence[Array]) -> None:
        # Copies, as a result may be a view of a variable that is about to change.
        results = [copied(result) for result in self.compute(sources)]
        with interrupts_deferred():
            for node, target, result in zip(self._work.outputs, targets, results, strict=True):
                with using(node.device):
                    target[...] = result


def compiled(
    work: Work, sources: Sequence[Array], targets: Sequence[Array], threads: int | None
) -> Bound:
    with Switch(trace=None, recording=False, keep=False):
        return Bound(routine_between(work.inputs, work.outputs), sources, targets, threads)


def _compute(node: Node, inputs: list[Any]) -> Any:
    if node.device is CPU and node.op is not to_device:
        if node.op is constant:  # no kernel writes to its inputs, so a fill needs no memory
            return np.broadcast_to(np.asarray(node.attrs["value"], node.dtype), node.shape)
        result = node.op.compute(np, *inputs, **node.attrs)
        return result if node.parts else np.asarray(result)
    device = node.inputs[0].device if node.op is to_device else node.device
    xp = array_module(device)
    with using(device):  # an optimiser's settings arrive as numbers on the host
        return node.op.compute(
            xp, *(x if type(x) is tuple else xp.asarray(x) for x in inputs), **node.attrs
        )


def blame(error: Exception, node: Node) -> None:
    """Say in the error which node it came from, and which line defined that."""
    source = Sources().source(node.calls or ())
    where = f"It happened in {label(node)}"
    where += f", defined at {source}: {source.text}" if source and source.text else "."
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error}\n{where}",)
    else:
        error.add_note(where)
