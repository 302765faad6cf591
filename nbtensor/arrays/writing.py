"""Writing into a tensor. The buffer changes in place, and the storage gets a new node."""

from typing import Any

import numpy as np

from nbtensor.arrays.creation import asarray
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE, Switch
from nbtensor.core.recording import node_of
from nbtensor.core.tensor import Tensor, symbolic
from nbtensor.graph.devices import CPU, Array, copied, using
from nbtensor.graph.errors import DeviceError, DTypeError, GradientError, ShapeError, ShapeMismatch
from nbtensor.graph.node import TINY, Node
from nbtensor.graph.sizes import Shape, same_size
from nbtensor.ops.logic import copy, detach
from nbtensor.ops.movement import broadcast_to, reshape


def write(target: Tensor, value: Any) -> None:
    """target[...] = value"""
    mode = MODE.get()
    check_writable(target)
    target = traced_or_self(target)
    value = traced_or_self(fitted(value, target, target.shape))
    storage = target._storage
    # A result keeps its gradient attached, unless another tensor would miss the write.
    retains = storage.attached and mode.recording and storage.has_history()
    retains = retains and not (storage.viewed and storage.viewed())
    if storage.attached and mode.recording and not retains:
        raise GradientError(
            f"A tensor of shape {target.shape} has a gradient attached, so it cannot be written to "
            "while recording: its .grad would be of a value that is gone. Write to x.copy(), or "
            "write outside nbt.record()."
        )
    # An unrecorded write to a part leaves the rest of the tensor with the history that it has.
    goes_on = storage.tracked and not storage.attached and not storage.current().freed
    goes_on = (
        goes_on
        and target._step is not None
        and not same_size(target.shape, storage.current().shape)
    )
    if not mode.recording and value._storage.tracked and (goes_on or target._data is None):
        value = detach(value)

    if target._data is None:
        node = _written(target, value._node(), mode.recording or goes_on)
        if retains:
            _hand_on_gradient(storage.current(), node)
        storage.restart(node) if storage.attached and not retains else storage.become(node)
        return
    new = None
    if goes_on or (mode.recording and (storage.tracked or value._storage.tracked or mode.keep)):
        new = _written(target, node_of(value, mode.keep), True)
    storage.call_in_loans()
    data = value._values("writes to a tensor")
    if storage.device is CPU:
        target._data[...] = data
    else:
        with using(storage.device):  # unlike NumPy, CuPy may take no care if the two overlap
            target._data[...] = data.copy() if value._storage is storage or storage.shared else data
    if retains and new is not None:
        _hand_on_gradient(storage.current(), new)
    storage.become(new)
    buffer: Array = storage.buffer
    if new is not None and new.value is None and (mode.keep or buffer.size <= TINY):
        new.value = copied(buffer)


def _hand_on_gradient(old: Node, new: Node) -> None:
    """After `retain_grad()`, `.grad` is that of the tensor's present value, as in PyTorch."""
    new.retainer, old.retainer = old.retainer, None


def update(target: Tensor, result: Tensor, name: str) -> Tensor:
    """Finish an in-place operator: like NumPy's, it may change neither shape nor kind of dtype."""
    if result.shape != target.shape:
        raise ShapeError(
            f"{name} in place: the result has shape {result.shape} but the tensor has shape "
            f"{target.shape}. Write x = x + y, and so on, to get a new tensor."
        )
    if result.dtype != target.dtype and not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise DTypeError(
            f"{name} in place: the result is {result.dtype} but the tensor is {target.dtype}. "
            "Write x = x + y, and so on, to get a new tensor."
        )
    write(target, result)
    return target


def into(out: Tensor | None, result: Tensor) -> Tensor:
    """Finish a function that takes `out=`."""
    if out is None:
        return result
    if not isinstance(out, Tensor):
        raise TypeError(f"out= takes a tensor, not {type(out).__name__}. Pass nbt.asarray(array).")
    if result.shape != out.shape:
        raise ShapeError(f"The result has shape {result.shape}, but out= has shape {out.shape}.")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise DTypeError(f"The result is {result.dtype}, which out= of {out.dtype} cannot hold.")
    write(out, result)
    return out


def fitted(value: Any, target: Tensor, shape: Shape) -> Tensor:
    """`value` with the target's dtype and device, stretched to `shape`."""
    if not isinstance(value, Tensor):
        on_host = getattr(value, "ndim", 0) and getattr(value, "device", None) == "cpu"
        value = asarray(value, dtype=target.dtype, device=CPU if on_host else target.device)
    if value.device is not target.device:
        raise DeviceError(
            f"The tensor is on {target.device} but the value written to it is on {value.device}. "
            f"Move the value first, with .to(device) or nbt.tensor(array, device=...)."
        )
    tensor: Tensor = value if value.dtype == target.dtype else value.astype(target.dtype)
    given = tensor.shape
    if same_size(given, shape):
        return tensor
    extra = len(given) - len(shape)
    if extra > 0 and all(size == 1 for size in given[:extra]):
        tensor = reshape(tensor, shape=given[extra:])
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or not all(same_size(n, m) or same_size(n, 1) for n, m in sizes):
        raise ShapeError(
            f"A value of shape {given} cannot be written to a place of shape {shape}. "
            "Give it that shape, or one that broadcasts to it.",
            mismatch=ShapeMismatch("write", "write", (shape, given)),
        )
    stretched: Tensor = broadcast_to(tensor, shape=shape)
    return stretched


def check_writable(target: Tensor) -> None:
    step = target._step
    while step is not None and step.op is not broadcast_to:
        step = step.before
    if step is not None or not getattr(getattr(target._data, "flags", None), "writeable", True):
        raise ValueError(
            f"This tensor of shape {target.shape} is read-only: it is a broadcast view, or shares "
            "a read-only array. Write to x.copy()."
        )


def _written(target: Tensor, value: Node, tracked: bool) -> Node:
    """The node of the target's whole storage, once `value` has been written to the target."""
    base = target._storage.current()
    with Switch(recording=tracked):
        seen = symbolic(value)
        for step in reversed(target._step.path() if target._step else []):
            whole = base if step.before is None else step.before.node(base)
            seen = step.op.put_back(symbolic(whole), seen, **step.attrs)
        if seen._node() is value and (target._data is not None or value.tracked):
            seen = copy(seen)  # two tensors with one node would share a picture and a `.grad`
        return seen._node()
