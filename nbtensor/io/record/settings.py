"""An op's settings as JSON, and back. Only the plain kinds of value here can come out of a file."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.core.tensor import symbol
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import DType
from nbtensor.graph.sizes import Size, Symbol

_DTYPES = {
    name: np.dtype(name)
    for name in (
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
        "float16", "float32", "float64", "complex64", "complex128",
    )
}  # fmt: skip
_MOST_DEPTH = 32
_MOST_TERMS = 64  # in a size, and factors in a term


def encode(value: Any, store: Callable[[NDArray[Any]], str]) -> Any:
    """`value` as JSON. Arrays are handed to `store`, which gives their names."""
    match value:
        case np.generic():
            return {"number": [value.dtype.name, encode(value.item(), store)]}
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else {"float": repr(value)}
        case complex():
            return {"complex": encode((value.real, value.imag), store)}
        case tuple() | list():
            return [encode(item, store) for item in value]
        case slice():
            return {"slice": encode((value.start, value.stop, value.step), store)}
        case np.dtype():
            return {"dtype": value.name}
        case np.ndarray():
            return {"array": store(value)}
        case Device():
            return {"device": None if value.kind == "cpu" else value.index}
        case Symbol():
            terms = [
                [
                    factor,
                    *(a if isinstance(a, str) else encode((a.top, a.bottom), store) for a in atoms),
                ]
                for atoms, factor in sorted(value.terms, key=str)
            ]
            return {"size": terms}
    raise TypeError(f"a {type(value).__name__} cannot be written to a file")


def decode(
    value: Any,
    fetch: Callable[[str], NDArray[Any]],
    device: Callable[[int | None], Device],
    depth: int = 0,
) -> Any:
    """What `encode` was given, with tuples for lists. Anything else raises."""

    def inner(part: Any) -> Any:
        return decode(part, fetch, device, depth + 1)

    if depth > _MOST_DEPTH:
        raise ValueError("a setting is nested too deeply")
    match value:
        case int() if abs(value) >= 2**64:
            raise ValueError("a number is too large")
        case None | bool() | int() | float() | str():
            return value
        case list():
            return tuple(map(inner, value))
        case {"number": [str(name), number]}:
            return _DTYPES[name].type(inner(number))
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"complex": [real, imag]}:
            return complex(inner(real), inner(imag))
        case {"slice": [_, _, _] as bounds}:
            return slice(*inner(bounds))
        case {"dtype": str(name)}:
            dtype: DType = _DTYPES[name]
            return dtype
        case {"array": str(name)}:
            return fetch(name)
        case {"device": None | int() as index}:
            return device(index)
        case {"size": list(terms)} if len(terms) <= _MOST_TERMS:
            return sum(_term(*inner(term)) for term in terms)
    raise ValueError(f"{str(value)[:60]} is not a setting")


def _term(factor: Any, *atoms: Any) -> Size:
    if type(factor) is not int or len(atoms) > _MOST_TERMS:
        raise ValueError("a size makes no sense")
    term: Size = factor
    for atom in atoms:
        part = symbol(atom) if isinstance(atom, str) else _quotient(*atom)
        if not isinstance(part, Symbol) or len(part.terms) != 1:  # or the product could explode
            raise ValueError("a size makes no sense")
        term *= part
    return term


def _quotient(top: Any, bottom: Any) -> Any:
    return top // bottom if all(type(n) in (int, Symbol) for n in (top, bottom)) else None
