"""An optimizer with the state of each weight, and that as a file which holds no code."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from nbtensor.arrays.creation import tensor
from nbtensor.core.modes import MODE, pause
from nbtensor.io import safetensors_files
from nbtensor.io.files import FileError
from nbtensor.mx.arrays import BaseArray
from nbtensor.mx.optimizer.base import Optimizer, Rule

_KEY = "nbtensor.mx.optimizer.1"  # of the metadata; it ends with the version of the layout
_PLAIN = (bool, int, float, str, type(None))


class Updater:
    """`updater(index, grad, weight)` updates the weight, and keeps its state in `states[index]`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.states: dict[Any, Any] = {}
        self._waiting: set[Any] = set()  # states from a file, not yet beside their weights

    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        if MODE.get().recording:
            with pause():
                return self(index, grad, weight)
        if isinstance(index, list | tuple):
            for each in zip(index, grad, weight, strict=True):
                self(*each)
            return
        optimizer = self.optimizer
        if type(optimizer).update is not Rule.update:  # the user's code expects `nd` arrays
            grad, weight = grad.as_nd_ndarray(), weight.as_nd_ndarray()
        if index not in self.states:
            self.states[index] = optimizer.create_state_multi_precision(index, weight)
        elif index in self._waiting:
            self._waiting.remove(index)
            self.states[index] = _beside(self.states[index], weight)
        optimizer.update_multi_precision(index, weight, grad, self.states[index])

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        """The states and counts as the bytes of a safetensors file; if asked, the settings too."""
        with tempfile.TemporaryDirectory() as folder:
            self._save(path := Path(folder, "states"), dump_optimizer)
            return path.read_bytes()

    def set_states(self, states: bytes) -> None:
        """Carry on from what `get_states` gave."""
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "states")).write_bytes(states)
            self._load(path, None)

    def _save(self, path: Path, with_settings: bool) -> None:
        optimizer, arrays = self.optimizer, dict[str, Any]()
        layout = {
            "kind": type(optimizer).__name__,
            "states": [[index, _encoded(state, arrays)] for index, state in self.states.items()],
            "counts": list(optimizer._index_update_count.items()),
            "settings": _settings(optimizer) if with_settings else {},
            "scheduler": _settings(optimizer.lr_scheduler) if with_settings else {},
        }
        safetensors_files.write(path, arrays, {_KEY: json.dumps(layout)})

    def _load(self, path: Path, shapes: dict[Any, Any] | None) -> None:
        """Nothing changes unless all fits. `shapes` are those of the weights, where known."""
        optimizer = self.optimizer
        with path.open("rb") as file:
            if (start := file.read(9))[:1] == b"\x80" and start[8:] != b"{":
                raise FileError(
                    f"{path} is a pickle, as MXNet itself writes, and loading it could run code. "
                    "Load only the weights, and let the optimizer start afresh."
                )
        arrays, metadata = safetensors_files.read(path)
        try:
            layout = json.loads(metadata[_KEY])
            states = {index: _decoded(state, arrays) for index, state in layout["states"]}
            counts = {index: int(count) for index, count in layout["counts"]}
            kind, settings = layout["kind"], [dict(layout[n]) for n in ("settings", "scheduler")]
        except (KeyError, TypeError, ValueError, RecursionError):
            raise FileError(f"{path} was not written by save_states, or is damaged.") from None
        if kind != type(optimizer).__name__:
            raise ValueError(
                f"{path} holds the states of {kind}, not of {type(optimizer).__name__}. Make the "
                "trainer with the optimizer that saved them."
            )
        if settings[1] and optimizer.lr_scheduler is None:
            raise ValueError(f"{path} was saved with an lr_scheduler. Give the trainer the same.")
        for index, state in states.items() if shapes is not None else ():
            parts = [x for x in (state if type(state) is tuple else [state]) if hasattr(x, "shape")]
            wanted = shapes and shapes.get(index, "no parameter")
            if isinstance(optimizer, Rule) and wanted and any(x.shape != wanted for x in parts):
                raise ValueError(
                    f"{path} holds a state of shape {parts[0].shape} where the trainer has "
                    f"{wanted}. Build the network as it was when the states were saved."
                )
        self.states, self._waiting, optimizer._index_update_count = states, set(states), counts
        optimizer.num_update = max(counts.values(), default=optimizer.begin_num_update)
        for owner, saved in zip((optimizer, optimizer.lr_scheduler), settings, strict=True):
            for name in saved.keys() & _settings(owner).keys():
                setattr(owner, name, saved[name])


def get_updater(optimizer: Optimizer) -> Updater:
    """An `Updater` for this optimizer."""
    return Updater(optimizer)


def _settings(owner: object) -> dict[str, Any]:
    found = getattr(owner, "__dict__", {}).items()
    plain = ((name, x.item() if isinstance(x, np.generic) else x) for name, x in found)
    return {name: x for name, x in plain if isinstance(x, _PLAIN)}


def _encoded(state: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(state, BaseArray | np.ndarray):
        arrays[name := str(len(arrays))] = np.asarray(state)
        return {"array": name}
    if isinstance(state, tuple | list):
        return [_encoded(part, arrays) for part in state]
    if not isinstance(state, _PLAIN):
        raise TypeError(f"A state holds a {type(state).__name__}. Only arrays and numbers save.")
    return state


def _decoded(state: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(state, list):
        return tuple(_decoded(part, arrays) for part in state)
    return arrays[state["array"]] if isinstance(state, dict) else state


def _beside(state: Any, weight: BaseArray) -> Any:
    if isinstance(state, np.ndarray):
        return weight._wrap(tensor(state, device=weight._tensor.device), weight._ctx)
    return tuple(_beside(part, weight) for part in state) if type(state) is tuple else state
