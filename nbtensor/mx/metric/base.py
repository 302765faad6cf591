"""What all metrics share, and making one from a name, a function or a list."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from nbtensor.mx.arrays import BaseArray

Names = Sequence[str] | None
M = TypeVar("M", bound=type["EvalMetric"])

_KNOWN: dict[str, type["EvalMetric"]] = {}


def check_label_shapes(
    labels: Any, preds: Any, wrap: bool = False, shape: bool = False
) -> tuple[Any, Any]:
    """Refuse labels and predictions that differ in length, and give both back.

    Args:
        labels: An array, or a list of them.
        preds: The same for the predictions.
        wrap: Put a single array in a list.
        shape: Compare whole shapes, not only lengths.
    """
    sizes = [part.shape if shape else len(part) for part in (labels, preds)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"The labels have size {sizes[0]} but the predictions have size {sizes[1]}. Give one "
            "label for each prediction, with both as arrays or both as lists of arrays."
        )
    return (as_arrays(labels), as_arrays(preds)) if wrap else (labels, preds)


def as_arrays(value: Any) -> Any:
    return [value] if isinstance(value, BaseArray) else value


def pairs(labels: Any, preds: Any) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Each array of labels with its predictions, as NumPy arrays."""
    for label, pred in zip(*check_label_shapes(labels, preds, wrap=True), strict=False):
        yield label.asnumpy(), pred.asnumpy()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class EvalMetric:
    """A running average. A subclass's `update` adds to `sum_metric` and `num_inst`.

    The global figures are kept beside these, and outlast `reset_local()`.

    Args:
        name: What `get()` calls the metric.
        output_names: The predictions that `update_dict` uses. By default all.
        label_names: The same for the labels.
    """

    def __init__(
        self, name: Any, output_names: Names = None, label_names: Names = None, **kwargs: Any
    ) -> None:
        self.name, self.output_names, self.label_names = str(name), output_names, label_names
        self._has_global_stats = kwargs.pop("has_global_stats", False)
        self._kwargs = kwargs
        self.reset()

    def __str__(self) -> str:
        figures = {name: _plain(value) for name, value in self.get_name_value()}
        return f"EvalMetric: {figures}"

    def update(self, labels: Any, preds: Any) -> None:
        """Count a batch. Each argument is an array or a list of arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define update(labels, preds).")

    def update_dict(self, label: Mapping[str, Any], pred: Mapping[str, Any]) -> None:
        """Count a batch whose arrays have names."""
        labels = [label[name] for name in (label if self.label_names is None else self.label_names)]
        preds = [pred[name] for name in (pred if self.output_names is None else self.output_names)]
        self.update(labels, preds)

    def _add(self, total: Any, count: Any) -> None:
        # As a Python number, or NumPy 2 would keep the whole running sum in float32.
        total = _plain(total)
        self.sum_metric += total
        self.global_sum_metric += total
        self.num_inst += count
        self.global_num_inst += count

    def _average(self, total: Any, count: Any) -> Any:
        return total / count if count else math.nan

    def reset(self) -> None:
        """Forget everything."""
        self.sum_metric: Any = 0.0
        self.num_inst: Any = 0
        self.global_sum_metric: Any = 0.0
        self.global_num_inst: Any = 0

    def reset_local(self) -> None:
        """Start `get()` afresh, but not `get_global()`."""
        self.sum_metric, self.num_inst = 0.0, 0

    def get(self) -> tuple[Any, Any]:
        """(name, value). The value is NaN before the first batch."""
        return self.name, self._average(self.sum_metric, self.num_inst)

    def get_global(self) -> tuple[Any, Any]:
        """(name, value) since the last full `reset()`."""
        if not self._has_global_stats:
            return self.get()
        return self.name, self._average(self.global_sum_metric, self.global_num_inst)

    def get_name_value(self) -> list[tuple[str, Any]]:
        """What `get()` gives, as a list of (name, value)."""
        return list(zip(*map(_listed, self.get()), strict=False))

    def get_global_name_value(self) -> list[tuple[str, Any]]:
        """What `get_global()` gives, as a list of (name, value)."""
        return list(zip(*map(_listed, self.get_global()), strict=False))

    def get_config(self) -> dict[str, Any]:
        """The keywords with which `create` makes a metric like this one."""
        return self._kwargs | {
            "metric": type(self).__name__,
            "name": self.name,
            "output_names": self.output_names,
            "label_names": self.label_names,
        }


def _plain(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


class BuiltIn(EvalMetric):
    """A metric that keeps the global figures too."""

    def __init__(self, name: str, output_names: Names, label_names: Names, **kwargs: Any) -> None:
        super().__init__(name, output_names, label_names, has_global_stats=True, **kwargs)


def register(klass: M, name: str | None = None) -> M:
    """Let `create` find a class by its name, or by `name`, in any case of letters."""
    if not (isinstance(klass, type) and issubclass(klass, EvalMetric)):
        raise AssertionError(f"register got {klass!r}. Pass a subclass of EvalMetric.")
    _KNOWN[(name or klass.__name__).lower()] = klass
    return klass


def alias(*aliases: str) -> Callable[[M], M]:
    """A class decorator that gives a metric more names."""

    def decorate(klass: M) -> M:
        for name in aliases:
            register(klass, name)
        return klass

    return decorate


def create(metric: Any, *args: Any, **kwargs: Any) -> EvalMetric:
    """Make a metric. Further arguments go to its class.

    Args:
        metric: A name such as "acc", a function of (label, pred), a metric, the result of
            `get_config()` or its JSON, or a list of these.
    """
    if isinstance(metric, EvalMetric):
        return metric
    if callable(metric):
        return CustomMetric(metric, *args, **kwargs)
    if isinstance(metric, list):
        return CompositeEvalMetric([create(part, *args, **kwargs) for part in metric])
    if isinstance(metric, dict):
        return create(**metric)
    if isinstance(metric, str) and metric.startswith("{"):
        return create(**json.loads(metric))
    if isinstance(metric, str) and metric.startswith("["):
        metric, kwargs = json.loads(metric)
    if not isinstance(metric, str) or metric.lower() not in _KNOWN:
        raise AssertionError(f"There is no metric {metric!r}. Choose from {sorted(_KNOWN)}.")
    return _KNOWN[metric.lower()](*args, **kwargs)


@register
@alias("composite")
class CompositeEvalMetric(EvalMetric):
    """Several metrics of the same batches. `get()` gives a list of names and a list of values."""

    def __init__(
        self,
        metrics: Sequence[Any] | None = None,
        name: str = "composite",
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        self.metrics: list[EvalMetric] = []  # empty at first, so that the parts keep their counts
        super().__init__(name, output_names, label_names, has_global_stats=True)
        self.metrics = [create(metric) for metric in metrics or ()]

    def add(self, metric: Any) -> None:
        """Add anything that `create` takes."""
        self.metrics.append(create(metric))

    def get_metric(self, index: int) -> EvalMetric:
        """One of the parts."""
        if not -len(self.metrics) <= index < len(self.metrics):
            raise ValueError(f"There are {len(self.metrics)} metrics, so none has index {index}.")
        return self.metrics[index]

    def update(self, labels: Any, preds: Any) -> None:
        for metric in self.metrics:
            metric.update(labels, preds)

    def update_dict(self, labels: Mapping[str, Any], preds: Mapping[str, Any]) -> None:
        labels, preds = (
            {name: array for name, array in arrays.items() if names is None or name in names}
            for arrays, names in ((labels, self.label_names), (preds, self.output_names))
        )
        for metric in self.metrics:
            metric.update_dict(labels, preds)

    def reset(self) -> None:
        for metric in self.metrics:
            metric.reset()

    def reset_local(self) -> None:
        for metric in self.metrics:
            metric.reset_local()

    def get(self) -> tuple[Any, Any]:
        return _apart([pair for part in self.metrics for pair in part.get_name_value()])

    def get_global(self) -> tuple[Any, Any]:
        return _apart([pair for part in self.metrics for pair in part.get_global_name_value()])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"metrics": [part.get_config() for part in self.metrics]}


def _apart(figures: list[tuple[str, Any]]) -> tuple[list[str], list[Any]]:
    return [name for name, _ in figures], [value for _, value in figures]


@register
class CustomMetric(BuiltIn):
    """The average of a function of NumPy arrays.

    Args:
        feval: Takes (label, pred), and gives a number or (sum, count).
        name: By default the function's name.
        allow_extra_outputs: Ignore predictions that have no labels.
    """

    def __init__(
        self,
        feval: Callable[[Any, Any], Any],
        name: str | None = None,
        allow_extra_outputs: bool = False,
        output_names: Names = None,
        label_names: Names = None,
    ) -> None:
        if name is None:
            name = getattr(feval, "__name__", type(feval).__name__)
            name = f"custom({name})" if "<" in name else name
        super().__init__(name, output_names, label_names)
        self._feval, self._allow_extra_outputs = feval, allow_extra_outputs

    def update(self, labels: Any, preds: Any) -> None:
        if self._allow_extra_outputs:
            labels = as_arrays(labels)
            preds = as_arrays(preds)[: len(labels)]
        for label, pred in pairs(labels, preds):
            result = self._feval(label, pred)
            self._add(*(result if isinstance(result, tuple) else (result, 1)))

    def get_config(self) -> dict[str, Any]:
        raise NotImplementedError("A CustomMetric holds a function, so it has no configuration.")


def np(
    numpy_feval: Callable[[Any, Any], Any],
    name: str | None = None,
    allow_extra_outputs: bool = False,
) -> CustomMetric:
    """A `CustomMetric` of this function."""
    return CustomMetric(numpy_feval, name, allow_extra_outputs)
