"""Reading the user's code round a mistake, and proposing edits. None of that code is run."""

import ast
import inspect
import itertools
import linecache
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from types import CodeType
from typing import Any

from nbtensor.display.mistakes.parts import Quote
from nbtensor.graph.source import Source, position

Expression = ast.expr | ast.stmt | ast.keyword

_MOST_CHARACTERS = 500_000  # of a file that is parsed
_MOST_LINES, _LONGEST_PART = 6, 240  # of a quote
_OPERATIONS = (ast.BinOp, ast.Call, ast.Compare, ast.AugAssign, ast.Subscript, ast.Attribute)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


class SourceFile:
    """A cell or a file."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.lines = linecache.getlines(file)
        self.text = "".join(self.lines)
        self._starts = [0, *itertools.accumulate(map(len, self.lines))]

    @cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text if len(self.text) <= _MOST_CHARACTERS else "")
        except (SyntaxError, ValueError, RecursionError):
            return ast.parse("")

    def place(self, line: int) -> str:
        return Source(self.file, line, "", 0, 0).place

    def offset(self, line: int, column: int) -> int:
        head = self.lines[line - 1].encode()[:column]  # columns count bytes
        return self._starts[line - 1] + len(head.decode(errors="ignore"))

    def span(self, node: Expression) -> tuple[int, int]:
        end = self.offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return self.offset(node.lineno, node.col_offset), end

    def written(self, node: Expression) -> str:
        return self.text[slice(*self.span(node))]

    def quote(self, start: int, end: int, new: str | None = None, comment: str = "") -> Quote:
        """The lines round text[start:end], with `new` in its place if that is given."""
        before = self.text[:start].rpartition("\n")[2]
        after = self.text[end:].partition("\n")[0].rstrip()
        marked = self.text[start:end] if new is None else new
        indent = len(before) - len(before.lstrip())
        first, *others = marked.split("\n")
        lines = [first, *(re.sub(rf"^\s{{0,{indent}}}", "", line) for line in others)]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES - 1 :], after = ["…"], ""
        line = self.text.count("\n", 0, start) + 1
        before = _clipped(before.lstrip()[::-1])[::-1]
        marked = "\n".join(map(_clipped, lines))
        return Quote(self.place(line), line, before, marked, _clipped(after), comment)

    def replaced(self, node: Expression, new: str, comment: str = "") -> Quote:
        return self.quote(*self.span(node), new, comment)

    def suffixed(self, node: ast.expr, suffix: str, comment: str = "") -> Quote:
        """With `.T`, `[:, None]` or the like applied to `node`."""
        start, end = self.span(node)
        if isinstance(node, _ATOMS):
            return self.quote(end, end, suffix, comment)
        if self.text[start - 1 : start] + self.text[end : end + 1] == "()" and not re.match(
            r"[\w\])]", self.text[start - 2 : start - 1]
        ):  # it has brackets of its own, and not those of a call
            return self.quote(end + 1, end + 1, suffix, comment)
        return self.replaced(node, f"({self.written(node)}){suffix}", comment)


class CodeLocation:
    """The place where the user's code was, and its variables there."""

    def __init__(
        self, code: CodeType, offset: int, variables: Mapping[str, object], cells: Sequence[str]
    ) -> None:
        """`cells` are the files of the notebook's cells, oldest first."""
        self.script = script = SourceFile(code.co_filename)
        self.variables = variables
        self._cells = cells if code.co_filename in cells else ()
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.quote: Quote | None = None
        self.node: Any = None  # the operation
        first, last, start, end = position(code, offset)
        self.line = first or 0
        if not (last and 0 < self.line <= last <= len(script.lines)):
            return
        span = script.offset(self.line, start or 0), script.offset(last, end or len(script.text))
        # Python may start a call of a method at its name, so only the ends are sure to agree.
        found = [
            node
            for node in ast.walk(script.tree)
            if isinstance(node, _OPERATIONS)
            and (node.end_lineno, node.end_col_offset) == (last, end)
            and script.span(node)[0] <= span[0]
        ]
        self.node = max(found, key=script.span, default=None)
        self.quote = script.quote(*(script.span(self.node) if self.node else span))

    def scripts(self) -> Iterator[SourceFile]:
        """This code, then the notebook's other cells from the latest back."""
        yield self.script
        yield from (SourceFile(file) for file in reversed(self._cells) if file != self.script.file)

    def value(self, node: ast.AST | None) -> object:
        """What a variable, an attribute or an item holds; None if finding out would run code."""
        match node:
            case ast.Name(id=name):
                return self.variables.get(name)
            case ast.Attribute(value=owner, attr=name) if (held := self.value(owner)) is not None:
                for table in ("_modules", "_parameters", "_buffers"):  # as PyTorch keeps them
                    members = inspect.getattr_static(held, table, None)
                    if isinstance(members, dict) and name in members:
                        return members[name]
                return inspect.getattr_static(held, name, None)
            case ast.Subscript(value=owner, slice=ast.Constant(value=key)):
                items: Any = self.value(owner)
                if type(items) is dict:
                    return items.get(key)
                if type(items) in (list, tuple) and isinstance(key, int) and key < len(items):
                    return items[key]
        return None

    def definition(self, node: ast.AST | None) -> tuple[SourceFile, ast.expr] | None:
        """The latest plain assignment to a variable or an attribute, before this place."""
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        name = ast.unparse(node)
        is_local = isinstance(node, ast.Name) and name in self._locals
        function = self._function()
        for script in [self.script] if is_local else self.scripts():
            if name not in script.text:
                continue
            if isinstance(node, ast.Attribute):
                nodes: Any = ast.walk(script.tree)
            else:
                nodes = _own_nodes(function if is_local and function else script.tree)
            # A function sees variables that were set below it. Other code sees only those above.
            ordered = script is self.script and (is_local or function is None)
            stores = []
            values: dict[ast.expr, ast.expr] = {}
            for each in nodes:
                if isinstance(each, ast.Assign):
                    values.update(_assigned(each))
                is_store = isinstance(getattr(each, "ctx", None), ast.Store)
                if is_store and ast.unparse(each) == name:
                    stores.append(each)
            stores = [x for x in stores if not ordered or self._is_done(values.get(x, x))]
            if stores:
                value = values.get(max(stores, key=script.span))
                return None if value is None else (script, value)
        return None

    def _is_done(self, node: ast.expr) -> bool:
        return self.node is not None and self.script.span(node)[1] <= self.script.span(self.node)[0]

    def _function(self) -> ast.AST | None:
        around = [
            node
            for node in ast.walk(self.script.tree)
            if isinstance(node, _SCOPES) and node.lineno <= self.line <= (node.end_lineno or 0)
        ]
        return max(around, key=lambda node: node.lineno, default=None)


def called(node: ast.AST | None) -> str:
    """`Linear` for `nn.Linear(3, 2)`; empty for what is not a call."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def label(node: ast.expr) -> str:
    """An expression as a short name; empty if it is too long for one."""
    text = ast.unparse(node)
    return text if text == textwrap.shorten(text, 24) and "`" not in text else ""


def _assigned(statement: ast.Assign) -> Iterator[tuple[ast.expr, ast.expr]]:
    for target in statement.targets:
        if isinstance(target, ast.Tuple) and isinstance(statement.value, ast.Tuple):
            if len(target.elts) == len(statement.value.elts):
                yield from zip(target.elts, statement.value.elts, strict=True)
        else:
            yield target, statement.value


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a module or a function, without those of the functions inside it."""
    waiting = list(ast.iter_child_nodes(scope))
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, (*_SCOPES, ast.ClassDef)):
            waiting += ast.iter_child_nodes(node)


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_PART else text[:_LONGEST_PART] + "…"
