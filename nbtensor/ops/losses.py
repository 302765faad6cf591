"""Losses. Each compares a prediction with a target and gives one value a sample or element."""

from nbtensor.graph.errors import ShapeError
from nbtensor.graph.op import Kind, Op, Spec, Value
from nbtensor.ops.activations import log_softmax, sigmoid
from nbtensor.ops.elementwise import FloatFunction
from nbtensor.ops.functions import absolute, exp, log1p, sign
from nbtensor.ops.indexing import labels
from nbtensor.ops.logic import astype, where
from nbtensor.ops.reductions import sum_
from nbtensor.ops.sources import positions


class ElementLoss(FloatFunction):
    """Compares each element with its own target."""

    checks_itself = False
    reads = ((0, 1), (0, 1))

    def infer(self, prediction: Spec, target: Spec) -> Spec:
        if prediction.shape != target.shape:
            raise ShapeError(
                f"{self}: the prediction has shape {prediction.shape} but the target has shape "
                f"{target.shape}. A loss does not broadcast, as that would compare unrelated "
                "samples. If both hold one value a sample, reshape the target to match, as with "
                "y.reshape(-1, 1)."
            )
        return Spec(prediction.shape, prediction.dtype)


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


class BinaryCrossEntropy(ElementLoss):
    """-log of the probability that sigmoid(score) gives to the target."""

    def define(self, score: Value, target: Value) -> Value:
        # Taking the two signs apart keeps a confident, right answer from cancelling to noise.
        wrong = where(score >= 0, 1 - target, target)
        return where(wrong == 0, 0, absolute(score)) * wrong + log1p(exp(-absolute(score)))

    def vjp(self, wrt: int, g: Value, out: Value, score: Value, target: Value) -> Value:
        return g * (sigmoid(score) - target) if wrt == 0 else -g * score


class ClassLoss(Op):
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
                f"{scores.shape[:-1]}, or one-hot rows of shape {scores.shape}."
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


class CrossEntropy(ClassLoss):
    """nll_loss(log_softmax(scores), target)"""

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
binary_cross_entropy = BinaryCrossEntropy("binary_cross_entropy_with_logits")
nll_loss = NegativeLogLikelihood("nll_loss")
cross_entropy = CrossEntropy("cross_entropy")
