"""Losses. `reduction` is "mean", "sum", or "none" for one value an element or sample."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from nbtensor.arrays.creation import asarray
from nbtensor.arrays.elementwise import exp, maximum, where
from nbtensor.core.tensor import Tensor, apply
from nbtensor.graph.dtypes import float16
from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Op
from nbtensor.graph.shapes import broadcast
from nbtensor.nn.inputs import downcast, fixed_number, upcast
from nbtensor.nn.module import Configured
from nbtensor.ops import losses, reductions
from nbtensor.ops.activations import softplus

# Metrics learn what a loss compares by taking the place of its op. They get the op, the
# prediction, the target and `ignore_index`, and give what stands for each element's loss, or None.
STAND_IN: ContextVar[Callable[[Op, Any, Any, int | None], Tensor | None] | None] = ContextVar(
    "nbtensor.loss_stand_in", default=None
)


def reduce_loss(each: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        over_all = {"axes": tuple(range(len(each.shape))), "keepdims": False}
        mean: Tensor = apply(reductions.mean, (each,), over_all)
        return mean
    if reduction == "sum":
        return each.sum()
    if reduction != "none":
        raise ValueError(f"reduction is {reduction!r}. Choose 'mean', 'sum' or 'none'.")
    return each


def _each(op: Op, prediction: Any, target: Any, **attrs: Any) -> Tensor:
    if (stand_in := STAND_IN.get()) and (
        given := stand_in(op, prediction, target, None)
    ) is not None:
        return given
    each: Tensor = apply(op, (prediction, target), attrs)
    return each


def _like(values: Any, x: Tensor) -> Tensor:
    """Weights with the dtype of `x`. Plain numbers go to its device too."""
    return asarray(values, x.dtype, device=None if isinstance(values, Tensor) else x.device)


def _element_weights(op: Op, weight: Any, each: Tensor) -> Tensor:
    weights = _like(weight, each)
    if broadcast(op.name, weights.shape, each.shape) != each.shape:
        raise ShapeError(
            f"{op}: weights of shape {weights.shape} would stretch the loss, of shape "
            f"{each.shape}. Reshape them to match it."
        )
    return weights


def mse_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The squared error. Both must have the same shape."""
    return reduce_loss(_each(losses.mse_loss, prediction, target), reduction)


def l1_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The absolute error. Both must have the same shape."""
    return reduce_loss(_each(losses.l1_loss, prediction, target), reduction)


def huber_loss(
    prediction: Any, target: Any, *, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond: outliers pull no harder."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta is {delta}. It must be above 0.")
    each = _each(losses.huber_loss, prediction, target, delta=fixed_number("delta", delta))
    return reduce_loss(each, reduction)


def smooth_l1_loss(
    prediction: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The absolute error, with its corner rounded within `beta`: huber_loss / beta."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta is {beta}. It must be 0 or more.")
    if (beta := fixed_number("beta", beta)) == 0:
        return l1_loss(prediction, target, reduction=reduction)
    return huber_loss(prediction, target, reduction=reduction, delta=beta) / beta


def kl_div(
    log_probabilities: Any, target: Any, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """target * (log(target) - log_probabilities)

    The divergence of each sample, averaged over the batch, is `reduction="batchmean"`.
    """
    each = _each(losses.kl_div, log_probabilities, exp(target) if log_target else target)
    if reduction == "batchmean":
        return each.sum() / (each.shape[0] if each.shape else 1)
    return reduce_loss(each, reduction)


def binary_cross_entropy(
    probabilities: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Tensor:
    """Minus the log of the probability given to targets of 0 or 1. Prefer the form with logits."""
    op = losses.binary_cross_entropy
    each = _each(op, probabilities, target)
    if weight is not None:
        each = each * _element_weights(op, weight, each)
    return reduce_loss(each, reduction)


def binary_cross_entropy_with_logits(
    scores: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Tensor:
    """Minus the log of the probability that sigmoid(scores) gives to targets of 0 or 1.

    `weight` scales each element's loss, and `pos_weight` only that of the targets of 1.
    """
    op = losses.binary_cross_entropy_with_logits
    each = _each(op, scores, target)
    if pos_weight is not None:
        extra = _element_weights(op, pos_weight, each) - 1
        each = each + extra * _like(target, each) * softplus(-_like(scores, each))
    if weight is not None:
        each = each * _element_weights(op, weight, each)
    return reduce_loss(each, reduction)


def nll_loss(
    log_probabilities: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of the target. The arguments are as for `cross_entropy`."""
    op = losses.nll_loss
    return _class_loss(op, log_probabilities, target, weight, ignore_index, 0, reduction)


