"""Gluon's losses. Each gives one value a sample: the mean over all axes but `batch_axis`.

`weight` scales the whole loss. `sample_weight`, the argument after the label, scales each element.
"""

import math
from typing import Any

import nbtensor as nbt
from nbtensor import nn
from nbtensor.core.tensor import Tensor
from nbtensor.graph.sizes import same_size
from nbtensor.mx.base import require
from nbtensor.mx.gluon.nn.basic_layers import Layer
from nbtensor.mx.lifting import computed, to_tensors
from nbtensor.mx.operators.operands import places, same_dtype
from nbtensor.mx.operators.picking import pick
from nbtensor.mx.operators.sequences import ctc_loss
from nbtensor.mx.util import is_np_array
from nbtensor.ops.losses import cross_entropy

__all__ = [
    "CTCLoss", "CosineEmbeddingLoss", "HingeLoss", "HuberLoss", "KLDivLoss", "L1Loss", "L2Loss",
    "LogisticLoss", "Loss", "PoissonNLLLoss", "SDMLLoss", "SigmoidBCELoss",
    "SigmoidBinaryCrossEntropyLoss", "SoftmaxCELoss", "SoftmaxCrossEntropyLoss",
    "SquaredHingeLoss", "TripletLoss",
]  # fmt: skip

_TINY = 1e-12


