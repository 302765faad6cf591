"""Modules, and lists, tuples and dicts of arrays, as trees that fold.

`outline` finds the rows without reading any values, and `tree_html` draws them. A tree folds with
`<details>`, which needs no script and survives the sanitizer.
"""

import math
import reprlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from nbtensor.display import html, numbers, palette
from nbtensor.display.card import Card, Subject, subject_of
from nbtensor.display.card.overview import spark_svg
from nbtensor.display.card.page import alarms, card_body
from nbtensor.display.card.sources import is_instance
from nbtensor.display.card.summary import Summary
from nbtensor.display.options import options
from nbtensor.nn.module import Module
from nbtensor.nn.parameter import Parameter

_PLAIN = (list, tuple, dict, OrderedDict, defaultdict)
_DEEPEST = 12
_MOST_CHECKED = 200  # how many items are looked at to tell whether a collection holds arrays

Member = tuple[str, object]

_CARD_BYTES = 150_000  # rows open into cards until these are spent
_FEW_ARRAYS = 3  # so few start open: `a, b` at the end of a cell is there to show the values
_OPEN_ROWS = 40
_SPARK = 80, 16
_BAR = 80
_FIGURES, _GRADIENT = 230, 80  # widths of columns
_NO_MARKER = '<span style="display:inline-block;width:1.06em"></span>'  # as wide as a triangle


@dataclass
class Leaf:
    """An array."""

    key: str
    subject: Subject
    role: str = ""  # "frozen" or "buffer"


@dataclass
class TextRow:
    """Anything that is only named: a number, a string, or an array that is listed elsewhere."""

    key: str
    text: str


@dataclass
class Branch:
    """A collection or a module."""

    key: str
    kind: str
    detail: str = ""  # a module's settings
    length: int = 0
    parameters: int | None = None  # how many numbers a module learns
    rows: list["Row"] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.kind}({self.detail})" if self.detail else self.kind

    @property
    def left_out(self) -> int:
        return self.length - len(self.rows)

    def leaves(self) -> Iterator[Leaf]:
        for row in self.rows:
            if isinstance(row, Branch):
                yield from row.leaves()
            elif isinstance(row, Leaf):
                yield row


Row = Leaf | TextRow | Branch


def is_module(value: object) -> bool:
    """Whether `value` is a module of ours or of PyTorch."""
    return issubclass(type(value), Module) or _is_torch_module(value)


def holds_arrays(value: object) -> bool:
    """Whether `value` is a plain collection with an array among its first items, at any depth."""
    waiting, left = deque([value] if _is_collection(value) else []), _MOST_CHECKED
    while waiting and left > 0:
        holder: Any = waiting.popleft()
        # A share for each, or a long list of lists would use them all up on its top level.
        for item in islice(
            holder.values() if isinstance(holder, dict) else holder, _MOST_CHECKED // 4
        ):
            left -= 1
            if _is_collection(item):
                waiting.append(item)
            elif subject_of(item):
                return True
    return False


def outline(value: object, name: str) -> Branch:
    """The tree of a collection or a module, level by level until `options.rows` are used up."""
    root = _branch(name, value)
    waiting: deque[tuple[Branch, object, str, int]] = deque([(root, value, "", 0)])
    seen = {id(value): name or root.kind}
    room = options.rows
    while waiting:
        branch, holder, path, depth = waiting.popleft()
        # Half is kept back, so that the first of very many branches can still be opened.
        share = room if branch.length <= room else (room + 1) // 2
        for key, member in islice(_members(holder), share if depth < _DEEPEST else 0):
            place = f"{path}.{key}" if path else key
            row = _row(key, member, holder, seen.get(id(member)))
            if isinstance(row, Branch):
                waiting.append((row, member, place, depth + 1))
            if not isinstance(row, TextRow) and not (isinstance(row, Branch) and row.length == 0):
                seen[id(member)] = place
            branch.rows.append(row)
            room -= 1
    return root


def _row(key: str, value: object, holder: object, seen_as: str | None) -> Row:
    if seen_as is not None:
        return TextRow(key, f"the same as {seen_as}")
    if subject := subject_of(value):
        if not is_module(holder) or subject.attached:
            return Leaf(key, subject)
        is_parameter = isinstance(value, Parameter) or is_instance(value, "torch.nn", "Parameter")
        return Leaf(key, subject, "frozen" if is_parameter else "buffer")
    if is_module(value) or holds_arrays(value):
        return _branch(key, value)
    return TextRow(key, str(value) if isinstance(value, np.number) else _brief(value))


def _branch(key: str, value: Any) -> Branch:
    kind = type(value).__name__
    if not is_module(value):
        return Branch(key, kind, length=len(value))
    count = sum(_size(parameter) for _, parameter in value.named_parameters())
    return Branch(key, kind, value.extra_repr(), len(list(_members(value))), count)


def _size(parameter: Any) -> int:
    subject = subject_of(parameter)  # none for a lazy parameter, which has no shape yet
    return math.prod(parameter.shape) if subject else 0


