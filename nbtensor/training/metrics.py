"""The metrics that `fit` knows by name."""

_HIGHER = ("accuracy", "auc", "f1", "precision", "r2", "recall")
_LOWER = ("loss", "mae", "mse", "rmse")


def higher_is_better(name: str) -> bool | None:
    """For "loss" or a built-in metric, with or without "val_". None for any other name."""
    name = name.removeprefix("val_")
    return True if name in _HIGHER else False if name in _LOWER else None
