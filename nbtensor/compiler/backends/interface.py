"""What a back end is given, and what it makes of that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nbtensor.graph.devices import Array
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.node import Node
from nbtensor.graph.subgraph import Subgraph


class Direct(NamedTuple):
    """An output whose array overlaps no other, unless it is the very array of `feed`."""

    output: int
    feed: int | None = None
    lasting: bool = False  # a step that fails must leave the array as it was


class ProgramSpec(NamedTuple):
    """Graphs to be compiled together. Running one of them once is a *step*.

    The first inputs of each are its *feeds*, which get new values at every step. The others are
    the *state*, which the graphs share and a runner keeps from step to step. A piece of state is
    known by its *slot*, its place among those inputs. Updates take effect when a step succeeds.
    """

    graphs: Sequence[Subgraph]
    feeds: int
    batched: bool  # a feed is some rows that the step picks from an array, and not all of it
    bfloat16: bool = False  # is what products of float32 arrays multiply in
    # For one graph that is not batched: the outputs that kernels may write where they are wanted.
    # Any other is copied there when the step has succeeded.
    direct: tuple[Direct, ...] = ()
    # Likewise, the feeds that stay as they are until the runner is told otherwise. With None,
    # nothing at all is kept from one call to the next.
    unchanging: tuple[int, ...] | None = None
    eager: bool = False  # it is a part of eager code, and each call is one step

    def slots(self, graph: Subgraph) -> dict[Node, int]:
        """The slot of each of a graph's inputs that is state."""
        return {node: slot for slot, node in enumerate(graph.inputs[self.feeds :])}

    def updated_slots(self) -> set[int]:
        pairs = ((graph, self.slots(graph)) for graph in self.graphs)
        return {slots[node] for graph, slots in pairs for node in graph.updates}

    def check(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> int:
        """The number of steps in `rows`, which has one row of row numbers for each."""
        feeds = self.graphs[number].inputs[: self.feeds]
        if not self.batched:
            check_arrays(feeds, data)
            return len(rows)
        for feed, array in zip(feeds, data, strict=True):
            if (array.shape[1:], array.dtype) != (feed.shape[1:], feed.dtype):
                raise ShapeError(
                    f"The step was compiled for batches of shape {feed.shape} and dtype "
                    f"{feed.dtype}, but the data has shape {array.shape} and dtype {array.dtype}."
                )
            if not array.flags.c_contiguous or rows.shape[1:] != feed.shape[:1]:
                raise ShapeError(
                    f"The step takes {feed.shape[0]} rows of contiguous data at a time, but got "
                    f"row numbers of shape {rows.shape} and data with strides {array.strides}."
                )
        if rows.size and data:
            count = min(map(len, data))
            # Seen as unsigned, a negative number is huge, so one pass finds both faults.
            if rows.dtype != np.int64 or rows.view(np.uint64).max() >= count:
                raise IndexError(
                    f"Rows {rows.min()} to {rows.max()} ({rows.dtype}) were asked for, but the "
                    f"data has {count}, which are numbered in int64."
                )
        return len(rows)

    def empty_outputs(self, number: int, steps: int) -> list[NDArray[Any]]:
        return [np.empty((steps, *y.shape), y.dtype) for y in self.graphs[number].outputs]


def check_arrays(
    nodes: Sequence[Node], arrays: Sequence[NDArray[Any]], write: bool = False
) -> None:
    """Raise unless native code can take these arrays for the values of these nodes."""
    for node, array in zip(nodes, arrays, strict=True):
        usable = array.flags.carray if write else array.flags.c_contiguous
        if (array.shape, array.dtype) != (node.shape, node.dtype) or not usable:
            raise ShapeError(
                f"{node} cannot be {'written to' if write else 'read from'} an array of shape "
                f"{array.shape} and dtype {array.dtype} with strides {array.strides}."
            )


class Runner(Protocol):
    """A program with state of its own."""

    def load(self, state: Sequence[Array]) -> None:
        """Copy in the state, by slot."""

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Array]:
        """Run steps of one of the graphs and return their outputs.

        If a step fails, it changes nothing, and the outputs end before it.
        """

    def prepare_call(
        self, inputs: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
    ) -> Callable[[], bool]:
        """A quick way to take one step that is not batched, from some arrays into others."""

    def read(self, slot: int) -> Array | None:
        """The present value of some state; None if it is empty. Copy it to keep it."""


class Program(Protocol):
    backend: str
    threads: int

    def runner(self) -> Runner: ...
