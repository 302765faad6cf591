"""The card of what `read_table` returns: each column, and what was done with it."""

from typing import TYPE_CHECKING

from nbtensor.display import guard, html, numbers, palette

if TYPE_CHECKING:
    from nbtensor.data.tables.table import ColumnSummary, Table

_HEADINGS = ("column", "kind", "range", "", "missing", "treatment")
_KINDS = {"category": palette.NEGATIVE, "date": palette.GRADIENT, "time": palette.GRADIENT}
_BAR = 90  # pixels


def table_bundle(table: "Table") -> dict[str, str]:
    return guard.bundle("a table", str(table), lambda: _card(table))


def _card(table: "Table") -> str:
    X, y = table
    shown = table.listed()
    heading = [html.title("Table", numbers.count(len(X), "row")), html.badge(str(X.dtype))]
    if table.classes:
        heading.append(html.badge(f"{len(table.classes):,} classes", palette.POSITIVE))
    shapes = f"X {X.shape}" + ("" if y is None else f", y {y.shape}")
    body = html.table([[html.note(text) for text in _HEADINGS], *(_row(s, len(X)) for s in shown)])
    if more := len(table.summary) - len(shown):
        body += html.note(f"Left out of this card: {more:,} more, which are in .summary.")
    return html.card(html.header(*heading, aside=html.code(shapes)), body)


def _row(column: "ColumnSummary", rows: int) -> list[str]:
    name = html.code(f"{column.name!s:.40}")
    missing = column.missing_text
    cells = [
        f"<b>{name}</b>",
        html.badge(column.kind, _KINDS.get(column.kind)),
        html.code(column.range),
        _shares(column, rows),
        f'<div style="text-align:right">{html.code(missing) if column.missing else ""}</div>',
        f'<div style="white-space:normal;min-width:160px">{html.escape(column.treatment)}</div>',
    ]
    if column.role == "left out":
        return [f'<div style="opacity:{palette.MUTED}">{cell}</div>' for cell in cells]
    if column.role == "target":
        cells[0] += " " + html.badge("y", palette.POSITIVE)
    return cells


def _shares(column: "ColumnSummary", total: int) -> str:
    """The most common categories, side by side. A rare class shows as a sliver."""
    if not column.counts or column.role == "left out":
        return ""
    colour = palette.POSITIVE if column.role == "target" else palette.NEGATIVE
    parts = "".join(
        f'<div title="{html.escape(name)}: {numbers.count(rows, "row")}" style="flex:{rows};'
        f'min-width:1px;background:{palette.translucent(colour, 0.4 if place % 2 else 0.75)}">'
        "</div>"
        for place, (name, rows) in enumerate(column.counts)
    )
    if rest := total - sum(rows for _, rows in column.counts):  # rarer, or missing
        parts += f'<div style="flex:{max(rest, 0)};background:{palette.BORDER}"></div>'
    look = f"display:flex;gap:1px;width:{_BAR}px;height:8px;border-radius:2px;overflow:hidden"
    return f'<div style="{look}">{parts}</div>'
