"""`vmap`: from a function of one row to the function of many.

Each call traces the function on one symbolic row, and `batching.py` runs that graph on all rows.
"""

import functools
import logging
import operator
from collections.abc import Callable
from typing import Any, Never

import numpy as np

from nbtensor.arrays.creation import asarray, zeros
from nbtensor.arrays.shaping import broadcast_to, moveaxis, stack
from nbtensor.arrays.writing import write
from nbtensor.capture.nested import NestedTrace, Write
from nbtensor.core import generator
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE, Switch
from nbtensor.core.name_hints import refuse_keywords
from nbtensor.core.nests import leaves_of, map_leaves, refilled, unwrapped
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import default_for, uint64
from nbtensor.graph.errors import CompileError, ShapeError
from nbtensor.graph.op import Spec
from nbtensor.graph.shapes import one_axis
from nbtensor.graph.sizes import Size, same_size
from nbtensor.ops.random import random_key
from nbtensor.ops.sources import positions
from nbtensor.transforms.batching import on_all_rows

log = logging.getLogger("nbtensor")

_WAYS_OUT = {
    "only once": "Pass what changes in as an argument, and return its new value.",
    "backward()": "Use nbt.grad or nbt.gradients inside vmap, or call backward() on its result.",
    ".grad": "Return the gradients from vmap, and set or change them outside.",
    "optimiser": "Return the losses from vmap, and take the step outside.",
    "seeds": "Seed before the call. Each row draws numbers of its own.",
}
_NO_VALUES = (
    "To choose by a value, use nbt.where or nbt.cond. Read a value that all rows share before the "
    "call, and look at any other by returning it."
)


def vmap(
    function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, **misspelt: Never
) -> Callable[..., Any]:
    """The function that calls `function` on each row of its arguments, and stacks the results.

    There is no loop: `function` runs once, on tensors with no values, and each of its operations
    is then done for all rows at once. Each row draws its own random numbers.

    Args:
        function: Takes and returns tensors, alone or in lists, tuples and dicts. A module will do.
        in_axes: The axis that has the rows, or None for an argument that all rows share. A tuple
            gives one entry for each positional argument, and an entry may follow that argument's
            lists and dicts. Keyword arguments have their rows along axis 0.
        out_axes: Where the rows go in each result, in the same form. None is for a result that is
            the same for all rows.
    """
    if misspelt:
        refuse_keywords(misspelt)
    if not callable(function):
        raise TypeError(
            f"vmap takes a function, but got a {type(function).__name__}. Write vmap(f)(x)."
        )

    @functools.wraps(function, updated=())
    def over_rows(*args: Any, **kwargs: Any) -> Any:
        rows = _Rows(args, kwargs, in_axes)
        try:
            return _at_once(function, rows, out_axes)
        except _NeedsValues as refused:
            if refused.function is None:
                raise
            name = refused.function
        if rows.count == 0:
            raise ShapeError(f"vmap: there are no rows, so the shape that {name} gives is unknown.")
        if MODE.get().trace is None:
            _say_once(name)
        return _one_by_one(function, rows, out_axes)

    return over_rows


class _NeedsValues(CompileError):
    """The function cannot be traced. `function` names a `Function` that is the cause."""

    function: str | None = None


@functools.cache
def _say_once(name: str) -> None:
    log.warning("nbtensor: %s needs its tensors' values, so it runs on one row at a time.", name)


