"""Making validation data mean what the training data means: the same columns and class numbers."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.data.batching import Batches
from nbtensor.data.checks import is_table
from nbtensor.data.datasets import Labelled
from nbtensor.data.loader import Loader
from nbtensor.graph.errors import DataError

if TYPE_CHECKING:
    from nbtensor.data.tables.encoding import Encoding

Names = list[Any]


def matched(validation: Any, training: Any) -> Any:
    """`validation`, with the order of columns and the class numbers of `training`."""
    ours, theirs = source_of(training), source_of(validation)
    if not (isinstance(ours, Labelled) and isinstance(theirs, Labelled)):
        _check_same_order(column_names(ours), column_names(theirs))
        return validation
    X, y = theirs
    if ours.y is None or y is None:  # the check of the arrays says so
        return validation
    if hasattr(ours, "columns") and hasattr(theirs, "columns"):
        X = inputs_like(theirs, vars(ours)["encoding"], "validation table")
        targets = (vars(x)["targets"] for x in (ours, theirs))
        if (places := _places("targets", *targets, what="validation table")) is not None:
            y = y[:, places] if y.ndim > 1 else y
    if ours.classes != theirs.classes:
        y = _renumbered(y, ours.classes, theirs.classes)
    if X is theirs.X and y is theirs.y:
        return validation
    if theirs is not validation:
        raise DataError(
            "The validation table has other columns or classes than the training table, or has "
            f"them in another order. Pass the table itself, not a {type(validation).__name__}, "
            "and fit matches them by name."
        )
    return X, y


def source_of(data: Any) -> Any:
    """The data that a loader's batches are taken from."""
    return data._source if isinstance(data, Loader | Batches) else data


def inputs_like(table: Any, training: "Encoding", what: str) -> NDArray[Any]:
    """The X of a table, with the columns of the training table. Its numbers must mean the same."""
    places = _places("columns", training.columns, table.columns, what=what)
    first = {training.name_of(column): column for column in training.features}
    summaries = [summary for summary in table.summary if summary.encoded]
    if places is None:
        by_place = {s.encoded.position: s for s in summaries}
        ordered = (by_place[column.position].name for column in table.encoding.features)
        first = dict(zip(ordered, training.features, strict=False))
    for summary in summaries:
        ours, theirs = first.get(summary.name), summary.encoded
        if ours and (difference := ours.difference(theirs, gaps=summary.missing > 0)):
            raise DataError(
                f"The column {summary.name!r} {difference} in the {what} than in the training "
                "table, so its numbers would mean something else. Read it with like=train."
            )
    return table.X if places is None else table.X[:, places]


def _places(kind: str, ours: Names, theirs: Names, *, what: str) -> list[int] | None:
    """Where each of ours is among theirs. None if they can go by position."""
    nameless = all(isinstance(name, int) for name in (*ours, *theirs))
    if ours == theirs or (nameless and len(ours) == len(theirs)):
        return None
    unclear = [n for n in ours if isinstance(n, int) or (ours.count(n), theirs.count(n)) != (1, 1)]
    if unclear:
        raise DataError(
            f"The training table has the {kind} {ours!s:.200} and the {what} has "
            f"{theirs!s:.200}, so {unclear[0]!r} has no one match. Give both files the same "
            "header, and read the second with like=train. To go by position, pass its arrays."
        )
    return [theirs.index(name) for name in ours]


def _renumbered(y: Any, ours: Names | None, theirs: Names | None) -> Any:
    if ours is None or theirs is None:
        raise DataError(
            f"One table has the classes {(ours or theirs)!s:.200}, but the other has numbers "
            "as its target. Read both with the same classes=."
        )
    if unknown := [theirs[number] for number in np.unique(y) if theirs[number] not in ours]:
        raise DataError(
            f"The validation table has the classes {unknown!s:.200}, which the training table, "
            f"with {ours!s:.200}, lacks. Correct those rows, or read both with the same classes=."
        )
    numbers = {name: number for number, name in enumerate(ours)}
    return np.array([numbers.get(name, -1) for name in theirs], y.dtype)[y]


def column_names(data: Any) -> list[Names]:
    """For each array of (X, y), those that it has."""
    if isinstance(data, Labelled):
        names = getattr(data, "columns", [])
        return [names if all(isinstance(name, str) for name in names) else []]
    arrays = data if isinstance(data, tuple | list) else ()
    return [list(array.columns) if is_table(array) else [] for array in arrays]


def _check_same_order(ours: list[Names], theirs: list[Names]) -> None:
    """A DataFrame's columns go to the model by position."""
    for names, others in zip(ours, theirs, strict=False):
        for place, (a, b) in enumerate(zip(names, others, strict=False)):
            if a != b:
                raise DataError(
                    f"Column {place} is {a!r} in the data but {b!r} in the validation data. Give "
                    "both the same columns, as with X_val[X.columns]."
                )
