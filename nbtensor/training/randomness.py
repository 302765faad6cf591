"""The state of every global generator: ours, Python's and NumPy's. It can be written as JSON."""

import random
from typing import Any

import numpy as np

from nbtensor.arrays import generator

RandomState = dict[str, Any]


def get_state() -> RandomState:
    return {
        "nbtensor": generator.get_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }


def set_state(state: RandomState) -> None:
    version, words, spare = state["python"]
    random.setstate((version, tuple(words), spare))
    np.random.set_state(state["numpy"])
    generator.set_state(tuple(state["nbtensor"]))
