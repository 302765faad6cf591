"""What `read_table` returns, and its account of each column."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from nbtensor import hooks
from nbtensor.data.datasets import Labelled

if TYPE_CHECKING:
    from nbtensor.data.tables.encoding import Column, Encoding

_SHOWN = 40  # columns that the text lists


class ColumnSummary(NamedTuple):
    """One column of the file: what it held, and what was done with it."""

    name: str | int
    kind: str  # "number", "category", "date", "time", "id", "text", "empty" or "index"
    role: str  # "feature", "target" or "left out"
    missing: float  # the share of rows
    low: float = float("nan")
    high: float = float("nan")
    counts: tuple[tuple[str, int], ...] = ()  # the most common categories, with their rows
    distinct: int = 0
    encoded: "Column | None" = None
    notes: tuple[str, ...] = ()

    @property
    def range(self) -> str:
        if self.counts:
            shown = ", ".join(f"{name:.20}" for name, _ in self.counts[:3])
            return shown if self.distinct <= 3 else f"{shown}, … ({self.distinct:,})"
        if self.low != self.low:
            return ""
        unit = self.encoded.unit if self.encoded else ""
        low, high = (_value(end, self.kind) for end in (self.low, self.high))
        return f"{low} to {high}" + (f" {unit}" if unit and unit != "%" else "")

    @property
    def treatment(self) -> str:
        column, done = self.encoded, [] if self.role == "feature" else [self.role]
        if column and column.categories:
            done.append("one-hot")
        elif column and column.kind != "number":
            done.append("standardised")
            if column.cycles:
                done.append(f"sine and cosine of the {', '.join(column.cycles)}")
        elif column:
            done += ["divided by 100"] * (column.unit == "%")
            done += ["standardised"] * (column[3:5] != (0, 1))
        if column and self.missing:
            filled = [] if column.categories else [f"filled with {_value(column.fill, self.kind)}"]
            done.append(f"gaps {' and '.join(filled + ['flagged'] * column.flagged) or 'all 0'}")
        return "; ".join([*done, *self.notes]) or "as it is"

    @property
    def missing_text(self) -> str:
        share = f"{self.missing:.0%}"
        return {"0%": "<1%", "100%": ">99%"}.get(share, share) if 0 < self.missing < 1 else share


def _value(value: float, kind: str) -> str:
    if kind in ("date", "time") and -6e10 < value < 2.5e11:
        moment = datetime(1970, 1, 1) + timedelta(seconds=value)
        return f"{moment:%H:%M}" if kind == "time" else moment.date().isoformat()
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e19 else f"{value:.5g}"


class Table(Labelled):
    """Unpacks to the NumPy arrays (X, y), and goes wherever such a pair does.

    Attributes:
        columns: The name of each column of X, such as "age", "age missing" or "sex=male". Where
            the file has no header, its position there stands for a name.
        targets: The same for y.
        classes: The label of each class number in y, or None if y was numbers to begin with.
        summary: For each column of the file: its `name`, `kind`, `role`, `range`, the share that
            is `missing`, and its `treatment` in words.
        unseen: For each column, the categories that `like` did not have, with their rows.
        encoding: What `like=` takes from this table.
    """

    columns: list[str | int]
    targets: list[str | int]
    summary: list[ColumnSummary]
    unseen: dict[str | int, dict[str, int]]
    encoding: "Encoding"

    def __str__(self) -> str:
        """The shapes, and a line for each column."""
        rows = [("column", "kind", "range", "missing", "treatment")] + [
            (f"{s.name!s:.30}", s.kind, s.range, s.missing_text, s.treatment) for s in self.listed()
        ]
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        more = len(self.summary) - len(rows) + 1
        return "\n".join([repr(self), *lines, *[f"… and {more:,} more in .summary"] * (more > 0)])

    def listed(self) -> list[ColumnSummary]:
        """The columns to show, in order. Of many, first those about which something was decided."""
        plain = [
            not s.missing and s.treatment in ("as it is", "standardised") for s in self.summary
        ]
        chosen = sorted(range(len(plain)), key=plain.__getitem__)[:_SHOWN]
        return [self.summary[place] for place in sorted(chosen)]

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return hooks.find("table_card")(self)
