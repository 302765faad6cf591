"""The op table. Each op is declared once, with its shape rule, its kernel and its gradient."""

from nbtensor.ops import (
    activations,
    arithmetic,
    functions,
    indexing,
    logic,
    losses,
    matmul,
    movement,
    random,
    reductions,
    sources,
)

__all__ = [
    "activations",
    "arithmetic",
    "functions",
    "indexing",
    "logic",
    "losses",
    "matmul",
    "movement",
    "random",
    "reductions",
    "sources",
]
