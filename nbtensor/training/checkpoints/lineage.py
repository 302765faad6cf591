"""Whether loading a checkpoint would throw away training that the model has had from elsewhere.

Each parameter remembers, for as long as it lives, how much `fit` has trained it, and the values
with which it left each checkpointed run. Going back from those loses nothing.
"""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import numpy as np

from nbtensor.core.storage import Storage
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, move
from nbtensor.training.learner import Learner

# A run's "id", and by tensor the "values" that it began with and the "training" before it.
Origin = dict[str, Any]

_TRAINING: WeakKeyDictionary[Storage, int] = WeakKeyDictionary()
_LEFT_WITH: WeakKeyDictionary[Storage, dict[str, int]] = WeakKeyDictionary()  # by the run's id


def note_training(learner: Learner, steps: int) -> None:
    """`steps` are those asked for, which are the same each time that a program is run."""
    for param in learner.params:
        if param._storage.attached:
            _TRAINING[param._storage] = _TRAINING.get(param._storage, 0) + steps


def note_end(learner: Learner, origin: Origin) -> None:
    for param in _parameters(learner).values():
        _LEFT_WITH.setdefault(param._storage, {})[origin["id"]] = _checksum(param._data)


def new_origin(learner: Learner) -> Origin:
    values = {name: _checksum(tensor._data) for name, tensor in learner.tensors.items()}
    return {"id": uuid4().hex, "values": values, "training": _training(learner)}


def at_risk(learner: Learner, origin: Origin, saved: Sequence[Mapping[str, Any]]) -> list[str]:
    """The parameters whose training would be lost. `saved` are the weights in the file.

    A program that trains in stages comes to each with as much training as it did the first time.
    """
    found, training = [], _training(learner)
    for name, param in _parameters(learner).items():
        left = _LEFT_WITH.get(param._storage, {}).get(origin["id"])
        if left is not None or training[name] > origin["training"].get(name, training[name]):
            in_file = (_checksum(weights[name]) for weights in saved if name in weights)
            if _checksum(param._data) not in (left, origin["values"].get(name), *in_file):
                found.append(name)
    return found


def constants(learner: Learner, origin: Origin, saved: Mapping[str, Any]) -> list[str]:
    """The buffers outside the model's `state_dict` that the run never changed.

    They are settings, such as a loss's class weights, and so must not be overwritten unseen.
    """
    names = learner.others.keys() - _parameters(learner).keys()
    return sorted(name for name in names if origin["values"].get(name) == _checksum(saved[name]))


def _training(learner: Learner) -> dict[str, int]:
    """A loop of the user's shows in the optimiser's count, or in a gradient that was used."""
    stepped = {p._storage: each.steps for each in learner.optimizers for p in each.params}
    storages = {name: param._storage for name, param in _parameters(learner).items()}
    return {
        name: _TRAINING.get(storage)
        or stepped.get(storage)
        or int(not (storage.grad is None or storage.fresh))
        for name, storage in storages.items()
    }


def _parameters(learner: Learner) -> dict[str, Tensor]:
    buffers = set(learner.buffers)
    return {name: tensor for name, tensor in learner.tensors.items() if tensor not in buffers}


def _checksum(array: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(move(array, CPU)).reshape(-1).view(np.uint8).data)
