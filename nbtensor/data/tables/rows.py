"""Reading the rows.

pandas' parser gets the whole table first. If it refuses, or its answer might hide a fault, it gets
one block at a time, and the blocks that it fails on are read cell by cell. That takes more
spellings, and knows the line and column of everything.
"""

import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.tables.cells import Spelling, is_figure, is_missing
from nbtensor.data.tables.columns import Roles
from nbtensor.data.tables.dialect import BAR, SPACES, Dialect, Row
from nbtensor.data.tables.labels import LabelFault, Labels
from nbtensor.data.tables.layout import Layout
from nbtensor.data.tables.text import Text, fault
from nbtensor.graph.dtypes import DType

_BLOCK_BYTES = 1 << 21
_COLUMNS = 32  # turned into rows at a time


class Block(NamedTuple):
    features: NDArray[Any]
    targets: NDArray[Any]  # float64, or the labels' numbers


def _blocks(body: bytes, start: int) -> Iterator[bytes]:
    while start < len(body):
        end = body.find(b"\n", start + _BLOCK_BYTES) + 1 or len(body)
        if body.find(b'"', start, end) >= 0 and body.count(b'"', start, end) % 2:
            end = len(body)  # that line end may be inside a cell
        yield body[start:end]
        start = end


class _Prepared(io.BytesIO):
    """The text as the dialect prepares it, some lines at a time, which saves a copy of it all."""

    def __init__(self, content: bytes, start: int, dialect: Dialect) -> None:
        super().__init__(content)
        self.seek(start)
        self._dialect = dialect

    def read(self, size: int | None = -1, /) -> bytes:
        return self._dialect.prepared(super().read(size) + self.readline())

    read1 = read


