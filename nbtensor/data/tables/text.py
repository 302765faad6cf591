"""A file as UTF-8 with LF or CRLF line ends, whatever it was saved as."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbtensor.graph.errors import DataError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's mark, with which it starts
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file",
    b"\x93NUMPY": "a NumPy file",
    b"\x89HDF": "an HDF5 file",
    b"%PDF": "a PDF",
}


class TableError(DataError):
    """A fault at a place in the file. `read_table` puts the file's name before it."""


def fault(line: int, cause: str, column: int | None = None, name: str = "") -> TableError:
    """Lines count from 1. `column` counts from 0, and is shown from 1 as in an editor."""
    where = "" if column is None else f", column {column + 1}"
    return TableError(f"line {line}{where}{f' ({name!r:.40})' if name else ''}: {cause}")


def name_of(source: Any) -> str:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else "The table"


class Text(NamedTuple):
    content: bytes
    path: Path | None  # a file with the same lines, which a parser can read on several cores

    def offset(self, line: int) -> int:
        """Where a line starts."""
        stream = io.BytesIO(self.content)
        for _ in range(line - 1):
            stream.readline()
        return stream.tell()


def load(source: Any, encoding: str | None, skip_lines: int | Iterable[int]) -> Text:
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is None and not hasattr(source, "read"):
        raise TypeError(f"read_table got a {type(source).__name__}. Pass a path or an open file.")
    raw = path.read_bytes() if path else source.read()
    text = raw.encode() if isinstance(raw, str) else _as_utf8(raw, encoding)
    text = text.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")  # DOS's end of file
    if _has_lone_return(text):
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    text = _without_lines(text, skip_lines)
    return Text(text, path if text is raw and path and path.is_file() else None)


def _has_lone_return(text: bytes) -> bool:
    after = 0
    while after := text.find(b"\r", after) + 1:  # several times quicker than a search for CRLF
        if text[after : after + 1] != b"\n":
            return True
    return False


def _as_utf8(content: bytes, encoding: str | None) -> bytes:
    if content.startswith(b"\x1f\x8b"):
        try:
            content = gzip.decompress(content)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise fault(1, f"the gzip file is damaged ({error}). Copy it again.") from None
    for start, kind in _OTHER_FORMATS.items():
        if content.startswith(start) and b"\0" in content:
            raise fault(1, f"this is {kind}, not text. Save the table as CSV.")
    encoding = encoding or _encoding_of(content)
    if encoding == "utf-8" and content.isascii():
        return content
    try:
        text = content.decode(encoding)
        return content if encoding == "utf-8" else text.encode()
    except UnicodeDecodeError as error:
        lines = (content[: error.start].decode(encoding, "replace") + "?").splitlines()
        raise fault(
            len(lines),
            f"character {len(lines[-1])} is not {encoding.upper()}. Pass encoding=, which is "
            "'cp1252' for Western Windows, or save the file as UTF-8.",
        ) from None


def _encoding_of(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    head = content[:4096]
    for offset, encoding in enumerate(("utf-16-be", "utf-16-le")):  # digits have a zero byte
        if head[offset::2].count(0) > len(head) / 4:
            return encoding
    return "utf-8"


def _without_lines(text: bytes, lines: int | Iterable[int]) -> bytes:
    """Empty the first so many lines, or those listed. The others keep their numbers."""
    if isinstance(lines, np.ndarray | np.integer):
        lines = lines.tolist()
    numbers = range(1, lines + 1) if isinstance(lines, int) else list(lines)
    if not numbers and not lines:
        return text
    if not numbers or not all(
        isinstance(number, int | np.integer) and number > 0 for number in numbers
    ):
        raise ValueError(
            f"skip_lines is {lines!r}. Pass how many to skip at the top, or a list of line "
            "numbers, counted from 1."
        )
    parts = text.split(b"\n", max(numbers))
    for number in numbers[: len(parts)] if isinstance(numbers, range) else numbers:
        if number <= len(parts):
            parts[number - 1] = b""
    return b"\n".join(parts)
