"""What each instruction of the user's code looks up outside its own frame."""

import dis
import re
from enum import Enum, auto
from functools import lru_cache
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

ANY_NAME = "*"  # stands for an attribute whose name is computed

# Code that uses one of these may read any attribute.
_INDIRECT = {
    *("getattr", "setattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller"),
    *("asdict", "astuple", "getmembers"),
}
_READS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTES = ("_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "**": "pow", "@": "matmul"}


class LookupKind(Enum):
    GLOBAL = auto()
    CLOSURE = auto()
    ATTRIBUTE = auto()  # of whichever object
    IMPORT = auto()


class Lookup(NamedTuple):
    kind: LookupKind
    name: str
    path: tuple[str, ...] = ()  # the attributes that are read from a global at once, as in a.b.c


@lru_cache(maxsize=1024)
def lookups_in(code: CodeType) -> dict[int, list[Lookup]]:
    """By the offset at which an instruction starts. A `return` is listed too, with none."""
    instructions, offsets, start = [], [], None
    for instruction in dis.get_instructions(code):
        start = instruction.offset if start is None else start
        if instruction.opname != "EXTENDED_ARG":
            instructions.append(instruction)
            offsets.append(start)
            start = None
    return {
        offsets[place]: found
        for place, instruction in enumerate(instructions)
        if (found := _lookups(code, instructions, place))
        or instruction.opname in ("RETURN_VALUE", "RETURN_CONST")
    }


def _lookups(code: CodeType, instructions: list[dis.Instruction], place: int) -> list[Lookup]:
    opname, value = instructions[place].opname, instructions[place].argval
    if opname == "IMPORT_NAME":
        return [Lookup(LookupKind.IMPORT, "." * instructions[place - 2].argval + value)]
    if opname.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
        chain = takewhile(lambda x: x.opname in _READS, instructions[place + 1 : place + 9])
        found = [Lookup(LookupKind.GLOBAL, value, tuple(x.argval for x in chain))]
        if value in _INDIRECT and not _spells_out_name(instructions[place + 1 : place + 9]):
            found.append(Lookup(LookupKind.ATTRIBUTE, ANY_NAME))
        return found
    if opname.endswith(_ATTRIBUTES):
        names = [value, ANY_NAME] if value in _INDIRECT else [value]
        return [Lookup(LookupKind.ATTRIBUTE, name) for name in names]
    if opname == "BINARY_OP" and (name := _OPERATORS.get(instructions[place].argrepr.rstrip("="))):
        return [Lookup(LookupKind.ATTRIBUTE, f"__{side}{name}__") for side in ("", "r", "i")]
    if opname == "MATCH_CLASS":
        return [Lookup(LookupKind.ATTRIBUTE, ANY_NAME)]
    names = [x for x in (value if isinstance(value, tuple) else (value,)) if isinstance(x, str)]
    if opname == "LOAD_CONST":  # it may be handed to `getattr`, or be a format such as "{0.name}"
        names += [x for text in names if "{" in text for x in re.findall(r"\.(\w+)", text)]
        return [Lookup(LookupKind.ATTRIBUTE, name) for name in names if name.isidentifier()]
    return [Lookup(LookupKind.CLOSURE, name) for name in names if name in code.co_freevars]


def _spells_out_name(following: list[dis.Instruction]) -> bool:
    """Whether these are the arguments of `getattr(a.b, "name")`, with a constant default if any."""
    names = [x.opname for x in following[1:] if x.opname != "LOAD_ATTR"]
    calls = [place for place, name in enumerate(names) if name in ("PRECALL", "CALL")]
    return bool(calls) and set(names[: calls[0]]) == {"LOAD_CONST"}


def nested_in(code: CodeType) -> list[CodeType]:
    """The code of the functions, classes and comprehensions that are defined directly in it."""
    return [item for item in code.co_consts if isinstance(item, CodeType)]
