"""Arguments and results as a list of tensors, and a layout that says where each belongs."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

_PLAIN = (type(None), bool, int, float, str)


class Fields(dict[str, Any]):
    """Our tensors in place of a dataclass of PyTorch's, such as a transformers model returns.

    That class may insist on PyTorch's tensors. This answers to its names and positions.
    """

    _kind: type = dict

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The output has no {name!r}. It has {list(self)}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return tuple(self.values())[key]


class Layout(NamedTuple):
    """A tensor if `kind` is None, and the value `keys[0]` if it is `object`. Else a container."""

    kind: type | None
    keys: tuple[Any, ...] = ()
    parts: tuple["Layout", ...] = ()

    def filled(self, tensors: Iterable[Any], *, for_pytorch: bool) -> Any:
        return self._filled(iter(tensors), for_pytorch)

    def _filled(self, tensors: Iterator[Any], for_pytorch: bool) -> Any:
        kind: Any = self.kind
        if kind is None or kind is object:
            return next(tensors) if kind is None else self.keys[0]
        parts = [part._filled(tensors, for_pytorch) for part in self.parts]
        if issubclass(kind, tuple | list):
            return tuple.__new__(kind, parts) if hasattr(kind, "_fields") else kind(parts)
        named = dict(zip(self.keys, parts, strict=True))
        if kind is dict or for_pytorch:
            return named if kind is dict else kind(**named)
        fields = Fields(named)
        fields._kind = kind
        return fields


def flattened(value: Any, tensor: type, *, strict: bool = False) -> tuple[list[Any], Layout]:
    """The instances of `tensor` in `value`, and its layout.

    Any other object, such as a language model's cache, becomes None, unless `strict` refuses it.
    """
    found: list[Any] = []

    def visit(value: Any) -> Layout:
        kind = type(value)
        if isinstance(value, tensor):
            found.append(value)
            return Layout(None)
        if isinstance(value, _PLAIN):
            return Layout(object, (value, kind))  # with its type, as 1 == 1.0 == True
        if isinstance(value, tuple | list):
            return Layout(kind, (), tuple(map(visit, value)))
        is_record = dataclasses.is_dataclass(kind)
        if isinstance(value, Mapping):
            kind = value._kind if isinstance(value, Fields) else kind if is_record else dict
            return Layout(kind, tuple(value), tuple(map(visit, value.values())))
        if is_record:
            names = tuple(field.name for field in dataclasses.fields(value) if field.init)
            return Layout(kind, names, tuple(visit(getattr(value, name)) for name in names))
        if strict:
            raise TypeError(
                f"The model got a {kind.__name__}. Pass tensors, numbers and text: alone, or in "
                "tuples, lists and dicts."
            )
        return Layout(object, (None,))

    return found, visit(value)
