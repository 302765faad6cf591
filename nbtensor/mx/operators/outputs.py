"""MXNet's old output layers: each gives a prediction, but hands back the gradient of its loss."""

from collections.abc import Callable
from typing import Any

import nbtensor as nbt
from nbtensor.core.tensor import Tensor
from nbtensor.mx.operators.operands import one_of
from nbtensor.mx.operators.picking import one_hot
from nbtensor.mx.operators.shaping import flatten
from nbtensor.mx.operators.table import operator
from nbtensor.nn.activations import sigmoid, softmax
from nbtensor.transforms.custom import Function


class Output(Function):
    """predict(x), with the gradient slope(prediction, label) whatever follows it."""

    def __init__(self, predict: Callable[..., Tensor], slope: Callable[..., Tensor]) -> None:
        self.predict, self.slope = predict, slope

    def forward(self, x: Tensor, label: Tensor) -> Tensor:
        return self.predict(x)

    def backward(self, g: Tensor, out: Tensor, x: Tensor, label: Tensor) -> tuple[Tensor, None]:
        return self.slope(out, label), None


def _regression(name: str, predict: Callable[..., Tensor], slope: Any, doc: str) -> None:
    @operator(name)
    def function(data: Tensor, label: Tensor, grad_scale: float = 1) -> Any:
        scale = grad_scale * len(data) / data.size
        layer = Output(predict, lambda out, label: slope(out - label) * scale)
        return layer(data, label.reshape(data.shape))

    function.__doc__ = doc


_regression("LinearRegressionOutput", nbt.positive, nbt.positive, "The data; a squared loss.")
_regression("MAERegressionOutput", nbt.positive, nbt.sign, "The data; an absolute loss.")
_regression("LogisticRegressionOutput", sigmoid, nbt.positive, "Its sigmoid; a cross-entropy.")


@operator("SoftmaxOutput", "Softmax")
def SoftmaxOutput(
    data: Tensor,
    label: Tensor,
    grad_scale: float = 1,
    ignore_label: float = -1,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: str = "null",
    smooth_alpha: float = 0,
) -> Any:
    """The softmax of the data, with the gradient of its cross-entropy with `label`."""
    one_of("normalization", normalization, "null", "batch", "valid")

    def predict(x: Tensor) -> Tensor:
        return (
            softmax(x, 1 if multi_output else -1)
            if multi_output or preserve_shape
            else softmax(flatten(x)).reshape(x.shape)
        )

    def slope(out: Tensor, label: Tensor) -> Tensor:
        if label.shape == out.shape:
            return (out - label) * grad_scale
        lines = nbt.moveaxis(out, 1, -1) if multi_output else out
        rows, label = lines.reshape(label.size, -1), label.reshape(-1)
        classes = rows.shape[1]
        other = smooth_alpha / max(classes - 1, 1)
        errors = rows - one_hot(label, classes, 1 - smooth_alpha, other, out.dtype)
        counts = label != ignore_label if use_ignore else nbt.ones_like(label, nbt.bool)
        errors = nbt.where(counts[:, None], errors, 0).reshape(lines.shape) * grad_scale
        if normalization == "valid":
            errors = errors / nbt.maximum(counts.sum(), 1)
        else:
            places = label.size // len(out) if multi_output else 1
            errors = errors / (places * (label.size // places if normalization == "batch" else 1))
        return nbt.moveaxis(errors, -1, 1) if multi_output else errors

    return Output(predict, slope)(data, label)


@operator("MakeLoss", "make_loss")
def MakeLoss(
    data: Tensor, grad_scale: float = 1, valid_thresh: float = 0, normalization: str = "null"
) -> Any:
    """The data, with the gradient of its own sum."""
    one_of("normalization", normalization, "null", "batch", "valid")

    def slope(out: Tensor, _: Tensor) -> Tensor:
        counts = {"null": 1, "batch": len(out), "valid": nbt.maximum((out > valid_thresh).sum(), 1)}
        return nbt.full_like(out, grad_scale) / counts[normalization]

    return Output(nbt.positive, slope)(data, data.detach())
