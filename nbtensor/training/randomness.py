"""The state of every global generator: ours, Python's, NumPy's and, if it is loaded, PyTorch's.

It can be written as JSON.
"""

import pickle
import random
import sys
from typing import Any

import numpy as np

from nbtensor.core import generator

RandomState = dict[str, Any]


def get_state() -> RandomState:
    state = {
        "nbtensor": generator.get_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }
    if torch := _torch():  # its DataLoader shuffles with it
        state["torch"] = torch.get_rng_state().numpy().tobytes().hex()
    return state


def set_state(state: RandomState) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(state["numpy"])
    generator.set_state(tuple(state["nbtensor"]))
    if "torch" in state and (torch := _torch()):
        torch.set_rng_state(torch.frombuffer(bytearray.fromhex(state["torch"]), dtype=torch.uint8))


def changed_since(state: RandomState) -> str | None:
    """The name of another library's generator that has been drawn from."""
    now, names = get_state(), {"python": "Python", "numpy": "NumPy", "torch": "PyTorch"}
    drawn = (key for key in names if pickle.dumps(now.get(key)) != pickle.dumps(state.get(key)))
    return next((f"{names[key]}'s random state" for key in drawn), None)


def advance() -> None:
    """Draw from each generator that a training step may draw from."""
    random.random(), np.random.random(), generator.small_draw(1)
    if torch := _torch():
        torch.rand(())


def _torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "get_rng_state") else None
