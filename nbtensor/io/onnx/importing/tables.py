"""The ops of `ai.onnx.ml` with which scikit-learn prepares a table and reports a class.

Tensors hold no text. Where the classes have names, a label is its class's place among them.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto

from nbtensor.arrays.selecting import take
from nbtensor.core.tensor import Tensor
from nbtensor.graph.dtypes import float32, int64
from nbtensor.io.onnx.importing.folding import as_constant
from nbtensor.io.onnx.importing.rules import NodeContext, cast, chosen, counting, only, rule
from nbtensor.io.onnx.importing.shapes import reshaped
from nbtensor.ops.activations import sigmoid, softmax
from nbtensor.ops.indexing import in_range
from nbtensor.ops.logic import isnan, where
from nbtensor.ops.matmul import linear
from nbtensor.ops.statistics import norm

ML = "ai.onnx.ml"


def classes_of(graph: GraphProto) -> tuple[int | str, ...]:
    """The classes that the columns of a classifier's scores stand for, if the file lists them."""
    for node in graph.node:
        for attribute in node.attribute if node.domain == ML else ():
            if attribute.name.startswith("classlabels_"):
                return (*attribute.ints, *(s.decode(errors="replace") for s in attribute.strings))
    named = named_classes(graph)
    texts = next((each.string_data for each in graph.initializer if each.name in named), ())
    return tuple(text.decode(errors="replace") for text in texts)


def named_classes(graph: GraphProto) -> dict[str, NDArray[Any]]:
    """0, 1, 2, ... for each list of texts from which the model only picks its answer."""
    found: dict[str, NDArray[Any]] = {}
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.STRING and not found:
            texts = {tensor.name}
            for node in graph.node:
                if texts.isdisjoint(node.input):
                    continue
                if node.op_type not in ("ArrayFeatureExtractor", "Reshape", "Identity"):
                    return {}
                texts.update(node.output)
            found[tensor.name] = np.arange(len(tensor.string_data))
    return found


def _by_column(x: Tensor, values: list[Any]) -> Tensor:
    """One number for all columns, or one for each."""
    return as_constant(values[0] if len(values) == 1 else values, x.dtype)


@rule(f"{ML}.ArrayFeatureExtractor")
def _columns(at: NodeContext, x: Tensor, indices: Tensor) -> Tensor:
    rows = x[None] if x.ndim == 1 else x
    return take(rows, reshaped(indices, (indices.size,)), rows.ndim - 1)


@rule(f"{ML}.Scaler")
def _scaled(at: NodeContext, x: Tensor, *, offset: Any = (0.0,), scale: Any = (1.0,)) -> Tensor:
    x = x if x.dtype.kind == "f" else cast(x, float32)
    return cast((x - _by_column(x, offset)) * _by_column(x, scale), float32)


@rule(f"{ML}.Binarizer")
def _binarised(at: NodeContext, x: Tensor, *, threshold: float = 0.0) -> Tensor:
    return cast(x > threshold, x.dtype)


@rule(f"{ML}.Normalizer")
def _normalised(at: NodeContext, x: Tensor, **settings: str) -> Tensor:
    x, kind = cast(x, float32), chosen("norm", settings.get("norm", "MAX"), "MAX", "L1", "L2")
    if kind == "L2":
        length = norm(x, axes=(x.ndim - 1,), keepdims=True)
    else:
        length = x.max(-1, keepdims=True) if kind == "MAX" else abs(x).sum(-1, keepdims=True)
    return x / where(length == 0, 1, length)


@rule(f"{ML}.Imputer")
def _imputed(at: NodeContext, x: Tensor, **settings: Any) -> Tensor:
    kind = "float" if x.dtype.kind == "f" else "int64"
    gap = settings.get(f"replaced_value_{kind}", 0)
    if not (values := settings.get(f"imputed_value_{kind}s")):
        raise ValueError(f"its attribute imputed_value_{kind}s is missing")
    return where(isnan(x) if math.isnan(gap) else x == gap, _by_column(x, values), x)


def _place_among(x: Tensor, keys: NDArray[Any]) -> Tensor:
    """The place of each element among `keys`, or their number if it is not there."""
    if not len(keys):
        raise ValueError("it lists no categories")
    x, known = x[..., None], as_constant(keys, x.dtype)
    same = (x == known) | (isnan(x) & isnan(known)) if np.isnan(keys).any() else x == known
    return where(same, counting(len(keys)), len(keys)).min(-1)


def _refuse_text(settings: dict[str, Any]) -> None:
    if any(name.endswith("strings") for name in settings):
        raise ValueError("it reads or gives text. Number the categories before the pipeline")


@rule(f"{ML}.OneHotEncoder")
def _one_hot(at: NodeContext, x: Tensor, *, zeros: int = 1, **settings: Any) -> Tensor:
    _refuse_text(settings)
    keys = np.array(settings.get("cats_int64s", ()), int64)
    places = _place_among(cast(x, int64), keys)
    if not zeros:  # an unknown category is an error
        places = in_range(places, axis=x.ndim, size=len(keys))
    return cast(places[..., None] == counting(len(keys)), float32)


@rule(f"{ML}.LabelEncoder")
def _encoded(at: NodeContext, x: Tensor, **settings: Any) -> Tensor:
    _refuse_text(settings)
    keys, values = (
        only([np.ravel(value) for name, value in settings.items() if name.startswith(side)])
        for side in ("keys_", "values_")
    )
    if len(keys) != len(values):
        raise ValueError(f"it has {len(keys)} keys, but {len(values)} values")
    dtype = float32 if "values_floats" in settings else values.dtype
    default = settings.get("default_int64", -1)
    default = settings.get("default_float", -0.0) if dtype.kind == "f" else default
    table = np.append(values, settings.get("default_tensor", default))
    return take(as_constant(table, dtype), _place_among(x, keys), 0)


def _scores(x: Tensor, rows: int, coefficients: Any, intercepts: Any) -> Tensor:
    weight = as_constant(np.reshape(coefficients, (rows, -1)), float32)
    bias = [as_constant(intercepts, float32)] if intercepts else []
    return linear(cast(x[None] if x.ndim == 1 else x, float32), weight, *bias)


def _transformed(scores: Tensor, how: str) -> Tensor:
    if chosen("post_transform", how, "NONE", "LOGISTIC", "SOFTMAX") == "SOFTMAX":
        return softmax(scores, axis=1)
    return sigmoid(scores) if how == "LOGISTIC" else scores


@rule(f"{ML}.LinearRegressor")
def _regressor(
    at: NodeContext,
    x: Tensor,
    *,
    coefficients: Any = (),
    intercepts: Any = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    return _transformed(_scores(x, targets, coefficients, intercepts), post_transform)


@rule(f"{ML}.LinearClassifier")
def _classifier(
    at: NodeContext,
    x: Tensor,
    *,
    coefficients: Any,
    intercepts: Any = (),
    classlabels_ints: Any = (),
    classlabels_strings: Any = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = classlabels_ints or range(len(classlabels_strings))
    if len(coefficients) != len(labels) * x.shape[-1]:
        raise ValueError(f"it needs a row of coefficients for each of its {len(labels)} classes")
    scores = _scores(x, len(labels), coefficients, intercepts)
    label = take(as_constant(labels, int64), scores.argmax(1), 0)
    return label, _transformed(scores, post_transform)


@rule(f"{ML}.ZipMap")
def _zip_map(at: NodeContext, scores: Tensor, **labels: Any) -> Tensor:
    """ONNX makes a dict of each row. They stay a matrix here, with a column for each class."""
    return scores
