"""From a function to a `Subgraph`, under a guard, so that nothing is frozen into it silently.

This is how `jit`, `fit` and the cluster all trace. If a graph cannot stand for the function, what
the attempt changed is undone, and `CompileError` says why.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbtensor.capture.fingerprints import IdentityKey, fingerprint, frozen
from nbtensor.capture.guards.guard import Guard
from nbtensor.capture.tracing import Trace
from nbtensor.capture.undo import restoring
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import Switch
from nbtensor.core.nests import leaves_of, map_leaves
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.devices import Device
from nbtensor.graph.errors import REFUSALS, CompileError, refusal
from nbtensor.graph.node import Node
from nbtensor.graph.op import Spec
from nbtensor.graph.subgraph import Subgraph
from nbtensor.graph.walk import upstream

_MOST_OPS = 10_000  # in a trace that is compiled without the user insisting


class TooLargeError(CompileError):
    """Compiling the trace would take long."""


class _LimitedTrace(Trace):
    _ops = 0

    def restart(self) -> None:
        super().restart()
        self._ops = 0

    def made(self, node: Node) -> None:
        # An optimiser repeats the sums on its settings for each parameter. They are compiled once.
        if not node.shape and node.scope is not None and node.scope.is_one_op:
            return
        self._ops += 1
        if self._ops > _MOST_OPS:
            raise refusal(
                f"it has over {_MOST_OPS:,} operations, which would take long to compile",
                TooLargeError,
            )


def new_trace(any_size: bool) -> Trace:
    """Unless `any_size`, it stops the traced code as soon as it has grown too large."""
    return Trace() if any_size else _LimitedTrace()


class GradientLeft(NamedTuple):
    """What a call leaves in a storage's `.grad`."""

    storage: Storage
    replaced: bool
    node: Node | None
    fresh: int


class Capture:
    """What a traced call did. It is made as soon as the call has returned, with `trace` still on.

    Args:
        trace: Has noted the real tensors and the settings that the call used.
        result: What the call returned, with symbolic tensors in it.
        feeds: The `input` nodes among its arguments that stand for no real tensor.

    Attributes:
        outputs: The nodes of the `tensors` in the result.
        gradients: What it did to the gradients of real tensors.
        graph: From the feeds and the state that it used, to the outputs and then the gradients.
            Its updates are the writes to real tensors.
    """

    def __init__(self, trace: Trace, result: Any, feeds: Sequence[Node] = ()) -> None:
        self.trace, self.result = trace, result
        self.tensors = [traced_or_self(x) for x in leaves_of(result) if isinstance(x, Tensor)]
        self.outputs = [x._node() for x in self.tensors]
        updates = {node.inputs[0]: node.inputs[1] for node in trace.assignments()}
        self.gradients = [
            GradientLeft(storage, replaced, None if g is None else traced_or_self(g)._node(), fresh)
            for storage, replaced, g, fresh in trace.gradients_left()
        ]
        outputs = [*self.outputs, *(g.node for g in self.gradients if g.node is not None)]
        nodes = upstream([*feeds, *outputs, *updates, *updates.values()])
        used, state = set(nodes), (*trace.captured, *trace.settings, *trace.old_gradients)
        self.graph = Subgraph([*feeds, *filter(used.__contains__, state)], outputs, updates)

    def repeats(self, other: "Capture") -> bool:
        """Whether another trace of the same call gave the same."""
        return self._outline() == other._outline()

    def _outline(self) -> tuple[object, ...]:
        plain = [frozen(x) for x in leaves_of(self.result) if not isinstance(x, Tensor)]
        storages = [self.trace.captured.get(node) for node in self.graph.inputs]
        return list(self.trace.captured.values()), storages, plain, fingerprint(self.graph)


def capture_call(
    function: Callable[..., Any], arguments: tuple[Any, Any], trace: Trace, guard: Guard
) -> Capture:
    """Trace a call with (args, kwargs), in which the tensors are stand-ins from `trace`."""
    with Switch(trace=trace, keep=False):
        (args, kwargs), given = arguments, _structure(arguments)
        with _checked(trace, guard):
            result = function(*args, **kwargs)
            if _structure(arguments) != given:  # these containers are the trace's own
                raise CompileError("it changes an argument")
        return Capture(trace, result)


def capture_steps(
    step: Callable[..., Any],
    batches: Sequence[Sequence[Spec]],
    trace: Trace,
    guard: Guard,
    device: Device,
) -> list[Capture]:
    """Trace a call of `step` for each list of feeds. The graphs share their inputs for tensors."""
    calls = []
    with Switch(trace=trace, recording=False, keep=False), _checked(trace, guard):
        for specs in batches:
            trace.restart()
            feeds = [trace.input(spec.shape, spec.dtype, device) for spec in specs]
            calls.append(Capture(trace, step(*map(symbolic, feeds)), feeds))
    return calls


def _structure(nest: Any) -> object:
    """Equal for the same containers with the very same leaves, of which the same are recorded."""
    leaves = leaves_of(nest)
    recorded = [x._storage.tracked for x in leaves if isinstance(x, Tensor)]
    return map_leaves(IdentityKey, nest), list(map(IdentityKey, leaves)), recorded


@contextmanager
def _checked(trace: Trace, guard: Guard) -> Iterator[None]:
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
