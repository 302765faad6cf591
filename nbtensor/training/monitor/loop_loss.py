"""What the loss of a user's loop compares, read from the gradient at the model's output.

A loop shows neither its targets nor its loss function. But each usual loss hands back a multiple of
prediction − target, such as softmax(scores) − one-hot for cross-entropy. That gives the targets,
and they are believed only if they give the same gradient again. All here is on NumPy's arrays.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nbtensor.training.monitor.class_targets import (
    Array,
    gradient_for,
    one_hot,
    optimism,
    reweighed_targets,
)
from nbtensor.training.monitor.readings import Guess

_NEAR, _EXACT = 0.02, 1e-3  # the part of a gradient that is left unexplained; bfloat16 is near
_ROUNDING = 1e-5  # with weights and smoothing to choose, other losses come near too
_SAME_LOSS = 0.05
_GUESSED_ROWS = 100  # of the latest batches, before one class is said to be predicted for all
_MOST_SCORES = 1 << 16


class Scores(NamedTuple):
    """Of one batch: the output of the model or of its last layer, and the loss's gradient there."""

    values: Array
    gradient: Array


class _Classes(NamedTuple):
    error: float
    twice: str | None
    actual: Array
    predicted: Array
    shares: Array  # of the classes in the targets, with any weights and smoothing
    loss: float  # the mean
    scale: float  # the loss that has this gradient, over that mean


class LoopLoss:
    """One batch has few rows, so it adds up what the batches have shown of the targets."""

    def __init__(self) -> None:
        self._counts = np.zeros(0)  # of each class
        self._targets = np.zeros(0)  # likewise, with any weights and smoothing
        self._scales: list[float] = []
        self._predicted: deque[Array] = deque(maxlen=8)
        self._variances: list[float] = []

    def figures(self, candidates: Iterable[Scores], logged: float | None) -> dict[str, Any]:
        """Fields of a `Reading`. `logged` is the loss that the loop gave for this batch."""
        with np.errstate(all="ignore"):
            wide = [Scores(*(x.astype(np.float64) for x in one)) for one in candidates]
            fits = [fit for one in wide for fit in _class_fits(one, False) if fit.error < _NEAR]
            if not any(fit.error < 2 * _ROUNDING for fit in fits):
                others = (fit for one in wide for fit in _class_fits(one, True))
                fits += [fit for fit in others if fit.error < _ROUNDING]
            if fits:
                # Scores near 0 fit once and twice almost alike, so twice must fit far better.
                best = min(fits, key=lambda fit: (fit.error + 1e-7) * (10 if fit.twice else 1))
                return self._of_classes(best, logged)
            found = (self._of_values(one, logged) for one in wide)
            return next(filter(None, found), {})

    def _of_classes(self, fit: _Classes, logged: float | None) -> dict[str, Any]:
        classes, rows = len(fit.shares), len(fit.actual)
        if len(self._counts) != classes:
            self._counts, self._targets = np.zeros((2, classes))
            self._predicted.clear()
        self._counts += np.bincount(fit.actual, minlength=classes)
        self._targets += rows * fit.shares
        self._predicted.append(fit.predicted)
        found = {"twice": fit.twice, "guess": self._guess(self._counts / self._counts.sum())}
        if logged is None:
            return found
        chance, shares = math.log(classes), self._targets / self._targets.sum()
        entropy = -float(shares @ np.log(shares.clip(1e-12)))
        entropy = entropy and min(entropy + optimism(self._counts), chance)
        for scale in (fit.scale, 1, rows):  # the loop may have scaled a mean or a sum
            if math.isclose(logged, scale * fit.loss, rel_tol=_SAME_LOSS):
                self._scales.append(scale)  # with weights, it may depend on the batch
                constant = float(np.mean(self._scales)) * entropy or None
                return found | {"loss": logged, "chance": scale * chance, "constant_loss": constant}
        if fit.error < _EXACT and logged < fit.loss:  # as when it logs the mean of an epoch
            return found | {"loss": fit.loss, "chance": chance}
        return found

    def _guess(self, shares: Array) -> Guess | None:
        latest = np.zeros(0, int)
        for predicted in reversed(self._predicted):
            latest = np.concatenate([latest, predicted])
            if len(latest) >= _GUESSED_ROWS:
                label = int(np.bincount(latest).argmax())
                share = float((latest == label).mean())
                return Guess(label, share, float(shares[label]), len(latest))
        return None

    def _of_values(self, scores: Scores, logged: float | None) -> dict[str, Any]:
        """If the loss is c × Σ error², its gradient is 2c × error. So both together give c."""
        values, gradient = scores
        if not logged or len(values) < 2 or not np.ptp(np.abs(gradient)):
            return {}
        factor = float(np.square(gradient).sum()) / (4 * logged)
        usual = (half / rows for half in (1, 0.5) for rows in (values.size, len(values), 1))
        if not any(math.isclose(factor, each, rel_tol=_EXACT) for each in usual):
            return {}
        targets = values - gradient / (2 * factor)
        self._variances.append(float(targets.var(axis=0, ddof=1).mean()))
        constant = factor * values.size * float(np.mean(self._variances))
        return {"loss": logged, "constant_loss": constant or None}


