"""Recording and differentiating, with MXNet's names and defaults."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from nbtensor.arrays.creation import ones_like
from nbtensor.core.base import traced_or_self
from nbtensor.core.modes import MODE, Switch, is_recording, is_training
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import GradientError
from nbtensor.graph.walk import ancestry
from nbtensor.mx import gradients
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.base import MXNetError
from nbtensor.transforms import custom
from nbtensor.transforms.grad import differentiate

__all__ = [
    "Function",
    "backward",
    "grad",
    "is_recording",
    "is_training",
    "mark_variables",
    "pause",
    "predict_mode",
    "record",
    "set_recording",
    "set_training",
    "train_mode",
]


def record(train_mode: bool = True) -> Switch:
    """Record the operations in a `with` block, so that `backward()` can differentiate them.

    Args:
        train_mode: Run the block in training mode, in which dropout drops.
    """
    return Switch(recording=True, training=bool(train_mode))


def pause(train_mode: bool = False) -> Switch:
    """Record nothing in a `with` block, even inside `record()`.

    Args:
        train_mode: Run the block in training mode.
    """
    return Switch(recording=False, keep=False, training=bool(train_mode))


def train_mode() -> Switch:
    """Switch training mode on for a `with` block. Recording stays as it is."""
    return Switch(training=True)


def predict_mode() -> Switch:
    """Switch training mode off for a `with` block. Recording stays as it is."""
    return Switch(training=False)


def set_recording(is_recording: bool) -> bool:
    """Start or stop recording, with no `with` block. Returns whether it was on."""
    return _set("recording", is_recording)


def set_training(train_mode: bool) -> bool:
    """Switch training mode on or off, with no `with` block. Returns whether it was on."""
    return _set("training", train_mode)


def _set(field: str, on: bool) -> bool:
    mode = copy.copy(MODE.get())  # it takes the old one's place, so an open block still ends it
    before: bool = getattr(mode, field)
    setattr(mode, field, bool(on))
    MODE.set(mode)
    return before


def mark_variables(variables: Any, gradients: Any, grad_reqs: Any = "write") -> None:
    """Like `attach_grad()`, but the gradients go to arrays of your own.

    Args:
        variables: An array or a list of arrays.
        gradients: For each, the array that receives its gradient.
        grad_reqs: "write", "add" or "null"; or a list of them.
    """
    _mark(_tensors("variables", variables), _tensors("gradients", gradients), grad_reqs)


def _mark(variables: list[Tensor], buffers: list[Tensor], grad_reqs: Any) -> None:
    if [x.shape for x in variables] != [g.shape for g in buffers]:
        raise MXNetError(
            f"mark_variables: the variables have shapes {[x.shape for x in variables]}, but the "
            f"gradients {[g.shape for g in buffers]}. They must match."
        )
    requests = [grad_reqs] * len(variables) if isinstance(grad_reqs, str) else grad_reqs
    for x, buffer, request in zip(variables, buffers, requests, strict=True):
        gradients.attach(x, request, buffer)


def _listed(arrays: Any) -> list[Any]:
    return list(arrays) if isinstance(arrays, list | tuple) else [arrays]


def _tensors(what: str, arrays: Any) -> list[Tensor]:
    for x in (items := _listed(arrays)):
        if not isinstance(x, BaseArray):
            raise TypeError(f"{what} must be an array or a list of them, not {type(x).__name__}.")
    if not items:
        raise MXNetError(f"The list of {what} is empty. Pass at least one array.")
    return [x._tensor for x in items]


def _head_gradients(head_grads: Any, count: int) -> list[Tensor | None]:
    given = [None] * count if head_grads is None else _listed(head_grads)
    if len(given) != count:
        raise MXNetError(f"Got {count} heads but {len(given)} head gradients. Pass one for each.")
    return [None if g is None else _tensors("head_grads", g)[0] for g in given]


def backward(
    heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    """Differentiate the sum of several recorded arrays, and fill in `.grad` behind them.

    Args:
        heads: An array or a list of arrays.
        head_grads: The gradient of each; None stands for ones.
        retain_graph: Keep the graph, so that another pass can follow.
        train_mode: Has no effect: gradients are those of what was recorded.
    """
    results = _tensors("heads", heads)
    gradients.backward(results, _head_gradients(head_grads, len(results)), retain_graph)


def grad(
    heads: Any,
    variables: Any,
    head_grads: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    train_mode: bool = True,
) -> Any:
    """The gradients of `heads`, as a list: an array for each variable. No `.grad` changes.

    Args:
        heads: An array or a list of arrays.
        variables: An array or a list of arrays, each with a gradient attached.
        head_grads: The gradient of each head; None stands for ones.
        retain_graph: Has no effect: the graph is always kept.
        create_graph: Record this pass too, so that the gradients can be differentiated.
        train_mode: Has no effect: gradients are those of what was recorded.
    """
    results = _tensors("heads", heads)
    y, head = gradients.joined(results, _head_gradients(head_grads, len(results)))
    nodes = [traced_or_self(x)._node() for x in _tensors("variables", variables)]
    behind = set(ancestry([traced_or_self(y)._node()]))
    for place, node in enumerate(nodes):
        if not node.tracked or node not in behind:
            raise MXNetError(
                f"grad: variable {place}, of shape {node.shape}, is unreachable from the heads. "
                "Call attach_grad() on it, and then compute the heads from it while recording."
            )
    try:
        with Switch(recording=bool(create_graph)):
            found = differentiate(y, ones_like(y) if head is None else head, nodes)
    except GradientError as fault:
        raise MXNetError(str(fault)) from None
    return [x._wrap(g, x._ctx) for x, g in zip(_listed(variables), found, strict=True)]


class Function:
    """An operation with a gradient of your own. Subclass it, and call an instance once.

    `forward(*inputs)` gives the result, or several. `backward(*gradients)` takes the gradient of
    each result and gives that of each input. Neither is recorded.
    """

    saved_tensors: Sequence[Any] = ()
    _used = False

    def save_for_backward(self, *args: Any) -> None:
        """Keep these arrays as `self.saved_tensors`."""
        self.saved_tensors = args

    def forward(self, *inputs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x).")

    def backward(self, *output_grads: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define backward(self, dy).")

    def __call__(self, *inputs: Any) -> Any:
        name = type(self).__name__
        if self._used:
            raise AssertionError(f"A Function can be called only once. Write {name}()(x) again.")
        self._used = True
        if not is_recording():
            return self.forward(*inputs)
        tensors = _tensors(f"The inputs of {name}", inputs)
        result = type(name, (_Adapter,), {})(self, inputs[0])(*tensors)  # named for the graph
        kind, ctx = type(inputs[0]), inputs[0]._ctx
        if isinstance(result, tuple):
            return tuple(kind._wrap(y, ctx) for y in result)
        return kind._wrap(result, ctx)


class _Adapter(custom.Function):
    """Runs an MXNet function as one of ours."""

    def __init__(self, function: Function, like: BaseArray) -> None:
        self.function, self.kind, self.ctx = function, type(like), like._ctx

    def _call(self, method: Any, tensors: Sequence[Tensor]) -> Any:
        with Switch(recording=False):
            returned = method(*(self.kind._wrap(x, self.ctx) for x in tensors))
        found = _tensors(f"What {type(self).__name__}.{method.__name__} returns", returned)
        return found[0] if isinstance(returned, BaseArray) else tuple(found)

    def forward(self, *inputs: Tensor) -> Any:
        return self._call(self.function.forward, inputs)

    def backward(self, g: Any, *_: Any) -> Any:
        shares = self._call(self.function.backward, _listed(g))
        if is_recording():  # it was not recorded, so a second derivative would silently be zero
            return tuple(share.numpy() for share in _listed(shares))
        return shares
