"""The two ends of `backward()`: starting the pass, and leaving its results in `.grad`."""

from collections.abc import Callable, Iterable
from weakref import ref

import numpy as np

from nbtensor.core.backward import OnArrays, backpropagate, is_spent
from nbtensor.core.base import TensorBase, TensorT, traced_or_self
from nbtensor.core.modes import MODE, UNCHECKED, finish_checks, pause
from nbtensor.core.retention import THREAD, Gradients, note_float_error
from nbtensor.core.storage import SUMMING, Storage
from nbtensor.core.unused_gradients import UNUSED, Key, TracedUses, UnusedGradients
from nbtensor.graph.devices import Array, copied
from nbtensor.graph.errors import DTypeError, GradientError, refusal
from nbtensor.graph.membership import nearest_member
from nbtensor.graph.node import Node
from nbtensor.ops.sources import variable


def root_of(y: TensorBase) -> Node:
    """The node at which a backward pass from `y` starts."""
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
    return root


@np.errstate(divide="call", invalid="call", call=note_float_error)  # which does not warn
def run_backward(
    root: Node,
    head: Array,
    wrap: Callable[[Array], TensorT],
    retain_graph: bool,
    lenient: bool,
    lent: bool,
) -> list[tuple[Node, TensorT]]:
    """The variables behind `root`, each with its gradient, of which `wrap` makes a tensor.

    Unless `lent`, each gradient gets its own memory, for the user to change.
    """
    if UNCHECKED:
        finish_checks()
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


def deliver(found: Gradients, accumulate: bool) -> None:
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


def attach(x: TensorBase) -> None:
    """Have `backward()` fill in the gradient of `x`, and go on to what it was computed from."""
    if x._storage.stands_in:
        raise refusal("it attaches a gradient to a tensor from outside")
    if x._storage.attached and x._step is None and not x._storage.has_history():
        return
    past = x._node() if x._storage.tracked else None
    trace = MODE.get().trace
    if past and trace and any(past.number <= root.number for root in trace.spent):
        raise refusal("it attaches a gradient to a result from before a backward pass")
    make_leaf(x)
    if past is not None and not is_spent(past):
        past.retainer = ref(x._storage)
        x._storage.become(past)


def make_leaf(x: TensorBase) -> None:
    """Have `backward()` fill in the gradient of `x`, and stop there."""
    if x.dtype.kind not in "fc":
        raise DTypeError(
            f"Only floats have gradients, but this tensor is {x.dtype}. Write its numbers as "
            "2.0, not 2, or convert it with .astype(nbt.float32)."
        )
    if x._data is not None and MODE.get().trace:
        raise refusal("it attaches a gradient to a tensor from outside")
    source = x._node() if x._data is None else None
    if x._step is not None:
        # The view gets a storage of its own on the same memory. Neither sees the other's writes.
        x._storage.share()
        storage = Storage(x._data)
        storage.device, storage.shared = x.device, True
        storage.viewed = ref(x._storage)
        x._storage, x._step = storage, None
    x._storage.attached = True
    x._storage.restart(source)


def clear(tensors: Iterable[TensorBase]) -> None:
    """`zero_grad()`: drop the gradients, and let backward passes add up until the next step."""
    storages = [traced_or_self(x)._storage for x in tensors]
    for storage in storages:
        storage.grad, storage.fresh = None, SUMMING
    unused().cleared(list(map(ref, storages)))


def unused() -> UnusedGradients | TracedUses:
    """The record to tell of what is done with gradients."""
    trace = MODE.get().trace
    return UNUSED.gradients if trace is None else trace.gradient_uses


def is_recorded(x: TensorBase) -> bool:
    """Whether what is computed from `x` now should have a gradient."""
    return MODE.get().recording and traced_or_self(x)._storage.tracked


def keep_gradient(x: TensorBase, why: str) -> None:
    """Raise if `x` has a gradient to lose. `why` names the cause and the way out."""
    if is_recorded(x):
        raise GradientError(f"A recorded tensor of shape {x.shape} would lose its gradient: {why}")