def _members(holder: Any) -> Iterable[Member]:
    if isinstance(holder, Module):
        return [
            (name, member)
            for name, member in holder._members()
            if isinstance(member, Module | Parameter) or name in holder._buffer_names
        ]
    if _is_torch_module(holder):
        own = [*holder.named_parameters(recurse=False), *holder.named_buffers(recurse=False)]
        return [*own, *holder.named_children()]
    if isinstance(holder, dict):
        return ((key if isinstance(key, str) else _brief(key), x) for key, x in holder.items())
    return zip(getattr(holder, "_fields", map(str, range(len(holder)))), holder, strict=True)


def _is_collection(value: object) -> bool:
    kind = type(value)
    return kind in _PLAIN or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _is_torch_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def _brief(value: object) -> str:
    writer = reprlib.Repr()
    writer.maxstring = writer.maxother = 80
    return writer.repr(value)


def tree_html(value: Any, name: str = "") -> str:
    """The tree of a module, or of a collection that holds arrays."""
    root = outline(value, name)
    with np.errstate(all="ignore"):
        renderer = _Renderer(root)
        body = f'<div style="{html.MONO};min-width:620px">{renderer.rows(root, 0)}</div>'
        header = _header(root, value, renderer)
    return f'<div style="max-width:860px">{html.card(header, body, wide=True)}</div>'


@dataclass(frozen=True)
class _ReadArray:
    card: Card
    body: str  # empty if it does not fit the budget


class _Renderer:
    """Reads the arrays of a tree within one budget of values and of bytes, and draws its rows."""

    def __init__(self, root: Branch) -> None:
        self._root = root
        leaves = list(root.leaves())
        limit = _limit_for_each(leaves)
        self.readings: dict[int, _ReadArray] = {}
        room = _CARD_BYTES
        for leaf in leaves:
            card = leaf.subject.card(read_limit=limit, images=root.parameters is None)
            body = card_body(card) if room > 0 else ""
            room -= len(body)
            self.readings[id(leaf)] = _ReadArray(card, body)
        self._open_leaves = root.parameters is None and len(leaves) <= _FEW_ARRAYS
        self._open_depth = _depth_that_fits(root)
        self._in_grad = any(reading.card.gradient for reading in self.readings.values())
        weights = [leaf for leaf in leaves if leaf.role != "buffer"]
        self._common = {
            fact: values.pop()
            for fact in ("dtype", "device")
            if len(values := {getattr(leaf.subject, fact) for leaf in weights}) == 1
        }

    def badges(self) -> list[str]:
        """For what all the arrays have in common, which their rows then leave out."""
        return [_badge(fact, value) for fact, value in self._common.items()]

    def alarm(self, branch: Branch) -> str:
        cards = [self.readings[id(leaf)].card for leaf in branch.leaves()]
        count = sum(bool(alarms(card)) for card in cards)
        return html.alarm_badge(f"NaN or inf in {numbers.count(count, 'array')}") if count else ""

    def rows(self, branch: Branch, depth: int) -> str:
        rows = [self._row(row, depth) for row in branch.rows]
        if branch.left_out:
            rows.append(_plain(html.note(f"{numbers.count(branch.left_out)} more not shown")))
        return "".join(rows)

    def _row(self, row: Row, depth: int) -> str:
        if isinstance(row, TextRow):
            return _plain(_line([_key(row.key), html.muted(row.text)]))
        if isinstance(row, Leaf):
            return self._leaf(row)
        left = [f"<span>{_key(row.key)} {html.escape(row.title)}</span>", self.alarm(row)]
        if row.parameters is None:
            line = _line([*left, html.muted(numbers.count(row.length, "item"))])
        else:
            line = _line(left, self._share(row.parameters))
        if not row.length:
            return _plain(line)
        return _fold(line, self.rows(row, depth + 1), is_open=depth < self._open_depth)

    def _share(self, parameters: int) -> str:
        if not parameters:
            return ""
        width = max(1, round(_BAR * parameters / (self._root.parameters or parameters)))
        bar = f'<span style="display:block;height:6px;width:{width}px;background:{palette.BORDER}">'
        return (
            _column(f"{bar}</span>", _BAR)
            + _column(f"<b>{numbers.count(parameters)}</b> {html.muted('parameters')}", _FIGURES)
            + _column("", _GRADIENT * self._in_grad)
        )

    def _leaf(self, leaf: Leaf) -> str:
        reading = self.readings[id(leaf)]
        card = reading.card
        left = [f"<span>{_key(leaf.key)} {html.escape(numbers.shape(card.shape))}</span>"]
        facts = {"dtype": card.dtype, "device": card.device}
        left += [_badge(*fact) for fact in facts.items() if fact not in self._common.items()]
        left += [html.badge(leaf.role)] if leaf.role else []
        left += map(html.alarm_badge, alarms(card))
        if card.values and card.values.sampled:
            left.append(html.note("sampled"))
        right = _figures(card) + _column(_gradient(card), _GRADIENT * self._in_grad)
        line = _line(left, right)
        if not reading.body or card.values is None:
            return _plain(line)
        body = f'<div style="padding:6px 0 10px;{html.SANS}">{reading.body}</div>'
        return _fold(line, body, is_open=self._open_leaves)


