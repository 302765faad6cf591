"""A graph as a compiled function from some arrays, which never move, to others."""

from collections.abc import Callable, Sequence

import numpy as np

from nbtensor.compiler.explanation import Specimen
from nbtensor.compiler.programs import program_for
from nbtensor.compiler.routine import Routine, fingerprint
from nbtensor.graph.devices import Array
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.walk import ancestry
from nbtensor.ops.movement import reshape
from nbtensor.ops.sources import input_


def routine_between(inputs: Sequence[Node], outputs: Sequence[Node]) -> Routine:
    """The part of a graph from `inputs` to `outputs`. Each input is fed a batch of one row."""
    feeds, new = [], {}
    for slot, node in enumerate(inputs):
        attrs = {"shape": (1, *node.shape), "dtype": node.dtype, "slot": slot}
        feeds.append(make_node(input_, (), attrs))
        new[node] = make_node(reshape, (feeds[-1],), {"shape": node.shape})
    for node in ancestry(outputs, lambda node: node not in new):
        if node not in new:
            new[node] = node.with_inputs(tuple(new[source] for source in node.inputs))
    return Routine(feeds, [new[node] for node in outputs], [])


def room_for(node: Node) -> Array:
    return np.zeros(node.shape, node.dtype)


class Bound:
    """`call()` reads `sources`, overwrites `targets`, and is True.

    A call that fails writes nothing. An array may be both a source and a target.
    """

    def __init__(
        self,
        routine: Routine,
        sources: Sequence[Array],
        targets: Sequence[Array],
        threads: int | None,
        traces_alike: Callable[[], bool] = lambda: True,
    ) -> None:
        data = [array[None] for array in sources]
        self.program = program_for([routine], fingerprint([routine]), threads, traces_alike)
        self.call = self.program.runner().bind(data, [array[None] for array in targets])
        self.specimen = Specimen([routine], self.program.threads, data, dict)
