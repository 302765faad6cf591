"""`read_table`: it checks its arguments, and takes the source through each stage."""

import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import pandas as pd
from xopen import xopen

from nbtensor.data.checks import is_table
from nbtensor.data.tables import text as files
from nbtensor.data.tables.building import Builder
from nbtensor.data.tables.cells import amount, is_missing, plain
from nbtensor.data.tables.columns import Roles, as_list, find_roles, roles_like
from nbtensor.data.tables.dialect import find_dialect, sample_of
from nbtensor.data.tables.encoding import Encoding
from nbtensor.data.tables.kinds import Values, vote_decimal
from nbtensor.data.tables.layout import Layout, find_layout
from nbtensor.data.tables.parsing import Cells, Parser, frame_cells
from nbtensor.data.tables.table import Table
from nbtensor.data.tables.targets import checked_classes
from nbtensor.data.tables.text import Block, TableError, fault
from nbtensor.graph.dtypes import as_dtype
from nbtensor.graph.errors import DataError, DTypeError

Choice = str | int | Sequence[str | int] | None

_EXAMINED_ROWS = 40
_SPACED_DECIMALS = re.compile(r"-?\d+(,\d+)?(, +-?\d+(,\d+)?)+")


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
        encoding: Needed only if the text is not UTF-8, UTF-16 or UTF-32.
    """
    _check_arguments(missing, header, delimiter, decimal, thousands, day_first)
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
    labels = None if classes is None else checked_classes(classes)
    first = _encoding_of(like, choices | options | {"scale": scale or None, "classes": classes})
    if first:
        marks = (*first.options["na_values"], *options["na_values"])
        options = first.options | {"na_values": marks, "drop_unlabelled": drop_unlabelled}
        labels, wanted = first.classes, {plain(name) for name in first.names if name}
        header = False if header is None and not wanted else header
    else:
        wanted = {plain(c) for cs in choices.values() for c in as_list(cs) if isinstance(c, str)}
    decimal = decimal or {".": ",", ",": "."}.get(thousands or "")
    skipped = _skipped(skip_lines)
    find = partial(_roles, first=first, choices=choices)
    try:
        with _opened(source, encoding, sheet) as (content, known_delimiter):
            if isinstance(content, pd.DataFrame):
                _refuse_numbers_as_names(content.columns, choices)
                cells = frame_cells(content)
                roles = find(cells.names, None)
                declared = {p for p, kind in enumerate(content.dtypes) if kind.name == "category"}
                roles.categories.update(() if first else declared - {*roles.targets})
            else:
                blocks, delimiter = files.blocks(content, skipped), known_delimiter or delimiter
                cells, roles, decimal = _parse(
                    blocks, find, wanted, header, delimiter, decimal, labels
                )
        values = Values(cells, frozenset(options["na_values"]), decimal, thousands, day_first)
        find_totals = cells.line_of is not None and skipped != set()
        builder = Builder(cells, roles, values, options, first)
        return builder.table(labels, features is not None, find_totals)
    except DataError as error:
        name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        name = os.fspath(name) if isinstance(name, str | os.PathLike) else "The table"
        raise DataError(f"{name}{',' if isinstance(error, TableError) else ':'} {error}") from None


def _check_arguments(
    missing: Any, header: Any, delimiter: Any, decimal: Any, thousands: Any, day_first: Any
) -> None:
    one_mark = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii()
    for name, value, is_right, choices in (
        ("missing", missing, isinstance(missing, Real), "a number, such as 0 or np.nan"),
        ("header", header, isinstance(header, bool), "True or False"),
        ("day_first", day_first, isinstance(day_first, bool), "True or False"),
        ("delimiter", delimiter, one_mark and delimiter not in '"\n\r.', "one like ';' or ' '"),
        ("decimal", decimal, decimal in (".", ","), "'.' or ','"),
        ("thousands", thousands, thousands in {*".,'’ "} - {decimal}, "a mark other than decimal="),
    ):
        if value is not None and not is_right:
            raise ValueError(f"read_table: {name} is {value!r}. Pass {choices}.")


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


@contextmanager
def _opened(source: Any, encoding: str | None, sheet: Any) -> Iterator[tuple[Any, str | None]]:
    """A DataFrame or a text file, and its delimiter if that is known."""
    if is_table(source):
        columns = {} if isinstance(source, pd.DataFrame) else source.columns
        yield pd.DataFrame({name: source[name].to_numpy() for name in columns} or source), None
        return
    if hasattr(source, "read"):
        if isinstance(content := source.read(), str):
            content, encoding = content.encode(), None
        source = io.BytesIO(content)
    elif isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
    else:
        kind = type(source).__name__
        raise TypeError(f"read_table got a {kind}. Pass a path, an open file or a DataFrame.")
    try:
        stream: Any = xopen(source, "rb", threads=0)
        with io.BufferedReader(stream) as file:
            if file.peek(4).startswith(b"PK\x03\x04"):
                yield files.sheet_text(file.read(), sheet), ","
            elif file.peek(5).startswith(b"PAR1\x15"):
                yield files.parquet_frame(file.read()), None
            else:
                yield files.as_text(file, encoding), None
    except (EOFError, UnicodeError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"The file is damaged ({error}). Copy it again.") from None


def _refuse_numbers_as_names(names: pd.Index, choices: dict[str, Any]) -> None:
    """A DataFrame's column may be called 3, and stand elsewhere than at 3."""
    moved = {n for place, n in enumerate(names) if isinstance(n, Integral) and n != place}
    for argument, choice in choices.items():
        for number in (c for c in as_list(choice) if isinstance(c, Integral) and c in moved):
            raise DataError(
                f"{argument} is {number}, which may be a position or a column's name. Pass the "
                f"name as text, such as '{number}'."
            )


