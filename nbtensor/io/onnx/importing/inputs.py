"""The inputs of a model, and what its ops reveal about their free sizes."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto

from nbtensor.core.tensor import Tensor, symbol, symbolic
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import ShapeError, ShapeMismatch
from nbtensor.graph.shapes import as_shape
from nbtensor.graph.sizes import Shape, Size, Symbol
from nbtensor.io.files import FileError
from nbtensor.io.onnx.importing.folding import as_constant
from nbtensor.io.onnx.importing.rules import dtype_of
from nbtensor.io.onnx.importing.weights import source


class Inputs:
    def __init__(
        self, graph: GraphProto, constants: Mapping[str, Any], shapes: Mapping[str, Any]
    ) -> None:
        # Older files list their weights among the inputs too.
        stored = {tensor.name for tensor in graph.initializer} - {*constants, *shapes}
        self._infos = {info.name: info for info in graph.input if info.name not in stored}
        if strangers := [name for name in (*constants, *shapes) if name not in self._infos]:
            raise FileError(
                f"The model has no input {strangers[0]!r}. Its inputs are {list(self._infos)}."
            )
        self._constants, self._shapes = constants, shapes
        self._symbols: dict[Any, Size] = {}
        self._learnt: dict[Size, Size] = {}

    def tensors(self) -> dict[str, Tensor]:
        """A placeholder for each input, or a constant if the user gave its value."""
        found = {}
        for name, info in self._infos.items():
            if (kind := info.type.WhichOneof("value")) != "tensor_type":
                kind = (kind or "no_type").replace("_", " ")
                raise FileError(f"The input {name!r} has {kind}, and a graph is fed only tensors.")
            try:
                dtype = dtype_of(info.type.tensor_type.elem_type)
                if name in self._constants:
                    found[name] = _fixed(self._constants[name], dtype, info)
                else:
                    found[name] = symbolic(source(name, self._shape(info), dtype))
            except (ValueError, TypeError, OverflowError) as fault:
                why = str(fault).rstrip(".")
                raise FileError(f"Cannot import the input {name!r}: {why}.") from None
        return found

    def _shape(self, info: ValueInfoProto) -> Shape:
        name, tensor = info.name, info.type.tensor_type
        sizes: list[Any] = [
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
            for dim in tensor.shape.dim
        ]
        if name in self._shapes:
            given = list(self._shapes[name])
            if tensor.HasField("shape") and len(given) != len(sizes):
                raise ValueError(
                    f"it has {len(sizes)} axes, but was given the shape {tuple(given)}"
                )
            names = [size if isinstance(size, str) else "" for size in sizes or given]
            sizes = [
                free if size is None else size for size, free in zip(given, names, strict=True)
            ]
        elif not tensor.HasField("shape"):
            raise ValueError(
                "the model does not say how many axes it has. Give its shape when loading, with "
                f"None for a free axis: shapes={{{name!r}: (None, 3)}}"
            )
        return as_shape([
            self._free(size or (name, axis)) if isinstance(size, str) else size
            for axis, size in enumerate(sizes)
        ])  # fmt: skip

    def _free(self, key: Any) -> Size:
        """The size that the file calls `key`, or that of (input, axis) if it has no name."""
        if key not in self._symbols:
            text = key if isinstance(key, str) else f"{key[0]}_{key[1]}"
            name = re.sub(r"\W+", "_", text)[:40].strip("_")
            name = name if name.isidentifier() else f"size_{name}"
            taken = symbol(name) in self._symbols.values()
            self._symbols[key] = symbol(f"{name}_{len(self._symbols)}" if taken else name)
        size = self._symbols[key]
        while size in self._learnt:
            size = self._learnt[size]
        return size

    def learn(self, fault: BaseException | None) -> bool:
        """If shapes clashed as a free size must equal another, or a number, note that."""
        if isinstance(fault, ShapeError) and fault.mismatch is not None:
            for a, b in _must_agree(fault.mismatch):
                if (solution := _solved(a - b)) is not None:
                    order = list(self._symbols.values())
                    if solution[1] in order:  # the name that came first stays
                        solution = tuple(sorted(solution, key=order.index, reverse=True))
                    self._learnt[solution[0]] = solution[1]
                    return True
        return False


def _fixed(value: Any, dtype: DType, info: ValueInfoProto) -> Tensor:
    given, tensor = np.asarray(value), info.type.tensor_type
    if dtype.kind in "bui" and not np.array_equal(given.astype(dtype), given):
        raise ValueError(f"it holds {dtype}, but was given {value!r:.80}")
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    if tensor.HasField("shape") and (
        len(sizes) != given.ndim
        or any(size not in (None, n) for size, n in zip(sizes, given.shape, strict=True))
    ):
        raise ValueError(f"it has shape {tuple(sizes)}, but its value has shape {given.shape}")
    return as_constant(given.astype(dtype), dtype)


def _must_agree(mismatch: ShapeMismatch) -> Iterator[tuple[Size, Size]]:
    first, *others = mismatch.shapes
    if mismatch.rule in ("broadcast", "stacks", "ending"):
        columns = zip(*(((1,) * 64 + shape)[::-1] for shape in mismatch.shapes), strict=False)
        for column in list(columns)[2 * (mismatch.rule == "stacks") :]:
            sizes = [size for size in column if size != 1]
            yield from ((sizes[0], size) for size in sizes[1:])
    elif mismatch.rule == "concat":
        for shape in others:
            pairs = enumerate(zip(first, shape, strict=False))
            yield from (pair for axis, pair in pairs if axis != mismatch.detail)
    elif mismatch.rule in ("matmul", "linear") and first:
        yield first[-1], others[0][-2:][0 if mismatch.rule == "matmul" else 1]
    elif mismatch.rule in ("channels", "features") and len(first) > 1:
        yield first[1], math.prod(others[0]) if others else mismatch.detail
    elif mismatch.rule == "reshape" and -1 not in others[0]:
        yield math.prod(first), math.prod(others[0])


def _solved(zero: Size) -> tuple[Size, ...] | None:
    """A free size and what it must be, if `zero` is as simple as `2*n - 6` or `a*n - b*n`."""
    if not isinstance(zero, Symbol) or len(zero.terms) != 2:
        return None
    (left, a), (right, b) = sorted(zero.terms, key=lambda term: -len(term[0]))
    own = [
        *(Counter(left) - Counter(right)).elements(),
        *(Counter(right) - Counter(left)).elements(),
    ]
    names = [symbol(atom) for atom in own if isinstance(atom, str)]
    if len(own) == len(names) == 1 and a * b < 0 and b % a == 0:
        return names[0], -b // a
    return (
        tuple(names)
        if len(own) == len(names) == 2 and len(left) == len(right) and a == -b
        else None
    )
