"""MXNet's way with gradients, on tensors: each variable has one buffer, which is written again."""

from collections.abc import Sequence
from weakref import WeakSet

from nbtensor.arrays import writing
from nbtensor.arrays.creation import full, zeros_like
from nbtensor.arrays.shaping import concat
from nbtensor.core import gradients
from nbtensor.core.backward import is_spent
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE, Switch, pause
from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor, gradients_of
from nbtensor.graph.devices import CPU
from nbtensor.graph.errors import GradientError
from nbtensor.mx.base import MXNetError
from nbtensor.ops.sources import variable

_ADDING: WeakSet[Storage] = WeakSet()  # grad_req="add": backward() always adds to their `grad`


def attach(x: Tensor, grad_req: str = "write", buffer: Tensor | None = None) -> None:
    """Make `x` a variable whose gradient goes to `buffer`, by default new zeros."""
    if grad_req not in ("write", "add", "null"):
        raise KeyError(f"grad_req is 'write', 'add' or 'null', not {grad_req!r}")
    if x.dtype.kind == "f":
        gradients.make_leaf(x)
    storage = x._storage
    if grad_req == "null":
        storage.attached = storage.tracked = False
        storage.restart(x._node() if x._data is None else None)
        storage.grad = None
    else:
        storage.grad = zeros_like(x) if buffer is None else buffer
    storage.fresh = False
    if grad_req == "add":
        _ADDING.add(storage)
    else:
        _ADDING.discard(storage)


def is_in_graph(x: Tensor) -> bool:
    """Whether `x` is a variable, or a result whose graph no `backward()` has used up."""
    return x._storage.tracked and not is_spent(x._storage.current())


def joined(
    results: Sequence[Tensor], heads: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor | None]:
    """Several results and their head gradients as one of each, so that one pass serves them all."""
    for y, head in zip(results, heads, strict=True):
        if not is_in_graph(traced_or_self(y)):
            raise MXNetError(
                f"Cannot differentiate this array of shape {y.shape}: it is not in a computational "
                "graph. Call attach_grad() on the inputs and compute it inside autograd.record(). "
                "To differentiate a graph twice, pass retain_graph=True the first time."
            )
        if head is not None and head.shape != y.shape:
            raise MXNetError(f"A head gradient has shape {head.shape}, but its array {y.shape}.")
    if len(results) == 1:
        return results[0], heads[0]
    device = results[0].device
    with Switch(recording=True):
        whole = concat([y.to(device) for y in results], None)
        if all(head is None for head in heads):
            return whole, None
        pairs = zip(results, heads, strict=True)
        given = [full(y.shape, 1, y.dtype) if head is None else head for y, head in pairs]
        return whole, concat([head.to(device) for head in given], None)


def backward(results: Sequence[Tensor], heads: Sequence[Tensor | None], retain_graph: bool) -> None:
    """Write, or add, the gradient of the results into the buffer of every variable behind them."""
    y, head = joined(results, heads)
    if traced_or_self(y)._node().op is variable:
        with Switch(recording=True):
            y = y.copy()
    try:
        found = gradients_of(y, head, retain_graph, lenient=True, lent=True)
    except GradientError as fault:
        raise MXNetError(str(fault)) from None
    served = set()  # an array that was written to between two of its uses has a variable for each
    for leaf, gradient in found:
        owner = leaf.retainer or leaf.attrs["owner"]
        if owner is not None and (storage := owner()) is not None and storage.attached:
            _deliver(storage, gradient, storage in _ADDING or storage in served)
            served.add(storage)


def _deliver(storage: Storage, gradient: Tensor, add: bool) -> None:
    buffer, storage.fresh = storage.grad, True
    if buffer is None:
        with pause():
            storage.grad = gradient.copy()
    elif storage.device is CPU and buffer._step is None and MODE.get().trace is None:
        values = buffer._storage.opened()
        if add:
            values += gradient._data
        else:
            values[...] = gradient._data
    else:
        with pause():
            writing.write(buffer, buffer + gradient if add else gradient)
