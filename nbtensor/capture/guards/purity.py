"""The code and the objects that need no guard. Whatever is not listed here does."""

import datetime
import decimal
import operator
import re
import struct
import threading
import types
from pathlib import PurePath
from typing import Any

import numpy as np

from nbtensor.capture.lookups import Lookup, LookupKind, lookups_in
from nbtensor.capture.references import PLAIN, is_ours, is_standard, is_trusted, package_of

_PURE_FUNCTIONS = frozenset(
    ["posix.fspath", "nt.fspath", "posix._path_normpath", "sys.intern", "sys.exc_info"]
)
_IMPURE_FUNCTIONS = {
    "print": "it prints",
    "input": "it asks for input",
    "breakpoint": "it starts the debugger",
    "open": "it opens a file",
    "fromfile": "it opens a file",
    "stat": "it looks at a file",
    **{
        name: f"it calls {name}(), which hides the variables that it uses"
        for name in ("globals", "eval", "exec", "__import__", "import_module")
    },
}
_FILE_METHODS = ("open", "read_bytes", "read_text", "write_bytes", "write_text")
# A trace stops before it enters these, as they could not be left in the middle.
_EFFECTS = {
    "logging": "it logs",
    "IPython": "it calls IPython",
    "ipykernel": "it prints",
    **dict.fromkeys(
        ("threading", "concurrent", "multiprocessing", "subprocess", "asyncio", "queue"),
        "it works with other threads or processes",
    ),
}

_IMMUTABLE = (
    *PLAIN,
    *(PurePath, re.Pattern, decimal.Decimal, struct.Struct, operator.itemgetter),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.timezone),
    *(np.ufunc, np.finfo, np.iinfo, type(np.sum)),
    *(types.EllipsisType, types.NotImplementedType, types.GenericAlias, types.UnionType),
    *(types.CodeType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.ClassMethodDescriptorType),
    *(type(threading.Lock()), type(threading.RLock())),  # no value comes out of a lock
)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # in a class's `__flags__`


def is_immutable(value: object) -> bool:
    """A subclass that the user wrote, such as an `IntEnum`, may have state of its own."""
    kind = type(value)
    if issubclass(kind, _IMMUTABLE):
        return is_trusted(kind.__module__) or is_standard(kind.__module__)
    return kind.__module__ in ("typing", "_collections")  # the second has a named tuple's fields


def is_foreign_array(kind: type) -> bool:
    """Whether this is a table or an array of another library, such as pandas or PyTorch."""
    return hasattr(kind, "__array_priority__") and not is_trusted(kind.__module__)


def is_native(kind: type) -> bool:
    """Whether this class is written in C."""
    return bool(kind.__flags__ & _IMMUTABLE_TYPE or not kind.__flags__ & _HEAP_TYPE)


def effect_of_native(function: Any) -> str | None:
    """Why a trace cannot stand for a call of this function or class, which is written in C."""
    module, name = function.__module__, function.__name__
    if (is_trusted(module) or is_standard(module)) and name in _IMPURE_FUNCTIONS:
        return _IMPURE_FUNCTIONS[name]
    if is_trusted(module) or f"{module}.{name}" in _PURE_FUNCTIONS:
        return None
    if isinstance(function, type) and issubclass(function, (*_IMMUTABLE, BaseException)):
        return None
    if module == "time":
        return "it reads the clock"
    return f"it calls {f'{module}.' if module else ''}{name}, whose effects cannot be watched"


def effect_of_call(code: types.CodeType, module: str | None) -> str | None:
    """Why a trace cannot stand for a call of this Python code, if that is known beforehand."""
    if is_trusted(module):
        return "it opens a file" if _calls_open(code, module) else None
    if module == "importlib":
        return _IMPURE_FUNCTIONS.get(code.co_name)
    if package_of(module) == "pathlib" and code.co_name in _FILE_METHODS:
        return "it opens a file"
    if (module, code.co_name) == ("threading", "RLock"):  # each of NumPy's generators makes one
        return None
    return _EFFECTS.get(package_of(module))


def _calls_open(code: types.CodeType, module: str | None) -> bool:
    if "open" not in code.co_names or not is_ours(module):
        return "open" in code.co_names
    # We have methods of that name too.
    return any(Lookup(LookupKind.GLOBAL, "open") in found for found in lookups_in(code).values())
