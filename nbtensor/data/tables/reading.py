"""`read_table`: it checks its arguments, and takes the source through each stage."""

import os
from collections.abc import Container, Iterable, Sequence
from itertools import chain
from numbers import Integral, Real
from typing import Any

import pandas as pd

from nbtensor.data.tables import sources
from nbtensor.data.tables.building import TableBuilder
from nbtensor.data.tables.cells import TableError, plain, tidy
from nbtensor.data.tables.columns import as_list, find_roles
from nbtensor.data.tables.encoding import Encoding
from nbtensor.data.tables.layout import TextLayout
from nbtensor.data.tables.parsing import Parser, frame_cells
from nbtensor.data.tables.table import ColumnSummary, Table
from nbtensor.graph.dtypes import as_dtype
from nbtensor.graph.errors import DataError, DTypeError

Choice = str | int | Sequence[str | int] | None


def read_table(
    source: Any,
    target: Choice = None,
    *,
    like: Any = None,
    scale: bool = False,
    features: Choice = None,
    ignore: Choice = None,
    categories: Choice = None,
    classes: Iterable[object] | None = None,
    missing: float | None = None,
    na_values: Any = None,
    drop_unlabelled: bool = False,
    dtype: Any = None,
    sheet: str | int | None = None,
    header: bool | None = None,
    skip_lines: int | Iterable[int] = 0,
    delimiter: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    day_first: bool | None = None,
    year_first: bool | None = None,
    encoding: str | None = None,
) -> Table:
    """Read a table as arrays for a model, as `X, y = read_table(path, target="label")`.

    Categories become one-hot, dates become numbers, missing values are filled and flagged, and
    ids and free text are left out. The result's card, or printing it, says what was done with each
    column. What is faulty or could be read in two ways raises a `DataError` with its place.

    Args:
        source: A DataFrame, or a path or open file: text (also compressed), .xlsx or Parquet.
        target: The name or position of y's column, or a list of them for a y with columns. Text
            and whole numbers in a single target become int64. By default y is what stands behind
            a bar, as in `0.5,1.2 | 0,1`, or else None.
        like: A table that was read before, or a `Predictor`. This one gets the same columns,
            categories, scaling and classes. It need not have the target.
        scale: Bring each column of numbers in X to mean 0 and standard deviation 1.
        features: The columns that X is made of, in order. None of them is left out.
        ignore: Columns to leave out.
        categories: Columns that are categories although they hold numbers or many values.
        classes: The labels, in the order of their numbers. By default, those found, sorted.
        missing: The value for missing numbers, in place of the column's mean and a flag.
        na_values: More cells that stand for no value, such as "-" or -999.
        drop_unlabelled: Leave out the rows that have no target, which are otherwise errors.
        dtype: The float type. By default float32, or float64 where that would change a number.
        sheet: The name or position of the worksheet, if a workbook has several.
        header: Whether the first line of the table names its columns.
        skip_lines: How many lines to skip at the top, or a list of line numbers counted from 1.
        delimiter: The character between cells. " " means any run of spaces and tabs.
        decimal: "." or ",".
        thousands: The mark between thousands, if no number shows it beyond doubt.
        day_first: Whether 01/02/2024 is in February, if no date shows it.
        year_first: Whether 24-01-15 is in 2024, if no date shows it.
        encoding: Needed only if the text is not UTF-8, UTF-16 or UTF-32.
    """
    _check_arguments(missing, header, delimiter, decimal, thousands, day_first, year_first)
    if dtype is not None and (dtype := as_dtype(dtype)).kind != "f":
        raise DTypeError(f"read_table gives floats, not {dtype}. Convert X afterwards.")
    choices = {"target": target, "features": features, "ignore": ignore, "categories": categories}
    options: dict[str, Any] = {
        "scale": bool(scale),
        "missing": None if missing is None else float(missing),
        "dtype": None if dtype is None else dtype.name,
        "na_values": tuple(str(mark).strip() for mark in as_list(na_values)),
        "drop_unlabelled": bool(drop_unlabelled),
    }
    labels = None if classes is None else _checked_classes(classes)
    first = _encoding_of(like, choices | options | {"scale": scale or None, "classes": classes})
    if first:
        marks = (*first.options["na_values"], *options["na_values"])
        options = first.options | {"na_values": marks, "drop_unlabelled": drop_unlabelled}
        labels, wanted = first.classes, {plain(name) for name in first.names if name}
        header = False if header is None and not wanted else header
    else:
        wanted = {plain(c) for cs in choices.values() for c in as_list(cs) if isinstance(c, str)}
    decimal = decimal or {".": ",", ",": "."}.get(thousands or "")
    skipped, na_values = _skipped(skip_lines), options["na_values"]

    try:
        with sources.opened(source, encoding, sheet) as (content, known_delimiter):
            if is_frame := isinstance(content, pd.DataFrame):
                _refuse_numbers_as_names(content.columns, choices)
                cells = frame_cells(content, na_values)
                roles = find_roles(cells.names, None, choices, labels, first)
                declared = {p for p, kind in enumerate(content.dtypes) if kind.name == "category"}
                roles.categories.update(() if first else declared - {*roles.targets})
            else:
                blocks, delimiter = sources.blocks(content, skipped), known_delimiter or delimiter
                layout = TextLayout(start := next(blocks), wanted, header, delimiter, decimal)
                roles = find_roles(layout.names, layout.bar, choices, labels, first)
                if (header, delimiter, decimal) == (None, None, None) and len(roles.features) == 2:
                    layout.check_pairs()
                parser = Parser(layout, roles, decimal)
                cells, decimal = parser.cells(chain([start], blocks), na_values), parser.decimal
        options.update(
            decimal=decimal, thousands=thousands, day_first=day_first, year_first=year_first
        )
        builder = TableBuilder(cells, roles, options, first)
        table = builder.table(find_totals=not is_frame and skipped != set())
    except DataError as error:
        name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        name = os.fspath(name) if isinstance(name, str | os.PathLike) else "The table"
        raise DataError(f"{name}{',' if isinstance(error, TableError) else ':'} {error}") from None
    table.summary += _index_summary(content.index) if is_frame else []
    return table


