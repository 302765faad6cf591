"""A tensor as plain text: its values, then its shape, dtype and device."""

import numpy as np

from nbtensor.core.modes import MODE
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import CPU, Array, move, using
from nbtensor.graph.membership import MEMBERS, label


def describe(x: Tensor) -> str:
    summary = f"<{type(x).__name__} {x.shape} {x.dtype} {x.device}>"
    if x._data is None and x._node() in MEMBERS:
        return f"{label(x._node()).removeprefix('the ')} {summary}"
    if x._data is None and MODE.get().trace is None:
        return f"symbolic {summary}"
    data = x._values("prints a tensor")
    values = np.array2string(data, precision=4) if x.device is CPU else _fetched(x, data)
    return f"{values}\n{summary}" if "\n" in values else f"{values} {summary}"


def _fetched(x: Tensor, data: Array) -> str:
    """Of a large array NumPy prints only the corners, so only those leave the GPU."""
    options = np.get_printoptions()
    if data.size <= options["threshold"]:
        return np.array2string(move(data, CPU), precision=4)
    edge = options["edgeitems"]
    places = [np.r_[: edge + 1, n - edge : n] if n > 2 * edge else np.r_[:n] for n in data.shape]
    with using(x.device):  # one more than is shown, so that NumPy still puts in the dots
        corners = data[tuple(move(index, x.device) for index in np.ix_(*places))]
    return np.array2string(move(corners, CPU), precision=4, threshold=0)
