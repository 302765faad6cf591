"""`Predictor`: a trained model, with what it takes to read new rows and name its answers."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from nbtensor.core.tensor import Tensor
from nbtensor.data.batching import as_tensors
from nbtensor.data.checks import Columns, as_columns, check_finite, is_table
from nbtensor.data.datasets import Dataset, Labelled
from nbtensor.data.loader import Loader
from nbtensor.data.matching import column_names, inputs_like, source_of
from nbtensor.debug.probe.structures import tensors_in, with_tensors
from nbtensor.graph.devices import Device
from nbtensor.graph.dtypes import DType
from nbtensor.graph.errors import DataError
from nbtensor.io.files import PathLike
from nbtensor.training.evaluation.class_predictions import LinkFunction, find_link
from nbtensor.training.evaluation.comparison import Loss, compare
from nbtensor.training.evaluation.evaluator import inference, rows_at_a_time
from nbtensor.training.feeds import spaced_rows
from nbtensor.training.learner import Learner
from nbtensor.training.named_losses import entries_of

if TYPE_CHECKING:
    from nbtensor.data.tables.encoding import Encoding

PredictionKind = Literal["outputs", "classes", "probabilities"]
_ROWS, _ELEMENTS = 256, 1 << 16  # of the training data, kept to see how the loss reads the outputs


@dataclass(eq=False, repr=False)
class Predictor:
    """A trained model, with what it takes to read new rows and name its answers.

    Get one as `run.predictor`, or from `Predictor.load`. It uses the model's present weights.

    Attributes:
        model: The module or function that was trained.
        classes: The name of each class, in the order of the probabilities. None if the targets
            were numbers.
    """

    model: Callable[..., Any]
    classes: list[str] | None
    encoding: "Encoding | None"  # of the table that it was trained on
    _columns: list[list[Any]]  # for each input that was a DataFrame, its names
    _example: Columns  # some rows of each input
    _dtype: DType
    _device: Device
    _reading: (
        LinkFunction | tuple[Loss, NDArray[Any]] | None
    )  # or a loss and targets, to work it out
    _has_own_loss: bool = False  # so its inputs in training need not be those for predicting

    def predict(self, *inputs: Any, kind: PredictionKind = "outputs") -> Any:
        """The model's answer for each row, as a NumPy array, computed in evaluation mode.

        Args:
            inputs: Arrays or a dataset, as in `fit`. The columns of a DataFrame or a table are
                matched by name. If it was trained on a table, a DataFrame or a path is read as
                that table was. After a `fit` with no `loss=`, they are whatever the model's
                `predict` method takes or, if it has none, the model itself.
            kind: "outputs" are the model's own. "classes" are the names of the most likely
                classes, or their numbers if they have no names. "probabilities" have a column
                for each class.
        """
        return self._predict(inputs, kind)

    def _predict(self, inputs: tuple[Any, ...], kind: PredictionKind) -> Any:
        if kind not in ("outputs", "classes", "probabilities"):
            raise ValueError(
                f"predict: kind is {kind!r}. Choose 'outputs', 'classes' or 'probabilities'."
            )
        link = None if kind == "outputs" else self._link()
        if kind != "outputs" and link is None:
            raise ValueError(
                f"predict cannot give {kind}: going by its loss and targets, this model's output "
                "is not one tensor of scores for classes. Leave kind out to get the output itself."
            )
        outputs = self._outputs(inputs)
        if link is None:
            return outputs
        if (bad := np.argwhere(np.isnan(outputs))).size:
            raise DataError(f"The model gives NaN for row {bad[0, 0]}, so it has no class.")
        if self.classes and link.task == "multiclass":
            outputs = outputs[..., : len(self.classes)]  # any further outputs stand for nothing
        if kind == "probabilities":
            return link.probabilities(outputs)
        numbers = link.classes(outputs)
        return np.array(self.classes)[numbers] if self.classes else numbers

    def save(self, path: PathLike, *, graph: bool = True) -> None:
        """Write the model, its table's encoding and its classes to one safetensors file.

        Args:
            path: The file. If writing fails, one that was there stays as it was.
            graph: Save what the model computes too, so that loading needs none of its code.
        """
        from nbtensor.training.predictor_files import save

        save(self, path, graph)

    @classmethod
    def load(cls, path: PathLike, model: Any = None, *, device: Device | None = None) -> Self:
        """What `save` wrote. Loading runs no code.

        Args:
            path: The file.
            model: A module to load the weights into and predict with, in place of the saved graph.
            device: Where the saved graph is to run. By default, on the CPU.
        """
        from nbtensor.training.predictor_files import load

        return load(cls, path, model, device)

    def __repr__(self) -> str:
        shapes = " and ".join(str(rows.shape[1:]) for rows in self._example)
        classes = f", {len(self.classes)} classes" if self.classes else ""
        return f"Predictor(rows of {shapes}{classes})"

    def _link(self) -> LinkFunction | None:
        if isinstance(self._reading, LinkFunction | None):
            return self._reading
        loss, targets = self._reading
        with inference():
            *inputs, target = self._tensors([*self._example, targets])
            output = self.model(*inputs)
            found = compare(loss, output, target) if isinstance(output, Tensor) else None
        return find_link(output.numpy(), found) if found else None

    def _outputs(self, inputs: tuple[Any, ...]) -> Any:
        count = len(inputs if self._has_own_loss else self._example)
        if not inputs:
            raise TypeError("predict got no inputs. Pass arrays with one row a sample.")
        if len(inputs) == 1 and isinstance(source := inputs[0], Dataset):
            loader = Loader(source, 256, shuffle=False, dtype=self._dtype)
            batches: Any = (
                self._checked(batch[:count] if isinstance(batch, tuple) else [batch])
                for batch in loader
            )
        elif len(inputs) != count:
            raise TypeError(f"predict got {len(inputs)} inputs, but the model had {count} in fit.")
        else:
            columns = self._checked([*map(self._by_name, inputs, range(count))])
            step = rows_at_a_time(columns[0])
            starts = range(0, len(columns[0]), step)
            batches = ([column[start : start + step] for column in columns] for start in starts)
        parts = []
        with inference():
            for batch in batches:
                if self._has_own_loss:  # `save` traces it on such inputs
                    self._example = [self._like(x, n) for n, x in enumerate(batch)]
                output = self._call(*self._tensors(batch))
                parts.append([x.numpy() for x in tensors_in(output)])
                if any(part.shape[:1] != batch[0].shape[:1] for part in parts[-1]):
                    raise DataError(
                        f"For {len(batch[0])} rows the model gave the shapes "
                        f"{[part.shape for part in parts[-1]]}, but predict needs the rows on "
                        "the first axis of each. Call the model itself."
                    )
        return with_tensors(output, [np.concatenate(same) for same in zip(*parts, strict=True)])

    def _call(self, *inputs: Tensor) -> Any:
        if not self._has_own_loss:
            return self.model(*inputs)
        if callable(method := getattr(self.model, "predict", None)):
            return method(*inputs)
        output = self.model(*inputs)
        if (entries := entries_of(output)) is not None:
            output = {name: x for name, x in entries.items() if getattr(x, "ndim", 0)}
        if not any(x.ndim for x in tensors_in(output)):
            raise TypeError(
                "predict: the model returns only its loss. Give it a method predict(x), or have "
                "it return a dict with its outputs beside 'loss'."
            )
        return output

    def _like(self, column: NDArray[Any], place: int) -> NDArray[Any]:
        """Two rows of zeros. They are floats if the training data had floats of that shape."""
        known = [x for x in self._example[place : place + 1] if x.shape[1:] == column.shape[1:]]
        dtype = known[0].dtype if known and column.dtype.kind != "f" else column.dtype
        return np.zeros((2, *column.shape[1:]), dtype)

    def _by_name(self, data: Any, place: int) -> Any:
        """The input at `place`, with the columns that it had in training."""
        is_path = isinstance(data, str | os.PathLike) or hasattr(data, "read")
        if self.encoding and hasattr(data, "keys") and not is_table(data):
            raise DataError(
                f"predict got a {type(data).__name__}. Pass a DataFrame, which for one row is "
                "frame.iloc[[0]] or pd.DataFrame([row])."
            )
        if self.encoding and (is_table(data) or is_path):
            from nbtensor.data.tables.reading import read_table

            data = read_table(data, target=[], like=self.encoding)
            _warn_of(data.unseen)
        elif is_path:
            raise DataError(
                "predict got a file, but fit was not given a table that read_table made, so there "
                "is no telling how to read it. Pass arrays or a DataFrame."
            )
        if isinstance(data, Labelled) and self.encoding and hasattr(data, "encoding"):
            return inputs_like(data, self.encoding, "new table")
        wanted = self._columns[place] if place < len(self._columns) else []
        names = list(getattr(data, "columns", wanted))
        values = data.X if isinstance(data, Labelled) else data
        if not wanted or names == wanted:
            return values
        if unclear := [
            name for name in wanted if (names.count(name), wanted.count(name)) != (1, 1)
        ]:
            raise DataError(
                f"The model was trained on the columns {wanted!s:.200}, but {unclear[0]!r} has no "
                f"one match among {names!s:.200}. To go by position, pass an array."
            )
        return data[wanted] if is_table(data) else values[:, [names.index(n) for n in wanted]]

    def _checked(self, arrays: Any) -> Columns:
        names = ["X"] if len(arrays) == 1 else [f"X{n + 1}" for n in range(len(arrays))]
        columns = as_columns(arrays, "predict", names)
        check_finite(columns, "predict", self._dtype, names)
        if self._has_own_loss:
            return columns
        for name, column, example in zip(names, columns, self._example, strict=True):
            if column.ndim != example.ndim:
                raise DataError(
                    f"predict: {name} has shape {column.shape}, but in training a row had shape "
                    f"{example.shape[1:]}. Put the rows on the first axis, as in x[None] for one."
                )
        return columns

    def _tensors(self, columns: Columns) -> tuple[Tensor, ...]:
        """Copies, as a model may write to its input. Whole numbers become floats if those were."""
        floats = [example.dtype.kind == "f" for example in self._example]
        copies = [
            np.array(column, self._dtype if is_float else None)
            for column, is_float in zip(columns, [*floats, False], strict=False)
        ]
        return as_tensors(copies, self._dtype, self._device)


def names_in(data: Any) -> tuple[list[Any] | None, list[str]]:
    """Of the first input's columns and of the classes, as far as the data has them."""
    source = source_of(data)
    is_named = isinstance(source, Labelled | Dataset)
    classes = getattr(source, "classes", None) if is_named else None
    encoding = getattr(source, "encoding", None) if isinstance(source, Labelled) else None
    columns: Any = encoding.columns if encoding else next(iter(column_names(source)), None)
    return columns and list(columns), [] if classes is None else [str(name) for name in classes]


def predictor_of(learner: Learner, data: Any, sample: list[Columns]) -> Predictor | None:
    """For a model that was trained on `data`, of which it keeps only a few rows of `sample`."""
    if not sample:
        return None
    inputs = spaced_rows(max(sample, key=lambda b: len(b[0])), _ROWS, _ELEMENTS)
    reading = None if learner.loss is None else (learner.loss, inputs.pop())
    source, like = source_of(data), learner.optimizer.params[0]
    classes, encoding = (getattr(source, name, None) for name in ("classes", "encoding"))
    return Predictor(
        learner.model,
        list(classes) if isinstance(source, Labelled | Dataset) and classes else None,
        encoding if isinstance(source, Labelled) else None,
        column_names(source)[: len(inputs)],
        inputs,
        like.dtype,
        like.device,
        reading,
        learner.loss is None,
    )


def _warn_of(unseen: dict[str | int, dict[str, int]]) -> None:
    if unseen:
        warnings.warn(
            f"These categories, with their rows, were not in the training table: {unseen!s:.300}. "
            "Each counts as none of the known ones.",
            stacklevel=6,
        )
