"""A graph as a compiled function from some arrays to others."""

from collections.abc import Callable, Sequence

import numpy as np

from nbtensor.capture.fingerprints import fingerprint
from nbtensor.compiler.backends.interface import Routine
from nbtensor.compiler.explanation import ProfileInput
from nbtensor.compiler.programs import program_for
from nbtensor.graph.devices import Array
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.walk import ancestry
from nbtensor.ops.movement import reshape
from nbtensor.ops.sources import input_

_BYTES_A_CHECK = 2**16  # can be copied in the time that it takes to check one array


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
        self._runner = self.program.runner()
        self._sources, self._targets = data, [array[None] for array in targets]
        self.call = self._runner.bind(self._sources, self._targets)
        self.profile_input = ProfileInput([routine], self.program.threads, data, dict)

    def pays_to_swap(self, size: int) -> bool:
        """Whether `call_on` is quicker than copying so many bytes."""
        return size >= _BYTES_A_CHECK * (len(self._sources) + len(self._targets) + 8)

    def call_on(self, sources: dict[int, Array], targets: dict[int, Array]) -> bool:
        """Like `call`, with other arrays in some places."""
        return self._runner.bind(
            _swapped(self._sources, sources), _swapped(self._targets, targets)
        )()


def _swapped(rows: Sequence[Array], others: dict[int, Array]) -> list[Array]:
    return [others[place][None] if place in others else row for place, row in enumerate(rows)]
