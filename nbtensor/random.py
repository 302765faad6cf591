"""Random tensors. One seed gives the same numbers on every back end, eager or compiled."""

import typing as _typing

from nbtensor.arrays.random import (
    bernoulli,
    beta,
    categorical,
    choice,
    exponential,
    gamma,
    gumbel,
    multivariate_normal,
    normal,
    permutation,
    randint,
    seed,
    shuffle,
    truncated_normal,
    uniform,
)
from nbtensor.core import name_hints as _name_hints

__all__ = [
    "bernoulli",
    "beta",
    "categorical",
    "choice",
    "exponential",
    "gamma",
    "gumbel",
    "multivariate_normal",
    "normal",
    "permutation",
    "randint",
    "seed",
    "shuffle",
    "truncated_normal",
    "uniform",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> _typing.NoReturn:
        _name_hints.refuse(__name__, name)
