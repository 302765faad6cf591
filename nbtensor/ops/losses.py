"""Losses. Each compares a prediction with a target and gives one value a sample or element."""

from typing import Any

import numpy as np

from nbtensor.graph.devices import Array, ArrayModule
from nbtensor.graph.errors import DataError, ShapeError, ShapeMismatch
from nbtensor.graph.op import LARGE, Kind, Mapped, Spec, Value
from nbtensor.ops.activations import hardtanh, log_softmax, sigmoid
from nbtensor.ops.arithmetic import maximum
from nbtensor.ops.batching import TakesStacks, all_mapped
from nbtensor.ops.elementwise import FloatFunction
from nbtensor.ops.functions import absolute, exp, log, log1p, sign
from nbtensor.ops.indexing import labels
from nbtensor.ops.kernels import LONGEST_CHAIN
from nbtensor.ops.logic import astype, where
from nbtensor.ops.reductions import sum_
from nbtensor.ops.sources import positions


class ElementLoss(FloatFunction):
    """Compares each element with its own target."""

    checks_itself = False
    reads = ((0, 1), (0, 1))

    def infer(self, prediction: Spec, target: Spec, **attrs: Any) -> Spec:
        if prediction.shape != target.shape:
            raise ShapeError(
                f"{self}: the prediction has shape {prediction.shape} but the target has shape "
                f"{target.shape}. A loss does not broadcast, as that would compare unrelated "
                "samples. If both hold one value a sample, reshape the target to match, as with "
                "y.reshape(-1, 1).",
                mismatch=ShapeMismatch("loss", self.name, (prediction.shape, target.shape)),
            )
        return Spec(prediction.shape, prediction.dtype)

    def batch(self, mapped: Mapped, *inputs: Value, **attrs: Any) -> Value:
        return self(*all_mapped(mapped, inputs), **attrs)


class SquaredError(ElementLoss):
    """(prediction - target) ** 2"""

    def define(self, prediction: Value, target: Value) -> Value:
        error = prediction - target
        return error * error

    def vjp(self, wrt: int, g: Value, out: Value, prediction: Value, target: Value) -> Value:
        return g * (2 if wrt == 0 else -2) * (prediction - target)


class AbsoluteError(ElementLoss):
    """|prediction - target|"""

    def define(self, prediction: Value, target: Value) -> Value:
        return absolute(prediction - target)

    def vjp(self, wrt: int, g: Value, out: Value, prediction: Value, target: Value) -> Value:
        return g * sign(prediction - target if wrt == 0 else target - prediction)


class Huber(ElementLoss):
    """Half the squared error up to `delta`, and a straight line beyond."""

    def define(self, prediction: Value, target: Value, *, delta: float) -> Value:
        error = prediction - target
        near = hardtanh(error, low=-delta, high=delta)
        return near * (error - 0.5 * near)

    def vjp(
        self, wrt: int, g: Value, out: Value, prediction: Value, target: Value, *, delta: float
    ) -> Value:
        error = prediction - target if wrt == 0 else target - prediction
        return g * hardtanh(error, low=-delta, high=delta)


class KullbackLeibler(ElementLoss):
    """target * (log(target) - log_p). An outcome that the target rules out costs nothing."""

    def surprise(self, log_p: Value, target: Value) -> Value:
        return log(where(target == 0, 1, target)) - where(target == 0, 0, log_p)

    def define(self, log_p: Value, target: Value) -> Value:
        return target * self.surprise(log_p, target)

    def vjp(self, wrt: int, g: Value, out: Value, log_p: Value, target: Value) -> Value:
        if wrt == 0:
            return -g * target
        return g * where(target == 0, 0, self.surprise(log_p, target) + 1)


def _floored_log(x: Value) -> Value:
    return where(x == 0, -100, maximum(log(where(x == 0, 1, x)), -100))


class BinaryCrossEntropy(ElementLoss):
    """-log of the probability that `p` gives to the target, but no more than 100."""

    def compute(self, xp: ArrayModule, p: Array, target: Array) -> Array:
        if (outside := (p < 0) | (p > 1)).any():
            raise DataError(
                f"{self}: the prediction {p[outside][0]} is not a probability. For raw scores, "
                "use binary_cross_entropy_with_logits."
            )
        return self.define(p, target)

    def define(self, p: Value, target: Value) -> Value:
        return -target * _floored_log(p) - (1 - target) * _floored_log(1 - p)

    def vjp(self, wrt: int, g: Value, out: Value, p: Value, target: Value) -> Value:
        if wrt == 0:
            return g * (p - target) / maximum(p * (1 - p), 1e-12)
        return g * (_floored_log(1 - p) - _floored_log(p))


class BinaryCrossEntropyWithLogits(ElementLoss):
    """-log of the probability that sigmoid(score) gives to the target."""

    def define(self, score: Value, target: Value) -> Value:
        # Taking the two signs apart keeps a confident, right answer from cancelling to noise.
        wrong = where(score >= 0, 1 - target, target)
        return where(wrong == 0, 0, absolute(score)) * wrong + log1p(exp(-absolute(score)))

    def vjp(self, wrt: int, g: Value, out: Value, score: Value, target: Value) -> Value:
        return g * (sigmoid(score) - target) if wrt == 0 else -g * score