def cross_entropy(
    scores: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Minus the log of the probability that softmax(scores) gives to the target.

    Args:
        scores: (..., classes)
        target: Class numbers, (...); or one-hot rows or probabilities, (..., classes).
        weight: How much each class counts, (classes,). The mean is weighted to match.
        ignore_index: A class number, such as that of padding, whose samples do not count.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of each target to spread evenly over all classes.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing is {label_smoothing}. Choose 0 to 1.")
    op = losses.cross_entropy
    return _class_loss(op, scores, target, weight, ignore_index, label_smoothing, reduction)


def _class_loss(
    op: losses.ClassLoss,
    scores: Any,
    target: Any,
    weight: Any,
    ignored: int | None,
    smoothing: float,
    reduction: str,
) -> Tensor:
    if (stand_in := STAND_IN.get()) and (
        given := stand_in(op, scores, target, ignored)
    ) is not None:
        return reduce_loss(given, reduction)
    if isinstance(scores, Tensor) and scores.dtype == float16:  # its sums would soon overflow
        wide = _class_loss(op, upcast(scores), target, weight, ignored, smoothing, reduction)
        return downcast(wide, scores)
    if weight is None and ignored is None and not smoothing:
        return reduce_loss(_each(op, scores, target), reduction)

    # Every option is a way to reweigh the one-hot rows of the target.
    scores, target = asarray(scores), asarray(target)
    scores = scores if scores.dtype.kind == "f" else scores.astype(float)
    op.infer(scores, target)
    classes, numbered = scores.shape[-1], target.shape != scores.shape
    counts: Any = 1
    if weight is not None:
        counts = _like(weight, scores)
        if counts.shape != (classes,):
            raise ShapeError(
                f"{op}: the weight has shape {counts.shape} but the scores have {classes} classes. "
                "Pass one weight for each class."
            )
    if ignored is not None:
        if not numbered:
            raise ValueError(f"{op}: ignore_index needs class numbers, not rows, as the target.")
        kept = target != ignored
        if weight is None and not smoothing:  # the usual case needs no one-hot rows
            each = where(kept, _each(op, scores, where(kept, target, 0)), 0)
            if reduction != "mean":
                return reduce_loss(each, reduction)
            return each.sum() / maximum(_like(kept, scores).sum(), 1)
        target, counts = where(kept, target, 0), counts * _like(kept, scores)[..., None]
    rows = op.weights(scores, target)
    smooth = rows * (1 - smoothing) + smoothing / _like(classes, rows) if smoothing else rows
    each = _each(op, scores, smooth * counts)
    if reduction != "mean" or not numbered:
        return reduce_loss(each, reduction)
    total = (rows * counts).sum()
    return each.sum() / where(total == 0, 1, total)


class _Criterion(Configured):
    """A loss as a module, which remembers its settings. Weights among those are buffers."""

    def __init__(self, loss: Callable[..., Tensor], **settings: Any) -> None:
        self._loss, self._settings = loss, tuple(settings)
        for name, value in settings.items():
            if name.endswith("weight"):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, prediction: Any, target: Any) -> Tensor:
        settings = {name: getattr(self, name) for name in self._settings}
        return self._loss(prediction, target, **settings)


class MSELoss(_Criterion):
    """The squared error: see `mse_loss`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(mse_loss, reduction=reduction)


class L1Loss(_Criterion):
    """The absolute error: see `l1_loss`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(l1_loss, reduction=reduction)


class HuberLoss(_Criterion):
    """Squared near the target and straight far from it: see `huber_loss`."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(huber_loss, reduction=reduction, delta=delta)


class SmoothL1Loss(_Criterion):
    """The absolute error with a rounded corner: see `smooth_l1_loss`."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(smooth_l1_loss, reduction=reduction, beta=beta)


class KLDivLoss(_Criterion):
    """How far log-probabilities are from a target distribution: see `kl_div`."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(kl_div, reduction=reduction, log_target=log_target)


class BCELoss(_Criterion):
    """For probabilities of yes or no: see `binary_cross_entropy`."""

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(binary_cross_entropy, weight=weight, reduction=reduction)


class BCEWithLogitsLoss(_Criterion):
    """For scores of yes or no: see `binary_cross_entropy_with_logits`."""

    def __init__(
        self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
    ) -> None:
        loss = binary_cross_entropy_with_logits
        super().__init__(loss, weight=weight, reduction=reduction, pos_weight=pos_weight)


class NLLLoss(_Criterion):
    """For log-probabilities of classes: see `nll_loss`."""

    def __init__(
        self, weight: Any = None, *, ignore_index: int | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__(nll_loss, weight=weight, ignore_index=ignore_index, reduction=reduction)


class CrossEntropyLoss(_Criterion):
    """For scores of classes: see `cross_entropy`."""

    def __init__(
        self,
        weight: Any = None,
        *,
        ignore_index: int | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            cross_entropy,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
