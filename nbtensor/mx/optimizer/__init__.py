"""`mx.optimizer`: MXNet's update rules, with its formulas and defaults."""

from nbtensor.mx.optimizer.adaptive import (
    FTML,
    LAMB,
    AdaDelta,
    AdaGrad,
    Adam,
    Adamax,
    Ftrl,
    Nadam,
    RMSProp,
)
from nbtensor.mx.optimizer.base import Optimizer, register
from nbtensor.mx.optimizer.descent import DCASGD, LARS, NAG, SGD, SGLD, Signum
from nbtensor.mx.optimizer.updater import Updater, get_updater

create = Optimizer.create_optimizer

__all__ = [
    "DCASGD", "FTML", "LAMB", "LARS", "NAG", "SGD", "SGLD", "AdaDelta", "AdaGrad", "Adam", "Adamax",
    "Ftrl", "Nadam", "Optimizer", "RMSProp", "Signum", "Updater", "create", "get_updater",
    "register",
]  # fmt: skip
