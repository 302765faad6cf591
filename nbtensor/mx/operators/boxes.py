"""Bounding boxes for object detection. These have no gradients, and all work in NumPy."""

from typing import Any

import numpy as np

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.graph.devices import Array
from nbtensor.mx.operators.operands import as_tuple, one_of
from nbtensor.mx.operators.table import operator

_VARIANCES = (0.1, 0.1, 0.2, 0.2)


def _like(values: Array, like: Tensor) -> Tensor:
    return nbt.tensor(values, like.dtype, device=like.device)


def _corners(boxes: Array, format: str = "center") -> Array:
    one_of("format", format, "corner", "center")
    centre, half = boxes[..., :2], boxes[..., 2:] / 2
    return boxes if format == "corner" else np.concatenate([centre - half, centre + half], -1)


def _centre_and_size(boxes: Array) -> tuple[Array, Array]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def _overlaps(a: Array, b: Array) -> Array:
    """(n, 4) and (m, 4) -> (n, m): intersection over union."""
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    both = np.maximum(sides, 0).prod(-1)
    own, other = (np.maximum(x[:, 2:] - x[:, :2], 0).prod(-1) for x in (a, b))
    return np.where(both > 0, both / (own[:, None] + other - both), 0)


def _survivors(boxes: Array, kinds: Array, threshold: float, *, inclusive: bool) -> Array:
    """Of boxes in order of merit, those that no better survivor of their kind overlaps."""
    alive = np.ones(len(boxes), bool)
    for i in range(len(boxes)):
        if alive[i]:
            overlap = _overlaps(boxes[i : i + 1], boxes[i + 1 :])[0]
            hidden = overlap >= threshold if inclusive else overlap > threshold
            alive[i + 1 :] &= ~(hidden & (kinds[i + 1 :] == kinds[i]))
    return alive


@operator("contrib.box_iou")
def box_iou(lhs: Tensor, rhs: Tensor, format: str = "corner") -> Tensor:
    """The intersection over union of every box of `lhs` with every box of `rhs`."""
    found = _overlaps(*(_corners(x.numpy().reshape(-1, 4), format) for x in (lhs, rhs)))
    return _like(found.reshape(lhs.shape[:-1] + rhs.shape[:-1] or 1), lhs)


@operator("contrib.box_nms", "contrib.box_non_maximum_suppression")
def box_nms(
    data: Tensor,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: str = "corner",
    out_format: str = "corner",
) -> Tensor:
    """(..., boxes, fields): best first, less those that a better one overlaps; the rest is -1."""
    batch, place = data.numpy().reshape(-1, *data.shape[-2:]), slice(coord_start, coord_start + 4)
    out = np.full_like(batch, -1)
    for rows, result in zip(batch, out, strict=True):
        rows = rows[rows[:, score_index] > valid_thresh]
        rows = rows[rows[:, id_index] != background_id] if id_index >= 0 else rows
        rows = rows[np.argsort(-rows[:, score_index], kind="stable")][: topk if topk > 0 else None]
        kinds = np.zeros(len(rows)) if force_suppress or id_index < 0 else rows[:, id_index]
        boxes = _corners(rows[:, place], in_format)
        if out_format != in_format:
            rows[:, place] = boxes if out_format == "corner" else np.hstack(_centre_and_size(boxes))
            boxes = _corners(rows[:, place], out_format)
        kept = rows[_survivors(boxes, kinds, overlap_thresh, inclusive=False)]
        result[: len(kept)] = kept
    return _like(out.reshape(data.shape), data)


@operator("contrib.MultiBoxPrior")
def MultiBoxPrior(
    data: Tensor,
    sizes: Any = (1,),
    ratios: Any = (1,),
    clip: bool = False,
    steps: Any = (-1, -1),
    offsets: Any = (0.5, 0.5),
) -> Tensor:
    """(1, anchors, 4): at each pixel, every size at the first ratio and the reverse."""
    (height, width), sizes, ratios = data.shape[2:], as_tuple(sizes), as_tuple(ratios)
    down, across = steps if min(steps) > 0 else (1 / height, 1 / width)
    pairs = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    half = np.array([(s * r**0.5 * height / width, s / r**0.5) for s, r in pairs]) / 2
    x, y = (np.arange(width) + offsets[1]) * across, (np.arange(height) + offsets[0]) * down
    centres = np.stack(np.meshgrid(x, y), -1)[:, :, None]
    boxes = np.concatenate([centres - half, centres + half], -1).reshape(1, -1, 4)
    return _like(boxes.clip(0, 1) if clip else boxes, data)


