"""Reading what a model or a step returns: one loss, or a dict in which each number gets a curve."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import Any

from nbtensor.core.tensor import Tensor
from nbtensor.graph.errors import GradientError, ShapeError

VALIDATION = "val_"
_NO_LOSS = "fit got no loss=, so the model must return its own loss, or a dict with 'loss'"


def is_number(value: Any) -> bool:
    """Of Python's or NumPy's, or a tensor of any library that has one element."""
    shape = getattr(value, "shape", None)
    return isinstance(value, Real) or (shape is not None and math.prod(shape) == 1)


def as_float(value: Any) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def entries_of(result: Any) -> Mapping[Any, Any] | None:
    """Of a dict, a named tuple or a dataclass."""
    if is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in fields(result)}
    if isinstance(result, tuple) and hasattr(result, "_fields"):
        return dict(zip(result._fields, result, strict=True))
    return result if isinstance(result, Mapping) else None


def own_loss(output: Any) -> Tensor:
    """The loss in the output of a model that computes it itself."""
    if (entries := entries_of(output)) is not None and "loss" not in entries:
        raise ValueError(f"{_NO_LOSS}, but its keys are {list(entries)!s:.200}.")
    loss = output if entries is None else entries["loss"]
    if not isinstance(loss, Tensor):
        raise GradientError(f"{_NO_LOSS}, as a tensor. It gave a {type(loss).__name__}.")
    if loss.size != 1:
        raise ShapeError(
            f"{_NO_LOSS}, but it gave shape {loss.shape}, not one value. Return its .mean(), or "
            "pass a function of (prediction, target) as loss=."
        )
    return loss


def numbers_in(result: Any, known: Sequence[str], rows: int | None) -> dict[str, Any]:
    """The entries that get a curve, with "loss" first. Any others are outputs, for `predict`.

    In a batch of one row an output has one element too, so there only the `known` ones count.
    """
    if (entries := entries_of(result)) is None:
        entries = {"loss": result}
    found = {
        name: value
        for name, value in entries.items()
        if is_number(value)
        and (rows != 1 or name in ("loss", *known) or not getattr(value, "shape", ()))
    }
    return dict(sorted(found.items(), key=lambda entry: entry[0] != "loss"))


def check_names(names: Sequence[Any], taken: Sequence[str], who: str) -> None:
    """They become keys of the history, and columns of its table."""
    for name in names:
        if not isinstance(name, str) or not name:
            raise TypeError(f"{who} returned a dict with the key {name!r:.60}. Name it with text.")
        if name in (*taken, "step", "lr"):
            raise ValueError(
                f"{who} returned {name!r:.60}, but the run uses that name itself. Choose another."
            )


def losses_among(names: Sequence[str]) -> list[str]:
    """Those that must stay finite. Another figure, such as a precision, may well be 0 / 0."""
    if "loss" in names:
        return ["loss"]
    return [name for name in names if "loss" in name.lower()] or list(names)
