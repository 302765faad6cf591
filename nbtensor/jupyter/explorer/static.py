"""Reading a static graph for the explorer."""

import math
import re
from collections.abc import Callable

import numpy as np

from nbtensor.display import guard
from nbtensor.display.explorer import Explorer, Name, read_graph
from nbtensor.display.explorer.bodies import opened
from nbtensor.display.explorer.content import CLIENT
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.sizes import symbols_in
from nbtensor.graph.walk import ancestry
from nbtensor.jupyter.explorer.view import WHAT, GraphView
from nbtensor.jupyter.front_end import Bundle
from nbtensor.ops.control import Control
from nbtensor.ops.sources import assign, constant, group, pick
from nbtensor.static.contents import Contents
from nbtensor.static.graph import Graph

# The names that a graph gives by itself say no more than the box does.
_AUTOMATIC = re.compile(r"(constant|size|group|assign|assign_add|assign_sub|descend)(_\d+)?")

Namer = Callable[[Node], Name | None]


def view_of_graph(
    graph: Graph, root: Node | None, in_notebook: Namer, depth: int | None, loops: bool
) -> GraphView:
    """The whole graph, or what `root` needs. `in_notebook` knows the user's variables."""
    contents = graph._contents
    roots = _ends(contents) if root is None else [graph._node(root)]
    if not roots:
        return GraphView(None, "An empty graph. Add nodes inside `with graph:`.")

    def explorer() -> Explorer:
        shown = _as_shown(contents, roots)
        names = {
            new: _placed(contents, old, _name(contents, old, in_notebook))
            for old, new in shown.items()
        }
        for node, name in names.items():
            if name and name.declared == "constant" and _is_tiny(node):
                node.value = constant.compute(np, **node.attrs)
        whole = "graph" if root is None else "part"
        snapshot = read_graph([shown[n] for n in roots], {}, names.get, loops=loops, defined=whole)
        return Explorer(snapshot, depth)

    return GraphView(guard.attempt(WHAT, explorer), repr(graph))


def graph_bundle(graph: Graph) -> Bundle:
    """A graph that ends a cell shows its picture."""
    view = view_of_graph(graph, None, lambda node: None, None, True)
    return view._bundle(repr(graph))


def _is_plumbing(contents: Contents, node: Node) -> bool:
    """How the generator counts its draws is no part of a model, nor is a setting that is off."""
    variable = contents.variables.get(node.inputs[0] if node.op is assign else node)
    return variable is not None and variable.role in ("seed", "draws", "setting")


def _ends(contents: Contents) -> list[Node]:
    """The outputs, and the nodes that nothing else needs."""
    nodes = contents.working_nodes()
    needed = {earlier for node in nodes for earlier in (*node.inputs, *node.after)}
    ends = [n for n in nodes if n not in needed and not _is_plumbing(contents, n)]
    return list(dict.fromkeys([*contents.outputs.values(), *reversed(ends)]))


def _as_shown(contents: Contents, roots: list[Node]) -> dict[Node, Node]:
    """Copies of the nodes, in which only the first op of a chain waits for a dependency."""
    shown: dict[Node, Node] = {}
    results: dict[Node, list[Node]] = {}  # of each loop and branch
    for node in ancestry(roots):
        if isinstance(node.op, Control):
            results[node] = opened(node, [shown[source] for source in node.inputs], node.scope)
            continue
        if node.op is pick and node.inputs[0] in results:
            shown[node] = results[node.inputs[0]][node.attrs["part"]]
            continue
        new = shown[node] = node.with_inputs(())
        new.value = node.value
        implied = {earlier for source in node.inputs for earlier in (source, *source.after)}
        new.inputs = tuple(shown[source] for source in node.inputs)
        new.after = tuple(
            shown[n] for n in node.after if n not in implied and not _is_plumbing(contents, n)
        )
    return shown


def _is_tiny(node: Node) -> bool:
    return not symbols_in([node.shape, node.attrs["value"]]) and math.prod(node.shape) <= TINY


def _placed(contents: Contents, node: Node, name: Name | None) -> Name | None:
    """A constant is made wherever it is needed, and a group nowhere."""
    workers = contents.placement.workers
    if name is None or not workers or node.op in (constant, group):
        return name
    return name._replace(worker=f"worker {workers[node]}" if node in workers else CLIENT)


def _name(contents: Contents, node: Node, in_notebook: Namer) -> Name | None:
    path = contents.names[node]
    last = path.rpartition("/")[2]
    own = in_notebook(node) if node.inputs or node.op in (constant, group) else None
    text = own.text if own else ""
    if node in contents.placeholders:
        return Name(last, path=path, declared="placeholder")
    if (variable := contents.variables.get(node)) is not None:
        in_layer = variable.role in ("parameter", "buffer")
        return Name(
            last,
            is_parameter=variable.trainable,
            is_buffer=not variable.trainable,
            path=path,
            declared="layer variable" if in_layer else "variable",
        )
    chosen = node.op in (constant, assign, group) and not _AUTOMATIC.fullmatch(last)
    if chosen or node in contents.outputs.values():
        text = last
    if node.op is constant:
        return Name(text, path=path, declared="constant") if text else None
    return Name(text, path=path, declared="update" if node.op is assign else "")
