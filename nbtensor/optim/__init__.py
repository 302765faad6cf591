"""Optimisers, schedules for their learning rate, and gradient clipping."""

import typing as _typing

from nbtensor.core import name_hints as _name_hints
from nbtensor.optim.clipping import clip_grad_norm_, clip_grad_value_
from nbtensor.optim.lbfgs import LBFGS
from nbtensor.optim.optimizer import Optimizer
from nbtensor.optim.rules import SGD, Adadelta, Adagrad, Adam, AdamW, RMSProp, RMSprop
from nbtensor.optim.schedules import (
    CosineDecay,
    ExponentialDecay,
    InverseSqrtDecay,
    LinearDecay,
    MultiStepDecay,
    OneCycle,
    PlateauDecay,
    StepDecay,
    Warmup,
)

__all__ = [
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineDecay",
    "ExponentialDecay",
    "InverseSqrtDecay",
    "LinearDecay",
    "MultiStepDecay",
    "OneCycle",
    "Optimizer",
    "PlateauDecay",
    "RMSProp",
    "RMSprop",
    "StepDecay",
    "Warmup",
    "clip_grad_norm_",
    "clip_grad_value_",
]

if not _typing.TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> _typing.NoReturn:
        _name_hints.refuse(__name__, name)
