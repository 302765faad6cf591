"""MXNet's operators as plain functions of tensors, with its argument names and defaults.

`lifting` wraps each for arrays. Here a result may be a view of an input, and errors are the core's.
"""

# Each of these enters its operators in `table.OPERATORS`.
from nbtensor.mx.operators import (  # noqa: F401
    arithmetic,
    boxes,
    contrib,
    functions,
    layers,
    linalg,
    normalisation,
    outputs,
    picking,
    reductions,
    resampling,
    sequences,
    shaping,
    updates,
    windows,
)