class Loss(Layer):
    """The base of losses. A subclass defines `hybrid_forward(self, F, pred, label)`."""

    def __init__(self, weight: float | None = None, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._weight, self._batch_axis = weight, batch_axis

    def extra_repr(self) -> str:
        return f"batch_axis={self._batch_axis}, w={self._weight}"


def _apply_weighting(F: Any, loss: Any, weight: Any = None, sample_weight: Any = None) -> Any:
    """Losses written for MXNet import this, and the next, under these names."""
    loss = loss if sample_weight is None else loss * sample_weight
    return loss if weight is None or weight == 1 else loss * float(weight)


def _reshape_like(F: Any, x: Any, y: Any) -> Any:
    return x if same_size(x.shape, y.shape) else x.reshape(y.shape)


def _like(label: Tensor, pred: Tensor) -> Tensor:
    if is_np_array():
        label = label.astype(pred.dtype, copy=False)
    same_dtype(pred, label)
    return _reshape_like(None, label, pred)


class _Builtin(Loss):
    """A loss that is written on tensors, so that it serves both kinds of array."""

    def hybrid_forward(self, F: Any, pred: Any, *args: Any, **kwargs: Any) -> Any:
        settings = to_tensors(kwargs) if kwargs else kwargs
        return computed(type(self).__name__, self._loss, pred, *args, **settings)

    def _loss(self, pred: Tensor, label: Tensor, sample_weight: Any = None) -> Tensor:
        return self._mean(self._each(pred, _like(label, pred)), sample_weight)

    def _each(self, pred: Tensor, label: Tensor) -> Tensor:
        raise NotImplementedError

    def _weighted(self, each: Tensor, sample_weight: Any) -> Tensor:
        return _apply_weighting(None, each, self._weight, sample_weight)

    def _other_axes(self, x: Tensor) -> tuple[int, ...]:
        return tuple(axis for axis in range(x.ndim) if axis != self._batch_axis % x.ndim)

    def _mean(self, each: Tensor, sample_weight: Any) -> Tensor:
        each = self._weighted(each, sample_weight)
        return each.mean(axes) if (axes := self._other_axes(each)) else each


class L2Loss(_Builtin):
    """Half the squared error."""

    def __init__(self, weight: float = 1.0, batch_axis: int = 0, **kwargs: Any) -> None:
        super().__init__(weight, batch_axis, **kwargs)

    def _each(self, pred: Tensor, label: Tensor) -> Tensor:
        return 0.5 * nn.mse_loss(pred, label, reduction="none")


class L1Loss(_Builtin):
    """The absolute error."""

    def _each(self, pred: Tensor, label: Tensor) -> Tensor:
        return nn.l1_loss(pred, label, reduction="none")


class HuberLoss(_Builtin):
    """The absolute error, with its corner rounded within `rho`."""

    def __init__(
        self, rho: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._rho = rho

    def _each(self, pred: Tensor, label: Tensor) -> Tensor:
        return nn.smooth_l1_loss(pred, label, reduction="none", beta=self._rho)


class _WithMargin(_Builtin):
    def __init__(
        self, margin: float = 1, weight: float | None = None, batch_axis: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin


class HingeLoss(_WithMargin):
    """max(0, margin - pred * label), for labels of -1 and 1."""

    def _each(self, pred: Tensor, label: Tensor) -> Tensor:
        return nn.relu(self._margin - pred * label)


class SquaredHingeLoss(HingeLoss):
    """The square of `HingeLoss`."""

    def _each(self, pred: Tensor, label: Tensor) -> Tensor:
        return nbt.square(super()._each(pred, label))


class TripletLoss(_WithMargin):
    """Of (pred, positive, negative): max(0, margin + the first squared distance - the second)."""

    def _loss(self, pred: Tensor, positive: Tensor, negative: Any = None) -> Tensor:
        gap = nbt.square(_like(positive, pred) - pred) - nbt.square(_like(negative, pred) - pred)
        return self._weighted(nn.relu(gap.sum(self._other_axes(gap)) + self._margin), None)


class LogisticLoss(_Builtin):
    """log(1 + exp(-pred * label)), for "signed" labels of -1 and 1, or "binary" ones of 0 and 1."""

    def __init__(
        self,
        weight: float | None = None,
        batch_axis: int = 0,
        label_format: str = "signed",
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        if label_format not in ("signed", "binary"):
            raise ValueError(f"label_format is {label_format!r}. Choose 'signed' or 'binary'.")
        self._is_signed = label_format == "signed"

    def _each(self, pred: Tensor, label: Tensor) -> Tensor:
        target = (label + 1) / 2 if self._is_signed else label
        return nn.binary_cross_entropy_with_logits(pred, target, reduction="none")


class SigmoidBinaryCrossEntropyLoss(_Builtin):
    """Of (pred, label, sample_weight, pos_weight), where `pos_weight` scales labels of 1.

    With `from_sigmoid`, the predictions are probabilities already.
    """

    def __init__(
        self,
        from_sigmoid: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_sigmoid = from_sigmoid

    def _loss(
        self, pred: Tensor, label: Tensor, sample_weight: Any = None, pos_weight: Any = None
    ) -> Tensor:
        label = _like(label, pred)
        if self._from_sigmoid:
            yes = label if pos_weight is None else label * pos_weight
            each = -yes * nbt.log(pred + _TINY) - (1 - label) * nbt.log(1 - pred + _TINY)
        else:
            each = nn.binary_cross_entropy_with_logits(
                pred, label, reduction="none", pos_weight=pos_weight
            )
        return self._mean(each, sample_weight)


class SoftmaxCrossEntropyLoss(_Builtin):
    """Minus the log of the probability that softmax(pred) gives to the label.

    Args:
        axis: That of the classes.
        sparse_label: The labels are class numbers. With False, they are shaped like `pred`.
        from_logits: The predictions are log-probabilities already.
    """

    def __init__(
        self,
        axis: int = -1,
        sparse_label: bool = True,
        from_logits: bool = False,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._axis, self._sparse_label, self._from_logits = axis, sparse_label, from_logits

    def _loss(self, pred: Tensor, label: Tensor, sample_weight: Any = None) -> Tensor:
        axis, shape = self._axis, pred.shape
        usual = self._sparse_label and not self._from_logits and self._batch_axis == 0
        if usual and len(shape) == 2 and axis in (1, -1) and label.shape == shape[:1]:
            each: Tensor = cross_entropy(pred, places(label, shape[1]))
            if sample_weight is None:
                return self._weighted(each, None)
            return self._mean(each[:, None], sample_weight)
        log_p = pred if self._from_logits else nn.log_softmax(pred, axis)
        if self._sparse_label:
            return self._mean(-pick(log_p, label, axis, keepdims=True), sample_weight)
        return self._mean(-(log_p * _like(label, pred)).sum(axis, keepdims=True), sample_weight)


class KLDivLoss(_Builtin):
    """The sum of label * (log(label) - pred). Without `from_logits`, log_softmax comes first."""

    def __init__(
        self,
        from_logits: bool = True,
        axis: int = -1,
        weight: float | None = None,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits, self._axis = from_logits, axis

    def _loss(self, pred: Tensor, label: Tensor, sample_weight: Any = None) -> Tensor:
        log_p = pred if self._from_logits else nn.log_softmax(pred, self._axis)
        each = self._weighted(label * (nbt.log(label + _TINY) - log_p), sample_weight)
        return each.sum(self._other_axes(each))


class PoissonNLLLoss(_Builtin):
    """Minus the Poisson log-likelihood, as one mean over the whole batch.

    With `from_logits`, `pred` is the log of the rate. `compute_full` adds Stirling's term.
    """

    def __init__(
        self,
        weight: float | None = None,
        from_logits: bool = True,
        batch_axis: int = 0,
        compute_full: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._from_logits, self._compute_full = from_logits, compute_full

    def _loss(
        self, pred: Tensor, target: Tensor, sample_weight: Any = None, epsilon: float = 1e-8
    ) -> Tensor:
        n = _like(target, pred)
        each = nbt.exp(pred) - n * pred if self._from_logits else pred - n * nbt.log(pred + epsilon)
        if self._compute_full:
            m = nbt.maximum(n, 1)
            each = each + nbt.where(n > 1, m * nbt.log(m) - m + nbt.log(2 * math.pi * m) / 2, 0)
        return self._weighted(each, sample_weight).mean().reshape(1)


class CosineEmbeddingLoss(_Builtin):
    """Of (input1, input2, label): 1 - cosine for a label of 1, max(0, cosine - margin) for -1."""

    def __init__(
        self, weight: float | None = None, batch_axis: int = 0, margin: float = 0, **kwargs: Any
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self._margin = margin

    def _loss(  # type: ignore[override]
        self, a: Tensor, b: Tensor, label: Tensor, sample_weight: Any = None
    ) -> Tensor:
        a, label = _like(a, b), label.reshape(-1, 1)
        lengths = nbt.sqrt((a * a).sum(-1) * (b * b).sum(-1))
        cosine = ((a * b).sum(-1) / nbt.maximum(lengths, _TINY)).reshape(-1, 1)
        each = (label == 1) * (1 - cosine) + (label == -1) * nn.relu(cosine - self._margin)
        return self._weighted(each, sample_weight)


class SDMLLoss(_Builtin):
    """Of two batches: each row of one should lie nearest to the same row of the other."""

    def __init__(
        self,
        smoothing_parameter: float = 0.3,
        weight: float = 1.0,
        batch_axis: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(weight, batch_axis, **kwargs)
        self.smoothing_parameter = smoothing_parameter

    def _loss(self, a: Tensor, b: Tensor, _: Any = None) -> Tensor:
        require(a.shape == b.shape, f"SDMLLoss: the shapes {a.shape} and {b.shape} differ.")
        same, spread = nbt.eye(len(a), dtype=a.dtype, device=a.device), self.smoothing_parameter
        target = (1 - spread) * same + spread * (1 - same) / (len(a) - 1)
        log_p = nn.log_softmax(-nbt.square(a[:, None] - b).sum(2))
        return (target * (nbt.log(target + _TINY) - log_p)).sum(1)


class CTCLoss(_Builtin):
    """Connectionist temporal classification, of (pred, label, pred_lengths, label_lengths).

    The last class is the blank, and labels are padded with -1.

    Args:
        layout: Of the scores: "NTC" or "TNC".
        label_layout: "NT" or "TN".
    """

    def __init__(
        self, layout: str = "NTC", label_layout: str = "NT", weight: Any = None, **kwargs: Any
    ) -> None:
        require(layout in ("NTC", "TNC"), f"layout is {layout!r}. Choose 'NTC' or 'TNC'.")
        require(
            label_layout in ("NT", "TN"), f"label_layout is {label_layout!r}, not 'NT' or 'TN'."
        )
        super().__init__(weight, label_layout.index("N"), **kwargs)
        self._layout = layout

    def _loss(  # type: ignore[override]
        self,
        pred: Tensor,
        label: Tensor,
        pred_lengths: Any = None,
        label_lengths: Any = None,
        sample_weight: Any = None,
    ) -> Tensor:
        scores, label = (
            pred.swapaxes(0, self._layout.index("T")),
            label.swapaxes(0, self._batch_axis),
        )
        given = pred_lengths is not None, label_lengths is not None
        each = ctc_loss(scores, label, pred_lengths, label_lengths, *given, blank_label="last")
        return self._weighted(each, sample_weight)


SigmoidBCELoss = SigmoidBinaryCrossEntropyLoss
SoftmaxCELoss = SoftmaxCrossEntropyLoss
