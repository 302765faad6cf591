"""Running a model or a function to look at it, and leaving everything as it was."""

import functools
import inspect
import itertools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from nbtensor.arrays.creation import holds_tensors, tensor
from nbtensor.core.generator import preserved
from nbtensor.core.nests import unwrapped
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.graph.node import make_node
from nbtensor.nn.module import Module
from nbtensor.ops.sources import variable

_MOST_OBJECTS = 20_000
_MOST_MEMBERS = 1000  # of one list or dict
_LARGEST_SHARED = 1_000_000  # elements; memory that NumPy shares can be guarded only by a copy


def _is_tensor(value: Any) -> bool:
    return isinstance(unwrapped(value), Tensor)


def stand_in(example: Any) -> Any:
    """Data as a tensor of its own, with no past. Anything else, such as a size, as it is."""
    if (inside := unwrapped(example)) is not example:
        return example._wrap(stand_in(inside), example.context)
    if type(example) in (tuple, list) and any(map(_is_tensor, example)):
        return type(example)(stand_in(x) if _is_tensor(x) else x for x in example)
    if isinstance(example, Tensor):
        x = example.detach()
    elif isinstance(example, np.ndarray | np.floating | float):
        # As an operand, a float64 array would not have widened the model either.
        x = tensor(example, np.float32 if np.asarray(example).dtype == np.float64 else None)
    elif isinstance(example, list) and not holds_tensors(example) and _are_floats(example):
        x = tensor(example)
    else:
        return example
    if x.dtype.kind == "f" and x._data is not None:
        # It has a gradient but no owner, so it may still be written to.
        attrs = {"shape": x.shape, "dtype": x.dtype, "name": None, "owner": None}
        node = make_node(variable, (), attrs, device=x.device)
        node.tracked, node.value = True, x._data
        x._storage.become(node)
    return x


def _are_floats(values: list[Any]) -> bool:
    with suppress(ValueError):  # ragged
        return bool(np.asarray(values).dtype.kind == "f")
    return False


def surroundings(function: Callable[..., Any]) -> dict[str, object]:
    """The variables outside `function` that it refers to."""
    with suppress(TypeError, ValueError):  # only a plain function or method has any
        found = inspect.getclosurevars(function)
        return {**found.globals, **found.nonlocals}
    return {}


def within_reach(*starts: object) -> list[object]:
    """What these refer to, through variables, attributes and containers, nearest first."""
    found, seen = list(starts), set(map(id, starts))
    for each in found:  # which grows as it is walked
        for member in itertools.islice(_members(each), _MOST_MEMBERS):
            if id(member) not in seen and len(found) < _MOST_OBJECTS:
                seen.add(id(member))
                found.append(member)
    return found


def _members(value: Any) -> list[object]:
    kind = type(value)  # asking `type` leaves lazy proxies asleep
    if issubclass(kind, list | tuple):
        return list(value[:_MOST_MEMBERS])
    if issubclass(kind, dict):
        return list(itertools.islice(value.values(), _MOST_MEMBERS))
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        ours = (value.__module__ or "").startswith("nbtensor.")
        return [] if ours else [*surroundings(value).values(), value.__defaults__]
    if inspect.ismodule(value) or issubclass(kind, type | Tensor | np.ndarray):
        return []
    methods = [vars(kind).get(name) for name in ("forward", "__call__")]
    return [*getattr(value, "__dict__", {}).values(), *methods]


@contextmanager
def leaving_no_trace(objects: list[object]) -> Iterator[None]:
    """Put back the random states, and the values and gradients of the tensors among `objects`."""
    tensors = [x for x in map(unwrapped, objects) if isinstance(x, Tensor)]
    for module in (each for each in objects if isinstance(each, Module)):
        tensors += [x for _, x in module._each_tensor_once()]
    undo = [_guard(cell) for cell in {x._storage for x in tensors} if cell.buffer is not None]
    generators = [x.bit_generator for x in objects if isinstance(x, np.random.Generator)]
    states = [generator.state for generator in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with preserved():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, states, strict=True):
            generator.state = state
        for restore in undo:
            restore()


def _guard(cell: Storage) -> Callable[[], None]:
    """The function that puts `cell` back as it is now. A loan is copied only on a write."""
    buffer: Any = cell.buffer
    loan = None if cell.shared and buffer.size > _LARGEST_SHARED else cell.lend(buffer, None)
    node, grad, fresh, attached = cell.node, cell.grad, cell.fresh, cell.attached
    bare = node is None or node.value is None

    def restore() -> None:
        if loan and loan.array is not buffer and (loan.array != buffer).any():
            with suppress(ValueError):  # read-only, so it is only a NaN that differs
                cell.opened()[...] = loan.array
        cell.grad, cell.fresh, cell.attached = grad, fresh, attached
        cell.become(node)
        if node is not None and bare:
            node.value = None  # the copy that keep=True left

    return restore
