"""Random tensors. One seed gives the same numbers on every back end, eager or compiled."""

from nbtensor.arrays.random import normal, randint, seed, uniform

__all__ = ["normal", "randint", "seed", "uniform"]
