"""What the loss of a user's loop compares, read from the gradient at the model's output.

A loop shows neither its targets nor its loss function. But each usual loss hands back a multiple of
prediction − target, such as softmax(scores) − one-hot for cross-entropy. That gives the targets,
and they are believed only if they give the same gradient again. All here is on NumPy's arrays.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbtensor.training.monitor.readings import Guess

Array = NDArray[Any]

_NEAR, _EXACT = 0.02, 1e-3  # the part of a gradient that is left unexplained; bfloat16 is near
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
    classes: int
    loss: float  # the mean


class LoopLoss:
    """One batch has few rows, so it adds up what the batches have shown of the targets."""

    def __init__(self) -> None:
        self._counts = np.zeros(0)  # of each class
        self._predicted: deque[Array] = deque(maxlen=8)
        self._variances: list[float] = []

    def figures(self, candidates: Iterable[Scores], logged: float | None) -> dict[str, Any]:
        """Fields of a `Reading`. `logged` is the loss that the loop gave for this batch."""
        with np.errstate(all="ignore"):
            wide = [Scores(*(x.astype(np.float64) for x in one)) for one in candidates]
            fits = [fit for one in wide for fit in _class_fits(one) if fit.error < _NEAR]
            if fits:
                # Scores near 0 fit once and twice almost alike, so twice must fit far better.
                best = min(fits, key=lambda fit: (fit.error + 1e-7) * (10 if fit.twice else 1))
                return self._of_classes(best, logged)
            found = (self._of_values(one, logged) for one in wide)
            return next(filter(None, found), {})

    def _of_classes(self, fit: _Classes, logged: float | None) -> dict[str, Any]:
        if len(self._counts) != fit.classes:
            self._counts = np.zeros(fit.classes)
            self._predicted.clear()
        self._counts += np.bincount(fit.actual, minlength=fit.classes)
        self._predicted.append(fit.predicted)
        shares = self._counts / self._counts.sum()
        found = {"twice": fit.twice, "guess": self._guess(shares)}
        if logged is None:
            return found
        chance, entropy = math.log(fit.classes), -float(shares @ np.log(shares.clip(1e-12)))
        for scale in (1, len(fit.actual)):  # a mean or a sum
            if math.isclose(logged, scale * fit.loss, rel_tol=_SAME_LOSS):
                constant = scale * entropy or None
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


def _class_fits(scores: Scores) -> Iterator[_Classes]:
    """How well each usual loss for classes explains the gradient."""
    values, gradient = scores
    if not (np.isfinite(values).all() and np.isfinite(gradient).all() and gradient.any()):
        return
    for axis in {values.ndim - 1, 1} if values.ndim > 1 else ():  # an image has its classes second
        if (count := values.shape[axis]) > 1:
            z, g = (np.moveaxis(x, axis, -1).reshape(-1, count) for x in scores)
            if np.abs(g.sum(1)).sum() < _NEAR * np.abs(g).sum():  # a softmax ignores a shift
                yield from _softmax_fits(*_counted(z, g))
    yield from _sigmoid_fits(*_counted(values.reshape(-1, 1), gradient.reshape(-1, 1)))


def _counted(z: Array, g: Array) -> tuple[Array, Array]:
    """Padding has no gradient."""
    rows = np.flatnonzero(g.any(axis=1))[: max(_MOST_SCORES // z.shape[1], 8)]
    return z[rows], g[rows]


def _softmax_fits(z: Array, g: Array) -> Iterator[_Classes]:
    rows, count, predicted = np.arange(len(z)), z.shape[1], z.argmax(1)

    def fitted(logits: Array, actual: Array) -> tuple[Array, float]:
        logs = _log_softmax(logits)
        errors = np.exp(logs)
        errors[rows, actual] -= 1
        return errors, -float(logs[rows, actual].mean())

    errors, loss = fitted(z, actual := g.argmin(1))
    are_shares = z.min() >= 0 and np.allclose(z.sum(1), 1, atol=1e-3)
    twice = "softmax" if are_shares else None
    yield _Classes(_unexplained(g, errors), twice, actual, predicted, count, loss)

    p = np.exp(_log_softmax(z))
    errors, loss = fitted(p, actual := (g / p.clip(1e-30)).argmin(1))
    errors = p * (errors - (p * errors).sum(1, keepdims=True))
    yield _Classes(_unexplained(g, errors), "softmax", actual, predicted, count, loss)


def _sigmoid_fits(z: Array, g: Array) -> Iterator[_Classes]:
    z, g = z[:, 0], g[:, 0]
    yes, p = g < 0, _sigmoid(z)
    for twice, logits, slope in ((None, z, 1), ("sigmoid", p, p * (1 - p))):
        loss = float(np.logaddexp(0, np.where(yes, -logits, logits)).mean())
        error = _unexplained(g, slope * (_sigmoid(logits) - yes))
        if not twice and 0 <= z.min() <= z.max() <= 1:
            error += 1e-5  # if these are a sigmoid's, the layer before it tells so
        yield _Classes(error, twice, yes.astype(int), (z > 0).astype(int), 2, loss)


def _unexplained(gradient: Array, errors: Array) -> float:
    """The part of the gradient that is no multiple of `errors`. A few numbers prove nothing."""
    factor = np.vdot(gradient, errors) / np.vdot(errors, errors)
    if len(gradient) < 4 or not factor > 0:
        return math.inf
    return float(np.linalg.norm(gradient - factor * errors) / np.linalg.norm(gradient))


def _log_softmax(z: Array) -> Array:
    z = z - z.max(1, keepdims=True)
    return z - np.log(np.exp(z).sum(1, keepdims=True))


def _sigmoid(z: Array) -> Array:
    return np.exp(-np.logaddexp(0, -z))
