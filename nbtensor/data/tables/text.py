"""A file as blocks of lines, and errors that name a place in it."""

import io
import json
import zipfile
import zlib
from collections.abc import Container, Iterator
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

from nbtensor.data.tables.cells import spelled
from nbtensor.graph.errors import DataError

# Small enough to stay in the cache, and long enough to outweigh pandas' cost for each column.
_BLOCK_LENGTH, _BLOCK_LINES = 1 << 22, 4000


class TableError(DataError):
    """A fault at a place in the table. `read_table` puts the file's name before it."""


def fault(line: int, cause: str, column: int | None = None, name: str = "") -> TableError:
    """Lines count from 1. `column` counts from 0, and is shown from 1 as in an editor."""
    where = "" if column is None else f", column {column + 1}"
    return TableError(f"line {line}{where}{f' ({name!r:.40})' if name else ''}: {cause}")


class Block(NamedTuple):
    content: bytes  # UTF-8, with a line feed after each line
    lines: range


def count(content: bytes, mark: str) -> int:
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord(mark)))  # 9x bytes.count


def as_text(file: io.BufferedReader, encoding: str | None) -> IO[str]:
    """Bytes that do not decode come as surrogates, so that `blocks` can name their line."""
    return io.TextIOWrapper(file, encoding or json.detect_encoding(file.peek(4)), "surrogateescape")


def blocks(file: IO[str], skipped: Container[int]) -> Iterator[Block]:
    """Whole rows at a time. The lines to skip are emptied, so that others keep their numbers."""
    first = 1
    parts: list[bytes] = []
    lines = quotes = 0
    while text := file.read(_BLOCK_LENGTH):
        part = _checked(text + (file.readline().removesuffix("\n") + "\n"), first + lines, skipped)
        parts.append(part)
        lines += count(part, "\n")
        quotes += b'"' in part and count(part, '"')
        if lines >= _BLOCK_LINES and quotes % 2 == 0:  # or the line end is inside a cell
            yield Block(b"".join(parts), range(first, first + lines))
            first, parts, lines = first + lines, [], 0
    if parts:
        yield Block(b"".join(parts), range(first, first + lines))


def _checked(text: str, first: int, skipped: Container[int]) -> bytes:
    if skipped:
        lines = enumerate(text.split("\n"), first)
        text = "\n".join("" if number in skipped else line for number, line in lines)
    if (place := text.find("\0")) >= 0:
        cause = "this is not text, as it holds a NUL. Save the table as CSV or .xlsx."
    else:
        try:
            return (text.replace("\x1a", "") if "\x1a" in text else text).encode()  # DOS's EOF
        except UnicodeEncodeError as error:
            place, column = error.start, error.start - text.rfind("\n", 0, error.start)
            cause = (
                f"character {column} does not fit the encoding. Pass encoding=, which is 'cp1252' "
                "for Western Windows, or save the file as UTF-8."
            )
    raise fault(first + text.count("\n", 0, place), cause)


def parquet_frame(content: bytes) -> pd.DataFrame:
    try:
        return pd.read_parquet(io.BytesIO(content))
    except ImportError:
        raise ImportError("Reading Parquet needs PyArrow: pip install pyarrow") from None
    except (OSError, ValueError) as error:
        raise DataError(f"It cannot be read as Parquet: {error}") from None


def sheet_text(content: bytes, sheet: str | int | None) -> IO[str]:
    """A worksheet as CSV, since it has titles and totals as any export has."""
    try:
        found = pd.read_excel(
            io.BytesIO(content),
            sheet,
            header=None,
            dtype=object,
            na_filter=False,
            engine="openpyxl",
        )
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError, ValueError) as error:
        raise DataError(f"It cannot be read as an .xlsx workbook: {error}") from None
    if sheet is None:
        filled = {name: frame for name, frame in found.items() if frame.size}
        if len(filled) > 1:
            raise DataError(f"The workbook has the sheets {list(filled)}. Choose one with sheet=.")
        found = next(iter(filled.values()), pd.DataFrame())
    return io.StringIO(found.map(spelled).to_csv(header=False, index=False), newline=None)
