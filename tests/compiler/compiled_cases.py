"""What the ops of every back end are tried on."""

import numpy as np
from op_cases import as_tuple

import nbtensor as nbt
from nbtensor.graph.op import OPS

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    3.0,
    -200.0,
    200.0,
    1e-40,
    -1e-40,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
]
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


def with_gradients(case, arrays):
    floats = [i for i, a in enumerate(arrays) if a.dtype.kind == "f"]
    if not (floats and case.smooth and OPS[case.op].differentiable):
        return case.call

    def scalar(*tensors):
        results = as_tuple(case.call(*tensors))
        return (
            sum((y * y).sum() for y in results if y.dtype.kind == "f")
            + 0 * tensors[floats[0]].sum()
        )

    return lambda *tensors: (*as_tuple(case.call(*tensors)), *nbt.grad(scalar, floats)(*tensors))
