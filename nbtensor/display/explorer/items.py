"""A copy of a graph's nodes and values. It refers to no node or array, so it keeps none alive."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nbtensor.arrays import random
from nbtensor.debug.history import History
from nbtensor.display import numbers
from nbtensor.display.card import summarise
from nbtensor.display.card.sources import Array
from nbtensor.display.card.statistics import Statistics, measure
from nbtensor.display.card.summary import Summary
from nbtensor.display.explorer.replay import Replay
from nbtensor.graph.devices import CPU, move
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.source import Source, Sources
from nbtensor.ops.activations import dropout
from nbtensor.ops.indexing import in_range, labels
from nbtensor.ops.logic import copy
from nbtensor.ops.random import uniform
from nbtensor.ops.recurrence import Recurrence
from nbtensor.ops.slicing import OnlyAt, index
from nbtensor.ops.sources import constant, group, pick, positions, variable

COPY_BYTES = 32 * 2**20  # of all the copies in one view, tiny arrays apart

_MOST_SUMMARIES = 48
_PIECE = 2**16  # elements

Fetch = Callable[[], Array | None]

Turns = tuple[int, ...]  # which turn it is of each enclosing loop, outermost first

_SAMPLERS = {random.__file__}


class Quantity:
    __slots__ = ("_array", "_fetch", "_norm", "_statistics", "_summary", "shape", "size")

    def __init__(self, array: Array) -> None:
        self._array: Array | None = array
        self.shape, self.size = array.shape, array.size
        self._fetch: Fetch | None = None
        self._norm: float | None = None
        self._statistics: Statistics | None = None
        self._summary: Summary | None = None

    @property
    def array(self) -> Array | None:
        """None if it was dropped, and cannot be computed again."""
        found = self._fetch() if self._fetch else None
        return self._array if found is None else np.asarray(move(found, CPU))

    @property
    def statistics(self) -> Statistics:
        if self._statistics is None:
            array = self.array
            assert array is not None
            self._statistics = measure(array)
        return self._statistics

    @property
    def norm(self) -> float:
        """The Euclidean length; NaN or infinity if any element is."""
        if self._norm is None:
            if self._array is not None and self._array.dtype.itemsize <= 4:
                self._norm = length(np.asarray(move(self._array, CPU)))
            elif self.size == 0:
                self._norm = 0.0
            elif (found := self.statistics).finite < found.size:
                self._norm = math.nan if found.nans else math.inf
            else:
                self._norm = found.norm
        return self._norm

    def summary(self, *, images: bool) -> Summary | None:
        """What its card shows. None if it is empty, or if not even that was kept."""
        array = self.array
        return self._summary if array is None else summarise(array, images=images)

    def drop_array(self, *, with_summary: bool) -> None:
        """Keep the figures and drop the array."""
        assert self._array is not None
        self._statistics = self.statistics
        if with_summary:
            self._summary = summarise(self._array, images=False)
        self._array = None

    def leave_to(self, fetch: Fetch, *, with_norm: bool) -> None:
        """Drop the array, which `fetch` computes again when it is needed."""
        if with_norm:
            self._norm = self.norm
        self._array, self._fetch = None, fetch


def length(array: Array) -> float:
    """The Euclidean length, in pieces of float64, in which no square overflows or vanishes."""
    if array.size <= _PIECE:
        wide = array.astype(np.float64)
        return math.sqrt(np.vdot(wide, wide))
    flat = array.ravel("K")
    return math.sqrt(sum(length(flat[i : i + _PIECE]) ** 2 for i in range(0, flat.size, _PIECE)))


@dataclass
class CopyBudget:
    """Makes the quantities of one view. None refers to the array that it was made from."""

    limit: int
    nbytes: int = 0
    summaries: int = 0

    def keep(self, array: Array, fetch: Fetch | None = None, *, with_norm: bool = True) -> Quantity:
        if array.size <= TINY or self.nbytes + array.nbytes <= self.limit:
            self.nbytes += array.nbytes
            return Quantity(np.array(array if type(array) is np.ndarray else move(array, CPU)))
        quantity = Quantity(array)
        if fetch:
            quantity.leave_to(fetch, with_norm=with_norm)
        else:
            self.summaries += 1
            quantity.drop_array(with_summary=self.summaries <= _MOST_SUMMARIES)
        return quantity


if TYPE_CHECKING:
    from nbtensor.display.explorer.hierarchy import Part


class Name(NamedTuple):
    """What the user calls a node."""

    text: str
    is_parameter: bool = False
    is_buffer: bool = False
    path: str = ""  # in a static graph, its full name there; `text` may then be empty
    declared: str = ""  # there: "placeholder", "variable", "layer variable", "constant", "update"
    worker: str = ""  # there, if it is split: "worker 0" or "client"


class CallSite(NamedTuple):
    """One place in the program, with the calls that led to it."""

    number: int
    order: tuple[int, ...]  # grows as straight-line code runs
    source: Source | None


class GradientShare(NamedTuple):
    """What one reader adds to a gradient: to all of it, or to the part at `key`."""

    amount: Quantity
    key: tuple[Any, ...] | None = None


class Item:
    """One leaf, operation or plain number."""

    after: tuple[Item, ...] = ()
    literal = ""  # a plain number, which is written into the op that uses it
    name: Name | None = None
    path = declared = worker = ""  # see `Name`
    site: CallSite | None = None
    value: Quantity | None = None
    gradient: Quantity | None = None
    shares: dict[int, GradientShare] | None = (
        None  # by position, for inputs that have other readers too
    )
    seconds: float | None = None
    through_time: list[Quantity] | None = None  # a fused recurrence's gradient at each step
    place = -1  # among the operations
    turns: Turns = ()
    part: Part

    def __init__(self, node: Node, inputs: tuple[Item, ...], flows: bool) -> None:
        self.op, self.kind = node.op.name, node.op.kind
        self.rule = node.op if node.op.repeatable else None
        self.attrs = node.attrs if inputs else {}
        self.number, self.scope = node.number, node.scope
        self.shape, self.dtype, self.device = node.shape, node.dtype, node.device
        self.several = bool(node.parts)
        self.inputs = inputs
        self.flows = flows  # the result's gradient passes through
        self.readers: list[tuple[Item, int]] = []  # each with the position of this among its inputs
        self.is_weight = False

    @property
    def size(self) -> int:
        """How many elements it has; 0 if that depends on a symbol, or if it has several outputs."""
        size = math.prod(self.shape)
        return size if isinstance(size, int) and not self.several else 0

    @property
    def steps(self) -> int:
        """How many steps it takes inside, if it is a whole recurrence such as `lstm`."""
        steps = self.inputs[0].shape[0] if isinstance(self.rule, Recurrence) else 0
        return steps if isinstance(steps, int) else 0

    @property
    def paths(self) -> list[tuple[Item, int]]:
        """The readers that hand a gradient back, in the order in which they do."""
        return [edge for edge in reversed(self.readers) if edge[0].flows] if self.flows else []

    def share(self, position: int) -> GradientShare | None:
        """What this op adds to the gradient of an input, if that is known."""
        if self.shares and position in self.shares:
            return self.shares[position]
        source = self.inputs[position]
        alone = source.gradient and len(source.readers) == 1
        return GradientShare(source.gradient) if alone and source.gradient else None


class Items:
    """The items behind the roots of `history`, oldest first."""

    def __init__(
        self, history: History, name_of: Callable[[Node], Name | None], replay: Replay | None = None
    ) -> None:
        self._replay = replay if replay and replay.is_exact else None
        self.leaves: list[Item] = []
        self.operations: list[Item] = []
        self.budget = CopyBudget(COPY_BYTES // 8 if self._replay else COPY_BYTES)
        self._sources = Sources()
        self._sites: dict[object, CallSite] = {}
        found = self._copy(history, name_of)
        self.roots = [found[root] for root in history.roots]
        for node, item in found.items():
            if item.flows and item.inputs and node.op is not pick:
                self._note_shares(history, _maker(node), item)
        for item in reversed(self.operations):
            if item.site is None and item.readers:  # a view gets its node only when it is read
                item.site = item.readers[0][0].site
        del self._sources, self._sites

    def _copy(self, history: History, name_of: Callable[[Node], Name | None]) -> dict[Node, Item]:
        operands: dict[Node, Any] = dict.fromkeys(history.roots)
        draws = _draws(history, name_of)
        for node in reversed(history.nodes):
            if node in operands:
                operands[node] = sources = () if node in draws else _operands(_maker(node))
                for source in (*sources, *node.after):
                    operands[source] = None
        found: dict[Node, Item] = {}
        for node in history.nodes:
            if node not in operands:
                continue
            inputs = tuple([found[source] for source in operands[node]])
            item = found[node] = Item(_maker(node), inputs, node in history.reached)
            item.number = node.number
            if node in draws:
                item.op, item.kind, item.rule = draws[node], uniform.kind, uniform
            if (value := history.values.get(node)) is not None and not node.parts:
                item.value = self.budget.keep(
                    value, self._later(Replay.value, node), with_norm=False
                )
            name = name_of(node)
            if name is not None:
                item.path, item.declared, item.worker = name.path, name.declared, name.worker
            is_number = node.op is constant and not node.shape and not item.declared
            if is_number and node not in history.roots:
                item.literal = _literal(node.attrs["value"])
                continue
            item.name = name if name and name.text else None
            if (gradient := history.gradients.get(node)) is not None:
                item.gradient = self.budget.keep(gradient, self._later(Replay.gradient, node))
            if node.after:
                item.after = tuple(found[n] for n in node.after if not found[n].literal)
            if not inputs and node.op is not group:
                item.is_weight = node.op is variable and node.attrs.get("owner", True) is not None
                item.is_weight |= bool(name and name.declared and name.is_parameter)
                self.leaves.append(item)
                continue
            for position, read in enumerate(inputs):
                read.readers.append((item, position))
            item.place, item.seconds = len(self.operations), getattr(node, "seconds", None)
            item.site = self._site(node.calls) if node.calls else None
            self.operations.append(item)
        return found

    def _later(self, method: Callable[..., Any], node: Node, *more: int) -> Fetch | None:
        return partial(method, self._replay, node.number, *more) if self._replay else None

    def _site(self, calls: Any) -> CallSite:
        places = self._sources.places(calls)
        if (site := self._sites.get(places)) is None:
            site = CallSite(len(self._sites), tuple(calls[::-2]), self._sources.source(calls))
            self._sites[places] = site
        return site

    def _note_shares(self, history: History, node: Node, item: Item) -> None:
        recurrent = item.several and item.steps > 1
        wrts = [
            wrt
            for wrt, source in enumerate(item.inputs)
            if source.flows and (len(source.readers) > 1 or (recurrent and wrt == 0))
        ]
        if wrts and (found := history.shares(node, wrts)):
            keep = self.budget.keep
            item.shares = {
                wrt: GradientShare(keep(s.g, self._later(Replay.share, node, wrt)), s.key)
                if type(s) is OnlyAt
                else GradientShare(keep(s, self._later(Replay.share, node, wrt)))
                for wrt, s in zip(wrts, found, strict=True)
            }
            if recurrent and wrts[0] == 0:
                item.through_time = [keep(step) for step in found[0]]


def _maker(node: Node) -> Node:
    """`x[3]` is an index and then, as in NumPy, a copy. To the user it is one operation."""
    is_element = node.op is copy and not node.shape and node.inputs[0].op is index
    return node.inputs[0] if is_element else node


def _draws(history: History, name_of: Callable[[Node], Name | None]) -> dict[Node, str]:
    """Random numbers, with the function that drew them. How it does so is no part of a model."""
    found: dict[Node, str] = {}
    if not any(node.op is uniform for node in history.nodes):
        return found

    def is_inside(node: Node) -> bool:
        return node in found or not (node.inputs or node.shape or node.tracked or name_of(node))

    for node in history.nodes:
        if node.op is not uniform and not (node.inputs and all(map(is_inside, node.inputs))):
            continue
        codes: Any = (node.calls or ())[::2]
        if names := [code.co_name for code in codes if code.co_filename in _SAMPLERS]:
            found[node] = "uniform" if names[-1] == "unit" else names[-1]
    return found


def _operands(node: Node) -> tuple[Node, ...]:
    """The inputs as the user gave them: with no random key or noise, and no check on indices."""
    if node.op is uniform or node.op is positions:
        return ()
    return tuple([_unchecked(n) for n in (node.inputs[:1] if node.op is dropout else node.inputs)])


def _unchecked(node: Node) -> Node:
    while node.op is in_range or node.op is labels:
        node = node.inputs[0]
    return node


def _literal(value: Any) -> str:
    """A number as the user would have typed it."""
    value = value.item() if hasattr(value, "item") else value
    return (f"{value:.6g}" if isinstance(value, float) else str(value)).replace("-", numbers.MINUS)
