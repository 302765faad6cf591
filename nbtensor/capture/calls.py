"""One way of calling a function, traced: what it reads, what it returns and what it changes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtensor.capture.checked import faithfully, new_trace, refuse_other_devices
from nbtensor.capture.fingerprints import Identity, fingerprint, frozen
from nbtensor.capture.guards.guard import Guard
from nbtensor.capture.traced_array import TracedArray
from nbtensor.compiler.backends.interface import Routine
from nbtensor.compiler.bound import routine_between
from nbtensor.compiler.passes.simplify import compute_alike
from nbtensor.core.base import seen_now
from nbtensor.core.modes import Switch
from nbtensor.core.nests import leaves_of, map_leaves, refilled
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Number, Tensor, wrap
from nbtensor.graph.devices import CPU
from nbtensor.graph.dtypes import float64
from nbtensor.graph.errors import CompileError
from nbtensor.graph.node import Node
from nbtensor.graph.walk import ancestry
from nbtensor.ops.sources import constant_node, variable


class Gradient(NamedTuple):
    """What a call leaves in a storage's `.grad`."""

    storage: Storage
    replaced: bool
    node: Node | None
    fresh: int


def stand_for(argument: Tensor) -> Storage:
    """A storage of the tracer's own, into which each call copies this argument."""
    storage = wrap(np.zeros(argument.shape, argument.dtype))._storage
    storage.attached = storage.tracked = argument._storage.tracked
    storage.grad, storage.fresh = argument._storage.grad, argument._storage.fresh
    return storage


class TracedCall:
    """`function(*args, **kwargs)`, where `arguments` is (args, kwargs).

    `leaves` are the arguments' leaves, with a storage per tensor and a float as a function that
    reads it.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Any,
        leaves: Sequence[Any],
        guard: Guard,
        patient: bool,
    ) -> None:
        self.trace = trace = new_trace(patient)
        with Switch(trace=trace, keep=False):
            args, kwargs = refilled(arguments, map(self._symbol, leaves, leaves_of(arguments)))
            given = _layout((args, kwargs))
            with faithfully(trace, guard):
                self.result = function(*args, **kwargs)
                if _layout((args, kwargs)) != given:  # these containers are the trace's own
                    raise CompileError("it changes an argument")
            returned = leaves_of(self.result)
            tensors = [seen_now(x) for x in returned if isinstance(x, Tensor)]
            self.outputs = [x._node() for x in tensors]
            self.numbers = [type(x) is Number for x in tensors]
            self.writes = {trace.captured[n.inputs[0]]: n.inputs[1] for n in trace.assignments()}
            self.gradients = [
                Gradient(storage, replaced, None if grad is None else seen_now(grad)._node(), fresh)
                for storage, replaced, grad, fresh in trace.gradients_left()
            ]
        self.returned = returned
        if any(x._storage.attached and not x._storage.stands_in for x in tensors):
            raise CompileError("it returns a tensor that it attached a gradient to")
        for leaf in returned:
            if type(leaf) is TracedArray:
                raise CompileError("it returns a NumPy array")
            if not isinstance(leaf, Tensor | int | float | complex | str | list | None):
                raise CompileError(f"it returns an object of class {type(leaf).__name__}")
        if (kind := _odd_container(self.result)) is not None:
            raise CompileError(f"it returns an object of class {kind.__name__}")
        # A training step has used its loss up. Any other recorded result must be differentiable.
        spent = {n for n in _recorded(trace.spent) if not (n.op is variable or n.op.is_view)}
        self.differentiable = [y.tracked and spent.isdisjoint(_recorded([y])) for y in self.outputs]

        self.results = [*self.outputs, *self.writes.values()]
        self.results += [g.node for g in self.gradients if g.node is not None]
        refuse_other_devices(self.results)
        used = set(ancestry(self.results))
        sources = (*trace.captured, *trace.settings, *trace.old_gradients)
        self.inputs = [node for node in sources if node in used]

    def _symbol(self, leaf: Any, given: Any) -> Any:
        if isinstance(leaf, Storage):
            tensor = wrap(leaf.buffer)
            tensor._storage = leaf
            tensor = self.trace.stand_in(tensor)
            return tensor if isinstance(given, Tensor) else TracedArray(tensor, type(given))
        return self.trace.setting("argument", leaf.read) if isinstance(leaf, Float) else leaf

    def repeats(self, other: "TracedCall") -> bool:
        """Whether another trace of the same call gave the same."""
        return all(a == b for a, b in zip(self._outline(), other._outline(), strict=True))

    def _outline(self) -> tuple[object, ...]:
        plain = [frozen(x) for x in self.returned if not isinstance(x, Tensor)]
        return list(self.trace.captured.values()), plain, fingerprint([self.routine()])

    def generalises(self, baked: "TracedCall") -> bool:
        """Whether, with its floats filled in, it computes what a trace with real floats does.

        A symbol is not a float in every way: `isinstance`, for one, tells them apart.
        """
        ours, theirs = self.trace, baked.trace
        settings = [node for node in ours.settings if node.attrs["name"] != "argument"]
        storages = [*ours.captured.values(), *ours.old_gradients.values()]
        if storages != [*theirs.captured.values(), *theirs.old_gradients.values()]:
            return False
        if len(settings) != len(theirs.settings) or len(self.returned) != len(baked.returned):
            return False
        same = dict(
            zip(
                [*theirs.captured, *theirs.old_gradients, *theirs.settings],
                [*ours.captured, *ours.old_gradients, *settings],
                strict=True,
            )
        )
        same |= {
            node: _float(read()) for node, read in ours.settings.items() if node not in settings
        }
        results, outputs = [], iter(baked.outputs)
        for mine, real in zip(self.returned, baked.returned, strict=True):
            if type(mine) is Number and isinstance(real, float):
                results.append(_float(real))
            elif isinstance(real, Tensor) and isinstance(mine, Tensor) and type(mine) is not Number:
                results.append(next(outputs))
            elif (
                isinstance(real, Tensor) or isinstance(mine, Tensor) or frozen(real) != frozen(mine)
            ):
                return False
        return compute_alike(self.results, results + baked.results[len(baked.outputs) :], same)

    def routine(self, extra: Sequence[Node] = ()) -> Routine:
        return routine_between(self.inputs, [*self.results, *extra])


def _layout(nest: Any) -> object:
    """Equal for the same containers with the very same leaves, of which the same are recorded."""
    leaves = leaves_of(nest)
    recorded = [x._storage.tracked for x in leaves if isinstance(x, Tensor)]
    return map_leaves(Identity, nest), list(map(Identity, leaves)), recorded


def _odd_container(nest: Any) -> type | None:
    """A subclass of dict, list or tuple in `nest`, which a call would hand back as a plain one."""
    if not isinstance(nest, dict | list | tuple):
        return None
    if type(nest) not in (dict, list, tuple) and not hasattr(nest, "_fields"):
        return type(nest)
    items = nest.values() if isinstance(nest, dict) else nest
    return next(filter(None, map(_odd_container, items)), None)


def _float(value: float) -> Node:
    return constant_node(np.float64(value), (), float64, CPU)


def _recorded(roots: Sequence[Node]) -> list[Node]:
    return [node for node in ancestry(roots, lambda node: node.tracked) if node.tracked]


class Float:
    """Where each call leaves an argument that is a Python float."""

    value = 0.0

    def read(self) -> float:
        return float(self.value)
