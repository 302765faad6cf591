"""Tracing a step so that nothing is frozen silently."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.capture.fingerprints import fingerprint
from nbtensor.capture.guards.guard import Guard
from nbtensor.capture.tracing import Trace
from nbtensor.capture.undo import restoring
from nbtensor.compiler.backends.interface import Routine
from nbtensor.core.base import seen_now
from nbtensor.core.modes import Switch
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import symbolic
from nbtensor.graph.devices import CPU, Device
from nbtensor.graph.errors import REFUSALS, CompileError, refusal
from nbtensor.graph.node import Node, make_node
from nbtensor.graph.op import Spec
from nbtensor.graph.walk import ancestry
from nbtensor.ops.logic import where
from nbtensor.ops.sources import assign

Step = Callable[..., Any]  # tensors -> a tensor or a tuple of tensors

_MOST_OPS = 10_000  # in a trace that is compiled without the user insisting


class TooLargeError(CompileError):
    """Compiling the trace would take long."""


class _LimitedTrace(Trace):
    _ops = 0

    def restart(self) -> None:
        super().restart()
        self._ops = 0

    def made(self, node: Node) -> None:
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise refusal(
                f"it has over {_MOST_OPS:,} operations, which would take long to compile",
                TooLargeError,
            )


def new_trace(patient: bool) -> Trace:
    """Unless `patient`, it stops the traced code as soon as it has grown too large."""
    return Trace() if patient else _LimitedTrace()


@dataclass
class Capture:
    routines: list[Routine]
    key: Hashable
    storages: dict[int, Storage]  # the captured tensors, by slot
    settings: dict[int, Callable[[], float]]

    def state(self) -> dict[int, Any]:
        """The present value of every input that is not a feed."""
        values = {slot: float(read()) for slot, read in self.settings.items()}
        return {**{slot: storage.buffer for slot, storage in self.storages.items()}, **values}


def capture(
    step: Step,
    batches: Sequence[Sequence[Spec]],
    guard: Guard,
    decaying: set[Storage],
    device: Device = CPU,
    patient: bool = True,
) -> Capture:
    """Trace `step` once for each list of feeds. If that changes anything, undo it and refuse.

    Denormals are flushed to zero when written to the storages in `decaying`. The feeds arrive
    on `device`.
    """
    trace = new_trace(patient)
    with faithfully(trace, guard):
        routines = [_routine(step, feeds, trace, decaying, device) for feeds in batches]
    if device is CPU:
        refuse_other_devices([root for routine in routines for root in routine.roots])
    return Capture(
        routines,
        fingerprint(routines),
        {node.attrs["slot"]: storage for node, storage in trace.captured.items()},
        {node.attrs["slot"]: read for node, read in trace.settings.items()},
    )


@contextmanager
def faithfully(trace: Trace, guard: Guard) -> Iterator[None]:
    """If the block does anything that `trace` does not hold, undo that and refuse."""
    refusals: list[CompileError] = []
    listening = REFUSALS.set(refusals)
    try:
        with restoring([guard], only_on_error=True):
            with guard.observing():
                yield
            if refusals:
                raise refusals[0]
            if (name := guard.change()) is not None:
                raise CompileError(f"it changes {name}")
    finally:
        REFUSALS.reset(listening)
    for twin, before in trace.twins:
        if changed := [name for name, value in vars(twin).items() if before.get(name) is not value]:
            raise CompileError(f"it changes {type(twin).__name__}.{changed[0]}")


def refuse_other_devices(roots: Sequence[Node]) -> None:
    if away := [node for node in ancestry(roots) if node.device is not CPU]:
        raise CompileError(
            f"it computes on {away[0].device}, where only fit(compile=True) compiles"
        )


def excuse_for(error: Exception) -> str:
    """Why tracing failed."""
    return str(error) if isinstance(error, CompileError) else f"tracing it raised {error!r}"


def reason_for(error: Exception) -> str:
    """As `excuse_for`, but a mistake that eager code would meet too is raised instead."""
    if not isinstance(error, CompileError) and type(error).__module__ == CompileError.__module__:
        raise error
    return excuse_for(error)


def _routine(
    step: Step, specs: Sequence[Spec], trace: Trace, decaying: set[Storage], device: Device
) -> Routine:
    trace.restart()
    feeds = [trace.input(spec.shape, spec.dtype, device) for spec in specs]
    with Switch(trace=trace, recording=False, keep=False):
        result = step(*map(symbolic, feeds))
        results = result if isinstance(result, tuple) else (result,)
        outputs = [seen_now(asarray(value))._node() for value in results]
        assigns = [
            _flushed(node) if trace.captured[node.inputs[0]] in decaying else node
            for node in trace.assignments()
        ]
    if trace.old_gradients or any(
        g is not None and c in trace.looked_at for c, _, g, _ in trace.gradients_left()
    ):
        raise CompileError("it looks at a gradient from the step before")
    return Routine(feeds, outputs, assigns)


def _flushed(node: Node) -> Node:
    """A running mean of zeros sinks into the denormals, on which many processors crawl."""
    if node.dtype.kind != "f" or node.dtype.itemsize < 4:
        return node
    value = symbolic(node.inputs[1])
    flushed = where(abs(value) < np.finfo(node.dtype).smallest_normal, 0, value)
    return make_node(assign, (node.inputs[0], flushed._node()))