def _matches(overlaps: Array, threshold: float) -> Array:
    """For each anchor, its true box or -1. Each true box first gets the best anchor left."""
    found, left = np.full(len(overlaps), -1), overlaps.copy()
    while left.max() > 1e-6:
        anchor, box = np.unravel_index(left.argmax(), left.shape)
        found[anchor], left[anchor], left[:, box] = box, 0, 0
    close = (found < 0) & (overlaps.max(1) > threshold) & (threshold > 0)
    return np.where(close, overlaps.argmax(1), found)


@operator("contrib.MultiBoxTarget")
def MultiBoxTarget(
    anchor: Tensor,
    label: Tensor,
    cls_pred: Tensor,
    overlap_threshold: float = 0.5,
    ignore_label: float = -1,
    negative_mining_ratio: float = -1,
    negative_mining_thresh: float = 0.5,
    minimum_negative_samples: int = 0,
    variances: Any = _VARIANCES,
) -> list[Tensor]:
    """What each anchor should predict: offsets, a mask for them, and a class (0 is background)."""
    anchors, labels = anchor.numpy()[0], label.numpy()
    offsets, masks = np.zeros((2, len(labels), len(anchors), 4))
    classes = np.full((len(labels), len(anchors)), float(ignore_label))
    for image, rows in enumerate(labels):
        if not len(rows := rows[np.cumsum(rows[:, 0] == -1) == 0]):
            continue
        overlaps = _overlaps(anchors, rows[:, 1:5])
        found = _matches(overlaps, overlap_threshold)
        hit, negatives = found >= 0, np.flatnonzero(found < 0)
        if negative_mining_ratio > 0:  # only those that are least sure to be background
            scores = cls_pred[image].numpy()
            sure = scores[0] - np.logaddexp.reduce(scores)
            negatives = negatives[overlaps.max(1)[negatives] < negative_mining_thresh]
            order = np.argsort(sure[negatives], kind="stable")
            negatives = negatives[order[: int(hit.sum() * negative_mining_ratio)]]
        truth = rows[found[hit]]
        (centre, size), (goal, extent) = map(_centre_and_size, (anchors[hit], truth[:, 1:5]))
        offsets[image, hit] = np.hstack([(goal - centre) / size, np.log(extent / size)]) / variances
        masks[image, hit], classes[image, hit], classes[image, negatives] = 1, truth[:, 0] + 1, 0
    return [_like(x.reshape(len(labels), -1), anchor) for x in (offsets, masks, classes)]


@operator("contrib.MultiBoxDetection")
def MultiBoxDetection(
    cls_prob: Tensor,
    loc_pred: Tensor,
    anchor: Tensor,
    clip: bool = True,
    threshold: float = 0.01,
    background_id: int = 0,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Any = _VARIANCES,
    nms_topk: int = -1,
) -> Tensor:
    """(batch, anchors, 6): [class, score, *corners], best first. A hidden box has class -1."""
    centre, size = _centre_and_size(anchor.numpy()[0])
    out = np.full((len(cls_prob), len(centre), 6), -1.0)
    for chances, offsets, result in zip(
        cls_prob.numpy()[:, 1:], loc_pred.numpy(), out, strict=True
    ):
        moves = offsets.reshape(-1, 4) * variances
        boxes = _corners(np.hstack([centre + moves[:, :2] * size, np.exp(moves[:, 2:]) * size]))
        rows = np.column_stack(
            [chances.argmax(0), chances.max(0), boxes.clip(0, 1) if clip else boxes]
        )
        rows = rows[rows[:, 1] >= threshold]
        if 0 < nms_threshold <= 1:
            rows = rows[np.argsort(-rows[:, 1], kind="stable")]
            best = rows[: nms_topk if nms_topk > 0 else None]
            kinds = np.zeros(len(best)) if force_suppress else best[:, 0]
            best[~_survivors(best[:, 2:], kinds, nms_threshold, inclusive=True), 0] = -1
            rows[len(best) :, 0] = -1
        result[: len(rows)] = rows
    return _like(out, cls_prob)
