"""Weights that were made outside `train`. They are put back, so that no trial inherits training."""

import copy
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from nbtensor.capture.references import search
from nbtensor.capture.undo import AttributesBackup, Backup, StateDictBackup, back_up, restoring
from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import GraphError
from nbtensor.nn.module import Module

Stateful = dict[int, Any]  # tensors, and what else has a `state_dict`, by their ids

_left_trained: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # by trials in this process


def weights_in(*roots: Any) -> Stateful:
    """The weights and buffers that `roots` refer to, then the modules, optimisers and sessions."""
    torch = sys.modules.get("torch")
    weights, others = [], []
    for value in search(*roots):
        kind = type(value)
        if issubclass(kind, Tensor):
            weights += [value] if value._storage.attached else []
        elif issubclass(kind, Module):
            weights += [x for _, x in value._each_tensor_once()]
            others.append(value)
        elif torch and issubclass(kind, torch.Tensor):
            weights += [value] if value.requires_grad else []
        elif torch and issubclass(kind, torch.nn.Module):
            weights += [*value.parameters(), *value.buffers()]
            others.append(value)
        elif hasattr(kind, "load_state_dict") and _comes_from(kind, "nbtensor.", "torch.optim."):
            others.append(value)
    concrete = (x for x in weights if not isinstance(x, Tensor) or x._data is not None)
    return {id(x): x for x in (*concrete, *others)}


def claim_weights(weights: list[Tensor], own: WeakValueDictionary[int, Tensor]) -> None:
    """A trial that has trained `own` so far is to train these too, which nothing will put back.

    They are new, or they lie where `weights_in` cannot look, as in another library's object.
    """
    new = {id(x): x for x in weights if x._storage.attached and id(x) not in own}
    if any(key in _left_trained for key in new):
        raise RuntimeError(
            "An earlier trial has trained these weights. They were not put back, because the "
            "sweep cannot see how train gets them. Make the model inside train, or keep it in a "
            "variable that train names."
        )
    own.update(new)
    _left_trained.update(new)


def run_and_restore(run: Callable[[], Any], found: Stateful, older: Stateful | None) -> Any:
    """What `run` returns, with the weights that it had. `older` is what the sweep began with."""
    backups = {}
    for key, value in found.items():
        with suppress(GraphError):  # a closed session, or an optimiser whose state sessions hold
            backups[key] = _backup(value)
    with restoring(backups.values()):
        result = run()
        changed = [key for key, backup in backups.items() if backup.has_changed()]
        if older is not None and any(
            key not in older and hasattr(found[key], "shape") for key in changed
        ):
            raise RuntimeError(
                "This trial went on with weights that an earlier trial had made, as happens with "
                "a cached model or one that takes its shapes from the first batch. Make the model "
                "inside train."
            )
        try:
            return copy.deepcopy(result) if changed else result
        except Exception as error:
            raise RuntimeError(
                "The weights that train refers to are put back after each trial, and what it "
                f"returned cannot be copied first ({error}). Return numbers or a model, or make "
                "the model inside train."
            ) from None


def _backup(x: Any) -> Backup:
    if isinstance(x, Tensor):
        return back_up(x)
    if isinstance(x, Module):  # its weights have backups of their own, so this is for its mode
        return AttributesBackup(x, ["_pinned"])
    if _comes_from(type(x), "torch.nn.modules."):
        return AttributesBackup(x, ["training"])
    return StateDictBackup(x) if hasattr(x, "load_state_dict") else _TorchBackup(x)


class _TorchBackup(Backup):
    """Of a PyTorch tensor's values and gradient, and of whether it is frozen."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self._values = tensor, tensor.detach().clone()
        self._requires_grad = tensor.requires_grad
        self._grad = tensor.grad.clone() if tensor.is_leaf and tensor.grad is not None else None

    def has_changed(self) -> bool:
        now = self._tensor.to(self._values)
        return not self._values.allclose(now, rtol=0, atol=0, equal_nan=True)

    def restore(self) -> None:
        if self.has_changed():
            self._tensor.detach().copy_(self._values)
        if (tensor := self._tensor).is_leaf:  # the next trial's backward() would add to a gradient
            tensor.requires_grad_(self._requires_grad)
            tensor.grad = None if self._grad is None else self._grad.to(tensor)


def _comes_from(kind: type, *packages: str) -> bool:
    return any(str(base.__module__).startswith(packages) for base in kind.__mro__)
