"""A traced function, and what a back end makes of one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from nbtensor.graph.devices import Array
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.node import Node


class Routine(NamedTuple):
    """One step of a loop. Every `input` node that is not a feed is state, known by its slot."""

    feeds: list[Node]  # get new rows of data at each step
    outputs: list[Node]  # are handed out at each step
    assigns: list[Node]  # take effect together, when the step has succeeded

    @property
    def roots(self) -> list[Node]:
        return [*self.feeds, *self.outputs, *self.assigns]

    def with_roots(self, roots: list[Node]) -> "Routine":
        feeds, outputs = len(self.feeds), len(self.feeds) + len(self.outputs)
        return Routine(roots[:feeds], roots[feeds:outputs], roots[outputs:])


def check_feeds(routine: Routine, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> int:
    """The number of steps in `rows`, which has one row of row numbers for each."""
    for feed, array in zip(routine.feeds, data, strict=True):
        if (array.shape[1:], array.dtype) != (feed.shape[1:], feed.dtype):
            raise ShapeError(
                f"The step was compiled for batches of shape {feed.shape} and dtype {feed.dtype}, "
                f"but the data has shape {array.shape} and dtype {array.dtype}."
            )
        if not array.flags.c_contiguous or rows.shape[1:] != feed.shape[:1]:
            raise ShapeError(
                f"The step takes {feed.shape[0]} rows of contiguous data at a time, but got row "
                f"numbers of shape {rows.shape} and data with strides {array.strides}."
            )
    if rows.size and data:
        count = min(map(len, data))
        # Seen as unsigned, a negative number is huge, so one pass finds both faults.
        if rows.dtype != np.int64 or rows.view(np.uint64).max() >= count:
            raise IndexError(
                f"Rows {rows.min()} to {rows.max()} ({rows.dtype}) were asked for, but the data "
                f"has {count}, which are numbered in int64."
            )
    return len(rows)


def room_for_outputs(routine: Routine, steps: int) -> list[NDArray[Any]]:
    return [np.empty((steps, *node.shape), node.dtype) for node in routine.outputs]


class Runner(Protocol):
    """A program with state of its own."""

    def load(self, state: Mapping[int, Array]) -> None:
        """Copy in the state, by slot."""

    def run(self, number: int, data: Sequence[NDArray[Any]], rows: NDArray[Any]) -> list[Array]:
        """Run steps of a routine and return their outputs.

        If a step fails, it changes nothing, and the outputs end before it.
        """

    def bind(
        self, data: Sequence[NDArray[Any]], outputs: Sequence[NDArray[Any]]
    ) -> Callable[[], bool]:
        """A quick way to take one step of the first routine on all of `data`, into `outputs`."""

    def read(self, slot: int) -> Array | None:
        """The present value of some state; None if it is empty. Copy it to keep it."""


class Program(Protocol):
    backend: str
    threads: int

    def runner(self) -> Runner: ...
