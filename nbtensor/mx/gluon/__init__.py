"""Gluon, MXNet's interface for building and training networks. A block is an `nn.Module`."""

from importlib import import_module
from typing import Any

from nbtensor.mx.gluon import nn
from nbtensor.mx.gluon.block import Block, HybridBlock
from nbtensor.mx.gluon.parameter import (
    Constant,
    DeferredInitializationError,
    Parameter,
    ParameterDict,
)
from nbtensor.mx.gluon.trainer import Trainer
from nbtensor.mx.unsupported import left_out

contrib, model_zoo = left_out("gluon.contrib"), left_out("gluon.model_zoo")

_LAZY = ("data", "loss", "rnn", "utils")

__all__ = [
    "Block", "Constant", "DeferredInitializationError", "HybridBlock", "Parameter",
    "ParameterDict", "SymbolBlock", "Trainer", "data", "loss", "model_zoo", "nn", "rnn", "utils",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name == "SymbolBlock":
        return import_module(f"{__name__}.symbol_block").SymbolBlock
    if name in _LAZY:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
