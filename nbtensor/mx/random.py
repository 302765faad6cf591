"""Seeding, and the functions of `nd.random` under a shorter name."""

import operator
from typing import Any

from nbtensor.arrays import random as _core
from nbtensor.mx.nd import random as _draws
from nbtensor.mx.nd.random import *  # noqa: F403

__all__ = ["seed"]
__all__ += _draws.__all__


def seed(seed_state: int, ctx: Any = "all") -> None:
    """Restart the generator, which is nbtensor's and serves every context.

    Args:
        seed_state: Any integer.
        ctx: Has no effect.
    """
    try:
        number = operator.index(seed_state)
    except TypeError:
        raise ValueError(f"The seed must be a whole number, not {seed_state!r}.") from None
    _core.seed(number)
