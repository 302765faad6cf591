"""The playground's data: a built-in problem or the user's own, and the points added by hand."""

import inspect
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbtensor.display.dashboard import axes
from nbtensor.display.dashboard.pictures import HUES
from nbtensor.display.dashboard.predictions import sample_rows
from nbtensor.display.dashboard.regions import Plane
from nbtensor.graph.errors import DataError
from nbtensor.jupyter.dashboard.predictions import as_array
from nbtensor.jupyter.playground.problems import PROBLEMS, ROWS
from nbtensor.jupyter.shell import first_name

MOST_VALUES = 20_000_000
_WRITTEN_OUT = 3000  # values, at most, of data that has no name in the notebook
_HELD_OUT_FROM = 20  # rows


@dataclass(eq=False)
class Samples:
    """Values are kept in the user's units.

    In the copied code, `source` makes the data, `arguments` hands it over, and `steps` turn its
    targets into class numbers.
    """

    name: str
    inputs: NDArray[Any]  # (rows, features)
    targets: NDArray[Any]  # class numbers, or floats of shape (rows, 1)
    labels: list[str]  # of the classes; empty for values
    source: list[str]
    arguments: str | None  # None if the notebook has no way to refer to the data
    steps: list[str]
    scaled: bool  # the model sees inputs, and values, with mean 0 and deviation 1
    added: list[tuple[list[float], float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        count, features = self.inputs.shape
        share = count // 5 if count >= _HELD_OUT_FROM else 0
        self.held_out = np.random.default_rng(0).permutation(count) < share
        self._x_scale = _mean_and_std(self.inputs) if self.scaled else (0, 1)
        self._y_scale = _mean_and_std(self.targets) if self.scaled and not self.labels else (0, 1)
        self._training = np.flatnonzero(~self.held_out)
        self.shown_rows = self._training[sample_rows(len(self._training), features)]
        held = np.flatnonzero(self.held_out)
        self.validation = held[sample_rows(len(held), features)]

        self._directions = None  # of the plane on which more than two features are seen
        if features > 2:
            seen = self.model_inputs(self.inputs[self.shown_rows])
            self._centre = seen.mean(axis=0)
            padded = np.vstack([seen - self._centre, np.zeros((2, features), np.float32)])
            self._directions = np.linalg.svd(padded, full_matrices=False)[2][:2]
        if features > 1:
            self.plane = Plane.around(self.on_plane(self.inputs))
        else:
            x = axes.linear(float(self.inputs.min()), float(self.inputs.max()), 6, margin=0.06)
            low, high = float(self.targets.min()), float(self.targets.max())
            self.plane = Plane(x, axes.linear(low, high, 6, margin=0.25))

    @property
    def features(self) -> int:
        return int(self.inputs.shape[1])

    def model_inputs(self, inputs: NDArray[Any]) -> NDArray[Any]:
        return ((inputs - self._x_scale[0]) / self._x_scale[1]).astype(np.float32)

    def model_targets(self, targets: NDArray[Any]) -> NDArray[Any]:
        return targets if self.labels else (targets - self._y_scale[0]) / self._y_scale[1]

    def in_units(self, outputs: NDArray[Any]) -> NDArray[Any]:
        return outputs * self._y_scale[1] + self._y_scale[0]

    def on_plane(self, inputs: NDArray[Any]) -> NDArray[Any]:
        if self._directions is None:
            return inputs
        return (self.model_inputs(inputs) - self._centre) @ self._directions.T

    def grid(self, side: int) -> NDArray[Any]:
        """What to give the model to see all of the plane, or all of the line."""
        if self.features == 1:
            x = self.plane.x
            return self.model_inputs(np.linspace(x.low, x.high, 5 * side)[:, None])
        if self._directions is None:
            return self.model_inputs(self.plane.grid(side))
        return (self._centre + self.plane.grid(side) @ self._directions).astype(np.float32)

    def shown(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """A bounded sample of the training rows, and after it the added points."""
        return self._with_added(self.shown_rows, np.arange(len(self.added)))

    def batch(self, size: int | None, rng: np.random.Generator) -> tuple[NDArray[Any], ...]:
        own, count = len(self._training), len(self._training) + len(self.added)
        rows = np.arange(count) if size is None else rng.integers(count, size=size)
        inputs, targets = self._with_added(
            self._training[rows[rows < own]], rows[rows >= own] - own
        )
        return self.model_inputs(inputs), self.model_targets(targets)

    def code(self) -> list[str]:
        """Lines that make `training` and `validation` of `inputs` and `targets`."""
        lines = [*self.steps, 'inputs = np.asarray(inputs, "float32").reshape(len(inputs), -1)']
        if not self.labels:
            lines.append('targets = np.asarray(targets, "float32").reshape(-1, 1)')
        lines.append(
            f"held_out = np.random.default_rng(0).permutation(len(inputs)) < {self.held_out.sum()}"
        )
        if self.added:
            new = [target if self.labels else [target] for _, target in self.added]
            lines += [
                f"inputs = np.concatenate([inputs, {[point for point, _ in self.added]}])",
                f"targets = np.concatenate([targets, {new}])",
                f"held_out = np.pad(held_out, (0, {len(new)}))",
            ]
        own = f"[:{len(self.inputs)}]" if self.added else ""
        for name in ("inputs", "targets")[: 1 if self.labels else 2] if self.scaled else ():
            lines += [
                f"mean, spread = {name}{own}.mean(0), {name}{own}.std(0)",
                f"{name} = ({name} - mean) / np.where(spread, spread, 1)",
            ]
        held = "inputs[held_out], targets[held_out]" if self.held_out.any() else "None"
        return [*lines, "training = inputs[~held_out], targets[~held_out]", f"validation = {held}"]

    def _with_added(
        self, rows: NDArray[Any], added: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        inputs, targets = self.inputs[rows], self.targets[rows]
        if not added.size:
            return inputs, targets
        points, values = zip(*(self.added[i] for i in added), strict=True)
        more = np.array(values, targets.dtype).reshape(-1, *targets.shape[1:])
        return np.vstack([inputs, np.array(points, np.float32)]), np.concatenate([targets, more])


def built_in(name: str, noise: float) -> Samples:
    if name not in PROBLEMS:
        raise ValueError(
            f"There is no problem {name!r}. Choose from {list(PROBLEMS)}, or pass (X, y)."
        )
    X, y = PROBLEMS[name](ROWS, noise)
    code = [inspect.getsource(PROBLEMS[name])], f"*{name}({ROWS}, noise={noise})"
    labels = [str(label) for label in np.unique(y)] if y.dtype.kind == "i" else []
    targets = y if labels else y.astype(np.float32)[:, None]
    return Samples(name, X.astype(np.float32), targets, labels, *code, [], scaled=False)


def own(data: Any, written: str | None, *, scaled: bool) -> Samples:
    """Text, and whole numbers of few kinds, are classes. Other numbers are values to fit.

    `written` is the expression that gave the data, if that is known.
    """
    try:
        given_x, given_y = data
    except (TypeError, ValueError):
        raise TypeError(
            f"playground: the data is {data!r:.60}. Pass (X, y), or one of {list(PROBLEMS)}."
        ) from None
    if (size := int(np.prod(getattr(given_x, "shape", 0)))) > MOST_VALUES:
        raise DataError(f"playground: X has {size:,} values. Pass {MOST_VALUES:,} at the most.")
    X, y = as_array(given_x), as_array(given_y)
    if X.ndim not in (1, 2) or not y.ndim or len(X) != len(y) or len(X) < 2 or not X.size:
        raise DataError(
            f"playground: X has shape {X.shape} and y has shape {y.shape}. Pass a table of two "
            "rows or more, and a target for each row."
        )
    arguments, steps = _arguments(data, (given_x, given_y), written, X, y), []
    try:
        X = X.astype(np.float32).reshape(len(X), -1)
    except (TypeError, ValueError) as error:
        raise DataError(f"playground: X must hold numbers only, but {error}.") from None
    if y.size != len(y):
        if y.ndim != 2 or not (np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all()):
            raise DataError(
                f"playground: y has shape {y.shape}. Pass one target a row, or one-hot."
            )
        y = y.argmax(axis=1)
        steps.append("targets = np.asarray(targets).argmax(1)")
    if y.dtype == object:  # a column of a DataFrame: numbers or text, perhaps with gaps
        for row, value in enumerate(y.flat):
            if value is None or str(value) == "<NA>" or value != value:
                raise DataError(f"playground: y[{row}] is {value}. Drop that row, or fill it in.")
        if all(isinstance(value, Real) for value in y.flat):
            y = y.astype(np.float64)
    is_text = y.dtype.kind not in "biuf"
    for name, values in (("X", X), ("y", np.zeros(1) if is_text else y)):
        if (bad := np.argwhere(~np.isfinite(values))).size:
            raise DataError(
                f"playground: {name}{bad[0].tolist()} is {values[tuple(bad[0])]}. "
                "Drop that row, or fill it in."
            )
    kinds, numbered = np.unique(
        y.ravel().astype(str) if is_text else y.ravel(), return_inverse=True
    )
    if is_text and not 2 <= len(kinds) <= len(HUES):
        raise DataError(f"playground: y has {len(kinds):,} classes. It can show 2 to {len(HUES)}.")
    repeats = 2 <= len(kinds) <= min(len(HUES), max(2, len(y) // 2))
    if is_text or (repeats and (kinds.astype(np.float64) % 1 == 0).all()):
        steps.append("targets = np.unique(np.asarray(targets).ravel(), return_inverse=True)[1]")
        labels = [str(kind if is_text else int(kind)) for kind in kinds]
        targets: NDArray[Any] = numbered.astype(np.int64)
    else:
        labels, targets = [], y.astype(np.float32).reshape(-1, 1)
    return Samples("your data", X, targets, labels, [], arguments, steps, scaled)


def _arguments(
    data: object,
    parts: tuple[object, object],
    written: str | None,
    X: NDArray[Any],
    y: NDArray[Any],
) -> str | None:
    if all(known := [first_name(part) for part in parts]):
        return f"{known[0]}, {known[1]}"
    if name := first_name(data):
        return f"*{name}"
    if X.size + y.size <= _WRITTEN_OUT:
        return f"\n    {X.tolist()},\n    {y.tolist()},\n"
    return written and f"*{written}"


def _mean_and_std(values: NDArray[Any]) -> tuple[Any, Any]:
    spread = values.std(axis=0)
    return values.mean(axis=0), np.where(spread, spread, 1)
