"""The targets of a cross-entropy, from its probabilities and its gradient, as NumPy's arrays.

With any class weights and label smoothing, the loss is −Σ target × log p. A row of targets has a
peak at its label, above a floor that is the same in all rows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_FEWEST_ROWS = 8  # fewer would fit anything
_MOST_SMOOTHING = 0.35  # with more, a squared error passes for a cross-entropy
_SLIGHT = 0.3  # a gradient, over the largest


def gradient_for(targets: Array, p: Array) -> Array:
    gradient: Array = targets.sum(1, keepdims=True) * p - targets
    return gradient


def one_hot(labels: Array, classes: int) -> Array:
    rows: Array = (labels[:, None] == np.arange(classes)).astype(np.float64)
    return rows


def reweighed_targets(p: Array, g: Array) -> Iterator[tuple[Array, Array]]:
    """The labels and targets that fit best with class weights, with smoothing, and with both."""
    if len(p) < _FEWEST_ROWS or not np.isfinite(g).all():
        return
    classes, lowest = p.shape[1], g.argmin(1)
    # Smoothing pushes back an answer that is right and too sure, but only slightly.
    surest = np.where(g.min(1) < _SLIGHT * g.min(), lowest, p.argmax(1))
    for labels in (lowest, surest)[: 1 + (lowest != surest).any()]:
        hot = one_hot(labels, classes)
        for fit in (_weighted, _smoothed, _weighted_and_smoothed):
            peaks, floor = fit(p, g, p - hot, labels)
            targets = hot * peaks[:, None] + floor.clip(0)
            if peaks.min() > 0 and floor.sum() < _MOST_SMOOTHING * targets.sum(1).mean():
                yield labels, targets


# Each gives the peak of every row, and the floor. g = peak × errors + Σ floor × p − floor.


def _weighted(p: Array, g: Array, errors: Array, labels: Array) -> tuple[Array, Array]:
    along, size = (np.bincount(labels, (errors * x).sum(1)) for x in (g, errors))
    return (along / size)[labels], np.zeros(p.shape[1])


def _smoothed(p: Array, g: Array, errors: Array, labels: Array) -> tuple[Array, Array]:
    terms = np.stack([errors.ravel(), (p.shape[1] * p - 1).ravel()])
    peak, floor = np.linalg.lstsq(terms @ terms.T, terms @ g.ravel())[0]
    return np.full(len(p), peak), np.full(p.shape[1], floor)


def _weighted_and_smoothed(p: Array, g: Array, errors: Array, labels: Array) -> tuple[Array, Array]:
    """Least squares for the peaks and the floor's sum, once the mean of the rows is taken off."""
    groups = np.unique(labels, return_inverse=True)[1]
    members, dp, dg = one_hot(groups, groups.max() + 1).T, p - p.mean(0), g - g.mean(0)
    size, with_p, with_g = (members @ (errors * x).sum(1) for x in (errors, dp, dg))
    sums = members @ errors
    among = np.diag(size) - sums @ sums.T / len(p)
    matrix = np.block([[among, with_p[:, None]], [with_p, np.vdot(dp, dp)]])
    solved = np.linalg.lstsq(matrix, np.append(with_g, np.vdot(dp, dg)))[0]
    peaks = solved[groups]
    return peaks, (peaks[:, None] * errors + solved[-1] * p - g).mean(0)


def optimism(counts: Array) -> float:
    """How much lower the entropy of these counts is than their loss on rows that were not counted.

    That is much if most classes were seen once or never. Each row is left out in turn.
    """
    seen, rows = counts[counts > 0], counts.sum()
    priors = np.geomspace(1e-3, 1e3, 13)[:, None]
    unseen = (seen - 1 + priors) / (rows - 1 + priors * len(counts))
    return float((np.log(seen / rows / unseen) @ seen).min() / rows)
