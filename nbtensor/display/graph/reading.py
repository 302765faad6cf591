"""From nodes to the outline of their picture."""

import linecache
import math
from collections import Counter
from collections.abc import Callable, Iterator

from nbtensor.display import numbers
from nbtensor.display.graph import panels, wording
from nbtensor.display.graph.folding import MOST_BOXES, MOST_LINKS, Unit, fold
from nbtensor.display.graph.outline import Box, Frame, Link, Outline, Panel, Role
from nbtensor.display.graph.structure import Chain, Name, Structure, is_leaf, is_literal, operands
from nbtensor.graph.devices import Array
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.scopes import Scope, user_calls
from nbtensor.ops.sources import variable

_FEW = 4
_MOST_ARGUMENTS = 8
_ORDINALS = ("1st", "2nd", "3rd")


def read_graph(
    root: Node,
    result: Array | None,
    name_of: Callable[[Node], Name | None],
    *,
    depth: int | None = None,
    forward_only: bool = False,
) -> Outline:
    """The outline of all that `root` was computed from.

    Args:
        root: The node of the result.
        result: Its value, which its tensor has even if the graph has not.
        name_of: What the user calls a node, if anything.
        depth: How many levels of scopes to open; None opens as many as fit.
        forward_only: No backward pass will follow, so leave no room for gradients.
    """
    return _Reader(Structure(root, name_of), result, depth, forward_only).outline()


class _Reader:
    def __init__(
        self,
        graph: Structure,
        result: Array | None,
        depth: int | None,
        forward_only: bool,
    ) -> None:
        self.graph, self.root = graph, graph.root
        self.result, self.forward_only = result, forward_only
        self.folding = fold(graph, depth)
        self.places = {unit: place for place, unit in enumerate(self.folding.members)}
        self.names = {node: wording.tidy(name.text) for node, name in graph.names.items()}
        self.all_tiny = all(_size(node) <= TINY for node in graph.nodes)
        self.devices_differ = len({node.device for node in graph.nodes}) > 1
        self.frames: dict[Scope, Frame] = {}
        self.parameters: Counter[Scope | None] = Counter()  # None counts those of all scopes
        self.models: dict[Scope, str] = {}
        for node, chain in graph.chains.items():
            if chain and node.op is variable and is_leaf(node):
                self.parameters.update(dict.fromkeys((None, *chain), _size(node)))
                if node in graph.names:
                    self.models |= _model_named(graph.names[node].text, chain)

    def outline(self) -> Outline:
        root, nodes = self.root, self.graph.nodes
        boxes = {unit: self._box(unit, members) for unit, members in self.folding.members.items()}
        shapes = {source.shape for source, _ in self.folding.links} | {root.shape}
        links = [
            Link(
                boxes[self.folding.unit_of[source]], boxes[unit], self._label(source, unit, shapes)
            )
            for source, unit in self.folding.links
        ]
        count = numbers.count(_operations(nodes), "operation")
        if self.parameters[None]:
            count += f" · {numbers.count(self.parameters[None], 'parameter')}"
        shown = tuple(boxes.values())
        alarms = {"values": [b.value for b in shown], "gradients": [b.gradient for b in shown]}
        return Outline(
            name=self.names.get(root, ""),
            formula=wording.formula(nodes, self.names) if len(boxes) == len(nodes) else "",
            shape=numbers.shape(root.shape),
            dtype=str(root.dtype),
            device=str(root.device),
            count=count,
            alarms=tuple(
                f"NaN or inf in {where}"
                for where, found in alarms.items()
                if any(panel and panel.alarm for panel in found)
            ),
            boxes=shown,
            links=tuple(links),
            notes=tuple(self._notes(shown, shapes)),
        )

    def _box(self, unit: Unit, members: list[Node]) -> Box:
        if unit is None:
            count = _operations(members)
            title = numbers.count(count or len(members), "earlier operation" if count else "input")
            return Box(Role.EARLIER, title, function=title)
        last = members[-1]
        chain = self.graph.chains[last][: self.folding.depth]
        name = self.names.get(last, "")
        remarks: list[str] = []
        if isinstance(unit, Scope):
            role, title = Role.BLOCK, self._scope_name(unit)
            function = title if title.isidentifier() else f"{wording.tidy(unit.kind)}[{title}]"
            remarks = self._describe_block(unit, members)
            arguments = [self._argument(n) for n, reader in self.folding.links if reader is unit]
        elif is_leaf(unit):
            role, function, arguments = Role.LEAF, "", []
            name = name or (wording.literal(unit) if is_literal(unit) else "")
            title = _within(name, chain) or unit.op.name
        else:
            role, title = Role.OPERATION, wording.title(unit, self.names)
            function, remarks = wording.word(unit), wording.settings(unit)
            arguments = [self._argument(source) for source in operands(unit)]
            if len(arguments) > _MOST_ARGUMENTS:
                arguments[_MOST_ARGUMENTS - 1 : -1] = ["…"]
            arguments += [wording.key_text(unit.attrs["key"])] if "key" in unit.attrs else remarks
        return Box(
            role,
            title,
            frame=self._frame(chain),
            name=name,
            function=function,
            arguments=tuple(arguments),
            shape="" if last.parts else numbers.shape(last.shape),
            remarks=tuple(remarks),
            device=str(last.device) if self.devices_differ else "",
            hint=_hint(last, function or name or title),
            value=self._value(last, role),
            gradient=self._gradient(last),
        )

    def _argument(self, node: Node) -> int | str:
        if is_literal(node):
            return wording.literal(node)
        return self.places[self.folding.unit_of[node]]

    def _describe_block(self, scope: Scope, members: list[Node]) -> list[str]:
        kinds = list(dict.fromkeys(wording.word(n) for n in members if not is_leaf(n)))
        what = scope.kind or ", ".join(kinds[:3]) + (", …" if len(kinds) > 3 else "")
        size = numbers.count(_operations(members), "operation")
        if self.parameters[scope]:
            size = numbers.count(self.parameters[scope], "param")
        return [size] if what == self._scope_name(scope) else [wording.tidy(what), size]

    def _scope_name(self, scope: Scope) -> str:
        return wording.tidy(self.models.get(scope, scope.name))

    def _frame(self, chain: Chain) -> Frame | None:
        frame = None
        for scope in chain:
            if scope not in self.frames:
                name = self._scope_name(scope)
                remarks = [wording.tidy(scope.kind)] if scope.kind not in ("", name) else []
                if self.parameters[scope]:
                    remarks.append(numbers.count(self.parameters[scope], "param"))
                self.frames[scope] = Frame(name, " · ".join(remarks), frame)
            frame = self.frames[scope]
        return frame

    def _value(self, node: Node, role: Role) -> Panel | None:
        if node.parts or not all(isinstance(size, int) for size in node.shape):
            return None
        value = self.result if node is self.root else node.value
        if value is not None:
            return panels.panel(value, self._most_digits(node), is_gradient=False)
        # A leaf's tensor still has its values, so "freed" would mislead.
        return panels.FREED if role is not Role.LEAF and _size(node) > TINY else None

    def _gradient(self, node: Node) -> Panel | None:
        gradient = (self.root.gradients or {}).get(node.number)
        if gradient is not None:
            return panels.panel(gradient, self._most_digits(node), is_gradient=True)
        awaited = node.tracked and not node.parts and not self.forward_only
        return panels.NO_GRADIENT if awaited and 0 < _size(node) <= TINY else None

    def _most_digits(self, node: Node) -> int:
        """In a real model, a table of one layer's biases would be the largest thing in sight."""
        return TINY if self.all_tiny or node.op is not variable else _FEW

    def _label(self, source: Node, reader: Unit, shapes: set[tuple[object, ...]]) -> str:
        label = numbers.shape(source.shape) if source.shape and not _all_single(shapes) else ""
        if isinstance(reader, Node) and wording.order_is_unclear(reader, self.names):
            inputs = operands(reader)
            if source in inputs and self.folding.unit_of[source] is not None:
                label = f"{_ORDINALS[inputs.index(source)]} {label}".rstrip()
        return label

    def _notes(self, boxes: tuple[Box, ...], shapes: set[tuple[object, ...]]) -> Iterator[str]:
        if blocks := sum(box.role is Role.BLOCK for box in boxes):
            yield (
                f"{numbers.count(blocks, 'scope')} folded. "
                f"depth={self.folding.depth + 1} opens one more level."
            )
        if boxes[0].role is Role.EARLIER:
            yield (
                f"Only the end is drawn: a picture holds {MOST_BOXES} boxes and {MOST_LINKS} "
                "arrows. Operations inside nbt.scope(name) can be folded into one box."
            )
        if any(box.value is panels.FREED for box in boxes):
            yield f"Values of more than {TINY} elements were freed; record(keep=True) keeps them."
        if len(self.graph.nodes) == 1:
            yield "No operation was recorded. Compute the tensor inside `with nbt.record():`."
        elif _all_single(shapes) and self.root.shape:
            yield f"Every value has shape {numbers.shape(self.root.shape)}."