@dataclass(frozen=True)
class RowReader:
    dialect: Dialect
    layout: Layout
    roles: Roles
    spelling: Spelling
    labels: Labels
    missing: float | None
    dtype: DType

    @property
    def _largest(self) -> float:
        return float(np.finfo(self.dtype).max)

    def read(self, text: Text) -> Block:
        line = self.layout.rows[0].line
        start = text.offset(line)
        if whole := self._quickly(text, start, infer=True):
            return whole
        blocks = []
        for part in _blocks(text.content, start):
            blocks.append(self._quickly(Text(part, None), 0) or self._carefully(part, line))
            line += part.count(b"\n")
        return Block(*map(np.concatenate, zip(*blocks, strict=True)))

    def _place(self, column: int) -> int:
        """For pandas the bar is a column too."""
        return column + (self.layout.bar is not None and column >= self.layout.bar)

    def _parse(self, text: Text, start: int, infer: bool) -> Any:
        """A DataFrame. It comes sooner if pandas may infer the types."""
        import pandas as pd  # type: ignore[import-untyped, unused-ignore]

        content, dialect = text.content, self.dialect
        source: Any = text.path
        above = content.count(b"\n", 0, start)
        if source is None or dialect.bar or b'"' in content[:start]:
            source, above = _Prepared(content, start, dialect), 0
        # pandas is quicker past a header than past a line to skip. It must be as long as a row.
        top = []
        if above == 1:
            top = [*dialect.rows(content[:start], strict=False), self.layout.rows[0]]
        headed = [len(row.cells) for row in top] == [self.layout.size] * 2
        numbers = dict.fromkeys(map(self._place, self.roles.numbers), np.float64)
        types = dict.fromkeys(range(self._place(self.layout.size)), object) | numbers
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                source,
                sep=r"\s+" if dialect.delimiter == SPACES else dialect.delimiter,
                header=0 if headed else None,
                skiprows=above if above and not headed else None,
                dtype=None if infer else types,
                decimal=self.spelling.decimal,
                skipinitialspace=content.find(b'"', start) >= 0,
                na_filter=False,
                compression=None,
                engine="c",
            )
        frame.columns = range(frame.shape[1])
        return frame

    def _quickly(self, text: Text, start: int, infer: bool = False) -> Block | None:
        if self.spelling.thousands or b"\0" in text.content:
            return None  # pandas takes 1,2,3 for 123, and cuts a label at NUL
        try:
            frame = self._parse(text, start, infer)
        except (ValueError, TypeError, OverflowError):
            return None
        if not self._is_regular(frame):
            return None
        roles = self.roles

        def numbers(columns: list[int], dtype: Any) -> NDArray[Any]:
            values = np.empty((len(frame), len(columns)), dtype)
            for first in range(0, len(columns), _COLUMNS):
                places = [self._place(column) for column in columns[first : first + _COLUMNS]]
                with np.errstate(over="ignore"):
                    values[:, first : first + _COLUMNS] = frame[places].to_numpy(dtype)
            return values

        features = numbers(roles.features, self.dtype)
        if not np.isfinite([features.min(), features.max()]).all():
            return None
        if roles.labels is None:
            targets = numbers(roles.targets, np.float64)
            return Block(features, targets) if (np.abs(targets) <= self._largest).all() else None
        codes, cells = frame[self._place(roles.labels)].factorize()
        if infer and any(not isinstance(cell, str) or is_figure(cell) for cell in cells):
            return None  # 007 may have become 7
        try:
            return Block(features, np.array([self.labels.number(cell) for cell in cells])[codes])
        except LabelFault:
            return None

    def _is_regular(self, frame: Any) -> bool:
        """Whether every row had the table's shape, with numbers where they belong."""
        layout, numbers = self.layout, self.roles.numbers

        def distinct(place: int) -> set[str]:
            return {str(cell).strip() for cell in frame[place].unique()}

        kinds = [dtype.kind for dtype in frame.dtypes]
        empty = [*self.roles.blank, *range(layout.width, layout.size)]
        last = layout.width - 1
        return (
            len(kinds) == self._place(layout.size)
            and all(kinds[self._place(column)] in "biuf" for column in numbers)
            and all(distinct(self._place(column)) == {""} for column in empty)
            and (layout.bar is None or distinct(layout.bar) == {BAR})
            # pandas fills up a short row with empty cells.
            and (last in numbers or "" not in distinct(self._place(last)))
        )

    def _carefully(self, content: bytes, first_line: int) -> Block:
        columns, label = self.roles.numbers, self.roles.labels
        number, largest = self.spelling.number, self._largest
        rows, labels = [], []
        for row in self.dialect.rows(content, first_line):
            self._check_shape(row)
            found: list[Any] = [number(row.cells[column]) for column in columns]
            for place, value in enumerate(found):
                if value is None or abs(value) > largest:
                    found[place] = self._stand_in(row, columns[place])
            rows.append(np.array(found, np.float64))
            if label is not None:
                try:
                    labels.append(self.labels.number(row.cells[label]))
                except LabelFault as error:
                    raise self.layout.fault(row.line, label, str(error)) from None
        values = np.array(rows, np.float64).reshape(-1, len(columns))
        features, targets = np.hsplit(values, [len(self.roles.features)])
        return Block(
            features.astype(self.dtype), targets.copy() if label is None else np.array(labels, int)
        )

    def _check_shape(self, row: Row) -> None:
        layout, count = self.layout, len(row.cells)
        if count < layout.width or any(row.cells[layout.width :]):
            why = "Is it cut off?" if count < layout.width else "Does a cell hold the delimiter?"
            raise fault(
                row.line,
                f"the row ends after cell {count}, but the table has {layout.width} columns. {why} "
                f"Correct it, or pass skip_lines=[{row.line}].",
                min(count, layout.width),
            )
        if row.bar != layout.bar:
            found = "no bar" if row.bar is None else f"its bar after {row.bar} cells"
            raise fault(
                row.line,
                f"the row has {found}, but the others have it after {layout.bar}. Correct it.",
                layout.bar,
            )
        for column in self.roles.blank:
            if row.cells[column]:
                raise layout.fault(
                    row.line,
                    column,
                    f"{row.cells[column]!r:.60} stands in a column that has no name and is empty "
                    f"above. Name the column, or pass ignore={column}.",
                )

    def _stand_in(self, row: Row, column: int) -> float:
        """The value for a cell that holds no usable number, if it is simply missing."""
        cell, layout = row.cells[column], self.layout
        shown, leave_out = f"{cell!r:.60}", f"ignore={layout.names[column] or column!r}"
        if is_missing(cell):
            if self.missing is not None:
                return self.missing
            cause = f"the value is missing ({shown}). Pass missing=0 or missing=np.nan to fill in."
        elif self.spelling.number(cell) is not None or ("inf" in cell.lower() and is_figure(cell)):
            cause = (
                f"{shown} is beyond ±{self._largest:.2g}, the range of {self.dtype}. Correct it."
            )
        else:
            way_out = self.spelling.objection(cell)
            if way_out is None and column in self.roles.targets:
                way_out = "Correct it, or list the labels in classes= if this is the only target."
            elif way_out is None:
                way_out = f"Correct it, make its column the target, or pass {leave_out}."
            cause = f"{shown} is not a number. {way_out}"
            if row.line == layout.rows[0].line and not layout.has_header:
                cause += " If the line names the columns, pass header=True."
        raise layout.fault(row.line, column, cause)
