"""A model as a tree of layers, each a run of operations. Repeated blocks form a stack."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from nbtensor.display.explorer import wording
from nbtensor.display.explorer.hierarchy import LONGEST_RUN, in_runs
from nbtensor.display.explorer.items import Item
from nbtensor.display.explorer.model.batch import Axes
from nbtensor.display.explorer.nesting import DEEPEST_SCOPE
from nbtensor.display.explorer.snapshot import GraphSnapshot
from nbtensor.graph.scopes import Scope

_FEW_BOXES = 8  # as many as a column shows at once


@dataclass(eq=False)
class Layer:
    """A call of a module, a group of them, one operation, an input or a weight."""

    name: str
    path: str  # a module's is its prefix in the state_dict
    kind: str
    items: list[Item]
    children: list[Layer] = field(default_factory=list)
    is_module: bool = False
    is_stack: bool = False  # its children are alike
    parent: Layer | None = None
    number: int = -1
    weights: list[Layer] = field(default_factory=list)  # those that no child module has
    parameters: int = 0
    attention: list[Item] = field(default_factory=list)  # the weights of each attention inside

    @property
    def output(self) -> Item:
        """The last value that is read from outside; of a recurrence, that of all its steps."""
        if self.items[-1].several and self.items[-1].readers:
            return self.items[-1].readers[0][0]  # the first of its results
        last = self.items[-1].place
        leaving = [x for x in self.items if all(r.place > last for r, _ in x.readers[-1:])]
        leaving = [x for x in leaving if not x.several] or self.items
        return max(reversed(leaving), key=lambda x: x.size if self.is_recurrent else 0)

    @property
    def results(self) -> int:
        """How many of its values are read from outside."""
        last = self.items[-1].place
        leaving = (x for x in self.items if x.readers and x.readers[-1][0].place > last)
        return sum(x.flows and not x.several for x in leaving)

    @property
    def is_recurrent(self) -> bool:
        return not any(c.is_module for c in self.children) and any(
            x.op in ("rnn", "gru", "lstm") for x in self.items
        )

    @property
    def is_attention(self) -> bool:
        """Whether it computes one attention itself, and not in a module that it calls."""
        return len(self.attention) == 1 and not any(
            child.attention for child in self.children if child.is_module or child.children
        )

    def lineage(self) -> list[Layer]:
        """From the whole model to this layer."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def walk(self) -> Iterator[Layer]:
        yield self
        for inner in (*self.children, *self.weights):
            yield from inner.walk()


class Layers:
    def __init__(self, snapshot: GraphSnapshot, classes: int = 0) -> None:
        """Of several results, the output is the first with a score for each of `classes`."""
        operations = self._operations = snapshot.operations
        first = [x for x in operations[0].inputs if not x.is_weight and not x.literal]
        self.inputs = [leaf for leaf in snapshot.leaves if _is_data(leaf)] or first[:1]
        self.inputs.sort(key=lambda leaf: leaf.readers[0][0].place if leaf.readers else 1e18)
        self.from_data = set(self.inputs)
        for item in operations:
            if not self.from_data.isdisjoint(item.inputs):
                self.from_data.add(item)
        # Building a mask or turning a weight round is no step of the data's way.
        shown = [x for x in operations if x in self.from_data or (x.flows and not weight_of(x))]
        self._chains = {item: _chain(item.scope) for item in shown or operations}
        top = self._nested(shown or operations, 0)
        models = [layer for layer in top if layer.is_module]
        if len(models) == 1 and models[0].children:  # as with a model and then its loss
            model = models[0]
            top[top.index(model) : top.index(model) + 1] = model.children
            self.name = model.kind
            self.output = snapshot.root if snapshot.root in model.items else model.output
        else:
            self.name, self.output = wording.name(snapshot.root) or "Graph", snapshot.root
        if classes and self.output.shape[-1:] != (classes,):
            scores = (x for x in snapshot.roots if x.shape[-1:] == (classes,))
            self.output = next((x for x in scores if x.dtype.kind == "f"), self.output)
        given = [Layer(wording.name(x) or "input", "", "input", [x]) for x in self.inputs]
        self.whole = Layer(self.name, "", "", shown or operations, [*given, *top])
        self._finish(self.whole)
        self.numbered = list(self.whole.walk())
        for number, layer in enumerate(self.numbered):
            layer.number = number

    @cached_property
    def axes(self) -> Axes:
        products = (
            x
            for x in reversed(self._operations[: self.output.place + 1])
            if x.op.startswith(("linear", "matmul", "conv")) and x in self.from_data
        )
        head = next((x for x in products if weight_of(x.inputs[1])), None)
        return Axes(self.inputs, self._operations, self.output, head)

    def links(self, group: Layer) -> list[tuple[int, int]]:
        """Which children of `group` read which, by their places. −1 is what comes from outside."""
        leaves = {c.items[0]: i for i, c in enumerate(group.children) if c.kind == "input"}
        starts = [c.items[0].place for c in group.children]
        found: dict[tuple[int, int], None] = {}
        for reader, child in enumerate(group.children):
            for source in (x for item in child.items for x in item.inputs):
                if source in leaves:
                    found[leaves[source], reader] = None
                elif source in self._chains or source in self.from_data:
                    found[bisect_right(starts, source.place) - 1, reader] = None
        return [(a, b) for a, b in found if a != b]

    def _nested(self, items: list[Item], depth: int) -> list[Layer]:
        found = []
        for scope, run in groupby(items, lambda x: self._chains[x][depth : depth + 1]):
            if not scope:
                found += _operations(list(run))
                continue
            inside, own = list(run), scope[0]
            children = self._nested(inside, depth + 1)
            children = children if len(inside) > 1 or children[0].is_module else []
            path = own.layer_path or ""
            found.append(Layer(own.name, path, own.kind or "scope", inside, children, True))
        return found

    def _finish(self, layer: Layer) -> None:
        if not layer.is_stack:
            _stack(layer)
        if layer is self.whole and len(layer.children) > _FEW_BOXES:
            _fold_plain_runs(layer)
        if len(layer.children) > LONGEST_RUN:
            layer.children = [_group(run, layer.is_stack) for run in in_runs(layer.children)]
            layer.is_stack = False
        for child in layer.children:
            child.parent = layer
            self._finish(child)
        weights = _weights(layer.items)
        layer.parameters = sum(x.size for x in weights)
        layer.attention = [x for item in layer.items if (x := _attention(item))]
        if not any(child.is_module or child.children for child in layer.children):
            names = ((x, wording.name(x).rpartition(".")[2] or "weight") for x in weights)
            layer.weights = [
                Layer(name, layer.path and f"{layer.path}.{name}", "parameter", [x], parent=layer)
                for x, name in names
            ]


