"""The op table. Each op is declared once, with its shape rule, its kernel and its gradient."""

from importlib import import_module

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
    slicing,
    sources,
)

__all__ = [
    "activations",
    "arithmetic",
    "functions",
    "indexing",
    "load_all",
    "logic",
    "losses",
    "matmul",
    "movement",
    "random",
    "reductions",
    "slicing",
    "sources",
]


def load_all() -> None:
    """Complete the table. The families that are not imported above load on first use."""
    import pkgutil

    for family in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{family.name}")
