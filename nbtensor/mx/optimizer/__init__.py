"""`mx.optimizer`: MXNet's update rules, with its formulas and defaults."""

from nbtensor.mx.optimizer import rules
from nbtensor.mx.optimizer.base import Optimizer, register
from nbtensor.mx.optimizer.rules import *  # noqa: F403
from nbtensor.mx.optimizer.updater import Updater, get_updater

create = Optimizer.create_optimizer

__all__ = ["Optimizer", "Updater", "create", "get_updater", "register"]
__all__ += rules.__all__
