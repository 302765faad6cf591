"""`attach_grad()` and `backward()`: from a recorded tensor to the `.grad` of those behind it."""

from collections.abc import Iterable
from typing import Any
from weakref import ref

import numpy as np

from nbtensor.arrays.creation import asarray, ones_like
from nbtensor.core.backward import backpropagate, is_spent
from nbtensor.core.modes import MODE, pause
from nbtensor.core.retention import THREAD, note_float_error
from nbtensor.core.rule_values import OnArrays, OnTensors
from nbtensor.core.storage import SUMMING, Storage
from nbtensor.core.tensor import Tensor, seen_now, wrap
from nbtensor.core.unused_gradients import UNUSED, Key, TracedUses, UnusedGradients
from nbtensor.graph.devices import CPU, Array, copied
from nbtensor.graph.errors import CompileError, DTypeError, GradientError, ShapeError
from nbtensor.graph.membership import nearest_member
from nbtensor.graph.node import Node
from nbtensor.ops.sources import variable


def attach(x: Tensor) -> None:
    """Have `backward()` fill in the gradient of `x`, and go on to what it was computed from."""
    if x._storage.stands_in:
        raise CompileError("it attaches a gradient to a tensor from outside")
    if x._storage.attached and x._step is None and not x._storage.has_history():
        return
    past = x._node() if x._storage.tracked else None
    trace = MODE.get().trace
    if past and trace and any(past.number <= root.number for root in trace.spent):
        raise CompileError("it attaches a gradient to a result from before a backward pass")
    make_leaf(x)
    if past is not None and not is_spent(past):
        past.retainer = ref(x._storage)
        x._storage.become(past)


def make_leaf(x: Tensor) -> None:
    """Have `backward()` fill in the gradient of `x`, and stop there."""
    if x.dtype.kind != "f":
        raise DTypeError(
            f"Only floats have gradients, but this tensor is {x.dtype}. Write its numbers as "
            "2.0, not 2, or convert it with .astype(nbt.float32)."
        )
    if x._data is not None and MODE.get().trace:
        raise CompileError("it attaches a gradient to a tensor from outside")
    source = x._node() if x._data is None else None
    if x._step is not None:
        # The view gets a storage of its own on the same memory. Neither sees the other's writes.
        x._storage.share()
        storage = Storage(x._data)
        storage.device, storage.shared = x.device, True
        x._storage, x._step = storage, None
    x._storage.attached = True
    x._storage.restart(source)


def set_grad(x: Tensor, value: Any) -> None:
    """x.grad = value. An optimiser takes it for a fresh gradient."""
    if value is None:
        return clear([x])
    storage = seen_now(x)._storage
    if not storage.attached or x._step is not None:
        raise GradientError("This tensor has no gradient to set. Call attach_grad() first.")
    storage.grad = _shaped_like(x, value, "The gradient")
    storage.fresh = SUMMING if storage.is_summing() else True


def clear(tensors: Iterable[Tensor]) -> None:
    """`zero_grad()`: drop the gradients, and let backward passes add up until the next step."""
    storages = [seen_now(x)._storage for x in tensors]
    for storage in storages:
        storage.grad, storage.fresh = None, SUMMING
    unused().cleared(list(map(ref, storages)))


def unused() -> UnusedGradients | TracedUses:
    """The record to tell of what is done with gradients."""
    trace = MODE.get().trace
    return UNUSED.gradients if trace is None else trace.gradient_uses


def _shaped_like(x: Tensor, value: Any, what: str) -> Tensor:
    tensor = asarray(value, x.dtype, device=x.device)
    if tensor.shape != x.shape:
        raise ShapeError(
            f"{what} has shape {tensor.shape} but its tensor has shape {x.shape}. They must match."
        )
    return tensor


def backward(y: Tensor, head: Any, retain_graph: bool, accumulate: bool) -> None:
    """Leave the gradient of `y` on every attached tensor that it was computed from."""
    _deliver(gradients_of(y, head, retain_graph), accumulate)


def gradients_of(
    y: Tensor, head: Any, retain_graph: bool, *, lenient: bool = False, lent: bool = False
) -> list[tuple[Node, Tensor]]:
    """The variables behind `y`, each with its gradient. `lenient` is as for `backpropagate`.

    With `lent`, the gradients may share memory, which spares a caller who only reads them a copy.
    """
    y = seen_now(y)
    root = y._node()
    if y._data is None and nearest_member(root):
        raise GradientError(
            "backward() computes gradients now, but this is a node of a static graph. Add them "
            "with graph.gradients(loss, variables), or a whole step with optimizer.minimize(loss)."
        )
    if not root.tracked or root.op is variable:
        raise GradientError(
            f"backward(): this {y.dtype} tensor of shape {y.shape} was not recorded, so there is "
            "nothing to differentiate. Call x.attach_grad() on the inputs (parameters have it "
            "already), and compute the result, as floats, inside `with nbt.record():`."
        )
    if head is None and y._data is not None and y.device is CPU:  # the usual case needs no tensor
        ones = np.ones(root.shape, root.dtype) if root.shape else root.dtype.type(1)
        return _run_back(root, ones, retain_graph, lenient, lent)
    with pause():
        head = ones_like(y) if head is None else _shaped_like(y, head, "The head gradient")
        if y._data is None:
            return _trace_back(root, head, retain_graph)
        return _run_back(root, copied(head._data), retain_graph, lenient, lent)


@np.errstate(divide="call", invalid="call", call=note_float_error)  # which does not warn
def _run_back(
    root: Node, head: Array, retain_graph: bool, lenient: bool, lent: bool
) -> list[tuple[Node, Tensor]]:
    """Compute the gradients now. Unless lent, each gets its own memory, for the user to change."""
    notes: dict[int, Array] = {}
    free = not (retain_graph or root.keep)
    recent = THREAD.recent
    inputs = recent.before_backward()
    reached = backpropagate(root, head, OnArrays(), free=free, lenient=lenient, notes=notes)
    root.gradients = notes
    found = [
        (x, wrap(g if (owned or lent) and g.flags.c_contiguous else copied(g)))
        for x, g, owned in reached
    ]
    recent.after_backward(root, found, inputs)
    return found


def _trace_back(root: Node, head: Tensor, retain_graph: bool) -> list[tuple[Node, Tensor]]:
    """Add the gradients to a graph that has no values yet."""
    found = [(x, g.copy()) for x, g, _ in backpropagate(root, head, OnTensors())]
    if (trace := MODE.get().trace) is not None and not retain_graph:
        trace.spent.append(root)
    return found


def _deliver(found: list[tuple[Node, Tensor]], accumulate: bool) -> None:
    """Set `.grad` on the variables' tensors."""
    # A tensor that was written to between two of its uses has a variable for each.
    overwritten: set[Key] = set()
    added: set[Key] = set()
    for leaf, gradient in found:
        owner = leaf.retainer or leaf.attrs["owner"]
        if owner is not None and (storage := owner()) is not None and storage.attached:
            summing = storage.is_summing()
            adds = summing or accumulate
            if owner in overwritten or (adds and storage.fresh and storage.grad is not None):
                with pause():
                    gradient = storage.grad + gradient
            storage.grad, storage.fresh = gradient, SUMMING if summing else True
            (added if adds else overwritten).add(owner)
    if overwritten:
        unused().overwritten(overwritten)
    if added:
        unused().added(added)
