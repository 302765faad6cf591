"""A whole card: the header, then the values and the gradient, or the facts of a static node."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.card import tables
from nbtensor.display.card.digits import DigitWriter, digits_html
from nbtensor.display.card.overview import alarm_text, overview_html
from nbtensor.display.card.summary import Digits, Overview, Summary, is_long_vector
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


@dataclass(frozen=True)
class Card:
    """All that a card says, whichever library the array came from."""

    name: str
    shape: tuple[object, ...]  # a size may be a symbol
    dtype: str
    device: str
    nbytes: int | None  # None for a symbolic tensor, which has no values
    values: Summary | None
    attached: bool = False  # whether backward() gives it a gradient
    gradient: Summary | None = None
    recorded: bool = False  # whether it is the result of recorded operations
    memory: str = ""  # "owner", "view", "view of x" or "shared"
    node: NodeFacts | None = None  # if it is in a static graph


def card_html(card: Card) -> str:
    """The card as script-free HTML."""
    with np.errstate(all="ignore"):
        return html.card(card_header(card), card_body(card))


def card_header(card: Card) -> str:
    """The name, the badges, and how much was read."""
    parts = [
        html.title(card.name, numbers.shape(card.shape)),
        html.badge(card.dtype),
        html.device_badge(card.device),
        html.badge("symbolic" if card.nbytes is None else numbers.byte_size(card.nbytes)),
    ]
    if card.node:
        parts[-1] = html.badge(card.node.kind)
        if card.node.kind == "group":
            parts = [html.title(card.name, ""), parts[-1]]
    if card.memory:
        parts.append(html.badge(card.memory))
    if card.values and (masked := card.values.statistics.masked):
        parts.append(html.badge(f"{_at_least(card.values)}{numbers.count(masked)} masked"))
    if card.attached:
        parts.append(html.badge("grad", palette.GRADIENT, filled=card.gradient is not None))
    elif card.recorded:
        parts.append(html.badge("recorded", palette.GRADIENT, filled=False))
    return html.header(*parts, *map(html.alarm_badge, alarms(card)), aside=_coverage(card.values))


def alarms(card: Card) -> list[str]:
    """`1 NaN`, `2 inf in grad`."""
    return [
        _at_least(summary) + alarm + place
        for summary, place in ((card.values, ""), (card.gradient, " in grad"))
        if summary and (alarm := alarm_text(summary.statistics))
    ]


def _at_least(summary: Summary) -> str:
    return "≥ " if summary.sampled else ""


def _coverage(summary: Summary | None) -> str:
    if not isinstance(summary, Overview):
        return ""
    read = numbers.count(summary.statistics.size)
    if summary.sampled:
        total = numbers.count(math.prod(summary.shape))
        return html.note(f"all figures from a sample: {read} of {total} values read")
    return html.note(f"all {read} values read")


def card_body(card: Card) -> str:
    """The values and their statistics, with those of the gradient beside them."""
    if card.values is None and card.node:
        return facts_html(card.node)
    if card.values is None:
        return html.note("no values until it is run" if card.nbytes is None else "empty")
    values = panel(card.values, None, paired=card.attached)
    if not card.attached:
        return values
    if card.gradient is None:
        gradient = (
            f'<div style="margin-top:8px;font-size:11px;opacity:{palette.MUTED}">'
            f"none until<br>{html.code('backward()')}</div>"
        )
    else:
        gradient = panel(card.gradient, palette.GRADIENT, paired=True)
    return sides(("value", values), ("gradient", gradient))


def sides(*captioned: tuple[str, str]) -> str:
    """Panels side by side, each under its caption."""
    # Each side has a rule on its left, and the margin pushes the first of a line out of sight:
    # so the rule between them vanishes when they wrap.
    side = f"min-width:0;padding-left:16px;border-left:1px solid {palette.DIVIDER}"
    parts = (f'<div style="{side}">{html.note(caption)}{body}</div>' for caption, body in captioned)
    return (
        '<div style="display:flex;flex-wrap:wrap;gap:12px 16px;margin-left:-17px">'
        f"{''.join(parts)}</div>"
    )


def panel(summary: Summary, colour: str | None, *, paired: bool) -> str:
    """One array's values and statistics; in half a cell's width if it is `paired` with another."""
    if not isinstance(summary, Digits):
        return overview_html(summary, colour, compact=paired)
    values, found = summary.values, summary.statistics
    digits = digits_html(values, DigitWriter(values, colour, found.largest))
    if values.size == 1:
        return digits
    rows = tables.statistics_rows(found, values.dtype.kind, is_gradient=colour is not None)
    if values.ndim == 2 and len(values) > 1 and not is_long_vector(values.shape):
        return html.row(digits, tables.table(rows), align="flex-end")
    return digits + tables.strip(rows)
