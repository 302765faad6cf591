"""Random tensors. One seed gives the same numbers on every back end, eager or compiled."""

from nbtensor.arrays.random import normal, randint, seed, uniform
from nbtensor.arrays.sampling import (
    bernoulli,
    beta,
    categorical,
    choice,
    exponential,
    gamma,
    gumbel,
    multivariate_normal,
    permutation,
    shuffle,
    truncated_normal,
)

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
