"""A source as a DataFrame, or as blocks of lines."""

import gzip
import io
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from xopen import xopen

from nbtensor.data.checks import is_table
from nbtensor.data.tables.cells import fault, spelled
from nbtensor.graph.errors import DataError

# Small enough to stay in the cache, and long enough to outweigh pandas' cost for each column.
_BLOCK_LENGTH, _BLOCK_LINES = 1 << 22, 4000


class Block(NamedTuple):
    content: bytes  # UTF-8, with a line feed after each line
    lines: range


@contextmanager
def opened(source: Any, encoding: str | None, sheet: Any) -> Iterator[tuple[Any, str | None]]:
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
                yield _sheet_text(io.BytesIO(file.read()), sheet), ","
            elif file.peek(5).startswith(b"PAR1\x15"):
                yield _parquet_frame(file.read()), None
            else:  # bytes that do not decode come as surrogates, so that their line can be named
                encoding = encoding or json.detect_encoding(file.peek(4))
                yield io.TextIOWrapper(file, encoding, "surrogateescape"), None
    except (EOFError, UnicodeError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"The file is damaged ({error}). Copy it again.") from None


def count(content: bytes, mark: str) -> int:
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord(mark)))  # 9x bytes.count


def blocks(file: IO[str], skipped: Container[int]) -> Iterator[Block]:
    """Whole rows at a time. The lines to skip are emptied, so that others keep their numbers."""
    first, lines, quotes = 1, 0, 0
    parts: list[bytes] = []
    while text := file.read(_BLOCK_LENGTH):
        part = _checked(text + (file.readline().removesuffix("\n") + "\n"), first + lines, skipped)
        parts.append(part)
        lines += count(part, "\n")
        quotes += b'"' in part and count(part, '"')
        # With an odd number of quotes, the line end is inside a cell.
        if lines >= _BLOCK_LINES and quotes % 2 == 0 and not part.isspace():
            yield Block(b"".join(parts), range(first, first + lines))
            first, parts, lines = first + lines, [], 0
    if parts or first == 1:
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


def _parquet_frame(content: bytes) -> pd.DataFrame:
    try:
        return pd.read_parquet(io.BytesIO(content))
    except ImportError:
        raise ImportError("Reading Parquet needs PyArrow: pip install pyarrow") from None
    except (OSError, ValueError) as error:
        raise DataError(f"It cannot be read as Parquet: {error}") from None


def _sheet_text(file: IO[bytes], sheet: str | int | None) -> IO[str]:
    """A worksheet as CSV, since it has titles and totals as any export has."""
    try:
        found = pd.read_excel(
            file, sheet, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    except (zipfile.BadZipFile, zlib.error, KeyError, OSError, SyntaxError, ValueError) as error:
        raise DataError(f"It cannot be read as an .xlsx workbook: {error}") from None
    if sheet is None:
        filled = {name: frame for name, frame in found.items() if frame.size}
        if len(filled) > 1:
            raise DataError(f"The workbook has the sheets {list(filled)}. Choose one with sheet=.")
        found = next(iter(filled.values()), pd.DataFrame())
    return io.StringIO(found.map(spelled).to_csv(header=False, index=False), newline=None)
