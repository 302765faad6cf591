"""`Classifier` and `Regressor`: `fit` behind scikit-learn's protocol."""

import copy
import inspect
import math
from collections.abc import Callable
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from nbtensor import nn, optim
from nbtensor.arrays.creation import asarray
from nbtensor.core import generator
from nbtensor.data.batching import positive
from nbtensor.graph.errors import ShapeError
from nbtensor.training.evaluation.class_predictions import LinkFunction
from nbtensor.training.evaluation.evaluator import inference, rows_at_a_time
from nbtensor.training.fitting import fit

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "gelu": nn.GELU}
_FLOATS = [np.float64, np.float32]
_EPOCHS, _LEAST_STEPS = 20, 1000  # of epochs="auto"
_PARAMETERS = """

    Args:
        module: What to train, in place of a multilayer perceptron: a module, which is copied, or
            a class or function that makes one, given nothing or (inputs, outputs) as counts.
        hidden_layer_sizes: The perceptron's widths.
        activation: Its "relu", "tanh", "sigmoid" or "gelu".
        optimizer: A function of (parameters, lr=...), such as `optim.SGD`. By default Adam.
        loss: A function of (output, target), in place of the usual one.
        lr: The learning rate.
        batch_size: Rows in a batch.
        epochs: Passes over the data. "auto" is 20, or as many as take 1,000 steps.
        scale: Standardise each column of X, and a regressor's targets, by the training data.
        random_state: A seed for the first weights, the order of the rows and dropout.
    """


class _Network(BaseEstimator):  # type: ignore[misc]
    module_: nn.Module
    scaler_: Any

    def __init__(
        self,
        module: Any = None,
        *,
        hidden_layer_sizes: int | tuple[int, ...] = (100,),
        activation: str = "relu",
        optimizer: Callable[..., Any] | None = None,
        loss: Callable[..., Any] | None = None,
        lr: float = 0.001,
        batch_size: int = 200,
        epochs: int | str = "auto",
        scale: bool = True,
        random_state: Any = None,
    ) -> None:
        self.module = module
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.optimizer = optimizer
        self.loss = loss
        self.lr = lr
        self.batch_size = batch_size
        self.epochs = epochs
        self.scale = scale
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def _train(self, X: NDArray[Any], y: NDArray[Any], outputs: int, loss: Any) -> None:
        if hasattr(self, "module_"):
            del self.module_  # so that a fit that fails leaves no half of an old one
        if not (isinstance(self.lr, Real) and 0 < self.lr < math.inf):
            raise ValueError(f"lr is {self.lr!r}. Give a number above 0.")
        batch_size = min(positive("batch_size", self.batch_size), len(X))
        epochs: Any = self.epochs
        if epochs == "auto":
            epochs = max(_EPOCHS, math.ceil(_LEAST_STEPS / math.ceil(len(X) / batch_size)))
        self.scaler_ = StandardScaler(with_mean=self.scale, with_std=self.scale).fit(X)
        X = self._scaled(X)
        seed = check_random_state(self.random_state).randint(2**31)
        with generator.using(generator.Generator(generator.seeded_by([seed]))):
            module = self._new_module(X.shape[1], outputs)
            optimizer = (self.optimizer or optim.Adam)(module.parameters(), lr=self.lr)
            shape = _outputs(module, X[:2], optimizer.params[0].dtype).shape
            loss = self._loss_for(shape[1:], outputs, self.loss or loss)
            options: Any = {"epochs": epochs, "batch_size": batch_size, "live": False}
            run = fit(module, (X, y), loss=loss, optimizer=optimizer, **options)
        if run.status == "interrupted":
            raise KeyboardInterrupt  # or a search would carry on with its next fit
        if run.status == "diverged":
            raise ValueError(f"Training diverged. {run.fault} Try an lr below {self.lr}.")
        self.module_, self.run_ = module, copy.copy(run)  # the copy holds no compiled step

    def _loss_for(self, row: tuple[int, ...], outputs: int, loss: Any) -> Any:
        if row != (outputs,) and not (row == () and outputs == 1):
            raise ShapeError(
                f"The module gives shape {row} for a row, but these targets need ({outputs},). "
                "Change its last layer, or pass a function of (inputs, outputs) that makes it."
            )
        return loss if row else lambda output, target: loss(output[:, None], target)

    def _new_module(self, inputs: int, outputs: int) -> nn.Module:
        if isinstance(self.module, nn.Module):
            return copy.deepcopy(self.module)
        if self.module is not None:
            if not callable(self.module):
                raise TypeError(f"module is {self.module!r:.60}. Pass a module, or what makes one.")
            try:
                inspect.signature(self.module).bind()
            except TypeError:
                return self.module(inputs, outputs)
            return self.module()
        if self.activation not in _ACTIVATIONS:
            raise ValueError(f"activation is {self.activation!r}. Choose from {[*_ACTIVATIONS]}.")
        hidden: Any = self.hidden_layer_sizes
        hidden = [hidden] if isinstance(hidden, Integral) else hidden
        widths = [inputs, *(positive("hidden_layer_sizes", width) for width in hidden), outputs]
        layers: list[nn.Module] = []
        for before, after in pairwise(widths):
            linear = nn.Linear(before, after)
            nn.init.xavier_uniform_(linear.weight)
            layers += [linear, _ACTIVATIONS[self.activation]()]
        return nn.Sequential(*layers[:-1])

    def _scaled(self, X: NDArray[Any]) -> NDArray[Any]:
        return (X - self.scaler_.mean_) / self.scaler_.scale_ if self.scaler_.with_std else X

    def _predicted(self, X: Any) -> NDArray[np.float64]:
        check_is_fitted(self)
        X = self._scaled(validate_data(self, X, reset=False, dtype=_FLOATS))
        # In float32 a row's last digits would depend on which rows are beside it.
        module = copy.deepcopy(self.module_).to(np.float64)
        return _outputs(module, X, np.float64).reshape(len(X), -1)


