"""Gluon's layers."""

from nbtensor.mx.gluon.block import Block, HybridBlock, SymbolBlock
from nbtensor.mx.gluon.nn.containers import HybridLambda, HybridSequential, Lambda, Sequential

__all__ = [
    "Block", "HybridBlock", "HybridLambda", "HybridSequential", "Lambda", "Sequential",
    "SymbolBlock",
]  # fmt: skip
