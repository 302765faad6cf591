"""What a card says about a node of a static graph, which has no values to show."""

from typing import Any, NamedTuple

from nbtensor.display import html, numbers, palette
from nbtensor.graph.membership import MEMBERS
from nbtensor.graph.node import Node
from nbtensor.graph.sizes import symbols_in
from nbtensor.graph.walk import ancestry

_MOST_NAMES = 6
_ROLES = {
    "parameter": "a layer's parameter",
    "buffer": "a buffer",
    "state": "an optimiser's state",
    "setting": "an optimiser's setting",
    "seed": "the generator's seed",
    "draws": "the generator's count of draws",
}


class NodeFacts(NamedTuple):
    name: str
    kind: str
    rows: tuple[tuple[str, str], ...]
    note: str


def node_facts(node: Node) -> NodeFacts | None:
    """None unless the node is in a static graph."""
    if (member := MEMBERS.get(node)) is None:
        return None
    rows, kind, note = [("node", member.name)], member.kind, "no values until a session runs it"
    inputs = node.inputs
    if kind == "placeholder":
        note = f"each run gives its values: feed={{{member.name!r}: …}}"
    elif kind == "variable" and (graph := member.graph()) is not None:
        rows += _variable_rows(graph._contents.variables[node])
        note = "each session keeps its own values"
    elif kind == "assign":
        rows.append(("updates", _mention(inputs[0])))
        kind, inputs, note = "update", inputs[1:], "takes effect at the end of a run that needs it"
    elif kind == "group":
        note = "has no value: a run that needs it needs all of these"
    if inputs:
        rows.append(("reads", numbers.listed([_mention(x) for x in inputs], _MOST_NAMES)))
    if node.after:
        rows.append(("after", numbers.listed([_name(x) for x in node.after], _MOST_NAMES)))
    if free := sorted(symbols_in(node.shape)):
        rows.append(("free", ", ".join(free)))
    return NodeFacts(member.name, kind, tuple(rows), note)


def facts_html(facts: NodeFacts) -> str:
    rows = "".join(
        f'<div style="display:flex;gap:10px;margin-bottom:3px;align-items:baseline">'
        f'<span style="flex:none;width:52px;font-size:11px;opacity:{palette.MUTED}">{label}</span>'
        f'<span style="{html.MONO};font-size:12px;overflow-wrap:anywhere">'
        f"{html.escape(text)}</span></div>"
        for label, text in facts.rows
    )
    return rows + html.note(facts.note)


def _variable_rows(variable: Any) -> list[tuple[str, str]]:
    start = variable.initial
    if not isinstance(start, Node):
        first = "given values"
    elif start.op.name == "constant" and not getattr(start.attrs["value"], "ndim", 0):
        first = f"all {numbers.number(start.dtype.type(start.attrs['value']).item())}"
    elif any(node.op.name == "uniform" for node in ancestry([start])):
        first = "from random numbers"
    else:
        first = f"computed by {_name(start)}"
    role = [_ROLES[variable.role]] if variable.role in _ROLES else []
    role.append("trainable" if variable.trainable else "not trained")
    return [("is", ", ".join(role)), ("starts", first)]


def _name(node: Node) -> str:
    member = MEMBERS.get(node)
    return member.name if member else node.op.name


def _mention(node: Node) -> str:
    return _name(node) if node.parts else f"{_name(node)} {numbers.shape(node.shape)}"
