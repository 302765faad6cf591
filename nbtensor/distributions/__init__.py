"""Probability distributions, with PyTorch's names and arguments. All is written in tensor ops."""

from nbtensor.distributions.continuous import MultivariateNormal, Normal, Uniform
from nbtensor.distributions.discrete import Bernoulli, Categorical
from nbtensor.distributions.distribution import Distribution, kl_divergence

__all__ = [
    "Bernoulli",
    "Categorical",
    "Distribution",
    "MultivariateNormal",
    "Normal",
    "Uniform",
    "kl_divergence",
]
