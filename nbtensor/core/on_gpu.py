"""Eager ops on a GPU, in few launches and with few waits.

An op that is more than one of CuPy's kernels runs as a small compiled program, and so do the
gradients of a node. Such a program checks indices and labels on the GPU. To learn how that went the
host must wait, so while recording it asks only once: when the block ends, or sooner if a value is
read, written or differentiated.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import numpy as np

from nbtensor.core import formulas
from nbtensor.core.modes import MODE, UNCHECKED, finish_checks
from nbtensor.graph.devices import Array, Device, array_module, using
from nbtensor.graph.node import Node
from nbtensor.graph.op import Op, Value
from nbtensor.ops import logic, losses, movement
from nbtensor.ops.elementwise import Elementwise

# These are one copy. The definition of the last lacks the check that its kernel makes.
_FOR_CUPY = (
    logic.astype,
    logic.copy,
    logic.detach,
    movement.to_device,
    losses.binary_cross_entropy,
)
_MOST_UNCHECKED = 256  # ops, each of which keeps its operands alive

program_for = formulas.program_for


def compute(op: Op, values: list[Array], attrs: dict[str, Any], device: Device) -> Any:
    """`op` on arrays that are on `device`, and NumPy's scalars."""
    several = isinstance(op.infer(*values, **attrs), list)
    xp = array_module(device)
    with using(device):
        if type(op).compute is Elementwise.compute and not op.composite and op.built_in:
            return op.compute(xp, *values, **attrs)  # one ufunc, which takes scalars as they are
        fuses, settings = op.built_in and op not in _FOR_CUPY, {"op": op, **attrs}
        program = program_for(formulas.results, values, settings, device) if fuses else None
        if program is None:
            return op.compute(xp, *map(xp.asarray, values), **attrs)
        if not program.can_fail:
            results = program(values)
        else:
            checks = UNCHECKED.get(get_ident()) or UNCHECKED.setdefault(get_ident(), _Checks())
            results = program(values, checks.flag_for(op, values, attrs, device))
            if not MODE.get().recording or len(checks.calls) > _MOST_UNCHECKED:
                finish_checks()
        return tuple(results) if several else results[0]


@contextmanager
def copying_together(device: Device) -> Iterator[Callable[[Array], Array]]:
    """Gives a function like `copied`. Its copies are filled, in one launch, when the block ends."""
    sources: list[Array] = []
    targets: list[Array] = []

    def copy(array: Array) -> Array:
        sources.append(array)
        targets.append(array_module(device).empty(array.shape, array.dtype))
        return targets[-1]

    with using(device):
        yield copy
        arrays = targets + sources
        if arrays and (program := program_for(_second_half, arrays, {}, device, len(targets))):
            program(arrays)
        else:
            for target, source in zip(targets, sources, strict=True):
                target[...] = source


def _second_half(*arrays: Value) -> Sequence[Value]:
    return arrays[len(arrays) // 2 :]


class _Checks:
    """The ops whose checks have not been looked at. Calling it raises what the first would have."""

    def __init__(self) -> None:
        self.calls: list[tuple[Op, list[Array], dict[str, Any], Device]] = []
        self._flags: dict[Device, Array] = {}

    def flag_for(self, op: Op, values: list[Array], attrs: dict[str, Any], device: Device) -> Array:
        self.calls.append((op, values, attrs, device))
        if device not in self._flags:
            self._flags[device] = array_module(device).zeros(1, np.int64)
        return self._flags[device]

    def __call__(self) -> None:
        for device, flag in self._flags.items():
            with using(device):
                if not flag.item():
                    continue
            for op, values, attrs, device in self.calls:
                with using(device):
                    xp = array_module(device)
                    op.compute(xp, *map(xp.asarray, values), **attrs)
            raise IndexError("An index or a label was out of range, and has been changed since.")


def shares_of(node: Node, wrts: list[int], known: list[Value]) -> tuple[list[Value], Sequence[int]]:
    """What the rule of `node` gives on bare arrays, and which `wrts` get memory of their own."""
    op, xp = node.op, array_module(node.device)
    fuses = op.built_in and not op.is_view and op is not movement.to_device
    if fuses and (found := formulas.compiled_shares(node, wrts, known, program_for)):
        return found
    # Left on the host, a plain number would have the rule compute with it there.
    known = [xp.asarray(x) if isinstance(x, np.generic) else x for x in known]
    return op.vjps(wrts, known, node.attrs), []
