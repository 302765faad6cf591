"""The tables that `%tensors` and `%nbtensor` show."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from nbtensor.display import guard, html, numbers, palette

_KEEPERS = {
    "Out": ("kept only by Out", "%tensors --free frees it"),
    "traceback": ("kept only by the last error", "the next error frees it"),
}
_HEADINGS = ("name", "shape", "dtype", "device", "library", "memory", "")
_BAR = 64


@dataclass(frozen=True)
class ArrayEntry:
    """One array, or `count` of them."""

    name: str
    kind: str  # the library
    shape: str
    dtype: str
    device: str
    held: int  # the bytes that no earlier entry has counted
    note: str = ""
    keeper: str = ""  # "Out" or "traceback", if no variable leads to it
    count: int = 1


@dataclass(frozen=True)
class ArrayListing:
    entries: list[ArrayEntry]  # the largest first
    cut_short: list[str]  # the variables that hold too many objects to look through


def arrays_bundle(listing: ArrayListing, most: int | None) -> dict[str, str]:
    """The `most` largest entries, and a summary of all."""
    shown, notes = listing.entries[:most], _footnotes(listing, most)
    if not shown:
        return {"text/plain": "\n".join(["No live arrays.", *notes])}
    rows = [(x.name, _shape(x), x.dtype, x.device, x.kind, _memory(x), _remarks(x)) for x in shown]
    totals = ", ".join(f"{size} on {device}" for device, size in _totals(listing))
    text = "\n".join([f"{_count(listing)}: {totals}", *_columns([_HEADINGS, *rows]), *notes])
    return guard.bundle("the list of arrays", text, lambda: _arrays_html(listing, shown, notes))


def options_bundle(options: Sequence[tuple[str, object, str]]) -> dict[str, str]:
    rows = [(name, typed(value), meaning) for name, value, meaning in options]
    cells = [
        [f"<b>{html.code(name)}</b>", html.badge(value), html.escape(meaning)]
        for name, value, meaning in rows
    ]
    header = html.header(
        html.title("%nbtensor"), aside=html.note("change with name=value, or reset")
    )
    return {
        "text/plain": "\n".join(_columns(rows)),
        "text/html": html.card(header, html.table(cells)),
    }


def typed(value: object) -> str:
    """An option's value as one would type it."""
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def _arrays_html(listing: ArrayListing, shown: list[ArrayEntry], notes: list[str]) -> str:
    largest = max(shown[0].held, 1)
    rows = [[html.note(heading) for heading in (*_HEADINGS, "")]]
    for x in shown:
        colour = palette.POSITIVE if x.keeper else palette.GREY
        bar = (
            f'<div style="height:8px;border-radius:2px;width:{max(_BAR * x.held // largest, 1)}px;'
            f'background:{palette.translucent(colour, 0.6)}"></div>'
        )
        keeper = html.badge(_KEEPERS[x.keeper][0], palette.POSITIVE) if x.keeper else ""
        rows.append(
            [
                f"<b>{html.code(x.name)}</b>",
                html.code(_shape(x)),
                html.badge(x.dtype) if x.dtype else "",
                html.device_badge(x.device),
                html.note(x.kind),
                f'<div style="text-align:right">{html.code(_memory(x))}</div>',
                bar if x.held else "",
                f'<div style="white-space:normal">{keeper} {html.note(x.note)}</div>',
            ]
        )
    totals = [html.badge(f"{size} on {device}") for device, size in _totals(listing)]
    below = "".join(f'<div style="margin-top:8px">{html.escape(note)}</div>' for note in notes)
    return html.card(html.header(html.title(_count(listing)), *totals), html.table(rows) + below)


def _columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _count(listing: ArrayListing) -> str:
    return numbers.count(sum(x.count for x in listing.entries), "array")


def _totals(listing: ArrayListing) -> list[tuple[str, str]]:
    totals: Counter[str] = Counter()
    for x in listing.entries:
        totals[x.device] += x.held
    return [(device, numbers.byte_size(size)) for device, size in sorted(totals.items())]


def _shape(x: ArrayEntry) -> str:
    if x.count == 1 and x.shape:
        return x.shape
    return f"{x.count:,} × {x.shape}" if x.shape else numbers.count(x.count, "array")


def _memory(x: ArrayEntry) -> str:
    return numbers.byte_size(x.held) if x.held or not x.note else numbers.MISSING


def _remarks(x: ArrayEntry) -> str:
    return "; ".join(filter(None, (_KEEPERS[x.keeper][0] if x.keeper else "", x.note)))


def _footnotes(listing: ArrayListing, most: int | None) -> list[str]:
    notes = []
    if most is not None and (rest := listing.entries[most:]):
        size = numbers.byte_size(sum(x.held for x in rest))
        notes.append(
            f"Left out: {numbers.count(len(rest), 'row')}, {size}. %tensors --all has them."
        )
    for keeper, (words, way_out) in _KEEPERS.items():
        if held := sum(x.held for x in listing.entries if x.keeper == keeper):
            notes.append(f"{numbers.byte_size(held)} is {words}: {way_out}.")
    if listing.cut_short:
        notes.append(f"Too many objects to look through them all: {', '.join(listing.cut_short)}.")
    return notes