class _Rows:
    """The arguments of a call. `mapped` has, by their place among the leaves, those with rows."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], in_axes: Any) -> None:
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
            raise ValueError(
                f"vmap: in_axes is {in_axes}, but the call has {len(args)} positional arguments. "
                "Give one entry for each, with None for one that all rows share."
            )
        each = in_axes if isinstance(in_axes, tuple | list) else [in_axes] * len(args)
        self._arguments = [*args, *kwargs.values()]
        self._keywords, self._axes = list(kwargs), [*each, *[0] * len(kwargs)]
        names = [f"argument {name}" for name in (*range(len(args)), *map(repr, kwargs))]
        leaves = [
            leaf
            for name, value, axes in zip(names, self._arguments, self._axes, strict=True)
            for leaf in _with_axes(name, value, axes, "in_axes")
        ]
        self._leaves = [value for _, value, _ in leaves]
        self.mapped: dict[int, Tensor] = {}
        lengths: list[tuple[Size, str]] = []
        for place, (name, value, axis) in enumerate(leaves):
            if axis is not None and value is not None:
                x = _with_rows(name, value)
                axis = one_axis(f"vmap, for {name}", axis, x.shape)
                self.mapped[place] = moveaxis(x, axis, 0) if axis else x
                length = x.shape[axis]
                lengths.append((length, f"{name} has {length} (axis {axis} of shape {x.shape})"))
        if not lengths:
            raise ValueError(
                f"vmap: no argument has rows, with in_axes={in_axes}. Map at least one. To repeat "
                "a function n times, map over nbt.arange(n)."
            )
        self.count, first = lengths[0]
        for length, other in lengths:
            if not same_size(length, self.count):
                raise ShapeError(
                    f"vmap: the mapped axes differ in length: {first}, but {other}. Map axes of "
                    "one length, and give in_axes a None for each argument that all rows share."
                )

    def call(self, function: Callable[..., Any], row: dict[int, Tensor]) -> Any:
        """Call `function` with these in place of the mapped tensors."""
        leaves = (row.get(place, value) for place, value in enumerate(self._leaves))
        filled = refilled(tuple(self._arguments), leaves)
        # An argument that all rows share stays the very object that it was.
        triples = zip(filled, self._arguments, self._axes, strict=True)
        values = [given if axes is None else new for new, given, axes in triples]
        split = len(values) - len(self._keywords)
        return function(*values[:split], **dict(zip(self._keywords, values[split:], strict=True)))


def _with_rows(name: str, value: Any) -> Tensor:
    if isinstance(value, list) or hasattr(value, "shape"):
        if (x := asarray(value)).ndim:
            return x
        found = "a scalar"
    else:
        found = f"of type {type(value).__name__}"
    raise ShapeError(
        f"vmap: {name} is {found}, and has no rows to map. If all rows share it, pass it by "
        "position and give in_axes a None in its place."
    )


def _with_axes(name: str, nest: Any, axes: Any, setting: str) -> list[tuple[str, Any, int | None]]:
    """Each leaf with its name and its axis. One axis serves all the leaves below its place."""
    is_one = axes is None or (isinstance(axes, int | np.integer) and not isinstance(axes, bool))
    is_leaf = (leaves := leaves_of(nest)) and leaves[0] is nest
    if is_one and is_leaf:
        return [(name, nest, None if axes is None else operator.index(axes))]
    if not is_leaf:
        keys = list(nest) if isinstance(nest, dict) else list(range(len(nest)))
        if isinstance(nest, dict):
            fits = isinstance(axes, dict) and axes.keys() == nest.keys()
        else:
            fits = isinstance(axes, tuple | list) and len(axes) == len(nest)
        if is_one or fits:
            parts = [(f"{name}[{key!r}]", nest[key], axes if is_one else axes[key]) for key in keys]
            return [leaf for part in parts for leaf in _with_axes(*part, setting)]
    outline = map_leaves(lambda x: getattr(x, "shape", type(x).__name__), nest)
    raise ValueError(
        f"vmap: {setting} has {axes!r} for {name}, which holds {outline}. Give an axis, None, or "
        "the same lists and dicts with one of those in each place."
    )


def _at_once(function: Callable[..., Any], rows: _Rows, out_axes: Any) -> Any:
    trace = NestedTrace("vmap")
    row = {
        place: trace.argument(Spec(x.shape[1:], x.dtype), x.device, x)
        for place, x in rows.mapped.items()
    }
    own = generator.Generator()  # its seed will be mapped, so that each row has another
    try:
        with trace.running(), generator.using(own):
            result = map_leaves(_as_result, rows.call(function, row))
            leaves = _with_axes("the result", result, out_axes, "out_axes")
            outputs = [traced_or_self(y)._node() for _, y, _ in leaves if isinstance(y, Tensor)]
    except _NeedsValues:
        raise
    except CompileError as error:
        raise _explained(error).with_traceback(error.__traceback__) from None

    seed, draws = (x._storage for x in own.tensors)
    writes = [each for each in trace.writes if each.target._storage is not draws]
    graph, further = trace.graph([*outputs, *(each.node for each in writes)])
    inputs = list(rows.mapped.values())
    for x in further:
        storage = getattr(x, "_storage", None)
        inputs.append(
            _seeds(rows.count) if storage is seed else zeros((), uint64) if storage is draws else x
        )
    values = on_all_rows(graph, inputs, trace.paused)

    taken = {x._storage for x in leaves_of(inputs)}
    computed, results = zip(values, outputs, strict=False), []
    for name, y, axis in leaves:
        if isinstance(y, Tensor):
            value, node = next(computed)
            y = _placed(name, value, value.ndim > node.ndim, axis, rows.count)
            y = y.copy() if axis is None or y._step is not None or y._storage in taken else y
            taken.add(y._storage)
        results.append(y)
    _write_back(writes, values[len(outputs) :])
    return refilled(result, results)


def _explained(error: CompileError) -> _NeedsValues:
    way_out = next((text for word, text in _WAYS_OUT.items() if word in str(error)), _NO_VALUES)
    explained = _NeedsValues(
        f"vmap cannot run the function on all rows at once, as {error}. {way_out}"
    )
    explained.function = vars(error).get("function")
    return explained


def _as_result(value: Any) -> Tensor | str | None:
    if value is None or isinstance(value, str):
        return value
    value = unwrapped(value)
    if not (isinstance(value, int | float | complex | list) or hasattr(value, "shape")):
        raise TypeError(
            f"vmap: the function returned a {type(value).__name__}. Return tensors, alone or in "
            "lists, tuples and dicts."
        )
    y = asarray(value)
    return y.astype(default_for(y.dtype.kind)) if y._is_number else y


def _seeds(count: Size) -> Tensor:
    """A seed for each row, from one draw of the caller's."""
    key = generator.next_key(CPU)
    seeds: Tensor = random_key(key, positions(key, shape=(count,)).astype(uint64))
    return seeds