def _outputs(module: nn.Module, X: NDArray[Any], dtype: Any) -> NDArray[Any]:
    step = rows_at_a_time(X)
    with inference():
        batches = (asarray(np.array(X[i : i + step], dtype), dtype) for i in range(0, len(X), step))
        return np.concatenate([module(batch).numpy() for batch in batches])


class Classifier(ClassifierMixin, _Network):  # type: ignore[misc]
    __doc__ = f"""A network that predicts classes, trained with cross-entropy.

    A module gives a logit for each class. After `fit`, the trained one is `module_`, the record of
    its training is `run_`, and the labels are `classes_`.{_PARAMETERS}"""

    def fit(self, X: Any, y: Any) -> Self:
        """Train a new module on the rows of X and their labels."""
        X, y = validate_data(self, X, y, dtype=_FLOATS)
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        self._train(X, numbers, len(self.classes_), nn.cross_entropy)
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """The most likely label for each row."""
        best = self._predicted(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """A row of probabilities for each row, in the order of `classes_`."""
        return LinkFunction("softmax", "multiclass").probabilities(self._predicted(X))


class Regressor(RegressorMixin, _Network):  # type: ignore[misc]
    __doc__ = f"""A network that predicts one number or several, trained with the squared error.

    After `fit`, the trained module is `module_`, and the record of its training is
    `run_`.{_PARAMETERS}"""

    def fit(self, X: Any, y: Any) -> Self:
        """Train a new module on the rows of X and their targets."""
        X, y = validate_data(self, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True)
        self._target_shape, y = y.shape[1:], y.reshape(len(y), -1).astype(np.float64)
        self.target_scaler_ = StandardScaler(with_mean=self.scale, with_std=self.scale).fit(y)
        self._train(X, np.asarray(self.target_scaler_.transform(y)), y.shape[1], nn.mse_loss)
        return self

    def predict(self, X: Any) -> NDArray[np.float64]:
        """The targets for each row, in their own units."""
        outputs = self._predicted(X)
        return self.target_scaler_.inverse_transform(outputs).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