class ClassLoss(TakesStacks):
    """(..., classes) -> (...). The target is class numbers, or weights shaped like the scores."""

    kind = Kind.REDUCTION
    floating = True
    promoted = slice(1)
    reads = ((0, 1), (0,))

    def infer(self, scores: Spec, target: Spec) -> Spec:
        if not scores.shape or target.shape not in (scores.shape, scores.shape[:-1]):
            raise ShapeError(
                f"{self}: the scores have shape {scores.shape} but the target has shape "
                f"{target.shape}. With classes on the last axis, pass class numbers of shape "
                f"{scores.shape[:-1]}, or one-hot rows of shape {scores.shape}.",
                mismatch=ShapeMismatch("classes", self.name, (scores.shape, target.shape)),
            )
        return Spec(scores.shape[:-1], scores.dtype)

    def weights(self, scores: Value, target: Value) -> Value:
        """How much each class counts. Comparing, unlike looking up, cannot stray from memory."""
        if target.shape != scores.shape:
            classes = scores.shape[-1]
            target = labels(target, classes=classes)[..., None] == positions(
                target, shape=(classes,)
            )
        return astype(target, dtype=scores.dtype)


class NegativeLogLikelihood(ClassLoss):
    """Minus the log-probability of the target."""

    def define(self, log_p: Value, target: Value) -> Value:
        weights = self.weights(log_p, target)
        terms = where(weights == 0, 0, log_p) * weights  # a class ruled out by -inf costs nothing
        return -sum_(terms, axes=(log_p.ndim - 1,), keepdims=False)

    def vjp(self, wrt: int, g: Value, out: Value, log_p: Value, target: Value) -> Value:
        if wrt == 0:
            return -g[..., None] * self.weights(log_p, target)
        if target.shape != log_p.shape:
            return astype(0 * g, dtype=target.dtype)
        return astype(-g[..., None] * log_p, dtype=target.dtype)


def _is_usual_batch(scores: Value, target: Value) -> bool:
    """NumPy's rows of scores, with class numbers: their kernel needs no one-hot rows."""
    usual = type(scores) is np.ndarray and scores.ndim == 2 and scores.size > 0
    # NumPy adds up a long row accurately only if it lies in one piece.
    usual = usual and (scores.flags.c_contiguous or scores.shape[1] <= LONGEST_CHAIN)
    return usual and scores.itemsize > 2 and target.ndim == 1 and target.dtype.kind == "i"


def _by_class(scores: Array, target: Array) -> tuple[Array, tuple[Array, Array]]:
    """The scores less each sample's best, as (classes, samples), and the targets' places there."""
    if len(target) == 1:  # Python's numbers index far quicker than arrays do
        return scores.T - scores.item(scores.argmax()), (target.item(), 0)
    # NumPy is slow to reduce short rows, so with few classes the samples lie side by side.
    columns = scores.T.copy() if scores.shape[1] <= 16 < len(scores) else scores.T
    return columns - np.maximum.reduce(columns), (target, np.arange(len(target)))


class CrossEntropy(ClassLoss):
    """nll_loss(log_softmax(scores), target)"""

    heavy_from = LARGE
    checks_itself = True

    def compute(self, xp: ArrayModule, scores: Array, target: Array) -> Array:
        if not _is_usual_batch(scores, target) or len(target) != len(scores):
            self.infer(scores, target)
            return self.define(scores, target)
        if len(target) > 1 or not 0 <= target.item() < scores.shape[1]:
            labels.compute(np, target, classes=scores.shape[1])
        shifted, own = _by_class(scores, target)
        return np.log(np.add.reduce(np.exp(shifted))) - shifted[own]

    def vjps(self, wrts: list[int], known: list[Value], attrs: dict[str, Any]) -> list[Value]:
        g, _, scores, target = known
        if not _is_usual_batch(scores, target):
            return super().vjps(wrts, known, attrs)
        shifted, own = _by_class(scores, target)
        slopes = np.exp(shifted)
        slopes /= np.add.reduce(slopes)
        slopes[own] -= 1
        slopes *= g
        return [slopes.T]

    def define(self, scores: Value, target: Value) -> Value:
        return nll_loss(log_softmax(scores, axis=scores.ndim - 1), target)

    def vjp(self, wrt: int, g: Value, out: Value, scores: Value, target: Value) -> Value:
        last = scores.ndim - 1
        log_p = log_softmax(scores, axis=last)
        if wrt == 1:
            return nll_loss.vjp(wrt, g, out, log_p, target)
        weights = self.weights(scores, target)
        total = sum_(weights, axes=(last,), keepdims=True) if target.shape == scores.shape else 1
        return g[..., None] * (exp(log_p) * total - weights)


mse_loss = SquaredError("mse_loss")
l1_loss = AbsoluteError("l1_loss")
huber_loss = Huber("huber_loss")
kl_div = KullbackLeibler("kl_div")
binary_cross_entropy = BinaryCrossEntropy("binary_cross_entropy")
binary_cross_entropy_with_logits = BinaryCrossEntropyWithLogits("binary_cross_entropy_with_logits")
nll_loss = NegativeLogLikelihood("nll_loss")
cross_entropy = CrossEntropy("cross_entropy")