def _header(root: Branch, value: Any, renderer: _Renderer) -> str:
    title = html.title(root.key, root.title) if root.key else html.title(root.title)
    if root.parameters is None:
        facts = [numbers.count(root.length, "item")]
        subjects = [leaf.subject for leaf in root.leaves()]
        more = "≥ " if _is_cut(root) else ""
    else:
        subjects = [s for s in map(subject_of, value.parameters()) if s]
        frozen = sum(s.source.size for s in subjects if s.source and not s.attached)
        facts = [numbers.count(root.parameters, "parameter")]
        facts += [f"{numbers.count(frozen)} frozen"] if frozen else []
        more = ""
    size = sum(subject.nbytes or 0 for subject in subjects)
    badges = [*map(html.badge, facts), *renderer.badges()]
    badges += [html.badge(more + numbers.byte_size(size))] if size else []
    aside = "rows not shown were not read" if _is_cut(root) else ""
    return html.header(title, *badges, renderer.alarm(root), aside=aside and html.note(aside))


def _is_cut(branch: Branch) -> bool:
    inner = (row for row in branch.rows if isinstance(row, Branch))
    return branch.left_out > 0 or any(map(_is_cut, inner))


def _limit_for_each(leaves: list[Leaf]) -> int:
    """The read limit is for the whole tree: beyond it, each array gets an equal part."""
    subjects = [leaf.subject for leaf in leaves]
    sizes = [x.size for s in subjects for x in (s.source, s.gradient) if x is not None]
    if sum(sizes) <= options.read_limit:
        return options.read_limit
    return max(1, options.read_limit // len(sizes))


def _depth_that_fits(root: Branch) -> int:
    level, shown, depth = root.rows, len(root.rows), 0
    while level := [inner for row in level if isinstance(row, Branch) for inner in row.rows]:
        shown += len(level)
        if shown > _OPEN_ROWS:
            break
        depth += 1
    return depth


def _figures(card: Card) -> str:
    """A small histogram, the range, and the mean and spread."""
    if card.values is None:
        return _column("", _SPARK[0]) + _column(html.muted("no values"), _FIGURES)
    found = card.values.statistics
    low, high = numbers.number(found.low), numbers.number(found.high)
    if not found.finite:
        words = html.muted("no finite value")
    elif card.dtype == "bool":
        words = f"{numbers.count(found.finite - found.zeros)} {html.muted('true')}"
    elif found.low == found.high:
        words = low if found.size == 1 else f"{html.muted('all')} {low}"
    else:
        words = f"{low} … {high} {html.muted('std')} {numbers.number(found.std)}"
    if card.dtype.startswith("complex"):
        words = f"{html.muted('|z|')} {words}"
    return _column(_spark(card.values), _SPARK[0]) + _column(words, _FIGURES)


def _spark(summary: Summary) -> str:
    bars = summary.histogram
    return html.svg_image(spark_svg(bars, _SPARK[1]), *_SPARK, "histogram") if bars else ""


def _gradient(card: Card) -> str:
    if card.gradient is None:
        return ""
    norm = numbers.number(card.gradient.statistics.norm)
    if card.gradient.sampled:
        norm = f"≥ {norm}"
    return f'<span title="norm of the gradient">{html.badge(f"∇ {norm}", palette.GRADIENT)}</span>'


def _badge(fact: str, value: str) -> str:
    return html.device_badge(value) if fact == "device" else html.badge(value)


def _key(text: str) -> str:
    return f"<b>{html.escape(text if len(text) <= 80 else text[:79] + '…')}</b>"


def _column(content: str, width: int) -> str:
    if not width:
        return ""
    return f'<span style="width:{width}px;flex-shrink:0;font-size:11px">{content}</span>'


def _line(left: list[str], right: str = "") -> str:
    """The columns at the right have fixed widths, so they line up at any depth."""
    return (
        '<span style="display:inline-flex;width:calc(100% - 18px);align-items:center;gap:12px">'
        '<span style="display:flex;flex-grow:1;flex-wrap:wrap;align-items:center;gap:2px 8px">'
        f"{''.join(left)}</span>{right}</span>"
    )


def _plain(line: str) -> str:
    return f'<div style="padding:3px 0">{_NO_MARKER}{line}</div>'


def _fold(line: str, inside: str, *, is_open: bool) -> str:
    return (
        f'<details{" open" * is_open}><summary style="padding:3px 0;cursor:pointer">{line}'
        f'</summary><div style="margin-left:4px;padding-left:14px;border-left:1px solid '
        f'{palette.DIVIDER}">{inside}</div></details>'
    )
