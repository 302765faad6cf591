"""Prefixes: `dense0_`, or `model0_dense0_` for a block that is made in its parent's name scope."""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar
from typing import Self

from nbtensor.mx.gluon.parameter_dict import ParameterDict

_OPEN: ContextVar[tuple[NameScope, ...]] = ContextVar("nbtensor.mx.names", default=())


class NameScope:
    """What a block passes on to those that are made inside its `with block.name_scope()`."""

    def __init__(self, prefix: str, params: ParameterDict, is_transparent: bool = False) -> None:
        self.prefix, self.params, self._is_transparent = prefix, params, is_transparent
        self._made: Counter[str] = Counter()

    def __enter__(self) -> Self:
        _OPEN.set((*_OPEN.get(), _innermost() if self._is_transparent else self))
        return self

    def __exit__(self, *_: object) -> None:
        _OPEN.set(_OPEN.get()[:-1])

    def _fixed_settings(self) -> dict[str, object]:
        """Names mean nothing to compiled code."""
        return {}


_TOP = NameScope("", ParameterDict())


def _innermost() -> NameScope:
    return (_OPEN.get() or (_TOP,))[-1]


def new_scope(kind: str, prefix: str | None, shared: ParameterDict | None) -> NameScope:
    """The scope of a block that is being made now. Without a prefix, its kind is numbered."""
    outer = _innermost()
    if prefix is None:
        prefix = f"{kind}{outer._made[kind]}_"
        outer._made[kind] += 1
    if shared is None:
        params = ParameterDict(outer.params.prefix + prefix, outer.params._shared)
    elif isinstance(shared, ParameterDict):
        params = ParameterDict(shared.prefix, shared)
    else:
        raise TypeError(f"params= is a {type(shared).__name__}. Pass another block's .params.")
    return NameScope(outer.prefix + prefix, params, is_transparent=not prefix)
