"""Telling the user's code from a library's, and reading which names it uses."""

import dis
import sys
import sysconfig
from functools import cache, lru_cache
from types import CodeType
from typing import NamedTuple

from nbtensor.graph.scopes import LIBRARY


class Names(NamedTuple):
    globals: frozenset[str]
    imports: frozenset[str]
    words: frozenset[str]  # those, and every attribute and string


@lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    """In a function, and in the functions inside it."""
    variables, imports = set(), set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            imports.add(instruction.argval)
        elif instruction.opname.endswith(("_GLOBAL", "_NAME")):
            variables.add(instruction.argval)
    words = {*code.co_names, *(item for item in code.co_consts if isinstance(item, str))}
    for inner in (names_in(item) for item in code.co_consts if isinstance(item, CodeType)):
        variables |= inner.globals
        imports |= inner.imports
        words |= inner.words
    return Names(frozenset(variables), frozenset(imports), frozenset(words))


@cache
def is_users(file: str | bool | None) -> bool:
    """Whether code from this file is the user's: not ours, not Python's and not a library's."""
    if not isinstance(file, str):
        return bool(file)
    libraries = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return not file.startswith((LIBRARY, "<frozen", *libraries))


def is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    in_notebook = kind.__module__ == "__main__" or module is None
    return in_notebook or is_users(getattr(module, "__file__", None))