def _class_fits(scores: Scores, reweighed: bool) -> Iterator[_Classes]:
    """How well each usual loss for classes explains the gradient."""
    values, gradient = scores
    if not (np.isfinite(values).all() and np.isfinite(gradient).all() and gradient.any()):
        return
    for axis in {values.ndim - 1, 1} if values.ndim > 1 else ():  # an image has its classes second
        if (count := values.shape[axis]) > 1:
            z, g = (np.moveaxis(x, axis, -1).reshape(-1, count) for x in scores)
            if np.abs(g.sum(1)).sum() < _NEAR * np.abs(g).sum():  # a softmax ignores a shift
                yield from _softmax_fits(*_counted(z, g), reweighed)
    yield from _sigmoid_fits(*_counted(values.reshape(-1, 1), gradient.reshape(-1, 1)), reweighed)


def _counted(z: Array, g: Array) -> tuple[Array, Array]:
    """Padding has no gradient."""
    rows = np.flatnonzero(g.any(axis=1))[: max(_MOST_SCORES // z.shape[1], 8)]
    return z[rows], g[rows]


def _softmax_fits(z: Array, g: Array, reweighed: bool) -> Iterator[_Classes]:
    are_shares = z.min() >= 0 and np.allclose(z.sum(1), 1, atol=1e-3)
    yield from _fits(z, g, g, lambda x: x, "softmax" if are_shares else None, reweighed)

    def through_softmax(x: Array) -> Array:
        return p * (x - (p * x).sum(1, keepdims=True))

    p = np.exp(_log_softmax(z))
    inner = g / p.clip(1e-30)
    inner -= inner.mean(1, keepdims=True)
    yield from _fits(p, inner, g, through_softmax, "softmax", reweighed)


def _sigmoid_fits(z: Array, g: Array, reweighed: bool) -> Iterator[_Classes]:
    """A sigmoid is the softmax of 0 and its score."""
    p, g = _sigmoid(z), g * [-1, 1]
    slope = (p * (1 - p)).clip(1e-30)
    are_shares = 0 <= z.min() <= z.max() <= 1  # if a sigmoid's, the layer before it tells so
    for fit in _fits(z * [0, 1], g, g, lambda x: x, None, reweighed):
        yield fit._replace(error=fit.error + 0.9 * _ROUNDING * are_shares)
    for fit in _fits(p * [0, 1], g / slope, g, lambda x: slope * x, "sigmoid", reweighed):
        yield fit._replace(predicted=(z[:, 0] > 0).astype(int))


def _fits(
    logits: Array,
    inner: Array,
    seen: Array,
    back: Callable[[Array], Array],
    twice: str | None,
    reweighed: bool,
) -> Iterator[_Classes]:
    """`inner` is the gradient at the `logits`, which `back` takes to where it was `seen`."""
    logs, labels = _log_softmax(logits), inner.argmin(1)
    p = np.exp(logs)
    plain = [(labels, one_hot(labels, p.shape[1]))]
    for actual, targets in reweighed_targets(p, inner) if reweighed else plain:
        expected, total = back(gradient_for(targets, p)), targets.sum()
        factor = np.vdot(seen, expected) / np.vdot(expected, expected)
        if len(seen) >= 4 and factor > 0:  # a few numbers prove nothing
            error = float(np.linalg.norm(seen - factor * expected) / np.linalg.norm(seen))
            shares, loss = targets.sum(0) / total, -float(np.vdot(targets, logs) / total)
            yield _Classes(error, twice, actual, p.argmax(1), shares, loss, float(factor * total))


def _log_softmax(z: Array) -> Array:
    z = z - z.max(1, keepdims=True)
    return z - np.log(np.exp(z).sum(1, keepdims=True))


def _sigmoid(z: Array) -> Array:
    return np.exp(-np.logaddexp(0, -z))