def _check_arguments(
    missing: Any, header: Any, delimiter: Any, decimal: Any, thousands: Any, day: Any, year: Any
) -> None:
    one_mark = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()
    for name, value, is_right, choices in (
        ("missing", missing, isinstance(missing, Real), "a number, such as 0 or np.nan"),
        ("header", header, isinstance(header, bool), "True or False"),
        ("day_first", day, isinstance(day, bool), "True or False"),
        ("year_first", year, year is False or (year is True and not day), "False, or True alone"),
        ("delimiter", delimiter, one_mark and delimiter not in '"\n\r.', "one like ';' or ' '"),
        ("decimal", decimal, decimal in (".", ","), "'.' or ','"),
        ("thousands", thousands, thousands in {*".,'’ "} - {decimal}, "a mark other than decimal="),
    ):
        if value is not None and not is_right:
            raise ValueError(f"read_table: {name} is {value!r}. Pass {choices}.")


def _checked_classes(classes: Iterable[object]) -> tuple[str, ...]:
    names = tuple(tidy(str(name)) for name in classes)
    if isinstance(classes, str) or len({*names}) < len(names):
        raise ValueError(f"classes is {classes!r:.200}. Pass a list with each label once.")
    return names


def _encoding_of(like: Any, given: dict[str, Any]) -> Encoding | None:
    if like is None:
        return None
    first = getattr(like, "encoding", like)
    if not isinstance(first, Encoding):
        raise TypeError(f"read_table: like is {like!r:.60}. Pass a table that read_table gave.")
    repeated = {"target": None, "na_values": None, "drop_unlabelled": None}
    for name, value in (given | repeated).items():
        if value is not None and (name not in first.options or value != first.options[name]):
            raise ValueError(f"read_table: like= settles {name}, so leave {name}={value!r} out.")
    return first


def _skipped(lines: Any) -> Container[int]:
    if isinstance(lines, Integral) and int(lines) >= 0:
        return range(1, int(lines) + 1)
    if isinstance(lines, Iterable):
        numbers = {*lines}
        if all(isinstance(number, Integral) and int(number) > 0 for number in numbers):
            return numbers
    raise ValueError(
        f"skip_lines is {lines!r}. Pass how many to skip at the top, or a list of line numbers, "
        "counted from 1."
    )


def _refuse_numbers_as_names(names: pd.Index, choices: dict[str, Any]) -> None:
    """A DataFrame's column may be called 3, and stand elsewhere than at 3."""
    moved = {n for place, n in enumerate(names) if isinstance(n, Integral) and n != place}
    for argument, choice in choices.items():
        for number in (c for c in as_list(choice) if isinstance(c, Integral) and c in moved):
            raise DataError(
                f"{argument} is {number}, which may be a position or a column's name. Pass the "
                f"name as text, such as '{number}'."
            )


def _index_summary(index: pd.Index) -> list[ColumnSummary]:
    """A DataFrame's index is no column, but one with a name or with dates may hold data."""
    note = ("to use it, pass the DataFrame after reset_index()",)
    return [
        ColumnSummary(
            str(level.name or "index"), "index", "left out", level.isna().mean(), notes=note
        )
        for level in map(index.get_level_values, range(index.nlevels))
        if level.name is not None or level.inferred_type in ("datetime64", "date", "period")
    ]