def _placed(name: str, y: Tensor, has_rows: bool, axis: int | None, count: Size) -> Tensor:
    if axis is None:
        if has_rows:
            raise ValueError(
                f"vmap: out_axes is None for {name}, but that may differ from row to row. Give it "
                "an axis."
            )
        return y
    y = y if has_rows else broadcast_to(y, (count, *y.shape))
    axis = one_axis(f"vmap, for {name} with its rows", axis, y.shape)
    return moveaxis(y, 0, axis) if axis else y


def _write_back(writes: list[Write], values: list[Tensor]) -> None:
    for (target, node, is_part), value in zip(writes, values, strict=True):
        if value.ndim > node.ndim and not is_part:
            name = target._storage.name or "a tensor"
            raise ShapeError(
                f"vmap: each row writes other values to {name} of shape {target.shape}, which all "
                "rows share. Map that tensor too, or return the values. BatchNorm does this to its "
                "statistics in training mode: call model.eval(), or use GroupNorm."
            )
    values = [value.copy() for value in values]  # one may be a view of another's target
    for (target, _, _), value in zip(writes, values, strict=True):
        with Switch(recording=MODE.get().recording and not target._storage.attached):
            write(target, value)


def _one_by_one(function: Callable[..., Any], rows: _Rows, out_axes: Any) -> Any:
    results = [
        map_leaves(_as_result, rows.call(function, {p: x[row] for p, x in rows.mapped.items()}))
        for row in range(rows.count)
    ]
    leaves, stacked = _with_axes("the result", results[0], out_axes, "out_axes"), []
    for (name, y, axis), column in zip(
        leaves, zip(*map(leaves_of, results), strict=True), strict=True
    ):
        if isinstance(y, Tensor):
            differs = axis is not None or any(bool((other != y).any()) for other in column[1:])
            y = _placed(name, stack(column) if differs else y, differs, axis, rows.count)
        stacked.append(y)
    return refilled(results[0], stacked)
