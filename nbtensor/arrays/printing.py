"""A tensor as plain text: its values, then its shape, dtype and device."""

import numpy as np

from nbtensor.arrays.modes import MODE
from nbtensor.arrays.tensor import Tensor
from nbtensor.graph.devices import CPU, move


def describe(x: Tensor) -> str:
    summary = f"<{type(x).__name__} {x.shape} {x.dtype} {x.device}>"
    if x._data is None and MODE.get().trace is None:
        return f"symbolic {summary}"
    values = np.array2string(move(x._values("prints a tensor"), CPU), precision=4)
    return f"{values}\n{summary}" if "\n" in values else f"{values} {summary}"