def _size(node: Node) -> int:
    """How many elements `node` has; 0 if that depends on a symbol."""
    size = math.prod(node.shape)
    return size if isinstance(size, int) else 0


def _all_single(shapes: set[tuple[object, ...]]) -> bool:
    """Whether the values all have the same shape of one element, which is best said once."""
    return len(shapes) == 1 and all(size == 1 for shape in shapes for size in shape)


def _operations(nodes: list[Node]) -> int:
    return sum(not is_leaf(node) for node in nodes)


def _model_named(parameter: str, chain: Chain) -> dict[Scope, str]:
    """A model's scope bears only its class, but `net.0.weight` gives away that it is `net`."""
    modules = [scope for scope in chain if scope.kind]
    variable_name, _, path = parameter.rpartition(".")[0].partition(".")
    if modules and variable_name and path == ".".join(scope.name for scope in modules[1:]):
        return {modules[0]: variable_name}
    return {}


def _within(name: str, chain: Chain) -> str:
    """`layer1.weight` is just `weight` inside the frame of `layer1`."""
    path, _, last = name.rpartition(".")
    inside = chain and (chain[-1].kind or path.rpartition(".")[2] == chain[-1].name)
    return last if inside else name


def _hint(node: Node, what: str) -> str:
    """What the pointer reveals: the full name, shape, dtype, device and the line of code."""
    hint = f"{what}: {numbers.shape(node.shape)} {node.dtype} on {node.device}"
    calls = user_calls(node.calls or [])
    if calls and calls[0].line and not is_leaf(node):
        source = linecache.getline(calls[0].file, calls[0].line).strip()[:100]
        if source.isprintable():
            hint += f"\nline {calls[0].line}{': ' if source else ''}{source}"
    return hint
