"""NumPy's array on a tensor's memory, which can be written to with any NumPy that we allow."""

import numpy as np


def numpy_from_dlpack(x, copy=None):
    if np.lib.NumpyVersion(np.__version__) >= "2.2.5":
        return np.from_dlpack(x, copy=copy)
    read_only = np.from_dlpack(x, copy=copy)
    interface = read_only.__array_interface__ | {"data": (read_only.ctypes.data, False)}
    return np.asarray(type("Writable", (), {"__array_interface__": interface, "of": read_only})())
