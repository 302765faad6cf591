"""The identity check as machine code. This is a hack, and all of it is in this file.

Each call of compiled code first checks a few hundred Python objects. In Python that takes longer
than a small step does: with this file such a step takes about 7 microseconds, and without it 165.

The code is written in LLVM's language. It is given addresses from `id()`, runs with the
interpreter's lock held, and reads no object's memory: it calls only CPython's stable interface.
Where that is not enough (another interpreter, no lock, no llvmlite), the check stays in Python.
"""

import ctypes
import sys
import sysconfig
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from nbtensor import native
from nbtensor.capture.references import MISSING


class AccessKind(IntEnum):
    ATTRIBUTE = 0
    VARIABLE = 1  # one entry of a dict
    PAIRS = 2  # each key and value of a dict
    ITEMS = 3  # all that an iterable gives
    CLASS = 4  # this and the next are attributes too, but need no search
    DICT = 5


class Place(NamedTuple):
    access: AccessKind
    holder: Any
    name: str = ""


def native_check(places: Sequence[Place], seen: list[object]) -> Callable[[], bool] | None:
    """A function that tells whether `places` give the objects `seen`; None if there can be none."""
    if (compiled := _compiled()) is None:
        return None
    # An address of 0 ends the objects. It matches none, so the code cannot run on past it.
    rows = [word for access, holder, name in places for word in (access, id(holder), id(name))]
    table = np.array([len(rows), *rows, *map(id, seen), 0], np.uint64)
    check = partial(compiled[1], ctypes.c_void_p(table.ctypes.data))
    vars(check)["alive"] = (table, tuple(places), seen)  # native code has only their addresses
    return check


@cache
def _compiled() -> tuple[Any, Callable[..., bool]] | None:
    """The engine, which holds the code, and its function."""
    locked = sys.implementation.name == "cpython" and not sysconfig.get_config_var(
        "Py_GIL_DISABLED"
    )
    if not (locked and sys.maxsize > 2**32 and native.is_available()):
        return None
    loaded = native.load(_text(), native.host_machine())
    return loaded, ctypes.PYFUNCTYPE(ctypes.c_bool)(loaded.get_function_address("unchanged"))


def _text() -> str:
    def api(name: str) -> str:
        address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        return f"inttoptr (i64 {address} to ptr)"

    def expect(value: str, then: str) -> str:
        """Go on to the label `then` if `value` is the next of the objects."""
        return f"""
  {value}.at = load ptr, ptr %cursor
  {value}.wanted = load ptr, ptr {value}.at
  {value}.after = getelementptr ptr, ptr {value}.at, i64 1
  store ptr {value}.after, ptr %cursor
  {value}.same = icmp eq ptr {value}, {value}.wanted
  br i1 {value}.same, label %{then}, label %changed"""

    return f"""
define zeroext i1 @unchanged(ptr %table) nounwind {{
entry:
  %cursor = alloca ptr
  %position = alloca i64
  %key.room = alloca ptr
  %value.room = alloca ptr
  %words = load i64, ptr %table
  %first = getelementptr i64, ptr %table, i64 1
  %objects = getelementptr i64, ptr %first, i64 %words
  store ptr %objects, ptr %cursor
  br label %test
test:
  %row = phi ptr [%first, %entry], [%following, %advance]
  %finished = icmp eq ptr %row, %objects
  br i1 %finished, label %same, label %place
place:
  %access = load i64, ptr %row
  %holder.room = getelementptr i64, ptr %row, i64 1
  %holder = load ptr, ptr %holder.room
  %name.room = getelementptr i64, ptr %row, i64 2
  %name = load ptr, ptr %name.room
  switch i64 %access, label %attribute [
    i64 {AccessKind.VARIABLE:d}, label %variable
    i64 {AccessKind.PAIRS:d}, label %pairs
    i64 {AccessKind.ITEMS:d}, label %items
    i64 {AccessKind.CLASS:d}, label %class
    i64 {AccessKind.DICT:d}, label %dict
  ]
class:
  %its.class = call ptr {api("PyObject_Type")}(ptr %holder)
  br label %got
dict:
  %its.dict = call ptr {api("PyObject_GenericGetDict")}(ptr %holder, ptr null)
  br label %got
attribute:
  %value.of = call ptr {api("PyObject_GenericGetAttr")}(ptr %holder, ptr %name)
  br label %got
got:
  %owned = phi ptr [%its.class, %class], [%its.dict, %dict], [%value.of, %attribute]
  %absent = icmp eq ptr %owned, null
  br i1 %absent, label %forget, label %release
release:
  call void {api("Py_DecRef")}(ptr %owned)
  br label %single
forget:
  call void {api("PyErr_Clear")}()
  br label %single
variable:
  %borrowed = call ptr {api("PyDict_GetItem")}(ptr %holder, ptr %name)
  br label %single
pairs:
  store i64 0, ptr %position
  br label %pair
pair:
  %more = call i32 {api("PyDict_Next")}(ptr %holder, ptr %position, ptr %key.room, ptr %value.room)
  %exhausted = icmp eq i32 %more, 0
  br i1 %exhausted, label %single, label %pair.key
pair.key:
  %key = load ptr, ptr %key.room{expect("%key", "pair.value")}
pair.value:
  %value = load ptr, ptr %value.room{expect("%value", "pair")}
items:
  %iterator = call ptr {api("PyObject_GetIter")}(ptr %holder)
  %refused = icmp eq ptr %iterator, null
  br i1 %refused, label %changed, label %item
item:
  %thing = call ptr {api("PyIter_Next")}(ptr %iterator)
  call void {api("Py_DecRef")}(ptr %thing)
  %at = load ptr, ptr %cursor
  %wanted = load ptr, ptr %at
  %over = icmp eq ptr %thing, null
  %other = icmp ne ptr %thing, %wanted
  %leave = or i1 %over, %other
  br i1 %leave, label %items.end, label %item.next
item.next:
  %after = getelementptr ptr, ptr %at, i64 1
  store ptr %after, ptr %cursor
  br label %item
items.end:
  call void {api("Py_DecRef")}(ptr %iterator)
  br i1 %over, label %single, label %changed
single:
  %found = phi ptr [%owned, %release], [null, %forget], [%borrowed, %variable],
                   [null, %pair], [null, %items.end]
  %nothing = icmp eq ptr %found, null
  %one = select i1 %nothing, ptr inttoptr (i64 {id(MISSING)} to ptr), ptr %found
  {expect("%one", "advance")}
advance:
  %following = getelementptr i64, ptr %row, i64 3
  br label %test
same:
  ret i1 true
changed:
  ret i1 false
}}"""
