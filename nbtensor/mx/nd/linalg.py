"""Linear algebra on the last two axes, under LAPACK's names: `gemm2`, `potrf` and the rest."""

from nbtensor.mx.nd.calling import namespace

globals().update(_FUNCTIONS := namespace("linalg"))
__all__ = list(_FUNCTIONS)