def weight_of(item: Item) -> Item | None:
    """The weight that `item` is, or is a view of."""
    while item.rule and item.rule.is_view and item.inputs:
        item = item.inputs[0]
    return item if item.is_weight and not _is_data(item) else None


def _operations(items: list[Item]) -> list[Layer]:
    """A box for each, but for those that only serve a neighbour, as inside a recurrent layer."""
    found: list[Layer] = []
    for before, item in zip([None, *items], items, strict=False):
        box = Layer(wording.title(item), "", wording.word(item), [item])
        if before and [reader for reader, _ in before.readers] == [item]:
            if before.several:  # this is the one result that is used
                found[-1].items.append(item)
                continue
            if before.op == "add" and all(map(weight_of, before.inputs)):  # two biases
                box.items[:0] = found.pop().items
        found.append(box)
    return found


def _weights(items: list[Item]) -> list[Item]:
    return list(dict.fromkeys(w for x in items for source in x.inputs if (w := weight_of(source))))


def _is_data(leaf: Item) -> bool:
    return bool(leaf.name and not leaf.name.is_parameter and not leaf.name.is_buffer and leaf.shape)


def _chain(scope: Scope | None) -> tuple[Scope, ...]:
    found = []
    while scope is not None:
        found.append(scope)
        scope = scope.parent
    return tuple(found[::-1][:DEEPEST_SCOPE])


def _stack(layer: Layer) -> None:
    def likeness(child: Layer) -> object:
        is_block = any(inner.is_module for inner in child.children)
        return (child.kind, child.name.rstrip("0123456789")) if is_block else child

    runs = [list(run) for _, run in groupby(layer.children, likeness)]
    if len(runs) == 1 and len(runs[0]) > 1:
        layer.is_stack = True
        return
    layer.children = []
    for run in runs:
        # Stages such as layer1 and layer2 are stacks themselves, and stay side by side.
        is_stages = any(len({likeness(c) for c in x.children}) == 1 for x in run)
        layer.children += [_group(run, True)] if len(run) > 1 and not is_stages else run


def _fold_plain_runs(layer: Layer) -> None:
    """Single layers between blocks, such as a ResNet's stem, share a box."""
    if any(inner.is_module for child in layer.children for inner in child.children):
        runs = groupby(layer.children, lambda child: not child.children and child.kind != "input")
        layer.children = [
            box
            for is_plain, run in ((is_plain, list(run)) for is_plain, run in runs)
            for box in ([_group(run, False)] if is_plain and len(run) > 2 else run)
        ]


def _group(run: list[Layer], is_stack: bool) -> Layer:
    first, last = run[0], run[-1]
    name, path = (
        first.name if is_stack and first.name == last.name else f"{first.name} … {last.name}",
        "",
    )
    if is_stack and len({x.name.rpartition(".")[0] for x in run}) == 1 and "." in first.name:
        name, path = first.name.rpartition(".")[0], first.path.rpartition(".")[0]
    items = [item for layer in run for item in layer.items]
    return Layer(name, path, first.kind if is_stack else "group", items, run, is_stack=is_stack)


def _attention(item: Item) -> Item | None:
    """If `item` takes a weighted mean by a softmax, the weights, before any dropout."""
    if item.inputs and item.inputs[-1].op == "attention_weights":  # PyTorch's fused attention
        return item.inputs[-1]
    if item.op != "matmul" or len(item.shape) < 3:
        return None
    source = item.inputs[0]
    weights = source = source.inputs[0] if source.op == "dropout" else source
    source = source.inputs[-1] if source.op == "masked" else source
    return weights if source.op == "softmax" else None