def _roles(
    names: list[str], bar: int | None, first: Encoding | None, choices: dict[str, Any]
) -> Roles:
    if first is None:
        return find_roles(names, bar, **choices)
    return roles_like(names, first, choices["target"])


def _parse(
    blocks: Iterator[Block],
    find: Callable[[list[str], int | None], Roles],
    wanted: set[str],
    header: bool | None,
    delimiter: str | None,
    decimal: str | None,
    classes: tuple[str, ...] | None,
) -> tuple[Cells, Roles, str | None]:
    """The cells, their roles, and the decimal mark if the first rows show it."""
    start = next((block for block in blocks if block.content.strip()), Block(b"", range(1, 1)))
    sample, first_line = sample_of(start.content), start.lines.start
    dialect = find_dialect(sample, delimiter, decimal)
    layout = find_layout(
        list(dialect.rows(sample, first_line, strict=False)), dialect, header, wanted
    )
    roles = find(layout.names, layout.bar)
    if delimiter is None and dialect.delimiter == ",":
        _refuse_false_delimiters(dict(enumerate(sample.decode().split("\n"), first_line)), layout)
        if header is None and decimal is None and len(roles.features) == 2:
            _refuse_false_pairs(layout)
    examined = {
        column: layout.cells(column)[:_EXAMINED_ROWS]
        for column in {*layout.examined, *roles.targets[:1]}
    }
    if decimal is None:
        # Behind a bar, 0,1 is two targets in the wrong dialect, and not a tenth.
        used = {*roles.features, *(roles.targets if layout.bar is None else ())} - roles.categories
        decimal = vote_decimal((examined[c] for c in used & {*examined}), dialect.delimiter)
        if decimal == ",":
            _refuse_false_decimals(layout)
    # Where cells may be names, pandas must not make 007 into 7, nor take NA for missing.
    texts, verbatim = set(roles.categories), set()
    for column, cells in examined.items():
        digits, is_target = any(map(str.isdigit, cells)), [column] == roles.targets
        codes = any(cells) and all(re.fullmatch("[A-Z]{2}|", cell) for cell in cells)
        if codes or (is_target and any(map(is_missing, classes or ()))):
            verbatim.add(column)
        elif (is_target and (classes or digits)) or not all(map(_is_value, cells)):
            texts.add(column)
    told = decimal or ("." if dialect.delimiter in ", " else None)
    padded = f"{dialect.delimiter} ".encode() in sample
    parser = Parser(dialect, layout, told, texts - verbatim, verbatim, padded)
    return parser.cells(chain([start], blocks)), roles, decimal


def _is_value(cell: str) -> bool:
    return is_missing(cell) or amount(cell) is not None


def _refuse_false_delimiters(lines: dict[int, str], layout: Layout) -> None:
    """In `1,5, 2,25` only the commas before a space seem to part the cells."""
    rows = [lines[row.line].strip() for row in layout.rows]
    if all(map(_SPACED_DECIMALS.fullmatch, rows)) and re.search(r",\d", rows[0]):
        raise fault(
            layout.rows[0].line,
            f"{rows[0]!r:.60} seems to have commas both in and between its numbers. Save it with "
            "semicolons between them, or pass delimiter=',' if every comma ends a cell.",
            0,
        )


def _refuse_false_pairs(layout: Layout) -> None:
    """1,5 above 2,25 or 3,07 is more likely one column than two."""
    pairs = [",".join(row.cells) for row in layout.rows]
    if not any(layout.names) and all(re.fullmatch(r"-?\d+,\d+", pair) for pair in pairs):
        halves = len(pairs) > 1 and all(pair.endswith("5") for pair in pairs)
        if halves or any(re.search(r",0\d", pair) for pair in pairs):
            cause = "may be two numbers or one. Pass header=False for two, or decimal=',' for one."
            raise fault(layout.rows[0].line, f"{pairs[0]!r} {cause}", 0)


def _refuse_false_decimals(layout: Layout) -> None:
    """For a table that seems to have decimal commas: they may part cells that were not cut."""
    column = layout.bar or 0
    uncut = len(layout.names) == 1 and "," in layout.names[0]
    if uncut or (layout.bar and set(layout.cells(column)) == {"0,1", "1,0"}):
        raise fault(
            layout.rows[0].line,
            f"{layout.cells(column)[0]!r:.60} may be two numbers or one. For two, save the table "
            "with one delimiter throughout and no quotes. For one, pass decimal=','.",
            column,
        )
