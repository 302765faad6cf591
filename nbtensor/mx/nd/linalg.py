"""Linear algebra on the last two axes, under LAPACK's names: `gemm2`, `potrf` and the rest."""

from nbtensor.mx.lifting import lift_operators

globals().update(_FUNCTIONS := lift_operators("linalg"))
__all__ = list(_FUNCTIONS)
