"""`read_table`, and what it returns."""

import os
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.labelled import Labelled
from nbtensor.data.tables import doubts
from nbtensor.data.tables.columns import Roles, as_list, find_roles, find_spelling
from nbtensor.data.tables.dialect import find_dialect, sample_of
from nbtensor.data.tables.labels import Labels
from nbtensor.data.tables.layout import find_layout
from nbtensor.data.tables.rows import RowReader
from nbtensor.data.tables.text import TableError, load, name_of
from nbtensor.graph.dtypes import DType, as_dtype, float32
from nbtensor.graph.errors import DataError, DTypeError

Choice = str | int | Sequence[str | int] | None


class Table(Labelled):
    """Unpacks to the NumPy arrays (X, y), and goes wherever such a pair does.

    Attributes:
        columns: The name of each column of X, or its position in the file if it has none.
        targets: The same for y.
        classes: The label of each class number in y, or None if y was numbers to begin with.
    """

    columns: list[str | int]
    targets: list[str | int]


def read_table(
    source: str | os.PathLike[str] | IO[Any],
    target: Choice = None,
    *,
    features: Choice = None,
    ignore: Choice = None,
    classes: Iterable[object] | None = None,
    missing: float | None = None,
    dtype: Any = float32,
    header: bool | None = None,
    skip_lines: int | Iterable[int] = 0,
    delimiter: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read a table of numbers from a text file, as `X, y = read_table(path, target="label")`.

    The delimiter, the decimal mark, a title and a header are worked out from the file. What is
    faulty or could be read in two ways raises a `DataError` with its line, column and cause.

    Args:
        source: A path or an open file. It may be gzipped.
        target: The name or position of y's column, or a list of them for a y with columns. Text
            and whole numbers in a single target become int64. By default y is what stands behind
            a bar, as in `0.5,1.2 | 0,1`, or else None.
        features: The columns of X, in order, given in the same way. By default, all the others.
        ignore: Columns to leave out.
        classes: The labels, in the order of their numbers. By default, those found, sorted.
        missing: The value for empty cells, NA and the like. By default they are errors.
        dtype: The float type of X.
        header: Whether the table starts with the names of its columns.
        skip_lines: How many lines to skip at the top, or a list of line numbers counted from 1.
        delimiter: The character between cells. " " means any run of spaces and tabs.
        decimal: "." or ",".
        thousands: The mark between thousands, if there is one.
        encoding: Needed only if it is not UTF-8, UTF-16 or UTF-32.
    """
    floats = as_dtype(dtype)
    _check_arguments(floats, missing, header, delimiter, decimal, thousands)
    labels = Labels(classes)
    chosen = [*as_list(target), *as_list(features), *as_list(ignore)]
    names = {name.lower() for name in chosen if isinstance(name, str)}
    try:
        text = load(source, encoding, skip_lines)
        sample = sample_of(text.content)
        dialect = find_dialect(sample, delimiter, decimal)
        layout = find_layout(list(dialect.rows(sample, strict=False)), dialect, header, names)
        roles = find_roles(layout, target, features, ignore, classes is not None)
        if classes is None:
            doubts.refuse_summary(text, dialect, layout)
        if delimiter is None and dialect.delimiter == ",":
            doubts.refuse_false_delimiters(sample, layout)
        spelling = find_spelling(layout, roles, dialect, text, decimal, thousands)
        if decimal is None and spelling.decimal == ",":
            doubts.refuse_false_decimals(layout, roles)
        X, y = RowReader(dialect, layout, roles, spelling, labels, missing, floats).read(text)
    except DataError as error:
        joint = ", " if isinstance(error, TableError) else ": "
        raise DataError(f"{name_of(source)}{joint}{error}") from None
    return Table(
        X,
        _finished(y, roles, labels, floats),
        columns=[layout.names[column] or column for column in roles.features],
        targets=[layout.names[column] or column for column in roles.targets],
        classes=None if roles.labels is None else labels.classes,
    )


def _check_arguments(
    dtype: DType, missing: Any, header: Any, delimiter: Any, decimal: Any, thousands: Any
) -> None:
    if dtype.kind != "f":
        raise DTypeError(f"read_table gives floats, not {dtype}. Convert X afterwards.")
    one_mark = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()
    for name, value, is_right, choices in (
        ("missing", missing, isinstance(missing, Real), "a number, such as 0 or np.nan"),
        ("header", header, isinstance(header, bool), "True or False"),
        ("delimiter", delimiter, one_mark and delimiter not in '"\n\r.', "one like ';' or ' '"),
        ("decimal", decimal, decimal in (".", ","), "'.' or ','"),
        ("thousands", thousands, thousands in {*".,'’ "} - {decimal}, "a mark other than decimal="),
    ):
        if value is not None and not is_right:
            raise ValueError(f"read_table: {name} is {value!r}. Pass {choices}.")


def _finished(y: NDArray[Any], roles: Roles, labels: Labels, dtype: DType) -> NDArray[Any] | None:
    if roles.labels is not None:
        return np.array(labels.final_numbers(), np.int64)[y]
    if not roles.single:
        return y.astype(dtype) if roles.targets else None
    whole = (np.abs(y) < 2**53).all() and (y == np.rint(y)).all()
    return y[:, 0].astype(np.int64 if whole else dtype)
