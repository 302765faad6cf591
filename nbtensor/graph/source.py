"""The user's line of code behind a node."""

import linecache
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from nbtensor.graph.scopes import LIBRARY, CallPath

Position: TypeAlias = tuple[Any, Any, Any, Any]  # first and last line, first and last column


def position(code: CodeType, offset: int) -> Position:
    """Where in its file the instruction at this bytecode offset was written."""
    return next(islice(code.co_positions(), max(offset, 0) // 2, None))


class Call(NamedTuple):
    code: CodeType
    offset: int  # tells apart two calls on one line

    @property
    def file(self) -> str:
        return self.code.co_filename

    @property
    def line(self) -> int:
        return position(self.code, self.offset)[0] or 0


def cell_numbers() -> Mapping[str, int]:
    """The number of each cell that IPython has run, by the name of its file.

    This is the one use of a private table of IPython's, which has no public way to list the cells.
    Should the table go, places are given by file and line, and nothing else is lost.
    """
    ipython = sys.modules.get("IPython")
    compiler = getattr(ipython and ipython.get_ipython(), "compile", None)
    return getattr(compiler, "_filename_map", {})


def user_calls(path: CallPath) -> list[Call]:
    """The calls of `path` that are in the user's code, innermost first."""
    calls = (Call(code, offset) for code, offset in _calls(path))
    return [call for call in calls if not call.file.startswith(LIBRARY)]


@dataclass(frozen=True)
class Source:
    """One line, of which `text[start:end]` is the expression that made the node."""

    file: str
    line: int
    text: str
    start: int
    end: int

    @property
    def place(self) -> str:
        """`cell 2, line 3` in a notebook, and otherwise `model.py, line 3`."""
        return str(self) if self._cell is None else f"cell {self._cell}, line {self.line}"

    def __str__(self) -> str:
        """The place without a cell's number, which changes from one run to the next."""
        file = f"{os.path.basename(self.file)}, " if self._cell is None else ""
        return f"{file}line {self.line}"

    @property
    def _cell(self) -> int | None:
        return cell_numbers().get(self.file)


class Sources:
    """Reads call paths. It remembers what it has looked up, as the same calls keep coming."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[CodeType, list[Position]]] = {}
        self._numbers: dict[tuple[int, Position], int] = {}
        self._places: dict[tuple[int, Any], int] = {}
        self._sources: dict[tuple[int, Any], Source | None] = {}

    def places(self, path: CallPath) -> tuple[int, ...]:
        """A number for each call, which tells its place in the program from any other.

        Offsets would not do: Python changes that of a call once it has run a few times.
        """
        calls = list(zip(map(id, path[::2]), path[1::2], strict=True))
        try:
            return tuple(map(self._places.__getitem__, calls))
        except KeyError:
            for code, offset in _calls(path):
                place = id(code), self._position(code, offset)
                self._places[id(code), offset] = self._numbers.setdefault(place, len(self._numbers))
            return self.places(path)

    def source(self, path: CallPath) -> Source | None:
        """The innermost call that is in the user's code, if any is."""
        for code, offset in _calls(path):
            if (id(code), offset) not in self._sources:
                self._sources[id(code), offset] = self._read(code, offset)
            if found := self._sources[id(code), offset]:
                return found
        return None

    def _read(self, code: CodeType, offset: int) -> Source | None:
        line, last_line, start, end = self._position(code, offset)
        if not line or code.co_filename.startswith((LIBRARY, _pytorch_folder())):
            return None
        whole = linecache.getline(code.co_filename, line).rstrip()
        text = whole.lstrip()
        encoded, indent = whole.encode(errors="replace"), len(whole) - len(text)
        start, end = (  # columns count bytes
            max(0, len(encoded[:column].decode(errors="ignore")) - indent)
            for column in (start or 0, end if last_line == line else None)
        )
        return Source(code.co_filename, line, text, start, end)

    def _position(self, code: CodeType, offset: int) -> Position:
        """As `position`, from a table: one long cell may have made thousands of nodes."""
        if id(code) not in self._tables:  # which also keeps the code, and so its id
            self._tables[id(code)] = code, list(code.co_positions())
        return self._tables[id(code)][1][offset // 2]


def _pytorch_folder() -> str:
    """Its layers are no more the user's code than ours are."""
    file = getattr(sys.modules.get("torch"), "__file__", None)
    return os.path.dirname(file) + os.sep if file else LIBRARY


def _calls(path: CallPath) -> Iterator[tuple[Any, Any]]:
    return zip(path[::2], path[1::2], strict=True)
